"""Why an invoice was raised, whether it is collected, and when a subscription is over, as tables."""

import pytest

from paidup.dunning.policy import POLICY, Handling, credits_end_at
from paidup.invoices.billing_reason import BillingReason, billing_reason, repeats_a_paid_term
from paidup.invoices.cycles import Count, Remembered, count_of, cycles_left, ends_by_itself
from paidup.providers.chargebee.records import Invoice, Line, LinkedPayment, NoteLink, Subscription
from paidup.subscriptions.lapsed import has_lapsed, invoices_of_the_term

NOTE = (NoteLink(cn_id="note"),)
MONEY = (LinkedPayment(txn_id="txn", applied_amount=400),)


def day(number):
    return 1_700_000_000 + number * 86_400


def invoice(start, end, price="pro", kind="plan_item_price", raised=None, **more):
    raised = start if raised is None else raised
    line = Line(entity_type=kind, entity_id=price, date_from=day(start), date_to=day(end))
    fields = {"id": f"{price}-{start}-{len(more)}", "status": "payment_due", "subscription_id": "sub"} | more
    return Invoice(
        customer_id="user", currency_code="USD", total=1000, date=day(raised), line_items=(line,), **fields
    )


def subscription(start=0, end=30, status="active", **more):
    fields = {"started_at": day(0), "activated_at": day(0)} | more
    term = {"current_term_start": day(start), "current_term_end": day(end)}
    return Subscription(id="sub", customer_id="user", status=status, **term, **fields)


def first(**more):
    return invoice(0, 30, **{"first_invoice": True, "status": "paid"} | more)


ADVANCE = invoice(365, 395, raised=0, first_invoice=True, status="paid")
CREDITED_ADVANCE = invoice(365, 395, raised=0, first_invoice=True, status="paid", issued_credit_notes=NOTE)
AFTER_TRIAL = subscription(14, 44, trial_end=day(14), activated_at=day(14))
REASONS = {
    "a top-up": (invoice(0, 0, kind="charge_item_price"), None, [], "purchase"),
    "a typed-in charge": (invoice(0, 0, kind="adhoc"), None, [], "manual"),
    "a first invoice": (first(), subscription(), [], "subscription_create"),
    "a first invoice of an unknown subscription": (first(), None, [], "subscription_create"),
    "a parked invoice": (ADVANCE, subscription(status="future"), [], "subscription_create"),
    "a parked one raised again": (
        invoice(365, 395, raised=1),
        subscription(status="future"),
        [first(status="voided")],
        "subscription_create",
    ),
    "an early start's second": (invoice(0, 30), subscription(), [ADVANCE], "subscription_create"),
    "its replacement": (invoice(0, 30), subscription(), [CREDITED_ADVANCE], "subscription_create"),
    "one that may be either": (invoice(0, 30), subscription(), [], "subscription_create"),
    "a trial's end": (invoice(14, 44, first_invoice=True), AFTER_TRIAL, [], "trial_end"),
    "a trial's end after a setup fee": (invoice(14, 44), AFTER_TRIAL, [], "trial_end"),
    "a trial's end in an old copy": (
        invoice(14, 44, first_invoice=True),
        subscription(14, 44, activated_at=day(14)),
        [],
        "trial_end",
    ),
    "the term after it": (invoice(44, 74), subscription(44, 74, trial_end=day(14)), [], "subscription_cycle"),
    "a renewal": (invoice(30, 60), subscription(30, 60), [first()], "subscription_cycle"),
    "a renewal heard of first": (invoice(30, 60), subscription(), [first()], "subscription_cycle"),
    "a renewal of a shortened term": (invoice(20, 50), subscription(20, 50), [first()], "subscription_cycle"),
    "an upgrade": (invoice(10, 30, "max"), subscription(), [], "subscription_update"),
    "an earlier term's upgrade": (
        invoice(10, 30, "max"),
        subscription(30, 60),
        [first()],
        "subscription_update",
    ),
    "a first-day upgrade": (invoice(0, 30, "max"), subscription(), [first()], "subscription_update"),
    "one after an early start": (invoice(0, 30, "max"), subscription(), [ADVANCE], "subscription_update"),
    "a change to annual": (
        invoice(10, 375, "year"),
        subscription(10, 375),
        [first(issued_credit_notes=NOTE)],
        "subscription_update",
    ),
    "an addon": (invoice(10, 30, kind="addon_item_price"), subscription(), [], "subscription_update"),
    "a regenerated one": (invoice(0, 30), subscription(), [first(status="voided")], "subscription_update"),
    "a regenerated one marked first": (
        invoice(0, 30, first_invoice=True),
        subscription(),
        [first(deleted=True)],
        "subscription_update",
    ),
}


@pytest.mark.parametrize("case", REASONS)
def test_why_an_invoice_was_raised(case):
    unpaid, its_subscription, others, reason = REASONS[case]
    assert billing_reason(unpaid, its_subscription, [unpaid, *others]) == reason
    assert repeats_a_paid_term(unpaid, its_subscription, others) == (case == "an early start's second")


def test_only_a_running_subscription_is_collected():
    collected = {reason for reason in BillingReason if POLICY[reason] is Handling.COLLECT}
    assert collected == {"subscription_cycle", "trial_end", "subscription_update"}


@pytest.mark.parametrize(
    ("billed", "term", "lasting", "ends"),
    [
        ((30, 60), (30, 60), [], 60),
        ((30, 60), (30, 60), ["pro"], None),
        ((30, 60), (60, 90), [], 60),
        ((30, 60), (30, 75), [], 75),  # Extended.
        ((30, 60), (45, 75), [], 45),  # Cut short.
        ((30, 120), (60, 90), [], 120),  # Three terms in advance.
        ((60, 90), (30, 60), [], 90),  # The subscription's copy is behind.
    ],
)
def test_when_an_invoices_credits_would_end(billed, term, lasting, ends):
    assert credits_end_at(invoice(*billed), subscription(*term), lasting) == (ends and day(ends))


@pytest.mark.parametrize(
    ("counted", "term", "left"),
    [(2, (0, 30), 2), (2, (30, 61), 1), (2, (61, 89), 0), (2, (89, 120), 0), (None, (30, 61), None)],
)
def test_cycles_are_counted_down_from_the_last_count_that_was_seen(counted, term, left):
    count = count_of(subscription(remaining_billing_cycles=counted))
    ending = subscription(*term, "non_renewing", remaining_billing_cycles=0)
    assert (cycles_left(ending, count), count_of(ending)) == (left, None)


@pytest.mark.parametrize(
    ("remembered", "scheduled_on", "by_itself"),
    [
        (Remembered(Count(1, day(30))), None, True),
        (Remembered(Count(1, day(30))), 30, True),
        (Remembered(), None, True),
        (Remembered(), 31, False),
        (Remembered(), 10, False),
        (Remembered(Count(2, day(30))), None, False),
        (Remembered(Count(None, day(30))), None, False),
        (Remembered(Count(1, day(30)), day(30)), None, False),
        (Remembered(Count(1, day(30)), day(0)), None, True),  # Cancelled and resumed a term ago.
        (Remembered(Count(3, day(30), price_id="former-plan")), 30, True),
        (Remembered(Count(None, day(30), price_id="former-plan")), 30, False),
    ],
)
def test_a_last_cycle_is_told_from_a_cancellation(remembered, scheduled_on, by_itself):
    dated = {"cancel_schedule_created_at": scheduled_on and day(scheduled_on)}
    ending = subscription(30, 60, "non_renewing", remaining_billing_cycles=0, **dated)
    assert ends_by_itself(ending, remembered) == by_itself


UNPAID, PAID = invoice(30, 60), invoice(30, 60, status="paid")


@pytest.mark.parametrize(
    ("status", "invoices", "more", "lapsed"),
    [
        ("non_renewing", [first(), UNPAID], {}, True),
        ("non_renewing", [invoice(30, 60, status="voided")], {}, True),
        ("non_renewing", [PAID], {"emptied": [PAID.id]}, True),
        ("non_renewing", [PAID], {}, False),
        ("non_renewing", [invoice(30, 60, linked_payments=MONEY)], {"now": day(41)}, False),
        ("non_renewing", [invoice(30, 60, linked_payments=MONEY)], {"now": day(42)}, True),
        ("non_renewing", [invoice(10, 40, status="paid"), UNPAID], {}, True),  # A change opened the term.
        ("non_renewing", [invoice(10, 50, status="paid"), UNPAID], {}, False),
        ("non_renewing", [invoice(30, 40, status="paid")], {}, False),  # Extended.
        ("non_renewing", [PAID, invoice(40, 60, "max")], {}, False),
        ("non_renewing", [invoice(40, 60, "max")], {}, False),  # The term's own invoice is not mirrored.
        ("non_renewing", [], {}, False),
        ("active", [UNPAID], {}, False),
        ("active", [UNPAID], {"is_given_up": True}, True),
        ("active", [PAID], {"is_given_up": True}, False),
        ("paused", [UNPAID], {}, True),
        ("paused", [PAID], {}, False),
        ("paused", [PAID], {"now": day(61)}, True),
        ("paused", [invoice(30, 120, status="paid")], {"now": day(61)}, False),
        ("in_trial", [], {}, False),
    ],
)
def test_a_subscription_has_lapsed_once_it_is_not_going_on_and_no_paid_time_is_left(
    status, invoices, more, lapsed
):
    held = subscription(30, 60, status)
    facts = {"emptied": [], "is_given_up": False, "now": day(45)} | more
    assert has_lapsed(held, invoices_of_the_term(held, invoices), **facts) == lapsed
