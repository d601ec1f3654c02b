"""A TCP relay on loopback, whose connections can be made to hang."""

import asyncio
from contextlib import suppress

from paidup.devtools.servers.processes import HOST


class _Link:
    def __init__(self, *writers):
        self.writers = writers
        self.is_hung = False

    async def copy(self, reader, writer):
        with suppress(OSError):
            while (data := await reader.read(2**16)) and not self.is_hung and not writer.is_closing():
                writer.write(data)
                await writer.drain()
        if not self.is_hung:
            self.close()

    def close(self):
        for writer in self.writers:
            writer.close()


class Relay:
    """`choose_port` is asked for each connection."""

    def __init__(self, choose_port):
        self._choose_port = choose_port
        self._links = set()

    async def __aenter__(self):
        self._server = await asyncio.start_server(self._connect, HOST, 0)
        self.port = self._server.sockets[0].getsockname()[1]
        return self

    async def __aexit__(self, *_):
        self._server.close()
        self.cut()

    def cut(self):
        """Closes the open connections."""
        for link in list(self._links):
            link.close()

    def hang(self):
        """As when a firewall forgets them: open connections pass nothing more, not even a close.

        New ones work. Returns how many were struck.
        """
        struck = [link for link in self._links if not link.is_hung]
        for link in struck:
            link.is_hung = True
        return len(struck)

    async def _connect(self, from_client, to_client):
        try:
            from_server, to_server = await asyncio.open_connection(HOST, self._choose_port())
        except OSError:
            to_client.close()
            return
        link = _Link(to_client, to_server)
        self._links.add(link)
        await asyncio.gather(link.copy(from_client, to_server), link.copy(from_server, to_client))
        if not link.is_hung:
            self._links.discard(link)
