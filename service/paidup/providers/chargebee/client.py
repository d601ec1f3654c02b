"""The calls that paidup makes to Chargebee."""

import base64
from collections.abc import AsyncIterator, Callable, Mapping, Sequence
from typing import Any, TypeVar

from msgspec import Raw
from msgspec.structs import replace

from paidup.infra.clock import Clock
from paidup.infra.database import to_json
from paidup.infra.errors import ReadOnly, RetryLater
from paidup.infra.settings import Settings
from paidup.infra.telemetry import Telemetry
from paidup.providers.budget import Gate, spending, write_priority
from paidup.providers.chargebee import downloads, responses
from paidup.providers.chargebee.forms import fits_a_path, path_of
from paidup.providers.chargebee.records import (
    Buyer,
    CatalogEntry,
    CreditNote,
    Document,
    Estimates,
    Event,
    Invoice,
    R,
    Subscription,
)
from paidup.providers.errors import NotSent, ProviderError, Rejected, Unreadable
from paidup.providers.transport import Outcome, Parameters, Transport, WriteResult
from paidup.providers.wire import Page, decode

T = TypeVar("T")

PAGE_SIZE = 100
MAX_LINE_PAGES = 100
# Keeps the address of a request that names each of them short.
IDS_IN_A_FILTER = 50
# Of a customer, subscription, invoice, credit note or transaction.
MAX_ID_LENGTH = 50
MAX_EMAIL_LENGTH = 70
# The open end of a time filter: the year 2100.
END_OF_TIME = 4_102_444_800
# Chargebee takes only times of ten digits.
_START_OF_TIME = 1_000_000_000
_MAINTENANCE = ("site_read_only_mode", "site_not_ready")
_ABSENT = ("resource_not_found", "configuration_incompatible")


class Chargebee:
    def __init__(
        self, settings: Settings, budget: Gate, clock: Clock, telemetry: Telemetry | None = None
    ) -> None:
        credentials = base64.b64encode(f"{settings.chargebee_api_key.get_secret_value()}:".encode()).decode()
        self.transport = Transport(
            "Chargebee",
            settings.chargebee_base_url,
            {"Authorization": f"Basic {credentials}"},
            responses.read_error,
            budget,
            clock,
            settings.provider_timeout_seconds,
            telemetry or Telemetry(),
            read_only=settings.read_only,
        )

    async def retrieve(self, kind: type[R], resource_id: str) -> R | None:
        """Return the resource as it is now, with all its lines. Unlike a list, this never lags."""
        path = path_of(kind.COLLECTION, resource_id)
        resource = await self._first_page_of(kind, resource_id)
        if resource is None:
            # An odd id may have no path, so try the list too: callers take None to mean deleted.
            listed = [] if fits_a_path(resource_id) else await self.every(kind, {"id": [resource_id]})
            return listed[0] if listed else None
        for _ in range(MAX_LINE_PAGES):
            if not isinstance(resource, Document) or not resource.line_items_next_offset:
                return resource
            more: Any = responses.read_wrapped(
                await self._get(path, {"line_items_offset": resource.line_items_next_offset}), kind
            )
            if more.version != resource.version:
                raise RetryLater(f"{kind.NAME} {resource_id} changed while its lines were being read")
            resource = replace(more, line_items=resource.line_items + more.line_items)
        raise Unreadable(f"Chargebee's {kind.NAME} {resource_id} has over {MAX_LINE_PAGES} pages of lines")

    async def _first_page_of(self, kind: type[R], resource_id: str) -> R | None:
        # What follows a slash can be taken for an action on another resource, as in `22/void`.
        has_slash = "/" in resource_id
        try:
            body = await self._get(path_of(kind.COLLECTION, resource_id))
        except Rejected as rejection:
            # An id that is too long or oddly spelt is a wrong value, and names nothing either.
            is_absent = rejection.code in (*_ABSENT, "param_wrong_value")
            if is_absent or (has_slash and rejection.status in (404, 405)):
                return None
            raise
        if has_slash and kind.NAME not in decode(body, dict[str, Raw], "Chargebee's reply"):
            return None
        resource = responses.read_wrapped(body, kind)
        return None if has_slash and resource.id != resource_id else resource

    async def retrieve_event(self, event_id: str) -> Event:
        return responses.read_event(await self._get(path_of("events", event_id)))

    def events(self, after: int, before: int | None) -> AsyncIterator[Page[Raw]]:
        """Return pages of events, oldest first. Rows are left undecoded, so a bad one spoils no other."""
        after = max(after, _START_OF_TIME)
        window: dict[str, str | int] = (
            {"occurred_at[after]": after}
            if before is None
            else {"occurred_at[between]": f"[{after},{before}]"}
        )
        return self._pages("events", {**window, "sort_by[asc]": "occurred_at"})

    def events_of_type(self, event_type: str, first: int, last: int) -> AsyncIterator[Page[Raw]]:
        """Return pages of events, newest first, with both times included."""
        window = to_json((max(first, _START_OF_TIME), last))
        query = {"event_type[is]": event_type, "occurred_at[between]": window, "sort_by[desc]": "occurred_at"}
        return self._pages("events", query)

    async def listed(
        self,
        kind: type[R],
        where: Mapping[str, Sequence[str]],
        *,
        between: Mapping[str, tuple[int, int]] | None = None,
        include_deleted: bool = False,
    ) -> AsyncIterator[list[R | Unreadable]]:
        """Pages of the resources whose fields have one of the given values. Lists lag by minutes.

        `between` gives times, with both ends included.
        """
        between = between or {}
        query: dict[str, str | int] = {"sort_by[asc]": kind.ORDER}
        for field, values in where.items():
            query |= {f"{field}[is]": values[0]} if len(values) == 1 else {f"{field}[in]": to_json(values)}
        for field, ends in between.items():
            query[f"{field}[between]"] = to_json([max(end, _START_OF_TIME) for end in ends])
        if include_deleted and not issubclass(kind, CatalogEntry):
            query["include_deleted"] = "true"
        async for page in self._pages(kind.COLLECTION, query):
            rows: list[R | Unreadable] = []
            for raw in page.rows:
                try:
                    row = responses.read_wrapped(raw, kind)
                except Unreadable as error:
                    rows.append(error)
                    continue
                # Chargebee ignores a filter that it does not know, so each row is checked again.
                # A field that is absent passes: a consolidated invoice names subscriptions on its lines.
                if all(getattr(row, field) in (*values, None) for field, values in where.items()) and all(
                    first <= (getattr(row, field) or first) <= last
                    for field, (first, last) in between.items()
                ):
                    rows.append(row)
            yield rows

    async def every(
        self,
        kind: type[R],
        where: Mapping[str, Sequence[str]],
        *,
        between: Mapping[str, tuple[int, int]] | None = None,
        include_deleted: bool = False,
    ) -> list[R]:
        """Return a whole short list. An unreadable row raises, so a caller can rely on what is absent."""
        rows = []
        async for page in self.listed(kind, where, between=between, include_deleted=include_deleted):
            for row in page:
                if isinstance(row, Unreadable):
                    raise row
                rows.append(row)
        return rows

    async def customers_with(self, field: str, value: str, limit: int) -> list[Buyer]:
        """Return the newest customers whose `email` or `id` has this value."""
        query: Parameters = {f"{field}[is]": value, "sort_by[desc]": "created_at", "limit": limit}
        listing = decode(await self._get("/customers", query), responses.Listing, "Chargebee's customers")
        buyers = [responses.read_wrapped(raw, Buyer) for raw in listing.list]
        if any(getattr(it, field).strip().casefold() != value.casefold() for it in buyers):
            raise Unreadable("Chargebee ignored the filter on its customers")
        return buyers

    async def record_payment(self, invoice_id: str, parameters: Parameters, key: str) -> WriteResult:
        return await self._write(path_of("invoices", invoice_id, "record_payment"), parameters, key)

    async def update_subscription(
        self, subscription_id: str, parameters: Parameters, key: str
    ) -> WriteResult:
        return await self._write(
            path_of("subscriptions", subscription_id, "update_for_items"), parameters, key
        )

    async def record_refund(self, on: Invoice | CreditNote, parameters: Parameters, key: str) -> WriteResult:
        """On an invoice it raises a credit note; on a credit note it pays that one out."""
        return await self._write(path_of(on.COLLECTION, on.id, "record_refund"), parameters, key)

    async def remove_payment(self, invoice_id: str, parameters: Parameters, key: str) -> WriteResult:
        return await self._write(path_of("invoices", invoice_id, "remove_payment"), parameters, key)

    async def delete_transaction(self, transaction_id: str, parameters: Parameters, key: str) -> WriteResult:
        return await self._write(
            path_of("transactions", transaction_id, "delete_offline_transaction"), parameters, key
        )

    async def create_customer_if_absent(self, user_id: str, details: Parameters | None = None) -> bool:
        """Return whether the customer was created."""
        try:
            await self._post_customer(
                "/customers", {"id": user_id, "auto_collection": "off", **(details or {})}
            )
        except Rejected as rejection:
            if rejection.code != "duplicate_entry":
                raise
            return False
        return True

    async def update_customer(self, user_id: str, form: Parameters) -> None:
        await self._post_customer(path_of("customers", user_id), form)

    async def update_billing_info(self, user_id: str, form: Parameters) -> Buyer:
        return await self._post_customer(path_of("customers", user_id, "update_billing_info"), form)

    async def clear_personal_data(self, user_id: str) -> None:
        await self._post_customer(path_of("customers", user_id, "clear_personal_data"), {})

    async def _post_customer(self, path: str, form: Parameters) -> Buyer:
        """Only an answer that holds the customer confirms the write."""
        return await self._post(path, form, lambda body: responses.read_wrapped(body, Buyer))

    async def estimate_subscription(self, user_id: str, form: Parameters) -> Estimates:
        path = path_of("customers", user_id, "create_subscription_for_items_estimate")
        return await self._post(path, form, responses.read_estimates)

    async def estimate_charge(self, form: Parameters) -> Estimates:
        return await self._post("/estimates/create_invoice_for_items", form, responses.read_estimates)

    async def estimate_change(self, form: Parameters) -> Estimates:
        return await self._post("/estimates/update_subscription_for_items", form, responses.read_estimates)

    async def with_scheduled_changes(self, subscription_id: str) -> Subscription:
        path = path_of("subscriptions", subscription_id, "retrieve_with_scheduled_changes")
        return responses.read_wrapped(await self._get(path), Subscription)

    async def remove_scheduled_changes(
        self, subscription_id: str, parameters: Parameters, key: str
    ) -> WriteResult:
        path = path_of("subscriptions", subscription_id, "remove_scheduled_changes")
        return await self._write(path, parameters, key)

    async def create_credit_note(self, parameters: Parameters, key: str) -> WriteResult:
        return await self._write("/credit_notes", parameters, key)

    async def create_subscription(self, user_id: str, parameters: Parameters, key: str) -> WriteResult:
        return await self._write(path_of("customers", user_id, "subscription_for_items"), parameters, key)

    async def create_invoice(self, parameters: Parameters, key: str) -> WriteResult:
        return await self._write("/invoices/create_for_charge_items_and_charges", parameters, key)

    async def cancel_subscription(
        self, subscription_id: str, parameters: Parameters, key: str
    ) -> WriteResult:
        return await self._write(
            path_of("subscriptions", subscription_id, "cancel_for_items"), parameters, key
        )

    async def remove_scheduled_cancellation(
        self, subscription_id: str, parameters: Parameters, key: str
    ) -> WriteResult:
        path = path_of("subscriptions", subscription_id, "remove_scheduled_cancellation")
        return await self._write(path, parameters, key)

    async def invoice_pdf(self, invoice_id: str) -> downloads.Download:
        return await self._post(
            path_of("invoices", invoice_id, "pdf"),
            {"disposition_type": "attachment"},
            lambda body: downloads.read_download(body, self.transport.base_url),
        )

    async def _get(self, path: str, query: Parameters | None = None) -> bytes:
        return (await self.transport.get(path, query)).body

    async def _post(self, path: str, form: Parameters, read: Callable[[bytes], T]) -> T:
        return await self.transport.ask("POST", path, read, form)

    async def _pages(self, collection: str, query: Parameters) -> AsyncIterator[Page[Raw]]:
        position: dict[str, str] = {}
        while True:
            reply = await self.transport.get(path_of(collection), {**query, "limit": PAGE_SIZE, **position})
            listing = decode(reply.body, responses.Listing, f"Chargebee's list of {collection}")
            yield Page(listing.list, not listing.next_offset, reply.served_at)
            if not listing.next_offset:
                return
            if listing.next_offset == position.get("offset"):
                raise Unreadable(f"Chargebee's list of {collection} repeats a page")
            position = {"offset": listing.next_offset}

    async def _write(self, path: str, parameters: Parameters, key: str) -> WriteResult:
        """Send once, and classify the outcome. A caller must read before sending again."""
        try:
            with spending(write_priority()):
                reply = await self.transport.send(
                    "POST", path, parameters, {"chargebee-idempotency-key": key}
                )
        except (NotSent, ReadOnly) as error:
            return WriteResult(Outcome.NOT_SENT, error=error)
        except (ProviderError, RetryLater) as error:
            return WriteResult(Outcome.UNKNOWN, error=error)
        failure = self.transport.failure_of(reply)
        if failure is None:
            return WriteResult(Outcome.DONE, reply.body)
        # A 5xx without Chargebee's own body comes from a proxy, which may only have given up waiting.
        code, _ = responses.read_error(reply.body)
        ended = reply.status in (401, 403, 429) or bool(code)
        replayed = reply.headers.get("chargebee-idempotency-replayed") == "true"
        return WriteResult(
            Outcome.FAILED if ended else Outcome.UNKNOWN,
            error=failure,
            replayed=replayed,
            turned_away=reply.status in (401, 403, 429) or code in _MAINTENANCE,
        )
