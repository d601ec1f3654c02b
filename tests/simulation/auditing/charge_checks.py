"""Whether any invoice took its money twice. No finding excuses a charge of the service's own."""

from datetime import datetime, timedelta

from tests.simulation.auditing import promises
from tests.simulation.auditing.journal import FAILED
from tests.simulation.auditing.report import Complaint

# By then Primer lists a payment, whatever became of its webhook.
LISTED_AFTER = timedelta(minutes=5)
# A charge this soon after a decline was on its way already.
AT_ONCE = timedelta(seconds=5)


def is_charge(payment):
    """Made with a saved method, while the customer was away."""
    return payment["paymentMethod"].get("paymentType") == "SUBSCRIPTION"


def check_invoices(books, stored, journal):
    for invoice_id, invoice in books.invoices.items():
        payments = [] if invoice["deleted"] else books.payments_for[invoice_id]
        kept = {
            it["id"]: it["amount"] - journal.returned(it).gone for it in payments if it["status"] == "SETTLED"
        }
        problems = list(_check_charges(books, invoice, payments, kept))
        # A customer can pay twice, and that has to be a finding.
        total, settled = sum(kept.values()), [it for it in payments if it["id"] in kept]
        if len(kept) > 1 and total > invoice["total"] and not stored.has_any_finding(settled):
            detail = f"of {invoice['total']} took {total} in {len(kept)} payments, with no finding"
            problems.append(("charged_twice", detail))
        for kind, detail in problems:
            yield Complaint(kind, invoice["customer_id"], f"invoice {invoice_id}", detail)


def _check_charges(books, invoice, payments, kept):
    for position, charge in enumerate(payments):
        if not is_charge(charge):
            continue
        if not _fits(books, charge, invoice) or charge["amount"] > invoice["total"]:
            yield "wrong_charge", f"does not fit its charge {charge['id']}"
        made_at = _time(charge, "date")
        if (end := promises.ended_term(books, invoice)) and made_at.timestamp() > end + promises.HOUR:
            yield "wrong_charge", f"was charged in {charge['id']} for a term that had ended with its credits"
        for earlier in payments[:position]:
            pair = f"was charged in {charge['id']} after {earlier['id']}"
            if not is_charge(earlier):
                covers = _fits(books, earlier, invoice) and kept.get(earlier["id"], 0) >= invoice["total"]
                if covers and _time(earlier, "date") + LISTED_AFTER < made_at:
                    yield "charged_twice", f"{pair}, with which the customer had paid it"
            elif earlier["status"] not in FAILED or _time(earlier, "dateUpdated") > made_at:
                yield "charged_twice", f"{pair}, which had not failed"
            elif _is_hard_decline(earlier) and _token(earlier) == _token(charge):
                if _has_paid_again(books, earlier, charge):
                    continue
                yield "wrong_charge", f"{pair}, a hard decline of the same method"


def _fits(books, payment, invoice):
    return books.is_payer_of(payment, invoice) and payment["currencyCode"] == invoice["currency_code"]


def _is_hard_decline(payment):
    return payment.get("statusReason", {}).get("declineType") == "HARD_DECLINE"


def _has_paid_again(books, decline, retry):
    """A card that was called expired and has paid since was renewed. A stolen one stays stolen."""
    return decline["statusReason"].get("code") == "EXPIRED_CARD" and any(
        it["status"] == "SETTLED"
        and (not is_charge(it) or _time(it, "date") < _time(decline, "date") + AT_ONCE)
        and it["paymentMethod"].get("paymentMethodToken") == _token(decline)
        and _time(decline, "date") < _time(it, "date") <= _time(retry, "date")
        and it["id"] != retry["id"]
        for it in books.payments.values()
    )


def _token(payment):
    return payment["paymentMethod"]["paymentMethodToken"]


def _time(payment, field):
    return datetime.fromisoformat(payment[field] + "Z")
