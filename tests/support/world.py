"""A replica inside the test's process. It serves gRPC and HTTP, but works only when the test says so."""

import asyncio
import json
import uuid
from contextlib import asynccontextmanager
from datetime import timedelta

from paidup.app import App
from paidup.devtools.servers.processes import free_port
from paidup.dunning import service as dunning
from paidup.infra.clock import Clock
from paidup.infra.settings import DatabaseSettings, ServeSettings
from paidup.infra.worker_processes import WorkerProcess
from paidup.invoices import cursor, sync
from paidup.jobs.kinds import Queue
from paidup.payments import refunds, saga, sweep
from paidup.providers import circuit
from paidup.providers.budget import Priority, spending
from paidup.providers.chargebee.responses import read_snapshots
from paidup.serving import exporting, serving
from tests.support.client import TOKEN, Client

DAY = 86_400
BANK_TRANSFER = {"transaction[payment_method]": "bank_transfer"}


async def stock_catalog(control):
    """A price of 1,000 buys 100 credits."""
    await control.create_price("pro-USD", price=1000, credits=100)
    await control.create_price("max-USD", price=3000, credits=300)
    await control.create_price("topup-USD", price=1000, credits=100, item_type="charge")


def database_settings(url, **more):
    return DatabaseSettings(PAIDUP_DATABASE_URL=url, **more)


def serve_settings(sandbox, database_url, redis_url, **more):
    defaults = {
        "PAIDUP_DATABASE_URL": database_url,
        "PAIDUP_REDIS_URL": redis_url,
        "PAIDUP_HTTP_PORT": free_port(),
        "grpc_port": free_port(),
        "host": "127.0.0.1",
        "chargebee_url": sandbox.chargebee_url,
        "chargebee_api_key": sandbox.chargebee_api_key,
        "chargebee_requests_per_minute": 100_000,
        "primer_url": sandbox.primer_url,
        "primer_api_key": sandbox.primer_api_key,
        "primer_webhook_secret": sandbox.webhook_secret,
        "rechecks_per_second": 1000,
        "service_token": TOKEN,
        "canary_interval_seconds": 0,
    }
    return ServeSettings(**defaults | more)


class MovableClock(Clock):
    def __init__(self):
        self.offset = timedelta()

    def now(self):
        return super().now() + self.offset


class World(Client):
    @classmethod
    @asynccontextmanager
    async def started(cls, sandbox, control, database_url, redis_url, run_loops=False, **more):
        settings = serve_settings(sandbox, database_url, redis_url, **more)
        clock = MovableClock()
        clock.offset = timedelta(seconds=max(0, round(await control.now() - clock.now().timestamp())))
        addresses = (f"127.0.0.1:{settings.grpc_port}", f"http://127.0.0.1:{settings.http_port}")
        async with exporting(settings) as exporters, App(settings, clock, exporters.telemetry) as app:
            await app.prepare()
            async with (
                serving(app, settings, exporters, WorkerProcess(), run_loops=run_loops) as servers,
                cls.connected(*addresses, sandbox.webhook_secret) as world,
            ):
                world.app, world.clock, world.control, world.database = app, clock, control, app.database
                world.canary = servers.canary
                await control.configure(
                    webhook_url=world.webhook_url, webhook_clock_skew_seconds=clock.offset.total_seconds()
                )
                yield world
                await control.clear_faults()
                await app.submissions.drain(0)

    # Making things happen

    async def advance(self, seconds):
        """Move our clock and the providers' together."""
        self.clock.offset += timedelta(seconds=seconds)
        await self.control.advance_clock(seconds)
        await self.control.configure(webhook_clock_skew_seconds=self.clock.offset.total_seconds())

    async def work(self):
        """Deliver webhooks, and run jobs until none is due."""
        await self.control.flush_webhooks()
        for _ in range(1000):
            tasks = [task for queue in Queue for task in await self.app.workers.start_due(queue)]
            if not tasks:
                return
            await asyncio.gather(*tasks)
        raise AssertionError("the jobs never came to rest")

    async def run_saga(self, payment_id):
        with spending(Priority.PAYMENT):
            return await saga.advance(self.app, await saga.fetch(self.app, payment_id))

    async def read_events(self):
        term = await cursor.begin_term(self.database)
        await self.app.poller.head_pass(term)
        await self.app.poller.trailing_pass(term)

    async def poll(self):
        await self.read_events()
        await self.work()

    async def settle(self):
        """One turn of everything that the service does by itself."""
        await self.work()
        await self.poll()
        await sweep.sweep(self.app)
        await sweep.run_watchdog(self.app)
        await refunds.watch_returns(self.app)
        await dunning.sweep_renewals(self.app)
        await self.work()
        await self.poll()

    async def recover(self, seconds=60):
        """End all faults, let holds, back-offs and open circuits run out, and work."""
        await self.control.clear_faults()
        for provider in (self.app.chargebee, self.app.primer):
            provider.transport.circuit = circuit.Circuit(provider.transport.provider)
        await self.advance(seconds)
        await self.app.workers.rescue()
        await self.work()

    async def invoice(self, user_id="user-1", price="topup-USD", **more):
        return (await self.control.create_invoice(user_id, price, **more))["id"]

    async def checkout(self, user_id="user-1", price="pro-USD", parked=True, **more):
        made = await self.control.create_subscription(user_id, price, parked=parked, **more)
        return made["subscription"]["id"], made["invoice"]["id"]

    async def pay(self, invoice_id, amount=1000, user_id="user-1", **more):
        return (await self.control.create_payment(invoice_id, user_id, amount, **more))["id"]

    async def buy(self, user_id="user-1", quantity=1):
        """A top-up, paid and credited. Returns the invoice's id and the payment's."""
        invoice_id = await self.invoice(user_id, quantity=quantity)
        payment_id = await self.pay(invoice_id, 1000 * quantity, user_id)
        await self.work()
        return invoice_id, payment_id

    async def open_checkout(self, user_id="user-1", price="pro-USD", key=None, **fields):
        fields = fields if "invoice_id" in fields else fields | {"item_price_id": price}
        return await self.call(
            "CreateCheckout", user_id=user_id, idempotency_key=key or uuid.uuid4().hex, **fields
        )

    async def pay_checkout(self, checkout, **more):
        return (await self.control.pay_client_session(checkout.client_token, **more))["id"]

    async def subscribe(self, user_id="user-1", price="pro-USD", **more):
        """A plan, bought through checkout and credited. Returns the subscription's id."""
        checkout = await self.open_checkout(user_id, price)
        await self.pay_checkout(checkout, **more)
        await self.work()
        return checkout.checkout_id

    async def raise_renewal(self, subscription_id):
        """Move to the next term, and poll, but do not sweep. Returns the new invoice's id."""
        await self.advance_through_term(subscription_id, 1)
        await self.advance(5)
        await self.poll()
        invoices = await self.listed("invoice", subscription_id=subscription_id)
        return max(invoices, key=lambda invoice: invoice["date"])["id"]

    async def collect(self, after=0):
        """Let that many seconds pass, and then one sweep of renewals, with the poller standing still."""
        if after:
            await self.advance(after)
        await dunning.sweep_renewals(self.app)
        await self.work()

    async def staff(self, path, params=None):
        return await self.control.chargebee("POST", path, params or {})

    async def pay_by_transfer(self, invoice_id, **transaction):
        params = BANK_TRANSFER | {f"transaction[{name}]": value for name, value in transaction.items()}
        return await self.staff(f"/invoices/{invoice_id}/record_payment", params)

    async def remove_payment(self, invoice_id, place=0, delete=True):
        """Unless it is deleted, Chargebee keeps it as an excess for later invoices."""
        transaction_id = (await self.at_chargebee("invoice", invoice_id))["linked_payments"][place]["txn_id"]
        await self.staff(f"/invoices/{invoice_id}/remove_payment", {"transaction[id]": transaction_id})
        if delete:
            await self.staff(f"/transactions/{transaction_id}/delete_offline_transaction")

    async def refund_in_chargebee(self, invoice_id, amount, method="bank_transfer"):
        params = {"transaction[amount]": amount, "transaction[date]": int(await self.control.now())}
        params["transaction[payment_method]"] = method
        return await self.staff(f"/invoices/{invoice_id}/record_refund", BANK_TRANSFER | params)

    async def change_plan(self, subscription_id, price, quantity=1):
        params = {
            "subscription_items[item_price_id][0]": price,
            "subscription_items[quantity][0]": quantity,
            "replace_items_list": "true",
            "prorate": "true",
        }
        return await self.staff(f"/subscriptions/{subscription_id}/update_for_items", params)

    async def cancel(self, subscription_id):
        params = {"cancel_option": "immediately", "credit_option_for_current_term_charges": "prorate"}
        return await self.staff(f"/subscriptions/{subscription_id}/cancel_for_items", params)

    async def advance_through_term(self, subscription_id, share):
        subscription = await self.at_chargebee("subscription", subscription_id)
        start, end = subscription["current_term_start"], subscription["current_term_end"]
        await self.advance(start + (end - start) * share - await self.control.now())

    async def pay_what_is_due(self):
        for invoice in await self.listed("invoice", status="payment_due"):
            await self.pay(invoice["id"], invoice["amount_due"], invoice["customer_id"])
        await self.settle()

    async def hear(self, event):
        """Apply one event's snapshots, as its job would, whether or not it has been heard before."""
        await sync.apply(self.app, hints=read_snapshots(json.dumps(event["content"]).encode()).all())

    # Looking

    async def at_chargebee(self, name, resource_id):
        return (await self.control.chargebee("GET", f"/{name}s/{resource_id}"))[name]

    async def listed(self, name, **filters):
        params = {"limit": 100} | {f"{field}[is]": value for field, value in filters.items()}
        return [row[name] for row in (await self.control.chargebee("GET", f"/{name}s", params))["list"]]

    async def recorded(self, type="payment"):
        """Chargebee's transactions, as sorted (reference, amount) pairs."""
        rows = await self.listed("transaction", type=type)
        return sorted((row.get("reference_number", ""), row["amount"]) for row in rows)

    async def requests(self, provider="chargebee", method=None):
        rows = await self.control.requests(provider)
        return [row["path"] for row in rows if method in (None, row["method"])]

    async def entries(self, user_id="user-1"):
        rows = await self.database.fetch(
            "SELECT * FROM ledger_entries WHERE user_id = $1 ORDER BY id", user_id
        )
        return [(row["kind"], row["credits"]) for row in rows]

    async def findings(self):
        return [
            row[0]
            for row in await self.database.fetch("SELECT kind FROM findings WHERE state = 'open' ORDER BY 1")
        ]

    async def state_of(self, payment_id):
        return await self.database.fetchval("SELECT state FROM payments WHERE id = $1", payment_id)

    async def dead_letters(self):
        rows = await self.database.fetch("SELECT * FROM jobs WHERE state = 'dead' ORDER BY id")
        return [(row["kind"], row["subject"], row["dead_reason"]) for row in rows]
