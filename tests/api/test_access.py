"""Who may make which call."""

from paidup.api import rpcs
from tests.support.calling import code, post
from tests.support.client import TOKEN

OPEN = {"GetCurrentUsage", "ListLedgerEntries", "SubmitPaidInvoice", "GetUsageHistory"}
# Tested with the checkout.
SHOP = {"ListProducts", "CreateCheckout", "CancelSubscription", "ResumeSubscription"}
SHOP |= {"ListInvoices", "GetInvoicePdf", "GetQuote", "ChangeSubscription", "UpdateBillingDetails"}
# Tested with the cards.
CARDS = {"ListPaymentMethods", "SetUpPaymentMethod", "SetDefaultPaymentMethod", "RemovePaymentMethod"}
CARDS |= {"SetAutoTopUp"}


async def test_an_end_user_reads_and_submits_only_their_own(make_world, issuer):
    world, token = await make_world(**issuer.settings), issuer.token()
    mine = await world.pay(await world.invoice(), webhook=False)
    their_invoice, theirs = await world.buy("user-2")
    await world.control.clear_requests()
    for method in OPEN:
        fields = {"payment_id": theirs} if method == "SubmitPaidInvoice" else {}
        for user_id in ("user-2", "USER-1", "user-1 ", "nobody"):
            assert await code(world, token, method, user_id, **fields) == "PERMISSION_DENIED"
        assert await code(world, token, method, "", **fields) == "INVALID_ARGUMENT"
    assert await world.control.requests() == []

    assert await code(world, token, "SubmitPaidInvoice", payment_id=theirs) == "NOT_FOUND"
    assert await code(world, token, "SubmitPaidInvoice", invoice_id=their_invoice) == "NOT_FOUND"
    assert await code(world, token, "SubmitPaidInvoice", payment_id=mine) == "OK"
    usage = (await post(world, "GetCurrentUsage", {"userId": "user-1"}, token)).body["usage"]
    [entry] = (await post(world, "ListLedgerEntries", {"userId": "user-1"}, token)).body["entries"]
    assert (usage["balance"], entry["paymentId"]) == ("100", mine)


async def test_every_other_rpc_needs_the_service_token(make_world, issuer):
    world = await make_world(**issuer.settings)
    await world.buy()
    await world.spend(1, "spent")
    captured, released = [(await world.hold(1, key)).hold_id for key in "ab"]
    before = await world.entries()
    calls = {
        "HoldCredits": {"credits": 1, "idempotency_key": "k"},
        "CaptureHold": {"hold_id": captured, "credits": 1},
        "ReleaseHold": {"hold_id": released},
        "SpendCredits": {"credits": 1, "idempotency_key": "k"},
        "ReverseSpend": {"idempotency_key": "spent"},
        "GrantCredits": {"credits": 1, "idempotency_key": "k", "reason": "Sorry"},
        "ListEvents": {},
    }
    assert OPEN | SHOP | CARDS | set(calls) == set(rpcs.REQUEST_TYPES)
    for method in rpcs.REQUEST_TYPES:
        assert await code(world, "wrong", method) == "UNAUTHENTICATED"
    for method, fields in calls.items():
        assert await code(world, issuer.token(), method, **fields) == "PERMISSION_DENIED"
    assert await world.entries() == before
    for method, fields in calls.items():
        assert await code(world, TOKEN, method, **fields) == "OK"


async def test_an_rpc_is_closed_until_it_is_listed_and_then_opens_to_the_service_alone(
    make_world, issuer, monkeypatch
):
    handler = rpcs.RPCS["GetCurrentUsage"].handler
    monkeypatch.delitem(rpcs.RPCS, "GetCurrentUsage")
    world = await make_world(**issuer.settings)
    assert [await code(world, token) for token in (TOKEN, issuer.token())] == ["PERMISSION_DENIED"] * 2
    monkeypatch.setitem(rpcs.RPCS, "GetCurrentUsage", rpcs.Rpc(handler))
    assert [await code(world, token) for token in (TOKEN, issuer.token())] == ["OK", "PERMISSION_DENIED"]
