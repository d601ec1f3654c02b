"""The Chargebee requests that docs/checkout.md gives for each flow."""

import re
from pathlib import Path

from paidup.invoices import backfill
from tests.support.shopping import change, pay, quote


async def test_each_flow_costs_what_the_manual_says(shop):
    manual = (Path(__file__).parents[2] / "docs" / "checkout.md").read_text()
    stated = [int(it) for it in re.findall(r"\| (\d+) \|$", manual, re.MULTILINE)]

    async def cost(flow):
        await shop.control.clear_requests()
        await flow
        await shop.work()
        return len(await shop.requests())

    async def paid(order, after=0):
        checkout = await order
        await shop.advance(after)
        await pay(shop, checkout)

    async def read_page():
        await shop.call("ListProducts")
        for name in ("GetCurrentUsage", "ListLedgerEntries", "ListInvoices", "ListPaymentMethods"):
            await shop.call(name, user_id="user-1")

    invoice_id, _ = await shop.buy()
    await shop.buy("user-2")
    await shop.control.create_coupon("OFF", percent=10)
    await backfill.run(shop.app)
    details = {"email": "buyer@example.com", "country": "DE"}
    costs = [
        await cost(read_page()),
        await cost(quote(shop, "pro-USD")),
        await cost(quote(shop, "pro-USD", coupon_codes=["OFF"])),
        await cost(paid(shop.open_checkout())),
        await cost(shop.open_checkout("user-2", "try-USD", trial=True)),
        await cost(quote(shop, "max-USD", subscription_id=(await shop.usage()).subscription.id)),
        await cost(paid(change(shop, "max-USD"))),
        await cost(paid(change(shop, "year-USD"), after=3000)),
        await cost(change(shop, "pro-USD")),
        await cost(change(shop)),
        await cost(paid(shop.open_checkout(invoice_id=await shop.invoice()))),
        await cost(shop.call("UpdateBillingDetails", user_id="user-1", billing_details=details)),
        await cost(shop.call("GetInvoicePdf", user_id="user-1", invoice_id=invoice_id)),
    ]
    costs.insert(3, costs.pop(5))
    assert costs == stated
