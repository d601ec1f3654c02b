"""An order: what was asked for, what was quoted, and the checkout that holds both."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from datetime import datetime, timedelta
from enum import StrEnum

import msgspec

from paidup.providers.chargebee.records import Discount, SubscriptionItem

# For a price that moves: a change's by the second, and a coupon's with each redemption.
QUOTE_LIFETIME = timedelta(hours=1)


class CheckoutKind(StrEnum):
    PLAN = "plan"
    TOP_UP = "top_up"
    INVOICE = "invoice"
    CHANGE = "change"


class OrderLine(msgspec.Struct, frozen=True):
    item_price_id: str
    quantity: int = 1


class Order(msgspec.Struct, frozen=True, kw_only=True, omit_defaults=True):
    """What the caller asked for: a purchase, an invoice to pay, or a change of subscription."""

    item_price_id: str | None = None
    # None keeps a subscription's.
    quantity: int | None = 1
    addons: tuple[OrderLine, ...] = ()
    coupon_codes: tuple[str, ...] = ()
    trial: bool = False
    invoice_id: str | None = None
    is_change: bool = False
    # None means the user's current one.
    subscription_id: str | None = None
    remove_addons: tuple[str, ...] = ()
    payment_method_id: str | None = None


class Timing(StrEnum):
    NOW = "now"
    TERM_END = "term_end"
    # Takes back a scheduled change.
    UNDO = "undo"


class Change(msgspec.Struct, frozen=True, kw_only=True, omit_defaults=True):
    """The subscription as it was when a change was quoted. Times are by Chargebee's clock."""

    timing: Timing
    before: tuple[SubscriptionItem, ...]
    quoted_at: int
    # The end of its term, or of its trial.
    term_end: int
    is_in_trial: bool = False

    @property
    def trial_end(self) -> int | None:
        return self.term_end if self.is_in_trial else None


class Quote(msgspec.Struct, frozen=True, kw_only=True, omit_defaults=True):
    """What fulfilment sends to Chargebee, and what the buyer was told would come of it."""

    # For a change, all that the subscription will hold.
    items: tuple[SubscriptionItem, ...] = ()
    change: Change | None = None
    raises_invoice: bool = True
    # The invoice's, before any credit is applied.
    total: int = 0
    # By the order's own coupons.
    discounts: tuple[Discount, ...] = ()
    # The credit for the rest of the term that a change replaces.
    unused_time: int = 0
    # For a whole period, or the trial. None if only the invoice can tell.
    credits: int | None = None
    # Its session is closed then, sooner than Primer would.
    valid_until: datetime | None = None


@dataclass(frozen=True, kw_only=True)
class Checkout:
    id: str
    user_id: str
    idempotency_key: str
    kind: CheckoutKind
    order: Order
    quote: Quote
    amount: int
    currency: str
    client_token: str = field(repr=False)
    created_at: datetime
    expires_at: datetime
    subscription_id: str | None = None
    # The site has calendar billing, so the subscription is aligned only after a whole first term.
    aligns_later: bool = False
    invoice_id: str | None = None
    fulfilled_at: datetime | None = None
    refusal: str | None = None
    # An automatic top-up made it, and not a call.
    is_automatic: bool = False

    @property
    def is_free(self) -> bool:
        return self.amount == 0

    @property
    def price_can_drift(self) -> bool:
        return bool(self.quote.change or self.quote.discounts)

    @property
    def has_ended(self) -> bool:
        return bool(self.invoice_id or self.fulfilled_at or self.refusal)

    @property
    def coupons(self) -> set[str]:
        return coupons_of(self.order, self.quote)

    @property
    def uses_credit(self) -> bool:
        """Whether its price counts on credit that the user has in Chargebee, besides a change's own."""
        return self.quote.total - self.quote.unused_time > self.amount

    @property
    def can_have_rivals(self) -> bool:
        return self.kind is not CheckoutKind.TOP_UP or self.uses_credit or bool(self.coupons)

    def is_rival_of(self, other: "Checkout") -> bool:
        """Whether the two must not both be paid."""
        if CheckoutKind.INVOICE in (self.kind, other.kind):
            return self.kind is other.kind and self.invoice_id == other.invoice_id
        is_for_the_same = (other.kind, other.subscription_id) == (self.kind, self.subscription_id)
        return not other.has_ended and (
            (is_for_the_same and self.kind is not CheckoutKind.TOP_UP)
            or (self.uses_credit and other.uses_credit)
            or bool(self.coupons & other.coupons)
        )

    @property
    def buys(self) -> str:
        """What it is for, in words."""
        if self.kind is CheckoutKind.INVOICE:
            return f"invoice {self.invoice_id}"
        items = in_words(self.quote.items)
        if change := self.quote.change:
            words = {Timing.NOW: "a change to", Timing.TERM_END: "a change at the term's end to"}
            return f"{words.get(change.timing, 'staying on')} {items}"
        return f"a trial of {items}" if self.order.trial else items


def coupons_of(order: Order, quote: Quote) -> set[str]:
    """Return the codes that were typed, and the coupons that they turned out to be."""
    names = (*order.coupon_codes, *(it.coupon_id for it in quote.discounts))
    return {name.casefold() for name in names if name}


def quantities(items: Iterable[SubscriptionItem]) -> dict[str, int]:
    return {item.item_price_id: item.quantity or 1 for item in items}


def in_words(items: Iterable[SubscriptionItem]) -> str:
    counted = quantities(items).items()
    return " and ".join(f"{count:,} of {price_id}" if count > 1 else price_id for price_id, count in counted)
