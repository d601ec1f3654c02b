"""The demo's scenes. Every balance is read over gRPC, as a frontend would read it."""

import asyncio
import json
import time
from collections.abc import Awaitable, Callable
from typing import Any

from rich.console import Console

from paidup.devtools.demo import catalog
from paidup.devtools.demo.receiver import Inbox
from paidup.devtools.sandbox import SandboxControl
from paidup.v1 import billing_pb2 as api

PATIENCE_SECONDS = 30
# Runs `paidup` with these arguments, and gives its exit status and output.
Command = Callable[..., Awaitable[tuple[int | None, str]]]


class Story:
    def __init__(
        self, control: SandboxControl, stub: Any, token: str, command: Command, console: Console
    ) -> None:
        self._command = command
        self._control = control
        self._stub = stub
        self._metadata = (("authorization", f"Bearer {token}"),)
        self._console = console
        self.all_right = True

    async def tell(self) -> None:
        await catalog.stock(self._control)
        payment_id = await self.a_purchase()
        await self._duplicate_webhook(payment_id)
        top_up_id = await self._lost_webhook()
        await self._stuck_subscription()
        await self._repeated_spend()
        await self._refund(top_up_id)
        await self._won_dispute(payment_id)
        await self._declined_renewal()
        await self._ledger()
        await self._declined_upgrade()
        await self._merge()
        await self._reconciliation(top_up_id)
        await self._hold()

    async def a_purchase(self) -> str:
        self._scene("1. A purchase")
        checkout = await self._checkout("order-1", item_price_id="pro-USD")
        self._say(
            f"user-1 picks a plan of 300 credits. CreateCheckout asks for {_money(checkout)}, "
            "and nothing is invoiced yet."
        )
        await self._expect("user-1", 0, "")
        payment = await self._control.pay_client_session(checkout.client_token)
        self._say(f"Payment {payment['id']} settles at Primer, which sends a webhook.")
        await self._expect("user-1", 300, "active")
        return str(payment["id"])

    async def _duplicate_webhook(self, payment_id: str) -> None:
        self._scene("2. A duplicate webhook")
        for _ in range(3):
            await self._control.send_webhook(payment_id)
        await self._control.flush_webhooks()
        request = api.SubmitPaidInvoiceRequest(user_id="user-1", payment_id=payment_id)
        answer = await self._stub.SubmitPaidInvoice(
            request, metadata=self._metadata, timeout=PATIENCE_SECONDS
        )
        self._say("Primer sends that webhook three more times, and the frontend submits the payment as well.")
        status = api.PaymentStatus.Name(answer.status)
        self._say(f"paidup answers {status}, already_processed={answer.already_processed}.")
        await self._expect("user-1", 300, "active")
        listed = await self._control.chargebee("GET", "/transactions", {"reference_number[is]": payment_id})
        self._check(f"transactions for it in Chargebee: {len(listed['list'])}", len(listed["list"]) == 1)

    async def _lost_webhook(self) -> str:
        self._scene("3. A lost webhook")
        checkout = await self._checkout("order-2", item_price_id="topup-USD")
        payment = await self._control.pay_client_session(checkout.client_token, webhook=False)
        self._say("user-1 buys 100 more. No webhook comes and nobody calls; the sweep finds the payment.")
        await self._expect("user-1", 400, "active")
        return str(payment["id"])

    async def _stuck_subscription(self) -> None:
        self._scene("4. A stuck subscription")
        invoice = (await self._control.create_subscription("user-2", "pro-USD", parked=True))["invoice"]
        self._say("user-2's subscription is parked a year ahead, waiting for its payment.")
        await self._expect("user-2", 0, "future")
        transfer = {"transaction[payment_method]": "bank_transfer"}
        await self._control.chargebee("POST", f"/invoices/{invoice['id']}/record_payment", transfer)
        self._say("Staff record a bank transfer, and forget to start it. The poller and the watchdog notice.")
        await self._expect("user-2", 300, "active")

    async def _repeated_spend(self) -> None:
        self._scene("5. A spend, sent twice")
        for _ in range(2):
            await self._spend("user-1", 30)
        self._say("user-1 spends 30, and the call is repeated with the same key.")
        await self._expect("user-1", 370, "active")

    async def _refund(self, payment_id: str) -> None:
        self._scene("6. A refund")
        await self._control.refund_payment(payment_id, 400)
        self._say(
            "Support refunds 4.00 of the 10.00 USD top-up at Primer, so 40 of its 100 credits come back."
        )
        await self._expect("user-1", 330, "active")
        listed = await _read_until(
            lambda: self._control.chargebee("GET", "/transactions", {"type[is]": "refund"}),
            lambda page: page["list"],
        )
        amounts = [row["transaction"]["amount"] for row in listed["list"]]
        self._check(f"refunds recorded in Chargebee, in cents: {amounts}", amounts == [400])

    async def _won_dispute(self, payment_id: str) -> None:
        self._scene("7. A dispute that is won")
        await self._control.send_dispute(payment_id, status="OPEN")
        self._say("user-1's bank disputes the plan's payment. Its 300 credits are withheld.")
        await self._expect("user-1", 30, "active")
        await self._control.send_dispute(payment_id, status="WON")
        await self._control.send_dispute(payment_id, status="OPEN")
        await self._control.flush_webhooks()
        self._say("The dispute is won. A delayed copy of its first event arrives afterwards.")
        await self._expect("user-1", 330, "active")

    async def _declined_renewal(self) -> None:
        self._scene("8. A declined renewal")
        await self._control.plan_charges("user-1", [{"decline": "INSUFFICIENT_FUNDS"}])
        renewal = await self._control.renew_now((await self._usage("user-1")).subscription.id)
        invoice_id = renewal["invoice"]["id"]
        self._say(f"A month on, Chargebee raises invoice {invoice_id}. paidup charges the saved card.")
        usage = await _read_until(lambda: self._usage("user-1"), _is_declined)
        if not _is_declined(usage):
            return self._check("GetCurrentUsage shows no declined renewal", False)
        overdue = usage.overdue[0]
        days = (overdue.next_attempt_at.seconds - overdue.due_at.seconds) / 86_400
        seen = f"{_money(overdue)} overdue, {overdue.decline_reason}, next try in {days:.0f} days"
        self._check(f"GetCurrentUsage: {seen}", (overdue.invoice_id, usage.balance) == (invoice_id, 330))
        checkout = await self._checkout("order-3", invoice_id=overdue.invoice_id)
        await self._control.pay_client_session(checkout.client_token, network="MASTERCARD")
        self._say("The frontend asks for another card, and user-1 pays that invoice through CreateCheckout.")
        await self._expect("user-1", 630, "active")
        statuses = [payment["status"] for payment in await self._control.payments(customer_id="user-1")][2:]
        self._check(f"payments for the renewal: {', '.join(statuses)}", statuses == ["DECLINED", "SETTLED"])

    async def _ledger(self) -> None:
        request = api.ListLedgerEntriesRequest(user_id="user-1")
        page = await self._stub.ListLedgerEntries(request, metadata=self._metadata, timeout=PATIENCE_SECONDS)
        self._scene("The ledger of user-1")
        for entry in reversed(page.entries):
            self._say(f"{entry.credits:+5} = {entry.balance_after:4}  {entry.reason}")

    async def _declined_upgrade(self) -> None:
        self._scene("9. A declined upgrade")
        checkout = await self._checkout("order-4", item_price_id="starter-USD", user_id="user-6")
        await self._control.pay_client_session(checkout.client_token)
        self._say(f"user-6 buys a plan of 100 credits for {_money(checkout)}, and spends 60.")
        await self._expect("user-6", 100, "active")
        await self._spend("user-6", 60)
        await self._control.plan_charges("user-6", [{"decline": "INSUFFICIENT_FUNDS"}])
        path = f"/subscriptions/{(await self._usage('user-6')).subscription.id}/update_for_items"
        await self._control.chargebee("POST", path, {"subscription_items[item_price_id][0]": "pro-USD"})
        self._say("Staff upgrade it to 300. Chargebee credits the old plan back, and the card is declined.")
        usage = await _read_until(lambda: self._usage("user-6"), _is_declined)
        if not _is_declined(usage):
            return self._check("GetCurrentUsage shows no declined upgrade", False)
        overdue = usage.overdue[0]
        seen = f"user-6: {usage.balance} credits, {_money(overdue)} overdue, {overdue.decline_reason}"
        self._check(seen, usage.balance == 40)
        checkout = await self._checkout("order-5", invoice_id=overdue.invoice_id, user_id="user-6")
        await self._control.pay_client_session(checkout.client_token, network="MASTERCARD")
        self._say("user-6 pays with another card. Only now do the 300 take the place of the 100.")
        await self._expect("user-6", 240, "active")

    async def _merge(self) -> None:
        self._scene("10. A merge")
        checkout = await self._checkout("order-6", item_price_id="topup-USD", user_id="user-7")
        payment = await self._control.pay_client_session(checkout.client_token)
        self._say("The same person signs up again, as user-7, and buys 100.")
        await self._expect("user-7", 100)
        customers = {"from_customer_id": "user-7", "to_customer_id": "user-6"}
        await self._control.chargebee("POST", "/customers/merge", customers)
        await self._control.chargebee("POST", "/customers/user-7/delete")
        self._say("Staff merge user-7 into user-6, which sends no event, and delete the emptied customer.")
        await self._expect("user-6", 340, "active")
        await self._expect("user-7", 0)
        await self._control.refund_payment(payment["id"], 500)
        self._say("Half of user-7's payment is refunded at Primer. Its 50 credits come from user-6.")
        await self._expect("user-6", 290, "active")

    async def _reconciliation(self, payment_id: str) -> None:
        self._scene("11. A reconciliation")
        await self._control.refund_payment(payment_id, 600, webhook=False)
        self._say("The rest of user-1's top-up is refunded, and this time the webhook is lost.")
        await self._expect("user-1", 630, "active")
        arguments = ("reconcile", "--deep", "--grace", "0", "--apply")
        self._say(f"$ paidup {' '.join(arguments)}\n")
        status, output = await self._command(*arguments)
        self._console.print(output)
        self._check(f"exit status {status}", status == 0 and "return_not_applied" in output)
        await self._expect("user-1", 570, "active")

    async def _hold(self) -> None:
        self._scene("12. A hold")
        options = {"metadata": self._metadata, "timeout": PATIENCE_SECONDS}
        job = api.HoldCreditsRequest(user_id="user-1", credits=200, idempotency_key="job-2", feature="render")
        hold = await self._stub.HoldCredits(job, **options)
        self._say("user-1 starts a render that may cost up to 200 credits, which are set aside.")
        await self._expect("user-1", 370, held=200)
        for _ in range(2):
            capture = api.CaptureHoldRequest(user_id="user-1", hold_id=hold.hold_id, credits=120)
            await self._stub.CaptureHold(capture, **options)
        self._say("It costs 120. The capture is sent twice, and the other 80 go back.")
        await self._expect("user-1", 450)
        job.idempotency_key, job.ttl_seconds = "job-3", 1
        hold = await self._stub.HoldCredits(job, **options)
        self._say(f"Another render holds 200 for a second, leaving {hold.balance}, and its worker dies.")
        await self._expect("user-1", 450)

    async def an_event(self, inbox: Inbox) -> None:
        self._scene("13. An event")

        async def warnings() -> list[Any]:
            return [event for event in inbox.events.values() if event["type"] == "balance.low"]

        checkout = await self._checkout("order-events", item_price_id="topup-USD", user_id="user-9")
        await self._control.pay_client_session(checkout.client_token)
        await self._expect("user-9", 100)
        await self._spend("user-9", 95)
        self._say("user-9 buys 100 and spends 95. This is posted to a receiver, which checks its signature:")
        arrived = await _read_until(warnings, bool)
        self._check(" ".join(map(json.dumps, arrived)), [it["data"]["balance"] for it in arrived] == [5])
        request = api.ListEventsRequest(user_id="user-9")
        page = await self._stub.ListEvents(request, metadata=self._metadata, timeout=PATIENCE_SECONDS)

        async def missing() -> list[str]:
            return [event.id for event in page.events if event.id not in inbox.events]

        listed = ", ".join(event.type for event in page.events)
        is_same = not await _read_until(missing, lambda ids: not ids)
        self._check(f"ListEvents has what the receiver got: {listed}", is_same and len(page.events) == 3)

    async def leave_some_work(self) -> None:
        self._scene("Left for you, in the console")
        invoice = await self._control.create_invoice("user-4", "topup-USD")
        await self._control.create_payment("no-such-order", "user-4", 1000)
        self._say(f"user-4 paid with a wrong order id. Attach the payment to invoice {invoice['id']}.")
        invoice = await self._control.create_invoice("user-5", "topup-USD")
        for _ in range(2):
            await self._control.create_payment(invoice["id"], "user-5", 1000)
        self._say("user-5 paid one invoice twice.")
        await self._control.add_event("invoice_updated", {"invoice": {"id": "garbled"}})
        self._say("Chargebee sent an event that cannot be read, which becomes a dead letter.")

    async def _checkout(
        self, key: str, item_price_id: str = "", invoice_id: str = "", user_id: str = "user-1"
    ) -> Any:
        request = api.CreateCheckoutRequest(
            user_id=user_id, idempotency_key=key, item_price_id=item_price_id, invoice_id=invoice_id
        )
        return await self._stub.CreateCheckout(request, metadata=self._metadata, timeout=10)

    async def _spend(self, user_id: str, credits: int) -> None:
        request = api.SpendCreditsRequest(
            user_id=user_id, credits=credits, idempotency_key="job-1", description="Rendered a video"
        )
        await self._stub.SpendCredits(request, metadata=self._metadata, timeout=PATIENCE_SECONDS)

    async def _usage(self, user_id: str) -> Any:
        request = api.GetCurrentUsageRequest(user_id=user_id)
        return (await self._stub.GetCurrentUsage(request, metadata=self._metadata, timeout=10)).usage

    async def _expect(
        self, user_id: str, balance: int, subscription: str | None = None, held: int = 0
    ) -> None:
        def is_right(usage: Any) -> bool:
            is_at_rest = usage.balance == balance and usage.pending_payments == 0 and not usage.overdue
            return is_at_rest and usage.held == held and subscription in (None, usage.subscription.status)

        began = time.monotonic()
        usage = await _read_until(lambda: self._usage(user_id), is_right)
        seen = f"{user_id}: {usage.balance} credits" + (f", {usage.held} held" if usage.held else "")
        if subscription is not None:
            seen += f", subscription {usage.subscription.status or 'none'}"
        seen += f" (after {time.monotonic() - began:.1f} s)"
        self._check(seen if is_right(usage) else f"{seen}; expected {balance}", is_right(usage))

    def _scene(self, title: str) -> None:
        self._console.print(f"\n{title}", style="bold")

    def _say(self, text: str) -> None:
        self._console.print(f"   {text}")

    def _check(self, text: str, is_right: bool) -> None:
        self.all_right &= is_right
        self._console.print(
            f"   {'ok   ' if is_right else 'WRONG'} {text}", style="green" if is_right else "red"
        )


def _is_declined(usage: Any) -> bool:
    return any(it.decline_reason and it.HasField("next_attempt_at") for it in usage.overdue)


def _money(priced: Any) -> str:
    return f"{priced.amount / 100:.2f} {priced.currency_code}"


async def _read_until(read: Callable[[], Awaitable[Any]], is_right: Callable[[Any], bool]) -> Any:
    deadline = time.monotonic() + PATIENCE_SECONDS
    while not is_right(value := await read()) and time.monotonic() < deadline:  # noqa: ASYNC110
        await asyncio.sleep(0.05)
    return value
