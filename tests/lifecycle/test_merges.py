"""A wallet follows its customer through a merge, and stays behind when a subscription is moved."""

import asyncio
from datetime import timedelta

import pytest

from paidup.admin import findings as finding_admin
from paidup.cli import explain
from paidup.customers import repository as customer_repository
from paidup.explain import service as explain_service
from paidup.invoices import customer_changes, sync
from paidup.invoices import jobs as invoice_jobs
from paidup.jobs.kinds import Queue
from paidup.payments import sweep
from paidup.providers.chargebee.records import Invoice
from paidup.v1 import billing_pb2 as api
from paidup.wallet import service as wallet
from tests.support.client import refusal, status_of
from tests.support.customers import (
    NEW,
    OLD,
    SETTLED,
    THIRD,
    assert_sound,
    balances,
    collect,
    delete,
    merge,
    merge_by_hand,
    move,
    reopen,
)
from tests.support.reconciling import ON_CALL, everything_stored, gaps, reconcile
from tests.support.world import DAY


async def merged(world, old=OLD, new=NEW):
    await merge(world, old, new, events="all")
    await world.settle()


def reverse(world, user_id, **name):
    return world.call("ReverseSpend", user_id=user_id, **name)


@pytest.mark.parametrize("bought", ["a top-up", "a plan"])
async def test_a_merge_with_no_event_is_found_by_the_sweep(world, bought):
    await (world.buy(OLD) if bought == "a top-up" else world.subscribe(OLD))
    await world.buy(NEW)
    await world.advance(DAY)
    await world.settle()
    await invoice_jobs.sweep_owners(world.app)
    await world.control.configure(chargebee_list_lag_seconds=200)
    await merge(world, OLD, NEW, events="none")
    for seconds in (100, 150, SETTLED):
        await world.advance(seconds)
        await world.settle()
        await invoice_jobs.sweep_owners(world.app)
    await world.settle()
    assert (await balances(world), await world.findings()) == ((0, 200), [])


async def test_the_whole_wallet_moves_by_paired_entries(world):
    await world.buy(OLD)
    await world.buy(NEW)
    expiry = (world.clock.now() + timedelta(days=5)).replace(microsecond=0)
    await wallet.grant(world.database, OLD, 50, "gift", "Sorry", expiry, world.clock.now())
    await world.spend(20, "a", OLD)
    await merged(world)

    assert await balances(world) == (0, 230)
    [out, *_], [into, *_] = [
        (await world.call("ListLedgerEntries", user_id=user_id)).entries for user_id in (OLD, NEW)
    ]
    assert (out.kind, out.credits) == (api.LEDGER_ENTRY_KIND_TRANSFER_OUT, -130)
    assert (into.kind, into.credits) == (api.LEDGER_ENTRY_KIND_TRANSFER_IN, 130)
    assert into.reason == "Moved from old: the customers were merged"
    await assert_sound(world)
    await world.advance(6 * DAY)
    assert await balances(world) == (0, 200)


@pytest.mark.parametrize(("owing", "spent", "left"), [(OLD, 130, 70), (NEW, 130, 70), (OLD, 250, -50)])
async def test_debt_on_either_side_is_netted(world, owing, spent, left):
    await world.buy(OLD)
    await world.buy(NEW)
    await world.spend(spent, "a", owing, allow_debt=True)
    await merged(world)
    assert await balances(world) == (0, left)
    await assert_sound(world)
    await reverse(world, owing, idempotency_key="a")
    assert await balances(world) == (0, 200)
    await assert_sound(world)


@pytest.mark.parametrize("ends_after_the_merge", [False, True])
async def test_a_payment_that_arrives_before_its_payer_s_merge_is_noticed(world, ends_after_the_merge):
    await world.buy(OLD)
    await world.settle()
    await world.control.configure(drop_events=True)
    invoice_id = await world.invoice(user_id=OLD)
    await merge(world)
    await world.pay(invoice_id, user_id=OLD)
    await world.work()
    await world.advance(SETTLED)
    await world.work()
    assert (await world.balance(NEW), await world.findings()) == (100, ["customer_mismatch"])
    if ends_after_the_merge:  # It then stores the invoice's newest revision with its outdated decision.
        await world.database.execute(
            "UPDATE payments SET invoice_revision = revision FROM invoices WHERE invoices.id = order_id"
        )
    await sweep.run_watchdog(world.app)
    await world.work()
    assert (await world.balance(NEW), await world.findings()) == (200, [])


async def test_a_later_refund_or_dispute_takes_from_the_survivor(world):
    _, refunded = await world.buy(OLD)
    _, disputed = await world.buy(OLD)
    await world.control.send_dispute(disputed, status="OPEN")
    await world.settle()
    await merged(world)
    assert await balances(world) == (0, 100)
    await world.control.refund_payment(refunded, 400)
    await world.control.send_dispute(disputed, status="WON")
    await world.settle()
    assert await balances(world) == (0, 160)
    await assert_sound(world)


async def test_credits_that_expired_before_the_merge_are_not_taken_again(world):
    await world.control.create_price(
        "brief-USD", item_type="charge", metadata={"credits": 100, "credits_expire": 5}
    )
    payment_id = await world.pay(await world.invoice(OLD, "brief-USD"), user_id=OLD)
    await world.buy(NEW)
    await world.spend(30, "a", OLD)
    await world.advance(6 * DAY)
    await merged(world)
    await world.control.refund_payment(payment_id)
    await world.settle()
    assert await balances(world) == (0, 70)
    await assert_sound(world)


@pytest.mark.parametrize("route", ["collect old", "collect new", "reconcile", "refund"])
async def test_a_merge_with_no_event_is_noticed(world, route):
    _, payment_id = await world.buy(OLD)
    await world.settle()
    await merge(world)
    await world.settle()
    assert await balances(world) == (100, 0)
    if route == "refund":
        await world.control.refund_payment(payment_id, 500)
        await world.settle()
    elif route == "reconcile":
        assert {kind for kind, *_ in gaps(await reconcile(world, apply=True))} == {"stale_mirror"}
    else:
        before = await everything_stored(world)
        preview = await collect(world, route.split()[1], apply=False)
        assert "merge_wallet" in [step.action for step in preview.steps]
        assert await everything_stored(world) == before
        await collect(world, route.split()[1])
    assert await balances(world) == (0, 50 if route == "refund" else 100)
    assert [(await collect(world, user_id)).steps for user_id in (OLD, NEW)] == [[], []]
    assert [gaps(await reconcile(world, user_id=user_id)) for user_id in (OLD, NEW)] == [[], []]
    await assert_sound(world)


async def test_the_next_renewal_shows_a_merge_and_is_charged_to_the_old_card(make_world):
    world = await make_world(renewals=True)
    subscription_id = await world.subscribe(OLD, card="first")
    await world.settle()
    await merge(world)
    await world.raise_renewal(subscription_id)
    assert await balances(world) == (0, 100)
    await world.settle()
    assert await balances(world) == (0, 200)
    await assert_sound(world)


async def test_chargebee_is_not_asked_over_and_over_while_a_merge_is_undecided(world):
    await world.subscribe(OLD)
    await merge(world)
    await customer_changes.follow_later(world.database, OLD, world.clock.now())
    await asyncio.gather(*await world.app.workers.start_due(Queue.EVENTS))
    run_at = await world.database.fetchval(
        "SELECT run_at FROM jobs WHERE kind = 'follow_customer' AND state = 'waiting'"
    )
    assert (run_at - world.clock.now()).total_seconds() > 60


async def test_a_lone_subscription_waits_until_the_event_of_a_move_is_overdue(world):
    await world.subscribe(OLD)
    await merge(world)
    await collect(world, OLD)
    assert await balances(world) == (100, 0)
    await world.advance(SETTLED)
    await world.work()
    assert await balances(world) == (0, 100)
    await assert_sound(world)


async def test_a_trial_and_goodwill_follow(world):
    await world.control.create_subscription(OLD, "pro-USD", trial_days=7)
    await wallet.grant(world.database, OLD, 50, "gift", "Welcome", None, world.clock.now())
    await world.settle()
    await merge(world)
    await world.advance(SETTLED)
    await collect(world, NEW)
    assert await balances(world) == (0, 50)


async def test_an_unpaid_invoice_shows_a_merge_since_it_would_block_a_move(world):
    await world.checkout(OLD, parked=False)
    await wallet.grant(world.database, OLD, 50, "gift", "Welcome", None, world.clock.now())
    await world.settle()
    await merge(world, events="subscriptions")
    await world.settle()
    assert await balances(world) == (0, 50)


@pytest.mark.parametrize("events", ["none", "subscriptions", "all"])
@pytest.mark.parametrize("heard_between", [False, True])
@pytest.mark.parametrize("bought", ["plan", "top-up"])
async def test_deleting_the_emptied_customer_loses_nothing(world, events, heard_between, bought):
    await (world.subscribe(OLD) if bought == "plan" else world.buy(OLD))
    await world.settle()
    await merge(world, events=events)
    if heard_between:
        await world.settle()
    await delete(world)
    await world.settle()
    assert await balances(world) == (0, 100)
    await assert_sound(world)


async def test_old_events_heard_after_the_merge_change_nothing(world):
    await world.buy(OLD)
    await world.pay_by_transfer(await world.invoice(OLD))  # Known only from its events.
    await merge(world, events="all")
    await delete(world)
    events = await world.listed("event")
    for event in sorted(events, key=lambda event: -event["occurred_at"]):
        await world.hear(event)
    await world.settle()
    assert await balances(world) == (0, 200)
    await assert_sound(world)


async def test_chains_and_merging_back(world):
    _, payment_id = await world.buy(OLD)
    await world.buy(NEW)
    spend = await world.spend(30, "a", OLD)
    await merged(world)
    await merged(world, NEW, THIRD)
    assert await balances(world, OLD, NEW, THIRD) == (0, 0, 170)
    assert await customer_repository.former_ids(world.database, THIRD) == [NEW, OLD]
    assert await customer_repository.current_id(world.database, OLD) == THIRD

    await merged(world, THIRD, OLD)
    assert await customer_repository.current_id(world.database, NEW) == OLD
    assert await customer_repository.current_id(world.database, OLD) == OLD
    await reverse(world, OLD, entry_id=spend.entry_id)
    await world.control.refund_payment(payment_id)
    await world.settle()
    assert await balances(world, OLD, NEW, THIRD) == (100, 0, 0)
    await assert_sound(world)


async def test_an_old_spend_is_repeated_and_reversed_once_under_either_id(world):
    await world.buy(OLD)
    await world.buy(NEW)
    old, new = await world.spend(30, "a", OLD), await world.spend(10, "a", NEW)
    await merged(world)
    await delete(world)
    await world.settle()
    assert (await world.spend(30, "a", OLD), await world.spend(10, "a", NEW)) == (old, new)
    assert (await refusal(world.spend(1, "b", OLD)))[0] == "FAILED_PRECONDITION"
    assert (await refusal(reverse(world, OLD, entry_id=new.entry_id)))[0] == "NOT_FOUND"

    answers = await asyncio.gather(
        reverse(world, OLD, idempotency_key="a"), reverse(world, NEW, entry_id=old.entry_id)
    )
    assert len({answer.entry_id for answer in answers}) == 1
    assert await balances(world) == (0, 190)
    await assert_sound(world)


async def test_two_replicas_and_spends_race_with_a_merge(make_world):
    first, second = await make_world(), await make_world()
    invoice_id, _ = await first.buy(OLD)
    await first.buy(NEW)
    await first.control.configure(merge_events="none")
    await first.staff("/customers/merge", {"from_customer_id": OLD, "to_customer_id": NEW})
    event = {"content": {"invoice": await first.at_chargebee("invoice", invoice_id)}}
    spends = [
        world.spend(1, f"{n}", user) for n in range(10) for world, user in ((first, OLD), (second, NEW))
    ]
    *answers, one, other = await asyncio.gather(
        *spends, first.hear(event), second.hear(event), return_exceptions=True
    )
    await first.work()
    spent = sum(not isinstance(answer, Exception) for answer in answers)
    assert None in (one, other)
    assert await balances(first) == (0, 200 - spent)
    assert await first.database.fetchval("SELECT count(*) FROM wallet_transfers") == 1
    await assert_sound(first)


@pytest.mark.parametrize("noticed", [True, False])
async def test_a_payment_under_the_former_id_is_accepted(world, noticed):
    await world.buy(OLD)
    invoice_id = await world.invoice(OLD)
    await world.settle()
    await (merged if noticed else merge)(world)
    payment_id = await world.pay(invoice_id, user_id=OLD)
    await world.settle()
    assert (await world.state_of(payment_id), await balances(world)) == ("completed", (0, 200))
    await assert_sound(world)


async def test_so_is_one_for_an_invoice_that_only_the_survivor_ever_had(world):
    await world.buy(OLD)
    await merge(world)
    payment_id = await world.pay(await world.invoice(NEW), user_id=OLD)
    await world.settle()
    await world.settle()
    assert (await world.state_of(payment_id), await balances(world)) == ("completed", (0, 200))
    await assert_sound(world)


@pytest.mark.parametrize("price", ["topup-USD", "pro-USD"])
async def test_an_open_checkout_is_fulfilled_for_the_survivor(world, price):
    await world.buy(OLD)
    checkout = await world.open_checkout(OLD, price)
    await merge(world)
    await delete(world)
    await world.settle()
    await world.pay_checkout(checkout)
    await world.settle()
    assert await balances(world) == (0, 200)
    await assert_sound(world)


async def test_so_is_one_that_chargebee_refused_before_the_merge_was_noticed(world):
    await world.buy(OLD)
    checkout = await world.open_checkout(OLD, "topup-USD")
    await merge(world)
    await delete(world)
    await world.run_saga(await world.pay_checkout(checkout, webhook=False))
    assert await world.findings() == ["checkout_not_fulfilled"]
    await world.settle()
    await world.settle()
    assert await balances(world) == (0, 200)
    await assert_sound(world)


@pytest.mark.parametrize("user_id", [OLD, NEW])
async def test_a_frontend_can_submit_under_either_id(world, user_id):
    invoice_id, payment_id = await world.buy(OLD)
    checkout = await world.open_checkout(OLD, "topup-USD")
    await merged(world)
    await world.pay_checkout(checkout)
    for named in (
        {"invoice_id": checkout.checkout_id},
        {"invoice_id": invoice_id},
        {"payment_id": payment_id},
    ):
        assert status_of(await world.submit(user_id, **named)) == "COMPLETED"
        assert (await refusal(world.submit(THIRD, **named)))[0] == "NOT_FOUND"
    assert await balances(world) == (0, 200)


async def outcomes(world, any_id):
    [explanation] = (await explain_service.explain(world.app, any_id)).explanations
    return [verdict.outcome for verdict in explanation.verdicts]


async def test_explain_follows_a_merge(world):
    _, payment_id = await world.buy(OLD)
    await world.settle()
    await merge(world)
    assert [(await outcomes(world, it))[0] for it in (OLD, NEW)] == ["merge_not_applied"] * 2
    await collect(world, OLD)
    found = [await outcomes(world, it) for it in (OLD, payment_id, NEW)]
    assert found == [["merged", "paid_for_another"], ["merged"], ["credited"]]
    lines = explain.as_lines(await explain_service.explain(world.app, NEW))
    assert any("+100 credits moved in, balance 100 (Moved from old" in line for line in lines)


async def test_explain_follows_a_move(world):
    subscription_id = await world.subscribe(OLD)
    await world.buy(OLD)
    await move(world, subscription_id)
    await world.settle()
    assert [await outcomes(world, it) for it in (OLD, NEW)] == [["credited"] * 2, ["paid_for_another"]]


async def test_an_emptied_id_can_buy_again(world):
    await world.buy(OLD)
    await merged(world)
    await world.advance(60)
    await world.pay_checkout(await world.open_checkout(OLD, "topup-USD"))
    await world.settle()
    assert await balances(world) == (100, 100)
    await assert_sound(world)


async def test_an_id_that_was_deleted_and_used_again_takes_in_older_invoices(world):
    await world.buy(OLD)
    await world.buy(NEW)
    await world.spend(100, "a", NEW)
    await delete(world, NEW)
    await world.settle()
    await merged(world)
    assert await balances(world) == (0, 100)
    await assert_sound(world)


async def test_a_moved_subscription_takes_its_future_and_not_its_past(world):
    subscription_id = await world.subscribe(OLD)
    await world.buy(OLD)
    await move(world, subscription_id)
    await world.settle()
    await world.advance(SETTLED)
    await collect(world, NEW)
    assert await balances(world) == (200, 0)
    assert await customer_repository.former_owners(world.database, [subscription_id]) == {OLD}
    assert await customer_repository.former_ids(world.database, NEW) == []

    await world.pay(await world.raise_renewal(subscription_id), user_id=NEW)
    await world.settle()
    assert await balances(world) == (200, 100)
    await assert_sound(world)


async def test_the_former_owner_can_still_pay_for_a_moved_subscription(world):
    subscription_id = await world.subscribe(OLD)
    await move(world, subscription_id)
    await world.settle()
    await world.pay(await world.raise_renewal(subscription_id), user_id=OLD)
    await world.settle()
    assert (await balances(world), await world.findings()) == ((100, 100), ["customer_emptied"])


async def test_a_moved_plan_that_is_refunded_and_ending_does_not_block_its_new_owner(world):
    subscription_id = await world.subscribe(OLD)
    await move(world, subscription_id)
    await world.settle()
    [payment] = await world.control.payments()
    await world.control.refund_payment(payment["id"], 1000)
    await world.call("CancelSubscription", user_id=NEW, subscription_id=subscription_id)
    await world.settle()
    bought = await world.subscribe(NEW)
    assert ((await world.usage(NEW)).subscription.id, await balances(world)) == (bought, (0, 100))


@pytest.mark.parametrize(("deleted", "left"), [(OLD, (0, 0)), (NEW, (200, 0))])
async def test_deleting_either_side_of_a_move_touches_only_its_own_wallet(world, deleted, left):
    subscription_id = await world.subscribe(OLD)
    await world.buy(OLD)
    await move(world, subscription_id)
    await world.settle()
    await world.control.configure(announce_customer_deletion_in_full=True)
    await delete(world, deleted)
    await world.settle()
    assert await balances(world) == left
    await assert_sound(world, ["customer_deleted"] if deleted == OLD else [])
    if deleted == OLD:
        await reopen(world)
        assert await balances(world) == (200, 0)
        await assert_sound(world)


async def test_a_move_whose_event_is_late_is_not_taken_for_a_merge(world):
    subscription_id = await world.subscribe(OLD)
    await world.control.configure(event_delay_seconds=240)
    await move(world, subscription_id)
    await collect(world, NEW)
    await world.advance(SETTLED)
    await world.settle()
    assert await balances(world) == (100, 0)
    await assert_sound(world, ["customer_emptied"])


@pytest.mark.parametrize("then", ["checked again", "deleted"])
async def test_a_move_from_before_a_merge_is_not_taken_for_a_second_merge(world, then):
    await world.buy(OLD)
    await move(world, await world.subscribe(OLD), THIRD)
    await world.advance(SETTLED)
    await world.settle()
    await merged(world)
    if then == "deleted":
        await delete(world)
    else:
        await customer_changes.follow_later(world.database, OLD, world.clock.now())
    await world.advance(SETTLED)
    await world.settle()
    assert await customer_repository.current_id(world.database, OLD) == NEW
    await assert_sound(world)


async def test_what_could_be_either_is_left_to_an_operator(world):
    await world.subscribe(OLD)
    await merge(world, events="subscriptions")
    await world.settle()
    assert (await balances(world), await world.findings()) == ((100, 0), ["customer_emptied"])
    await merge_by_hand(world)
    assert await balances(world) == (0, 100)
    await assert_sound(world)


async def test_a_move_that_an_operator_has_confirmed_stays_one(world):
    await move(world, await world.subscribe(OLD))
    await world.settle()
    finding_id = await world.database.fetchval("SELECT id FROM findings")
    await finding_admin.close(world.database, [finding_id], "dismissed", ON_CALL, world.clock.now())
    await delete(world)
    await world.settle()
    assert (await balances(world), await world.findings()) == ((0, 0), ["customer_deleted"])


async def test_a_debt_is_never_passed_on_by_a_guess(world):
    subscription_id = await world.subscribe(OLD)
    await world.buy(NEW)
    await world.spend(130, "a", OLD, allow_debt=True)
    await move(world, subscription_id)
    await delete(world)
    await world.settle()
    assert await balances(world) == (0, 100)


async def test_a_purchase_that_lands_under_the_old_id_as_the_merge_is_followed_moves_too(world):
    await world.buy(OLD)
    await world.settle()
    await merge(world)
    invoice_id = await world.invoice(OLD)
    payment_id = await world.pay(invoice_id, user_id=OLD, webhook=False)
    await world.advance(2)
    await merge_by_hand(world)
    await world.run_saga(payment_id)
    await world.settle()
    assert (await balances(world), await world.findings()) == ((0, 200), [])
    await delete(world)
    await world.settle()
    assert (await balances(world), await world.findings()) == ((0, 200), [])


async def test_so_does_one_whose_invoice_was_mirrored_unpaid_before_the_merge_was_followed(world):
    await world.buy(OLD)
    await world.settle()
    await merge(world)
    invoice_id = await world.invoice(OLD)
    await sync.apply(world.app, fresh=[await world.app.chargebee.retrieve(Invoice, invoice_id)])
    payment_id = await world.pay(invoice_id, user_id=OLD, webhook=False)
    await world.advance(2)
    await merge_by_hand(world)
    await world.run_saga(payment_id)
    await world.settle()
    assert (await balances(world), await world.findings()) == ((0, 200), [])


async def test_so_does_one_that_reaches_chargebee_a_moment_after(world):
    await world.buy(OLD)
    await merged(world)
    await world.advance(1)
    await world.buy(OLD)
    await world.settle()
    assert (await balances(world), await world.findings()) == ((0, 200), [])


@pytest.mark.parametrize("fault", ["lost_reply", "lost_request"])
@pytest.mark.parametrize("is_noticed", [True, False])
async def test_a_top_up_in_doubt_during_a_merge_reaches_the_survivor(world, fault, is_noticed):
    await world.buy(OLD)
    checkout = await world.open_checkout(OLD, "topup-USD")
    await world.control.configure(chargebee_list_lag_seconds=240)
    await world.control.add_fault("chargebee", fault, path="create_for_charge_items")
    await world.pay_checkout(checkout)
    await world.work()
    await merge(world)
    if is_noticed:
        await invoice_jobs.follow_customer(world.app, OLD)
        assert await balances(world) == (0, 100)
    for _ in range(5):
        await world.recover(240)
        await world.settle()
        await invoice_jobs.sweep_owners(world.app)
    assert (await balances(world), await world.findings()) == ((0, 200), [])


async def test_a_lost_top_up_is_not_repeated_for_the_emptied_customer(world):
    await world.buy(OLD)
    await world.control.add_fault("chargebee", "lost_request", path="create_for_charge_items")
    await world.pay_checkout(await world.open_checkout(OLD, "topup-USD"))
    await world.work()
    await merge(world)
    await invoice_jobs.follow_customer(world.app, OLD)
    await world.control.add_fault(
        "chargebee", "error_after_commit", path="create_for_charge_items", status=503
    )
    for seconds in (400, 400, 3600, 3600):
        await world.advance(seconds)
        await world.work()
    assert [it["customer_id"] for it in await world.listed("invoice")] == [NEW, NEW]
    assert await balances(world) == (0, 200)
