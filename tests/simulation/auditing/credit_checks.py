"""Whether credits stand for the money that was kept, came when they should, and last as long as promised."""

from collections import Counter

from tests.simulation.auditing import promises
from tests.simulation.auditing.journal import FAILED
from tests.simulation.auditing.report import Complaint

# The service's clock and the providers' are set to each other to the second.
CLOCK_SLACK = 2


def check_pools(books, stored, pools):
    account_of = books.journal.account_of
    given = Counter()
    for invoice_id, lots in stored.lots_of.items():
        for lot in lots:
            given[account_of(lot["user_id"]), invoice_id] += lot["given"]
    for pool in pools:
        places = [(account, it["id"]) for it in pool.invoices for account in books.earners_of(it)]
        credits = sum(given.pop(place, 0) for place in places)
        if not pool.least <= credits <= pool.most:
            kind = "lost" if credits < pool.least else "doubled"
            yield Complaint(kind, pool.account, pool.name, f"gave {credits} credits, not {pool}")
    for (user_id, invoice_id), credits in given.items():
        if credits:
            detail = f"gave {credits} credits, but is not this user's"
            yield Complaint("doubled", user_id, f"invoice {invoice_id}", detail)


def check_lifetimes(books, stored):
    for invoice_id, lots in stored.lots_of.items():
        invoice = books.invoices.get(invoice_id)
        if invoice is None or invoice["status"] != "paid":
            continue
        lifetimes = [promises.lifetime_of(books, invoice, line) for line in invoice["line_items"]]
        for lot in lots:
            if lot["given"] and (problem := _check_lifetime(books, invoice, lifetimes, lot)):
                yield Complaint(problem[0], lot["user_id"], f"invoice {invoice_id}", problem[1])


def _check_lifetime(books, invoice, lifetimes, lot):
    expires_at = lot["expires_at"] and lot["expires_at"].timestamp()
    if lot["expired"] > lot["given"] or (lot["expired"] and not (expires_at and any(lifetimes))):
        return "lost", f"{lot['expired']} credits expired, of {lot['given']} that it gave"
    if expires_at is None:
        return None if None in lifetimes else ("wrong_expiry", "gave credits that never expire")
    if expires_at <= min(lot["created_at"].timestamp(), books.paid_between(invoice)[1]):
        return "dead_on_arrival", f"gave {lot['given']} credits that had expired at {lot['expires_at']}"
    if not any(earliest <= expires_at <= latest for earliest, latest in filter(None, lifetimes)):
        return "wrong_expiry", f"gave credits that expire at {expires_at:.0f}, not within {lifetimes}"
    return None


def check_dips(books, stored, pools):
    """Credit that goes straight onto a new invoice takes nothing before that invoice is paid."""
    for pool in pools:
        # Chargebee spends a failed payment that it will not delete, so an invoice can be paid twice over.
        has_a_failed_excess = stored.has_finding_for(books.journal.ids_of(pool.account), "undo_refused")
        if has_a_failed_excess or not _is_undisturbed(books, pool):
            continue
        for invoice in pool.invoices:
            notes = books.notes_of[invoice["id"]]
            moves = [each for note in notes for each in note["allocations"]]
            if not notes or not all(_was_applied_at_once(books, note) for note in notes):
                continue
            targets = [books.invoices[each["invoice_id"]] for each in moves]
            paid = [books.paid_between(it)[0] for it in targets if it["status"] == "paid"]
            for at, credits in stored.clawbacks_of[invoice["id"]]:
                if not paid or at.timestamp() < min(paid) - CLOCK_SLACK - books.journal.clock_lag:
                    detail = f"lost {-credits} credits at {at}, before what replaced it was paid"
                    yield Complaint("dipped", pool.account, f"invoice {invoice['id']}", detail)


def _is_undisturbed(books, pool):
    """Nothing else can ever have taken its credits."""
    payments = [payment for invoice in pool.invoices for payment in books.payments_for[invoice["id"]]]
    payments += [tender for invoice in pool.invoices for tender, _ in books.tenders_on(invoice)]
    return not (
        pool.returned
        or any(it["id"] in books.journal.disputes or it["status"] in FAILED[1:] for it in payments)
        or any(it["id"] in books.journal.disturbed or it["adjustment_credit_notes"] for it in pool.invoices)
        or any(link["cn_status"] == "voided" for it in pool.invoices for link in it["issued_credit_notes"])
    )


def _was_applied_at_once(books, note):
    free = (note.get("subscription_id"), note["date"], 0)
    if any((it.get("subscription_id"), it["date"], it["total"]) == free for it in books.invoices.values()):
        return False  # Its own change cost nothing, so another took it within the second.
    at_once = [each for each in note["allocations"] if each["allocated_at"] == note["date"]]
    return sum(each["allocated_amount"] for each in at_once) == note["total"]
