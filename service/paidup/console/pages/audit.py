from aiohttp import web

from paidup.console.request import PAGE_SIZE, ConsoleRequest
from paidup.infra import audit


async def show(visit: ConsoleRequest) -> web.Response:
    found = await audit.latest(
        visit.database,
        PAGE_SIZE + 1,
        user_id=visit.id("user"),
        subject=visit.id("subject"),
        before=visit.number("before"),
    )
    shown, older = visit.first_page(found, PAGE_SIZE)
    return visit.page("audit", entries=shown, older=older)
