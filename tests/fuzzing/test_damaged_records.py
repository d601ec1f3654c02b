"""Each reader refuses a damaged record with its own error, or reads something that can be used and stored."""

import json
from contextlib import suppress

import msgspec
import pytest
from hypothesis import given
from hypothesis import strategies as st

from paidup.checkout.catalog import product_of
from paidup.infra.clock import as_utc, from_unix
from paidup.infra.database import to_json
from paidup.infra.errors import NotPossible
from paidup.payments.declines import Decline, decline_of
from paidup.payments.disputes import DisputeEvent, fold
from paidup.providers.chargebee import responses
from paidup.providers.chargebee.records import Snapshots
from paidup.providers.errors import Unreadable
from paidup.providers.primer import records, webhooks
from paidup.providers.wire import name_of
from tests.fuzzing.damage import damaged, every_awkward_change, examples
from tests.fuzzing.documents import (
    CHARGE_ERROR,
    CLIENT_SESSION,
    DECLINED,
    DISPUTE,
    ESTIMATE,
    EVENT,
    PAYMENT,
    SAVED_METHODS,
    SIGNED_AT,
    WEBHOOK,
)
from tests.support.client import signature


def assert_storable(*values):
    for value in values:
        assert not isinstance(value, str) or b"\0" not in value.encode()
        assert not isinstance(value, int) or abs(value) < 2**63


def check_webhook(body):
    now = from_unix(SIGNED_AT)
    with suppress(webhooks.NotAuthentic):
        assert webhooks.read(body, [], [b"secret"], now) is None
    with pytest.raises(webhooks.NotAuthentic):
        webhooks.read(body, [signature(body, "another")], [b"secret"], now)
    if event := webhooks.read(body, [signature(body, "secret")], [b"secret"], now):
        assert json.loads(to_json(event.fields)) == event.fields
        assert b"\0" not in f"{event.type}{event.payment_id}{event.user_id}".encode()
        for dispute in fold([DisputeEvent.read(event.fields, SIGNED_AT)], {}, 5, "USD"):
            assert 0 <= dispute.amount <= 5


def check_event(body):
    assert name_of(body).isprintable()
    responses.read_error(body)
    event = responses.read_event(body)
    snapshots = responses.read_snapshots(event.content, event.event_type)
    assert msgspec.json.decode(to_json(snapshots), type=Snapshots) == snapshots
    assert all((invoice.amount_due or 0) >= 0 for invoice in snapshots.invoices)
    for price in snapshots.item_prices:
        with suppress(NotPossible):
            product = product_of(price, None, ())
            assert_storable(product.name, product.currency_code, product.period_unit, product.price)
            assert product.price > 0


def check_payment(body):
    records.read_error(body)
    payment = records.read_payment(body)
    to_json([payment.created_at, payment.changed_at, payment.settled_refunds(), payment.refunding()])


def check_listed_payment(body):
    records.read_summary(msgspec.Raw(body))
    row = records.read_listed(msgspec.Raw(body))
    to_json([row.created_at, row.changed_at])


def check_estimate(body):
    if estimate := responses.read_estimates(body).invoice_estimate:
        assert_storable(estimate.currency_code, estimate.amount_due)
        assert estimate.amount_due >= 0


def check_client_session(body):
    session = records.read_client_session(body)
    assert session.client_token
    assert_storable(session.client_token)
    to_json(session.client_token_expiration_date and as_utc(session.client_token_expiration_date))


def check_decline(body):
    payment = records.read_details(body)
    decline = decline_of(payment)
    assert decline.reason.isascii() and decline.reason.isprintable()
    assert msgspec.json.decode(to_json(decline), type=Decline) == decline
    to_json([payment.created_at, payment.changed_at])


def check_saved_methods(body):
    for method in records.read_instruments(body):
        assert method.token
        assert_storable(method.token, method.analytics_id)
        to_json(method.created_at and as_utc(method.created_at))


def check_charge_error(body):
    assert_storable(*records.read_error(body), records.payment_named_by_error(body))


READERS = pytest.mark.parametrize(
    ("check", "document"),
    [
        pytest.param(check_webhook, WEBHOOK, id="webhook"),
        pytest.param(check_webhook, DISPUTE, id="dispute"),
        pytest.param(check_event, EVENT, id="event"),
        pytest.param(check_payment, PAYMENT, id="payment"),
        pytest.param(check_listed_payment, PAYMENT, id="listed-payment"),
        pytest.param(check_estimate, ESTIMATE, id="estimate"),
        pytest.param(check_client_session, CLIENT_SESSION, id="client-session"),
        pytest.param(check_decline, DECLINED, id="decline"),
        pytest.param(check_saved_methods, SAVED_METHODS, id="saved-methods"),
        pytest.param(check_charge_error, CHARGE_ERROR, id="charge-error"),
    ],
)


def is_read(check, body):
    try:
        check(body)
    except (Unreadable, webhooks.Malformed, webhooks.NotAuthentic) as refusal:
        assert 10 < len(str(refusal).encode()) < 2000
        return False
    return True


@READERS
@examples(150)
@given(data=st.data())
def test_any_damage(check, document, data):
    is_read(check, data.draw(damaged(document)))


@READERS
def test_an_awkward_value_in_every_field(check, document):
    assert is_read(check, json.dumps(document).encode())
    assert {is_read(check, body) for body in every_awkward_change(document)} == {True, False}
