"""Checks that a contest is fair: nothing is switched off in paidup, and the load is not what is measured."""

import asyncio
import re

import aiohttp

from benchmarks import traffic
from benchmarks.figures import WrongResult, expect
from benchmarks.load import wires_for
from benchmarks.rig import METRICS_TOKEN, Rig, Server
from paidup.devtools.servers.processes import HOST

_UNAUTHENTICATED = "gRPC status 16"
_MOST_OF_A_CORE = 0.85


async def commits_are_durable(rig: Rig) -> None:
    for setting in ("fsync", "synchronous_commit", "full_page_writes"):
        expect(setting, await rig.sql.fetchval(f"SHOW {setting}"), "on")


async def callers_are_checked(replica: Server) -> None:
    for sent, refusal in (
        (traffic.reads(traffic.the_busy_user, token="another"), _UNAUTHENTICATED),
        (traffic.webhooks(traffic.the_busy_user, secret="another"), "HTTP 401"),
    ):
        async with wires_for(replica, sent, 1) as [wire]:
            expect("the answer to a stranger", await wire.send(sent.next_request()), refusal)


async def webhooks_were_logged_and_counted(rig: Rig, replica: Server) -> None:
    # Lines over the limit for a second are only counted, in the next line that is written.
    await asyncio.sleep(1)
    sent = traffic.webhooks(traffic.the_busy_user)
    async with wires_for(replica, sent, 1) as [wire]:
        await wire.send(sent.next_request())
    stored = await rig.sql.fetchval("SELECT count(*) FROM webhook_events")
    url, headers = f"http://{HOST}:{replica.http_port}/metrics", {"Authorization": f"Bearer {METRICS_TOKEN}"}
    async with aiohttp.request("GET", url, headers=headers, raise_for_status=True) as response:
        counts = re.findall(r'paidup_webhooks_total\{outcome="stored"\} (\S+)', await response.text())
    expect("webhooks in the metrics", sum(map(float, counts)), stored)
    log = replica.log.read_text()
    logged = log.count('"webhook_stored"') + sum(map(int, re.findall(r'"info_lines_dropped": (\d+)', log)))
    expect("webhooks that the log does not account for", max(0, stored - logged), 0)


def load_had_time_to_spare(cpu_seconds: float, seconds: float) -> None:
    """A sender that is flat out gets the same rate from any server."""
    if cpu_seconds > _MOST_OF_A_CORE * seconds:
        raise WrongResult(f"sending the load took {cpu_seconds / seconds:.0%} of a core")
