"""GrantCredits, ReverseSpend, spending into debt, and the next expiry."""

import asyncio

import pytest

from tests.support.books import assert_wallets_add_up
from tests.support.client import refusal
from tests.support.world import DAY


def grant(world, credits, key, **fields):
    fields = {"user_id": "user-1", "reason": "Sorry"} | fields
    return world.call("GrantCredits", credits=credits, idempotency_key=key, **fields)


def reverse(world, user_id="user-1", **fields):
    return world.call("ReverseSpend", user_id=user_id, **fields)


def in_days(world, days):
    return {"seconds": int(world.clock.now().timestamp()) + days * DAY}


async def next_expiry(world):
    usage = await world.usage()
    moment = {"seconds": usage.next_expiry_at.seconds} if usage.HasField("next_expiry_at") else None
    return usage.balance, moment, usage.next_expiry_credits


async def test_a_grant_is_made_once_for_its_user_and_key(world):
    expiry = in_days(world, 1) | {"nanos": 123_456_789}
    first, *repeats = await asyncio.gather(*(grant(world, 50, "key", expires_at=expiry) for _ in range(8)))
    assert (first.balance, repeats) == (50, [first] * 7)
    assert (await world.spend(20, "key")).balance == 30
    assert (await grant(world, 5, "key", user_id="user-2")).balance == 5
    for credits, fields in [
        (51, {"expires_at": expiry}),
        (50, {"expires_at": expiry, "reason": "Other"}),
        (50, {"expires_at": in_days(world, 2)}),
        (50, {}),
    ]:
        assert (await refusal(grant(world, credits, "key", **fields)))[0] == "ALREADY_EXISTS"
    await world.advance(2 * DAY)
    assert (await grant(world, 50, "key", expires_at=expiry), await world.balance()) == (first, 0)


async def test_bad_grants_and_reversals_name_their_field(world):
    for call, named in [
        (grant(world, 0, "k"), "credits"),
        (grant(world, -1, "k"), "credits"),
        (grant(world, 10**15 + 1, "k"), "credits"),
        (grant(world, 1, ""), "idempotency_key"),
        (grant(world, 1, "k", user_id=""), "user_id"),
        *((grant(world, 1, "k", reason=bad), "reason") for bad in ("", " ", "\0", "r" * 1001)),
        *(
            (grant(world, 1, "k", expires_at=bad), "expires_at")
            for bad in (in_days(world, -1), {}, {"seconds": 2**62}, in_days(world, 1) | {"nanos": -1})
        ),
        (reverse(world), "entry_id and idempotency_key"),
        (reverse(world, "", entry_id="1"), "user_id"),
        (reverse(world, idempotency_key="\0"), "idempotency_key"),
        (reverse(world, entry_id="1", reason="r" * 1001), "reason"),
    ]:
        code, message = await refusal(call)
        assert (code, message.startswith(named)) == ("INVALID_ARGUMENT", True), message
    assert await world.entries() == []


async def test_a_spend_is_reversed_once_however_it_is_named(world):
    await world.buy()
    spent = await world.spend(30, "key")
    names = [{"entry_id": spent.entry_id}, {"idempotency_key": "key"}]
    answers = await asyncio.gather(*(reverse(world, **name) for name in [*names, names[0] | names[1]] * 3))
    assert {(answer.balance, answer.entry_id) for answer in answers} == {(100, answers[0].entry_id)}
    assert (await refusal(world.spend(30, "key")))[0] == "FAILED_PRECONDITION"
    assert await world.entries() == [("grant", 100), ("spend", -30), ("reversal", 30)]
    assert (await world.usage()).used_this_period == 0


async def test_only_the_user_s_own_spend_can_be_reversed(world):
    granted = await grant(world, 100, "gift")
    spent, other = await world.spend(30, "key"), await world.spend(1, "other")
    reversal = await reverse(world, entry_id=other.entry_id)
    for call in [
        reverse(world, "user-2", entry_id=spent.entry_id),
        reverse(world, "user-2", idempotency_key="key"),
        reverse(world, idempotency_key="gift"),
        reverse(world, entry_id=spent.entry_id, idempotency_key="other"),
        *(reverse(world, entry_id=bad) for bad in (granted.entry_id, reversal.entry_id, "x", "-1", "9" * 30)),
    ]:
        assert (await refusal(call))[0] == "NOT_FOUND"
    assert (await world.balance(), await world.balance("user-2")) == (70, 0)


async def test_reversed_credits_go_back_to_their_lots_and_expire_with_them(world):
    await world.buy()
    assert await next_expiry(world) == (100, None, 0)
    soon, later = in_days(world, 1), in_days(world, 3)
    for credits, key, expiry in [(20, "a", later), (4, "b", soon), (6, "c", soon)]:
        await grant(world, credits, key, expires_at=expiry)
    assert await next_expiry(world) == (130, soon, 10)
    await world.spend(15, "first")
    assert await next_expiry(world) == (115, later, 15)
    await reverse(world, idempotency_key="first")
    assert await next_expiry(world) == (130, soon, 10)

    await world.spend(35, "second")
    assert await next_expiry(world) == (95, None, 0)
    await world.advance(2 * DAY)
    assert (await reverse(world, idempotency_key="second")).balance == 120
    assert await next_expiry(world) == (120, later, 20)

    await world.advance(2 * DAY)  # The job that posts expiries has not run.
    assert await next_expiry(world) == (100, None, 0)
    assert (await refusal(world.spend(101, "third")))[0] == "FAILED_PRECONDITION"
    await assert_wallets_add_up(world.database)


async def test_debt_is_allowed_on_request_and_paid_by_the_next_credits(world):
    await grant(world, 10, "gift")
    assert (await refusal(world.spend(40, "done")))[0] == "FAILED_PRECONDITION"
    spent = await world.spend(40, "done", allow_debt=True)
    assert (spent.balance, await world.spend(40, "done", allow_debt=True)) == (-30, spent)
    assert (await refusal(world.spend(1, "more")))[0] == "FAILED_PRECONDITION"
    assert (await grant(world, 5, "small", expires_at=in_days(world, 1))).balance == -25
    assert await next_expiry(world) == (-25, None, 0)
    await world.buy()
    assert await world.balance() == 75
    assert (await reverse(world, entry_id=spent.entry_id)).balance == 115

    assert (await world.spend(7, "done", "newcomer", allow_debt=True)).balance == -7
    assert (await reverse(world, "newcomer", idempotency_key="done")).balance == 0
    await assert_wallets_add_up(world.database)


async def test_a_deleted_customer_s_spend_cannot_be_reversed(world):
    await world.buy()
    await world.spend(30, "key")
    await world.staff("/customers/user-1/delete")
    await world.settle()
    assert (await refusal(reverse(world, idempotency_key="key")))[0] == "FAILED_PRECONDITION"
    page = await world.call("ListLedgerEntries", user_id="user-1")
    assert (await world.balance(), page.entries[0].balance_after) == (0, 0)


async def test_reads_that_arrive_together_each_get_their_own_user_s_latest_usage(world):
    async def spend_and_read(number):
        user_id = f"user-{number}"
        assert await world.balance(user_id) == 0
        await grant(world, 100 * number, "gift", user_id=user_id)
        for spent in range(1, 6):
            await world.spend(1, str(spent), user_id)
            for usage in await asyncio.gather(world.usage(user_id), world.usage(user_id)):
                assert (usage.balance, usage.used_this_period) == (100 * number - spent, spent)

    await asyncio.gather(*map(spend_and_read, range(1, 21)))


@pytest.mark.parametrize("method", ["SpendCredits", "GrantCredits"])
async def test_a_call_that_loses_a_deadlock_counts_once(world, method):
    await world.buy()
    await world.database.execute(
        """CREATE SEQUENCE tries;
           CREATE FUNCTION lose_once() RETURNS trigger LANGUAGE plpgsql AS $$
           BEGIN IF nextval('tries') = 1 THEN RAISE deadlock_detected; END IF; RETURN NEW; END $$;
           CREATE TRIGGER lose_once BEFORE UPDATE ON wallets FOR EACH ROW EXECUTE FUNCTION lose_once()"""
    )
    more = {"reason": "goodwill"} if method == "GrantCredits" else {}
    await world.call(method, user_id="user-1", credits=10, idempotency_key="k", **more)
    assert await world.database.fetchval("SELECT last_value FROM tries") > 1
    assert await world.balance() == (110 if more else 90)
