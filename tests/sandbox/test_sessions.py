"""What a Primer session holds, and what can be paid in it."""

import pytest

from paidup.devtools.sandbox.control.client import SandboxError
from tests.sandbox.support import ORDER

ITEMS = [{"amount": 100, "quantity": 3, "discountAmount": 50}, {"amount": 40, "taxAmount": 8}]


@pytest.mark.parametrize(
    "fields",
    [
        {"customer": {"emailAddress": "nobody"}},
        {"order": {"countryCode": "XK"}},
        {"order": {"countryCode": "fr"}},
        {"order": {"lineItems": [{"itemId": "a"}]}},
        {"order": {"lineItems": [{"amount": -1}]}},
        {"order": {"lineItems": [{"amount": 1, "description": "x" * 256}]}},
    ],
)
async def test_a_session_is_validated(primer, fields):
    assert (await primer.post("/client-session", json=ORDER | fields)).status == 422


async def test_line_items_are_what_is_paid_once_the_amount_is_cleared(primer, control):
    order = {"countryCode": "FR", "lineItems": ITEMS}
    token = (await primer.post("/client-session", json=ORDER | {"order": order})).json["clientToken"]
    assert (await control.pay_client_session(token))["amount"] == 1000
    await primer.send("PATCH", "/client-session", json={"clientToken": token, "amount": None})
    assert (await control.pay_client_session(token))["amount"] == 298
    await primer.send("PATCH", "/client-session", json={"clientToken": token, "order": {"lineItems": None}})
    assert (await control.client_session(token))["order"] == {"countryCode": "FR"}
    with pytest.raises(SandboxError, match="to be paid"):
        await control.pay_client_session(token)


async def test_a_token_is_saved_once_and_stays_its_first_customers(primer, control):
    session = (await primer.post("/client-session", json={"customerId": "a"})).json
    path = f"/payment-instruments/{(await control.tokenize_card(session['clientToken']))['token']}/vault"
    assert (await primer.post(path, json={})).status == 422
    first, second = [(await primer.post(path, json={"customerId": name})).json for name in "ab"]
    assert (first, first["customerId"], first["tokenType"]) == (second, "a", "MULTI_USE")
