"""Whatever staff do, in whatever order, the books add up and a refusal or an estimate changes nothing."""

import random

import pytest

from paidup.devtools.sandbox.chargebee.errors import ChargebeeError
from paidup.devtools.sandbox.chargebee.lifecycle import catch_up
from paidup.devtools.sandbox.chargebee.params import Params
from paidup.devtools.sandbox.chargebee.pauses import PAUSE_OPTIONS
from paidup.devtools.sandbox.chargebee.routes import dispatch
from paidup.devtools.sandbox.chargebee.site import Site
from paidup.devtools.sandbox.clock import Clock
from paidup.devtools.sandbox.switches import Switches
from tests.sandbox.support import DAY, PAYMENT

PLAN = "subscription_items[item_price_id][0]"
PRICES = {"free": 0, "small": 999, "large": 3001, "yearly": 10_000}


def post(site, path, params):
    return dispatch(site, "POST", path, Params.of(params))


def rows(site, kind):
    return [row for owned, key in site.accounts["a"].owned if owned == kind and (row := site.find(kind, key))]


def random_call(site, rng):
    def one(kind):
        return rng.choice(rows(site, kind)[-4:] or [{"id": "none"}])["id"]

    invoice, note = f"invoices/{one('invoice')}", f"credit_notes/{one('credit_note')}"
    subscription, transaction = f"subscriptions/{one('subscription')}", one("transaction")
    amount = rng.choice([None, 1, 333, 5000])
    money = PAYMENT | {"transaction[amount]": amount, "transaction[date]": site.now}
    items = {PLAN: rng.choice(list(PRICES)), "subscription_items[quantity][0]": rng.randint(1, 3)}
    items |= rng.choice([{}, {"coupon_ids[0]": "third"}, {"coupon_ids[0]": "flat"}])
    start = {"start_date": rng.choice([0, site.now + 20 * DAY])}
    new_note = {"reference_invoice_id": one("invoice"), "type": rng.choice(["adjustment", "refundable"])}
    credit = {"credit_option_for_current_term_charges": rng.choice(["none", "prorate", "full"])}
    near = site.now + rng.choice([-5, 0, 4, 45]) * DAY
    length = {"trial_end": rng.choice([None, near]), "billing_cycles": rng.choice([None, 1, 2])}
    excess = {"payment_method": "other", "date": site.now, "amount": amount}
    pause = {"pause_option": rng.choice(PAUSE_OPTIONS), "pause_date": near, "skip_billing_cycles": 1}
    return rng.choice(
        [
            ("customers/a/subscription_for_items", items | length),
            (f"{subscription}/update_for_items", length),
            (
                f"{subscription}/update_for_items",
                items | {"change_option": "specific_date", "changes_scheduled_at": near},
            ),
            (
                f"{subscription}/cancel_for_items",
                credit | {"cancel_option": "specific_date", "cancel_at": near},
            ),
            (f"{subscription}/change_term_end", {"term_ends_at": near, "prorate": rng.random() < 0.5}),
            (f"{subscription}/reactivate", length),
            (f"{subscription}/pause", pause),
            (f"{subscription}/{rng.choice(['resume', 'regenerate_invoice'])}", {}),
            (f"{subscription}/remove_scheduled_cancellation", length),
            (f"{invoice}/remove_credit_note", {"credit_note[id]": one("credit_note")}),
            (f"transactions/{transaction}/record_refund", excess),
            ("customers/a/subscription_for_items", items | start),
            (f"{subscription}/update_for_items", items | {"end_of_term": rng.random() < 0.2}),
            (f"{subscription}/update_for_items", start),
            ("estimates/update_subscription_for_items", items | {"subscription[id]": one("subscription")}),
            (f"{subscription}/charge_future_renewals", {"terms_to_charge": rng.randint(1, 3)}),
            (f"{subscription}/cancel_for_items", credit | {"end_of_term": rng.random() < 0.3}),
            *[(f"{invoice}/record_payment", money)] * 3,
            (f"{invoice}/record_refund", money),
            (f"{invoice}/remove_payment", {"transaction[id]": transaction}),
            (
                f"{invoice}/{rng.choice(['void', 'write_off', 'delete', 'apply_credits', 'apply_payments'])}",
                {},
            ),
            (f"transactions/{transaction}/delete_offline_transaction", {}),
            ("credit_notes", new_note | {"total": amount}),
            (f"{note}/{rng.choice(['void', 'delete', 'record_refund'])}", money),
        ]
    )


def check_books(site):
    invoices = rows(site, "invoice")
    notes = [note for note in rows(site, "credit_note") if note["status"] != "voided"]
    payments = [row for row in rows(site, "transaction") if row["type"] == "payment"]
    for invoice in invoices:
        parts = [
            invoice[name] for name in ("amount_due", "amount_paid", "credits_applied", "amount_adjusted")
        ]
        assert (sum(parts), min(parts) >= 0) == (invoice["total"], True)
        assert invoice["status"] == "voided" or (invoice["status"] == "paid") == (invoice["amount_due"] == 0)
    for note in notes:
        parts = [note[name] for name in ("amount_available", "amount_allocated", "amount_refunded")]
        assert (sum(parts), min(parts) >= 0) == (note["total"], True)
        assert sum(line["amount"] - line["discount_amount"] for line in note["line_items"]) == note["total"]

    def total(resources, *names):
        return sum(resource[name] for resource in resources for name in names)

    customer = site.get("customer", "a")
    paid_out = [row for row in rows(site, "transaction") if "refunded_txn_id" in row]
    kept = total(payments, "amount") - total(paid_out, "amount")
    assert kept == total(invoices, "amount_paid") + customer["excess_payments"]
    assert total(notes, "amount_allocated") == total(invoices, "credits_applied", "amount_adjusted")
    refundable = [note for note in notes if note["type"] != "adjustment"]
    assert total(refundable, "amount_available") == customer["refundable_credits"]


@pytest.mark.parametrize("seed", range(12))
def test_random_histories(seed, caplog):
    rng = random.Random(seed)
    switches = Switches(
        early_start=("keep", "redate", "replace", "second_invoice")[seed % 4],
        quantity_change=rng.choice(["replace", "difference"]),
        advance_invoice_lines=rng.choice(["one_line", "per_term"]),
        zero_value_invoices=seed % 3 == 0,
        void_with_credit_note=rng.random() < 0.5,
    )
    site = Site(Clock(), switches)
    post(site, "customers", {"id": "a", "auto_collection": "off"})
    post(site, "items", {"id": "plan", "name": "Plan", "type": "plan", "item_family_id": "all"})
    for coupon in (
        {"id": "third", "discount_percentage": 33.33},
        {"id": "flat", "discount_type": "fixed_amount", "discount_amount": 1500, "duration_type": "one_time"},
    ):
        post(site, "coupons/create_for_items", coupon | {"name": "Coupon", "apply_on": "invoice_amount"})
    for name, price in PRICES.items():
        unit = "year" if name == "yearly" else "month"
        post(
            site,
            "item_prices",
            {"id": name, "name": name, "item_id": "plan", "price": price, "period_unit": unit},
        )

    for _ in range(250):
        site.clock.advance(rng.choice([0, 0, 0, 3 * DAY]))
        catch_up(site)
        before = [site.tables[kind].get(key) for kind, key in site.accounts["a"].owned]
        path, params = random_call(site, rng)
        may_change = not path.startswith("estimates/")
        try:
            post(site, path, params)
        except ChargebeeError:
            may_change = False
        if not may_change:
            assert [site.tables[kind].get(key) for kind, key in site.accounts["a"].owned] == before
        check_books(site)
    assert caplog.records == []
