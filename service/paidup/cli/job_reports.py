"""Shows jobs, previews and queues to a person."""

from collections.abc import Sequence

from paidup.cli.finding_reports import audit_lines
from paidup.cli.text import moment, table
from paidup.infra.audit import AuditEntry
from paidup.jobs.queues import QueueState
from paidup.operations.jobs.acting import Applied, Preview
from paidup.operations.jobs.listing import JobsPage, ListedJob
from paidup.operations.jobs.meanings import MEANINGS
from paidup.operations.jobs.stakes import Stakes
from paidup.operations.monitoring.health import duration
from paidup.providers.currencies import show

SAMPLE_SIZE = 10


def _rows(jobs: Sequence[ListedJob]) -> list[str]:
    header = ("ID", "STATE", "KIND", "SUBJECT", "USER", "TRIES", "FAMILY", "REQUEUE", "WHEN (UTC)")
    rows = [
        (
            *(str(job.id), job.dead_reason or job.state, job.kind, job.subject, job.user_id or ""),
            *(str(job.attempts), job.error_family or "", job.requeue or ""),
            moment(job.finished_at or job.run_at),
        )
        for job in jobs
    ]
    return table([header, *rows])


def page_lines(page: JobsPage, what: str) -> list[str]:
    if not page.jobs:
        return [f"No {what} on this page, of {page.total:,}." if page.total else f"No {what}."]
    more = f" For older ones, add --before {page.next_before}." if page.next_before else ""
    count = f"{len(page.jobs):,} of {page.total:,} {what}.{more}"
    return [*_rows(page.jobs), "", f"{count} `paidup jobs show ID` has the error and what is at stake."]


def job_lines(job: ListedJob, stakes: Stakes, history: Sequence[AuditEntry]) -> list[str]:
    facts = {
        "does": MEANINGS[job.kind].does if job.kind in MEANINGS else None,
        "queue": job.queue,
        "user": job.user_id,
        "edited from": job.original_kind and f"{job.original_kind} {job.original_subject}",
        "made": f"{moment(job.created_at)} UTC",
        "ended" if job.finished_at else "due": f"{moment(job.finished_at or job.run_at)} UTC",
        "attempts": str(job.attempts),
        "reason": job.dead_reason,
        "error family": job.error_family,
        "error": job.last_error,
        "requeue": job.requeue and f"{job.requeue}. {job.advice}",
    }
    lines = [f"Job {job.id}: {job.kind} {job.subject} ({job.state})"]
    lines += table([(f"  {name}", value) for name, value in facts.items() if value])
    if job.subject:
        lines += ["", *stakes_lines(stakes)]
    return lines + (["", "History", *(f"  {line}" for line in audit_lines(history))] if history else [])


def stakes_lines(stakes: Stakes) -> list[str]:
    money = ", ".join(show(amount, currency) for currency, amount in stakes.money.items())
    rows = [
        ("  money", money or "none that is known"),
        ("  credits", f"{stakes.credits:,}, of which {stakes.credits_not_granted:,} are not granted yet"),
    ]
    if stakes.unknown:
        rows.append(("  not valued", f"{stakes.unknown:,} of the jobs, so there may be more"))
    sent = [f"{it.action}: {it.done} done, {it.unconfirmed} may have happened" for it in stakes.writes]
    rows += [("  sent to Chargebee", words) for words in sent or ["nothing"]]
    return ["At stake", *table(rows)]


def preview_lines(preview: Preview) -> list[str]:
    count = len(preview.jobs)
    lines = [f"Matching: {preview.matching:,}. This would {preview.action} {count:,}."]
    lines += [f"Left out, {count:,}: {why}" for why, count in preview.left_out.items()]
    if preview.jobs:
        more = [f"and {count - SAMPLE_SIZE:,} more; --json lists them"] if count > SAMPLE_SIZE else []
        lines += ["", *_rows(preview.jobs[:SAMPLE_SIZE]), *more, "", *stakes_lines(preview.stakes)]
    return lines + [f"Warning, for {count:,}: {words}" for words, count in preview.warnings.items()]


def applied_lines(applied: Applied) -> list[str]:
    lines = [f"{applied.action.as_done} {len(applied.ids):,}."]
    if applied.released_by:
        lines.append(f"The last is due at {moment(applied.released_by)} UTC.")
    if applied.skipped:
        lines.append(
            f"Left alone, as they changed after the preview: {', '.join(map(str, applied.skipped))}."
        )
    return lines


def queue_lines(queues: Sequence[QueueState]) -> list[str]:
    header = ("QUEUE", "STATE", "LAG", "RUNNING", "DUE", "SCHEDULED", "DEAD", "TIMEOUT")
    rows = [
        (
            *(it.name, "PAUSED" if it.paused else "open", duration(it.lag_seconds)),
            *(f"{it.running} of {it.max_workers}", f"{it.due:,}", f"{it.scheduled:,}", f"{it.dead:,}"),
            f"{it.timeout_seconds} s",
        )
        for it in queues
    ]
    return table([header, *rows])
