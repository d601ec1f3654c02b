"""The readers, on odd input. tests/fuzzing/ damages it at random."""

import json

import pytest

from paidup.infra.clock import from_unix
from paidup.providers.chargebee import responses
from paidup.providers.chargebee.records import Invoice
from paidup.providers.errors import Unreadable
from paidup.providers.primer import records, webhooks
from tests.fuzzing.damage import changed
from tests.fuzzing.documents import CONTENT, DOCUMENT, PAYMENT, SIGNED_AT, WEBHOOK
from tests.support.client import signature


def read_webhook(body, seconds_later=0):
    return webhooks.read(body, [signature(body, "secret")], [b"secret"], from_unix(SIGNED_AT + seconds_later))


def test_an_amount_that_conversion_takes_out_of_bounds_is_unreadable():
    with pytest.raises(Unreadable):
        responses.read_resource(changed(DOCUMENT, ["total"], 10**17), Invoice)


@pytest.mark.parametrize("date", ["0001-01-01T00:00:00+01:00", "9999-12-31T23:59:59-01:00"])
def test_a_date_at_the_edge_of_the_calendar_is_unreadable(date):
    with pytest.raises(Unreadable, match="out of range"):
        records.read_payment(changed(PAYMENT, ["transactions", 0, "date"], date))
    for read in (records.read_payment, records.read_listed):
        with pytest.raises(Unreadable, match="out of range"):
            read(changed(PAYMENT, ["date"], date))


def test_a_payment_with_no_gateway_id_no_card_and_an_unfamiliar_method_is_read():
    content = CONTENT | {"transaction": {"id": "t", "payment_method": "shells"}, "card": None}
    snapshots = responses.read_snapshots(json.dumps(content).encode(), "payment_succeeded")
    assert [resource.id for resource in snapshots.all()] == ["1", "1", "s", "pro"]
    unfamiliar = PAYMENT | {"paymentMethod": {"paymentMethodType": "SHELLS"}, "processor": None}
    assert records.read_payment(json.dumps(unfamiliar).encode()).settled_refunds()[0].amount == 2
    assert read_webhook(changed(WEBHOOK, ["payment"], unfamiliar)).payment_id == "p"


def test_only_our_own_metadata_is_kept():
    body = changed(CONTENT, ["item_price", "metadata"], {"credits": 100, "owner": "someone@example.com"})
    assert responses.read_snapshots(body).item_prices[0].metadata == {"credits": 100}


def test_the_signature_is_base64_hmac_sha256_of_the_raw_body():
    body = b'{"eventType":"PAYMENT.STATUS","signedAt":"1689221338"}'
    signatures = ["é\udcff", "IqKXZnmsiPCyN8GYcqrfCQVXU4bVyyWxw8+dPskpXsM="]
    secrets, now = [b"older", b"example-secret"], from_unix(SIGNED_AT)
    assert webhooks.read(body, signatures, secrets, now).type == "PAYMENT.STATUS"
    with pytest.raises(webhooks.NotAuthentic, match="matches none"):
        webhooks.read(body + b" ", signatures, secrets, now)


@pytest.mark.parametrize("side", [-1, 1])
@pytest.mark.parametrize("signed_at", [str(SIGNED_AT), SIGNED_AT, SIGNED_AT * 1000])
def test_a_signature_is_good_for_three_minutes_either_way(side, signed_at):
    body = changed(WEBHOOK, ["signedAt"], signed_at)
    assert read_webhook(body, 180 * side)
    with pytest.raises(webhooks.NotAuthentic) as refusal:
        read_webhook(body, 181 * side)
    assert (refusal.value.cause, refusal.value.off_by_seconds) == ("clock", -181 * side)
