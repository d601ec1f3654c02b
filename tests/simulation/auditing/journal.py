"""What the providers' books do not show: the answers that a frontend got, and what people really did."""

from collections import defaultdict
from dataclasses import dataclass, replace

import grpc
from google.protobuf.json_format import MessageToDict

SPEND, REVERSAL, GOODWILL = "spend", "reversal", "grant"
HOLD, CAPTURE, RELEASE = "hold", "capture", "release"
_DONE, REFUSED, UNKNOWN = "spent", "refused", "unknown"
FAILED = ("DECLINED", "FAILED", "CANCELLED")
_HELD, _GONE = ("OPEN", "CHALLENGED"), ("LOST", "ACCEPTED", "EXPIRED")


@dataclass
class Request:
    """A call that changes a wallet by `credits`, which is below zero for a spend."""

    method: str
    fields: dict
    credits: int
    outcome: str = UNKNOWN
    # An answer that contradicts an earlier one to the same call.
    contradiction: str | None = None
    entry_id: str | None = None
    # A repeat was told so. That shows that the spend or hold was made, but not its entry.
    is_reversed: bool = False
    # Of a hold, in Unix time.
    expires_at: float | None = None

    @property
    def is_acknowledged(self):
        return self.outcome == _DONE


@dataclass(frozen=True)
class Checkout:
    user_id: str
    key: str
    fields: dict
    # None while the call has had no answer.
    amount: int | None = None
    # The answer of GetQuote just before, if it was asked.
    quote: object = None
    # The caller was told that it is done.
    is_completed: bool = False
    # From the service's own row, as Chargebee marks neither a change nor its invoice.
    at: float = 0
    invoice_id: str | None = None
    is_automatic: bool = False

    @property
    def is_change(self):
        return "subscription_id" in self.fields

    @property
    def lines(self):
        """The quantity of each item price that it names."""
        lines = [self.fields, *self.fields.get("addons", ())]
        return {it["item_price_id"]: it.get("quantity", 1) for it in lines if "item_price_id" in it}


@dataclass
class Consent:
    """A call of SetAutoTopUp. Without an item price, it switches the top-up off."""

    at: float
    fields: dict
    # Until it was answered, the one before may have held. If it never was, either may hold.
    answered_at: float | None = None


@dataclass
class RefundAsk:
    """An operator has applied this preview of a refund, once or more."""

    code: str
    amount: int
    is_acknowledged: bool = False
    is_withdrawn: bool = False


@dataclass(frozen=True)
class Returned:
    """What has gone back for good and what a bank is holding, together never more than was paid."""

    gone: int
    withheld: int
    # A refund and a chargeback can add up to more.
    beyond_the_payment: int = 0

    @property
    def total(self):
        return self.gone + self.withheld


@dataclass(frozen=True)
class Move:
    giver: str
    receiver: str
    done_by: float
    # The giver's invoices that had given their credits by then.
    credited: list[str]


class Journal:
    def __init__(self):
        self.requests = {}  # By user, kind and key.
        self.disputes = {}  # By payment and dispute: its status at the bank, and its amount.
        self.refund_asks = defaultdict(list)  # By payment.
        self.copies = {}  # By refund in Chargebee: the Primer payment whose refund staff were recording.
        self.merges = {}  # By emptied customer: the one that they were merged into.
        self.moves = {}  # By subscription.
        self.revived = set()  # Subscriptions that staff reactivated.
        self.repriced = set()  # Item prices that have not always cost the same.
        self.term_moves = defaultdict(list)  # By subscription: (the end before, the end after).
        self.disturbed = set()  # Invoices that staff reopened, ended or took a note off.
        self.collectable = set()  # Subscriptions whose owners expect each invoice to be charged.
        self.checkouts = {}  # By id.
        self.orders = {}  # The same by user and key, with those whose call got no answer.
        self.staff_changes = defaultdict(list)  # By subscription: (when, the items that staff asked for).
        self.readdressed = {}  # By user: when they last sent billing details.
        self.consents = defaultdict(list)  # By user.
        self.card_changes = defaultdict(list)  # By user: when they added, chose or removed a card.
        self.wrong_answers = []  # Those that contradict what the caller knows: (user, call, how).
        self.clock_lag = 0  # The most by which the service's clock was behind the providers'.
        self.crashes = []  # Calls that met a bug: (user, call, message).

    async def checkout(self, client, user_id, key, quote=None, **fields):
        """Returns the answer of `CreateCheckout`, or of `ChangeSubscription`. A refusal is raised."""
        order = self.orders.setdefault((user_id, key), Checkout(user_id, key, fields, quote=quote))
        method = "ChangeSubscription" if order.is_change else "CreateCheckout"
        answer = await client.call(method, user_id=user_id, idempotency_key=key, **fields)
        is_completed = MessageToDict(answer)["status"] == "PAYMENT_STATUS_COMPLETED"
        self.checkouts[answer.checkout_id] = replace(order, amount=answer.amount, is_completed=is_completed)
        return answer

    async def refund(self, shown, applying):
        """Await the applying of a refund's preview. A refusal is raised."""
        asks = self.refund_asks[shown.payment_id]
        ask = next((it for it in asks if it.code == shown.code), None)
        if ask is None:
            asks.append(ask := RefundAsk(shown.code, shown.amount))
        made = await applying
        ask.is_acknowledged = True
        return made

    async def set_top_up(self, world, user_id, **fields):
        consent = Consent(world.clock.now().timestamp(), fields)
        self.consents[user_id].append(consent)
        try:
            await world.call("SetAutoTopUp", user_id=user_id, **fields)
        except grpc.aio.AioRpcError as error:
            if error.code() is grpc.StatusCode.FAILED_PRECONDITION:
                self.consents[user_id].pop()
            raise
        consent.answered_at = world.clock.now().timestamp()

    async def spend(self, client, user_id, credits, key, allow_debt=False):
        """Returns "spent", "refused" or "unknown". Calling again with the same key is the retry."""
        fields = {"credits": credits, "allow_debt": allow_debt}
        return await self._ask(client, user_id, SPEND, key, Request("SpendCredits", fields, -credits))

    async def reverse(self, client, user_id, key):
        credits = -self.requests[user_id, SPEND, key].credits
        return await self._ask(client, user_id, REVERSAL, key, Request("ReverseSpend", {}, credits))

    async def reverse_part(self, client, user_id, key, credits, part):
        request = Request("ReverseSpend", {"credits": credits, "reversal_key": part}, credits)
        return await self._ask(client, user_id, f"{REVERSAL} {part}", key, request)

    async def hold(self, client, user_id, credits, key, seconds):
        fields = {"credits": credits, "ttl_seconds": seconds, "feature": "render"}
        return await self._ask(client, user_id, HOLD, key, Request("HoldCredits", fields, -credits))

    async def capture(self, client, user_id, key, credits):
        fields = {"hold_id": self.requests[user_id, HOLD, key].entry_id, "credits": credits}
        return await self._ask(client, user_id, CAPTURE, key, Request("CaptureHold", fields, -credits))

    async def release(self, client, user_id, key):
        fields = {"hold_id": self.requests[user_id, HOLD, key].entry_id}
        return await self._ask(client, user_id, RELEASE, key, Request("ReleaseHold", fields, 0))

    async def grant(self, client, user_id, credits, key):
        fields = {"credits": credits, "reason": "Goodwill"}
        return await self._ask(client, user_id, GOODWILL, key, Request("GrantCredits", fields, credits))

    def is_in_doubt(self, user_id):
        return any(
            name[0] == user_id and request.outcome == UNKNOWN for name, request in self.requests.items()
        )

    async def resolve(self, client):
        """Repeats each call whose outcome is unknown. One that is still unanswered fails the audit."""
        for name, request in list(self.requests.items()):
            if request.outcome == UNKNOWN:
                await self._ask(client, *name, request)

    async def dispute(
        self, control, payment_id, dispute_id, status="OPEN", type="DISPUTE", amount=None, is_stale=False
    ):
        """A stale message tells of a step that the bank has already left behind."""
        await control.send_dispute(payment_id, dispute_id, type=type, status=status, amount=amount)
        if type != "RETRIEVAL" and not is_stale:
            self.disputes.setdefault(payment_id, {})[dispute_id] = (status, amount)

    async def record_refund(self, control, invoice_id, amount, method, copy_of=None, reference=None):
        """Staff enter a refund. It is money that they sent, unless it copies a Primer payment's refund."""
        params = {
            "transaction[amount]": amount,
            "transaction[date]": int(await control.now()),
            "transaction[payment_method]": method,
            "transaction[reference_number]": reference,
            "credit_note[create_reason_code]": "Goodwill",
        }
        made = await control.chargebee("POST", f"/invoices/{invoice_id}/record_refund", params)
        if copy_of:
            self.copies[made["transaction"]["id"]] = copy_of

    async def reprice(self, control, price_id, price):
        self.repriced.add(price_id)
        await control.update_price(price_id, price=price)

    def returned(self, payment):
        whole = payment["amount"]
        if payment["status"] in FAILED:
            return Returned(whole, 0)
        disputes = self.disputes.get(payment["id"], {}).values()
        gone = sum(amount or whole for status, amount in disputes if status in _GONE) + sum(
            each["amount"]
            for each in payment["transactions"]
            if each["transactionType"] == "REFUND" and each["processorStatus"] == "SETTLED"
        )
        withheld = sum(amount or whole for status, amount in disputes if status in _HELD)
        return Returned(min(whole, gone), min(max(0, whole - gone), withheld), max(0, gone - whole))

    def account_of(self, user_id):
        while user_id in self.merges:
            user_id = self.merges[user_id]
        return user_id

    def ids_of(self, account):
        return {account} | {user_id for user_id in self.merges if self.account_of(user_id) == account}

    def term_end(self, subscription_id, end, slack):
        """When the term that was to end at about `end` really does."""
        for before, after in self.term_moves.get(subscription_id, ()):
            if abs(before - end) <= slack:
                end = after
        return end

    async def _ask(self, client, user_id, kind, key, request):
        request = self.requests.setdefault((user_id, kind, key), request)
        if not request.is_acknowledged:
            request.outcome = UNKNOWN
        try:
            answer = await client.call(request.method, user_id=user_id, idempotency_key=key, **request.fields)
        except grpc.aio.AioRpcError as error:
            if error.code() not in (grpc.StatusCode.FAILED_PRECONDITION, grpc.StatusCode.NOT_FOUND):
                return UNKNOWN
            reason = dict(error.trailing_metadata()).get("paidup-reason")
            if kind == HOLD and reason in ("hold_expired", "hold_released"):
                request.outcome, request.is_reversed = _DONE, True
                return REFUSED
            if reason == "spend_reversed":
                request.outcome, request.is_reversed = _DONE, True
                if (user_id, REVERSAL, key) not in self.requests:
                    request.contradiction = "is said to be reversed, which nobody asked for"
                return REFUSED
            if request.is_acknowledged:
                request.contradiction = "was acknowledged, and refused when repeated"
            else:
                request.outcome = REFUSED
            return REFUSED
        entry_id = answer.hold_id if kind == HOLD else getattr(answer, "entry_id", None)
        if request.entry_id not in (None, entry_id):
            request.contradiction = f"was answered with entries {request.entry_id} and {entry_id}"
        request.outcome, request.entry_id = _DONE, entry_id
        if kind == HOLD:
            request.expires_at = answer.expires_at.seconds
        return _DONE
