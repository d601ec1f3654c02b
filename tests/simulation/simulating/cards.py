"""What becomes of a customer's saved cards, and of the charges to them."""

DECLINES = [
    [{"decline": "INSUFFICIENT_FUNDS"}],
    [{"decline": "DO_NOT_HONOR", "times": 2, "webhook": False}],
    [{"decline": "INSUFFICIENT_FUNDS", "times": 5}],
    [{"decline": {"code": "INSUFFICIENT_FUNDS", "advice_code": "28"}}],
    [{"decline": "EXPIRED_CARD"}],
    [{"decline": "LOST_OR_STOLEN_CARD"}],
]
UNFINISHED = ("PENDING", "AUTHORIZED", "SETTLING")
STALLS = [
    *([{"status": status}] for status in UNFINISHED),
    [{"status": "PENDING", "required_action": "3DS_AUTHENTICATION"}],
]
OUTCOMES = [*DECLINES, *STALLS, [{"status": "FAILED"}], [{"webhook": False}]]


async def have_card_trouble(customer):
    """Half of the charges that stall are never carried on by the bank."""
    outcomes = customer.chance.choice(OUTCOMES)
    customer.note(f"will have charges end as {outcomes}")
    await customer.control.plan_charges(customer.user_id, outcomes)
    if outcomes in STALLS and customer.chance.random() < 0.5:
        customer.sequels.append(lambda: read_the_statement(customer))


async def save_a_card(customer):
    kind = customer.chance.choice([{}, {}, {}, {"expires_in_days": 1}, {"method_type": "BANK_ACCOUNT"}])
    saved = await customer.control.save_method(customer.user_id, **kind)
    customer.note(f"saves the card {saved['token']} {kind or ''}")
    if customer.chance.random() < 0.3:
        customer.sequels.append(lambda: _give_up(customer, saved["token"]))


async def lose_a_card(customer):
    """The one that last paid."""
    payments = await customer.control.payments(customer_id=customer.user_id)
    methods = [each["paymentMethod"] for each in payments if each["paymentMethod"].get("isVaulted")]
    if methods:
        await _give_up(customer, methods[-1]["paymentMethodToken"])


async def _give_up(customer, token):
    how = customer.chance.choice(["deletes", "replaces", "has the bank update"])
    customer.note(f"{how} the card {token}")
    if how == "deletes":
        await customer.control.delete_method(token)
    else:
        await customer.control.replace_method(token, keep_token=how != "replaces")


async def read_the_statement(customer):
    """From here on the service's charges can settle, be refunded or be disputed. False if none is new."""
    payments = await customer.control.payments(customer_id=customer.user_id)
    new = [each for each in payments if each["id"] not in customer.followed_ids]
    for charge in new:
        customer.note(f"was charged in {charge['id']} for {charge['orderId']}: {charge['status']}")
        customer.follow(charge)
    return bool(new)


DEEDS = {
    have_card_trouble: 1.5,
    save_a_card: 1,
    lose_a_card: 0.7,
    read_the_statement: 2,
}
