"""What paidup tells Primer about an order and its payer."""

import pytest

from paidup.devtools.sandbox.control.client import SandboxError
from paidup.providers.primer.client import LineItem

ITEMS = [LineItem("pro-USD", "Pro " * 100, 900), LineItem("tax", "Tax", 100)]


async def open_session(world, **more):
    session = await world.app.primer.create_client_session("order", "user-1", 1000, "USD", vault=True, **more)
    return session.client_token


async def test_a_session_has_the_payer_and_the_items_until_it_is_closed(world):
    token = await open_session(world, email="a@example.com", country="de", items=ITEMS)
    held = await world.control.client_session(token)
    assert (held["customer"], held["order"]["countryCode"]) == ({"emailAddress": "a@example.com"}, "DE")
    assert [(it["itemId"], it["amount"]) for it in held["order"]["lineItems"]] == [
        ("pro-USD", 900),
        ("tax", 100),
    ]
    assert await world.app.primer.close_client_session(token)
    with pytest.raises(SandboxError, match="to be paid"):
        await world.control.pay_client_session(token)


async def test_a_country_that_primer_does_not_know_stops_no_sale(world):
    token = await open_session(world, country="XK", items=ITEMS)
    assert (await world.control.pay_client_session(token))["amount"] == 1000


async def test_items_must_add_up(world):
    with pytest.raises(ValueError, match="add up"):
        await open_session(world, items=ITEMS[:1])
