from aiohttp import web

from paidup.admin import disputes as dispute_admin
from paidup.admin import findings as finding_admin
from paidup.admin import payments as payment_admin
from paidup.console.render import url
from paidup.console.request import PAGE_SIZE, ConsoleRequest, needed
from paidup.findings import repository as findings
from paidup.findings.kinds import FindingKind
from paidup.findings.repository import Filter, FindingState
from paidup.infra.errors import PaidupError
from paidup.payments.disputes import Outcome

_ON_THE_WRONG_INVOICE = (
    FindingKind.UNKNOWN_ORDER,
    FindingKind.CUSTOMER_MISMATCH,
    FindingKind.CURRENCY_MISMATCH,
    FindingKind.DUPLICATE_PAYMENT,
    FindingKind.PAYMENT_ON_VOID_INVOICE,
    FindingKind.SECOND_SUBSCRIPTION,
    FindingKind.CHECKOUT_NOT_FULFILLED,
)


async def list_findings(visit: ConsoleRequest) -> web.Response:
    state = None if visit.text("state") == "all" else visit.choice("state", FindingState) or FindingState.OPEN
    wanted = Filter(visit.choice("kind", FindingKind), visit.id("user"), state)
    page = await findings.page(visit.database, wanted, PAGE_SIZE, visit.number("before"))
    states, kinds = [*FindingState, "all"], sorted(FindingKind)
    return visit.page("findings", page=page, states=states, kinds=kinds, older=visit.older(page.next_before))


async def show(visit: ConsoleRequest) -> web.Response:
    finding, history = await finding_admin.with_history(
        visit.database, needed(visit.number("n"), "its number")
    )
    return visit.page("finding", finding=finding, history=history, attachable=_ON_THE_WRONG_INVOICE)


async def close(visit: ConsoleRequest) -> web.Response:
    number, state = needed(visit.number("n"), "its number"), visit.choice("state", FindingState)
    if state is not FindingState.RESOLVED and state is not FindingState.DISMISSED:
        raise PaidupError("A finding can be resolved or dismissed.")
    [change] = await finding_admin.close(visit.database, [number], state, visit.operator(), visit.now)
    return visit.go_to(url("finding", n=number), f"Finding {number} is {change.after}.")


async def attach(visit: ConsoleRequest) -> web.Response:
    number, invoice_id = needed(visit.number("n"), "its number"), needed(visit.id("invoice"), "the invoice")
    apply, by = visit.applies(), visit.repairer()
    done = await payment_admin.attach(visit.ctx, str(number), invoice_id, by, apply=apply)
    intro = (
        f"Payment {done.payment_id} goes to invoice {done.after.order_id}, of user {done.after.user_id}. "
        "Once recorded, it cannot be moved again."
    )
    return visit.page(
        "repair",
        action="finding/attach",
        reports=[done.report],
        applied=apply,
        intro=intro,
        warnings=done.warnings,
    )


async def settle(visit: ConsoleRequest) -> web.Response:
    payment_id, outcome = needed(visit.id("payment"), "the payment"), visit.choice("outcome", Outcome)
    if outcome is not Outcome.WON and outcome is not Outcome.LOST:
        raise PaidupError("A dispute is won or lost.")
    apply, by = visit.applies(), visit.repairer()
    report = await dispute_admin.settle(visit.ctx, payment_id, visit.id("dispute"), outcome, by, apply=apply)
    intro = f"The dispute of payment {payment_id} counts as {outcome}, unless Primer reports otherwise."
    return visit.page(
        "repair", action="finding/settle", reports=[report], applied=apply, intro=intro, warnings=[]
    )
