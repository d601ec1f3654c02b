"""The run behind a seed: every kind of deed in every kind of weather, and then the audit."""

import math

from paidup.admin import customers as customer_admin
from paidup.admin import renewals as renewal_admin
from paidup.invoices import backfill
from paidup.reconciliation import repair
from paidup.refunds import service as refunds
from tests.simulation.simulating import (
    billing_page,
    cards,
    customers,
    ordering,
    owners,
    returning,
    shopping,
    spending,
    staff,
    subscriptions,
    weather,
)
from tests.simulation.simulating.customers import Customer
from tests.support.reconciling import ON_CALL
from tests.support.world import DAY

PAYMENTS_PER_CUSTOMER = 8
MAX_DEEDS_IN_A_ROUND = 60
PAYMENTS_PER_DEED = 0.58
LEAPS = 4
LEAP_DAYS = (2, 7, 16, 31)
DEEDS = {
    deed: odds
    for module in (customers, cards, returning, staff, spending, shopping, subscriptions, owners)
    for deed, odds in module.DEEDS.items()
}
DEEDS |= ordering.DEEDS | billing_page.DEEDS


async def run(site, payments):
    """Goes on until customers have made that many payments that settle. Returns the audit's report."""
    await customers.stock_catalog(site.control)
    await shopping.stock_catalog(site.control)
    await ordering.stock_catalog(site.control)
    count = max(20, payments // PAYMENTS_PER_CUSTOMER)
    site.customers = [Customer(site, f"user-{number}") for number in range(count)]
    for customer in site.customers if site.switches["tax_percent"] else ():  # With a country, or no sale.
        await site.control.create_customer(customer.user_id)
    deeds = min(MAX_DEEDS_IN_A_ROUND, count * 3 // 4)
    # Counted in rounds, which a seed fixes. How many payments have settled by then depends on timing.
    between_leaps = math.ceil(payments / (deeds * PAYMENTS_PER_DEED) / (LEAPS + 1))
    while site.settled < payments:
        chance = site.chance(site.rounds)
        if site.rounds and not site.rounds % between_leaps:
            await site.advance(chance.choice(LEAP_DAYS) * DAY + chance.randrange(DAY))
        forecast = weather.forecast(chance, deeds * 8, site.may_drop_events)
        acting = chance.sample(site.customers, deeds)
        await site.round(
            forecast, [each.act(site.chance(site.rounds, each.user_id), DEEDS) for each in acting]
        )
    await site.come_to_rest()
    await _do_what_only_an_operator_can(site)
    return await site.audit()


async def _do_what_only_an_operator_can(site):
    """For what only a reconciliation would find. A wider repair would hide the service's own faults."""
    app = site.leader.app
    if site.met["drop_events"]:
        await backfill.run(app)
        await site.rest(400)
    for customer in site.customers:
        for invoice_id in filter(None, [customer.merged_invoice_id, *customer.unannounced_invoice_ids]):
            await repair.replay(app, invoice_id, apply=True)
    await site.rest(700)
    if site.met["drop_events"]:  # An invoice that was found weeks after it fell due is not charged unasked.
        waiting = "SELECT invoice_id FROM renewals WHERE status = 'needs_approval' AND reason = 'too_old'"
        if invoice_ids := [row[0] for row in await site.look_up(waiting)]:
            await renewal_admin.approve(app, invoice_ids, ON_CALL, apply=True)
            await site.rest(700)
    await _withdraw_unanswered_refunds(site)
    # The service asks where a merge looks just like a move. The operator knows which it was.
    # It asks again on deletion if the old id was topped up before it could know of the merge.
    asked = """SELECT subject FROM findings WHERE state = 'open' AND kind = 'customer_emptied'
        UNION SELECT subject FROM findings WHERE state = 'open' AND kind = 'customer_deleted'
          AND subject IN (SELECT subject FROM findings WHERE kind = 'customer_emptied')
          AND subject IN (SELECT user_id FROM checkouts WHERE is_automatic)"""
    gone = {customer.user_id for customer in site.customers if customer.is_gone}
    for [user_id] in await site.look_up(asked):
        if user_id in site.journal.merges and (into := site.journal.account_of(user_id)) not in gone:
            await customer_admin.merge(
                app.database, app.chargebee, app.clock, user_id, into, ON_CALL, apply=True
            )


async def _withdraw_unanswered_refunds(site):
    """The clock can leap past the time in which a lost request may be repeated."""
    unanswered = """SELECT refund_requests.id, subject, preview_code FROM refund_requests
        JOIN findings ON subject = refund_requests.payment_id AND kind = 'refund_unfinished'
        WHERE refund_requests.state = 'requested' AND findings.state = 'open'"""
    for number, payment_id, code in await site.look_up(unanswered):
        await refunds.withdraw(site.leader.app, number, ON_CALL, apply=True)
        for ask in site.journal.refund_asks[payment_id]:
            ask.is_withdrawn |= ask.code == code
