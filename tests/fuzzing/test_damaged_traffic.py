"""What the readers let through must not crash the code behind them, nor Postgres."""

import itertools
import json
import random
from contextlib import contextmanager, suppress
from dataclasses import replace
from functools import partial

import grpc
import pytest
from hypothesis import HealthCheck, example, given
from hypothesis import strategies as st

from paidup.infra.errors import PaidupError
from paidup.payments import sweep
from paidup.providers.chargebee import records
from paidup.providers.primer import records as primer_records
from paidup.providers.transport import Transport
from paidup.subscriptions import watchdog
from tests.fuzzing.damage import DATES, NUMBERS, TEXTS, VALUES, examples, with_other_fields
from tests.fuzzing.documents import DISPUTE, WEBHOOK
from tests.support.world import DAY

# One replica serves all of a test's examples, each with a customer of its own.
SHARING_A_WORLD = {"suppress_health_check": [HealthCheck.function_scoped_fixture]}
_numbers = itertools.count()


def new_user():
    user_id = f"user-{next(_numbers)}"
    random.seed(user_id)  # Hypothesis gives each example the same seed, and so the sandbox the same ids.
    return user_id


def fields_of(record):
    return {*record.__struct_encode_fields__}.union(*map(fields_of, record.__subclasses__()))


FIELDS = sorted(fields_of(records.Record) | fields_of(primer_records.Record) | {"credits", "credits_expire"})
REMOVED = "removed"
# A value of the field's own type is likelier to get past the reader.
EDGES = st.fixed_dictionaries({int: st.sampled_from(NUMBERS), str: st.sampled_from(TEXTS + DATES)})
CHANGE = st.one_of(EDGES, EDGES.map(dict), st.just(REMOVED), VALUES.map(lambda value: {None: value}))
CHANGES = st.dictionaries(st.sampled_from(FIELDS), CHANGE, min_size=1, max_size=4)


def rewritten(node, changes):
    if isinstance(node, list):
        return [rewritten(each, changes) for each in node]
    if not isinstance(node, dict):
        return node
    return {
        name: change.get(type(value), change.get(None, rewritten(value, changes)))
        for name, value in node.items()
        if (change := changes.get(name, {})) != REMOVED
    }


@contextmanager
def answers_with(changes):
    exchange = Transport.exchange

    async def exchange_and_damage(*arguments):
        reply = await exchange(*arguments)
        return replace(reply, body=json.dumps(rewritten(json.loads(reply.body), changes)).encode())

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Transport, "exchange", exchange_and_damage)
        yield


async def answer_or_refusal(call):
    """None for a refusal, which must not be for a crash."""
    try:
        return await call
    except grpc.aio.AioRpcError as error:
        assert error.code() not in (grpc.StatusCode.INTERNAL, grpc.StatusCode.UNKNOWN)


async def assert_no_job_crashed(world):
    crashed = await world.database.fetch("SELECT kind, last_error FROM jobs WHERE error_family = 'bug'")
    await world.database.execute("DELETE FROM jobs")
    assert not [tuple(job) for job in crashed]


async def take_a_turn(world):
    """The poller and the sweep are called directly, so a crash in them is raised here."""
    for part in (
        world.work,
        world.poll,
        partial(sweep.sweep, world.app),
        partial(watchdog.run, world.app),
        world.work,
    ):
        with suppress(PaidupError):
            await part()


@examples(15, **SHARING_A_WORLD)
@given(changes=CHANGES, is_sound_at_first=st.booleans())
async def test_providers_whose_fields_hold_anything(world, changes, is_sound_at_first):
    user_id = new_user()
    await world.advance(600)  # Past the overlaps, so that earlier examples are not read again.
    await take_a_turn(world)
    await assert_no_job_crashed(world)
    price = f"plan{user_id}-USD"
    await world.control.create_price(price, metadata={"credits": 100, "credits_expire": "period_end"})
    _, invoice_id = await world.checkout(user_id, price)
    payment_id = await world.pay(invoice_id, user_id=user_id)
    if is_sound_at_first:
        await world.work()
    with answers_with(changes):
        await take_a_turn(world)
        await world.control.refund_payment(payment_id, 400)
        await take_a_turn(world)
    await assert_no_job_crashed(world)
    await world.usage(user_id)


@pytest.fixture
async def renewing(make_world):
    return await make_world(renewals=True, dunning_waits_days=[1], dunning_cancels=True)


async def sell(world, changes):
    user_id = new_user()
    plan = f"plan{user_id}-USD"
    await world.control.create_price(plan, price=1000, credits=100)
    with answers_with(changes):
        for price in (plan, "topup-USD"):
            checkout = await answer_or_refusal(world.open_checkout(user_id, price))
            if checkout and "clientToken" not in changes:
                await world.pay_checkout(checkout)
                await world.work()
                if price == plan:
                    names = {"user_id": user_id, "subscription_id": checkout.checkout_id}
                    for method in ("CancelSubscription", "ResumeSubscription"):
                        await answer_or_refusal(world.call(method, **names))
    await assert_no_job_crashed(world)
    await world.call("ListProducts")
    await world.usage(user_id)


async def renew(world, changes):
    user_id = new_user()
    subscription_id = await world.subscribe(user_id)
    await world.advance(2)  # An invoice from the second in which renewals began would need approval.
    invoice_id = (await world.control.renew_now(subscription_id))["invoice"]["id"]
    decline = {"code": "DO_NOT_HONOR", "advised_action": "RETRY_LATER", "advice_code": "24"}
    await world.control.plan_charges(user_id, [{"decline": decline, "times": 2}])
    await world.advance(10)
    with answers_with(changes):
        with suppress(PaidupError):
            await world.poll()
        for seconds in (0, DAY + 60):
            await world.collect(after=seconds)
            await world.usage(user_id)
        await answer_or_refusal(world.open_checkout(user_id, invoice_id=invoice_id))
    await assert_no_job_crashed(world)
    # So that later examples do not meet this one's invoice.
    await world.staff(f"/invoices/{invoice_id}/void")
    await world.poll()
    await world.collect()
    return await world.control.payments(order_id=invoice_id)


async def test_undamaged_answers_lead_through_all_of_selling_and_renewing(renewing):
    await sell(renewing, {})
    assert len(await renewing.recorded()) == 2
    assert [payment["status"] for payment in await renew(renewing, {})] == ["DECLINED"] * 2


@examples(8, **SHARING_A_WORLD)
@given(changes=CHANGES)
@example(changes={"clientToken": {str: "a\0"}})
async def test_checkouts_with_providers_whose_fields_hold_anything(renewing, changes):
    await sell(renewing, changes)


@examples(8, **SHARING_A_WORLD)
@given(changes=CHANGES)
@example(changes={"amount_due": {int: -1}})
async def test_renewals_with_providers_whose_fields_hold_anything(renewing, changes):
    payments = await renew(renewing, changes)
    assert sum(payment["status"] == "SETTLED" for payment in payments) <= 1


@examples(25, **SHARING_A_WORLD)
@given(data=st.data())
async def test_signed_webhooks_whose_fields_hold_anything(world, data):
    user_id = new_user()
    _, payment_id = await world.buy(user_id)
    template = data.draw(st.sampled_from([DISPUTE, WEBHOOK]))
    body = data.draw(with_other_fields(template)).replace(b'"p"', json.dumps(payment_id).encode())
    body = body.replace(WEBHOOK["signedAt"].encode(), b"%d" % world.clock.now().timestamp())

    assert await world.webhook(body) in (200, 400, 401)
    await world.work()
    await assert_no_job_crashed(world)
    balance = await world.balance(user_id)
    assert balance == 100 if template is WEBHOOK else 0 <= balance <= 100
