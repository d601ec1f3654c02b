"""The queues and their settings."""

from aiohttp import web

from paidup.admin import jobs as job_admin
from paidup.console.render import url
from paidup.console.request import ConsoleRequest, required
from paidup.jobs import queues
from paidup.jobs.kinds import Queue


async def show(request: ConsoleRequest) -> web.Response:
    states = await queues.states(request.database, request.now)
    return request.page(
        "queues",
        queues=states,
        while_paused=job_admin.WHILE_PAUSED,
        most=(queues.MAX_WORKERS, queues.MAX_TIMEOUT_SECONDS),
    )


async def change(request: ConsoleRequest) -> web.Response:
    queue = required(request.choice("queue", Queue), "the queue")
    changes = {"max_workers": request.number("workers"), "timeout_seconds": request.number("timeout")}
    if request.text("do") in ("pause", "resume"):  # The form's limits may be hours old, so ignore them.
        changes = {"paused": request.text("do") == "pause"}
    after = await job_admin.change_queue(request.database, queue, request.operator(), request.now, **changes)
    limits = f"{after.max_workers} workers and a timeout of {after.timeout_seconds} s"
    return request.redirect(
        url("queues"), f"The {queue} queue is {'paused' if after.paused else 'open'}, with {limits}."
    )
