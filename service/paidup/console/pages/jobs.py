from datetime import time

from aiohttp import web

from paidup.admin import jobs as job_admin
from paidup.admin.jobs import Action
from paidup.console.render import url
from paidup.console.request import PAGE_SIZE, ConsoleRequest, needed
from paidup.infra.errors import ErrorFamily
from paidup.jobs.kinds import KINDS, Queue
from paidup.jobs.repository import DeadReason
from paidup.reports import jobs as job_reports
from paidup.reports.jobs import EDITABLE, Filter, JobState

_CHOICES = {
    "state": [JobState.DEAD, JobState.WAITING, JobState.RUNNING, JobState.DONE],
    "queue": list(Queue),
    "kind": sorted(KINDS),
    "dead_reason": list(DeadReason),
    "family": list(ErrorFamily),
}


def _filter_of(visit: ConsoleRequest) -> Filter:
    job_id = visit.number("n")
    return Filter(
        [job_id] if job_id is not None else [],
        [visit.choice("state", JobState) or JobState.DEAD],
        visit.choice("queue", Queue),
        visit.id("kind"),
        visit.choice("dead_reason", DeadReason),
        visit.choice("family", ErrorFamily),
        visit.id("user"),
        visit.moment("since", time.min),
        visit.moment("until", time.max),
    )


async def list_jobs(visit: ConsoleRequest) -> web.Response:
    wanted = _filter_of(visit)
    page = await job_reports.page(visit.database, wanted, PAGE_SIZE, visit.number("before"))
    return visit.page(
        "jobs",
        page=page,
        state=wanted.states[0],
        choices=_CHOICES,
        batch=(job_admin.DEFAULT_BATCH, job_admin.MAX_BATCH),
        older=visit.older(page.next_before),
    )


async def show(visit: ConsoleRequest) -> web.Response:
    job = await job_reports.get(visit.database, needed(visit.number("n"), "the job's id"))
    return visit.page(
        "job",
        job=job,
        meaning=KINDS.get(job.kind),
        editable=EDITABLE,
        stakes=await job_reports.stakes_of(visit.database, [job]),
        history=await job_admin.history_of(visit.database, job.id),
    )


async def preview(visit: ConsoleRequest) -> web.Response:
    action, limit = needed(visit.choice("action", Action), "the action"), visit.number("limit")
    limit = job_admin.DEFAULT_BATCH if limit is None else limit
    shown = await job_admin.preview(visit.database, action, _filter_of(visit), limit, visit.now)
    return visit.page("preview", preview=shown, pace=(job_admin.DEFAULT_PER_SECOND, job_admin.MAX_PER_SECOND))


async def apply(visit: ConsoleRequest) -> web.Response:
    action, per_second = needed(visit.choice("action", Action), "the action"), visit.number("per_second")
    applied = await job_admin.apply(
        visit.database,
        action,
        needed(visit.number("preview"), "the preview"),
        visit.operator(),
        visit.now,
        per_second=job_admin.DEFAULT_PER_SECOND if per_second is None else per_second,
        confirmation=visit.text("confirm"),
    )
    notice = f"{action.as_done} {len(applied.ids):,}."
    if applied.skipped:
        notice += f" Left alone, as they changed after the preview: {len(applied.skipped):,}."
    return visit.go_to(url("jobs"), notice)


async def edit(visit: ConsoleRequest) -> web.Response:
    job_id = needed(visit.number("n"), "the job's id")
    done = await job_admin.edit_and_requeue(
        visit.database, job_id, visit.id("kind"), visit.text("subject"), visit.operator(), visit.now
    )
    return visit.go_to(url("jobs"), f"Requeued job {job_id} as {done.kind}.")
