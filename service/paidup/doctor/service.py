"""Runs every check that can run, side by side, and then the probe if it is wanted."""

import asyncio
from contextlib import AsyncExitStack

from paidup.doctor import catalog, providers
from paidup.doctor.postgres import check_postgres
from paidup.doctor.probe import service as probe_service
from paidup.doctor.probe.service import probe
from paidup.doctor.providers import Clocks, check_renewals
from paidup.doctor.results import Diagnosis, Result, Verdict, attempt, redacted, skipped
from paidup.doctor.settings import check_issuer, check_settings, read
from paidup.infra.clock import Clock
from paidup.infra.locks import connect_redis, redis_errors_wait
from paidup.providers.budget import Gate, LocalPause, Priority, SharedBudget, spending
from paidup.providers.chargebee.client import Chargebee
from paidup.providers.primer.client import Primer

PATIENCE_SECONDS = 5.0
_REACH_REDIS = "Check PAIDUP_REDIS_URL, and that Redis is up, in reach, and takes scripts and writes."


async def examine(clock: Clock, *, with_probe: bool = False, seconds: float = PATIENCE_SECONDS) -> Diagnosis:
    """Reads the environment. Raises `ProbeRefused` before any write."""
    async with AsyncExitStack() as stack:
        examination = _Examination(stack, clock, seconds)
        configuration = examination.configuration
        if with_probe:
            probe_service.refuse_by_settings(configuration)
        postgres, chargebee, primer, issuer = await asyncio.gather(
            check_postgres(configuration, examination.clocks, seconds),
            examination.redis_and_chargebee(),
            examination.primer_and_renewals(),
            check_issuer(seconds),
        )
        checks = redacted(
            [
                check_settings(configuration),
                *postgres,
                *chargebee,
                *primer,
                *issuer,
                examination.clocks.check(),
            ]
        )
        if not with_probe:
            return Diagnosis(checks)
        probe_service.refuse_by_answers(configuration.settings, examination.contacts, checks)
        return Diagnosis(
            checks, redacted(await probe(examination.chargebee, examination.primer, configuration.settings))
        )


class _Examination:
    chargebee: Chargebee
    primer: Primer

    def __init__(self, stack: AsyncExitStack, clock: Clock, seconds: float) -> None:
        self.configuration = read()
        self.clocks = Clocks(clock)
        self.contacts: dict[str, providers.Contact] = {}
        self._settings = self.configuration.settings
        self._stack = stack
        self._clock = clock
        self._seconds = seconds
        # Without Redis, the doctor's few requests go outside the shared budget.
        self._budget: Gate = LocalPause()

    async def redis_and_chargebee(self) -> list[Result]:
        if why := self.configuration.lacks("redis_url"):
            return skipped(why, "redis") + await self._chargebee()
        return [await attempt("redis", self._redis(), self._seconds, _REACH_REDIS), *await self._chargebee()]

    async def _redis(self) -> Result:
        redis = connect_redis(self._settings.redis_url)
        self._stack.push_async_callback(redis.aclose)
        with redis_errors_wait():
            # The locks and the budget are scripts that write. This changes nothing, but a replica refuses it.
            await redis.eval("return redis.call('DEL', KEYS[1])", 1, "paidup:doctor:never-set")
        self._budget = SharedBudget(redis, self._settings.chargebee_requests_per_minute)
        return Result("redis", Verdict.OK, "Answers, and runs scripts")

    async def _chargebee(self) -> list[Result]:
        if why := self.configuration.lacks("chargebee_url", "chargebee_api_key"):
            return skipped(why.replace("URL", "SITE or _URL"), "chargebee", "catalog version", *catalog.NAMES)
        self.chargebee = Chargebee(self._settings, self._budget, self._clock)
        self._stack.push_async_callback(self.chargebee.transport.close)
        # Above background work, which would starve it during a backfill, and below payments.
        with spending(Priority.EVENTS):
            contact = await providers.contact(
                providers.CHARGEBEE, self.chargebee.transport, self.clocks, self._seconds
            )
            self.contacts["Chargebee"] = contact
            if contact.reply is None:
                return [contact.result, *skipped("Needs Chargebee", "catalog version", *catalog.NAMES)]
            version = providers.catalog_version(contact.reply)
            if version.verdict is Verdict.FAULT:
                return [contact.result, version, *skipped("Needs Product Catalog 2.0", *catalog.NAMES)]
            of_catalog = await catalog.check_catalog(self.chargebee, self.configuration, self._seconds)
        return [contact.result, version, *of_catalog]

    async def primer_and_renewals(self) -> list[Result]:
        if why := self.configuration.lacks("primer_url", "primer_api_key"):
            return [*skipped(why, "primer"), await check_renewals(self.configuration, None, self._seconds)]
        self.primer = Primer(self._settings, self._clock)
        self._stack.push_async_callback(self.primer.transport.close)
        contact = await providers.contact(providers.PRIMER, self.primer.transport, self.clocks, self._seconds)
        self.contacts["Primer"] = contact
        primer = self.primer if contact.reply else None
        return [contact.result, await check_renewals(self.configuration, primer, self._seconds)]
