"""Merging customers, and moving and deleting subscriptions."""

import pytest
from chargebee import Chargebee

from paidup.devtools.sandbox import SandboxControl, SandboxError
from tests.sandbox.support import (
    Json,
    act,
    advance_to,
    events_during,
    paid_subscription,
    pay,
    read,
    read_all,
    types_of,
)

KINDS = ("subscription", "invoice", "credit_note", "transaction")


async def merge(control: SandboxControl, source: str = "a", target: str = "b") -> Json:
    params = {"from_customer_id": source, "to_customer_id": target}
    return await control.chargebee("POST", "/customers/merge", params)


async def credit(control: SandboxControl, invoice: Json, total: int) -> Json:
    params = {"reference_invoice_id": invoice["id"], "type": "refundable", "total": total}
    return await control.chargebee("POST", "/credit_notes", params)


async def everything(control: SandboxControl) -> list[Json]:
    return [row for kind in KINDS for row in await control.books(kind)]


@pytest.fixture(autouse=True)
async def survivor(control: SandboxControl) -> None:
    await control.create_customer("b")


async def test_a_merge_gives_everything_to_the_survivor(control: SandboxControl, sdk: Chargebee) -> None:
    _, invoice = await paid_subscription(control)
    await pay(control, await control.create_invoice("a", "topup-USD"), 1200)
    await credit(control, invoice, 300)
    before = await everything(control)

    answer = await sdk.Customer.merge({"from_customer_id": "a", "to_customer_id": "b"})

    assert answer.customer.id == "b"
    for old, new in zip(before, await everything(control), strict=True):
        assert new["customer_id"] == "b"
        assert new["resource_version"] > old["resource_version"]
    emptied, kept = await read(control, "customer", "a"), await read(control, "customer", "b")
    assert (emptied["refundable_credits"], emptied["excess_payments"]) == (0, 0)
    assert (kept["refundable_credits"], kept["excess_payments"]) == (300, 200)
    assert (await control.chargebee("GET", "/invoices", {"customer_id[is]": "a"}))["list"] == []
    assert (await control.create_invoice("b", "topup-USD"))["amount_due"] == 500


async def test_deleting_the_emptied_customer_deletes_nothing_else(control: SandboxControl) -> None:
    subscription, _ = await paid_subscription(control)
    await merge(control)

    await control.chargebee("POST", "/customers/a/delete")
    await advance_to(control, subscription["current_term_end"])

    assert not any(row["deleted"] for row in await everything(control))
    assert [invoice["customer_id"] for invoice in await read_all(control, "invoice")] == ["b", "b"]


@pytest.mark.parametrize(
    ("switch", "expected"),
    [
        ("subscriptions", {"subscription_changed"}),
        ("customers", {"customer_changed"}),
        ("all", {"subscription_changed", "invoice_updated", "transaction_updated", "customer_changed"}),
        ("none", set()),
    ],
)
async def test_a_switch_chooses_the_events_of_a_merge(
    control: SandboxControl, switch: str, expected: set[str]
) -> None:
    await control.configure(merge_events=switch)
    await paid_subscription(control)

    assert set(types_of(await events_during(control, merge(control)))) == expected


@pytest.mark.parametrize(("source", "target", "status"), [("b", "b", 400), ("x", "b", 404), ("b", "x", 404)])
async def test_a_merge_needs_two_customers(
    control: SandboxControl, source: str, target: str, status: int
) -> None:
    with pytest.raises(SandboxError) as refusal:
        await merge(control, source, target)
    assert refusal.value.status == status


async def test_a_merge_can_finish_after_its_answer(control: SandboxControl) -> None:
    await control.configure(background_delay_seconds=300)
    _, invoice = await paid_subscription(control)

    await merge(control)
    assert (await read(control, "invoice", invoice["id"]))["customer_id"] == "a"
    await control.advance_clock(301)
    assert (await read(control, "invoice", invoice["id"]))["customer_id"] == "b"


async def test_a_moved_subscription_takes_only_its_own_documents(
    control: SandboxControl, sdk: Chargebee
) -> None:
    subscription, invoice = await paid_subscription(control)
    topup = await control.create_invoice("a", "topup-USD")
    await pay(control, topup)

    events = await events_during(control, sdk.Subscription.move(subscription["id"], {"to_customer_id": "b"}))

    assert types_of(events) == ["subscription_changed"]
    assert events[0]["content"]["subscription"]["customer_id"] == "b"
    owners = {row["id"]: row["customer_id"] for row in await read_all(control, "invoice")}
    assert owners == {invoice["id"]: "b", topup["id"]: "a"}
    assert [row["customer_id"] for row in await read_all(control, "transaction")] == ["b", "a"]


async def test_an_unpaid_invoice_or_unspent_credit_blocks_a_move(control: SandboxControl) -> None:
    created = await control.create_subscription("a", "pro-USD")
    with pytest.raises(SandboxError, match="payment_due"):
        await act(control, created["subscription"], "move", to_customer_id="b")
    await pay(control, created["invoice"])
    await credit(control, created["invoice"], 100)
    with pytest.raises(SandboxError, match="refund_due"):
        await act(control, created["subscription"], "move", to_customer_id="b")


async def test_a_move_that_was_accepted_can_still_fail(control: SandboxControl) -> None:
    await control.configure(background_delay_seconds=300)
    subscription, invoice = await paid_subscription(control)
    await act(control, subscription, "move", to_customer_id="b")
    await credit(control, invoice, 100)

    events = await events_during(control, control.advance_clock(301))

    assert types_of(events) == ["subscription_movement_failed"]
    assert events[0]["content"]["subscription"]["customer_id"] == "a"


async def test_deleting_a_subscription_deletes_its_documents_in_silence(
    control: SandboxControl, sdk: Chargebee
) -> None:
    topup = await control.create_invoice("a", "topup-USD")
    subscription, invoice = await paid_subscription(control)
    await credit(control, invoice, 300)

    events = await events_during(control, sdk.Subscription.delete(subscription["id"]))
    await advance_to(control, subscription["current_term_end"])

    assert types_of(events) == ["subscription_deleted"]
    assert set(events[0]["content"]) == {"subscription", "customer"}
    assert [row["id"] for row in await everything(control) if not row["deleted"]] == [topup["id"]]
    customer = await read(control, "customer", "a")
    assert (customer["refundable_credits"], customer["excess_payments"]) == (0, 0)


async def test_a_deletion_and_a_move_can_be_announced_in_full(control: SandboxControl) -> None:
    await control.configure(announce_move_in_full=True, announce_subscription_deletion_in_full=True)
    subscription, _ = await paid_subscription(control)

    moved = await events_during(control, act(control, subscription, "move", to_customer_id="b"))
    deleted = await events_during(control, act(control, subscription, "delete"))

    assert types_of(moved) == ["subscription_changed", "invoice_updated", "transaction_updated"]
    assert types_of(deleted) == ["invoice_deleted", "transaction_deleted", "subscription_deleted"]
