"""The RPCs for saved cards."""

import re
from collections.abc import Sequence

import structlog

from paidup.api import fields
from paidup.api.service import Call, Service
from paidup.payments import payment_methods
from paidup.payments.payment_methods import SavedMethod
from paidup.v1 import billing_pb2 as api


async def list_payment_methods(
    service: Service, request: api.ListPaymentMethodsRequest, call: Call
) -> api.ListPaymentMethodsResponse:
    user_id = fields.id_of("user_id", request.user_id)
    await service.limit_of(call).admit(user_id)
    cards = await payment_methods.cards_of(service.ctx, user_id)
    return api.ListPaymentMethodsResponse(payment_methods=_of_cards(cards))


async def set_up_payment_method(
    service: Service, request: api.SetUpPaymentMethodRequest, call: Call
) -> api.SetUpPaymentMethodResponse:
    user_id = fields.id_of("user_id", request.user_id)
    token = fields.optional_id("payment_method_token", request.payment_method_token)
    key = "" if token else fields.id_of("idempotency_key", request.idempotency_key)
    await service.limit_of(call).admit(user_id)
    with structlog.contextvars.bound_contextvars(user_id=user_id):
        if token is None:
            client_token = await payment_methods.open_session(service.ctx, user_id, key)
            return api.SetUpPaymentMethodResponse(client_token=client_token)
        card, is_default = await payment_methods.save(
            service.ctx, user_id, token, as_default=request.make_default
        )
    return api.SetUpPaymentMethodResponse(payment_method=_of_card(card, is_default=is_default))


async def set_default_payment_method(
    service: Service, request: api.SetDefaultPaymentMethodRequest, call: Call
) -> api.SetDefaultPaymentMethodResponse:
    user_id = fields.id_of("user_id", request.user_id)
    method_id = fields.id_of("payment_method_id", request.payment_method_id)
    await service.limit_of(call).admit(user_id)
    cards = await payment_methods.set_default(service.ctx, user_id, method_id)
    return api.SetDefaultPaymentMethodResponse(payment_methods=_of_cards(cards))


async def remove_payment_method(
    service: Service, request: api.RemovePaymentMethodRequest, call: Call
) -> api.RemovePaymentMethodResponse:
    user_id = fields.id_of("user_id", request.user_id)
    method_id = fields.id_of("payment_method_id", request.payment_method_id)
    await service.limit_of(call).admit(user_id)
    with structlog.contextvars.bound_contextvars(user_id=user_id):
        cards = await payment_methods.remove(service.ctx, user_id, method_id)
    return api.RemovePaymentMethodResponse(payment_methods=_of_cards(cards))


def _of_cards(cards: Sequence[SavedMethod]) -> list[api.PaymentMethod]:
    return [_of_card(card, is_default=card is cards[0]) for card in cards]


def _of_card(card: SavedMethod, *, is_default: bool) -> api.PaymentMethod:
    details = card.instrument.card_details()
    message = api.PaymentMethod(
        id=card.id,
        type=(card.instrument.payment_method_type or "").lower(),
        network=(details.network or "").lower(),
        last4=str(details.last4_digits).zfill(4)[-4:] if details.last4_digits else "",
        expiry_month=_number(details.expiration_month),
        expiry_year=_number(details.expiration_year),
        is_default=is_default,
    )
    if card.instrument.created_at:
        message.created_at.FromDatetime(card.saved_at)
    return message


def _number(digits: str | int | None) -> int:
    return int(str(digits)) if re.fullmatch(r"[0-9]{1,4}", str(digits)) else 0
