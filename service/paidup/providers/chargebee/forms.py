"""The parameters and paths of paidup's requests to Chargebee."""

from collections.abc import Collection, Sequence
from datetime import datetime
from urllib.parse import quote

from paidup.infra.clock import to_unix
from paidup.providers import currencies
from paidup.providers.chargebee.records import (
    WAIVER_NOTE,
    Coupon,
    CreditNote,
    Discount,
    Invoice,
    SubscriptionItem,
)
from paidup.providers.transport import Parameters

CANCEL_WITH_THE_TERM = {"cancel_option": "end_of_term"}
# Credits nothing back and writes nothing off, whatever the site's defaults are.
CANCEL_AT_ONCE = {
    "cancel_option": "immediately",
    "credit_option_for_current_term_charges": "none",
    "account_receivables_handling": "no_action",
}
# For a site that demands a reason code, where none is set. Chargebee's own lists have it.
FALLBACK_REASON = "Other"
# Under calendar billing the first term is then whole, and costs what was quoted.
_WHOLE_FIRST_TERM = {"billing_alignment_mode": "delayed"}
Items = Sequence[SubscriptionItem]
Form = dict[str, str | int]
WITHOUT_BALANCES: Form = {"use_existing_balances": "false"}


# Selling. Each estimate takes the same values as the write that it stands for.


def subscription(checkout_id: str, items: Items, *, trial: bool = False, aligns_later: bool = False) -> Form:
    return {
        **(_WHOLE_FIRST_TERM if aligns_later else {}),
        "id": checkout_id,
        "auto_collection": "off",
        "invoice_immediately": "true",
        **({} if trial else {"trial_end": 0}),
        **_subscription_items(items),
    }


def subscription_estimate(items: Items, *, trial: bool = False, aligns_later: bool = False) -> Form:
    return {
        **(_WHOLE_FIRST_TERM if aligns_later else {}),
        "invoice_immediately": "true",
        **({} if trial else {"subscription[trial_end]": 0}),
        **_subscription_items(items),
    }


def charge(checkout_id: str, user_id: str, items: Items, currency: str) -> Form:
    return {
        "customer_id": user_id,
        "currency_code": currency,
        "po_number": checkout_id,
        "auto_collection": "off",
        **_items("item_prices", items),
    }


def charge_estimate(user_id: str, items: Items, currency: str) -> Form:
    return {"invoice[customer_id]": user_id, "currency_code": currency, **_items("item_prices", items)}


def change(items: Items, *, at_term_end: bool, trial_end: int | None = None) -> Form:
    """`trial_end` keeps a running trial's end, which the new plan's own trial would move."""
    at_once: Form = {"change_option": "immediately", "prorate": "true", "invoice_immediately": "true"}
    return {
        **({"change_option": "end_of_term"} if at_term_end else at_once),
        "replace_items_list": "true",
        "reactivate": "false",
        **({"trial_end": trial_end} if trial_end else {}),
        **_subscription_items(items),
    }


def change_estimate(
    subscription_id: str, items: Items, *, at_term_end: bool, trial_end: int | None = None
) -> Form:
    return {
        "subscription[id]": subscription_id,
        **({"subscription[trial_end]": trial_end} if trial_end else {}),
        **change(items, at_term_end=at_term_end),
    }


def coupons(codes: Sequence[str]) -> Form:
    return {f"coupon_ids[{index}]": code for index, code in enumerate(codes)}


def discounts_like(coupon: Coupon | None, applied: Discount, currency: str) -> list[Form]:
    """Return manual discounts that do what the coupon did. One that cannot be copied is given once."""
    once: Form = {"apply_on": "invoice_amount", "duration_type": "one_time"}
    once["amount"] = applied.amount // currencies.chargebee_unit(currency)
    if coupon is None or not (coupon.discount_percentage or coupon.discount_amount):
        return [once]
    terms: Form = {"duration_type": coupon.duration_type}
    if coupon.discount_percentage:
        terms["percentage"] = f"{coupon.discount_percentage:g}"
    else:
        terms["amount"] = coupon.discount_amount or 0
    if coupon.period and coupon.period_unit:
        terms |= {"period": coupon.period, "period_unit": coupon.period_unit}
    if coupon.apply_on == "invoice_amount":
        is_limited = any(it.constraint != "all" for it in coupon.item_constraints)
        return [once if is_limited else terms | {"apply_on": "invoice_amount"}]
    on_items = [
        terms | {"apply_on": "specific_item_price", "item_price_id": it} for it in applied.item_price_ids
    ]
    return on_items or [once]


def discounts(rows: Sequence[Form], *, recur: bool, is_change: bool = False) -> Form:
    """A one-off invoice's discounts have no duration."""
    left_out = () if recur else ("duration_type", "period", "period_unit")
    return {
        f"discounts[{name}][{index}]": value
        for index, row in enumerate(rows)
        for name, value in (row | ({"operation_type": "add"} if is_change else {})).items()
        if name not in left_out
    }


def waiver(invoice: Invoice, amount: int, reason_code: str | None) -> Form:
    return {
        "reference_invoice_id": invoice.id,
        "type": "adjustment",
        "total": amount // currencies.chargebee_unit(invoice.currency_code),
        "customer_notes": WAIVER_NOTE,
        **({"create_reason_code": reason_code} if reason_code else {"reason_code": "waiver"}),
    }


def _subscription_items(items: Items) -> Form:
    charges = (index for index, item in enumerate(items) if not item.is_recurring)
    at_once: Form = {f"subscription_items[charge_on_option][{index}]": "immediately" for index in charges}
    return _items("subscription_items", items) | at_once


def _items(field: str, items: Items) -> Form:
    form: Form = {}
    for index, item in enumerate(items):
        form[f"{field}[item_price_id][{index}]"] = item.item_price_id
        if item.quantity:
            form[f"{field}[quantity][{index}]"] = item.quantity
    return form


# Recording and cancelling


def payment(payment_id: str, amount: int, currency: str, date: datetime | None) -> Parameters:
    return {
        "transaction[payment_method]": "other",  # Chargebee does not offer "card" here.
        "transaction[amount]": amount // currencies.chargebee_unit(currency),
        "transaction[reference_number]": payment_id,
        **({"transaction[date]": to_unix(date)} if date else {}),
        "comment": "Paid at Primer; recorded by paidup.",
    }


def payment_without_reference(payment_id: str, amount: int, currency: str) -> Parameters:
    """Undated, and named in the other field that a record is found by."""
    form = dict(payment(payment_id, amount, currency, None))
    form["transaction[id_at_gateway]"] = form.pop("transaction[reference_number]")
    return form


def refund(
    on: Invoice | CreditNote,
    reference: str,
    amount: int,
    date: int,
    is_chargeback: bool,
    reason_code: str | None,
) -> Parameters:
    parameters: dict[str, str | int] = {
        "transaction[payment_method]": "chargeback" if is_chargeback else "other",
        "transaction[amount]": amount // currencies.chargebee_unit(on.currency_code),
        "transaction[reference_number]": reference,
        "transaction[date]": date,
        "comment": "Returned at Primer; recorded by paidup.",
    }
    if reason_code:
        name = "credit_note[create_reason_code]" if isinstance(on, Invoice) else "refund_reason_code"
        parameters[name] = reason_code
    elif isinstance(on, Invoice) and is_chargeback:  # Deprecated, and perhaps refused beside the other.
        parameters["credit_note[reason_code]"] = "chargeback"
    return parameters


def cancellation(*, at_once: bool, reason: str | None, demanded: Collection[str]) -> Parameters:
    """`demanded` are the parameters that Chargebee's refusals named.

    Only a refusal shows that the site requires a reason, or that the subscription has a contract.
    """
    form = dict(CANCEL_AT_ONCE if at_once else CANCEL_WITH_THE_TERM)
    if reason or "cancel_reason_code" in demanded:
        form["cancel_reason_code"] = reason or FALLBACK_REASON
    # A contract is never broken off: that can raise a fee.
    if "contract_term_cancel_option" in demanded and not at_once:
        del form["cancel_option"]
        form["contract_term_cancel_option"] = "end_of_contract_term"
    return form


def fits_a_path(resource_id: str) -> bool:
    """False if a server could normalise the id into another, as `a/../b` and `b/` both become `b`."""
    return not {"", ".", ".."}.intersection(resource_id.split("/"))


def path_of(*segments: str) -> str:
    """Join a path. Chargebee finds an id with a slash only if that slash is left unescaped."""
    return "".join(f"/{quote(segment, safe='/' if fits_a_path(segment) else '')}" for segment in segments)
