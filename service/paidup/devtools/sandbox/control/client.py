"""A thin client of the control API."""

from collections.abc import Mapping, Sequence
from typing import Any, Self, cast

import aiohttp

from paidup.devtools.sandbox.wire import Json

TIMEOUT_SECONDS = 120


class SandboxError(Exception):
    """A refused command. If a provider refused it, `provider_error` is that provider's error body."""

    def __init__(self, command: str, status: int, message: str, provider_error: Json | None = None) -> None:
        super().__init__(f"{command} failed with {status}: {message}")
        self.status = status
        self.provider_error = provider_error


class SandboxControl:
    def __init__(self, url: str) -> None:
        self._url = url.rstrip("/")
        self._session: aiohttp.ClientSession

    async def __aenter__(self) -> Self:
        self._session = aiohttp.ClientSession(timeout=aiohttp.ClientTimeout(total=TIMEOUT_SECONDS))
        return self

    async def __aexit__(self, *exception: object) -> None:
        await self._session.close()

    async def create_price(
        self,
        price_id: str,
        price: int = 1000,
        credits: object = 100,
        item_type: str = "plan",
        currency: str = "USD",
        period: int = 1,
        period_unit: str = "month",
        metadata: Json | None = None,
        item_metadata: Json | None = None,
        pricing_model: str = "per_unit",
        trial_days: int | None = None,
        billing_cycles: int | None = None,
        for_sale: bool = True,
    ) -> Json:
        return await self._object(
            "create_price",
            for_sale=for_sale,
            price_id=price_id,
            price=price,
            credits=credits,
            item_type=item_type,
            currency=currency,
            period=period,
            period_unit=period_unit,
            metadata=metadata,
            item_metadata=item_metadata,
            pricing_model=pricing_model,
            trial_days=trial_days,
            billing_cycles=billing_cycles,
        )

    async def update_price(self, price_id: str, price: int | None = None, status: str | None = None) -> Json:
        return await self._object("update_price", price_id=price_id, price=price, status=status)

    async def attach_addon(
        self, plan_price_id: str, addon_price_id: str, type: str = "mandatory", quantity: int = 1
    ) -> Json:
        return await self._object(
            "attach_addon",
            plan_price_id=plan_price_id,
            addon_price_id=addon_price_id,
            type=type,
            quantity=quantity,
        )

    async def create_coupon(
        self,
        coupon_id: str,
        percent: float | None = None,
        amount: int | None = None,
        currency: str = "USD",
        duration: str = "forever",
        valid_till: float | None = None,
        max_redemptions: int | None = None,
        item_price_ids: list[str] | None = None,
        period: int = 1,
        period_unit: str = "month",
    ) -> Json:
        return await self._object(
            "create_coupon",
            coupon_id=coupon_id,
            percent=percent,
            amount=amount,
            currency=currency,
            duration=duration,
            valid_till=valid_till,
            max_redemptions=max_redemptions,
            item_price_ids=item_price_ids,
            period=period,
            period_unit=period_unit,
        )

    async def withdraw_coupon(self, coupon_id: str, status: str = "expired") -> Json:
        return await self._object("withdraw_coupon", coupon_id=coupon_id, status=status)

    async def set_customer_tax(self, customer_id: str, percent: float | None) -> None:
        await self._call("set_customer_tax", customer_id=customer_id, percent=percent)

    async def create_customer(self, customer_id: str) -> Json:
        return await self._object("create_customer", customer_id=customer_id)

    async def create_subscription(
        self,
        customer_id: str,
        price_id: str,
        quantity: int = 1,
        parked: bool = False,
        start_in_days: float | None = None,
        subscription_id: str | None = None,
        trial_days: float | None = None,
        billing_cycles: int | None = None,
    ) -> Json:
        return await self._object(
            "create_subscription",
            customer_id=customer_id,
            price_id=price_id,
            quantity=quantity,
            parked=parked,
            start_in_days=start_in_days,
            subscription_id=subscription_id,
            trial_days=trial_days,
            billing_cycles=billing_cycles,
        )

    async def renew_now(self, subscription_id: str) -> Json:
        return await self._object("renew_now", subscription_id=subscription_id)

    async def create_invoice(self, customer_id: str, price_id: str, quantity: int = 1) -> Json:
        return await self._object(
            "create_invoice", customer_id=customer_id, price_id=price_id, quantity=quantity
        )

    async def create_purchases(
        self, price_id: str, count: int, customers: int = 100, recorded: bool = True
    ) -> list[Json]:
        return await self._list(
            "create_purchases", price_id=price_id, count=count, customers=customers, recorded=recorded
        )

    async def chargebee(self, method: str, path: str, params: Mapping[str, object] | None = None) -> Json:
        return await self._object("chargebee", method=method, path=path, params=dict(params or {}))

    async def add_event(
        self,
        event_type: object,
        content: object,
        occurred_at: float | None = None,
        event_id: str | None = None,
    ) -> Json:
        return await self._object(
            "add_event", event_type=event_type, content=content, occurred_at=occurred_at, event_id=event_id
        )

    async def patch(self, kind: str, id: str, fields: Json, event: bool = True) -> Json:
        return await self._object("patch", kind=kind, id=id, fields=fields, event=event)

    async def create_payment(
        self,
        order_id: str,
        customer_id: str | None,
        amount: int,
        currency: str = "USD",
        status: str | None = None,
        payment_id: str | None = None,
        webhook: bool = True,
        captured: int | None = None,
        metadata: Json | None = None,
        decline: str | Json | None = None,
        vault: bool = False,
        method_type: str = "PAYMENT_CARD",
        required_action: str | None = None,
    ) -> Json:
        return await self._object(
            "create_payment",
            order_id=order_id,
            customer_id=customer_id,
            amount=amount,
            currency=currency,
            status=status,
            payment_id=payment_id,
            webhook=webhook,
            captured=captured,
            metadata=metadata,
            decline=decline,
            vault=vault,
            method_type=method_type,
            required_action=required_action,
        )

    async def set_payment_status(
        self,
        payment_id: str,
        status: str,
        webhook: bool = True,
        captured: int | None = None,
        decline: str | Json | None = None,
    ) -> Json:
        return await self._object(
            "set_payment_status",
            payment_id=payment_id,
            status=status,
            webhook=webhook,
            captured=captured,
            decline=decline,
        )

    async def pay_client_session(
        self,
        client_token: str,
        status: str | None = None,
        decline: str | Json | None = None,
        network: str = "VISA",
        card: str | None = None,
        webhook: bool = True,
        method_type: str = "PAYMENT_CARD",
        required_action: str | None = None,
        expires_in_days: float | None = None,
    ) -> Json:
        return await self._object(
            "pay_client_session",
            client_token=client_token,
            status=status,
            decline=decline,
            network=network,
            card=card,
            webhook=webhook,
            method_type=method_type,
            required_action=required_action,
            expires_in_days=expires_in_days,
        )

    async def client_session(self, client_token: str) -> Json:
        return await self._object("client_session", client_token=client_token)

    async def tokenize_card(
        self,
        client_token: str,
        network: str = "VISA",
        card: str | None = None,
        method_type: str = "PAYMENT_CARD",
        expires_in_days: float | None = None,
    ) -> Json:
        return await self._object(
            "tokenize_card",
            client_token=client_token,
            network=network,
            card=card,
            method_type=method_type,
            expires_in_days=expires_in_days,
        )

    async def save_method(
        self,
        customer_id: str,
        network: str = "VISA",
        card: str | None = None,
        method_type: str = "PAYMENT_CARD",
        expires_in_days: float | None = None,
    ) -> Json:
        return await self._object(
            "save_method",
            customer_id=customer_id,
            network=network,
            card=card,
            method_type=method_type,
            expires_in_days=expires_in_days,
        )

    async def replace_method(self, token: str, keep_token: bool = False) -> Json:
        return await self._object("replace_method", token=token, keep_token=keep_token)

    async def delete_method(self, token: str) -> Json:
        return await self._object("delete_method", token=token)

    async def plan_charges(
        self, customer_id: str, outcomes: Sequence[Json], token: str | None = None
    ) -> None:
        await self._call("plan_charges", customer_id=customer_id, outcomes=list(outcomes), token=token)

    async def payments(self, order_id: str | None = None, customer_id: str | None = None) -> list[Json]:
        return await self._list("payments", order_id=order_id, customer_id=customer_id)

    async def refund_payment(
        self, payment_id: str, amount: int | None = None, status: str = "SETTLED", webhook: bool = True
    ) -> Json:
        return await self._object(
            "refund_payment", payment_id=payment_id, amount=amount, status=status, webhook=webhook
        )

    async def finish_refund(self, payment_id: str, status: str = "SETTLED", webhook: bool = True) -> Json:
        return await self._object("finish_refund", payment_id=payment_id, status=status, webhook=webhook)

    async def send_dispute(
        self,
        payment_id: str,
        dispute_id: str = "d1",
        type: str = "DISPUTE",
        status: str = "OPEN",
        amount: int | None = None,
    ) -> None:
        await self._call(
            "send_dispute",
            payment_id=payment_id,
            dispute_id=dispute_id,
            type=type,
            status=status,
            amount=amount,
        )

    async def send_webhook(self, payment_id: str, event_type: str = "PAYMENT.STATUS") -> None:
        await self._call("send_webhook", payment_id=payment_id, event_type=event_type)

    async def send_test_ping(self) -> None:
        await self._call("send_test_ping")

    async def flush_webhooks(self, reverse: bool = False) -> None:
        await self._call("flush_webhooks", reverse=reverse)

    async def webhook_deliveries(self) -> list[Json]:
        return await self._list("webhook_deliveries")

    async def books(self, kind: str) -> list[Json]:
        rows: list[Json] = []
        while page := await self._list("books", kind=kind, skip=len(rows)):
            rows += page
        return rows

    async def now(self) -> float:
        return float((await self._object("now"))["now"])

    async def advance_clock(self, seconds: float) -> Json:
        return await self._object("advance_clock", seconds=seconds)

    async def configure(self, **switches: object) -> Json:
        return await self._object("configure", switches=switches)

    async def add_fault(
        self,
        provider: str,
        kind: str,
        path: str | None = None,
        method: str | None = None,
        times: int | None = 1,
        status: int = 500,
        seconds: float = 0,
        retry_after: float | str | None = None,
        body: str | None = None,
    ) -> None:
        await self._call(
            "add_fault",
            provider=provider,
            kind=kind,
            path=path,
            method=method,
            times=times,
            status=status,
            seconds=seconds,
            retry_after=retry_after,
            body=body,
        )

    async def release_holds(self) -> None:
        await self._call("release_holds")

    async def clear_faults(self) -> None:
        await self._call("clear_faults")

    async def forget_idempotency_keys(self) -> None:
        await self._call("forget_idempotency_keys")

    async def requests(self, provider: str | None = None) -> list[Json]:
        return await self._list("requests", provider=provider)

    async def clear_requests(self) -> None:
        await self._call("clear_requests")

    async def _object(self, command: str, /, **arguments: object) -> Json:
        return cast(Json, await self._call(command, **arguments))

    async def _list(self, command: str, /, **arguments: object) -> list[Json]:
        return cast(list[Json], await self._call(command, **arguments))

    async def _call(self, command: str, /, **arguments: object) -> Any:
        async with self._session.post(f"{self._url}/control/{command}", json=arguments) as response:
            if response.content_type != "application/json":
                raise SandboxError(command, response.status, await response.text())
            answer = await response.json()
            if not response.ok:
                raise SandboxError(command, response.status, answer["error"], answer.get("provider_error"))
            return answer
