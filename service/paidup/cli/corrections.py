"""`paidup corrections`."""

from collections.abc import Iterator

import typer

from paidup.admin import corrections as admin_corrections
from paidup.admin.corrections import Report
from paidup.cli.exits import ALL_WELL, COULD_NOT_RUN, LEFT_TO_LOOK_AT
from paidup.cli.options import Apply, Json, OperatorName, Why, operator_of
from paidup.cli.output import moment, say
from paidup.cli.runner import nothing_changed, print_json, with_app


def corrections(
    reason: Why = "", operator: OperatorName = None, apply: Apply = False, as_json: Json = False
) -> None:
    by = operator_of(operator, reason) if apply else None
    report = with_app(lambda app: admin_corrections.run(app, by), writes=apply)
    if as_json:
        print_json(report)
    else:
        say(_lines(report))
    if report.errors:
        raise typer.Exit(COULD_NOT_RUN)
    raise typer.Exit(LEFT_TO_LOOK_AT if report.has_changes and not apply else ALL_WELL)


def _lines(report: Report) -> Iterator[str]:
    for wallet in report.wallets:
        yield f"user {wallet.user_id}: balance {wallet.balance_before:,} -> {wallet.balance_after:,}"
        yield from (f"  {entry.credits:+,}  {entry.reason}" for entry in wallet.entries)
    for merge in report.merges:
        yield f"merge: {merge.user_id} into {merge.into}, with {merge.credits:,} credits"
    for it in report.expiries:
        yield f"expiry: user {it.user_id}, invoice {it.invoice_id}: {moment(it.before)} -> {moment(it.after)}"
    yield from (f"finding raised: {it.kind} {it.subject}" for it in report.findings_raised)
    yield from (f"finding closed: {it.kind} {it.subject}" for it in report.findings_closed)
    yield from (f"error: user {user_id}: {error}" for user_id, error in report.errors.items())
    if report.has_changes:
        advice = "add --apply and --reason to act, or start `paidup serve`, which does it by itself"
        yield "Done." if report.applied else nothing_changed(advice)
    elif not report.errors:
        yield "Nothing to correct."
