"""`paidup renewals`."""

from dataclasses import asdict
from typing import Annotated

import typer

from paidup.app import App
from paidup.cli import renewal_reports
from paidup.cli.options import (
    PAGE_SIZE,
    Apply,
    Json,
    OperatorName,
    User,
    Why,
    checked_id,
    flag,
    id_or_none,
    operator_of,
    refuse_options_before_the_command,
)
from paidup.cli.running import ALL_WELL, COULD_NOT_RUN, LEFT_TO_LOOK_AT, print_json, with_app
from paidup.cli.text import say
from paidup.infra.audit import Operator
from paidup.operations.recovery import SERVICE
from paidup.operations.renewals.prospects import APPROVABLE
from paidup.operations.renewals.survey import MAX_LISTED, Coming, Unpaid, Wanted
from paidup.renewals.outlook import Status

renewals = typer.Typer(name="renewals")

Limit = Annotated[
    int, typer.Option("--limit", min=1, max=MAX_LISTED, help="At most this many, oldest first.")
]
OnlyStatus = Annotated[
    Status | None,
    typer.Option("--status", metavar="STATUS", case_sensitive=False, help="Only invoices with this status."),
]


@renewals.callback(invoke_without_command=True, help="Show who would be charged, or approve or release one.")
@renewals.command("list")
def list_renewals(
    context: typer.Context,
    user: User = None,
    status: OnlyStatus = None,
    days: Annotated[
        int, typer.Option(min=0, max=3660, help="Also what renews within this many days; 0 for nothing.")
    ] = 31,
    limit: Limit = PAGE_SIZE,
    as_json: Json = False,
) -> None:
    """Show who would be charged, how much and when, whether renewals are on or off. Changes nothing.

    Exit status 1 if an invoice waits for an operator.
    """
    if context.invoked_subcommand:
        return refuse_options_before_the_command(context)
    if status is Status.CLOSED:
        raise typer.BadParameter("only unpaid invoices are listed", param_hint="--status")
    wanted = Wanted(limit, id_or_none(user), [status] if status else [])

    async def work(app: App) -> tuple[Unpaid, Coming | None]:
        survey = app.renewal_survey
        return await survey.unpaid(wanted), await survey.coming(wanted, days) if days and not status else None

    unpaid, coming = with_app(work, writes=False)
    is_complete = not (unpaid.problems or (coming and coming.problems))
    if as_json:
        print_json({"complete": is_complete, "unpaid": unpaid, "upcoming": coming})
    else:
        say(renewal_reports.survey_lines(unpaid, coming))
    raise typer.Exit(
        COULD_NOT_RUN if not is_complete else LEFT_TO_LOOK_AT if unpaid.needs_a_person else ALL_WELL
    )


@renewals.command()
def approve(
    invoices: Annotated[list[str] | None, typer.Argument(metavar="[INVOICE]...", help="Invoice ids.")] = None,
    everything: Annotated[bool, flag("--all", help="Every one that is needs_approval or exhausted.")] = False,
    user: User = None,
    status: OnlyStatus = None,
    limit: Limit = MAX_LISTED,
    apply: Apply = False,
    reason: Why = "",
    operator: OperatorName = None,
    as_json: Json = False,
) -> None:
    """Let the service CHARGE invoices that wait for approval, or whose retries have run out."""
    if bool(invoices) == everything:
        raise typer.BadParameter("give invoice ids, or --all")
    if invoices and (user is not None or status or limit != MAX_LISTED):
        raise typer.BadParameter("--user, --status and --limit go with --all")
    if status and status not in APPROVABLE:
        raise typer.BadParameter(f"give {' or '.join(APPROVABLE)}", param_hint="--status")
    by, named = _acting(operator, reason, apply), list(dict.fromkeys(map(checked_id, invoices or ())))
    which = named or Wanted(limit, id_or_none(user), [status] if status else [])
    done = with_app(lambda app: app.approver.approve(which, by, apply=apply), writes=apply)
    if as_json:
        print_json({"applied": apply, **asdict(done), "to_charge": done.to_charge})
    else:
        say(renewal_reports.approval_lines(done, apply))
    is_left = done.skipped or done.left or (done.prospects and not apply)
    raise typer.Exit(LEFT_TO_LOOK_AT if is_left else ALL_WELL)


@renewals.command()
def release(
    invoice: Annotated[str, typer.Argument(metavar="INVOICE", help="The invoice whose charge is unknown.")],
    even_if_received: Annotated[
        bool,
        flag("--even-if-received", help="Also if Primer has said that it knows the charge's key."),
    ] = False,
    apply: Apply = False,
    reason: Why = "",
    operator: OperatorName = None,
    as_json: Json = False,
) -> None:
    """Say that a charge whose outcome stays unknown took no money. The invoice is then CHARGED again."""
    by, invoice = _acting(operator, reason, apply), checked_id(invoice)
    done = with_app(
        lambda app: app.releaser.release(invoice, by, apply=apply, even_if_received=even_if_received),
        writes=apply,
    )
    if as_json:
        print_json({"applied": apply, "release": done})
    else:
        say(renewal_reports.release_lines(done, apply))
    raise typer.Exit(ALL_WELL if apply else LEFT_TO_LOOK_AT)


def _acting(name: str | None, reason: str, apply: bool) -> Operator:
    """A preview changes nothing, so it needs no reason."""
    return operator_of(name, reason) if apply else SERVICE
