"""The commands. Exit status: 0 all is well, 1 something is left to look at, 2 could not run."""

import os

# gRPC's C core reads this when it is imported, and would otherwise write plain text among the JSON logs.
os.environ.setdefault("GRPC_VERBOSITY", "NONE")

import io
import sys
import traceback
from importlib.metadata import version
from typing import Annotated

import typer

from paidup.cli import local_servers
from paidup.cli.backfill import backfill
from paidup.cli.balances import export_balances, import_balances, undo_import
from paidup.cli.corrections import corrections
from paidup.cli.customers import customers
from paidup.cli.cutover import cutover
from paidup.cli.demo import demo
from paidup.cli.disputes import disputes
from paidup.cli.doctor import doctor
from paidup.cli.explain import explain
from paidup.cli.findings import audit, findings
from paidup.cli.jobs import jobs
from paidup.cli.options import flag
from paidup.cli.queues import queues
from paidup.cli.reconcile import reconcile
from paidup.cli.renewals import renewals
from paidup.cli.repair import replay, wallet_recovery_collect
from paidup.cli.report import report
from paidup.cli.runner import COULD_NOT_RUN, writing_whole
from paidup.cli.sandbox import sandbox
from paidup.cli.serve import migrate, serve
from paidup.cli.status import status

commands = typer.Typer(add_completion=False, no_args_is_help=True, pretty_exceptions_enable=False)
for command in (
    serve,
    migrate,
    demo,
    sandbox,
    doctor,
    status,
    reconcile,
    explain,
    wallet_recovery_collect,
    replay,
    audit,
    report,
    backfill,
    corrections,
    import_balances,
    undo_import,
    export_balances,
):
    commands.command()(command)
for group in (cutover, findings, disputes, customers, renewals, jobs, queues):
    commands.add_typer(group)


def _print_version(wanted: bool) -> None:
    if wanted:
        print(f"paidup {version('paidup')}")
        raise typer.Exit


@commands.callback()
def _paidup(
    context: typer.Context,
    _: Annotated[bool, flag("--version", callback=_print_version, help="Print the version.")] = False,
) -> None:
    """Whoever paid gets their credits, exactly once."""
    if context.invoked_subcommand not in ("serve", "demo", "sandbox"):
        local_servers.use_unless_configured()


def main() -> None:
    sys.stdout, sys.stderr = writing_whole(sys.stdout), writing_whole(sys.stderr)
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(encoding="utf-8")  # An id need not fit the locale's encoding.
    try:
        commands(prog_name="paidup")
    except Exception:  # Python's own status for a crash is 1, which here means that the command finished.
        traceback.print_exc()
        sys.exit(COULD_NOT_RUN)
