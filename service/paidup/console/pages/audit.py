from aiohttp import web

from paidup.console.visit import PAGE_SIZE, Visit
from paidup.infra import audit


async def show(visit: Visit) -> web.Response:
    found = await audit.latest(
        visit.database,
        PAGE_SIZE + 1,
        user_id=visit.id("user"),
        subject=visit.id("subject"),
        before=visit.number("before"),
    )
    shown, older = visit.first_page(found, PAGE_SIZE)
    return visit.page("audit", entries=shown, older=older)
