"""The one place where things are wired together."""

from collections.abc import Awaitable, Callable
from functools import partial

from paidup.billing import cursor
from paidup.billing.accounts import FOLLOW_CUSTOMER
from paidup.billing.backfill import BACKFILL, Backfill
from paidup.billing.events import APPLY_EVENT, EventApplier
from paidup.billing.owner_sweep import SWEEP_OWNERS, sweep_owners
from paidup.billing.poller import Poller
from paidup.billing.service import GRANT_SCHEDULED, Billing
from paidup.checkout.catalog import COPY_CATALOG, COPY_CATALOG_EVERY_SECONDS, Catalog
from paidup.checkout.estimates import Estimates
from paidup.checkout.fulfilling import Fulfiller
from paidup.checkout.opening import Opener
from paidup.checkout.quoting import Quoter
from paidup.checkout.raising import Raiser
from paidup.checkout.sessions import Sessions
from paidup.checkout.shop import Shop
from paidup.checkout.subscriptions import Subscriptions
from paidup.cutover.service import Cutover
from paidup.infra import migrations
from paidup.infra.clock import Clock
from paidup.infra.database import Database
from paidup.infra.errors import ReadOnly
from paidup.infra.locks import Locks, connect_redis
from paidup.infra.settings import Settings
from paidup.infra.telemetry import Telemetry
from paidup.jobs import store as jobs
from paidup.jobs.store import Queue
from paidup.jobs.workers import Workers
from paidup.operations.attaching import Attacher
from paidup.operations.corrections import CORRECT_WALLET, CORRECT_WALLETS, Corrections
from paidup.operations.disputes import Disputes
from paidup.operations.explaining.explainer import Explainer
from paidup.operations.explaining.reading import Reader
from paidup.operations.monitoring.heartbeat import Heartbeat
from paidup.operations.monitoring.monitor import Monitor
from paidup.operations.reconciling import (
    RECONCILE,
    RECONCILE_EVERY_SECONDS,
    RECONCILE_FIRST_IN_SECONDS,
    Reconciler,
)
from paidup.operations.recovery import Recovery
from paidup.operations.renewals.approving import Approver
from paidup.operations.renewals.releasing import Releaser
from paidup.operations.renewals.survey import Survey
from paidup.operations.retention import RETENTION, RETENTION_EVERY_SECONDS, delete_old_records
from paidup.operations.runs import RECONCILE_ON_REQUEST
from paidup.payments import kinds
from paidup.payments.activation import Activator
from paidup.payments.cancellations import Cancellations
from paidup.payments.collecting import Collector
from paidup.payments.ending import Ender
from paidup.payments.fetching import Fetcher
from paidup.payments.intents import Intents
from paidup.payments.recording import Recorder
from paidup.payments.saga import Saga
from paidup.payments.stuck import StuckPayments
from paidup.payments.submitting import Submissions
from paidup.payments.sweep import Sweep
from paidup.payments.verifying import Verifier
from paidup.payments.watchdog import SURVEY_EVERY_SECONDS, Watchdog
from paidup.providers.budget import SharedBudget
from paidup.providers.chargebee.client import Chargebee
from paidup.providers.primer.client import Primer
from paidup.reconcile.confirming import Confirmer
from paidup.reconcile.excess import Excesses
from paidup.reconcile.forecast import Forecaster
from paidup.reconcile.placing import Placer
from paidup.reconcile.planning import Planner
from paidup.reconcile.scope import Scopes
from paidup.reconcile.screening import Screening
from paidup.reconcile.staleness import Staleness
from paidup.renewals import charges
from paidup.renewals.cases import Cases
from paidup.renewals.charging import Charger
from paidup.renewals.dunning import Dunning, SagaHook
from paidup.renewals.giving_up import Quitter
from paidup.renewals.kinds import RENEW_INVOICE, SWEEP_RENEWALS
from paidup.renewals.methods import Methods
from paidup.reversals.hooks import SagaHooks
from paidup.reversals.kinds import RECHECK_PAYMENTS, SETTLE_RETURNS, WATCH_RETURNS
from paidup.reversals.recheck import Recheck
from paidup.reversals.recording import ReturnRecorder
from paidup.reversals.settling import Returns
from paidup.reversals.undoing import Undoer
from paidup.wallet.expiry import EXPIRE_CREDITS, expire_credits


class App:
    """Every part of one replica or command. Nothing connects until it is used."""

    def __init__(
        self, settings: Settings, clock: Clock | None = None, telemetry: Telemetry | None = None
    ) -> None:
        self.settings = settings
        self.telemetry = telemetry or Telemetry()
        self.clock = clock or Clock()
        self.database = Database(settings)
        self.redis = connect_redis(settings.redis_url)
        self.locks = Locks(self.redis, settings.lease_seconds)
        self._budget = SharedBudget(self.redis, settings.chargebee_requests_per_minute)
        self.chargebee = Chargebee(settings, self._budget, self.clock, self.telemetry)
        self.primer = Primer(settings, self.clock, self.telemetry)
        self.workers = Workers(self.database, self.clock, settings.lease_seconds, self.telemetry)
        self._intents = Intents(
            self.database, self.clock, settings.provider_timeout_seconds, read_only=settings.read_only
        )
        # Each uses what those before it have made.
        self._wire_billing(settings, self.database, self.clock)
        self._wire_checkout(settings, self.database, self.clock)
        self._wire_payments(settings, self.database, self.clock)
        self._wire_reversals(settings, self.database, self.clock)
        self._wire_renewals(settings, self.database, self.clock)
        self._wire_repairs(settings, self.database, self.clock)
        self._wire_monitoring(settings, self.database, self.clock)
        self._register_jobs()

    def _wire_billing(self, settings: Settings, database: Database, clock: Clock) -> None:
        chargebee, on_event = self.chargebee, partial(self.workers.wake, Queue.EVENTS)
        self.billing = Billing(database, chargebee, clock, read_only=settings.read_only)
        self.sweep_owners = partial(
            sweep_owners, database, chargebee, self.billing, settings.poll_settle_seconds
        )
        self.backfill = Backfill(database, chargebee, self.billing, clock)
        self.corrections = Corrections(database, chargebee, self.billing, clock, read_only=settings.read_only)
        self.poller = Poller(settings, database, self.locks, chargebee, clock, self.telemetry, on_event)

    def _wire_checkout(self, settings: Settings, database: Database, clock: Clock) -> None:
        chargebee, billing, telemetry = self.chargebee, self.billing, self.telemetry
        catalog = Catalog(database, chargebee, billing, clock, settings.offered_prices)
        subscriptions = Subscriptions(
            database, chargebee, billing, charges.is_under_way, settings.parked_after_days
        )
        quoter = Quoter(database, chargebee, catalog, Estimates(database, chargebee, clock), subscriptions)
        self._sessions = Sessions(database, self.primer, clock)
        opener = Opener(
            database,
            self.primer,
            quoter,
            self._sessions,
            charges.is_under_way,
            clock,
            telemetry,
            settings.checkouts_per_hour,
        )
        self.shop = Shop(catalog, opener, subscriptions)
        raiser = Raiser(database, chargebee, self._intents, clock)
        self._fulfiller = Fulfiller(database, billing, self._intents, raiser, subscriptions, clock, telemetry)

    def _wire_payments(self, settings: Settings, database: Database, clock: Clock) -> None:
        chargebee, primer, billing, locks = self.chargebee, self.primer, self.billing, self.locks
        intents, fulfiller, hooks = self._intents, self._fulfiller, SagaHooks(clock)
        self.fetcher = fetcher = Fetcher(database, primer, hooks, clock, settings.paid_status)
        self._verifier = verifier = Verifier(database, chargebee, fetcher, fulfiller)
        recorder = Recorder(database, chargebee, billing, intents, clock, self.telemetry)
        self._activator = activator = Activator(
            database, chargebee, billing, intents, clock, settings.parked_after_days
        )
        ender = Ender(database, billing, hooks, SagaHook(clock), clock)
        stuck = StuckPayments(database, primer, verifier, clock)
        self.saga = Saga(
            database, locks, intents, hooks, fulfiller, fetcher, verifier, recorder, activator, ender, stuck
        )
        self.collector = Collector(database, locks, chargebee, primer, billing, activator, fulfiller, clock)
        self.submissions = Submissions(database, primer, self.saga, self.collector, clock)
        self.sweep = Sweep(database, primer, clock)
        self.cutover = Cutover(database, chargebee, primer, fetcher, clock)
        self.watchdog = Watchdog(database, chargebee, billing, activator, clock)

    def _wire_reversals(self, settings: Settings, database: Database, clock: Clock) -> None:
        chargebee, billing, intents = self.chargebee, self.billing, self._intents
        refunds = ReturnRecorder(
            database,
            chargebee,
            billing,
            intents,
            clock,
            settings.chargebee_refund_reason,
            settings.chargebee_payout_reason,
        )
        undoer = Undoer(database, chargebee, billing, intents, clock)
        self.returns = Returns(database, self.locks, refunds, undoer, clock)
        self.recheck = Recheck(database, self.fetcher, clock, settings.rechecks_per_second)

    def _wire_renewals(self, settings: Settings, database: Database, clock: Clock) -> None:
        chargebee, primer, billing = self.chargebee, self.primer, self.billing
        cases = Cases(
            *(database, chargebee, primer, billing, self.fetcher, self._fulfiller),
            *(self._sessions, clock, settings.dunning_waits_days),
        )
        methods = Methods(database, primer)
        cancels = Cancellations(database, primer, self.fetcher, clock, read_only=settings.read_only)
        charger = Charger(database, primer, cancels, clock, self.telemetry)
        quitter = Quitter(database, chargebee, billing, cases, cancels=settings.dunning_cancels)
        self.dunning = Dunning(settings, database, cases, methods, charger, quitter, clock)
        self.renewal_survey = Survey(database, primer, cases, methods, clock, read_only=settings.read_only)
        self.approver = Approver(database, self.renewal_survey, clock)
        self.releaser = Releaser(database, self.renewal_survey, charger, clock)

    def _wire_repairs(self, settings: Settings, database: Database, clock: Clock) -> None:
        chargebee, primer, billing = self.chargebee, self.primer, self.billing
        saga, fetcher, verifier, watchdog = self.saga, self.fetcher, self._verifier, self.watchdog
        scopes = Scopes(database, chargebee, primer, fetcher, verifier)
        forecaster = Forecaster(database, saga, verifier)
        planner = Planner(database, billing, saga, forecaster, self._activator, clock, settings.start_from)
        self.recovery = Recovery(
            database, billing, saga, self.collector, self.returns, watchdog, scopes, planner, clock
        )
        self.disputes = Disputes(database, scopes, self.recovery, clock)
        staleness = Staleness(database, clock, settings.start_from)
        screener = partial(
            Screening, database, fetcher, Placer(database, verifier), watchdog, staleness, chargebee, primer
        )
        confirmer = Confirmer(database, chargebee, fetcher, planner, staleness)
        excesses = Excesses(database, chargebee, fetcher, verifier)
        self.reconciler = Reconciler(
            settings, database, chargebee, screener, scopes, confirmer, excesses, self.recovery, clock
        )
        self.attacher = Attacher(database, self.locks, scopes, verifier, self.recovery, clock)
        reader = Reader(
            database, chargebee, primer, fetcher, billing, scopes, planner, clock, settings.start_from
        )
        self.explainer = Explainer(settings, database, reader, self.renewal_survey, clock)

    def _wire_monitoring(self, settings: Settings, database: Database, clock: Clock) -> None:
        transports = (self.chargebee.transport, self.primer.transport)
        self.monitor = Monitor(settings, database, self._budget, transports, self.watchdog, clock)
        self.heartbeat = Heartbeat(
            database, self.workers, self.poller, transports, self.telemetry, clock, settings.lease_seconds
        )

    def _register_jobs(self) -> None:
        workers, interval = self.workers, self.settings.sweep_interval_seconds
        workers.register(
            APPLY_EVENT, EventApplier(self.database, self.chargebee, self.billing, self.clock).apply
        )
        workers.register(FOLLOW_CUSTOMER, self.billing.follow_customer)
        workers.register(kinds.ADVANCE_PAYMENT, self.saga.run_job)
        workers.register(kinds.COLLECT_INVOICE, self.collector.run_invoice_job)
        workers.register(kinds.ACTIVATE_SUBSCRIPTION, self.collector.run_activation_job)
        workers.register(kinds.CLOSE_CHECKOUT, self._sessions.close_one)
        workers.register(SETTLE_RETURNS, self.returns.run_job)
        workers.register(RENEW_INVOICE, self.dunning.renew)
        workers.register(BACKFILL, self.backfill.run_job)
        workers.register(CORRECT_WALLETS, self.corrections.run_job)
        workers.register(CORRECT_WALLET, self.corrections.run_user_job)
        workers.register(RECONCILE_ON_REQUEST, self.reconciler.run_on_request)
        workers.register_periodic(kinds.SWEEP, self.sweep.run, interval)
        workers.register_periodic(kinds.WATCHDOG, self._watch, interval)
        workers.register_periodic(kinds.SURVEY_PARKED, self.watchdog.survey, SURVEY_EVERY_SECONDS)
        workers.register_periodic(
            RECONCILE, self.reconciler.run_daily, RECONCILE_EVERY_SECONDS, RECONCILE_FIRST_IN_SECONDS
        )
        # Twice, as an invoice has to be polled before a sweep can see it.
        workers.register_periodic(SWEEP_RENEWALS, self.dunning.sweep, interval / 2)
        workers.register_periodic(COPY_CATALOG, self.shop.catalog.copy, COPY_CATALOG_EVERY_SECONDS)
        workers.register_periodic(SWEEP_OWNERS, self.sweep_owners, interval)
        workers.register_periodic(GRANT_SCHEDULED, self.billing.grant_scheduled, interval)
        workers.register_periodic(WATCH_RETURNS, self.returns.watch, interval)
        workers.register_periodic(RECHECK_PAYMENTS, self.recheck.run, interval)
        workers.register_periodic(
            EXPIRE_CREDITS, partial(expire_credits, self.database, self.clock), interval
        )
        retain = partial(delete_old_records, self.database, self.clock, self.settings.retention_days)
        workers.register_periodic(RETENTION, retain, RETENTION_EVERY_SECONDS)

    async def _watch(self) -> None:
        await self._release_writes()  # A read-only replica may have outlived our start.
        await self.watchdog.run()

    async def _release_writes(self) -> None:
        if not self.settings.read_only:
            await jobs.release_waiting_for(self.database, ReadOnly.MESSAGE, self.clock.now())

    async def __aenter__(self) -> "App":
        await self.database.__aenter__()
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.submissions.drain(0)
        await self.chargebee.transport.close()
        await self.primer.transport.close()
        await self.redis.aclose()
        await self.database.__aexit__()

    async def start(self) -> None:
        """`prepare`, unless that would fix a cut-over out of order."""
        await migrations.migrate(self.settings)
        may_write = not self.settings.read_only
        await self.prepare(
            has_old_system=await self.cutover.check_start(self.settings.start_from, may_write=may_write)
        )

    async def prepare(self, *, has_old_system: bool = False) -> None:
        """Migrate if the schema is behind, and fix the cut-over if this is the first start that may write."""
        await migrations.migrate(self.settings)
        await cursor.begin(self.database, self.settings.start_from, self.clock.now())
        if not self.settings.read_only:
            await self.corrections.schedule()
            await self.billing.cut_over(self.settings.start_from, has_old_system=has_old_system)
        await self._release_writes()

    def loops(self) -> dict[str, Callable[[], Awaitable[None]]]:
        return {
            "poller": self.poller.try_to_lead,
            "frozen_transactions": self.database.end_frozen_transactions,
            "heartbeat": self.heartbeat.run,
            "job_maintenance": self.workers.maintain,
            **{f"{queue}_queue": partial(self.workers.work, queue) for queue in Queue},
        }
