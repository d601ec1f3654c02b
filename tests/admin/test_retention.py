from paidup.admin import retention
from paidup.infra import audit
from paidup.infra.audit import Operator
from tests.support.dead_letters import bury
from tests.support.world import DAY


async def test_only_the_traces_of_finished_work_are_deleted(world, monkeypatch):
    monkeypatch.setattr(retention, "BATCH", 2)
    database = world.database
    _, disputed = await world.buy()
    await world.control.send_dispute(disputed, status="WON")
    in_review = await world.pay("no-such-order")
    pending = await world.pay(await world.invoice(), status="PENDING")
    overpaid = await world.pay(await world.invoice(), 1500)
    _, dead = await world.buy()
    await world.webhook({"eventType": "PAYMENT.STATUS", "signedAt": world.clock.now().timestamp()})
    await world.control.add_event("invoice_updated", {"invoice": {"id": "garbled"}})
    for _ in range(3):
        await world.buy()
    await world.settle()
    await bury(world, [dead])
    await audit.record(database, Operator("a", "b"), "repair", "x", None, {}, {}, world.clock.now())
    await world.advance(31 * DAY)
    _, recent = await world.buy()

    async def permanent():
        tables = ("ledger_entries", "lots", "audit_log", "findings", "payments", "intents")
        queries = (*tables, "jobs WHERE state <> 'done'", "chargebee_events WHERE applied_at IS NULL")
        return [await database.fetch(f"SELECT * FROM {query} ORDER BY 1, 2") for query in queries]

    before = await permanent()
    assert all(before)
    await retention.delete_old_records(world.app)

    assert await permanent() == before
    kept = {
        tuple(row)
        for row in await database.fetch("SELECT payment_id, left(event_type, 1) FROM webhook_events")
    }
    assert kept == {
        (disputed, "D"),
        *((it, "P") for it in (in_review, pending, overpaid, dead, recent, None)),
    }
    cut_off = "$1::timestamptz - interval '30 days'"
    for old in (
        f"jobs WHERE state = 'done' AND finished_at < {cut_off}",
        f"chargebee_events WHERE applied_at < {cut_off}",
    ):
        assert await database.fetchval(f"SELECT count(*) FROM {old}", world.clock.now()) == 0
    assert (
        await database.fetchval("SELECT count(*) FROM jobs WHERE state = 'done' AND subject = $1", recent)
        == 1
    )


async def test_messages_that_come_again_after_their_records_have_gone_change_nothing(world):
    _, payment_id = await world.buy()
    await world.control.refund_payment(payment_id, 400)
    await world.settle()
    await world.advance(31 * DAY)
    await retention.delete_old_records(world.app)
    assert await world.database.fetchval("SELECT count(*) FROM chargebee_events") == 0

    await world.database.execute("UPDATE poller SET head_cursor = read_from, trailing_cursor = read_from")
    await world.control.send_webhook(payment_id)
    await world.settle()
    assert await world.database.fetchval("SELECT count(*) FROM chargebee_events") > 0
    assert await world.entries() == [("grant", 100), ("clawback", -40)]


async def test_abandoned_checkouts_and_old_tokens_go_but_a_late_payment_is_honoured(world, monkeypatch):
    monkeypatch.setattr(retention, "BATCH", 2)
    await world.control.configure(session_updates="ignore")
    invoice_id = await world.invoice()
    orders = {name: {"price": "topup-USD"} for name in ("bought", "pending", "unheard", "lost", "abandoned")}
    orders |= {name: {"invoice_id": invoice_id} for name in ("invoice paid", "invoice abandoned")}
    made = {key: await world.open_checkout(key=key, **order) for key, order in orders.items()}
    for key in ("bought", "invoice paid"):
        await world.pay_checkout(made[key])
    pending = await world.pay_checkout(made["pending"], status="PENDING")
    await world.work()
    unheard, lost = [await world.pay_checkout(made[key], webhook=False) for key in ("unheard", "lost")]

    async def kept_after(days):
        await world.advance(days * DAY)
        await retention.delete_old_records(world.app)
        return dict(await world.database.fetch("SELECT idempotency_key, client_token <> '' FROM checkouts"))

    assert await kept_after(89) == dict.fromkeys(orders, True)
    await world.run_saga(unheard)
    assert await kept_after(3) == dict.fromkeys(("bought", "pending", "unheard", "invoice paid"), False)
    await world.control.set_payment_status(pending, "SETTLED")
    await world.work()
    await world.run_saga(lost)
    assert (await world.balance(), await world.findings()) == (400, ["unknown_order"])

    again = await world.open_checkout(key="bought", **orders["bought"])
    assert (again.checkout_id, again.client_token) == (made["bought"].checkout_id, "")
    assert (await world.open_checkout(key="abandoned", **orders["abandoned"])).client_token
