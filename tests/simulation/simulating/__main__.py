"""The command behind scripts/simulate."""

import argparse
import asyncio
import gc
import logging
import math
import multiprocessing
import os
import sys
import tempfile
import time
import traceback
from concurrent.futures import ProcessPoolExecutor
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path

import asyncpg
import redis
import uvloop

from paidup.devtools.servers.local import LocalServers
from paidup.infra import logs
from tests.simulation.simulating import failures, mix
from tests.simulation.simulating.results import Result, Results, counts_of
from tests.simulation.simulating.site import Site
from tests.support.databases import scratch_database
from tests.support.standalone import forget_own_variables

MAX_PAYMENTS = 20_000
# A seed that takes this much longer than it should has hung.
PATIENCE_SECONDS, PATIENCE_PER_PAYMENT = 300, 1
TUNING = (
    # PostgreSQL itself never crashes here, so waiting for the disk would prove nothing.
    "synchronous_commit = off",
    # The tables are new, and grow faster than their statistics are gathered.
    "enable_seqscan = off",
    "jit = off",
    "plan_cache_mode = force_generic_plan",
)


def arguments():
    parser = argparse.ArgumentParser("scripts/simulate", description="Simulates a site, and audits it.")
    parser.add_argument("--seed", type=int, default=1, help="the first seed (1)")
    parser.add_argument("--payments", type=int, default=1000, help="settled payments in each seed (1000)")
    parser.add_argument("--seeds", type=int, default=1, help="how many seeds to run (1)")
    parser.add_argument("--jobs", type=int, default=1, help="how many processes share the seeds (1)")
    parser.add_argument("--minutes", type=float, default=math.inf, help="start no seed after this long")
    parser.add_argument("--results", type=Path, help="a folder of finished seeds, to resume from and add to")
    parser.add_argument("--log", type=Path, help="a file for the service's log")
    parser.add_argument("--history", type=Path, help="a file for the last seed's rounds and customers' deeds")
    given = parser.parse_args()
    if not 1 <= given.payments <= MAX_PAYMENTS:
        parser.error(f"--payments must be from 1 to {MAX_PAYMENTS}; run more with --seeds")
    if min(given.seeds, given.jobs) < 1:
        parser.error("--seeds and --jobs must be at least 1")
    if not given.minutes >= 0:
        parser.error("--minutes must be at least 0")
    if given.jobs > 1 and (given.log or given.history):
        parser.error("--log and --history need --jobs 1")
    return given


async def tune(servers):
    connection = await asyncpg.connect(servers.database_url)
    try:
        for setting in TUNING:
            await connection.execute(f"ALTER ROLE CURRENT_USER SET {setting}")
    finally:
        await connection.close()


async def simulate(servers, seed, payments, history):
    """Returns the seed's result, and the story of its failure if it failed."""
    with redis.Redis.from_url(servers.redis_url) as client:
        client.flushall()
    async with scratch_database(servers) as url, Site(seed).opened(url, servers.redis_url) as site:
        async with asyncio.timeout(PATIENCE_SECONDS + PATIENCE_PER_PAYMENT * payments):
            report = await mix.run(site, payments)
        if history:
            history.write_text(failures.history(site))
        command = f"scripts/simulate --seed {seed} --payments {payments}"
        return Result.of(report), "" if report.clean else await failures.describe(site, report, command)


def run_seed(servers, given, results, seed):
    began = time.monotonic()
    try:
        result, failure = uvloop.run(simulate(servers, seed, given.payments, given.history))
        outcome = counts_of([result])
    except Exception as error:
        result, failure, outcome = Result(), traceback.format_exc(), f"ended before its audit: {error!r}"
    results.keep(seed, result, failure)
    print(f"{failure}\nseed {seed}: {outcome}; {time.monotonic() - began:.0f} s".lstrip(), flush=True)


def keep_to_one_core(job, jobs):
    """A seed is a chain of short calls to its servers, which inherit this. Switching less saves CPU."""
    with suppress(AttributeError, OSError):  # Only Linux has these.
        os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))
        cores = sorted(os.sched_getaffinity(0))
        if jobs >= len(cores):
            os.sched_setaffinity(0, {cores[job % len(cores)]})


@contextmanager
def own_servers(given, job):
    keep_to_one_core(job, given.jobs)
    gc.set_threshold(100_000, 50, 100)  # The sandbox keeps every version of everything.
    with (given.log or Path(os.devnull)).open("w") as stream, LocalServers() as servers:
        logs.configure("info" if given.log else "error", stream)
        logging.captureWarnings(False)
        uvloop.run(tune(servers))
        yield servers


def run_share(given, results, seeds, stop_at, job):
    """One process's seeds, on servers of its own."""
    with own_servers(given, job) as servers:
        for seed in seeds[job :: given.jobs]:
            if time.monotonic() >= stop_at:
                return
            run_seed(servers, given, results, seed)
            gc.collect()


def main():
    given = arguments()
    forget_own_variables()
    began, seeds = time.monotonic(), range(given.seed, given.seed + given.seeds)
    with tempfile.TemporaryDirectory() as scratch:
        results = Results(given.results or Path(scratch), given.payments)
        if left_out := results.count_left_out():
            print(f"Left out: {left_out} results from other code, or of another size.", flush=True)
        left = sorted(set(seeds) - results.of(seeds).keys()) if given.minutes else []
        run = partial(run_share, given, results, left, began + 60 * given.minutes)
        jobs = min(given.jobs, len(left))
        if jobs == 1:
            run(0)
        elif jobs:
            # gRPC does not survive a fork once it is in use, and none is yet.
            with ProcessPoolExecutor(jobs, multiprocessing.get_context("fork")) as pool:
                list(pool.map(run, range(jobs)))
        finished = results.of(seeds)
    failed = [seed for seed, result in finished.items() if not result.is_clean]
    print(f"code {results.code}: {len(finished)} of {len(seeds)} seeds; {time.monotonic() - began:.0f} s")
    print(f"{counts_of(finished.values())}; {len(failed)} seeds failed", *failed)
    return bool(failed)


if __name__ == "__main__":
    sys.exit(main())
