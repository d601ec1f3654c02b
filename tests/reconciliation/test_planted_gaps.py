"""A thousand customers, a gap of every kind, and everything that only looks like one."""

import json

from paidup.invoices import backfill
from tests.support.books import assert_wallets_add_up
from tests.support.reconciling import everything_stored, gaps, provider_writes, reconcile

CUSTOMERS = 1000


async def record_as_primer(world, invoice_id, reference):
    await world.pay_by_transfer(invoice_id, payment_method="other", reference_number=reference)


async def plant_innocents(world):
    await world.invoice("unpaid")
    await world.checkout("abandoned")
    await world.pay(await world.invoice("declined"), user_id="declined", status="DECLINED")
    await world.pay(await world.invoice("pending"), user_id="pending", status="PENDING")
    await world.pay_by_transfer(await world.invoice("by-transfer"), reference_number="WIRE 7")
    await world.pay_by_transfer(transfer := await world.invoice("transfer-refunded"))
    await world.refund_in_chargebee(transfer, 400)
    await world.pay("another-shop-1", user_id="stranger", webhook=False)
    await world.pay((await world.checkout("subscriber"))[1], user_id="subscriber")
    _, written_off = await world.checkout("written-off")
    await world.staff(f"/invoices/{written_off}/write_off")
    await world.control.refund_payment((await world.buy("refunded"))[1], 300)
    await world.control.send_dispute((await world.buy("disputed"))[1])
    await world.control.send_dispute((await world.buy("charged-back"))[1], status="LOST")
    invoice_id, _ = await world.buy("duplicate-refunded")
    await world.control.refund_payment(await world.pay(invoice_id, user_id="duplicate-refunded"))
    await world.buy("deleted")
    await world.work()
    await world.poll()
    await world.staff("/customers/deleted/delete")
    await world.poll()
    assert await world.findings() == ["customer_deleted", "open_dispute"]


async def plant_gaps(world):
    control = world.control
    bought = {
        user: await world.buy(user)
        for user in ("unheard-refund", "cb-refund", "twice", "lost", "rot", "lots")
    }
    subscription_id, _ = await world.checkout("stale", parked=False)
    await record_as_primer(world, await world.invoice("ghost"), "no-such-payment")
    declined = await world.invoice("ghost-declined")
    await record_as_primer(
        world, declined, await world.pay(declined, user_id="ghost-declined", status="DECLINED")
    )
    await world.refund_in_chargebee(bought["cb-refund"][0], 400)
    _, parked = await world.checkout("parked")
    await world.pay_by_transfer(parked)
    await world.poll()

    await control.configure(drop_events=True, webhook_mode="drop")
    await world.pay(await world.invoice("unrecorded"), user_id="unrecorded")
    await world.pay((await world.checkout("unrecorded-plan"))[1], user_id="unrecorded-plan")
    await world.pay_by_transfer(await world.invoice("uncredited"))
    await world.staff(f"/subscriptions/{subscription_id}/cancel_for_items", {"cancel_option": "end_of_term"})
    await control.refund_payment(bought["unheard-refund"][1], 250)
    await world.pay(bought["twice"][0], user_id="twice")
    await world.pay(await world.invoice("over"), 1500, "over")
    await world.pay(await world.invoice("under"), 600, "under")
    await world.pay(await world.invoice("euros"), 900, "euros", currency="EUR")
    await world.pay(await world.invoice("owner"), user_id="user-7")
    await world.pay("typo", 700, "user-8")
    await control.configure(webhook_mode="deliver")
    await control.send_dispute(bought["lost"][1], status="LOST")
    await control.flush_webhooks()
    await world.database.execute("DELETE FROM jobs WHERE state = 'waiting'")
    await world.database.execute("UPDATE wallets SET balance = balance + 5 WHERE user_id = 'rot'")
    await world.database.execute(
        "UPDATE invoices SET terms = replace(terms::text, '100', '130')::json WHERE user_id = 'lots'"
    )


REPAIRABLE = [
    ("credits_differ", "lots", 0),
    ("credits_differ", "uncredited", 0),
    ("not_recorded", "over", 1000),
    ("not_recorded", "under", 600),
    ("not_recorded", "unrecorded", 1000),
    ("not_recorded", "unrecorded-plan", 1000),
    ("return_not_applied", "lost", -1000),
    ("return_not_applied", "unheard-refund", -250),
    ("stale_mirror", "euros", 0),
    ("stale_mirror", "owner", 0),
    ("stale_mirror", "stale", 0),
    ("still_parked", "parked", 0),
]
FOR_A_PERSON = [
    ("currency_mismatch", "euros", 900),
    ("customer_mismatch", "user-7", 1000),
    ("duplicate_payment", "twice", 1000),
    ("overpayment", "over", 500),
    ("recorded_not_settled", "ghost", -1000),
    ("recorded_not_settled", "ghost-declined", -1000),
    ("refunded_only_in_chargebee", "cb-refund", 400),
    ("underpayment", "under", 0),
    ("unknown_order", "user-8", 700),
    ("wallet_mismatch", "rot", 0),
]


async def test_every_gap_is_found_none_is_invented_and_only_a_person_s_are_left(world):
    await world.control.configure(drop_events=True)
    await world.control.create_purchases("topup-USD", CUSTOMERS, CUSTOMERS)
    await backfill.run(world.app)
    await world.control.configure(drop_events=False)
    await plant_innocents(world)
    assert gaps(await reconcile(world, deep=True), "kind", "subject", "evidence") == []
    await plant_gaps(world)
    fields = ("kind", "user_id", "difference")

    before = await everything_stored(world)
    await world.control.clear_requests()
    preview = await reconcile(world, deep=True)
    assert gaps(preview, *fields) == sorted(REPAIRABLE + FOR_A_PERSON)
    assert (await everything_stored(world), await provider_writes(world)) == (before, [])
    assert len(await world.requests()) < 200
    assert preview.checked.customers - preview.checked.clean_customers == len(
        {g.user_id for g in preview.gaps}
    )
    assert preview.checked.clean_customers > CUSTOMERS
    rows = [json.loads(bytes(row)) async for page in world.app.primer.search() for row in page.rows]
    ours = [row for row in rows if row["currencyCode"] == "USD" and row["orderId"] != "another-shop-1"]
    assert preview.totals["USD"].settled == sum(row["amount"] for row in ours if row["status"] == "SETTLED")
    assert (preview.totals["USD"].returned, preview.totals["EUR"].settled) == (
        300 + 1000 + 1000 + 250 + 1000,
        900,
    )

    applied = await reconcile(world, deep=True, apply=True)
    assert gaps(applied, "kind", "user_id", "state") == sorted(
        [(kind, user, "repaired") for kind, user, _ in REPAIRABLE]
        + [(kind, user, "needs_a_person") for kind, user, _ in FOR_A_PERSON]
    )
    assert await world.requests("primer", "POST") == []
    expected = {
        "lots": 130,
        "uncredited": 100,
        "over": 100,
        "under": 0,
        "unrecorded": 100,
        "unrecorded-plan": 100,
    }
    expected |= {"lost": 0, "unheard-refund": 75, "parked": 100, "twice": 100, "owner": 0, "user-7": 100}
    assert {user: await world.balance(user) for user in expected} == expected
    assert [(await world.usage(user)).subscription.status for user in ("parked", "stale")] == [
        "active",
        "non_renewing",
    ]
    assert await world.findings() == sorted(
        [kind for kind, _, _ in FOR_A_PERSON] + ["customer_deleted", "open_dispute"]
    )

    before = await everything_stored(world)
    await world.control.clear_requests()
    assert gaps(await reconcile(world, deep=True, apply=True), *fields) == FOR_A_PERSON
    assert (await everything_stored(world), await provider_writes(world)) == (before, [])
    await world.database.execute("UPDATE wallets SET balance = balance - 5 WHERE user_id = 'rot'")
    await assert_wallets_add_up(world.database)
