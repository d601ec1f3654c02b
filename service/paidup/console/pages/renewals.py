from aiohttp import web

from paidup.admin import renewals as renewal_admin
from paidup.console.render import url
from paidup.console.request import PAGE_SIZE, ConsoleRequest, needed
from paidup.dunning.policy import Status
from paidup.reports import renewals as renewal_reports
from paidup.reports.renewals import MAX_LISTED, Wanted

DAYS_AHEAD = 31


async def show(visit: ConsoleRequest) -> web.Response:
    status = visit.choice("status", Status)
    wanted = Wanted(PAGE_SIZE, visit.id("user"), [status] if status else [])
    return visit.page(
        "renewals",
        unpaid=await renewal_reports.unpaid(visit.ctx, wanted),
        # A replica that serves must not spend a second on adding up estimates.
        coming=None if status else await renewal_reports.coming(visit.ctx, wanted, DAYS_AHEAD, MAX_LISTED),
        statuses=[it for it in Status if it is not Status.CLOSED],
    )


async def approve(visit: ConsoleRequest) -> web.Response:
    """The preview's form names its invoices, so that only what was shown is approved."""
    apply, by, status = visit.applies(), visit.repairer(), visit.choice("status", Status)
    named = [found for place in range(PAGE_SIZE) if (found := visit.id(f"invoice-{place}"))]
    wanted = Wanted(PAGE_SIZE, visit.id("user"), [status] if status else [])
    which = needed(named or None, "the invoices") if apply else named or wanted
    approval = await renewal_admin.approve(visit.ctx, which, by, apply=apply)
    if apply:
        skipped = f" Left alone, as they had just changed: {len(approval.skipped)}." * bool(approval.skipped)
        return visit.go_to(url("renewals"), f"Approved: {len(approval.prospects)}.{skipped}")
    shown = {f"invoice-{place}": it.invoice_id for place, it in enumerate(approval.prospects)}
    return visit.page("approve", approval=approval, shown=shown)


async def release(visit: ConsoleRequest) -> web.Response:
    invoice_id, apply, by = needed(visit.id("invoice"), "the invoice"), visit.applies(), visit.repairer()
    done = await renewal_admin.release(
        visit.ctx, invoice_id, by, apply=apply, even_if_received=bool(visit.text("even_if_received"))
    )
    if apply:
        notice = (
            "Primer has its payment after all, and paidup follows that." if done.payment_id else "Released."
        )
        return visit.go_to(url("renewals"), notice)
    return visit.page("release", release=done)
