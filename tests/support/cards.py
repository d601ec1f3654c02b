"""What a billing page does with a user's cards."""

import uuid

import grpc


async def tokenize(world, user_id="user-1", **card):
    session = await world.call("SetUpPaymentMethod", user_id=user_id, idempotency_key=uuid.uuid4().hex)
    return (await world.control.tokenize_card(session.client_token, **card))["token"]


async def save_card(world, token, user_id="user-1", **fields):
    answer = await world.call("SetUpPaymentMethod", user_id=user_id, payment_method_token=token, **fields)
    return answer.payment_method


async def add_card(world, user_id="user-1", make_default=False, **card):
    return await save_card(world, await tokenize(world, user_id, **card), user_id, make_default=make_default)


async def cards(world, user_id="user-1"):
    return list((await world.call("ListPaymentMethods", user_id=user_id)).payment_methods)


async def card_ids(world, user_id="user-1"):
    return [card.id for card in await cards(world, user_id)]


def choose(world, card_id, user_id="user-1"):
    return world.call("SetDefaultPaymentMethod", user_id=user_id, payment_method_id=card_id)


def remove(world, card_id, user_id="user-1"):
    return world.call("RemovePaymentMethod", user_id=user_id, payment_method_id=card_id)


async def charged(world, **filters):
    """The status and the last four digits of each payment at Primer."""
    payments = await world.control.payments(**filters)
    return [(it["status"], it["paymentMethod"]["paymentMethodData"]["last4Digits"]) for it in payments]


async def refused(call):
    """The status code's name and the reason of a call that must fail."""
    try:
        answer = await call
    except grpc.aio.AioRpcError as error:
        return error.code().name, error.trailing_metadata()["paidup-reason"]
    raise AssertionError(f"the call succeeded: {answer}")


def buy_with_card(world, key="key", user_id="user-1", card="default", **order):
    order = order or {"item_price_id": "topup-USD"}
    return world.call("CreateCheckout", user_id=user_id, idempotency_key=key, payment_method_id=card, **order)


async def set_top_up(world, user_id="user-1", **fields):
    usual = {"item_price_id": "topup-USD", "threshold": 50, "max_per_month": 5}
    return (await world.call("SetAutoTopUp", user_id=user_id, **usual | fields)).usage.auto_top_up


async def top_up_state(world, user_id="user-1"):
    top_up = (await world.usage(user_id)).auto_top_up
    return top_up.state, top_up.reason


async def statuses(world):
    return [payment["status"] for payment in await world.control.payments()]
