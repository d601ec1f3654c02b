"""Shows findings, attachments and the audit log to a person."""

from collections.abc import Iterator, Sequence

from paidup.cli import reports
from paidup.cli.running import nothing_changed
from paidup.cli.text import moment, table
from paidup.findings.browsing import FindingsPage, FindingState, StoredFinding
from paidup.infra.audit import AuditEntry
from paidup.infra.codec import to_json
from paidup.infra.shell import command_line
from paidup.operations.attaching import Attachment
from paidup.operations.triage import Change
from paidup.providers.currencies import show

_WHAT_FOLLOWS = {
    FindingState.RESOLVED: "It opens again if the gap is seen again.",
    FindingState.DISMISSED: "It stays so unless its amount changes.",
}


def _money(finding: StoredFinding) -> str:
    return show(finding.amount, finding.currency) if finding.amount is not None and finding.currency else ""


def page_lines(page: FindingsPage, state: FindingState | None) -> list[str]:
    what = f"{state} findings" if state else "findings"
    if not page.findings:
        return [f"No {what} on this page, of {page.total}." if page.total else f"No {what}."]
    rows = [
        (
            str(it.number),
            it.state,
            it.kind,
            it.subject,
            it.user_id or "",
            _money(it),
            moment(it.first_seen_at),
        )
        for it in page.findings
    ]
    more = f" For older ones, add --before {page.next_before}." if page.next_before else ""
    return [
        *table([("N", "STATE", "KIND", "SUBJECT", "USER", "AMOUNT", "FIRST SEEN (UTC)"), *rows]),
        "",
        f"{len(rows)} of {page.total} {what}.{more} `paidup findings show N` has the evidence.",
    ]


def finding_lines(finding: StoredFinding, history: Sequence[AuditEntry]) -> list[str]:
    facts = {
        "subject": finding.subject,
        "user": finding.user_id,
        "invoice": finding.invoice_id,
        "payment": finding.payment_id,
        "amount": _money(finding),
        "first seen": f"{moment(finding.first_seen_at)} UTC",
        "last seen": f"{moment(finding.last_seen_at)} UTC",
        "closed": f"{moment(finding.closed_at)} UTC" if finding.closed_at else None,
    }
    lines = [f"Finding {finding.number}: {finding.kind} ({finding.state})"]
    lines += table([(f"  {name}", value) for name, value in facts.items() if value])
    if finding.evidence:
        lines += ["", "Evidence (money in minor units)"]
        lines += table([(f"  {name}", value) for name, value in _flattened(finding.evidence)])
    if history:
        lines += ["", "History", *(f"  {line}" for line in audit_lines(history))]
    lines += ["", f"Repair: {finding.repair}"]
    if about := finding.payment_id or finding.invoice_id or finding.user_id:
        dashes = ["--"] if about.startswith("-") else []
        lines.append(f"The whole story: {command_line(['paidup', 'explain', *dashes, about])}")
    return lines


def _flattened(value: object, name: str = "") -> Iterator[tuple[str, str]]:
    if isinstance(value, dict) and value:
        for key, inner in value.items():
            yield from _flattened(inner, f"{name}.{key}" if name else key)
    else:
        yield name, value if isinstance(value, str) and value else to_json(value)


def change_line(change: Change) -> str:
    name = f"Finding {change.number} ({change.kind})"
    if change.after is FindingState.GONE:
        return f"{name} had closed itself, as the gap is gone."
    verb = "was already" if change.before is change.after else "is now"
    return f"{name} {verb} {change.after}. {_WHAT_FOLLOWS[change.after]}"


def attachment_lines(attachment: Attachment, applied: bool) -> list[str]:
    before, after, report = attachment.before, attachment.after, attachment.report
    lines = [
        f"{'Attached' if applied else 'Would attach'} payment {attachment.payment_id} "
        f"({show(attachment.amount, attachment.currency)})",
        f"  from order {before.order_id or '(none)'}, user {before.user_id or '(none)'}",
        f"  to invoice {after.order_id}, user {after.user_id}",
        *(f"Warning: {warning}" for warning in attachment.warnings),
        "",
        *reports.as_text(report, applied).split("\n"),
        "",
    ]
    if not applied:
        return [*lines, f"{nothing_changed()} Once recorded, it cannot be moved again."]
    if report.errors:
        return [*lines, "It is attached, and the service finishes the rest. So does a replay of the payment."]
    return [*lines, reports.summary([report], applied)]


def audit_lines(entries: Sequence[AuditEntry]) -> list[str]:
    lines = []
    for entry in entries:
        user = f" (user {entry.user_id})" if entry.user_id else ""
        lines.append(
            f"{moment(entry.created_at)} UTC  {entry.operator}: {entry.action} {entry.subject}{user}"
        )
        lines += [f"    {line}" for line in (f"reason: {entry.reason}", *_differences(entry))]
    return lines


def _differences(entry: AuditEntry) -> Iterator[str]:
    """What changed, in short. --json has the rest."""
    before, after = dict(_flattened(entry.before)), dict(_flattened(entry.after))
    for name in before | after:
        if name in before and name in after and before[name] != after[name]:
            yield f"{name or 'value'}: {_short(before[name])} -> {_short(after[name])}"
        elif name not in before:
            yield f"{name or 'after'}: {_short(after[name])}"


def _short(text: str) -> str:
    return text if len(text) <= 80 else f"{text[:77]}..."
