"""The parameters and paths of paidup's requests to Chargebee."""

from collections.abc import Collection
from datetime import datetime
from urllib.parse import quote

from paidup.infra.clock import to_unix
from paidup.providers import currencies
from paidup.providers.chargebee.records import CreditNote, Invoice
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


def subscription(checkout_id: str, price_id: str, quantity: int, *, aligns_later: bool = False) -> Parameters:
    return {
        **(_WHOLE_FIRST_TERM if aligns_later else {}),
        "id": checkout_id,
        "auto_collection": "off",
        "invoice_immediately": "true",
        "trial_end": 0,  # The first term has been paid for.
        **_item("subscription_items", price_id, quantity),
    }


def charge(checkout_id: str, user_id: str, price_id: str, quantity: int, currency: str) -> Parameters:
    return {
        "customer_id": user_id,
        "currency_code": currency,
        "po_number": checkout_id,
        "auto_collection": "off",
        **_item("item_prices", price_id, quantity),
    }


def subscription_estimate(price_id: str, quantity: int, *, aligns_later: bool = False) -> Parameters:
    return {
        **(_WHOLE_FIRST_TERM if aligns_later else {}),
        "invoice_immediately": "true",
        "subscription[trial_end]": 0,
        **_item("subscription_items", price_id, quantity),
    }


def charge_estimate(user_id: str, price_id: str, quantity: int, currency: str) -> Parameters:
    return {
        "invoice[customer_id]": user_id,
        "currency_code": currency,
        **_item("item_prices", price_id, quantity),
    }


def payment(payment_id: str, amount: int, currency: str, date: datetime | None) -> Parameters:
    return {
        "transaction[payment_method]": "other",  # Chargebee does not offer "card" here.
        "transaction[amount]": amount // currencies.chargebee_unit(currency),
        "transaction[reference_number]": payment_id,
        **({"transaction[date]": to_unix(date)} if date else {}),
        "comment": "Paid at Primer; recorded by paidup.",
    }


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


def _item(field: str, price_id: str, quantity: int) -> Parameters:
    # A flat fee takes no quantity.
    more = {f"{field}[quantity][0]": quantity} if quantity > 1 else {}
    return {f"{field}[item_price_id][0]": price_id, **more}


def fits_a_path(resource_id: str) -> bool:
    """False if a server could normalise the id into another, as `a/../b` and `b/` both become `b`."""
    return not {"", ".", ".."}.intersection(resource_id.split("/"))


def path_of(*segments: str) -> str:
    """Join a path. Chargebee finds an id with a slash only if that slash is left unescaped."""
    return "".join(f"/{quote(segment, safe='/' if fits_a_path(segment) else '')}" for segment in segments)
