"""Three-way reconciliation: screen the lists, confirm each suspect by id, repair, and look again."""

from collections.abc import Awaitable, Callable
from contextlib import suppress
from dataclasses import asdict, replace
from datetime import timedelta
from functools import partial

import structlog

from paidup.billing import cursor
from paidup.findings import store as findings
from paidup.findings.kinds import FindingKind
from paidup.infra.audit import Operator
from paidup.infra.clock import Clock
from paidup.infra.database import Database, DatabaseUnavailable
from paidup.infra.errors import Later, PaidupError, describe
from paidup.infra.settings import Settings
from paidup.jobs.store import Kind, Queue
from paidup.operations import runs
from paidup.operations.checks import Checks
from paidup.operations.recovery import SERVICE, Recovery, Report
from paidup.payments import store as payments
from paidup.providers.budget import Priority, spending
from paidup.providers.chargebee.client import Chargebee
from paidup.providers.chargebee.records import Customer, Subscription
from paidup.providers.patience import patiently
from paidup.reconcile.confirming import Confirmed, Confirmer
from paidup.reconcile.excess import Excesses
from paidup.reconcile.gaps import REFUSALS, SEEN_ONLY_BY_COMPARING, GapState, Reconciliation, Request
from paidup.reconcile.linked import LinkedOrders
from paidup.reconcile.scope import Scope, Scopes
from paidup.reconcile.screening import Progress, Screening, Suspects
from paidup.reconcile.steps import Action

log = structlog.get_logger()

RECONCILE = Kind("reconcile", Queue.BACKGROUND)
RECONCILE_EVERY_SECONDS = 86_400
RECONCILE_FIRST_IN_SECONDS = 3600
_BUDGET_PATIENCE_SECONDS = 900
# A repair can change more than its reply shows, which the next round then copies.
_REPAIR_ROUNDS = 3

ReadScope = Callable[[], Awaitable[Scope]]


class _Unwatched:
    def expect(self, chargebee_requests: int) -> None:
        log.info("reconciling", chargebee_requests=chargebee_requests)

    def advance(self, stage: str, done: int, total: int | None) -> None:
        return


class Reconciler:
    def __init__(
        self,
        settings: Settings,
        database: Database,
        chargebee: Chargebee,
        screener: Callable[[Reconciliation, Progress], Screening],
        scopes: Scopes,
        confirmer: Confirmer,
        excesses: Excesses,
        recovery: Recovery,
        clock: Clock,
    ) -> None:
        self._settings = settings
        self._database = database
        self._chargebee = chargebee
        self._scopes = scopes
        self._confirmer = confirmer
        self._checks = Checks(database, chargebee, excesses, clock)
        self._recovery = recovery
        self._clock = clock
        self._screener = screener

    async def run(
        self, request: Request, *, repair_as: Operator | None = None, progress: Progress | None = None
    ) -> Reconciliation:
        """Without `repair_as`, it stores nothing."""
        result, progress = Reconciliation(request), progress or _Unwatched()
        screening = self._screener(result, progress)
        try:
            with spending(Priority.BACKGROUND, _BUDGET_PATIENCE_SECONDS):
                suspects = await screening.run()
                await self._examine_all(suspects, result, repair_as, progress)
                await self._checks.excesses(suspects.excesses, result, repair_as is not None)
                await self._checks.wallets(result, repair_as is not None, progress)
                if repair_as:
                    await self._close_what_has_gone_elsewhere(suspects, result)
                await self._check_the_user_exists(result)
            if await cursor.start_from(self._database) is None:
                result.not_checked.append(
                    "Credits, which are the old system's until the cut-over. "
                    "`paidup cutover credits` lists what paidup would have granted each user."
                )
        except PaidupError as error:
            result.errors.append(describe(error))

        with_gaps = {gap.user_id for gap in result.gaps if gap.user_id}
        result.checked.customers = len(screening.customers | with_gaps)
        result.checked.clean_customers = 0 if result.errors else len(screening.customers - with_gaps)
        if not request.deep:
            result.not_checked.append(
                "Refunds at Primer that paidup has not heard of. Primer's list hides them; --deep looks."
            )
        result.not_checked.append("Disputes whose webhook never came. Primer has no API for them.")
        return result

    async def run_and_keep(
        self, request: Request, by: Operator, *, apply: bool, progress: Progress | None = None
    ) -> Reconciliation:
        """And add its report to those that the console lists."""
        began = self._clock.now()
        result = await self.run(request, repair_as=by if apply else None, progress=progress)
        with suppress(DatabaseUnavailable):  # The caller still gets the report.
            await runs.keep(self._database, result, by, apply, began, self._clock.now())
        return result

    async def run_daily(self) -> None:
        if not self._settings.reconcile_days:
            return
        now = self._clock.now()
        since = now - timedelta(days=self._settings.reconcile_days)
        request = Request(since, now, grace_seconds=self._settings.poll_settle_seconds, reprices=False)
        # While the business moves in, an operator is reading these gaps and deciding on them.
        may_repair = not self._settings.read_only and not await cursor.is_moving_in(self._database)
        result = await self.run_and_keep(request, SERVICE, apply=may_repair)
        for gap in result.gaps:
            if gap.state is not GapState.DISMISSED:
                log.warning("gap", kind=gap.kind, state=gap.state, subject=gap.subject, user_id=gap.user_id)
        remaining = sum(gap.remains for gap in result.gaps)
        log.info("reconciled", gaps=len(result.gaps), remaining=remaining, **asdict(result.checked))
        if result.errors:
            log.error("reconciliation_incomplete", errors=result.errors[:10])
            raise Later(f"the reconciliation is incomplete: {result.errors[0]}", retry_in=4 * 3600)

    async def run_on_request(self, run_id: str) -> None:
        run, _ = await runs.get(self._database, int(run_id))
        if run.finished_at is None:
            by = Operator(run.operator, run.reason) if run.applied else None
            result = await self.run(run.request, repair_as=by)
            await runs.finish(self._database, run.id, result, self._clock.now())

    async def _examine_all(
        self, suspects: Suspects, result: Reconciliation, by: Operator | None, progress: Progress
    ) -> None:
        total = len(suspects.orders) + len(suspects.resources)
        covered: set[str] = set()
        linked = None if by else LinkedOrders()
        for done, (order_id, payment_ids) in enumerate(suspects.orders, 1):
            read = partial(self._scopes.of_order, order_id, payment_ids)
            if found := await self._examine(order_id or payment_ids[0], read, result, by, linked):
                covered.update(found.scope.subscriptions)
            progress.advance("Confirming", done, total)
        for done, (kind, resource_id) in enumerate(suspects.resources, len(suspects.orders) + 1):
            if kind is not Subscription or resource_id not in covered:
                await self._examine(
                    resource_id, partial(self._scopes.of_resource, kind, resource_id), result, by
                )
            progress.advance("Confirming", done, total)

    async def _examine(
        self,
        name: str,
        read: ReadScope,
        result: Reconciliation,
        by: Operator | None,
        linked: LinkedOrders | None = None,
    ) -> Confirmed | None:
        """A fault of this one suspect is noted, and the others go on. An outage ends the run."""
        found = None
        try:
            found = await self._confirm(read, result.request, linked)
            totals = found.money.totals(lambda payment: result.request.covers(payment.primer_created_at))
            found.explained.add_in_flight_to(totals, found.money.currency)
            for currency, money in totals.items():
                result.totals[currency].add(money)
            result.checked.in_flight += len(found.explained.in_flight)
            result.errors += found.scope.problems
            result.add(found.explained.gaps)
            if by:
                await self._repair(name, read, found, result, by)
        except DatabaseUnavailable:
            raise
        except PaidupError as error:
            if found is None and isinstance(error, Later):
                raise
            result.errors.append(f"{name}: {describe(error)}")
        return found

    async def _confirm(
        self, read: ReadScope, request: Request, linked: LinkedOrders | None = None
    ) -> Confirmed:
        async def confirm() -> Confirmed:
            scope = replace(await read(), reprices=request.reprices)
            return await self._confirmer.confirm(scope, request.grace_seconds, linked)

        return await patiently(confirm)

    async def _repair(
        self, name: str, read: ReadScope, found: Confirmed, result: Reconciliation, by: Operator
    ) -> None:
        gaps, latest = found.explained.gaps, found
        for round_number in range(_REPAIR_ROUNDS):
            # The first round is for findings too: the saga stores them.
            wanted = [
                g.state is GapState.REPAIRABLE if round_number else g.remains for g in latest.explained.gaps
            ]
            if not (latest.plan.steps and any(wanted)):
                break
            await self._recovery.carry_out(latest.scope, latest.plan, Report("order", name), by)
            read = await self._once_fulfilled(latest) or read
            latest = await self._confirm(read, replace(result.request, grace_seconds=0))

        left, known = {gap.key for gap in latest.explained.gaps}, {gap.key for gap in gaps}
        new = [gap for gap in latest.explained.gaps if gap.key not in known]
        refused = {(REFUSALS.get(found.kind), found.subject) for found in latest.explained.holding}
        for gap in gaps:
            if gap.key not in left:
                # Chargebee refused the repair, or for some other reason the same money is now a finding.
                is_stuck = gap.key in refused or (gap.difference and any(other.difference for other in new))
                gap.state = GapState.NEEDS_A_PERSON if is_stuck else GapState.REPAIRED
        for gap in new:
            gap.difference = 0  # The totals are as they were found.
        result.add(new)
        # The renewal's own job keeps `charge_unknown`, and may have closed it since it was read.
        listed = {gap.key for gap in latest.explained.gaps if gap.kind is not FindingKind.CHARGE_UNKNOWN}
        await self._checks.store(
            [f for f in latest.explained.holding if (f.kind, f.subject) in listed], latest.gone
        )

    async def _once_fulfilled(self, found: Confirmed) -> ReadScope | None:
        """A checkout's money has moved on to the invoice that was raised for it."""
        for step in found.plan.steps:
            payment = step.action is Action.FULFIL_CHECKOUT and await payments.get(self._database, step.id)
            if payment and payment.checkout_id:
                return partial(self._scopes.of_order, payment.order_id, list(found.scope.payments))
        return None

    async def _close_what_has_gone_elsewhere(self, suspects: Suspects, result: Reconciliation) -> None:
        """A finding can outlive the window in which it was found."""
        waiting = await findings.open_subjects(self._database, FindingKind.UNPRICED_ITEM)
        for gap in result.gaps:  # It was listed with a price's first invoice, and went with its last.
            if gap.kind is FindingKind.UNPRICED_ITEM and gap.remains and gap.subject not in waiting:
                gap.state = GapState.REPAIRED
        examined = {order_id for order_id, _ in suspects.orders}
        for invoice_id in await findings.invoices_with(
            self._database, SEEN_ONLY_BY_COMPARING, result.request.user_id
        ):
            if invoice_id not in examined:
                found = await self._confirm(
                    partial(self._scopes.of_order, invoice_id, []), replace(result.request, grace_seconds=0)
                )
                await self._checks.store(
                    [], [gone for gone in found.gone if gone.kind in SEEN_ONLY_BY_COMPARING]
                )

    async def _check_the_user_exists(self, result: Reconciliation) -> None:
        """A mistyped id must not read as clean."""
        user_id, checked = result.request.user_id, result.checked
        is_empty = not (checked.payments or checked.invoices or checked.wallets)
        if user_id and is_empty and await self._chargebee.retrieve(Customer, user_id) is None:
            result.errors.append(f"neither provider has a user {user_id}")
