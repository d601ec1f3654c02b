"""What follows a run that did not finish: another try, or a dead letter. No I/O."""

import random
from dataclasses import dataclass, replace

from paidup.infra.errors import ErrorFamily, Fatal, RetryLater, describe, family_of
from paidup.jobs.repository import DeadReason

MAX_ATTEMPTS = 20
# Runs in a row that never came back. Fewer, as each costs a whole timeout, or a replica.
MAX_OVERRUNS = 5
MAX_THROTTLED_SECONDS = 3 * 3600
MAX_BACKOFF_SECONDS = 300


@dataclass(frozen=True)
class Attempts:
    """What a job has used up."""

    attempts: int = 0
    overruns: int = 0
    throttled_seconds: float = 0


@dataclass(frozen=True)
class Retry:
    wear: Attempts
    delay: float
    error: str | None = None
    family: ErrorFamily | None = None
    dead_reason: DeadReason | None = None

    def for_a_periodic_job(self, every_seconds: float) -> "Retry":
        """It never dies, as nothing would take its place, and backs off no further than its interval."""
        if self.wear.attempts == 0:
            return self
        wear = replace(self.wear, attempts=min(self.wear.attempts, MAX_ATTEMPTS))
        return replace(self, wear=wear, delay=min(self.delay, every_seconds), dead_reason=None)


def after_error(wear: Attempts, error: Exception) -> Retry:
    if isinstance(error, RetryLater):
        return _after_a_wait(wear, error)
    reason = None
    if isinstance(error, Fatal):
        reason = DeadReason.FATAL
    elif wear.attempts + 1 >= MAX_ATTEMPTS:
        reason = DeadReason.MAX_RETRIES_EXCEEDED
    return Retry(Attempts(wear.attempts + 1), _backoff(wear), describe(error), family_of(error), reason)


def after_timeout(wear: Attempts, seconds: float) -> Retry:
    error = f"it ran for longer than its queue's timeout of {seconds:g} s"
    return _after_an_overrun(wear, _backoff(wear), error, ErrorFamily.TIMEOUT, DeadReason.TIMEOUT)


def after_losing_its_worker(wear: Attempts, lease_seconds: float) -> Retry:
    # Scattered, so that jobs which died beside one that kills its worker do not keep running beside it.
    delay = random.uniform(0, 3 * lease_seconds * wear.overruns)
    error = "its worker stopped answering"
    return _after_an_overrun(wear, delay, error, ErrorFamily.WORKER_LOST, DeadReason.ZOMBIE)


def _after_an_overrun(
    wear: Attempts, delay: float, error: str, family: ErrorFamily, reason: DeadReason
) -> Retry:
    wear = Attempts(wear.attempts + 1, wear.overruns + 1)
    is_last = wear.overruns >= MAX_OVERRUNS or wear.attempts >= MAX_ATTEMPTS
    return Retry(wear, delay, error, family, reason if is_last else None)


def _after_a_wait(wear: Attempts, error: RetryLater) -> Retry:
    """Waiting uses no attempt. Only the time that a provider refuses this job alone is added up."""
    delay, throttled, reason = error.retry_in * random.uniform(1, 1.25), wear.throttled_seconds, None
    if error.is_singled_out:
        # Each refusal pauses all other work too, so it asks less and less often.
        delay = max(delay, min(MAX_BACKOFF_SECONDS, throttled / 4))
        reason = DeadReason.THROTTLED if throttled >= MAX_THROTTLED_SECONDS else None
        throttled += delay
    elif error.family is ErrorFamily.WAITING:
        throttled = 0  # It got through.
    wear = Attempts(wear.attempts + (reason is not None), 0, throttled)
    return Retry(wear, delay, describe(error), error.family, reason)


def _backoff(wear: Attempts) -> float:
    return float(min(MAX_BACKOFF_SECONDS, 0.5 * 2**wear.attempts) * random.uniform(0.75, 1))
