"""The console's routes."""

from functools import partial
from importlib.resources import files

from aiohttp import web

from paidup.console.access import HEADERS, Access
from paidup.console.pages import audit, customers, events, findings, jobs, overview, queues, renewals, runs
from paidup.console.render import url
from paidup.console.request import Console, ConsoleRequest, Page

_STATIC = {"console.css": "text/css", "console.js": "text/javascript", "icon.svg": "image/svg+xml"}

PAGES: dict[str, Page] = {
    "": overview.show,
    "search": customers.search,
    "wallet": customers.wallet,
    "payments": customers.payments,
    "renewals": renewals.show,
    "findings": findings.list_findings,
    "finding": findings.show,
    "runs": runs.list_runs,
    "run": runs.show,
    "queues": queues.show,
    "jobs": jobs.list_jobs,
    "job": jobs.show,
    "events": events.list_deliveries,
    "event": events.show,
    "audit": audit.show,
}
ACTIONS: dict[str, Page] = {
    "repair": customers.repair,
    "renewals/approve": renewals.approve,
    "renewals/release": renewals.release,
    "finding/close": findings.close,
    "finding/attach": findings.attach,
    "finding/settle": findings.settle,
    "runs/start": runs.start,
    "queues/change": queues.change,
    "jobs/preview": jobs.preview,
    "jobs/apply": jobs.apply,
    "job/edit": jobs.edit,
    "event/resend": events.resend,
    "events/dead": events.act_on_dead_letters,
}


def console_routes(console: Console) -> list[web.RouteDef]:
    """Without accounts there are no routes, so the console answers 404."""
    if not console.settings.console_accounts:
        return []
    access = Access(console)
    pages = {"sign-in": access.sign_in, **PAGES, "{anything:.*}": _not_found}
    actions = {"sign-in": access.sign_in, "sign-out": access.sign_out, **ACTIONS}
    return [
        *(_static(name, kind) for name, kind in _STATIC.items()),
        *(web.post(url(path), partial(access.serve, action)) for path, action in actions.items()),
        *(web.get(url(path), partial(access.serve, page)) for path, page in pages.items()),
    ]


def _static(name: str, kind: str) -> web.RouteDef:
    body = files("paidup.console").joinpath("static", name).read_bytes()

    async def serve(_: web.Request) -> web.Response:
        return web.Response(body=body, content_type=kind, headers=HEADERS | {"Cache-Control": "max-age=300"})

    return web.get(url(f"static/{name}"), serve)


async def _not_found(request: ConsoleRequest) -> web.Response:
    if not request.http.match_info["anything"]:
        return request.redirect()
    return request.page("problem", 404, words="There is no such page.")
