"""What a customer does through the service's own checkout."""

import grpc

from tests.simulation.simulating.cards import UNFINISHED, have_card_trouble
from tests.simulation.simulating.customers import PLANS, TINY_PLAN, TOP_UPS
from tests.support.client import status_of

# These change their price.
SHIFTING_PLAN, SHIFTING_TOP_UP = "shifting-USD", "shifting-topup-USD"


async def stock_catalog(control):
    await control.create_price(SHIFTING_PLAN, price=2000, credits=200)
    await control.create_price(SHIFTING_TOP_UP, price=2000, credits=200, item_type="charge")


async def check_out_a_top_up(customer):
    price_id = customer.chance.choice([*TOP_UPS, SHIFTING_TOP_UP])
    await pay_somehow(
        customer, await open_checkout(customer, price_id, quantity=customer.chance.randint(1, 3))
    )


async def check_out_a_plan(customer):
    await pay_somehow(customer, await _open_plan(customer))
    if customer.chance.random() < 0.4:
        await have_card_trouble(customer)


async def check_out_two_plans(customer):
    for checkout in [await _open_plan(customer), await _open_plan(customer)]:
        await pay(customer, checkout)


async def check_out_an_invoice(customer):
    if customer.is_gone:
        return
    due = await customer.unpaid_invoices()
    invoice = customer.chance.choice(due) if due else await customer.raise_invoice()
    await pay_somehow(customer, await open_checkout(customer, invoice_id=invoice["id"]))


async def cancel_or_resume(customer):
    usage = await customer.call("GetCurrentUsage")
    if usage and (subscription := usage.usage.subscription).id:
        method = "ResumeSubscription" if subscription.status == "non_renewing" else "CancelSubscription"
        customer.site.journal.collectable.discard(subscription.id)
        await customer.call(method, subscription_id=subscription.id)
        if method == "CancelSubscription" and customer.chance.random() < 0.5:
            customer.sequels.append(
                lambda: customer.call("ResumeSubscription", subscription_id=subscription.id)
            )


async def see_a_price_change(customer):
    price_id = customer.chance.choice([SHIFTING_PLAN, SHIFTING_TOP_UP])
    price = customer.chance.choice([1500, 2000, 2500])
    customer.note(f"staff: {price_id} now costs {price}")
    await customer.site.journal.reprice(customer.control, price_id, price)


async def open_checkout(customer, price_id=None, quote=None, **fields):
    """A call that fails is made once more with the same key, as is one in ten that does not."""
    fields |= {"item_price_id": price_id} if price_id else {}
    key, checkout = f"key-{len(customer.history)}", None
    repeats = customer.chance.random() < 0.1
    for _ in range(2):
        try:
            checkout = await customer.site.journal.checkout(
                customer.site.frontend, customer.user_id, key, quote, **fields
            )
        except grpc.aio.AioRpcError as error:
            customer.note_refusal(f"for {key} {fields}", error)
            if error.code() is not grpc.StatusCode.UNAVAILABLE:
                break
        else:
            outcome = f"{status_of(checkout)} {checkout.reason}"
            customer.note(f"opens {checkout.checkout_id} over {checkout.amount}: {fields}: {outcome}")
            if not repeats:
                break
    return checkout


async def pay(customer, checkout, ends_at=None, **fields):
    """With `ends_at`, the payment stays unfinished until then."""
    if not (checkout and checkout.client_token):
        return
    made = await customer.control.pay_client_session(checkout.client_token, **fields)
    customer.note(f"pays {made['id']} in {checkout.checkout_id}: {made['status']}")
    customer.follow(made, ends_at)
    if customer.chance.random() < 0.15:
        await customer.call("SubmitPaidInvoice", payment_id=made["id"])


async def _open_plan(customer):
    price_id = customer.chance.choice([*PLANS, "weekly-USD", TINY_PLAN, SHIFTING_PLAN])
    return await open_checkout(customer, price_id, quantity=customer.chance.choice([1, 1, 2]))


async def pay_somehow(customer, checkout):
    if not (checkout and checkout.client_token):
        return
    ways = {
        "at once": (70, [{}]),
        "abandoned": (5, []),
        "twice": (5, [{}, {}]),
        "after a decline": (5, [{"status": "DECLINED"}, {}]),
        "slowly": (4, [{"status": customer.chance.choice(UNFINISHED)}]),
        "after it expired": (4, [{"status": "PENDING", "ends_at": checkout.expires_at.seconds}]),
        "next time": (7, []),
    }
    [way] = customer.chance.choices(list(ways), [odds for odds, _ in ways.values()])
    for fields in ways[way][1]:
        await pay(customer, checkout, **fields)
    if way == "next time":
        customer.sequels.append(lambda: pay(customer, checkout))


DEEDS = {
    check_out_a_top_up: 20,
    check_out_a_plan: 9,
    check_out_two_plans: 1,
    check_out_an_invoice: 4,
    cancel_or_resume: 2,
    see_a_price_change: 1,
}
