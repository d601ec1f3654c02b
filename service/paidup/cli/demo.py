"""`paidup demo`."""

from typing import Annotated

import typer

from paidup.cli.exits import ALL_WELL, LEFT_TO_LOOK_AT, plain_errors
from paidup.cli.runner import run, until_signalled
from paidup.devtools.demo.setup import run_demo
from paidup.devtools.servers.errors import ServerError
from paidup.devtools.servers.local import LocalServers


def demo(
    once: Annotated[
        bool, typer.Option("--once", help="Exit at the end; non-zero if a balance was wrong.")
    ] = False,
) -> None:
    print("Starting PostgreSQL and Redis (fetched first, if they are not installed)...", flush=True)
    with plain_errors(ServerError), LocalServers() as servers:
        all_right = run(until_signalled(run_demo(servers, once=once)))
    # Without --once, a signal is the ordinary way to end it.
    raise typer.Exit(ALL_WELL if all_right or (all_right is None and not once) else LEFT_TO_LOOK_AT)
