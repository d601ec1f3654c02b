"""The auditor passes honest upgrades, merges and late payments, and complains of faults planted in them."""

import pytest

from tests.simulation.auditing import Journal, audit
from tests.simulation.auditing.test_auditor import forge
from tests.simulation.auditing.test_selling import charge
from tests.support.world import DAY

EXPIRING = "expiring-USD"


@pytest.fixture
def journal():
    return Journal()


@pytest.fixture
def kinds(world, database_url, sandbox, journal):
    async def audited():
        return (await audit(database_url, sandbox.url, journal, world)).kinds

    return audited


@pytest.fixture
async def expiring(world, control):
    """A paid subscription whose credits expire with its term."""
    await control.create_price(EXPIRING, metadata={"credits": 100, "credits_expire": "period_end"})
    return await world.subscribe(price=EXPIRING)


async def add_credits(world, credits):
    """To the first lot, so that the wallet still adds up."""
    await forge(
        world,
        f"""UPDATE wallets SET balance = balance + {credits};
            UPDATE lots SET given = given + {credits}, remaining = remaining + {credits}
            WHERE id = (SELECT min(id) FROM lots);
            UPDATE ledger_entries SET balance_after = balance_after + {credits};
            UPDATE ledger_entries SET credits = credits + {credits}, moved_credits[1] = credits + {credits}
            WHERE id = (SELECT min(id) FROM ledger_entries)""",
    )


async def upgrade(world):
    subscription_id = await world.subscribe()
    await world.advance_through_term(subscription_id, 0.405)
    await world.change_plan(subscription_id, "max-USD")
    await world.settle()


@pytest.mark.parametrize(("credits", "kind"), [(2, "doubled"), (-2, "lost")])
async def test_two_credits_too_many_or_too_few_after_an_upgrade_are_noticed(world, kinds, credits, kind):
    await upgrade(world)
    await world.pay_what_is_due()
    assert await kinds() == set()
    await add_credits(world, credits)
    assert await kinds() == {kind, "wrong_balance", "wrong_event"}


async def test_credits_that_left_before_the_upgrade_was_paid_are_a_dip(world, kinds):
    await upgrade(world)
    assert await kinds() == set()
    await world.advance(600)
    await world.pay_what_is_due()
    assert await kinds() == set()
    await forge(
        world, "UPDATE ledger_entries SET created_at = created_at - interval '600 s' WHERE kind = 'clawback'"
    )
    assert await kinds() == {"dipped"}


async def test_credits_that_stay_under_a_merged_id_are_noticed(world, control, journal, kinds):
    await world.subscribe()
    await control.create_customer("user-2")
    await world.staff("/customers/merge", {"from_customer_id": "user-1", "to_customer_id": "user-2"})
    journal.merges["user-1"] = "user-2"
    assert await kinds() == {"wrong_balance"}
    await world.staff("/customers/user-1/delete")
    await world.settle()
    assert await kinds() == set()


async def test_credits_that_had_expired_when_they_came_are_dead_on_arrival(world, expiring, kinds):
    assert await kinds() == set()
    await forge(world, "UPDATE lots SET expires_at = created_at - interval '1 day'")
    assert await kinds() == {"dead_on_arrival"}


async def test_an_expiry_that_has_not_followed_its_term_is_noticed(world, journal, expiring, kinds):
    end = (await world.at_chargebee("subscription", expiring))["current_term_end"]
    await world.staff(f"/subscriptions/{expiring}/change_term_end", {"term_ends_at": end + 9 * DAY})
    journal.term_moves[expiring].append((end, end + 9 * DAY))
    assert await kinds() == {"wrong_expiry"}
    await world.settle()
    assert await kinds() == set()


async def test_a_charge_for_a_term_that_ended_with_its_credits_is_noticed(world, expiring, kinds):
    invoice_id = await world.raise_renewal(expiring)
    await world.raise_renewal(expiring)
    await world.advance(DAY)
    await charge(world, invoice_id)
    await world.settle()
    assert await kinds() == {"wrong_charge"}


async def test_an_unpaid_invoice_that_its_customer_cannot_see_is_uncollected(world, kinds):
    await world.invoice()
    await world.advance(DAY)
    assert await kinds() == {"uncollected"}
    await world.settle()
    assert await kinds() == set()


async def test_a_trials_end_that_is_listed_but_never_charged_is_uncollected(world, control, journal, kinds):
    made = await control.create_subscription("user-1", "pro-USD", trial_days=1)
    await control.save_method("user-1")
    await world.advance(2 * DAY)
    await world.settle()  # Renewals are off.
    assert await kinds() == set()
    journal.collectable.add(made["subscription"]["id"])
    assert await kinds() == {"uncollected"}


@pytest.mark.parametrize(("card_after_days", "found"), [(20, {"uncollected"}), (45, set())])
async def test_unless_its_first_card_came_over_a_month_late(
    world, control, journal, kinds, card_after_days, found
):
    await control.create_price("year", price=12_000, period_unit="year", metadata={"credits": 1200})
    made = await control.create_subscription("user-1", "year", trial_days=1)
    journal.collectable.add(made["subscription"]["id"])
    await world.advance(card_after_days * DAY)
    await control.save_method("user-1")
    await world.advance(30 * DAY)
    await world.settle()
    assert await kinds() == found


async def test_a_refund_by_transfer_of_a_card_payment_leaves_a_doubt_only_beside_another(
    world, control, journal, kinds
):
    invoice_id, payment_id = await world.buy()
    await journal.record_refund(control, invoice_id, 300, "bank_transfer")
    assert await kinds() == {"doubled", "wrong_balance"}
    await control.refund_payment(payment_id, 200)
    await world.settle()
    assert (await world.balance(), await kinds()) == (70, set())
    await add_credits(world, 1)
    assert await kinds() == {"doubled", "wrong_balance", "wrong_event"}


async def test_nor_is_it_told_from_a_card_refund_on_an_invoice_that_the_cards_credit_paid(
    world, control, journal, kinds
):
    subscription_id = await world.subscribe(price="max-USD")
    [payment] = await control.payments()
    await world.advance_through_term(subscription_id, 0.5)
    await world.cancel(subscription_id)
    await journal.record_refund(control, await world.invoice(), 300, "bank_transfer")
    await world.settle()
    await control.refund_payment(payment["id"], 200)
    await world.settle()
    assert await world.recorded("refund") == [("", 300)]
    assert await kinds() == set()
