"""`paidup sandbox`: a local Chargebee and Primer."""

import asyncio
import errno
import shlex
import signal
from typing import Annotated, NoReturn

import typer

from paidup.devtools.sandbox import Sandbox, SandboxControl
from paidup.devtools.sandbox.server import DEFAULT_CHARGEBEE_API_KEY, DEFAULT_PRIMER_API_KEY
from paidup.devtools.sandbox.switches import DEFAULT_WEBHOOK_SECRET

# The item price's id, its item's type, its price in cents, and the credits that it buys.
CATALOG = (
    ("starter-USD", "plan", 1000, 100),
    ("pro-USD", "plan", 2500, 300),
    ("extra-USD", "addon", 500, 50),
    ("topup-USD", "charge", 1000, 100),
)


def sandbox(
    host: Annotated[
        str, typer.Option(help="Address to listen on. The control API has no key.")
    ] = "127.0.0.1",
    port: Annotated[
        int, typer.Option(min=0, max=65535, help="Port to listen on; 0 picks a free one.")
    ] = 8090,
    webhook_url: Annotated[str | None, typer.Option(help="Where to send Primer's webhooks.")] = None,
    chargebee_api_key: Annotated[
        str, typer.Option(help="The key Chargebee accepts.")
    ] = DEFAULT_CHARGEBEE_API_KEY,
    primer_api_key: Annotated[str, typer.Option(help="The key Primer accepts.")] = DEFAULT_PRIMER_API_KEY,
    webhook_secret: Annotated[
        str, typer.Option(help="The secret that signs webhooks.")
    ] = DEFAULT_WEBHOOK_SECRET,
    chargebee_requests_per_minute: Annotated[
        int | None, typer.Option(min=1, help="Chargebee's rate limit.", show_default="unlimited")
    ] = None,
) -> None:
    try:
        server = Sandbox(
            host,
            port,
            webhook_url,
            chargebee_api_key=chargebee_api_key,
            primer_api_key=primer_api_key,
            webhook_secret=webhook_secret,
            chargebee_requests_per_minute=chargebee_requests_per_minute,
        )
    except ValueError as error:
        _fail(f"An option is not valid: {error}")
    try:
        asyncio.run(_serve(server, webhook_url))
    except OSError as error:
        if error.errno == errno.EADDRINUSE:
            _fail(f"Port {port} on {host} is already in use. Choose another with --port.")
        _fail(f"Cannot listen on {host}, port {port}: {error.strerror or error}")


async def _serve(server: Sandbox, webhook_url: str | None) -> None:
    stop = asyncio.Event()
    for signal_number in (signal.SIGINT, signal.SIGTERM):
        asyncio.get_running_loop().add_signal_handler(signal_number, stop.set)
    async with server:
        async with SandboxControl(server.url) as control:
            for price_id, item_type, price, credits in CATALOG:
                await control.create_price(price_id, price=price, credits=credits, item_type=item_type)
        typer.echo(_instructions(server, webhook_url))
        await stop.wait()


def _instructions(server: Sandbox, webhook_url: str | None) -> str:
    """Everything but the variables is a comment, so that the whole text can be pasted into a shell."""
    variables = {
        "CHARGEBEE_URL": server.chargebee_url,
        "CHARGEBEE_API_KEY": server.chargebee_api_key,
        "PRIMER_URL": server.primer_url,
        "PRIMER_API_KEY": server.primer_api_key,
        "PRIMER_WEBHOOK_SECRET": server.webhook_secret,
    }
    return "\n".join(
        [
            f"# The sandbox is at {server.url}. Point paidup at it with:",
            *(f"export PAIDUP_{name}={shlex.quote(value)}" for name, value in variables.items()),
            *(
                f"# {price_id} ({item_type}): {credits} credits for {price / 100:.2f} USD"
                for price_id, item_type, price, credits in CATALOG
            ),
            f"# Webhooks go to {webhook_url}"
            if webhook_url
            else "# No webhooks are sent: see --webhook-url.",
            f"# Control API: POST {server.url}/control/<command>. Ctrl-C stops the sandbox.",
        ]
    )


def _fail(message: str) -> NoReturn:
    typer.echo(message, err=True)
    raise typer.Exit(2)
