"""An open checkout puts a renewal off for half an hour, and the two never both take the money."""

import pytest

from paidup.devtools.sandbox.control.client import SandboxError
from tests.support.renewing import Subscriber
from tests.support.world import DAY

MINUTE = 60
CLOSE = {"provider": "primer", "path": "/client-session"}


@pytest.fixture
async def subscriber(make_world):
    subscriber = await Subscriber.owing(await make_world(renewals=True))
    subscriber.checkout = await subscriber.world.open_checkout(invoice_id=subscriber.invoice_id)
    return subscriber


async def test_it_is_closed_and_the_renewal_is_charged_within_the_hour(subscriber):
    world = subscriber.world
    await world.collect(after=29 * MINUTE)
    assert await subscriber.standing() == ("held", "open_checkout")
    await world.collect(after=2 * MINUTE)
    await world.collect(after=6 * MINUTE)
    assert (await subscriber.charges(), await world.balance()) == (["SETTLED"], 200)
    with pytest.raises(SandboxError):
        await world.pay_checkout(subscriber.checkout)
    assert (len(await world.control.payments()), await world.findings()) == (2, [])


async def test_a_payment_in_its_last_moment_is_found_without_a_webhook(subscriber):
    world = subscriber.world
    await world.control.configure(primer_list_lag_seconds=60)
    await world.advance(31 * MINUTE)
    await world.pay_checkout(subscriber.checkout, webhook=False)
    for wait in (0, 30, 6 * MINUTE):
        await world.collect(after=wait)
    assert (await subscriber.charges(), await world.balance()) == ([], 200)


async def test_nothing_is_charged_while_primer_will_not_close_it(subscriber):
    world = subscriber.world
    await world.control.add_fault(**CLOSE, kind="error", status=400, times=None)
    for wait in (31 * MINUTE, 60 * MINUTE):
        await world.collect(after=wait)
        assert (await subscriber.standing(), await subscriber.charges()) == (("held", "closing_checkout"), [])
    assert await world.findings() == ["checkout_not_closed"]
    await world.collect(after=DAY)
    assert (await subscriber.charges(), await world.findings()) == (["SETTLED"], [])


async def test_a_lost_answer_closes_it_again(subscriber):
    world = subscriber.world
    await world.control.add_fault(**CLOSE, kind="lost_reply")
    await world.collect(after=31 * MINUTE)
    await world.recover()
    await world.collect(after=6 * MINUTE)
    assert await subscriber.charges() == ["SETTLED"]


async def test_it_stays_open_while_there_is_nothing_to_charge(subscriber):
    world = subscriber.world
    [method] = await world.app.primer.saved_methods("user-1")
    await world.control.delete_method(method.token)
    await world.collect(after=600 * MINUTE)
    await world.pay_checkout(subscriber.checkout)
    await world.work()
    assert await world.balance() == 200
