import pytest

from paidup.admin import renewals as renewal_admin
from paidup.checkout import catalog
from paidup.dunning import service as dunning
from paidup.dunning.policy import Status
from paidup.infra.errors import PaidupError
from paidup.reconciliation import repair
from paidup.reports import renewals as renewal_reports
from paidup.reports.renewals import RenewalFilter
from tests.support.reconciling import ON_CALL
from tests.support.renewing import CHARGE, Subscriber, stuck_charge
from tests.support.world import DAY

ALL = RenewalFilter(50)


@pytest.fixture
async def subscriber(make_world):
    return await Subscriber.owing(await make_world(renewals=True, dunning_waits_days="2"))


async def standings(world, wanted=ALL):
    return [it.standing.status for it in (await renewal_reports.unpaid(world.app, wanted)).prospects]


async def test_the_survey_follows_a_decline_and_an_approval_starts_the_retries_anew(subscriber):
    world = subscriber.world
    await subscriber.plan({"decline": "INSUFFICIENT_FUNDS", "times": 2})
    await world.collect()
    [it] = (await renewal_reports.unpaid(world.app, ALL)).prospects
    assert (it.last_decline, it.attempts, it.needs_a_person) == ("insufficient_funds", 1, False)
    assert (
        int(it.standing.next_attempt_at.timestamp()) == (await subscriber.overdue()).next_attempt_at.seconds
    )
    with pytest.raises(PaidupError, match="does not wait for approval"):
        await renewal_admin.approve(world.app, [subscriber.invoice_id], ON_CALL, apply=True)

    await world.collect(after=2 * DAY + 60)
    assert await standings(world, RenewalFilter(50, statuses=[Status.SCHEDULED])) == []
    assert (await standings(world), await world.findings()) == (["exhausted"], ["dunning_exhausted"])
    await world.advance(5)
    assert (await renewal_admin.approve(world.app, ALL, ON_CALL, apply=True)).to_charge == {"USD": 1000}
    await world.work()
    assert (await world.balance(), await world.findings(), await standings(world)) == (200, [], [])


async def test_the_limit_bounds_the_requests_and_not_the_totals(world):
    for number in range(6):
        subscription_id = await world.subscribe(f"user-{number}")
    await world.raise_renewal(subscription_id)
    for status in ("unseen", "off"):
        await world.control.clear_requests()
        unpaid = await renewal_reports.unpaid(world.app, RenewalFilter(2))
        coming = await renewal_reports.upcoming(world.app, RenewalFilter(2), 40)
        assert (len(unpaid.prospects), unpaid.not_listed, len(coming.renewals)) == (2, 4, 2)
        assert (sum(it.amount for it in unpaid.totals), unpaid.totals[-1].status) == (6000, status)
        assert [(it.count, it.amount) for it in coming.estimated_totals] == [(6, 6000)]
        assert (len(await world.requests("primer")), await world.requests()) == (8, [])
        await world.collect()


async def test_an_estimate_has_the_tax_and_never_takes_part_of_a_term_for_the_whole(world):
    await world.control.configure(tax_percent=20)
    users = [(await world.control.create_customer(it))["id"] for it in ("taxed", "upgraded", "leaving")]
    ids = [await world.subscribe(user_id) for user_id in users]
    await world.advance(10 * DAY)
    await world.change_plan(ids[1], "max-USD", quantity=2)
    await world.call("CancelSubscription", user_id="leaving", subscription_id=ids[2])
    await catalog.copy_catalog(world.app)
    await world.poll()
    coming = await renewal_reports.upcoming(world.app, ALL, 31)
    assert sorted((it.user_id, it.estimated_amount, it.estimated_from) for it in coming.renewals) == [
        ("taxed", 1200, "this_term"),
        ("upgraded", 6000, "list_price"),
    ]
    assert (await renewal_reports.upcoming(world.app, ALL, 5)).count == 0


async def test_a_charge_that_may_still_be_sent_is_not_released(subscriber):
    world = subscriber.world
    await world.control.add_fault(**CHARGE, kind="lost_request")
    await world.collect()
    await world.advance(3600)
    with pytest.raises(PaidupError, match="may be on its way"):
        await renewal_admin.release(world.app, subscriber.invoice_id, ON_CALL, apply=True)


async def test_a_release_asks_primer_first_and_follows_the_payment_that_it_finds(subscriber):
    world = subscriber.world
    await world.control.configure(webhook_mode="drop", primer_list_lag_seconds=DAY)
    await stuck_charge(subscriber, "lost_reply")
    await world.advance(DAY)
    release = await renewal_admin.release(world.app, subscriber.invoice_id, ON_CALL, apply=True)
    assert (release.payment_status, release.once_released) == ("SETTLED", None)
    await world.work()
    assert (await subscriber.charges(), await world.balance(), await world.findings()) == (
        ["SETTLED"],
        200,
        [],
    )


async def test_a_replay_leads_to_the_same_schedule(subscriber):
    world = subscriber.world
    await subscriber.plan({"decline": "INSUFFICIENT_FUNDS"})
    await world.collect()
    for wait, apply, charges in ((DAY, True, 1), (DAY + 60, False, 1), (0, True, 2)):
        await world.advance(wait)
        await repair.replay(world.app, subscriber.invoice_id, apply=apply)
        await world.work()
        assert len(await subscriber.charges()) == charges


async def test_a_subscription_from_before_the_cut_over_is_not_promised_to_go_uncharged(make_world, control):
    made = await control.create_subscription("user-1", "pro-USD", parked=False)
    await control.save_method("user-1")
    params = {"transaction[payment_method]": "bank_transfer"}
    await control.chargebee("POST", f"/invoices/{made['invoice']['id']}/record_payment", params)
    await control.advance_clock(DAY)
    world = await make_world(renewals=True)
    await world.raise_renewal(made["subscription"]["id"])
    await world.database.execute("DELETE FROM renewal_switch; DELETE FROM renewals")
    await dunning.store_setting(world.app)
    for has_method, to_charge in (("maybe", {"USD": 1000}), ("no", {})):
        approval = await renewal_admin.approve(world.app, ALL, ON_CALL, apply=False)
        assert (approval.prospects[0].has_saved_method, approval.to_charge) == (has_method, to_charge)
        await repair.repair_user(world.app, "user-1", apply=True)


async def test_an_invoice_that_was_left_to_chargebee_is_not_shown_as_to_be_charged(subscriber):
    world = subscriber.world
    await world.control.patch("subscription", subscriber.subscription_id, {"auto_collection": ""})
    await world.staff("/customers/user-1", {"auto_collection": "on"})
    await world.collect()
    assert (await standings(world), await subscriber.charges()) == (["stopped"], [])
