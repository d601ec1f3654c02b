"""Times `paidup reconcile` against the sandbox, on invoices that are all paid and credited but for a few."""

import argparse
import asyncio
import json
import subprocess
import sys
import tempfile
import time
from collections import Counter
from datetime import UTC, datetime, timedelta

import asyncpg
import uvloop

from benchmarks.rig import megabytes
from paidup.devtools.demo.replica import environment_for, only
from paidup.devtools.sandbox import Sandbox, SandboxControl
from paidup.devtools.servers.local import LocalServers

TARGET_SECONDS, TARGET_MEGABYTES = 180, 300
PURCHASES_AT_ONCE = 10_000

# The rows that the saga leaves for a payment. Running it this many times would take half an hour.
_NOTE_PAYMENTS = """
    WITH noted AS (
        INSERT INTO payments (id, state, primer_status, user_id, order_id, amount, currency, transaction_id,
                              recorded_amount, primer_created_at, paid_at, received_at, updated_at)
        SELECT payment_id, 'completed', 'SETTLED', user_id, id, 1000, 'USD',
               snapshot -> 'linked_payments' -> 0 ->> 'txn_id', 1000, now(), now(), now(), now()
        FROM unnest($1::text[], $2::text[]) AS purchase (id, payment_id) JOIN invoices USING (id)
        RETURNING *)
    INSERT INTO invoice_funding (payment_id, invoice_id, surplus, returns, completes, transaction_id)
    SELECT id, order_id, 0, '[]', true, transaction_id FROM noted"""


def measure(variables: dict[str, str], *arguments: str) -> tuple[bytes, float, float]:
    """The command's output, seconds and peak resident megabytes."""
    began = time.monotonic()
    command = [sys.executable, "-m", "paidup", *arguments]
    with tempfile.TemporaryFile() as output:
        process, peak = subprocess.Popen(command, env=only(variables), stdout=output), 0.0
        while process.poll() is None:
            peak = max(peak, megabytes(process.pid, peak=True))
            time.sleep(0.05)
        output.seek(0)
        return output.read(), time.monotonic() - began, peak


async def run(servers: LocalServers, invoices: int, customers: int, gaps: int) -> bool:
    async with Sandbox() as sandbox, SandboxControl(sandbox.url) as control:
        variables = environment_for(sandbox, servers.database_url, servers.redis_url, "unused") | {
            "PAIDUP_CHARGEBEE_REQUESTS_PER_MINUTE": "1000000",
            "PAIDUP_START_FROM": (datetime.now(UTC) - timedelta(hours=1)).isoformat(),
        }
        await control.configure(drop_events=True)
        await control.create_price("topup-USD", item_type="charge")
        print(f"Making {invoices:,} purchases by {customers:,} customers...", flush=True)
        purchases = []
        for made in range(gaps, invoices, PURCHASES_AT_ONCE):
            count = min(PURCHASES_AT_ONCE, invoices - made)
            purchases += await control.create_purchases("topup-USD", count, customers)
        _, seconds, peak = await asyncio.to_thread(measure, variables, "backfill", "--apply")
        print(f"backfill:  {seconds:.0f} s, {peak:.0f} MB", flush=True)
        connection = await asyncpg.connect(servers.database_url)
        ids = ([purchase[name] for purchase in purchases] for name in ("invoice_id", "payment_id"))
        await connection.execute(_NOTE_PAYMENTS, *ids)
        await connection.execute("ANALYZE")
        await connection.close()
        await control.create_purchases("topup-USD", gaps, customers, recorded=False)

        await control.clear_requests()
        output, seconds, peak = await asyncio.to_thread(
            measure, variables, "reconcile", "--grace", "0", "--json"
        )
        requests = Counter(request["provider"] for request in await control.requests())

    report = json.loads(output)
    found = Counter(gap["kind"] for gap in report["gaps"])
    print(f"reconcile: {seconds:.0f} s, {peak:.0f} MB; requests {dict(requests)}; gaps {dict(found)}")
    is_right = (
        report["complete"] and report["checked"]["invoices"] == invoices and found == {"not_recorded": gaps}
    )
    return is_right and seconds < TARGET_SECONDS and peak < TARGET_MEGABYTES


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--invoices", type=int, default=100_000)
    parser.add_argument("--customers", type=int, default=PURCHASES_AT_ONCE)
    parser.add_argument("--gaps", type=int, default=100)
    with LocalServers() as local:
        is_met = uvloop.run(run(local, **vars(parser.parse_args())))
    print("The targets are met." if is_met else "A target is missed, or the result is wrong.")
    sys.exit(0 if is_met else 1)
