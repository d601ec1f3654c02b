"""The example billing page, in real Chromium."""

from contextlib import asynccontextmanager
from pathlib import Path

import pytest
from playwright.async_api import expect

from tests.support.browser import needs_chromium, new_page

pytestmark = [needs_chromium, pytest.mark.long]
USER = "shopper-1"
COMPLETE = "Thank you. Your order is complete."
MARKUP = "<img src=x onerror=alert(1)>"


@asynccontextmanager
async def visiting(shop, signed_in=True, **options):
    async with new_page(shop.origins, **options) as page:
        await page.goto(shop.page_url)
        await expect(page.locator("#plans li")).to_have_count(4)
        if signed_in:
            await page.get_by_label("User id").press("Enter")
            await expect(page.locator("#cards li").first).to_be_visible()
            await expect(page.locator("#invoices li").first).to_be_visible()
        yield page


def button(within, name):
    return within.get_by_role("button", name=name, exact=True)


async def press(page, name, within="body"):
    await expect(page.locator("body.busy")).to_have_count(0)
    await button(page.locator(within), name).click()


async def shows(page, part, *texts):
    for text in texts:
        await expect(page.locator(part)).to_contain_text(text)


async def has_credits(page, credits):
    await expect(page.locator("#balance .big")).to_have_text(f"{credits} credits")


async def enter_card(page, card="Visa"):
    await page.locator("#primer").get_by_label(card).check()
    await press(page, "Use this card")


async def subscribe(shop, price):
    subscription_id = await shop.subscribe(USER, price, card="visa")
    await shop.poll()
    return subscription_id


async def settled(shop):
    payments = await shop.control.payments(customer_id=USER)
    return [it["amount"] for it in payments if it["status"] == "SETTLED"]


async def test_prices_show_before_signing_in_and_loading_costs_no_chargebee_request(shop):
    await subscribe(shop, "pro-USD")
    await shop.control.patch("item_price", "pro-USD", {"external_name": MARKUP})
    await shop.poll()
    await shop.control.clear_requests()
    async with visiting(shop, signed_in=False) as page:
        await shows(page, "#plans li:has-text('Starter')", "$10.00 / month", "100 credits every month")
        await shows(
            page, "#plans li:has-text('Starter')", "14-day free trial with 30 credits", "never expire"
        )
        await shows(page, "#plans li:has-text('Pro annual')", "$250.00 / year", "300 credits every month")
        await shows(page, "#plans li:has-text('Pro annual')", "expire at the end of each month")
        await shows(page, "#top-ups", "They expire after 365 days")
        await expect(page.get_by_role("heading", name="Invoices")).to_be_hidden()
        await press(page, "Buy Small pack")
        await shows(page, "#status", "Sign in first.")
        assert await shop.control.requests() == []

        await press(page, "Sign in")
        await has_credits(page, 300)
        await shows(page, "#cards", "Visa ending")
        for part in ("#plans", "#subscription", "#invoices"):
            await shows(page, part, MARKUP)
        await expect(page.locator("img")).to_have_count(0)
        async with page.expect_response("**/ListInvoices"):  # The page's next poll.
            pass
        assert (await shop.requests(), len(await shop.requests("primer"))) == ([], 1)
        await press(page, f"Sign out {USER}")
        await expect(page.get_by_label("User id")).to_be_visible()


async def test_a_plan_is_bought_with_an_addon_a_coupon_and_tax_after_a_decline(shop):
    await shop.control.configure(tax_percent=20)
    async with visiting(shop) as page:
        await press(page, "Choose Pro")
        await shows(page, "#dialog-status", "Enter your billing country")
        await page.get_by_label("E-mail").fill("buyer@example.com")
        await page.get_by_label("Country code").fill("de")
        await page.get_by_label("Quantity").fill("2")
        await page.get_by_label("Boost").fill("1")
        await page.get_by_label("Coupon").fill("NOPE")
        await press(page, "Update the price")
        await shows(page, "#dialog-status", "We do not know this coupon.")
        await expect(page.locator("#confirm")).to_be_hidden()
        await page.get_by_label("Coupon").fill("WELCOME20")
        await press(page, "Update the price")
        # 2 x 25 + 4, less a fifth, plus a fifth.
        await shows(page, "#quote", "Pro × 2$50.00", "Boost$4.00", "Discount-$10.80", "Tax$8.64")  # noqa: RUF001
        await shows(page, "#quote", "Due now$51.84", "You get 650 credits", "Next, $64.80")
        await page.locator("summary").click()
        await page.get_by_label("City").fill("Berlin")
        await expect(page.locator("#confirm")).to_be_hidden()
        await press(page, "Update the price")
        await press(page, "Pay $51.84")

        await enter_card(page, "One that is declined")
        await shows(page, "#dialog-status", "The card was declined")
        assert await shop.listed("subscription") == []
        await enter_card(page)
        await shows(page, "#status", COMPLETE)
        await has_credits(page, 650)
        await shows(page, "#subscription", "+ Boost", "It renews on")
        await shows(page, "#invoices", "650 credits", "Paid", "$51.84")
        await shows(page, "#cards", "Visa ending", "Default")
    customer = await shop.at_chargebee("customer", USER)
    assert (customer["email"], customer["billing_address"]["city"]) == ("buyer@example.com", "Berlin")
    assert await settled(shop) == [5184]


async def test_a_trial_is_started_once_can_be_cancelled_and_a_free_plan_needs_no_card(shop):
    async with visiting(shop) as page:
        await press(page, "Start the trial")
        await shows(page, "#quote", "Due now$0.00", "You get 30 credits", "The trial ends on", "Next, $10.00")
        await press(page, "Confirm")
        await has_credits(page, 30)
        await shows(page, "#subscription", "Starter", "Your trial ends on")
        await press(page, "Cancel the plan")
        await shows(page, "#subscription", "It ends on")
        await press(page, "Resume")
        await shows(page, "#subscription", "Your trial ends on")

        await shop.cancel((await shop.usage(USER)).subscription.id)
        await shop.poll()
        await shows(page, "#subscription", "You have no plan.")
        await expect(button(page, "Start the trial")).to_have_count(0)
        await press(page, "Choose Free")
        await press(page, "Confirm")
        await shows(page, "#status", COMPLETE)
        await shows(page, "#subscription", "Free", "It renews on")
        await shows(page, "#balance", "20 expire on")
    assert await shop.control.payments() == []


async def test_a_plan_is_upgraded_downgraded_kept_cancelled_and_resumed(shop):
    await subscribe(shop, "starter-USD")
    async with visiting(shop) as page:
        await press(page, "Switch to Pro")
        await shows(page, "#quote", "Unused time and other credit-$10.00", "in place of 100")
        await press(page, "Pay $15.00")
        await has_credits(page, 300)

        await press(page, "Switch to Starter")
        await shows(page, "#quote", "Due now$0.00", "The change applies on")
        await press(page, "Confirm")
        await shows(page, "#status", "Your plan changes on")
        await shows(page, "#subscription", "It changes to Starter on")
        await press(page, "Undo the change")
        await shows(page, "#status", "Your plan stays as it is.")
        await expect(page.locator("#subscription")).not_to_contain_text("Starter")
        assert not (await shop.listed("subscription"))[0]["has_scheduled_changes"]

        await press(page, "Cancel the plan")
        await shows(page, "#subscription", "It ends on")
        await press(page, "Switch to Starter")
        await shows(page, "#dialog-status", "Resume it before you change it.")
        await press(page, "Close")
        await press(page, "Resume")
        await shows(page, "#subscription", "It renews on")

        await press(page, "Adjust Pro")
        await page.get_by_label("Boost").fill("2")
        await press(page, "Update the price")
        await press(page, "Pay $8.00")
        await has_credits(page, 400)

        await press(page, "Switch to Pro annual")  # The monthly addon cannot come along.
        await shows(page, "#quote", "You get 3,600 credits, month by month")
        await page.get_by_label("Pay with").select_option(label="A new card")
        await press(page, "Pay $217.00")
        await enter_card(page, "Mastercard")
        await expect(page.locator("#subscription .big")).to_have_text("Pro annual")
        await shows(page, "#balance", "More arrive on")
    assert (await settled(shop), await shop.findings()) == ([1000, 1500, 800, 21_700], [])


async def test_a_double_click_and_a_retry_after_a_lost_answer_each_buy_once(shop):
    await subscribe(shop, "starter-USD")
    async with visiting(shop) as page:
        await press(page, "Buy Small pack")
        await button(page, "Pay $10.00").dblclick()
        await shows(page, "#status", COMPLETE)
        await has_credits(page, 200)

        async def lose_the_answer(route):
            await route.fetch()
            await route.abort()

        await page.route("**/CreateCheckout", lose_the_answer, times=1)
        await press(page, "Buy Large pack")
        await press(page, "Pay $40.00")
        await shows(page, "#dialog-status", "Billing did not answer")
        await press(page, "Pay $40.00")
        await shows(page, "#status", COMPLETE)
        await has_credits(page, 700)

        await shop.control.plan_charges(USER, [{"decline": "INSUFFICIENT_FUNDS"}])
        await press(page, "Buy Small pack")
        await press(page, "Pay $10.00")
        await shows(page, "#dialog-status", "The card was declined")
        await press(page, "Pay $10.00")
        await has_credits(page, 800)
    assert await settled(shop) == [1000, 1000, 4000, 1000]


async def test_cards_are_managed_and_one_tops_up_by_itself(shop):
    async with visiting(shop) as page:
        await press(page, "Save")
        await shows(page, "#status", "Add a card first.")
        for card in ("Visa", "Mastercard"):
            await press(page, "Add a card")
            await enter_card(page, card)
            await shows(page, "#cards", card)
        await shows(page, "#cards li:has-text('Visa')", "Default")
        await press(page, "Make default")
        await shows(page, "#cards li:has-text('Mastercard')", "Default")
        await press(page, "Remove", "#cards li:has-text('Visa')")
        await expect(page.locator("#cards li")).to_have_count(1)
        assert (len(await shop.app.primer.saved_methods(USER)), await settled(shop)) == (1, [])

        await shop.call("GrantCredits", user_id=USER, credits=90, idempotency_key="k", reason="Welcome")
        await page.get_by_label("Times a month").fill("2")
        await press(page, "Save")
        await shows(page, "#auto-state", "Below 50 credits we buy Small pack for $10.00", "2 times a month")
        await page.reload()
        await expect(page.get_by_label("Times a month")).to_have_value("2")
        await press(page, "Spend 50 credits")
        await has_credits(page, 40)
        await shop.settle()
        await has_credits(page, 140)
        await press(page, "Remove")
        await shows(page, "#cards", "You have no saved card.")
        for balance in (90, 40):
            await press(page, "Spend 50 credits")
            await has_credits(page, balance)
        await shop.settle()
        await shows(page, "#auto-state", "It is paused: no payment method.")
        await press(page, "Switch off")
        await shows(page, "#auto-state", "It is off.")
    assert await settled(shop) == [1000]


async def test_invoices_are_paged_and_downloaded_and_an_overdue_one_is_paid(shop):
    await subscribe(shop, "pro-USD")
    for _ in range(4):
        _, payment_id = await shop.buy(USER)
    await shop.control.refund_payment(payment_id, 400)
    await shop.settle()
    async with visiting(shop) as page:
        await shows(page, "#invoices li:first-child", "Partly refunded", "$4.00 refunded")
        await shows(page, "#invoices li:first-child", "100 credits, 40 taken back")
        async with page.expect_response("**/demo/renew"):
            await press(page, "Renew, card declined")
        await shop.settle()
        await shows(page, "#notices", "is overdue", "insufficient funds", "We will try again on")
        await press(page, "Older")
        await expect(page.locator("#invoices li")).to_have_count(1)
        await shows(page, "#invoices", "Pro", "Paid")
        async with page.expect_download() as started:
            await press(page, "PDF")
        assert Path(await (await started.value).path()).read_bytes().startswith(b"%PDF")  # noqa: ASYNC240
        await press(page, "Newest")

        await press(page, "Pay", "#invoices")
        await page.get_by_label("Pay with").select_option(label="A new card")
        await press(page, "Pay $25.00", "dialog")
        await enter_card(page, "Mastercard")
        await shows(page, "#status", "is paid.")
        await has_credits(page, 960)
        await expect(page.locator("#notices")).to_be_hidden()


async def test_what_the_bank_wants_confirmed_is_paid_in_the_card_form(shop):
    subscription_id = await subscribe(shop, "starter-USD")
    await shop.control.plan_charges(USER, [{"decline": "AUTHENTICATION_REQUIRED"}] * 2)
    await shop.control.renew_now(subscription_id)
    await shop.settle()
    async with visiting(shop) as page:
        await shows(page, "#notices", "Your bank wants you to confirm the payment.")
        await press(page, "Buy Large pack")
        await press(page, "Pay $40.00")
        await shows(page, "#dialog-status", "Your bank wants you to confirm this payment.")
        await press(page, "Pay $40.00")
        await enter_card(page)
        await has_credits(page, 600)

        await press(page, "Pay now")
        await press(page, "Pay $10.00")
        await enter_card(page)
        await has_credits(page, 700)
    assert await settled(shop) == [1000, 4000, 1000]


async def test_billing_details_are_saved_alone_and_a_price_that_moves_is_shown(shop):
    async with visiting(shop) as page:
        await press(page, "Edit billing details")
        await page.get_by_label("City").fill("Lyon")
        await press(page, "Save the details")
        await shows(page, "#dialog-status", "Check your country.")
        await page.get_by_label("Country code").fill("FR")
        await press(page, "Save the details")
        await shows(page, "#status", "Your billing details are saved.")
        address = (await shop.at_chargebee("customer", USER))["billing_address"]
        assert (address["city"], address["country"]) == ("Lyon", "FR")

        await press(page, "Buy Small pack")
        await shows(page, "#quote", "Due now$10.00")
        await shop.control.configure(tax_percent=20)
        await press(page, "Pay $10.00")
        await shows(page, "#quote", "The price is now $12.00.")


async def test_a_top_up_is_bought_by_keyboard_on_a_narrow_screen(shop):
    async def tab_to(target):
        await expect(target).to_be_visible()
        await expect(page.locator("body.busy")).to_have_count(0)
        for _ in range(30):
            if await target.evaluate("it => it === document.activeElement"):
                return await page.keyboard.press("Enter")
            await page.keyboard.press("Tab")
        raise AssertionError("the keyboard cannot reach it")

    async def overflowing():
        parts = page.locator("html, dialog[open]")
        return await parts.evaluate_all("all => all.filter(it => it.scrollWidth > it.clientWidth).length")

    async with visiting(shop, viewport={"width": 320, "height": 640}) as page:
        await tab_to(button(page, "Buy Small pack"))
        await tab_to(page.locator("summary"))
        await expect(page.get_by_label("VAT number")).to_be_visible()
        assert await overflowing() == 0
        await tab_to(button(page, "Pay $10.00"))
        await tab_to(button(page, "Use this card"))
        await has_credits(page, 100)
        await expect(page.locator("#status")).to_be_in_viewport()
        await expect(button(page, "Buy Small pack")).to_be_focused()
        assert await overflowing() == 0


async def test_an_expired_sign_in_is_said_in_words(shop):
    async with visiting(shop) as page:
        await shop.advance(13 * 3600)
        await shows(page, "#notices", "Your sign-in has expired.")
