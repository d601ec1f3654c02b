"""Commands that do in Primer what a customer, a bank or staff would."""

from typing import Annotated, Literal

from msgspec import Meta

from paidup.devtools.sandbox.clock import DAY_SECONDS
from paidup.devtools.sandbox.control.command import (
    Amount,
    Command,
    CommandError,
    Currency,
    Id,
    PositiveAmount,
)
from paidup.devtools.sandbox.primer import views
from paidup.devtools.sandbox.primer.declines import Decline
from paidup.devtools.sandbox.primer.notifications import DisputeStatus, DisputeType, PaymentEventType
from paidup.devtools.sandbox.primer.outcomes import (
    Outcome,
    RequiredAction,
    check_decline,
    check_required_action,
)
from paidup.devtools.sandbox.primer.payments import RefundStatus, Status
from paidup.devtools.sandbox.primer.requests import payment_fields
from paidup.devtools.sandbox.primer.vault import MethodType, new_card
from paidup.devtools.sandbox.table import Walk
from paidup.devtools.sandbox.wire import Json, without_none
from paidup.devtools.sandbox.world import World

MAX_PLANNED_OUTCOMES = 1000

Days = Annotated[float, Meta(ge=-3660, le=3660)]


class ChangesStatus(Command, kw_only=True):
    status: Status | None = None
    decline: Decline | None = None
    webhook: bool = True

    def __post_init__(self) -> None:
        check_decline(self.status, self.decline)

    def _report(self, world: World, payment: Json) -> Json:
        if self.webhook:
            world.notifications.send("PAYMENT.STATUS", payment)
        return views.detail(payment, world.switches)


class StartsPayment(ChangesStatus, kw_only=True):
    method_type: MethodType = "PAYMENT_CARD"
    required_action: RequiredAction | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        check_required_action(self.status, self.required_action)

    def _create(self, world: World, fields: Json, captured: int | None = None) -> Json:
        payment = world.payments.create(fields, self.status, captured, self.decline, self.required_action)
        return self._report(world, payment)


class CreatePayment(StartsPayment):
    """`PARTIALLY_SETTLED` captures half by default. `vault` saves a new card on success."""

    order_id: Id
    customer_id: Id | None
    amount: Amount
    currency: Currency = "USD"
    payment_id: Id | None = None
    captured: Amount | None = None
    metadata: Json | None = None
    vault: bool = False

    async def run(self, world: World) -> Json:
        if self.vault and self.customer_id is None:
            raise CommandError("A card can be vaulted only for a customer_id")
        fields = {
            "id": self.payment_id,
            "orderId": self.order_id,
            "customerId": self.customer_id,
            "amount": self.amount,
            "currencyCode": self.currency,
            "metadata": self.metadata,
            "vaultOnSuccess": self.vault,
            "paymentMethod": new_card(self.customer_id, "Visa", method_type=self.method_type),
        }
        return self._create(world, fields, self.captured)


class SetPaymentStatus(ChangesStatus, kw_only=True):
    payment_id: Id
    status: Status
    captured: Amount | None = None

    async def run(self, world: World) -> Json:
        payment = world.payments.get(self.payment_id)
        return self._report(
            world, world.payments.set_status(payment, self.status, self.captured, self.decline)
        )


class PayClientSession(StartsPayment):
    """Makes a new payment each time, until the token expires after 24 hours."""

    client_token: str
    network: Id = "VISA"
    card: Id | None = None
    expires_in_days: Days | None = None

    async def run(self, world: World) -> Json:
        session = world.primer.sessions.payable(self.client_token)
        expires_at = _after(world, self.expires_in_days)
        card = new_card(session.customer_id, self.network, self.card, self.method_type, expires_at)
        fields = payment_fields(session, card)
        if certain := world.payments.certain_decline(fields):
            return self._report(world, world.payments.create(fields, certain[0], decline=certain[1]))
        return self._create(world, fields)


class ShowClientSession(Command):
    """Its `amount` is what would be paid."""

    client_token: str

    async def run(self, world: World) -> Json:
        return world.primer.sessions.view(self.client_token)


class TokenizeCard(Command):
    """As Primer's SDK does when a card is entered. The answer's `token` is for a single use."""

    client_token: str
    network: Id = "VISA"
    card: Id | None = None
    method_type: MethodType = "PAYMENT_CARD"
    expires_in_days: Days | None = None

    async def run(self, world: World) -> Json:
        customer_id = world.primer.sessions.view(self.client_token).get("customerId")
        expires_at = _after(world, self.expires_in_days)
        return world.vault.tokenize(
            new_card(customer_id, self.network, self.card, self.method_type, expires_at)
        )


class SaveMethod(Command):
    customer_id: Id
    network: Id = "VISA"
    card: Id | None = None
    method_type: MethodType = "PAYMENT_CARD"
    expires_in_days: Days | None = None

    async def run(self, world: World) -> Json:
        expires_at = _after(world, self.expires_in_days)
        card = new_card(self.customer_id, self.network, self.card, self.method_type, expires_at)
        return world.vault.save(self.customer_id, card)


class ReplaceMethod(Command):
    """Saves a new card and deletes the old, or keeps the token, as an account updater does."""

    token: Id
    keep_token: bool = False

    async def run(self, world: World) -> Json:
        return world.vault.replace(self.token, self.keep_token)


class DeleteMethod(Command):
    """It stays listed, with `deleted` true."""

    token: Id

    async def run(self, world: World) -> Json:
        return world.vault.delete(self.token)


class PlanCharges(Command):
    customer_id: Id
    outcomes: Annotated[list[Outcome], Meta(max_length=MAX_PLANNED_OUTCOMES)]
    token: Id | None = None

    async def run(self, world: World) -> None:
        saved = [instrument["token"] for instrument in world.vault.instruments(self.customer_id)]
        if self.token not in (None, *saved):
            raise CommandError(f"The customer {self.customer_id} has saved no method with that token")
        world.primer.outcomes.plan(self.customer_id, self.token, self.outcomes)


class ListPayments(Command):
    """In full, oldest first, without the search's lag."""

    order_id: Id | None = None
    customer_id: Id | None = None

    async def run(self, world: World) -> list[Json]:
        wanted = without_none({"orderId": self.order_id, "customerId": self.customer_id})
        hints = {name: [value] for name, value in wanted.items()}
        rows = world.payments.table.walk(Walk("created", descending=False, equal_to=hints, ignore_lag=True))
        return [views.detail(row, world.switches) for _, row in rows if wanted.items() <= row.items()]


class RefundPayment(Command):
    """A `PENDING` refund sends no webhook."""

    payment_id: Id
    amount: PositiveAmount | None = None
    status: RefundStatus = "SETTLED"
    webhook: bool = True

    async def run(self, world: World) -> Json:
        payment = world.payments.refund(world.payments.get(self.payment_id), self.amount, self.status)
        if self.webhook:
            world.notifications.refund_changed(payment, self.status)
        return views.detail(payment, world.switches)


class FinishRefund(Command):
    """Settles or fails the oldest pending refund."""

    payment_id: Id
    status: Literal["SETTLED", "FAILED"] = "SETTLED"
    webhook: bool = True

    async def run(self, world: World) -> Json:
        payment = world.payments.finish_refund(world.payments.get(self.payment_id), self.status)
        if self.webhook:
            world.notifications.refund_changed(payment, self.status)
        return views.detail(payment, world.switches)


class SendDispute(Command):
    """The event has no amount unless one is given."""

    payment_id: Id
    dispute_id: Id = "d1"
    type: DisputeType = "DISPUTE"
    status: DisputeStatus = "OPEN"
    amount: Amount | None = None

    async def run(self, world: World) -> None:
        payment = world.payments.get(self.payment_id)
        world.notifications.dispute(payment, self.dispute_id, self.type, self.status, self.amount)


class SendWebhook(Command):
    payment_id: Id
    event_type: PaymentEventType = "PAYMENT.STATUS"

    async def run(self, world: World) -> None:
        world.notifications.send(self.event_type, world.payments.get(self.payment_id))


class SendTestPing(Command):
    async def run(self, world: World) -> None:
        world.notifications.test_ping()


class FlushWebhooks(Command):
    reverse: bool = False

    async def run(self, world: World) -> None:
        await world.webhooks.flush(self.reverse)


class WebhookDeliveries(Command):
    """Finished attempts. `status` is null where nothing answered."""

    async def run(self, world: World) -> list[Json]:
        return list(world.webhooks.deliveries)


def _after(world: World, days: float | None) -> float | None:
    return None if days is None else world.clock.now() + days * DAY_SECONDS
