from enum import StrEnum


class FindingKind(StrEnum):
    UNDERPAYMENT = "underpayment"
    OVERPAYMENT = "overpayment"
    DUPLICATE_PAYMENT = "duplicate_payment"
    PAYMENT_ON_VOID_INVOICE = "payment_on_void_invoice"
    PAYMENT_ON_PENDING_INVOICE = "payment_on_pending_invoice"
    CURRENCY_MISMATCH = "currency_mismatch"
    UNSUPPORTED_CURRENCY = "unsupported_currency"
    CUSTOMER_MISMATCH = "customer_mismatch"
    UNKNOWN_ORDER = "unknown_order"
    UNSETTLED_PAYMENT = "unsettled_payment"
    RECORDING_REFUSED = "recording_refused"
    RECORDED_ELSEWHERE = "recorded_elsewhere"
    INVOICE_REOPENED = "invoice_reopened"
    ACTIVATION_REFUSED = "activation_refused"
    SECOND_FIRST_INVOICE = "second_first_invoice"
    UNPRICED_ITEM = "unpriced_item"
    RETURN_EXCEEDS_INVOICE = "return_exceeds_invoice"
    AMBIGUOUS_REFUND = "ambiguous_refund"
    SUBSCRIPTION_DELETED = "subscription_deleted"
    OPEN_DISPUTE = "open_dispute"
    UNKNOWN_PAYMENT_REVERSED = "unknown_payment_reversed"
    RETURNED_MORE_THAN_PAID = "returned_more_than_paid"
    RETURN_NOT_RECORDED = "return_not_recorded"
    RETURN_OVER_RECORDED = "return_over_recorded"
    UNDO_REFUSED = "undo_refused"
    STARTED_UNPAID = "started_unpaid"
    EXCESS_IN_CHARGEBEE = "excess_in_chargebee"
    EXCESS_NOT_SETTLED = "excess_not_settled"
    RECORDED_NOT_SETTLED = "recorded_not_settled"
    REFUNDED_ONLY_IN_CHARGEBEE = "refunded_only_in_chargebee"
    WALLET_MISMATCH = "wallet_mismatch"
    CUSTOMER_DELETED = "customer_deleted"
    CUSTOMER_EMPTIED = "customer_emptied"
    EVENTS_EXPIRED = "events_expired"
    SECOND_SUBSCRIPTION = "second_subscription"
    CHECKOUT_NOT_FULFILLED = "checkout_not_fulfilled"
    CHARGE_UNKNOWN = "charge_unknown"
    DUNNING_EXHAUSTED = "dunning_exhausted"
    STUCK_PAYMENT = "stuck_payment"
    CANCEL_REFUSED = "cancel_refused"
    STUCK_COLLECTION = "stuck_collection"
    CHECKOUT_NOT_CLOSED = "checkout_not_closed"
    UNDECIDED_PAYMENT = "undecided_payment"
    START_IN_DOUBT = "start_in_doubt"


# What each kind's subject is the id of. Things of different sorts can share an id.
_ABOUT = {
    "payment": (
        FindingKind.UNDERPAYMENT,
        FindingKind.OVERPAYMENT,
        FindingKind.DUPLICATE_PAYMENT,
        FindingKind.PAYMENT_ON_VOID_INVOICE,
        FindingKind.PAYMENT_ON_PENDING_INVOICE,
        FindingKind.CURRENCY_MISMATCH,
        FindingKind.UNSUPPORTED_CURRENCY,
        FindingKind.CUSTOMER_MISMATCH,
        FindingKind.UNKNOWN_ORDER,
        FindingKind.UNSETTLED_PAYMENT,
        FindingKind.INVOICE_REOPENED,
        FindingKind.RECORDING_REFUSED,
        FindingKind.RECORDED_ELSEWHERE,
        FindingKind.EXCESS_IN_CHARGEBEE,
        FindingKind.SECOND_SUBSCRIPTION,
        FindingKind.CHECKOUT_NOT_FULFILLED,
        FindingKind.OPEN_DISPUTE,
        FindingKind.UNKNOWN_PAYMENT_REVERSED,
        FindingKind.RETURNED_MORE_THAN_PAID,
        FindingKind.STUCK_PAYMENT,
        FindingKind.UNDECIDED_PAYMENT,
        FindingKind.CANCEL_REFUSED,
    ),
    "invoice": (
        FindingKind.AMBIGUOUS_REFUND,
        FindingKind.SECOND_FIRST_INVOICE,
        FindingKind.RETURN_EXCEEDS_INVOICE,
        FindingKind.UNDO_REFUSED,
        FindingKind.RETURN_NOT_RECORDED,
        FindingKind.RETURN_OVER_RECORDED,
        FindingKind.RECORDED_NOT_SETTLED,
        FindingKind.REFUNDED_ONLY_IN_CHARGEBEE,
        FindingKind.CHARGE_UNKNOWN,
        FindingKind.DUNNING_EXHAUSTED,
        FindingKind.STUCK_COLLECTION,
        FindingKind.CHECKOUT_NOT_CLOSED,
    ),
    "subscription": (
        FindingKind.ACTIVATION_REFUSED,
        FindingKind.STARTED_UNPAID,
        FindingKind.START_IN_DOUBT,
        FindingKind.SUBSCRIPTION_DELETED,
    ),
    "transaction": (FindingKind.EXCESS_NOT_SETTLED,),
    "item_price": (FindingKind.UNPRICED_ITEM,),
    "user": (FindingKind.WALLET_MISMATCH, FindingKind.CUSTOMER_DELETED, FindingKind.CUSTOMER_EMPTIED),
    "provider": (FindingKind.EVENTS_EXPIRED,),
}
SUBJECTS = {kind: noun for noun, kinds in _ABOUT.items() for kind in kinds}

REPAIRS = {
    FindingKind.UNDERPAYMENT: "Collect the rest of the invoice. The credits follow once it is paid.",
    FindingKind.OVERPAYMENT: "Refund the surplus at Primer. It was not recorded in Chargebee.",
    FindingKind.DUPLICATE_PAYMENT: "Refund the payment at Primer. The invoice was paid by something else.",
    FindingKind.PAYMENT_ON_VOID_INVOICE: "Refund the payment at Primer, or attach it to a new invoice.",
    FindingKind.PAYMENT_ON_PENDING_INVOICE: "Close the invoice in Chargebee. The payment is then recorded.",
    FindingKind.CURRENCY_MISMATCH: "Refund the payment at Primer, and collect in the invoice's currency.",
    FindingKind.UNSUPPORTED_CURRENCY: "Record the payment in Chargebee by hand, then dismiss this finding.",
    FindingKind.CUSTOMER_MISMATCH: "Check who paid. Refund the payment, or attach it to its invoice.",
    FindingKind.UNKNOWN_ORDER: "Attach the payment to the invoice that was meant, or refund it.",
    FindingKind.UNSETTLED_PAYMENT: "Capture the rest, or cancel or refund the payment, at Primer.",
    FindingKind.RECORDING_REFUSED: "Remove the cause in Chargebee, then replay the payment.",
    FindingKind.RECORDED_ELSEWHERE: "Attach it to the invoice it is on, or delete that record and replay it.",
    FindingKind.INVOICE_REOPENED: "Restore the payment on its invoice, or refund it at Primer.",
    FindingKind.ACTIVATION_REFUSED: "Remove the cause in Chargebee, then replay the subscription.",
    FindingKind.SECOND_FIRST_INVOICE: "The term was paid in advance: void this invoice, or write it off.",
    FindingKind.UNPRICED_ITEM: 'Give the price metadata such as {"credits": 300}, then `paidup reconcile`.',
    FindingKind.RETURN_EXCEEDS_INVOICE: "Collect again for the invoices that this one's credit paid.",
    FindingKind.AMBIGUOUS_REFUND: "If it is Primer's refund, dismiss this. If not, see docs/credits.md.",
    FindingKind.SUBSCRIPTION_DELETED: "Its credits stay. To take them back, refund its payments at Primer.",
    FindingKind.OPEN_DISPUTE: "If the outcome never reaches Primer, use `paidup disputes settle`.",
    FindingKind.UNKNOWN_PAYMENT_REVERSED: "Check that the webhook and API key are for one Primer account.",
    FindingKind.RETURNED_MORE_THAN_PAID: "It was refunded and charged back. Ask the processor for one.",
    FindingKind.RETURN_NOT_RECORDED: "Remove the cause and replay the invoice, or record the refund by hand.",
    FindingKind.RETURN_OVER_RECORDED: "Chargebee gives back more than Primer did. Correct its notes.",
    FindingKind.UNDO_REFUSED: "The payment failed. Remove it from its invoice and delete it, in Chargebee.",
    FindingKind.STARTED_UNPAID: "Its payment failed. Collect again, or cancel it and void the invoice.",
    FindingKind.EXCESS_IN_CHARGEBEE: "It will pay later invoices. If you refund it, do so in Chargebee too.",
    FindingKind.EXCESS_NOT_SETTLED: "No money is behind it. Remove and delete that record in Chargebee.",
    FindingKind.RECORDED_NOT_SETTLED: "Collect the money, or remove the payment in Chargebee and delete it.",
    FindingKind.REFUNDED_ONLY_IN_CHARGEBEE: "Refund it at Primer. If it went back another way, dismiss this.",
    FindingKind.WALLET_MISMATCH: "Its rows were changed outside paidup. Restore them to match the ledger.",
    FindingKind.CUSTOMER_DELETED: "Undo it with `paidup customers reopen` or `merge`, or dismiss this.",
    FindingKind.CUSTOMER_EMPTIED: "After a merge, use `paidup customers merge`. After a move, dismiss this.",
    FindingKind.EVENTS_EXPIRED: "The lists are copied instead. Check `paidup backfill`, then reconcile.",
    FindingKind.SECOND_SUBSCRIPTION: "Refund it at Primer, or attach it to an unpaid invoice of theirs.",
    FindingKind.CHECKOUT_NOT_FULFILLED: "Remove the cause and replay the payment, or attach or refund it.",
    FindingKind.CHARGE_UNKNOWN: "Replay its payment. If Primer has none, use `paidup renewals release`.",
    FindingKind.DUNNING_EXHAUSTED: "Ask the customer to pay it, or void it or write it off.",
    FindingKind.STUCK_PAYMENT: "Capture or cancel it at Primer, or ask the processor. The credits follow.",
    FindingKind.CANCEL_REFUSED: "Cancel it in Primer's dashboard, or use `paidup renewals release`.",
    FindingKind.STUCK_COLLECTION: "Chargebee's own payment is still in progress. Ask its gateway to end it.",
    FindingKind.CHECKOUT_NOT_CLOSED: "Ask Primer why it refuses. The charge follows once it has expired.",
    FindingKind.UNDECIDED_PAYMENT: "Say whether the old system credited it, with `paidup cutover decide`.",
    FindingKind.START_IN_DOUBT: "If it should run now, start it in Chargebee. If not, dismiss this.",
}
