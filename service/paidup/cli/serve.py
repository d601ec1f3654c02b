"""`paidup serve` and `paidup migrate`."""

import gc
import os
import sys
from collections.abc import Awaitable, Callable
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from typing import Annotated

import asyncpg
import structlog
import tenacity
import typer

from paidup.app import App
from paidup.cli import local_servers
from paidup.cli.exits import plain_errors, require_devtools
from paidup.cli.runner import load_settings, run, until_signalled
from paidup.infra import logs, migrations, worker_processes
from paidup.infra.database import DatabaseUnavailable
from paidup.infra.errors import PaidupError, describe
from paidup.infra.settings import MAX_PROCESSES, DatabaseSettings, ServeSettings, load
from paidup.infra.worker_processes import WorkerProcess
from paidup.invoices import backfill

log = structlog.get_logger()

# Postgres is often started at the same moment as the service.
WAIT_FOR_DATABASE_SECONDS = 15
_OBJECTS_BETWEEN_COLLECTIONS = 20_000


def serve(
    local: Annotated[
        bool, typer.Option("--local", help="Run on a private PostgreSQL and Redis that keep their data.")
    ] = False,
    data_dir: Annotated[Path | None, typer.Option(help="Where --local keeps its data.")] = None,
    workers: Annotated[
        int | None,
        typer.Option(min=1, max=MAX_PROCESSES, help="Processes on the same ports.", show_default="WORKERS"),
    ] = None,
    as_worker: Annotated[bool, typer.Option(worker_processes.JOIN_OPTION, hidden=True)] = False,
) -> None:
    with plain_errors(), ExitStack() as stack:
        if data_dir and not local:
            raise PaidupError("--data-dir goes with --local")
        if local:
            require_devtools("serve --local")
            # Placeholders, so that the other settings are checked before any server is started.
            os.environ.update(PAIDUP_DATABASE_URL="postgresql://", PAIDUP_REDIS_URL="redis://")
            load(ServeSettings)
            data_dir = stack.enter_context(local_servers.serving(data_dir))
        settings = load(ServeSettings)
        worker = WorkerProcess.read_from_first() if as_worker else None
        count = worker.count if worker else workers or settings.workers
        logs.configure(settings.log_level, sys.stdout, is_final=True, processes=count)
        if local:
            log.info("local_servers", data_dir=data_dir)
        if worker:
            return run(until_signalled(_serve(settings, worker, worker_processes.until_the_first_stops)))
        if count > 1:
            worker_processes.check_ports_are_free(settings.host, (settings.grpc_port, settings.http_port))
        run(until_signalled(worker_processes.serve_as_first(count, partial(_serve, settings))))


async def _serve(
    settings: ServeSettings, worker: WorkerProcess, until: Callable[[], Awaitable[None]]
) -> None:
    # Imported here, so that the other commands start without loading the servers and the console.
    from paidup.serving import exporting, serving

    async with exporting(settings) as exporters, App(settings, telemetry=exporters.telemetry) as app:
        await _retry_while_postgres_starts()(app.start)
        if not settings.read_only:
            await backfill.schedule_unless_finished(app.database, app.clock.now())
        async with serving(app, settings, exporters, worker):
            _tune_garbage_collection()
            await until()


def _tune_garbage_collection() -> None:
    """Shorten the collector's pauses: freeze what is loaded by now, and collect less often."""
    gc.collect()
    gc.freeze()
    gc.set_threshold(_OBJECTS_BETWEEN_COLLECTIONS)


def _retry_while_postgres_starts() -> tenacity.AsyncRetrying:
    return tenacity.AsyncRetrying(
        retry=tenacity.retry_if_exception(_is_starting_up),
        stop=tenacity.stop_after_delay(WAIT_FOR_DATABASE_SECONDS),
        wait=tenacity.wait_fixed(1),
        reraise=True,
    )


def _is_starting_up(error: BaseException) -> bool:
    permanent = (asyncpg.InvalidAuthorizationSpecificationError, asyncpg.InvalidCatalogNameError, ValueError)
    if isinstance(error, DatabaseUnavailable) and not isinstance(error.__cause__, permanent):
        log.warning("waiting_for_database", cause=describe(error))
        return True
    return False


def migrate(
    archive_ledger_above: Annotated[
        int | None,
        typer.Option(
            min=0,
            max=1_000_000,
            metavar="GB",
            help="Then archive the ledger's table, if it is larger with its indexes. Entries stay readable.",
        ),
    ] = None,
) -> None:
    with plain_errors():
        settings = load_settings(DatabaseSettings)
        logs.configure("warning", sys.stderr)
        applied: list[str] = run(_retry_while_postgres_starts()(migrations.migrate, settings))
        print("\n".join(f"Applied {name}" for name in applied) or "The schema is up to date.")
        if archive_ledger_above is None:
            return
        if archive := run(migrations.archive_ledger(settings, archive_ledger_above * 10**9)):
            print(f"The ledger's entries so far are now in {archive}. New ones go to a new table.")
        else:
            print(
                f"The ledger's table holds no more than {archive_ledger_above:,} GB, so it was not archived."
            )
