"""Reads the providers' lists for one request. A row that cannot be read is noted, and the rest go on."""

import sys
from collections.abc import AsyncIterator, Collection
from datetime import datetime

from msgspec.structs import replace

from paidup.infra.clock import to_unix
from paidup.infra.errors import describe
from paidup.infra.limits import is_id
from paidup.providers.chargebee.client import IDS_IN_A_FILTER, MAX_ID_LENGTH, Chargebee
from paidup.providers.chargebee.records import CatalogEntry, R
from paidup.providers.errors import Rejected, Unreadable
from paidup.providers.primer.client import Primer
from paidup.providers.primer.records import ListedPayment, read_listed
from paidup.providers.wire import name_of
from paidup.reconcile.gaps import Request


class Lists:
    def __init__(self, chargebee: Chargebee, primer: Primer, request: Request, errors: list[str]) -> None:
        self._chargebee = chargebee
        self._primer = primer
        self._request = request
        self._errors = errors
        # The ids in requests that Chargebee rejected. That they were not listed says nothing.
        self.unanswered: set[str] = set()
        self.of_user = {"customer_id": [request.user_id]} if request.user_id else {}

    def payments(self) -> AsyncIterator[list[ListedPayment]]:
        request = self._request
        return self._payments(None, request.user_id, request.since, request.until)

    def payments_before(self, moment: datetime) -> AsyncIterator[list[ListedPayment]]:
        return self._payments(None, self._request.user_id, None, moment)

    async def payments_of_order(self, order_id: str) -> list[ListedPayment]:
        pages = self._payments(order_id, None, None, None)
        return [row async for page in pages for row in page if row.order_id == order_id]

    async def in_window(self, kind: type[R]) -> AsyncIterator[list[R]]:
        """What was made in the window, then what is older and changed in it.

        Not one filter on `updated_at`, which hides the rows that have none.
        """
        since, until = self._request.since, to_unix(self._request.until)
        windows = [{kind.ORDER: (to_unix(since) if since else 0, until)}]
        if since:
            windows.append({kind.ORDER: (0, to_unix(since) - 1), "updated_at": (to_unix(since), until)})
        for between in [{}] if issubclass(kind, CatalogEntry) else windows:
            async for page in self._chargebee.listed(
                kind, self.of_user, between=between, include_deleted=True
            ):
                yield self._readable(page)

    async def by_ids(self, kind: type[R], ids: Collection[str]) -> list[R]:
        """Whatever is left out, by a lag or an odd id, is for the caller to retrieve."""
        wanted = sorted(each for each in ids if is_id(each) and len(each) <= MAX_ID_LENGTH)
        found = []
        for at in range(0, len(wanted), IDS_IN_A_FILTER):
            where = {"id": wanted[at : at + IDS_IN_A_FILTER]}
            try:
                async for page in self._chargebee.listed(kind, where, include_deleted=True):
                    found += self._readable(page)
            except Rejected:
                self.unanswered.update(where["id"])
        return found

    async def _payments(
        self, order_id: str | None, user_id: str | None, since: datetime | None, until: datetime | None
    ) -> AsyncIterator[list[ListedPayment]]:
        async for page in self._primer.search(
            order_id=order_id, customer_id=user_id, from_date=since, to_date=until
        ):
            rows = []
            for raw in page.rows:
                try:
                    row = read_listed(raw)
                except Unreadable as error:
                    self._errors.append(f"payment {name_of(raw)}: {describe(error)}")
                else:  # A whole window of them is held at once.
                    rows.append(
                        replace(
                            row, status=sys.intern(row.status), currency_code=sys.intern(row.currency_code)
                        )
                    )
            yield rows

    def _readable(self, page: list[R | Unreadable]) -> list[R]:
        self._errors += [describe(row) for row in page if isinstance(row, Unreadable)]
        return [row for row in page if not isinstance(row, Unreadable)]
