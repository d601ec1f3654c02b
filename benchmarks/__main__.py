"""Measures paidup beside bare baselines. Exits 1 if a target is missed, and 2 if a result is wrong."""

import argparse
import dataclasses
import gc
import json
import os
import platform
import sys
import tempfile
import time
from pathlib import Path

import uvloop

from benchmarks import (
    applying,
    budget,
    catching_up,
    crediting,
    events,
    holding,
    one_payment,
    pgledger,
    pressure,
    sizes,
    throughput,
)
from benchmarks.figures import Row, WrongResult
from benchmarks.plan import FULL, SMOKE, Plan
from benchmarks.rig import Rig
from paidup.devtools.servers.local import LocalServers
from paidup.infra import logs

PARTS = {
    "throughput": throughput.measure,
    "workers": throughput.measure_workers,
    "pgledger": pgledger.measure,
    "holds": holding.measure,
    "events": events.measure,
    "crediting": crediting.measure,
    "payment": one_payment.measure,
    "requests": budget.measure_payments,
    "idling": budget.measure_idling,
    "poller": catching_up.measure,
    "applying": applying.measure,
    "ledger": sizes.measure_ledger,
    "wallets": sizes.measure_wallets,
    "lots": sizes.measure_lots,
    "backlog": sizes.measure_backlog,
    "memory": pressure.measure_memory,
    "overload": pressure.measure_overload,
}


def describe(row: Row) -> str:
    figures = [row.paidup]
    if row.ratio is not None:
        figures += [f"baseline {row.baseline}", f"ratio {row.ratio:.2f}"]
    if row.target:
        figures.append(f"target {row.target}: {'met' if row.is_met else 'MISSED'}")
    return "\n    ".join([f"{row.measure}: {'; '.join(figures)}", *row.details])


async def run(servers: LocalServers, folder: Path, plan: Plan, parts: list[str], as_json: bool) -> bool:
    are_met = True
    for part in parts:
        began = time.monotonic()
        async with Rig.started(servers, folder) as rig:
            async for row in PARTS[part](rig, plan):
                print(json.dumps({"part": part, **vars(row)}) if as_json else describe(row), flush=True)
                are_met &= row.is_met is not False
        print(f"({part} took {time.monotonic() - began:.0f} s)", file=sys.stderr)
    return are_met


def main() -> int:
    parser = argparse.ArgumentParser(prog="scripts/bench", description=__doc__)
    parser.add_argument("parts", nargs="*", metavar="PART", help=f"any of {', '.join(PARTS)}; all by default")
    parser.add_argument("--rounds", type=int, help=f"for each side; {FULL.rounds} by default")
    parser.add_argument(
        "--pgledger", type=Path, metavar="FOLDER", help="a copy of github.com/pgr0ss/pgledger"
    )
    parser.add_argument(
        "--shared-buffers", type=int, default=128, metavar="MB", help="PostgreSQL's cache; 128 by default"
    )
    parser.add_argument("--smoke", action="store_true", help="run each part briefly, and judge no target")
    parser.add_argument("--json", action="store_true", help="print each row as a line of JSON")
    options = parser.parse_args()
    if unknown := [part for part in options.parts if part not in PARTS]:
        parser.error(f"no such part: {', '.join(unknown)}")
    if ("pgledger" in options.parts or options.pgledger) and not Path(
        options.pgledger or "", "pgledger.sql"
    ).is_file():
        parser.error("--pgledger must name a folder with pgledger.sql")
    if options.shared_buffers < 1:
        parser.error("--shared-buffers must be at least 1")
    plan = dataclasses.replace(SMOKE if options.smoke else FULL, pgledger=options.pgledger)
    if options.rounds is not None:
        if options.rounds < 1:
            parser.error("--rounds must be at least 1")
        plan = dataclasses.replace(plan, rounds=options.rounds)

    logs.configure("warning", sys.stderr)
    gc.freeze()  # Or the collector's pauses here would be counted against the servers.
    machine = f"{os.cpu_count()} cores, load {os.getloadavg()[0]:.1f}, Python {platform.python_version()}"
    print(f"({machine})", file=sys.stderr)
    servers = LocalServers(shared_buffers=f"{options.shared_buffers}MB")
    with servers, tempfile.TemporaryDirectory(prefix="paidup-bench-") as folder:
        try:
            are_met = uvloop.run(run(servers, Path(folder), plan, options.parts or list(PARTS), options.json))
        except WrongResult as error:
            print(f"A result is wrong: {error}", file=sys.stderr)
            return 2
    return 0 if are_met or options.smoke else 1


sys.exit(main())
