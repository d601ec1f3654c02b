"""What a failed run prints: its seed, and the story of the customers whom the auditor names."""

SHOWN_COMPLAINTS, SHOWN_CUSTOMERS = 20, 4
_STORED = {
    "ledger": "SELECT created_at, kind, credits, balance_after, lot_id, payment_id FROM ledger_entries",
    "lots": "SELECT id, source_id, source_part, given, remaining, expired, expires_at FROM lots",
    "payments": "SELECT received_at, id, order_id, primer_status, state, reason FROM payments",
    "checkouts": "SELECT created_at, id, idempotency_key, amount, invoice_id, refusal FROM checkouts",
    "charges": "SELECT created_at, invoice_id, number, state, payment_id, sent_at, decline FROM charges",
    "renewals": "SELECT looked_at, invoice_id, status, reason, next_at FROM renewals",
    "findings": "SELECT first_seen_at, kind, subject, state, amount FROM findings",
    "writes": """SELECT created_at, invoice_id, action, subject, state, idempotency_key FROM intents
                 JOIN (SELECT id AS invoice_id, user_id FROM invoices
                       UNION SELECT 'subscription:' || id, user_id FROM subscriptions
                       UNION SELECT id, user_id FROM checkouts) owners USING (invoice_id)""",
}


async def describe(site, report, command):
    lines = [f"Seed {site.seed} failed: {command}"]
    lines += [f"  {complaint}" for complaint in report.complaints[:SHOWN_COMPLAINTS]]
    lines += [f"Settings: {site.settings}", f"Switches: {site.switches}"]
    histories = {customer.user_id: customer.history for customer in site.customers}
    accounts = dict.fromkeys(site.journal.account_of(complaint.user_id) for complaint in report.complaints)
    named = [user_id for account in accounts for user_id in sorted(site.journal.ids_of(account))]
    for user_id in [user_id for user_id in named if user_id in histories][:SHOWN_CUSTOMERS]:
        lines += [f"History of {user_id}:", *(f"  {line}" for line in histories[user_id])]
        for title, query in _STORED.items():
            rows = await site.frontend.database.fetch(f"{query} WHERE user_id = $1 ORDER BY 1", user_id)
            lines += [f"Stored {title} of {user_id}:", *("  " + " ".join(map(str, row)) for row in rows)]
    return "\n".join([*lines, "Rounds:", *(f"  {line}" for line in site.log)])


def history(site):
    deeds = [f"{customer.user_id} {line}" for customer in site.customers for line in customer.history]
    return "\n".join([f"Settings: {site.settings}", f"Switches: {site.switches}", *site.log, *deeds, ""])
