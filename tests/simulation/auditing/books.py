"""The providers' books, as plain documents, and the few ways in which they refer to each other."""

from collections import defaultdict
from dataclasses import replace

from paidup.devtools.sandbox import SandboxControl
from tests.simulation.auditing.journal import Checkout

KINDS = ("payment", "customer", "item", "item_price", "subscription", "invoice", "transaction", "credit_note")


def is_checkout(name):
    return (name or "").startswith("chk_")


def items_of(subscription):
    return {it["item_price_id"]: it["quantity"] for it in subscription["subscription_items"]}


def _with_waivers_as_discounts(invoices, notes):
    """To its customer, an invoice costs what is left after a waiver. Only paidup raises such notes."""
    waivers = {it["id"]: it["total"] for it in notes if it["type"] == "adjustment" and "customer_notes" in it}
    for invoice in invoices:
        links = invoice["adjustment_credit_notes"]
        waived = [
            waivers[it["cn_id"]] for it in links if it["cn_id"] in waivers and it["cn_status"] != "voided"
        ]
        yield invoice | {
            "waivers": waived,
            "total": invoice["total"] - sum(waived),
            "amount_adjusted": invoice["amount_adjusted"] - sum(waived),
            "adjustment_credit_notes": [it for it in links if it["cn_id"] not in waivers],
        }


def _checkouts(journal, rows):
    """With those that no caller was told of: the call failed, or an automatic top-up made them."""
    checkouts = dict(journal.checkouts)
    for row in rows:
        user_id, key = row["user_id"], row["idempotency_key"]
        order = checkouts.get(row["id"]) or journal.orders.get((user_id, key))
        if row["is_automatic"]:
            order = Checkout(user_id, key, {}, is_automatic=True)
        if order:
            amount = row["amount"] if order.amount is None else order.amount
            at = row["created_at"].timestamp()
            checkouts[row["id"]] = replace(order, amount=amount, at=at, invoice_id=row["invoice_id"])
    return checkouts


class Books:
    def __init__(self, now, rows, journal, stored_checkouts=()):
        self.now, self.journal = now, journal
        self.checkouts = _checkouts(journal, stored_checkouts)
        rows = rows | {"invoice": list(_with_waivers_as_discounts(rows["invoice"], rows["credit_note"]))}
        self.versions_of = defaultdict(list)  # By subscription, oldest first.
        for version in rows["subscription_version"]:
            self.versions_of[version["id"]].append(version)
        by_id = {kind: {row["id"]: row for row in rows[kind]} for kind in KINDS}
        self.payments, self.customers = by_id["payment"], by_id["customer"]
        self.items, self.prices = by_id["item"], by_id["item_price"]
        self.subscriptions, self.invoices = by_id["subscription"], by_id["invoice"]
        self.transactions = by_id["transaction"]

        self.raised_for = self._raised_by_checkout()

        self.payments_for = defaultdict(list)  # By invoice, oldest first.
        for payment in rows["payment"]:
            if invoice := self.invoice_for(payment):
                self.payments_for[invoice["id"]].append(payment)

        self._first_lines = {}  # By subscription and item price.
        for invoice in rows["invoice"]:
            for line in invoice["line_items"]:
                self._first_lines.setdefault((line.get("subscription_id"), line.get("entity_id")), line)

        # Deleting a record moves no money, so what went with its subscription is counted as it last stood.
        self.notes_of = defaultdict(list)  # By invoice: the refundable ones that stand.
        for note in rows["credit_note"]:
            invoice = self.invoices.get(note.get("reference_invoice_id"), {"issued_credit_notes": []})
            if note["status"] != "voided" and any(
                it["cn_id"] == note["id"] for it in invoice["issued_credit_notes"]
            ):
                self.notes_of[invoice["id"]].append(note)

        # By Primer payment: the transactions that record it, and those that record its refunds.
        self.records_of, self.refund_records_of = defaultdict(list), defaultdict(list)
        for transaction in rows["transaction"]:
            is_linked = transaction.get("linked_invoices") or transaction.get("linked_credit_notes")
            if transaction["status"] == "success" and (is_linked or not transaction["deleted"]):
                index = self.records_of if transaction["type"] == "payment" else self.refund_records_of
                if payment := self.payment_behind(transaction):
                    index[payment["id"]].append(transaction)

    @classmethod
    async def read(cls, sandbox_url, journal, stored_checkouts=()):
        async with SandboxControl(sandbox_url) as control:
            rows = {kind: await control.books(kind) for kind in (*KINDS, "subscription_version")}
            return cls(await control.now(), rows, journal, stored_checkouts)

    def _raised_by_checkout(self):
        """A plan's subscription takes its checkout's id, and a top-up's invoice names it."""
        raised = defaultdict(list)
        for invoice in self.invoices.values():
            name = (
                invoice["subscription_id"]
                if invoice.get("first_invoice") and "subscription_id" in invoice
                else invoice.get("po_number")
            )
            # A trial's first invoice comes after its checkout, and so may a free plan's.
            began = self.versions_of.get(name, [None])[0]
            is_later = began and (
                "trial_end" in began or not any(it["amount"] for it in began["subscription_items"])
            )
            if is_checkout(name) and not is_later:
                raised[name].append(invoice)
        for invoices in raised.values():  # One that staff deleted unpaid is rightly raised again.
            invoices[:-1] = [it for it in invoices[:-1] if not it["deleted"] or it["status"] == "paid"]
        for name, checkout in self.checkouts.items():
            if checkout.is_change and checkout.invoice_id:
                raised[name].append(self.invoices[checkout.invoice_id])
        return raised

    def payment_behind(self, transaction):
        """The Primer payment that it records, or records a refund of. paidup writes `payment/kind/number`."""
        named = transaction.get("reference_number", transaction.get("id_at_gateway", "")).partition("/")[0]
        return self.payments.get(self.journal.copies.get(transaction["id"], named))

    def tenders_on(self, invoice):
        """Each Primer payment or offline transaction that is on it, with how much."""
        links = [link for link in invoice["linked_payments"] if link["txn_status"] == "success"]
        records = [(self.transactions[link["txn_id"]], link["applied_amount"]) for link in links]
        return [(self.payment_behind(record) or record, amount) for record, amount in records]

    def refunds_on(self, note):
        return [self.transactions[link["txn_id"]] for link in note["linked_refunds"]]

    def offline_refunds_on(self, invoice):
        """Money that staff sent back themselves."""
        refunds = [refund for note in self.notes_of[invoice["id"]] for refund in self.refunds_on(note)]
        return [refund for refund in refunds if not self.payment_behind(refund)]

    def is_plainly_offline(self, refund, invoice):
        """The invoice was paid, by as much, in the way in which this went back."""
        method = refund["payment_method"]
        paid = sum(amount for it, amount in self.tenders_on(invoice) if it.get("payment_method") == method)
        refunds = self.offline_refunds_on(invoice)
        return paid >= sum(it["amount"] for it in refunds if it["payment_method"] == method)

    def is_only_a_refund(self, note):
        """Whether the note was raised just to record a refund, and so never was credit."""
        return note["reason_code"] in ("other", "chargeback") and any(
            (refund["amount"], refund["date"]) == (note["total"], note["date"])
            for refund in self.refunds_on(note)
        )

    def paid_between(self, invoice):
        """The date of the money that completed it, and when Chargebee was told of that."""
        entered = [link["applied_at"] for link in (*invoice["linked_payments"], *invoice["applied_credits"])]
        paid_at = invoice.get("paid_at") or invoice["date"]
        first = invoice["date"] if invoice["id"] in self.journal.disturbed else paid_at
        return first, max(paid_at, *entered, 0)

    def price_when_bought(self, line):
        """A subscription keeps the price at which it began."""
        if line["entity_id"] in self.journal.repriced:
            return self._first_lines[line["subscription_id"], line["entity_id"]]["unit_amount"]
        return self.prices[line["entity_id"]]["price"]

    def invoice_for(self, payment):
        """The one that it was made for, directly or through a checkout."""
        order_id = payment["orderId"]
        if raised := self.raised_for.get(order_id):
            return raised[0]
        checkout = self.checkouts.get(order_id)
        return self.invoices.get(checkout.fields.get("invoice_id") if checkout else order_id)

    def paid_order_ids(self):
        """A payment that has failed since may have been settling when its order was made."""
        never_had_money = ("PENDING", "AUTHORIZED", "DECLINED")
        return {it["orderId"] for it in self.payments.values() if it["status"] not in never_had_money}

    def is_deleted(self, user_id):
        """A customer who was merged lives on in the other."""
        return self.customers.get(self.journal.account_of(user_id), {}).get("deleted", False)

    def is_payer_of(self, payment, document):
        return self.journal.account_of(payment.get("customerId")) in self.owners_of(document)

    def owners_of(self, document):
        """The accounts that an invoice or subscription has belonged to."""
        move = self.journal.moves.get(document.get("subscription_id", document["id"]))
        owners = (document["customer_id"], *((move.giver, move.receiver) if move else ()))
        return {self.journal.account_of(user_id) for user_id in owners}

    def earners_of(self, invoice):
        """Who is to have its credits: either of two, if it was paid as its subscription moved."""
        move = self.journal.moves.get(invoice.get("subscription_id"))
        if move and invoice["id"] in move.credited and invoice["id"] not in self.journal.disturbed:
            return {self.journal.account_of(move.giver)}
        if move and invoice["date"] <= move.done_by:
            return self.owners_of(invoice)
        return {self.journal.account_of(invoice["customer_id"])}

    def setting_of(self, price_id, name):
        """From an item price's metadata, or else its item's."""
        price = self.prices[price_id]
        return (self.items[price["item_id"]].get("metadata", {}) | price.get("metadata", {})).get(name)
