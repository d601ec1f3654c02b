"""Runs the command in a fork of a process that has imported it, as imports take most of a short run."""

import asyncio
import atexit
import functools
import gc
import importlib
import json
import os
import runpy
import signal
import socket
import subprocess
import sys
import tempfile
from pathlib import Path


async def run_forked(arguments, environment):
    """Exit status, standard output and standard error."""
    reads, writes = zip(os.pipe(), os.pipe(), os.pipe(), strict=True)
    with tempfile.TemporaryFile("w+") as request:
        json.dump([arguments, environment, Path.cwd()], request, default=os.fspath)
        request.seek(0)
        socket.send_fds(_parent(), [b"."], [request.fileno(), *writes])
    for descriptor in writes:
        os.close(descriptor)
    status, output, errors = await asyncio.gather(*map(_read_all, reads))
    assert status, "the process that forks the command has ended"
    return int(status), output, errors


async def _read_all(descriptor):
    reader = asyncio.StreamReader()
    transport, _ = await asyncio.get_running_loop().connect_read_pipe(
        lambda: asyncio.StreamReaderProtocol(reader), os.fdopen(descriptor, "rb")
    )
    try:
        return await reader.read()
    finally:
        transport.close()


@functools.cache
def _parent():
    """A socket to the process that forks, which ends when the socket is closed."""
    ours, theirs = socket.socketpair()
    with theirs:
        # Its output is a pipe, like that of its forks. With -P, this folder's modules hide no others.
        process = subprocess.Popen(
            [sys.executable, "-P", __file__], stdin=theirs, stdout=subprocess.PIPE, stderr=subprocess.STDOUT
        )
    atexit.register(process.communicate)
    atexit.register(ours.close)
    return ours


def _fork_on_request():
    """Returns only in a fork that is to run the command, with that request's descriptors."""
    requests = socket.socket(fileno=os.dup(0))
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)  # Leaves no zombies.
    while descriptors := socket.recv_fds(requests, 1, 4)[1]:
        if not os.fork():
            requests.close()
            signal.signal(signal.SIGCHLD, signal.SIG_DFL)
            if not (command := os.fork()):
                return descriptors
            status = os.waitstatus_to_exitcode(os.waitpid(command, 0)[1])
            os.write(descriptors[1], str(status).encode())
            os._exit(0)
        for descriptor in descriptors:
            os.close(descriptor)
    os._exit(0)


def _main():
    before = dict(os.environ)
    for module in ("main", "runner", "output"):
        importlib.import_module(f"paidup.cli.{module}")
    set_by_imports = dict(os.environ.items() - before.items())
    gc.freeze()
    request, _, output, errors = _fork_on_request()
    with os.fdopen(request) as file:
        sys.argv[1:], environment, folder = json.load(file)
    os.environ.clear()
    os.environ.update(set_by_imports | environment)
    os.chdir(folder)
    os.dup2(output, 1)
    os.dup2(errors, 2)
    runpy.run_module("paidup", run_name="__main__")


if __name__ == "__main__":
    _main()
