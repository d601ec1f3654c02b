"""A subscription's ordinary life: trials, fixed lengths, upgrades, pauses, and terms that staff move."""

from datetime import UTC, datetime

from dateutil.relativedelta import relativedelta

from tests.simulation.simulating import cards, shopping
from tests.simulation.simulating.customers import EXPIRING_PLANS, FIXED_PLAN, PLANS
from tests.support.world import DAY

RUNNING = ("active", "non_renewing")


async def subscription_of(customer, *statuses):
    theirs = await customer.listed("subscription")
    fitting = [each for each in theirs if each["status"] in (statuses or RUNNING)]
    return customer.chance.choice(fitting) if fitting else None


async def start_a_trial(customer):
    if await subscription_of(customer, *RUNNING, "in_trial", "future"):
        return
    plan, days = customer.chance.choice(PLANS), customer.chance.choice([1, 3, 14])
    made = await customer.control.create_subscription(customer.user_id, plan, trial_days=days)
    subscription_id = customer.subscription_id = made["subscription"]["id"]
    customer.note(f"tries {plan} for {days} days as {subscription_id}")
    customer.site.journal.collectable.add(subscription_id)
    if customer.chance.random() < 0.8:
        await cards.save_a_card(customer)
    if customer.chance.random() < 0.3:
        path = f"/subscriptions/{subscription_id}/update_for_items"
        customer.sequels.append(lambda: customer.ask_staff(path, {"trial_end": 0}))


async def check_out_a_fixed_length(customer):
    if checkout := await shopping.open_checkout(customer, FIXED_PLAN):
        customer.site.journal.collectable.add(checkout.checkout_id)
        await shopping.pay(customer, checkout)


async def upgrade_and_be_declined(customer):
    """The new invoice is left to the service. Some customers pay it themselves later."""
    if subscription := await subscription_of(customer):
        await customer.control.plan_charges(customer.user_id, customer.chance.choice(cards.DECLINES))
        params = {
            "subscription_items[item_price_id][0]": "max-USD",
            "subscription_items[quantity][0]": customer.chance.randint(1, 3),
            "replace_items_list": "true",
        }
        await customer.ask_staff(f"/subscriptions/{subscription['id']}/update_for_items", params)
        if customer.chance.random() < 0.4:
            customer.sequels.append(customer.pay_what_is_due)


async def move_the_terms_end(customer):
    """By days either way, or to the last day of the month, from which later terms are then counted."""
    # Once the next term has begun, only its event tells of a move.
    if not (subscription := await subscription_of(customer)) or customer.site.drops_events:
        return
    before = subscription["current_term_end"]
    month_end = int((datetime.fromtimestamp(before, UTC) + relativedelta(day=31)).timestamp())
    after = customer.chance.choice([month_end, *(before + days * DAY for days in (-20, -5, 5, 20))])
    params = {"term_ends_at": after, "prorate": customer.chance.choice(["false", "false", "true"])}
    made = await customer.ask_staff(f"/subscriptions/{subscription['id']}/change_term_end", params)
    customer.site.journal.term_moves[subscription["id"]].append((before, after))
    if "invoice" in made:
        await customer.pay(made["invoice"])


async def pause(customer):
    if subscription := await subscription_of(customer, "active"):
        option = customer.chance.choice(["immediately", "end_of_term"])
        await customer.ask_staff(f"/subscriptions/{subscription['id']}/pause", {"pause_option": option})
        if customer.chance.random() < 0.7:
            resume = f"/subscriptions/{subscription['id']}/resume"
            customer.later(customer.chance.choice([0, 10 * DAY]), lambda: customer.ask_staff(resume))


async def reactivate(customer):
    if subscription := await subscription_of(customer, "cancelled"):
        customer.site.journal.revived.add(subscription["id"])
        made = await customer.ask_staff(f"/subscriptions/{subscription['id']}/reactivate")
        if "invoice" in made and customer.chance.random() < 0.5:
            await customer.pay(made["invoice"])


async def cancel_and_come_back(customer):
    await customer.cancel()
    customer.later(customer.chance.choice([0, DAY]), lambda: reactivate(customer))


async def regenerate_an_invoice(customer):
    unpaid = [each for each in await customer.unpaid_invoices() if each["recurring"]]
    for invoice in unpaid[:1]:
        await customer.ask_staff(f"/invoices/{invoice['id']}/void")
        customer.disturb(invoice["id"])
        made = await customer.ask_staff(f"/subscriptions/{invoice['subscription_id']}/regenerate_invoice")
        if "invoice" in made and customer.chance.random() < 0.5:
            await customer.pay(made["invoice"])


async def backdate(customer):
    """A start, a change of plan or a cancellation, entered days after the fact."""
    at = int(customer.site.now()) - customer.chance.choice([1, 3, 6]) * DAY
    plan = {"subscription_items[item_price_id][0]": customer.chance.choice(PLANS)}
    if not (subscription := await subscription_of(customer)):
        path = f"/customers/{customer.user_id}/subscription_for_items"
        params = plan | {"start_date": at, "auto_collection": "off"}
    elif customer.chance.random() < 0.5:
        path = f"/subscriptions/{subscription['id']}/update_for_items"
        params = plan | {"replace_items_list": "true", "change_option": "specific_date"}
        params["changes_scheduled_at"] = at
    else:
        path = f"/subscriptions/{subscription['id']}/cancel_for_items"
        params = {"cancel_option": "specific_date", "cancel_at": at}
    made = await customer.ask_staff(path, params)
    if "invoice" in made:
        await customer.pay(made["invoice"])


async def pay_late_for_expiring_credits(customer):
    plan = customer.chance.choice(EXPIRING_PLANS)
    made = await customer.control.create_subscription(customer.user_id, plan)
    customer.note(f"subscribes to {plan} as {made['subscription']['id']}, and does not pay yet")
    customer.later(DAY, lambda: shopping.check_out_an_invoice(customer))


DEEDS = {
    start_a_trial: 2,
    check_out_a_fixed_length: 2,
    upgrade_and_be_declined: 1.5,
    move_the_terms_end: 1.5,
    regenerate_an_invoice: 0.7,
    backdate: 1,
    pause: 0.7,
    cancel_and_come_back: 0.8,
    pay_late_for_expiring_credits: 0.7,
}
