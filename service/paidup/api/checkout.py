"""The RPCs that sell: products, quotes, checkouts, changes of subscription and billing details."""

from collections.abc import Iterable
from typing import Any

import structlog

from paidup.api import fields
from paidup.api.errors import InvalidArgument
from paidup.api.messages import of_time
from paidup.api.service import Call, Service
from paidup.checkout import billing_details, items, pricing, quotes
from paidup.checkout.billing_details import LENGTHS, BillingDetails
from paidup.checkout.catalog import Product
from paidup.checkout.quotes import QuotedInvoice
from paidup.checkout.service import Request
from paidup.orders.model import Order, OrderLine
from paidup.payments.decisions import Answer, Status
from paidup.providers.budget import Priority, spending
from paidup.v1 import billing_pb2 as api

_Ordering = api.GetQuoteRequest | api.CreateCheckoutRequest | api.ChangeSubscriptionRequest


async def list_products(
    service: Service, request: api.ListProductsRequest, _: Call
) -> api.ListProductsResponse:
    currency = fields.optional_currency(request.currency_code)
    products = [it for it in await service.products.submit(None) if currency in (None, it.currency_code)]
    return api.ListProductsResponse(
        products=[_of_product(it) for it in products if not it.is_addon],
        addons=[_of_product(it) for it in products if it.is_addon],
    )


async def get_quote(service: Service, request: api.GetQuoteRequest, _: Call) -> api.GetQuoteResponse:
    user_id, details = _buyer_id(request.user_id), _details_of(request)
    if not request.item_price_id and not request.subscription_id:
        raise InvalidArgument("item_price_id and subscription_id are both empty; one is needed")
    order = _order_of(
        request,
        trial=request.trial,
        is_change=bool(request.subscription_id),
        subscription_id=fields.optional_id("subscription_id", request.subscription_id),
        remove_addons=_ids("remove_addons", request.remove_addons),
    )
    for limit in service.quote_limits:
        await limit.admit(user_id)
    with structlog.contextvars.bound_contextvars(user_id=user_id):
        quote = await quotes.get_quote(service.ctx, service.checkouts.estimates, user_id, order, details)
    return api.GetQuoteResponse(
        currency_code=quote.currency,
        now=_of_quoted(quote.now),
        next_renewal=_of_quoted(quote.next_renewal) if quote.next_renewal else None,
        scheduled_for=of_time(quote.scheduled_for),
        trial_end=of_time(quote.trial_end),
    )


async def create_checkout(
    service: Service, request: api.CreateCheckoutRequest, call: Call
) -> api.CreateCheckoutResponse:
    order = _order_of(
        request,
        trial=request.trial,
        invoice_id=fields.optional_id("invoice_id", request.invoice_id),
        payment_method_id=fields.optional_id("payment_method_id", request.payment_method_id),
    )
    return api.CreateCheckoutResponse(**await _check_out(service, request, order, call))


async def change_subscription(
    service: Service, request: api.ChangeSubscriptionRequest, call: Call
) -> api.ChangeSubscriptionResponse:
    order = _order_of(
        request,
        is_change=True,
        subscription_id=fields.optional_id("subscription_id", request.subscription_id),
        remove_addons=_ids("remove_addons", request.remove_addons),
        payment_method_id=fields.optional_id("payment_method_id", request.payment_method_id),
    )
    answer = await _check_out(service, request, order, call)
    return api.ChangeSubscriptionResponse(**answer, usage=await service.usage(request.user_id))


async def update_billing_details(
    service: Service, request: api.UpdateBillingDetailsRequest, call: Call
) -> api.UpdateBillingDetailsResponse:
    user_id, details = _buyer_id(request.user_id), _details_of(request)
    if details is None:
        raise InvalidArgument("billing_details is empty")
    for limit in service.shop_limits(call):
        await limit.admit(user_id)
    with structlog.contextvars.bound_contextvars(user_id=user_id), spending(Priority.CHECKOUT):
        await billing_details.save(service.ctx, user_id, details)
    return api.UpdateBillingDetailsResponse()


async def _check_out(
    service: Service,
    request: api.CreateCheckoutRequest | api.ChangeSubscriptionRequest,
    order: Order,
    call: Call,
) -> dict[str, Any]:
    """Make the checkout, see through what needs no session, and return the fields of the answer."""
    user_id, key = _buyer_id(request.user_id), fields.id_of("idempotency_key", request.idempotency_key)
    most = request.max_amount if request.HasField("max_amount") else None
    wanted, submissions = Request(user_id, key, order, _details_of(request), most), service.submissions
    with structlog.contextvars.bound_contextvars(user_id=user_id):
        created = await service.checkouts.create(wanted, service.shop_limits(call))
        checkout, seconds, answer = created.checkout, call.seconds_to_wait(), Answer(Status.PENDING)
        if created.charge:
            answer = await submissions.send_charge(user_id, created.charge, seconds)
        elif checkout.is_free and not created.is_repeat:
            answer = await submissions.fulfil_free(checkout, seconds)
        elif checkout.is_free or order.payment_method_id:
            answer = await submissions.submit_invoice(user_id, checkout.id, seconds, service.limit_of(call))
    expires_at = min(checkout.expires_at, checkout.quote.valid_until or checkout.expires_at)
    return {
        "checkout_id": checkout.id,
        "client_token": checkout.client_token,
        "amount": checkout.amount,
        "currency_code": checkout.currency,
        "expires_at": None if checkout.is_free or order.payment_method_id else expires_at,
        "status": f"PAYMENT_STATUS_{answer.status}",
        "reason": answer.reason,
    }


# Requests


def _buyer_id(value: str) -> str:
    pricing.check_user_id(fields.id_of("user_id", value))
    return value


def _ids(field: str, values: Iterable[str]) -> tuple[str, ...]:
    return tuple(fields.id_of(field, value) for value in values)


def _order_of(request: _Ordering, **more: Any) -> Order:
    order = Order(
        item_price_id=fields.optional_id("item_price_id", request.item_price_id),
        quantity=request.quantity or (None if more.get("is_change") else 1),
        addons=tuple(map(_line_of, request.addons)),
        coupon_codes=_ids("coupon_codes", dict.fromkeys(code.strip() for code in request.coupon_codes)),
        **more,
    )
    items.check_form(order)
    return order


def _line_of(line: api.OrderLine) -> OrderLine:
    if line.HasField("quantity") and not line.quantity:
        raise InvalidArgument("addons.quantity is 0; leave the line out, or name it in remove_addons")
    return OrderLine(fields.id_of("addons.item_price_id", line.item_price_id), line.quantity or 1)


def _details_of(request: _Ordering | api.UpdateBillingDetailsRequest) -> BillingDetails | None:
    given = request.billing_details
    vat_number = given.vat_number.strip() if given.HasField("vat_number") else None
    details = BillingDetails(
        **{name: getattr(given, name).strip() for name in LENGTHS}, vat_number=vat_number
    )
    return None if details == BillingDetails() else details.checked()


# Answers


def _of_product(product: Product) -> api.Product:
    offer, trial = product.offer, product.trial
    ends_with_period = offer.ends_with_period and not product.is_top_up
    return api.Product(
        item_price_id=product.item_price_id,
        name=product.name,
        price=product.price,
        currency_code=product.currency_code,
        period=product.period,
        period_unit=product.period_unit,
        credits=product.credits,
        credits_interval="month" if product.grants_monthly else "",
        credits_expire="after_days" if offer.lasts_days else "period_end" if ends_with_period else "never",
        credits_expire_days=offer.lasts_days or 0,
        trial_period=trial.period if trial else 0,
        trial_period_unit=trial.period_unit if trial else "",
        trial_credits=trial.credits if trial else 0,
        trial_needs_card=bool(trial and trial.needs_card),
        takes_quantity=product.takes_quantity,
    )


def _of_quoted(invoice: QuotedInvoice) -> api.QuotedInvoice:
    return api.QuotedInvoice(
        lines=[api.QuotedLine(**vars(line)) for line in invoice.lines],
        subtotal=sum(line.amount for line in invoice.lines),
        discount=invoice.discount,
        tax=invoice.tax,
        total=invoice.total,
        credit_applied=invoice.total - invoice.amount_due,
        amount_due=invoice.amount_due,
        credits=invoice.credits,
        credits_returned=invoice.credits_returned,
        date=of_time(invoice.date),
    )
