"""Billing details go to Chargebee and Primer, and nowhere else."""

import pytest

from paidup.devtools.sandbox import SandboxError
from tests.support.cards import refused
from tests.support.shopping import change, pay, quote

DETAILS = {
    "email": "buyer@example.com",
    "first_name": "Firstname",
    "company": "Example & Söhne",
    "country": "de",
    "line1": "Musterweg 1",
    "city": "Musterstadt",
    "postal_code": "D-10115",
}


def update(world, **details):
    return world.call("UpdateBillingDetails", user_id="user-1", billing_details=details)


async def customer(world):
    return await world.at_chargebee("customer", "user-1")


async def test_they_reach_both_providers_and_are_kept_nowhere(shop, capfd):
    await shop.control.configure(tax_percent=20)
    checkout = await shop.open_checkout(billing_details=DETAILS, addons=[{"item_price_id": "seat-USD"}])
    session = await shop.control.client_session(checkout.client_token)
    assert (session["customer"]["emailAddress"], session["order"]["countryCode"]) == (DETAILS["email"], "DE")
    assert [(it["itemId"], it["amount"]) for it in session["order"]["lineItems"]] == [
        ("pro-USD", 1200),
        ("seat-USD", 600),
    ]
    await pay(shop, checkout)
    await shop.settle()
    saved = await customer(shop)
    assert (saved["email"], saved["billing_address"]["company"]) == (DETAILS["email"], DETAILS["company"])

    tables = await shop.database.fetch("SELECT tablename FROM pg_tables WHERE schemaname = 'public'")
    kept = [str(await shop.database.fetch(f"SELECT t::text FROM {name} t")) for (name,) in tables]
    everything = " ".join([*kept, *capfd.readouterr()])
    assert checkout.checkout_id in everything
    assert [value for name, value in DETAILS.items() if name != "country" and value in everything] == []


async def test_a_later_session_gets_the_email_and_country_from_chargebee(shop):
    await update(shop, **DETAILS)
    await shop.subscribe()
    for checkout in (
        await change(shop, "max-USD"),
        await shop.open_checkout(invoice_id=await shop.invoice()),
    ):
        session = await shop.control.client_session(checkout.client_token)
        assert (session["customer"]["emailAddress"], session["order"]["countryCode"]) == (
            DETAILS["email"],
            "DE",
        )
        assert sum(it["amount"] for it in session["order"]["lineItems"]) == checkout.amount


async def test_what_is_left_out_stays(shop):
    await update(shop, **DETAILS, vat_number="de 123.456.789")
    await update(shop, last_name="Lastname")
    saved = await customer(shop)
    assert (saved["vat_number"], saved["billing_address"]["line1"]) == ("123456789", DETAILS["line1"])
    assert (saved["email"], saved["billing_address"]["last_name"]) == (DETAILS["email"], "Lastname")
    await update(shop, country="FR")
    saved = await customer(shop)
    assert ("vat_number" in saved, "line1" in saved["billing_address"]) == (False, False)
    await shop.control.clear_requests()
    await update(shop, country="FR")
    assert await shop.requests(method="POST") == []


async def test_a_vat_number_changes_the_quote(shop):
    await shop.control.configure(tax_percent=20)
    assert await refused(quote(shop, "pro-USD")) == ("FAILED_PRECONDITION", "billing_country_needed")
    taxes = [
        (await quote(shop, "pro-USD", billing_details=it)).now.tax
        for it in (
            {"country": "DE"},
            {"vat_number": "DE123456789"},
            {"city": "A", "country": "DE"},
            {"vat_number": ""},
        )
    ]
    assert taxes == [200, 0, 0, 200]


async def test_a_new_address_closes_open_checkouts_and_waits_for_paid_ones(shop):
    await shop.control.configure(tax_percent=20)
    untaxed = await shop.open_checkout(billing_details={"country": "DE", "vat_number": "123456789"})
    await update(shop, vat_number="")
    with pytest.raises(SandboxError):
        await shop.pay_checkout(untaxed)
    await pay(shop, await shop.open_checkout(), status="SETTLING")
    assert await refused(update(shop, country="FR")) == ("FAILED_PRECONDITION", "payment_under_way")
    await update(shop, email="other@example.com", country="DE")


async def test_bad_details_name_their_field_and_change_nothing(shop):
    await update(shop, **DETAILS)
    before = await customer(shop)
    for details, field in [
        ({"email": "nobody"}, "email"),
        ({"city": "Paris"}, "country"),
        ({"country": "Germany"}, "country"),
        ({"country": "ZZ", "email": "new@example.com"}, "country"),
        ({"vat_number": "12", "first_name": "New"}, "vat_number"),
        ({"country": "DE", "postal_code": "1" * 21}, "postal_code"),
        ({"company": "a\nb"}, "company"),
    ]:
        with pytest.raises(Exception, match=f"billing_details.{field} ") as error:
            await update(shop, **details)
        assert error.value.trailing_metadata()["paidup-reason"] == "invalid_billing_details"
    assert await refused(update(shop)) == ("INVALID_ARGUMENT", "invalid_argument")
    assert await customer(shop) == before


async def test_a_country_sent_again_keeps_the_rest_of_the_address(shop):
    address = {"country": "US", "state_code": "NY", "postal_code": "10001", "line1": "1 Main St"}
    await shop.call("UpdateBillingDetails", user_id="user-1", billing_details=address)
    await quote(shop, "pro-USD", billing_details={"country": "US", "email": "a@example.com"})
    assert (await shop.at_chargebee("customer", "user-1"))["billing_address"].get("zip") == "10001"


@pytest.mark.parametrize("details", [{"country": "FR"}, {"email": "other@example.com"}, None])
async def test_an_answer_without_the_customer_confirms_nothing(shop, details):
    """Without details, the customer is a new one."""
    if details:
        await update(shop, **DETAILS)
    await shop.control.add_fault("chargebee", "garbage", method="POST", path="/customers", body="{}")
    assert await refused(update(shop, **details or DETAILS)) == ("UNAVAILABLE", "provider_unavailable")


async def test_a_vat_number_that_the_site_keeps_is_not_reported_as_removed(shop):
    await shop.control.configure(billing_info_update="merge")
    await update(shop, country="NL", vat_number="123456789B01")
    assert await refused(update(shop, vat_number="")) == ("FAILED_PRECONDITION", "refused_by_chargebee")
