from datetime import UTC, datetime

import pytest

from paidup.admin import findings as finding_admin
from paidup.explain import service as explain_service
from paidup.findings import repository as findings
from paidup.findings.kinds import FindingKind
from paidup.findings.repository import Filter, Finding, FindingState
from paidup.infra import audit
from paidup.infra.audit import Operator
from paidup.reconciliation import repair
from paidup.reconciliation import service as reconciliation
from paidup.reconciliation.model import Request

NOW = datetime(2027, 1, 1, tzinfo=UTC)
BY = Operator("on-call", "checked with the bank")


async def see(database, subject="pay-1", amount=1000, kind=FindingKind.OVERPAYMENT, user_id="user-1"):
    await findings.report(database, Finding(kind, subject, user_id, amount=amount, currency="USD"), NOW)
    [stored] = await findings.about(database, [subject])
    return stored


async def test_a_resolved_finding_reopens_and_a_dismissed_one_only_for_another_amount(database):
    number = (await see(database)).number
    await finding_admin.close(database, [number], FindingState.RESOLVED, BY, NOW)
    assert (await see(database)).state == "open"

    for _ in range(2):
        await finding_admin.close(database, [number, number], FindingState.DISMISSED, BY, NOW)
    assert (await see(database)).state == "dismissed"
    assert (await see(database, amount=2000)).state == "open"

    await audit.record(database, BY, "repair", str(number), "an invoice's owner", None, None, NOW)
    _, history = await finding_admin.with_history(database, number)
    assert [(it.action, it.before["state"], it.after["state"], it.after["amount"]) for it in history] == [
        ("resolve_finding", "open", "resolved", 1000),
        ("dismiss_finding", "open", "dismissed", 1000),
    ]
    assert {(it.operator, it.reason, it.user_id) for it in history} == {(BY.name, BY.reason, "user-1")}


async def test_nothing_changes_for_a_wrong_number_or_a_gap_that_is_gone(database):
    finding = await see(database)
    with pytest.raises(finding_admin.NoSuchFinding, match="999"):
        await finding_admin.close(database, [finding.number, 999], FindingState.DISMISSED, BY, NOW)
    assert (await findings.get(database, finding.number)).state == "open"

    await findings.clear(database, [finding.subject], [finding.kind], NOW)
    [change] = await finding_admin.close(database, [finding.number], FindingState.DISMISSED, BY, NOW)
    assert (change.after, await audit.latest(database, 10)) == ("gone", [])
    assert (await see(database)).state == "open"


async def test_pages_hold_each_match_once(database):
    numbers = [(await see(database, f"pay-{index}")).number for index in range(5)]
    await see(database, "theirs", user_id="user-2")
    await see(database, "other", kind=FindingKind.UNKNOWN_ORDER)
    await finding_admin.close(database, numbers[:1], FindingState.RESOLVED, BY, NOW)

    wanted = Filter(FindingKind.OVERPAYMENT, "user-1", FindingState.OPEN)
    first = await findings.page(database, wanted, 2)
    last = await findings.page(database, wanted, 2, first.next_before)
    assert [it.number for it in first.findings + last.findings] == numbers[:0:-1]
    assert (last.total, last.open, last.next_before) == (4, 4, None)
    everything = await findings.page(database, Filter(), 50)
    assert (everything.total, everything.open) == (7, 6)


async def test_a_kind_from_a_later_release_is_listed_and_holds_up_no_repair(world):
    """As after a rollback."""
    payment_id = await world.pay(await world.invoice(), webhook=False)
    stored = await see(world.database, payment_id)
    await world.database.execute("UPDATE findings SET kind = 'not_known_yet'")

    [verdict, *_] = (await explain_service.explain(world.app, "user-1")).explanations[0].verdicts
    assert verdict.outcome == "not_recorded"
    result = await reconciliation.reconcile(
        world.app, Request(None, world.clock.now(), "user-1", grace_seconds=0)
    )
    assert ([gap.kind for gap in result.gaps], result.errors) == (["not_recorded"], [])
    report = await repair.repair_user(world.app, "user-1", apply=True)
    assert (report.errors, await world.balance()) == ([], 100)
    kept = await findings.get(world.database, stored.number)
    assert (kept.kind, kept.state) == ("not_known_yet", "open")
