from datetime import timedelta

from aiohttp import web

from paidup.console.render import url
from paidup.console.request import PAGE_SIZE, ConsoleRequest, needed
from paidup.infra.errors import PaidupError
from paidup.reconciliation import runs
from paidup.reconciliation.model import Request

MAX_DAYS = 366


async def list_runs(visit: ConsoleRequest) -> web.Response:
    found = await runs.latest(visit.database, PAGE_SIZE + 1, visit.number("before"))
    shown, older = visit.first_page(found, PAGE_SIZE)
    return visit.page("runs", runs=shown, older=older, max_days=MAX_DAYS)


async def show(visit: ConsoleRequest) -> web.Response:
    run, gaps = await runs.get(visit.database, needed(visit.number("n"), "its number"))
    start = visit.number("before") or 0
    older = visit.older(len(gaps) > start + PAGE_SIZE and start + PAGE_SIZE)
    return visit.page("run", run=run, gaps=gaps[start : start + PAGE_SIZE], kept=len(gaps), older=older)


async def start(visit: ConsoleRequest) -> web.Response:
    days = visit.number("days") or 0
    if not 1 <= days <= MAX_DAYS:
        raise PaidupError(f"A run covers 1 to {MAX_DAYS} days.")
    since, grace = visit.now - timedelta(days=days), visit.console.settings.poll_settle_seconds
    request = Request(since, visit.now, visit.id("user"), bool(visit.text("deep")), grace)
    run_id = await runs.ask_for(visit.database, request, visit.operator(), visit.applies(), visit.now)
    return visit.go_to(url("run", n=run_id))
