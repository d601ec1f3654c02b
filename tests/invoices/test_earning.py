"""What invoices earn, from Chargebee's side through to the balance."""

import itertools

import pytest

from tests.support.world import DAY


async def test_editing_the_catalog_never_rewrites_the_past(world):
    invoice_id, _ = await world.buy()
    await world.control.patch("item_price", "topup-USD", {"metadata": {"credits": 500}})
    await world.poll()
    await world.refund_in_chargebee(invoice_id, 500)
    await world.poll()
    assert await world.balance() == 50
    await world.buy()
    assert await world.balance() == 550


@pytest.mark.parametrize(
    ("on_price", "on_item", "balance", "findings"),
    [
        (None, {"credits": 7}, 14, []),
        ({"credits": 0}, {"credits": 7}, 0, []),
        ({"colour": "red"}, None, 0, ["unpriced_item"]),
        ({"Credits": " 9 "}, None, 18, []),
    ],
)
async def test_the_price_s_metadata_comes_before_its_item_s(world, on_price, on_item, balance, findings):
    await world.control.create_price(
        "pack", credits=None, item_type="charge", metadata=on_price, item_metadata=on_item
    )
    await world.pay_by_transfer(await world.invoice(price="pack", quantity=2))
    await world.poll()
    assert (await world.balance(), await world.findings()) == (balance, findings)


async def test_a_refund_after_spending_leaves_debt_which_the_next_grant_pays(world):
    invoice_id, _ = await world.buy(quantity=10)
    await world.spend(50, "key")
    await world.refund_in_chargebee(invoice_id, 10_000)
    await world.poll()
    assert await world.balance() == -50
    await world.buy()
    assert (await world.spend(50, "the rest")).balance == 0


async def test_voiding_a_credit_note_gives_the_credits_back(world):
    invoice_id, _ = await world.buy()
    note = await world.staff(
        "/credit_notes", {"reference_invoice_id": invoice_id, "type": "refundable", "total": 250}
    )
    await world.poll()
    await world.staff(f"/credit_notes/{note['credit_note']['id']}/void")
    await world.poll()
    assert await world.entries() == [("grant", 100), ("clawback", -25), ("restore", 25)]


async def test_a_part_that_is_written_off_earns_nothing(world):
    invoice_id = await world.invoice()
    await world.pay(invoice_id, 600)
    await world.work()
    await world.staff(f"/invoices/{invoice_id}/write_off")
    await world.settle()
    assert (await world.balance(), await world.findings()) == (60, [])


async def test_a_deleted_invoice_keeps_nothing_and_stays_deleted(world):
    invoice_id, _ = await world.buy()
    paid = await world.at_chargebee("invoice", invoice_id)
    await world.staff(f"/invoices/{invoice_id}/delete")
    await world.poll()
    await world.control.add_event("invoice_updated", {"invoice": paid})
    await world.poll()
    assert await world.entries() == [("grant", 100), ("clawback", -100)]


async def test_a_mid_term_upgrade_ends_the_same_in_every_order_of_its_events(world):
    await world.control.configure(drop_events=True)
    orders = list(itertools.permutations(["invoice", "credit_note", "subscription"]))
    subscriptions = []
    for number in range(len(orders)):
        subscription_id, invoice_id = await world.checkout(f"user-{number}", parked=False)
        await world.pay(invoice_id, user_id=f"user-{number}")
        subscriptions.append(await world.at_chargebee("subscription", subscription_id))
    await world.work()
    await world.advance(
        (subscriptions[0]["current_term_end"] - subscriptions[0]["current_term_start"]) * 0.405
    )

    for number, order in enumerate(orders):
        await world.control.configure(drop_events=True)
        changed = await world.change_plan(subscriptions[number]["id"], "max-USD")
        snapshots = {
            "invoice": (await world.pay_by_transfer(changed["invoice"]["id"]))["invoice"],
            "credit_note": changed["credit_notes"][0],
            "subscription": changed["subscription"],
        }
        await world.control.configure(drop_events=False)
        for name in order:
            await world.control.add_event(f"{name}_updated", {name: snapshots[name]})
            await world.poll()
        # 40.5% of 100, and 59.5% of 300, each rounded down.
        assert await world.balance(f"user-{number}") == 40 + 178


async def test_switching_daily_between_free_plans_mints_nothing(world):
    await world.control.configure(zero_value_invoices=True)
    for price in ("free-a", "free-b"):
        await world.control.create_price(price, price=0, credits=100)
    subscription_id, _ = await world.checkout(price="free-a", parked=False)
    for day in range(27):
        await world.advance(DAY)
        assert "invoice" in await world.change_plan(subscription_id, "free-a" if day % 2 else "free-b")
        await world.poll()
    assert await world.balance() == 100
    await world.advance(5 * DAY)
    await world.poll()
    assert await world.balance() == 200
