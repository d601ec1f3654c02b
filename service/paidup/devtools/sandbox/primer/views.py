"""A stored payment in the shapes that Primer serves."""

from paidup.devtools.sandbox.primer.payments import PROCESSOR, refunded_amount
from paidup.devtools.sandbox.primer.times import timestamp
from paidup.devtools.sandbox.switches import Switches
from paidup.devtools.sandbox.wire import Json, without_none


def summary(payment: Json) -> Json:
    """A row of the list, which shows no customer and no refunds."""
    return without_none(
        {
            "id": payment["id"],
            "date": timestamp(payment["created"]),
            "dateUpdated": timestamp(payment["updated"]),
            "status": payment["status"],
            "orderId": payment["orderId"],
            "currencyCode": payment["currencyCode"],
            "amount": payment["amount"],
            "processor": PROCESSOR,
            "metadata": payment.get("metadata"),
        }
    )


def detail(payment: Json, switches: Switches, with_events: bool = False) -> Json:
    # A refund has no id of its own: it shares the sale's.
    shared = {
        "currencyCode": payment["currencyCode"],
        "processorName": PROCESSOR["name"],
        "processorMerchantId": PROCESSOR["processorMerchantId"],
        "processorTransactionId": f"psp_{payment['id']}",
    }
    reason = payment["reason"]
    sale = {
        "transactionType": "SALE",
        "date": timestamp(payment["created"]),
        "amount": payment["amount"],
        "orderId": payment["orderId"],
        "processorStatus": payment["status"],
        "processorStatusReason": reason,
        "events": payment["events"] if with_events else None,
    }
    refunds = [shared | {"transactionType": "REFUND"} | refund for refund in payment["refunds"]]
    totals = {
        "amountCaptured": payment["captured"],
        "amountRefunded": refunded_amount(payment, switches.amount_refunded_counts),
    }
    return summary(payment) | without_none(
        {
            "customerId": payment.get("customerId"),
            "paymentMethod": payment["paymentMethod"],
            "processor": PROCESSOR | totals,
            "statusReason": reason,
            "requiredAction": payment.get("requiredAction"),
            "transactions": [without_none(shared | sale), *refunds],
        }
    )
