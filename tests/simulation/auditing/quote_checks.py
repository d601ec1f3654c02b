"""Whether a customer paid what they were quoted and no more, and got the credits that it named."""

from collections import defaultdict

from tests.simulation.auditing.change_checks import CLOCK_SLACK
from tests.simulation.auditing.charge_checks import is_charge
from tests.simulation.auditing.journal import FAILED
from tests.simulation.auditing.promises import promise_of
from tests.simulation.auditing.report import Complaint

# A change's price moves in the seconds between a quote and its order, and each line is rounded.
DRIFT_CENTS = 5


def check_orders(books, stored):
    payments = defaultdict(list)
    for payment in books.payments.values():
        payments[payment["orderId"]].append(payment)
    for name, checkout in books.checkouts.items():
        problems = [*_check_payments(checkout, payments[name]), *_check_quote(books, checkout)]
        for invoice in books.raised_for.get(name, ())[:1]:
            problems += _check_invoice(books, stored, checkout, payments[name], invoice)
        for kind, detail in problems:
            yield Complaint(kind, checkout.user_id, f"checkout {name}", detail)


def check_waivers(books):
    """A waiver gives money away, so it may only close the gap to what was quoted."""
    orders = {it[0]["id"]: books.checkouts.get(name) for name, it in books.raised_for.items()}
    for invoice in (it for it in books.invoices.values() if it["waivers"]):
        checkout, subject = orders.get(invoice["id"]), f"invoice {invoice['id']}"
        at_once = [it for it in invoice["applied_credits"] if it["applied_at"] == invoice["date"]]
        left = invoice["total"] - sum(it["applied_amount"] for it in at_once)
        if checkout is None or len(invoice["waivers"]) > 1 or left < checkout.amount:
            quoted = f"{checkout.amount} was quoted" if checkout else "nothing was quoted"
            detail = f"had {invoice['waivers']} waived, which leaves {left}, but {quoted}"
            yield Complaint("wrong_price", invoice["customer_id"], subject, detail)


def _check_payments(checkout, payments):
    for payment in payments:
        if payment["amount"] != checkout.amount:
            yield "wrong_price", f"was for {checkout.amount}, but {payment['id']} is of {payment['amount']}"
    if len(payments) > 1 and (checkout.is_automatic or "payment_method_id" in checkout.fields):
        yield "charged_twice", f"was charged to a saved card in {[it['id'] for it in payments]}"


def _check_quote(books, checkout):
    quote = checkout.quote
    if quote is None or _is_repriced(books, checkout) or _had_credit(books, checkout):
        return
    if checkout.is_change and _was_changed(books, checkout, checkout.at - 60, checkout.at + 1):
        return
    if checkout.is_change and _met_a_late_change(books, checkout):
        return
    if abs(checkout.amount - quote.now.amount_due) > DRIFT_CENTS * checkout.is_change:
        yield "wrong_price", f"is for {checkout.amount}, but {quote.now.amount_due} was quoted"


def _check_invoice(books, stored, checkout, payments, invoice):
    subject = f"its invoice {invoice['id']}"
    is_untaxed = any(it.get("tax_exempt_reason") == "region_non_taxable" for it in invoice["line_items"])
    if is_untaxed and invoice["total"] and not _has_changed_hands(books, checkout):
        yield "wrong_price", f"{subject} is untaxed, for want of a country"
    if checkout.quote and not checkout.is_change:
        promises = [promise_of(books, invoice, line) for line in invoice["line_items"]]
        least, most = sum(it.least for it in promises), sum(it.most for it in promises)
        if not least <= checkout.quote.now.credits <= most:
            yield "wrong_answer", f"was quoted {checkout.quote.now.credits} credits, but bought {least}"

    is_paid_for = checkout.amount == 0 or any(
        it["status"] == "SETTLED" and books.records_of[it["id"]] for it in payments
    )
    has_gone_back = any(books.journal.returned(it).total for it in payments if it["status"] != "DECLINED")
    if not is_paid_for or has_gone_back or any(it["id"] in books.journal.disputes for it in payments):
        return
    if invoice["id"] in books.journal.disturbed or _may_cost_more(books, stored, checkout, invoice):
        return
    owed = _never_paid(books, checkout, invoice)
    if invoice["amount_due"] > owed and not invoice["deleted"]:
        yield "wrong_price", f"was paid as quoted, but {subject} asks for {invoice['amount_due']} more"
    for charge in filter(is_charge, books.payments_for[invoice["id"]]):
        if charge["amount"] > owed:
            yield "charged_twice", f"was paid as quoted, but {subject} was charged in {charge['id']}"


def _never_paid(books, checkout, invoice):
    """How much of the price Chargebee took from the customer's own payments that failed, and so is owed."""
    account_of = books.journal.account_of
    failed = sum(
        record["amount"]
        for record in books.transactions.values()
        if (books.payment_behind(record) or {}).get("status") in FAILED
        and account_of(record["customer_id"]) == account_of(checkout.user_id)
        and record["date"] <= checkout.at
        and (not record["deleted"] or record["updated_at"] >= checkout.at - 60)
    )
    return max(0, min(failed, invoice["total"] - checkout.amount))


def _may_cost_more(books, stored, checkout, invoice):
    """Something that the quote rested on has changed, other than the time of day or a coupon."""
    if _had_credit(books, checkout) or _has_changed_hands(books, checkout):
        return True
    if checkout.is_change:
        return _was_changed(books, checkout, checkout.at, invoice["date"], but_for_itself=True)
    is_otherwise = (
        _is_repriced(books, checkout) or books.journal.readdressed.get(checkout.user_id, 0) > checkout.at
    )
    return is_otherwise and stored.has_finding(invoice["id"], "underpayment")


def _is_repriced(books, checkout):
    return not books.journal.repriced.isdisjoint(checkout.lines)


def _has_changed_hands(books, checkout):
    journal = books.journal
    is_merged = len(journal.ids_of(journal.account_of(checkout.user_id))) > 1
    return is_merged or checkout.fields.get("subscription_id") in journal.moves


def _had_credit(books, checkout):
    """In Chargebee, about when they ordered. It lowers a quote, and can be spent on something else."""
    account_of = books.journal.account_of
    notes = (it for notes in books.notes_of.values() for it in notes)
    theirs = [it for it in notes if account_of(it["customer_id"]) == account_of(checkout.user_id)]
    return _had_an_excess(books, checkout) or any(
        (it["amount_available"] or it["updated_at"] >= checkout.at - 60)
        and not (checkout.is_change and _is_unused_time(it, checkout))
        for it in theirs
    )


def _had_an_excess(books, checkout):
    """Real money from before the order, which Chargebee then spent on an invoice that it was not for."""
    account_of = books.journal.account_of
    for record in books.transactions.values():
        payment = books.payment_behind(record)
        is_theirs = account_of(record["customer_id"]) == account_of(checkout.user_id)
        if is_theirs and payment and payment["status"] not in FAILED and record["date"] <= checkout.at:
            own_id = (books.invoice_for(payment) or {}).get("id")
            links = record.get("linked_invoices", ())
            if any(it["invoice_id"] != own_id and it["applied_at"] >= checkout.at - 60 for it in links):
                return True
    return False


def _is_unused_time(note, checkout):
    spent_on = {it["invoice_id"] for it in note["allocations"]}
    return note["date"] >= int(checkout.at) and spent_on == {checkout.invoice_id}


def _met_a_late_change(books, checkout):
    """An earlier order for its subscription was held up, and applied about when this one was quoted."""
    return any(
        other.fields.get("subscription_id") == checkout.fields["subscription_id"]
        and other.at < checkout.at - 60 <= invoice["date"] <= checkout.at + 1
        for name, other in books.checkouts.items()
        for invoice in books.raised_for.get(name, ())
    )


def _was_changed(books, checkout, since, until, but_for_itself=False):
    """Its term ended or was moved, or staff changed its items."""
    name = checkout.fields["subscription_id"]
    versions = books.versions_of[name]
    before = [it for it in versions if it["updated_at"] < since][-1:]
    between = [it for it in versions if since <= it["updated_at"] <= until - but_for_itself]
    ends = {it.get("current_term_end") for it in before + between}
    return len(ends) > 1 or any(
        since <= at <= until + CLOCK_SLACK for at, _ in books.journal.staff_changes[name]
    )
