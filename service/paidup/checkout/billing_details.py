"""Passes a user's e-mail, name, address and VAT number to Chargebee. None of them is stored or logged.

These writes claim no intent, which would store them. They set values, so a repeat is harmless.
"""

import re
from dataclasses import dataclass, replace

from paidup.checkout.errors import InvalidBillingDetails
from paidup.context import Context
from paidup.infra.errors import NotPossible, RefusalReason
from paidup.jobs import repository as jobs
from paidup.jobs.kinds import CLOSE_CHECKOUT
from paidup.orders import repository as orders
from paidup.orders import sessions
from paidup.payments import checkout_charges, collection_lock
from paidup.providers.chargebee.forms import Form
from paidup.providers.chargebee.records import Buyer
from paidup.providers.errors import Rejected

# Chargebee's limits.
LENGTHS = {
    **dict.fromkeys(("first_name", "last_name", "line1", "line2"), 150),
    **dict.fromkeys(("city", "state_code", "country"), 50),
    "email": 70,
    "company": 250,
    "postal_code": 20,
}
_NAMES = ("first_name", "last_name", "company")
# The parts of an address that can decide its tax, under Chargebee's names.
_PLACE = ("country", "line1", "line2", "city", "state_code", "zip")
_DERIVED = ("object", "validation_status")
# Their VAT numbers are written with a prefix, which Chargebee adds by itself.
_PREFIXED = "AT BE BG CY CZ DE DK EE ES FI FR GB GR HR HU IE IT LT LU LV MT NL PL PT RO SE SI SK"


@dataclass(frozen=True, repr=False)
class BillingDetails:
    """An empty field stays as it is in Chargebee. An empty `vat_number` removes it, and None keeps it."""

    email: str = ""
    first_name: str = ""
    last_name: str = ""
    company: str = ""
    country: str = ""
    line1: str = ""
    line2: str = ""
    city: str = ""
    state_code: str = ""
    postal_code: str = ""
    vat_number: str | None = None

    def checked(self) -> "BillingDetails":
        for name, most in (*LENGTHS.items(), ("vat_number", 40)):
            value = getattr(self, name) or ""
            if len(value) > most:
                raise InvalidBillingDetails(name, f"is longer than {most} characters")
            if re.search(r"[\x00-\x1f\x7f]", value):
                raise InvalidBillingDetails(name, "holds a control character")
        if self.email and not re.fullmatch(r"[^@\s]+@[^@\s]+\.[^@\s]+", self.email):
            raise InvalidBillingDetails("email", "is not an e-mail address")
        if self.place and not re.fullmatch(r"[A-Za-z]{2}", self.country):
            raise InvalidBillingDetails("country", "must be a code of two letters, such as DE")
        return replace(self, country=self.country.upper(), state_code=self.state_code.upper())

    @property
    def place(self) -> dict[str, str]:
        values = (self.country, self.line1, self.line2, self.city, self.state_code, self.postal_code)
        return {name: value for name, value in zip(_PLACE, values, strict=True) if value}

    def given(self, *names: str) -> dict[str, str]:
        return {name: value for name in names if (value := getattr(self, name))}


async def save(ctx: Context, user_id: str, details: BillingDetails) -> Buyer:
    """Create or update the customer, and return them with the e-mail and country that they have now."""
    try:
        return await _save(ctx, user_id, details)
    except Rejected as rejection:
        field = rejection.parameter.removeprefix("billing_address[").removesuffix("]")
        field = "postal_code" if field == "zip" else field
        if field in (*LENGTHS, "vat_number"):
            raise InvalidBillingDetails(field, "is not accepted by Chargebee") from None
        words = f"the billing details cannot be saved: {rejection}"
        raise NotPossible(RefusalReason.REFUSED_BY_CHARGEBEE, words) from None


async def _save(ctx: Context, user_id: str, details: BillingDetails) -> Buyer:
    chargebee, contact = ctx.chargebee, details.given("email", *_NAMES)
    buyer = await chargebee.retrieve(Buyer, user_id)
    if buyer is None:
        form = contact | billing_info(Buyer(id=user_id), details)
        if await chargebee.create_customer_if_absent(user_id, form):
            return Buyer(id=user_id, email=details.email, billing_address=details.place)
        buyer = await chargebee.retrieve(Buyer, user_id) or Buyer(id=user_id)

    before, after = billing_info(buyer, BillingDetails()), billing_info(buyer, details)
    taxed_by = ["vat_number", *(f"billing_address[{name}]" for name in _PLACE)]
    if any(before.get(name) != after.get(name) for name in taxed_by):
        await _close_open_orders(ctx, user_id)
    if after != before:
        saved = await chargebee.update_billing_info(user_id, after)
        if details.vat_number == "" and saved.vat_number:  # It would go on exempting them from tax.
            words = "Chargebee has kept the VAT number; only staff can remove it on this site"
            raise NotPossible(RefusalReason.REFUSED_BY_CHARGEBEE, words)
    if changed := {name: value for name, value in contact.items() if value != getattr(buyer, name)}:
        await chargebee.update_customer(user_id, changed)
    country = details.country or buyer.country
    return Buyer(id=user_id, email=details.email or buyer.email, billing_address={"country": country})


def billing_info(buyer: Buyer, details: BillingDetails) -> Form:
    """Return the whole of the buyer's billing info, as Chargebee erases what it is not given again."""
    is_new_place = details.place not in ({}, {"country": buyer.country})
    dropped = (*_DERIVED, *_PLACE, "state", "line3") if is_new_place else _DERIVED
    address = {name: str(value) for name, value in buyer.billing_address.items() if name not in dropped}
    address |= details.place
    if address:  # Invoices take their names from it.
        address |= details.given(*_NAMES)
    form: Form = {f"billing_address[{name}]": value for name, value in address.items()}
    country = address.get("country", "")
    if details.vat_number and not country:
        raise InvalidBillingDetails("country", "is needed with a vat_number")
    number = buyer.vat_number if country == buyer.country else ""
    if details.vat_number is not None:
        number = _without_prefix(details.vat_number, country)
    if number:
        form["vat_number"] = number
    if country == buyer.country and number == buyer.vat_number:
        for name in ("vat_number_prefix", "registered_for_gst", "business_customer_without_vat_number"):
            if value := getattr(buyer, name):
                form[name] = "true" if value is True else value
    return form


def _without_prefix(number: str, country: str) -> str:
    if country not in _PREFIXED.split():
        return number
    return re.sub(r"[\s.-]", "", number).upper().removeprefix("EL" if country == "GR" else country)


async def _close_open_orders(ctx: Context, user_id: str) -> None:
    """Their invoices would be taxed otherwise than they were quoted."""
    now = ctx.clock.now()
    async with ctx.database.transaction() as transaction:
        await collection_lock.lock_payer(transaction, user_id)
        unfulfilled = await orders.unfulfilled(transaction, [user_id])
        if await checkout_charges.is_any_being_paid(transaction, unfulfilled):
            words = "the address cannot change until the order that was just paid is invoiced"
            raise NotPossible(RefusalReason.PAYMENT_UNDER_WAY, words)
        ids = [it.id for it in unfulfilled if it.client_token and it.expires_at > now]
        await jobs.enqueue(transaction, CLOSE_CHECKOUT, ids, now, user_id=user_id)
    for checkout_id in ids:
        await sessions.close_checkout(ctx, checkout_id)
