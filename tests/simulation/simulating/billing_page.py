"""What a customer does with their billing details, their saved cards and automatic top-up."""

import grpc

from tests.simulation.simulating import cards, shopping, spending

DETAILS = [
    {"email": "buyer@example.com"},
    {"country": "FR", "city": "Lyon", "postal_code": "69001"},
    {"country": "US", "state_code": "CA", "email": "accounts@example.org"},
    {"country": "NL", "company": "Example", "vat_number": "123456789B01"},
    {"country": "NL", "vat_number": ""},
]
# Their names at Chargebee, in the customer or in its address.
AT_CHARGEBEE = {"postal_code": "zip"}


def _contradict(customer, call, how):
    customer.site.journal.wrong_answers.append((customer.user_id, call, how))


# Billing details


def some_details(customer):
    """For a call that is about to be made."""
    customer.site.journal.readdressed[customer.user_id] = customer.site.now()
    return customer.chance.choice(DETAILS)


async def update_billing_details(customer):
    details = some_details(customer)
    if await customer.call("UpdateBillingDetails", billing_details=details) is None:
        return
    record = (await customer.control.chargebee("GET", f"/customers/{customer.user_id}"))["customer"]
    held = record | record.get("billing_address", {})
    if wrong := [name for name, it in details.items() if held.get(AT_CHARGEBEE.get(name, name), "") != it]:
        _contradict(customer, "UpdateBillingDetails", f"was confirmed, but Chargebee lacks {wrong}")


# Cards


async def add_a_card(customer):
    """Now and then the same one again."""
    chance = customer.chance
    session = await customer.call("SetUpPaymentMethod", idempotency_key=f"key-{len(customer.history)}")
    if session is None:
        return
    card = await customer.control.tokenize_card(session.client_token, card=chance.choice([None, None, "own"]))
    request = {"payment_method_token": card["token"], "make_default": chance.random() < 0.4}
    answer = await _change_cards(customer, "SetUpPaymentMethod", **request)
    if answer is None:
        return
    saved, listed = answer.payment_method, await _cards(customer)
    if saved.last4 != card["paymentMethodData"]["last4Digits"]:
        _contradict(customer, "SetUpPaymentMethod", f"saved another card: {saved.last4}")
    elif listed is not None and [it.id for it in listed].count(saved.id) != 1:
        _contradict(customer, "SetUpPaymentMethod", f"saved {saved.id}, which is not listed once")
    elif listed and request["make_default"] and listed[0].id != saved.id:
        _contradict(customer, "SetUpPaymentMethod", f"did not make {saved.id} the default")


async def choose_a_card(customer):
    card, method = await _some_card(customer), "SetDefaultPaymentMethod"
    if card and await _change_cards(customer, method, payment_method_id=card.id):
        listed = await _cards(customer)
        if listed is not None and [it.id for it in listed if it.is_default] != [card.id]:
            _contradict(customer, method, f"did not make {card.id} the only default")


async def remove_a_card(customer):
    card, method = await _some_card(customer), "RemovePaymentMethod"
    if card and await _change_cards(customer, method, payment_method_id=card.id):
        listed = await _cards(customer) or ()
        if any(it.id == card.id for it in listed):
            _contradict(customer, method, f"left {card.id} in the list")


async def _change_cards(customer, method, **fields):
    """A call that fails is made once more."""
    changes = customer.site.journal.card_changes[customer.user_id]
    changes.append(customer.site.now())
    answer = await customer.call(method, **fields) or await customer.call(method, **fields)
    changes.append(customer.site.now())
    return answer


async def _cards(customer):
    answer = await customer.call("ListPaymentMethods")
    return None if answer is None else answer.payment_methods


async def _some_card(customer):
    listed = await _cards(customer)
    return customer.chance.choice(listed) if listed else None


# Paying with them


async def top_up_with_a_saved_card(customer):
    order = {"item_price_id": "topup-USD", "quantity": customer.chance.randint(1, 3)}
    await pay_with_a_saved_card(customer, order)


async def pay_an_invoice_with_a_saved_card(customer):
    for invoice in (await customer.unpaid_invoices())[:1]:
        await pay_with_a_saved_card(customer, {"invoice_id": invoice["id"]})


async def pay_with_a_saved_card(customer, order, quote=None):
    if not await _cards(customer):
        await add_a_card(customer)
    if customer.chance.random() < 0.25:
        await cards.have_card_trouble(customer)
    card = await _some_card(customer) if customer.chance.random() < 0.5 else None
    method_id = card.id if card else "default"
    checkout = await shopping.open_checkout(customer, quote=quote, payment_method_id=method_id, **order)
    for payment in (
        await customer.control.payments(order_id=checkout.checkout_id) if checkout and card else ()
    ):
        last4 = payment["paymentMethod"]["paymentMethodData"].get("last4Digits", "")
        if last4 != card.last4:
            _contradict(customer, f"checkout {checkout.checkout_id}", f"charged {last4}, not {card.last4}")
    await cards.read_the_statement(customer)
    return checkout


# Automatic top-up


async def set_a_top_up(customer):
    """The threshold is near the balance, so that a few spends cross it."""
    chance, usage = customer.chance, await customer.call("GetCurrentUsage")
    if not await _cards(customer):
        await add_a_card(customer)
    if chance.random() < 0.3:
        await cards.have_card_trouble(customer)
    await _set_top_up(
        customer,
        item_price_id=chance.choice(["topup-USD", "topup-USD", "topup-expiring-USD"]),
        threshold=max(1, (usage.usage.balance if usage else 0) + chance.choice([-20, -20, 50, 450])),
        max_per_month=chance.randint(1, 4),
    )
    customer.sequels.append(lambda: _spend_in_a_burst(customer))
    if chance.random() < 0.2:
        customer.later(chance.choice([0, 300]), lambda: _set_top_up(customer, item_price_id=""))


async def _set_top_up(customer, **fields):
    if customer.is_gone:
        return
    try:
        await customer.site.journal.set_top_up(customer.site.frontend, customer.user_id, **fields)
    except grpc.aio.AioRpcError as error:
        customer.note_refusal(f"SetAutoTopUp {fields}", error)
    else:
        customer.note(f"calls SetAutoTopUp {fields}")


async def _spend_in_a_burst(customer):
    if not customer.is_gone:
        for _ in range(3):
            await spending.spend(customer)
        await cards.read_the_statement(customer)


DEEDS = {
    update_billing_details: 2,
    add_a_card: 1.5,
    choose_a_card: 1,
    remove_a_card: 1,
    top_up_with_a_saved_card: 4,
    pay_an_invoice_with_a_saved_card: 1.5,
    set_a_top_up: 3,
}
