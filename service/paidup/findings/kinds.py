"""Every kind of finding, each declared once.

To add one, add a member to `FindingKind`. Report it with `report` in repository.py, and `clear` it there
when its cause is gone. If it is how a payment ends, return it from `decide` and list it in
`PAYMENT_FINDINGS` instead. Then run scripts/generate-docs. No migration is needed. Never rename one.
"""

from enum import StrEnum
from typing import Self


class FindingKind(StrEnum):
    """Each member is: its stored name, what its subject is the id of, its meaning, and its repair."""

    subject: str
    meaning: str
    repair: str

    # The defaults let a type checker accept the lookup `FindingKind(name)`.
    def __new__(cls, name: str, subject: str = "", meaning: str = "", repair: str = "") -> Self:
        kind = str.__new__(cls, name)
        kind._value_, kind.subject, kind.meaning, kind.repair = name, subject, meaning, repair
        return kind

    # fmt: off
    UNDERPAYMENT = ("underpayment", "payment",
        "Less was paid than was due. It is recorded.",
        "Collect the rest of the invoice. The credits follow once it is paid.")
    OVERPAYMENT = ("overpayment", "payment",
        "More was paid than was due. Chargebee would spend a surplus on later invoices.",
        "Refund the surplus, unless Chargebee took it as an excess and has spent it on a later invoice.")
    DUPLICATE_PAYMENT = ("duplicate_payment", "payment",
        "The invoice was already paid. Not recorded.",
        "Refund the payment. The invoice was paid by something else.")
    PAYMENT_ON_VOID_INVOICE = ("payment_on_void_invoice", "payment",
        "The invoice is voided or deleted. Not recorded.",
        "Refund the payment, or attach it to a new invoice.")
    PAYMENT_ON_PENDING_INVOICE = ("payment_on_pending_invoice", "payment",
        "The invoice is still open for usage. Not recorded yet.",
        "Close the invoice in Chargebee. The payment is then recorded.")
    CURRENCY_MISMATCH = ("currency_mismatch", "payment",
        "The invoice has another currency. Not recorded.",
        "Refund the payment, and collect in the invoice's currency.")
    UNSUPPORTED_CURRENCY = ("unsupported_currency", "payment",
        "Chargebee's unit for the currency is unknown.",
        "Record the payment in Chargebee by hand, then dismiss this finding.")
    CUSTOMER_MISMATCH = ("customer_mismatch", "payment",
        "The invoice is another customer's. Not recorded.",
        "Check who paid. Refund the payment, or attach it to its invoice.")
    UNKNOWN_ORDER = ("unknown_order", "payment",
        "A known customer paid for no known invoice.",
        "Attach the payment to the invoice that was meant, or refund it.")
    UNSETTLED_PAYMENT = ("unsettled_payment", "payment",
        "Partly settled, or unfinished after 14 days.",
        "Capture the rest, or cancel or refund the payment, at Primer.")
    RECORDING_REFUSED = ("recording_refused", "payment",
        "Chargebee refused the payment twice.",
        "Remove the cause in Chargebee, then replay the payment.")
    RECORDED_ELSEWHERE = ("recorded_elsewhere", "payment",
        "Chargebee has the payment on another invoice, or as excess.",
        "Attach it to the invoice it is on, or delete that record and replay it.")
    INVOICE_REOPENED = ("invoice_reopened", "payment",
        "The payment was removed, or its invoice voided or deleted. Re-enter it with its id as reference.",
        "Restore the payment on its invoice, or refund it.")
    ACTIVATION_REFUSED = ("activation_refused", "subscription",
        "Chargebee refused the start twice. Retried hourly.",
        "Remove the cause in Chargebee, then replay the subscription.")
    SECOND_FIRST_INVOICE = ("second_first_invoice", "invoice",
        "An early start raised a second invoice.",
        "The term was paid in advance: void this invoice, or write it off.")
    UNPRICED_ITEM = ("unpriced_item", "item_price",
        "Its `credits` metadata is missing or malformed.",
        'Give the price metadata such as {"credits": 300}, then `paidup reconcile`.')
    RETURN_EXCEEDS_INVOICE = ("return_exceeds_invoice", "invoice",
        "More was reversed than the invoice kept.",
        "Collect again for the invoices that this one's credit paid.")
    AMBIGUOUS_REFUND = ("ambiguous_refund", "invoice",
        "A refund in Chargebee may be one that Primer shows. No more of that payment is recorded.",
        "If it is Primer's refund, dismiss this. If not, see docs/credits.md.")
    SUBSCRIPTION_DELETED = ("subscription_deleted", "subscription",
        "It was deleted with its paid invoices.",
        "Its credits stay. To take them back, refund its payments.")
    OPEN_DISPUTE = ("open_dispute", "payment",
        "Credits are withheld until the dispute ends.",
        "If the outcome never reaches Primer, use `paidup disputes settle`.")
    UNKNOWN_PAYMENT_REVERSED = ("unknown_payment_reversed", "payment",
        "A refund or dispute names a payment unknown to Primer.",
        "Check that the webhook and API key are for one Primer account.")
    RETURNED_MORE_THAN_PAID = ("returned_more_than_paid", "payment",
        "Its reversals exceed its amount.",
        "It was refunded and charged back. Ask the processor for one.")
    RETURN_NOT_RECORDED = ("return_not_recorded", "invoice",
        "Credits were clawed back, but Chargebee refused the refund.",
        "Remove the cause and replay the invoice, or record the refund by hand.")
    RETURN_OVER_RECORDED = ("return_over_recorded", "invoice",
        "A refund may have been recorded twice.",
        "Chargebee gives back more than Primer did. Correct its notes.")
    UNDO_REFUSED = ("undo_refused", "invoice",
        "Chargebee refused to remove a failed payment.",
        "The payment failed. Remove it from its invoice and delete it, in Chargebee.")
    STARTED_UNPAID = ("started_unpaid", "subscription",
        "A payment started it while still settling.",
        "Its payment failed. Collect again, or cancel it and void the invoice.")
    EXCESS_IN_CHARGEBEE = ("excess_in_chargebee", "payment",
        "Someone recorded more of it than was due.",
        "It will pay later invoices. If you refund it, do so in Chargebee too.")
    EXCESS_NOT_SETTLED = ("excess_not_settled", "transaction",
        "Chargebee holds more of a payment than Primer kept.",
        "No money is behind it. Remove and delete that record in Chargebee.")
    RECORDED_NOT_SETTLED = ("recorded_not_settled", "invoice",
        "Chargebee shows a Primer payment that did not settle.",
        "Collect the money, or remove the payment in Chargebee and delete it.")
    REFUNDED_ONLY_IN_CHARGEBEE = ("refunded_only_in_chargebee", "invoice",
        "Credits were clawed back, but Primer refunded nothing.",
        "Refund its payment by that amount. If it went back another way, dismiss this.")
    WALLET_MISMATCH = ("wallet_mismatch", "user",
        "The balance differs from its entries or lots, or what is held from its holds.",
        "Its rows were changed outside paidup. Restore them to match the ledger.")
    CUSTOMER_DELETED = ("customer_deleted", "user",
        "Deleting the customer forfeited credits.",
        "Undo it with `paidup customers reopen` or `merge`, or dismiss this.")
    CUSTOMER_EMPTIED = ("customer_emptied", "user",
        "Its subscriptions went to another customer, but its wallet stayed.",
        "After a merge, use `paidup customers merge`. After a move, dismiss this.")
    EVENTS_EXPIRED = ("events_expired", "provider",
        "The poller is over 90 days behind.",
        "The lists are copied instead. Check `paidup backfill`, then reconcile.")
    DATABASE_RESTORED = ("database_restored", "database",
        "The database has gone back in time, so renewals and automatic top-ups wait.",
        "Run `paidup restore`, and follow it until charges resume.")
    SECOND_SUBSCRIPTION = ("second_subscription", "payment",
        "The buyer of a plan already has one. Not recorded.",
        "Refund it, or attach it to an unpaid invoice of theirs.")
    CHECKOUT_NOT_FULFILLED = ("checkout_not_fulfilled", "payment",
        "Too little was paid, or Chargebee refused the sale.",
        "Remove the cause and replay the payment, or attach or refund it.")
    CHARGE_UNKNOWN = ("charge_unknown", "invoice",
        "A charge for it, or for a checkout, has no known outcome after an hour.",
        "Replay its payment. If Primer has none, use `paidup renewals release`.")
    DUNNING_EXHAUSTED = ("dunning_exhausted", "invoice",
        "Retries have run out, or the amount is too small.",
        "Ask the customer to pay it, or void it or write it off.")
    STUCK_PAYMENT = ("stuck_payment", "payment",
        "Past its deadline at Primer, or its capture or workflow failed.",
        "Capture or cancel it at Primer, or ask the processor. The credits follow.")
    CANCEL_REFUSED = ("cancel_refused", "payment",
        "A pending payment blocks a renewal, and Primer will not cancel it.",
        "Cancel it in Primer's dashboard, or use `paidup renewals release`.")
    STUCK_COLLECTION = ("stuck_collection", "invoice",
        "Chargebee is still collecting it, 14 days after it fell due.",
        "Chargebee's own payment is still in progress. Ask its gateway to end it.")
    CHECKOUT_NOT_CLOSED = ("checkout_not_closed", "invoice",
        "A checkout still blocks a charge after 45 minutes.",
        "Ask Primer why it refuses. The charge follows once it has expired.")
    UNDECIDED_PAYMENT = ("undecided_payment", "payment",
        "Paid before the cut-over, and never recorded.",
        "Say whether the old system credited it, with `paidup cutover decide`.")
    START_IN_DOUBT = ("start_in_doubt", "subscription",
        "Parked under a year ahead, and paid outside Primer.",
        "If it should run now, start it in Chargebee. If not, dismiss this.")
    FREE_CREDITS_UNREADABLE = ("free_credits_unreadable", "subscription",
        "The credits of its trial or free plan cannot be read.",
        "Correct the price's metadata in Chargebee. The credits follow.")
    REFUND_FAILED = ("refund_failed", "payment",
        "A refund that an operator asked for was refused, or failed. No money went back.",
        "Remove the cause and refund it again. If it went back another way, dismiss this.")
    REFUND_UNFINISHED = ("refund_unfinished", "payment",
        "A refund has no answer after 30 minutes, or is still pending after 14 days.",
        "Look at the payment in Primer. If the refund is not there, withdraw it and ask again.")
    # fmt: on


SUBJECTS = {kind: kind.subject for kind in FindingKind}
REPAIRS = {kind: kind.repair for kind in FindingKind}

# Credits or a charge wait while these are open, so they cannot be closed by hand. Each says what ends it.
BLOCKING: dict[str, str] = {
    FindingKind.OPEN_DISPUTE: "credits are withheld until the dispute is settled as won or lost",
    FindingKind.CHARGE_UNKNOWN: "nothing more is charged until the charge is found or released",
    FindingKind.CANCEL_REFUSED: "the renewal waits until that payment is cancelled or released",
    FindingKind.DATABASE_RESTORED: "charges wait until the restore has been repaired",
    FindingKind.UNDECIDED_PAYMENT: "the payment waits until someone decides about it",
}
# paidup closes these when their cause goes, and would not open one again. So an open one is not resolved.
SELF_CLOSING = frozenset(
    {
        FindingKind.ACTIVATION_REFUSED,
        FindingKind.CHECKOUT_NOT_CLOSED,
        FindingKind.DUNNING_EXHAUSTED,
        FindingKind.EVENTS_EXPIRED,
        FindingKind.FREE_CREDITS_UNREADABLE,
        FindingKind.REFUND_UNFINISHED,
        FindingKind.REFUND_UNFINISHED,
        FindingKind.SECOND_FIRST_INVOICE,
        FindingKind.STARTED_UNPAID,
        FindingKind.STUCK_COLLECTION,
        FindingKind.STUCK_PAYMENT,
    }
)
