"""The retry policy: when a failed job runs again, or becomes a dead letter. No I/O."""

import random
from dataclasses import dataclass, replace

from paidup.infra.errors import ErrorFamily, Fatal, RetryLater, describe, family_of
from paidup.jobs.repository import DeadReason

MAX_ATTEMPTS = 20
# Consecutive runs that timed out or lost their worker. Few, as each costs a whole timeout or a replica.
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
    used: Attempts
    delay: float
    error: str | None = None
    family: ErrorFamily | None = None
    dead_reason: DeadReason | None = None

    def for_periodic_job(self, every_seconds: float) -> "Retry":
        """A periodic job never dies, as nothing would replace it, and waits at most its interval."""
        if self.used.attempts == 0:
            return self
        used = replace(self.used, attempts=min(self.used.attempts, MAX_ATTEMPTS))
        return replace(self, used=used, delay=min(self.delay, every_seconds), dead_reason=None)


def after_error(used: Attempts, error: Exception) -> Retry:
    if isinstance(error, RetryLater):
        return _after_wait(used, error)
    reason = None
    if isinstance(error, Fatal):
        reason = DeadReason.FATAL
    elif used.attempts + 1 >= MAX_ATTEMPTS:
        reason = DeadReason.MAX_RETRIES_EXCEEDED
    return Retry(Attempts(used.attempts + 1), _backoff(used), describe(error), family_of(error), reason)


def after_timeout(used: Attempts, seconds: float) -> Retry:
    error = f"it ran for longer than its queue's timeout of {seconds:g} s"
    return _after_overrun(used, _backoff(used), error, ErrorFamily.TIMEOUT, DeadReason.TIMEOUT)


def after_worker_lost(used: Attempts, lease_seconds: float) -> Retry:
    # Jitter, so that the jobs that died with a worker do not run again beside the job that killed it.
    delay = random.uniform(0, 3 * lease_seconds * used.overruns)
    error = "its worker stopped answering"
    return _after_overrun(used, delay, error, ErrorFamily.WORKER_LOST, DeadReason.ZOMBIE)


def _after_overrun(
    used: Attempts, delay: float, error: str, family: ErrorFamily, reason: DeadReason
) -> Retry:
    used = Attempts(used.attempts + 1, used.overruns + 1)
    is_last = used.overruns >= MAX_OVERRUNS or used.attempts >= MAX_ATTEMPTS
    return Retry(used, delay, error, family, reason if is_last else None)


def _after_wait(used: Attempts, error: RetryLater) -> Retry:
    """Waiting uses no attempt. Only time in which a provider throttles this job alone counts against it."""
    delay, throttled, reason = error.retry_in * random.uniform(1, 1.25), used.throttled_seconds, None
    if error.is_singled_out:
        # Each refusal pauses all other work too, so the job backs off.
        delay = max(delay, min(MAX_BACKOFF_SECONDS, throttled / 4))
        reason = DeadReason.THROTTLED if throttled >= MAX_THROTTLED_SECONDS else None
        throttled += delay
    elif error.family is ErrorFamily.WAITING:
        throttled = 0  # The provider has stopped throttling it.
    used = Attempts(used.attempts + (reason is not None), 0, throttled)
    return Retry(used, delay, describe(error), error.family, reason)


def _backoff(used: Attempts) -> float:
    return float(min(MAX_BACKOFF_SECONDS, 0.5 * 2**used.attempts) * random.uniform(0.75, 1))
