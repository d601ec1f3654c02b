"""Listing, adding, choosing and removing cards."""

import pytest
import structlog

from paidup.payments import payment_methods
from tests.support import customers
from tests.support.calling import code, post
from tests.support.cards import add_card, card_ids, cards, choose, refused, remove, save_card, tokenize
from tests.support.customers import NEW, OLD
from tests.support.world import DAY

NOT_FOUND = ("NOT_FOUND", "not_found")
BAD_TOKEN = ("INVALID_ARGUMENT", "invalid_card_token")


async def test_a_user_adds_chooses_and_removes_cards_without_a_chargebee_request(world):
    await world.control.clear_requests()
    assert (await cards(world), await payment_methods.has_any(world.app, "user-1")) == ([], False)
    first = await add_card(world, network="MASTERCARD")
    second = await add_card(world)
    paypal = await add_card(world, method_type="PAYPAL")
    assert (first.type, first.network, first.expiry_month, first.expiry_year) == (
        "payment_card",
        "mastercard",
        3,
        2099,
    )
    assert (paypal.type, paypal.last4, len(first.last4)) == ("paypal", "", 4)
    assert [it.is_default for it in (first, second, paypal)] == [True, False, False]
    assert await card_ids(world) == [first.id, paypal.id, second.id]

    chosen = (await choose(world, second.id)).payment_methods
    assert [(it.id, it.is_default) for it in chosen] == [
        (second.id, True),
        (paypal.id, False),
        (first.id, False),
    ]
    assert [it.default for it in await world.app.primer.saved_methods("user-1")] == [False, True, False]
    for _ in range(2):
        assert [it.id for it in (await remove(world, second.id)).payment_methods] == [paypal.id, first.id]
    assert await refused(choose(world, second.id)) == NOT_FOUND
    assert await payment_methods.has_any(world.app, "user-1")
    assert (await world.requests(), await world.control.payments()) == ([], [])


async def test_no_token_or_card_data_is_shown_stored_or_logged(world):
    with structlog.testing.capture_logs() as logs:
        single_use = await tokenize(world)
        await save_card(world, single_use, make_default=True)
    [saved] = await world.app.primer.saved_methods("user-1")
    shown = str((await post(world, "ListPaymentMethods", {"userId": "user-1"})).body)
    rows = [await world.database.fetch(f"TABLE {it}") for it in ("card_setups", "default_payment_methods")]
    kept = str([logs, [[dict(row) for row in each] for each in rows]])
    assert "pm_" in kept
    assert [it for it in (single_use, saved.token, saved.analytics_id) if it in shown + kept] == []
    assert f"'{saved.card_details().last4_digits}'" not in kept


async def test_a_card_that_was_saved_twice_is_one_card(world):
    await world.subscribe(card="mine")
    card = await add_card(world, card="mine")
    assert (await card_ids(world), len(await world.app.primer.saved_methods("user-1"))) == ([card.id], 2)
    await remove(world, card.id)
    assert await world.app.primer.saved_methods("user-1") == []


async def test_without_a_choice_the_card_that_last_paid_a_subscription_is_the_default(world):
    old = await add_card(world)
    await world.subscribe()
    assert [it.id == old.id for it in await cards(world)] == [False, True]


async def test_another_users_card_cannot_be_touched(make_world, issuer):
    world = await make_world(**issuer.settings)
    theirs = await add_card(world, "user-2")
    [saved] = await world.app.primer.saved_methods("user-2")
    for name in (theirs.id, saved.token, "default"):
        assert await refused(choose(world, name)) == await refused(remove(world, name)) == NOT_FOUND
    assert await refused(save_card(world, saved.token)) == BAD_TOKEN
    for method in (
        "ListPaymentMethods",
        "SetUpPaymentMethod",
        "SetDefaultPaymentMethod",
        "RemovePaymentMethod",
    ):
        assert await code(world, issuer.token(), method, "user-2") == "PERMISSION_DENIED"
    assert await code(world, issuer.token(), "ListPaymentMethods") == "OK"
    assert (await cards(world), await card_ids(world, "user-2")) == ([], [theirs.id])


async def test_bad_input_changes_nothing(world):
    for token in ("unknown", "a/b?c"):
        assert await refused(save_card(world, token)) == BAD_TOKEN
    for call in (save_card(world, ""), save_card(world, ".."), choose(world, ""), remove(world, "x" * 256)):
        assert await refused(call) == ("INVALID_ARGUMENT", "invalid_argument")
    assert await cards(world) == []


async def test_a_repeat_gets_the_same_session_and_saves_one_card_after_a_lost_answer(world):
    first, second = [
        await world.call("SetUpPaymentMethod", user_id="user-1", idempotency_key="k") for _ in "12"
    ]
    assert first.client_token == second.client_token
    token = (await world.control.tokenize_card(first.client_token))["token"]
    await world.control.add_fault("primer", "lost_reply", path="/vault")
    assert await refused(save_card(world, token)) == ("UNAVAILABLE", "provider_unavailable")
    assert await save_card(world, token) == await save_card(world, token)
    assert len(await world.app.primer.saved_methods("user-1")) == 1


async def test_a_user_may_try_five_cards_a_day(world):
    for attempt in range(4):
        assert await refused(save_card(world, f"made-up-{attempt}")) == BAD_TOKEN
    await add_card(world)
    assert await refused(add_card(world)) == ("RESOURCE_EXHAUSTED", "too_many_cards")
    await add_card(world, "user-2")
    await world.advance(DAY + 1)
    await add_card(world)


async def test_the_call_limit_applies(make_world):
    world = await make_world(service_calls_per_user_per_minute=2)
    card = await add_card(world)
    for call in (cards(world), add_card(world), choose(world, card.id), remove(world, card.id)):
        assert await refused(call) == ("RESOURCE_EXHAUSTED", "too_many_calls")


async def test_read_only_lists_and_changes_nothing(make_world, control):
    await control.save_method("user-1")
    world = await make_world(read_only=True)
    [card] = await cards(world)
    for call in (add_card(world), choose(world, card.id), remove(world, card.id)):
        assert await refused(call) == ("FAILED_PRECONDITION", "read_only")


@pytest.mark.parametrize("fate", ["merged", "deleted"])
async def test_cards_follow_a_merge_and_do_not_pass_to_whoever_reuses_the_id(world, fate):
    await world.buy(OLD)
    card = await add_card(world, OLD)
    await (customers.merge if fate == "merged" else customers.delete)(world)
    await world.settle()
    await customers.collect(world, OLD)
    later = await add_card(world, OLD)
    assert await card_ids(world, OLD) == [later.id]
    assert await card_ids(world, NEW) == ([card.id] if fate == "merged" else [])
    assert (
        await refused(remove(world, card.id, OLD)) == await refused(remove(world, later.id, NEW)) == NOT_FOUND
    )
