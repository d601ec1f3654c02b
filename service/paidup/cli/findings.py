"""`paidup findings` and `paidup audit`."""

from dataclasses import asdict
from enum import StrEnum
from typing import Annotated

import typer

from paidup.cli import finding_reports, reports
from paidup.cli.options import (
    PAGE_SIZE,
    Apply,
    Before,
    Json,
    Limit,
    OperatorName,
    Reason,
    User,
    checked_id,
    flag,
    id_or_none,
    operator_of,
    refuse_options_before_the_command,
)
from paidup.cli.running import ALL_WELL, LEFT_TO_LOOK_AT, print_json, with_app, with_database
from paidup.cli.text import say
from paidup.findings import browsing
from paidup.findings.browsing import Filter, FindingState
from paidup.findings.kinds import FindingKind
from paidup.infra import audit as audit_log
from paidup.infra.audit import Operator
from paidup.infra.clock import Clock
from paidup.infra.limits import MAX_NUMBER
from paidup.operations import triage

findings = typer.Typer(name="findings")

MAX_DISMISSED_AT_ONCE = 5000


class WantedState(StrEnum):
    OPEN = "open"
    GONE = "gone"
    RESOLVED = "resolved"
    DISMISSED = "dismissed"
    ALL = "all"


Kind = Annotated[FindingKind | None, typer.Option("--kind", metavar="KIND", help="Only this kind.")]
State = Annotated[WantedState, typer.Option("--state", help="Gone: it closed itself.")]
Numbers = Annotated[list[int], typer.Argument(metavar="N...", min=1, max=MAX_NUMBER, help="Finding numbers.")]


@findings.callback(
    invoke_without_command=True, help="List the money that disagrees, or show, resolve, dismiss or attach it."
)
@findings.command("list")
def list_findings(
    context: typer.Context,
    kind: Kind = None,
    user: User = None,
    state: State = WantedState.OPEN,
    limit: Limit = PAGE_SIZE,
    before: Before = None,
    as_json: Json = False,
) -> None:
    """List findings. Exit status 1 if any that matches is open."""
    if context.invoked_subcommand:
        return refuse_options_before_the_command(context)
    wanted = Filter(kind, id_or_none(user), None if state is WantedState.ALL else FindingState(state))
    page = with_database(lambda database, _: browsing.page(database, wanted, limit, before))
    if as_json:
        print_json(page)
    else:
        say(finding_reports.page_lines(page, wanted.state))
    raise typer.Exit(LEFT_TO_LOOK_AT if page.open else ALL_WELL)


@findings.command()
def show(
    number: Annotated[int, typer.Argument(metavar="N", min=1, max=MAX_NUMBER, help="The finding's number.")],
    as_json: Json = False,
) -> None:
    """Show a finding's evidence, its history and its proposed repair."""
    finding, history = with_database(lambda database, _: triage.with_history(database, number))
    if as_json:
        print_json({"finding": finding, "history": history})
    else:
        say(finding_reports.finding_lines(finding, history))
    raise typer.Exit(LEFT_TO_LOOK_AT if finding.state is FindingState.OPEN else ALL_WELL)


@findings.command()
def resolve(numbers: Numbers, reason: Reason, operator: OperatorName = None, as_json: Json = False) -> None:
    """Say that you have put it right. Acts at once. It opens again if the gap is seen again."""
    _close(numbers, FindingState.RESOLVED, operator_of(operator, reason), as_json)


@findings.command()
def dismiss(
    reason: Reason,
    numbers: Annotated[
        list[int] | None, typer.Argument(metavar="[N]...", min=1, max=MAX_NUMBER, help="Finding numbers.")
    ] = None,
    kind: Kind = None,
    user: User = None,
    before: Before = None,
    apply: Annotated[
        bool, flag("--apply", help="Act on a filter. It needs the --before of its preview.")
    ] = False,
    operator: OperatorName = None,
    as_json: Json = False,
) -> None:
    """Say that a gap may stay. It opens again only if its amount changes.

    By numbers it acts at once. By --kind or --user it previews first.
    """
    by = operator_of(operator, reason)
    if bool(numbers) == bool(kind or user):
        raise typer.BadParameter("give either finding numbers, or --kind or --user")
    if numbers:
        return _close(numbers, FindingState.DISMISSED, by, as_json)
    if apply and before is None:
        raise typer.BadParameter("preview first, and add the --before that it prints", param_hint="--apply")
    wanted = Filter(kind, id_or_none(user), FindingState.OPEN)
    page = with_database(lambda database, _: browsing.page(database, wanted, MAX_DISMISSED_AT_ONCE, before))
    numbers = [finding.number for finding in page.findings]
    if apply and numbers:
        return _close(numbers, FindingState.DISMISSED, by, as_json)
    before = numbers[0] + 1 if numbers else None
    if as_json:
        print_json({"findings": page.findings, "before": before})
    elif numbers:
        advice = f"To dismiss these {len(numbers):,}, add --before {before} --apply."
        say([*finding_reports.page_lines(page, wanted.state), f"Nothing was changed. {advice}"])
    else:
        say(["No open finding matches."])
    raise typer.Exit(LEFT_TO_LOOK_AT if numbers else ALL_WELL)


def _close(numbers: list[int], state: triage.Closing, by: Operator, as_json: bool) -> None:
    changes = with_database(lambda database, _: triage.close(database, numbers, state, by, Clock().now()))
    if as_json:
        print_json({"changes": changes})
    else:
        say(map(finding_reports.change_line, changes))


@findings.command()
def attach(
    which: Annotated[
        str, typer.Argument(metavar="N_OR_PAYMENT", help="A finding's number or a payment's id.")
    ],
    invoice: Annotated[str, typer.Argument(metavar="INVOICE", help="The invoice that it was meant for.")],
    reason: Reason,
    operator: OperatorName = None,
    apply: Apply = False,
    as_json: Json = False,
) -> None:
    """Record a paid payment on the invoice that it was meant for. That invoice's customer is credited."""
    by, which, invoice = operator_of(operator, reason), checked_id(which), checked_id(invoice)
    done = with_app(lambda app: app.attacher.attach(which, invoice, by, apply=apply), writes=apply)
    if as_json:
        attachment = {name: value for name, value in asdict(done).items() if name != "report"}
        print_json({"attachment": attachment, **reports.as_document([done.report], apply)})
    else:
        say(finding_reports.attachment_lines(done, apply))
    raise typer.Exit(reports.exit_status([done.report], apply))


def audit(
    user: User = None,
    subject: Annotated[
        str | None, typer.Option("--subject", help="Only what was done to this finding number or id.")
    ] = None,
    limit: Limit = PAGE_SIZE,
    as_json: Json = False,
) -> None:
    """List what operators have done: who, when, why, before and after."""
    user, subject = id_or_none(user), id_or_none(subject)
    found = with_database(
        lambda database, _: audit_log.latest(database, limit + 1, user_id=user, subject=subject)
    )
    entries, has_more = found[:limit], len(found) > limit
    if as_json:
        print_json({"entries": entries, "has_more": has_more})
    else:
        more = ["", "There are older entries; raise --limit to see them."] if has_more else []
        say([*finding_reports.audit_lines(entries), *more] or ["No entries."])
