"""The readers, on the payloads that the providers have published."""

import json
import re
from datetime import UTC, datetime

import pytest

from paidup.infra.clock import from_unix
from paidup.infra.database import to_json
from paidup.providers.chargebee import responses
from paidup.providers.chargebee.records import Document, Invoice, Item, ItemPrice, Subscription, Transaction
from paidup.providers.primer import records, webhooks
from paidup.providers.wire import decode
from tests.support.client import signature
from tests.support.shared import SAMPLES, needs_samples

pytestmark = needs_samples
FILES = sorted(f"{path.parent.name}/{path.name}" for path in SAMPLES.glob("*/*") if path.suffix != ".md")
PERSONAL = re.compile(r"example|alex|cardholder|ohio|zz11zz|visa|\b(41)?1111\b|Token", re.IGNORECASE)


def event(body):
    """Webhooks carry the bare event, and the API wraps it."""
    read = responses.read_event(b'{"event": %s}' % body)
    return (read.event_type, read.occurred_at, *responses.read_snapshots(read.content, read.event_type).all())


def reply(body):
    return responses.read_snapshots(body).all()


def bare(kind):
    return lambda body: (responses.read_resource(body, kind),)


def page_of(kind):
    def read(body):
        listing = decode(body, responses.Listing, "list")
        return (*(responses.read_wrapped(row, kind) for row in listing.list), listing.next_offset)

    return read


def payment(body):
    return (records.read_payment(body),)


def search(body):
    return tuple(map(records.read_summary, decode(body, records.Listing, "list").data))


def client_session(body):
    read = records.read_client_session(body)
    return (read.order_id, read.amount, read.currency_code, len(read.client_token))


def instruments(body):
    return tuple((each.token_type, each.default, each.deleted) for each in records.read_instruments(body))


def webhook(body):
    return (webhooks.read(body, [signature(body, "secret")], [b"secret"], from_unix(1689221338)),)


def gist(value):
    """The values that decide a balance."""
    match value:
        case Document():
            lines = [
                (line.entity_type, line.entity_id, line.quantity, line.amount) for line in value.line_items
            ]
            if not isinstance(value, Invoice):
                return (
                    value.id,
                    value.status,
                    value.total,
                    value.amount_refunded,
                    value.reference_invoice_id,
                )
            paid = sum(link.applied_amount for link in value.successful_payments)
            notes = [link.cn_id for link in value.note_links]
            return (value.id, value.status, value.total, value.amount_due, paid, notes, lines)
        case Subscription():
            return (value.id, value.status, value.plan_price_id, value.start_date, value.current_term_end)
        case ItemPrice():
            return (value.id, value.item_id, value.item_type, value.period, value.period_unit)
        case Item() | Transaction():
            return (value.id, value.version)
        case records.PrimerPayment():
            money = (value.amount, value.currency_code, value.settled_refunds())
            return (value.id, value.status, value.order_id, value.customer_id, *money, value.changed_at)
        case records.PaymentSummary():
            return (value.id, value.status, value.order_id)
        case webhooks.WebhookEvent():
            fields = (
                value.fields.get(name) for name in ("status", "orderId", "amount", "processorDisputeId")
            )
            return (value.type, value.payment_id, value.user_id, *fields)
    return value


CHANGED = datetime(2021, 2, 21, 15, 36, 17, 133701, UTC)
PREPAYMENT = [("addon", "rewards-prepayment", 5000, 500000)]
CUSTOM_PLAN = "test-company-custom-pro-plan"

# Each file's reader, then the gist of everything that it must find.
# fmt: off
EXPECTED = {
    "chargebee/error_param_wrong_value.json": (responses.read_error, "param_wrong_value", "email"),
    "chargebee/error_resource_not_found.json": (responses.read_error, "resource_not_found", "item_id"),
    "chargebee/event_credit_note_created.json": (
        event, "credit_note_created", 1362253266, ("TEST-CN-1", "refund_due", 871, 0, "3")),
    "chargebee/event_customer_created.json": (event, "customer_created", 1600447719),
    "chargebee/event_invoice_generated.json": (
        event, "invoice_generated", 1600440413, ("19", "posted", 500000, 500000, 0, [], PREPAYMENT)),
    "chargebee/event_invoice_updated.json": (
        event, "invoice_updated", 1603032419, ("19", "payment_due", 500000, 500000, 0, [], PREPAYMENT)),
    "chargebee/event_payment_refunded.json": (
        event, "payment_refunded", 1362253267,
        ("1", "paid", 995, 0, 995, ["TEST-CN-2"],
         [("plan", "basic", 1, 900), ("addon", "data_usage", 1, 95)]),
        ("TEST-CN-2", "refunded", 2, 2, "1"),
        ("3Nl7oGgQqGFprj9", "active", "no_trial", None, 1364845254)),
    "chargebee/event_payment_succeeded.json": (
        event, "payment_succeeded", 1607708103,
        ("22", "paid", 450000, 0, 450000, [],
         [("plan_setup", "contract-plan", 1, 150000), ("plan", "contract-plan", 6, 300000)]),
        ("tax customer test", "active", "contract-plan", None, 1639241376)),
    "chargebee/event_subscription_cancelled.json": (
        event, "subscription_cancelled", 1601524835,
        ("AzqgumSAxXl3xAxW", "cancelled", CUSTOM_PLAN, None, None)),
    "chargebee/event_subscription_created.json": (
        event, "subscription_created", 1600447774,
        ("AzqgumSAxXl3xAxW", "future", CUSTOM_PLAN, 1601524800, None)),
    "chargebee/event_subscription_started.json": (
        event, "subscription_started", 1341690025, ("3Nl7oGgQqGFprj9", "in_trial", "basic", None, None)),
    "chargebee/event_transaction_created.json": (event, "transaction_created", 1367523730),
    "chargebee/invoice_list.json": (
        page_of(Invoice), ("50", "payment_due", 200, 100, 0, ["TEST-CN-7"], [("adhoc", None, 1, 200)]),
        '["1506418738000","152000000145"]'),
    "chargebee/invoice_pc2.json": (
        bare(Invoice),
        ("__demo_inv__7", "paid", 1000, 0, 1000, ["__demo_cn__2"],
         [("plan_item_price", "basic-USD", 1, 1000)])),
    "chargebee/invoice_record_payment.json": (
        reply, ("60", "payment_due", 1000, 800, 200, [], [("plan", "no_trial", 1, 1000)])),
    "chargebee/invoice_record_refund.json": (
        reply, ("1", "paid", 900, 0, 900, ["TEST-CN-1"], [("plan", "basic", 1, 900)]),
        ("TEST-CN-12", "refunded", 100, 100, "1")),
    "chargebee/invoice_void.json": (reply, ("62", "voided", 780, 780, 0, [], [("plan", "basic", 1, 780)])),
    "chargebee/item_pc2.json": (reply, ("silver", 1599817249982)),
    "chargebee/item_price_pc2.json": (bare(ItemPrice), ("basic-USD-monthly", "basic", "plan", 1, "month")),
    "chargebee/subscription_list_pc2.json": (
        page_of(Subscription), ("__test__8asukSOXdvliPG", "active", "basic-USD", None, 1615310120),
        '["1612890918000","230000000081"]'),
    "chargebee/subscription_update_pc2.json": (
        reply, ("__test__8asukSOXe0W3SU", "active", "basic-USD", None, 1615310138)),
    "chargebee/transaction_list.json": (
        page_of(Transaction), ("txn_3Nl8LlrQWK2waO1q", 1506418604000), '["1506418664000","175000000044"]'),
    "primer/client-session-response.json": (client_session, "order-abc", 20, "GBP", 20),
    "primer/payment-instruments-list.json": (instruments, ("MULTI_USE", True, False)),
    "primer/error-400-idempotency-key-create.json": (
        records.read_error, "TransactionRequestIdempotencyKeyAlreadyExists", ""),
    "primer/error-400-payment-not-found.json": (records.read_error, "PaymentError", ""),
    "primer/error-409-idempotency-key.json": (records.read_error, "IdempotencyKeyAlreadyExists", ""),
    "primer/error-422-validation.json": (records.read_error, "RequestValidationError", ""),
    "primer/payment-capture-settled.json": (
        payment, ("kHdEw9EG", "SETTLED", "order-abc", "customer-123", 42, "EUR", (), CHANGED)),
    "primer/payment-get-authorized.json": (
        payment, ("kHdEw9EG", "AUTHORIZED", "order-abc", "customer-123", 42, "EUR", (), CHANGED)),
    "primer/payments-search-page.json": (search, ("IHQlakKC", "SETTLED", "my-order-123")),
    "primer/webhook-dispute-status-v2.2.json": (
        webhook, ("DISPUTE.STATUS", "1324rtf", None, "OPEN", "order-123", 1000, "adyen_ref_123")),
    "primer/webhook-payment-capture-failed-v2.4.json": (
        webhook, ("PAYMENT.CAPTURE.FAILED", "DdRZ6YY0", None, None, "order-123", 3000, None)),
    "primer/webhook-payment-refund-v2.1.json": (
        webhook, ("PAYMENT.REFUND", "DdRZ6YY0", "cust-123", "SETTLED", "order-123", 3000, None)),
    "primer/webhook-payment-status-v2.4.json": (
        webhook, ("PAYMENT.STATUS", "DdRZ6YY0", "cust-123", "SETTLED", "order-123", 3000, None)),
    "primer/webhook-test-ping.json": (webhook, None),
}
# fmt: on


@pytest.mark.parametrize("name", FILES)
def test_a_sample_is_read_and_nothing_personal_is_kept(name):
    read, *expected = EXPECTED[name]
    found = read((SAMPLES / name).read_bytes())
    assert [gist(value) for value in found] == expected
    assert PERSONAL.search(to_json(found)) is None


@pytest.mark.parametrize("name", ["webhook-payment-refund-v2.1.json", "webhook-payment-status-v2.4.json"])
def test_a_failed_refund_is_no_refund_whatever_the_running_total(name):
    body = json.dumps(json.loads((SAMPLES / "primer" / name).read_bytes())["payment"]).encode()
    read = records.read_payment(body)
    assert (read.amount, read.settled_refunds()) == (3000, ())
    assert PERSONAL.search(body.decode())
    assert PERSONAL.search(to_json(read)) is None
