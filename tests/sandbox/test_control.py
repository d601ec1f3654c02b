"""The control API, and the manual that describes it."""

from pathlib import Path

import pytest

from paidup.devtools.sandbox import SandboxControl, SandboxError
from paidup.devtools.sandbox.control.api import COMMANDS
from tests.sandbox.support import PAYMENT, Http, read, read_all

MANUAL = Path(__file__).parents[2] / "docs" / "sandbox-controls.md"


@pytest.mark.parametrize(
    ("command", "arguments", "complaint"),
    [
        ("configure", {"early_strat": "keep"}, "early_strat"),
        ("configure", {"early_start": "maybe"}, "early_start"),
        ("configure", {"webhook_url": "nowhere"}, "webhook_url"),
        ("advance_clock", {"seconds": -1}, "seconds"),
        ("create_customer", {"customer_id": ""}, "customer_id"),
        ("create_customer", {"customer_id": "x" * 51}, "50 characters"),
        ("create_price", {"price_id": "pro-USD"}, "already present"),
        ("create_price", {"price_id": "a", "metadata": {"text": "x" * 2**20}}, "over 1048576 bytes"),
        ("create_invoice", {"customer_id": "a", "price_id": "pro-USD"}, "charge item"),
        ("create_payment", {"order_id": "1", "customer_id": "a", "amount": -1}, "amount"),
        ("create_payment", {"order_id": "1", "customer_id": None, "amount": 1, "vault": True}, "customer_id"),
        ("set_payment_status", {"payment_id": "p", "status": "SETTLED", "decline": "ERROR"}, "SETTLED"),
        ("plan_charges", {"customer_id": "a", "outcomes": [{"decline": "BROKE"}]}, "decline"),
        ("plan_charges", {"customer_id": "a", "outcomes": [], "token": "none"}, "saved no method"),
        ("delete_method", {"token": "none"}, "unknown"),
        ("create_purchases", {"price_id": "topup-USD", "count": 10_001}, "10000"),
        ("add_fault", {"provider": "primer", "kind": "fire"}, "kind"),
        ("send_webhook", {"payment_id": "none"}, "not found"),
        ("patch", {"kind": "item", "id": "pro", "fields": {"id": "other"}}, "id"),
    ],
)
async def test_bad_input_is_a_clear_400(control, command, arguments, complaint):
    with pytest.raises(SandboxError, match=complaint) as refusal:
        await getattr(control, command)(**arguments)
    assert refusal.value.status == 400


async def test_requests_that_are_no_command(sandbox, session):
    http = Http(session, f"{sandbox.url}/control", {})
    assert (await http.post("/explode")).status == 404
    assert (await http.post("/now", headers={"Origin": "http://localhost:3000"})).status == 403
    for body in (b"{", b"[]", b'{"content":' + b"[" * 100_000, b'{"event_type":"\xff"}'):
        assert (await http.post("/add_event", body)).status == 400


async def test_a_bad_switch_changes_none(control):
    before = await control.configure()
    with pytest.raises(SandboxError):
        await control.configure(drop_events=True, webhook_mode="lose")
    assert await control.configure() == before


async def test_staff_calls_pass_on_errors_and_escape_faults_and_the_log(control):
    await control.add_fault("chargebee", "error", times=None)
    with pytest.raises(SandboxError) as refusal:
        await control.chargebee("POST", "/invoices/9/record_payment", PAYMENT)
    assert (refusal.value.status, refusal.value.provider_error["api_error_code"]) == (
        404,
        "resource_not_found",
    )
    assert await control.requests() == []


async def test_where_a_price_keeps_its_credits(control):
    assert (await read(control, "item_price", "pro-USD"))["metadata"] == {"credits": 100, "for_sale": True}
    price = await control.create_price(
        "team-EUR", currency="EUR", credits=None, item_metadata={"credits": "7"}
    )
    assert price["metadata"] == {"for_sale": True}
    assert (await read(control, "item", price["item_id"]))["metadata"] == {"credits": "7"}


async def test_patch_overwrites_removes_and_announces(control):
    invoice = await control.create_invoice("user-1", "topup-USD")
    patched = await control.patch("invoice", "1", {"line_items": "nonsense", "date": None, "status": ["odd"]})
    assert patched["resource_version"] > invoice["resource_version"]
    assert "date" not in patched
    assert await read_all(control, "invoice") == [patched]

    await control.patch("invoice", "1", {"status": "paid", "resource_version": 5}, event=False)
    assert (await read(control, "invoice", "1"))["resource_version"] == 5
    assert (await read_all(control, "event"))[-1]["content"] == {"invoice": patched}


async def test_purchases_in_bulk_agree_across_providers(control, primer):
    purchases = await control.create_purchases("topup-USD", 6, customers=2)
    assert {purchase["customer_id"] for purchase in purchases} == {"user-1", "user-2"}
    references = [each["reference_number"] for each in await read_all(control, "transaction")]
    assert references == [purchase["payment_id"] for purchase in purchases]
    assert len((await primer.get("/payments", {"customer_id": "user-2"})).json["data"]) == 3


async def test_every_command_and_switch_is_in_the_manual(control):
    manual = MANUAL.read_text()
    assert [name for name in [*COMMANDS, *await control.configure()] if f"`{name}`" not in manual] == []
    assert [name for name in COMMANDS if not hasattr(SandboxControl, name)] == []
