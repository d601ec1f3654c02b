"""Giving a dead letter the right kind or id, and requeuing it, in one step."""

from dataclasses import dataclass, replace
from datetime import datetime

from paidup.infra import audit
from paidup.infra.audit import Operator
from paidup.infra.database import Database, Sql
from paidup.infra.errors import PaidupError
from paidup.infra.limits import id_problem
from paidup.invoices import mirror
from paidup.jobs import letters
from paidup.operations.jobs import listing, stakes
from paidup.operations.jobs.acting import EDIT, as_it_was
from paidup.operations.jobs.listing import JobState, ListedJob
from paidup.operations.jobs.meanings import EDITABLE, MEANINGS, Meaning
from paidup.operations.jobs.stakes import Stakes
from paidup.payments import intake
from paidup.payments.kinds import ADVANCE_PAYMENT, READ_WEBHOOK
from paidup.providers.chargebee.records import Invoice, Resource, Subscription

# A job finds out by itself that a payment or an event does not exist, and dies again. These would not.
_MIRRORED: dict[str | None, type[Resource]] = {"invoice": Invoice, "subscription": Subscription}


@dataclass(frozen=True)
class Edit:
    before: ListedJob
    kind: str
    subject: str
    # Of the job as it will be.
    stakes: Stakes


async def edit_and_requeue(
    database: Database, job_id: int, kind: str | None, subject: str, by: Operator | None, now: datetime
) -> Edit:
    """Without `by` it is only rehearsed. The job and the audit log both keep what it was."""
    async with database.transaction(commit=by is not None) as transaction:
        await letters.lock(transaction, [job_id])
        job = await listing.get(transaction, job_id)
        meaning = await _checked(transaction, job, kind or job.kind, subject)
        if (job.original_kind or job.kind) == READ_WEBHOOK.name:
            if meaning.kind != ADVANCE_PAYMENT:
                raise PaidupError(
                    f"A webhook is about a payment, so its kind must be {ADVANCE_PAYMENT.name}."
                )
            await intake.give_payment_to_webhook(transaction, job.original_subject or job.subject, subject)

        edited = replace(job, kind=meaning.kind.name, subject=subject)
        if by:
            await letters.edit(transaction, job_id, meaning.kind, subject)
            state = (
                JobState.WAITING if await letters.requeue(transaction, [job_id], [now]) else "already queued"
            )
            after = {"state": state, "kind": edited.kind, "subject": subject}
            await audit.record(transaction, by, EDIT, str(job_id), job.user_id, as_it_was(job), after, now)
        return Edit(job, edited.kind, subject, await stakes.of(transaction, [edited]))


async def _checked(sql: Sql, job: ListedJob, kind: str, subject: str) -> Meaning:
    if job.state is not JobState.DEAD:
        raise PaidupError(f"Job {job.id} is {job.state}. Only a dead letter can be edited.")
    if kind not in EDITABLE:
        raise PaidupError(f"Say what kind of job it should be: {', '.join(EDITABLE)}.")
    noun = MEANINGS[kind].subject_is
    if problem := id_problem(subject):
        raise PaidupError(f"The {noun}'s id {problem}.")
    if noun in _MIRRORED and await mirror.get(sql, _MIRRORED[noun], subject) is None:
        raise PaidupError(f"paidup has no {noun} {subject}. If Chargebee has, use `paidup replay`.")
    return MEANINGS[kind]
