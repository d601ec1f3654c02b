"""Rehearses docs/adopting.md, there and back, while customers keep paying."""

import asyncio
import csv
import itertools
import json
from collections import Counter

from paidup.devtools.demo.replica import environment_for
from paidup.infra.clock import from_unix
from paidup.infra.tasks import running
from paidup.providers.chargebee.records import Transaction
from tests.support.client import TOKEN
from tests.support.processes import paidup
from tests.support.waiting import eventually
from tests.support.world import World

USERS = [f"user-{number}" for number in range(1, 8)]
PACE = {"poll_interval_seconds": 0.2, "sweep_interval_seconds": 0.5, "run_loops": True}


class Customers:
    """Each purchase is worth 100 credits. Every fourth is a transfer, and every third webhook is lost."""

    def __init__(self, control):
        self.control, self.owed, self.purchases, self.is_open = control, Counter(), [], True

    async def keep_buying(self):
        for number, user in enumerate(itertools.cycle(USERS)):
            if not self.is_open:
                return
            invoice_id = (await self.control.create_invoice(user, "topup-USD"))["id"]
            if number % 4 == 0:
                payment_id = None
                await record(self.control, invoice_id, "bank_transfer")
            else:
                made = await self.control.create_payment(invoice_id, user, 1000, webhook=number % 3 != 0)
                payment_id = made["id"]
            self.owed[user] += 100
            self.purchases.append((user, invoice_id, payment_id))
            await asyncio.sleep(0.15)  # Their pace, not a wait for anything.

    async def buy_some(self):
        wanted = len(self.purchases) + 4
        await eventually(lambda: len(self.purchases) >= wanted)


async def record(control, invoice_id, method, reference="none"):
    fields = {"transaction[payment_method]": method, "transaction[reference_number]": reference}
    await control.chargebee("POST", f"/invoices/{invoice_id}/record_payment", fields)


class OldSystem:
    def __init__(self, control, customers):
        self.control, self.customers = control, customers
        self.balances, self.granted, self.is_on = Counter(), set(), True

    async def work(self):
        while self.is_on:
            await self.catch_up(records=True)
            await asyncio.sleep(0.1)

    async def catch_up(self, records, paid_before=float("inf")):
        for user, invoice_id, payment_id in list(self.customers.purchases):
            if invoice_id not in self.granted:
                invoice = (await self.control.chargebee("GET", f"/invoices/{invoice_id}"))["invoice"]
                if invoice["status"] != "paid" and records:
                    await record(self.control, invoice_id, "other", payment_id)
                elif invoice.get("paid_at", paid_before) >= paid_before:
                    continue
                self.granted.add(invoice_id)
                self.balances[user] += 100


async def test_every_customer_ends_with_the_right_balance(
    sandbox, control, database_url, redis_url, tmp_path
):
    customers = Customers(control)
    old = OldSystem(control, customers)
    writing = environment_for(sandbox, database_url, redis_url, TOKEN)
    writing["PAIDUP_CHARGEBEE_REQUESTS_PER_MINUTE"] = "100000"
    read_only = writing | {"PAIDUP_READ_ONLY": "true"}

    def service(**settings):
        return World.started(sandbox, control, database_url, redis_url, **PACE, **settings)

    async with running(customers.keep_buying()) as buying, running(old.work()) as old_work:
        await customers.buy_some()

        # Watch.
        async with service(read_only=True):
            assert (await paidup("backfill", "--apply", variables=read_only))[0] == 0
            assert (await paidup("reconcile", "--deep", variables=read_only))[0] == 0

            # Stop the old system, and let it finish what was paid before the cut-over.
            old.is_on = False
            await old_work
            cut_over = int(await control.now()) + 1

            async def has_passed():
                return await control.now() > cut_over

            await eventually(has_passed)
            await customers.buy_some()
            await old.catch_up(records=False, paid_before=cut_over)
        balances = tmp_path / "balances.csv"
        balances.write_text("Customer Id;Balance\n" + "".join(f"{u};{c}\n" for u, c in old.balances.items()))
        await customers.buy_some()

        # Cut over. A repair command makes the checks of a first start.
        at = from_unix(cut_over).isoformat()
        decide = ("cutover", "decide", "--all", "--not-credited", "--at", at, "--apply")
        assert (await paidup(*decide, variables=read_only))[0] == 0
        first_start = writing | {"PAIDUP_START_FROM": at}
        assert (await paidup("replay", "--stuck", "--apply", variables=first_start))[0] == 0
        async with service() as world:
            assert (await paidup("import-balances", balances, "--apply", variables=writing))[0] == 0
            assert (await paidup("cutover", "finish", "--apply", variables=writing))[0] == 0
            owed_so_far = customers.owed.copy()

            async def has_caught_up():
                return all([await world.balance(user) >= owed_so_far[user] for user in USERS])

            await eventually(has_caught_up, 60)
            await world.spend(30, "job-1")

        # The way back.
        async with service(read_only=True) as world:
            await customers.buy_some()
            customers.is_open = False
            await buying
            assert (await paidup("export-balances", balances, variables=read_only))[0] == 0
            _, output, _ = await paidup("reconcile", "--grace", "0", "--json", variables=read_only)

    customers.owed["user-1"] -= 30
    handed_back = Counter(
        {row["user_id"]: int(row["credits"]) for row in csv.DictReader(balances.read_text().splitlines())}
    )
    for gap in json.loads(output)["gaps"]:
        handed_back[gap["user_id"]] += gap["credits"]
    assert handed_back == customers.owed

    # Had it stayed instead.
    async with service() as world:

        async def is_right():
            return {user: await world.balance(user) for user in USERS} == customers.owed

        await eventually(is_right, 60)
        assert (await world.findings(), await world.dead_letters()) == ([], [])
        pages = world.app.chargebee.listed(Transaction, {"payment_method": ["other"]})
        references = [row.reference_number async for page in pages for row in page]
        assert sorted(references) == sorted(filter(None, (made for _, _, made in customers.purchases)))
