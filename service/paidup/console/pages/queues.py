from aiohttp import web

from paidup.admin import jobs as job_admin
from paidup.console.render import url
from paidup.console.request import ConsoleRequest, needed
from paidup.jobs import queues
from paidup.jobs.kinds import Queue


async def show(visit: ConsoleRequest) -> web.Response:
    states = await queues.states(visit.database, visit.now)
    return visit.page(
        "queues",
        queues=states,
        while_paused=job_admin.WHILE_PAUSED,
        most=(queues.MAX_WORKERS, queues.MAX_TIMEOUT_SECONDS),
    )


async def change(visit: ConsoleRequest) -> web.Response:
    queue = needed(visit.choice("queue", Queue), "the queue")
    changes = {"max_workers": visit.number("workers"), "timeout_seconds": visit.number("timeout")}
    if visit.text("do") in ("pause", "resume"):  # The limits beside those buttons may be hours old.
        changes = {"paused": visit.text("do") == "pause"}
    after = await job_admin.change_queue(visit.database, queue, visit.operator(), visit.now, **changes)
    limits = f"{after.max_workers} workers and a timeout of {after.timeout_seconds} s"
    return visit.go_to(
        url("queues"), f"The {queue} queue is {'paused' if after.paused else 'open'}, with {limits}."
    )
