from aiohttp import web

from paidup.console.request import PAGE_SIZE, ConsoleRequest, needed
from paidup.explain import service as explain_service
from paidup.findings import repository as findings
from paidup.findings.repository import Filter, FindingState
from paidup.payments.model import State
from paidup.reconciliation import repair as repairs
from paidup.reports import customers as customer_reports
from paidup.reports import renewals as renewal_reports
from paidup.reports.renewals import Wanted
from paidup.reports.usage import read_entries, read_usage

LATEST_CHECKOUTS = 10


async def search(visit: ConsoleRequest) -> web.Response:
    any_id = visit.id("id")
    return visit.page("search", answer=await explain_service.explain(visit.ctx, any_id) if any_id else None)


async def wallet(visit: ConsoleRequest) -> web.Response:
    database, user_id = visit.database, needed(visit.id("user"), "a user's id")
    entries, has_more = await read_entries(database, user_id, PAGE_SIZE, visit.number("before"))
    return visit.page(
        "wallet",
        user_id=user_id,
        usage=await read_usage(database, user_id, visit.now),
        lots=await customer_reports.spendable_lots(database, user_id, visit.now),
        findings=await findings.page(database, Filter(None, user_id, FindingState.OPEN), PAGE_SIZE),
        unpaid=await renewal_reports.unpaid(visit.ctx, Wanted(PAGE_SIZE, user_id)),
        checkouts=await customer_reports.checkouts_of(database, user_id, visit.now, LATEST_CHECKOUTS),
        entries=entries,
        older=visit.older(has_more and entries[-1].id),
    )


async def payments(visit: ConsoleRequest) -> web.Response:
    found = await customer_reports.payments(
        visit.database,
        PAGE_SIZE + 1,
        state=visit.choice("state", State),
        user_id=visit.id("user"),
        before=visit.id("before"),
    )
    shown, older = visit.first_page(found, PAGE_SIZE)
    return visit.page("payments", payments=shown, states=list(State), older=older)


async def repair(visit: ConsoleRequest) -> web.Response:
    any_id, apply = needed(visit.id("id"), "an id"), visit.applies()
    by = visit.repairer()
    if visit.text("kind") == "user":
        reports = [await repairs.repair_user(visit.ctx, any_id, apply=apply, by=by)]
    else:
        reports = await repairs.replay(visit.ctx, any_id, apply=apply, by=by)
    return visit.page("repair", action="repair", reports=reports, applied=apply, intro=None, warnings=[])
