"""What each kind of job is for, and whether a dead letter can be requeued."""

from dataclasses import dataclass
from enum import StrEnum

from paidup.billing.accounts import FOLLOW_CUSTOMER
from paidup.billing.backfill import BACKFILL
from paidup.billing.events import APPLY_EVENT
from paidup.billing.owner_sweep import SWEEP_OWNERS
from paidup.billing.service import GRANT_SCHEDULED
from paidup.checkout.catalog import COPY_CATALOG
from paidup.infra.errors import ErrorFamily
from paidup.infra.limits import is_id
from paidup.jobs.store import DeadReason, Kind
from paidup.operations.corrections import CORRECT_WALLET, CORRECT_WALLETS
from paidup.operations.reconciling import RECONCILE
from paidup.operations.retention import RETENTION
from paidup.operations.runs import RECONCILE_ON_REQUEST
from paidup.payments import kinds
from paidup.renewals.kinds import RENEW_INVOICE, SWEEP_RENEWALS
from paidup.reversals.kinds import RECHECK_PAYMENTS, SETTLE_RETURNS, WATCH_RETURNS
from paidup.wallet.expiry import EXPIRE_CREDITS


@dataclass(frozen=True)
class Meaning:
    kind: Kind
    does: str
    # What its subject is the id of. None if it has no such subject, and so cannot be made by hand.
    subject_is: str | None = None


MEANINGS = {
    meaning.kind.name: meaning
    for meaning in (
        Meaning(
            kinds.ADVANCE_PAYMENT, "Records a payment, grants its credits and starts its plan", "payment"
        ),
        Meaning(kinds.CLOSE_CHECKOUT, "Closes the Primer session of a checkout that is paid or replaced"),
        Meaning(kinds.COLLECT_INVOICE, "Finds an invoice's payments, and credits it if paid", "invoice"),
        Meaning(kinds.ACTIVATE_SUBSCRIPTION, "Starts a subscription that is paid but parked", "subscription"),
        Meaning(SETTLE_RETURNS, "Records an invoice's refunds and chargebacks in Chargebee", "invoice"),
        Meaning(RENEW_INVOICE, "Charges a renewal when that is due, and learns the outcome", "invoice"),
        Meaning(APPLY_EVENT, "Applies a change made in Chargebee to the wallets", "event"),
        Meaning(FOLLOW_CUSTOMER, "Moves a wallet if its customer has been merged into another", "user"),
        Meaning(BACKFILL, "Copies Chargebee's lists into the mirror", "backfill"),
        Meaning(CORRECT_WALLETS, "Corrects the wallets that schema 0005's rules left wrong", "upgrade"),
        Meaning(CORRECT_WALLET, "Corrects a wallet that schema 0005's rules left wrong", "user"),
        Meaning(RECONCILE_ON_REQUEST, "Runs a reconciliation that was asked for in the console", "run"),
        Meaning(kinds.READ_WEBHOOK, "Stands for a webhook that names no payment"),
        Meaning(kinds.SWEEP, "Finds payments whose webhook never came"),
        Meaning(kinds.WATCHDOG, "Finds paid subscriptions that are parked, and abandoned payments"),
        Meaning(kinds.SURVEY_PARKED, "Asks Chargebee for paid subscriptions that are parked"),
        Meaning(RECONCILE, "Runs the daily reconciliation"),
        Meaning(SWEEP_RENEWALS, "Finds renewals that are new, have changed or are due"),
        Meaning(COPY_CATALOG, "Copies Chargebee's items and prices, for ListProducts"),
        Meaning(WATCH_RETURNS, "Finds refunds that Chargebee has not been told of"),
        Meaning(RECHECK_PAYMENTS, "Looks for refunds whose webhook never came"),
        Meaning(SWEEP_OWNERS, "Looks for customers that have been merged"),
        Meaning(GRANT_SCHEDULED, "Grants the monthly credits that have come due"),
        Meaning(EXPIRE_CREDITS, "Posts the expiries that are due"),
        Meaning(RETENTION, "Deletes finished jobs and old records of webhooks"),
    )
}
# The kinds whose subject is an id of a provider's.
EDITABLE = [
    name for name, it in MEANINGS.items() if it.subject_is not in (None, "backfill", "upgrade", "run")
]


class Requeue(StrEnum):
    """No requeue can double money, as every kind reads before it writes. This is about all else."""

    SAFE = "safe"
    FIX_FIRST = "fix_first"
    UNSAFE = "unsafe"
    IMPOSSIBLE = "impossible"


@dataclass(frozen=True)
class Advice:
    requeue: Requeue
    words: str


_BY_REASON: dict[str, Advice] = {
    DeadReason.FATAL: Advice(Requeue.FIX_FIRST, "It will fail again until its cause is fixed."),
    DeadReason.THROTTLED: Advice(Requeue.SAFE, "Requeue it once the provider accepts it again."),
    DeadReason.TIMEOUT: Advice(Requeue.SAFE, "Requeue it. If its work is slow, raise the queue's timeout."),
    DeadReason.MAX_RETRIES_EXCEEDED: Advice(Requeue.SAFE, "Requeue it. It reads before it writes again."),
    DeadReason.CANCELLED: Advice(Requeue.SAFE, "Requeue it, if the reason for cancelling it has passed."),
    DeadReason.ZOMBIE: Advice(
        Requeue.UNSAFE, "It may be what kills its worker. Requeue it alone, and watch."
    ),
}


def advice_for(kind: str, subject: str, reason: str, family: str | None) -> Advice:
    meaning = MEANINGS.get(kind)
    if meaning is None or family == ErrorFamily.UNKNOWN_KIND:
        return Advice(Requeue.FIX_FIRST, "Requeue it once every replica runs a release that knows its kind.")
    if meaning.subject_is is None or not is_id(subject) or subject.startswith("sha256:"):
        return Advice(
            Requeue.IMPOSSIBLE, "It names nothing to work on. Edit it to the right id, or purge it."
        )
    if family == ErrorFamily.BUG:
        return Advice(Requeue.FIX_FIRST, "This is a defect in paidup; the log has its traceback.")
    return _BY_REASON.get(reason, _BY_REASON[DeadReason.FATAL])
