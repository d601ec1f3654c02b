"""Whether each wallet holds what its money bought and its owner was told."""

from collections import Counter

from tests.simulation.auditing.journal import CAPTURE, HOLD, RELEASE, UNKNOWN
from tests.simulation.auditing.report import Complaint


def check_balances(books, stored, pools, journal):
    """Balance and held together must be what was bought and given, less what was spent and captured.

    How much expired depends on when grants and spends met, so that one figure is the wallet's own.
    """
    least, most, held, expired = Counter(), Counter(), Counter(), Counter()
    for pool in pools:
        if len(pool.accounts) == 1:
            least[pool.account] += pool.least
            most[pool.account] += pool.most
            continue
        # Two accounts share it. Its total, and whose each invoice is, are checked with the pools.
        for lot in (lot for invoice in pool.invoices for lot in stored.lots_of.get(invoice["id"], ())):
            least[journal.account_of(lot["user_id"])] += lot["given"]
            most[journal.account_of(lot["user_id"])] += lot["given"]
    for lot in stored.free_lots:  # They have checks of their own.
        least[journal.account_of(lot["user_id"])] += lot["given"]
        most[journal.account_of(lot["user_id"])] += lot["given"]
    for (user_id, kind, _), request in journal.requests.items():
        if request.is_acknowledged and kind != HOLD and not books.is_deleted(user_id):
            least[journal.account_of(user_id)] += request.credits
            most[journal.account_of(user_id)] += request.credits
    for user_id, wallet in stored.wallets.items():
        account = journal.account_of(user_id)
        held[account] += wallet["balance"] + wallet["held"]
        expired[account] += wallet["expired"]
        if account != user_id and wallet["balance"]:
            detail = f"holds {wallet['balance']}, though it was merged into {account}"
            yield Complaint("wrong_balance", user_id, "the wallet", detail)
    for account in sorted(least.keys() | held.keys()):
        if not least[account] <= held[account] + expired[account] <= most[account]:
            due = sorted({least[account] - expired[account], most[account] - expired[account]})
            detail = f"holds {held[account]}, not {' to '.join(map(str, due))}"
            yield Complaint("wrong_balance", account, "the wallet", detail)


def check_requests(stored, journal):
    entries = dict(stored.requested_entries)
    by_key = {(it["user_id"], it["kind"], it["idempotency_key"]): name for name, it in entries.items()}
    for (user_id, kind, key), request in journal.requests.items():
        entry_id = request.entry_id or (request.is_reversed and by_key.get((user_id, kind, key)))
        entry = entries.pop(entry_id, None)
        # A hold follows its wallet through a merge.
        owners = journal.ids_of(journal.account_of(user_id)) if kind == CAPTURE else {user_id}
        problem = request.contradiction
        if request.outcome == UNKNOWN:
            problem = "was never answered"
        elif (
            request.is_acknowledged
            and kind != RELEASE
            and not (entry and entry["user_id"] in owners and entry["credits"] == request.credits)
        ):
            problem = f"was acknowledged for {request.credits} credits, but the ledger does not show that"
        if problem:
            yield Complaint("wrong_spend", user_id, f"{kind} {key}", problem)
    for entry_id, entry in entries.items():
        detail = f"is a {entry['kind']} of {entry['credits']} that no caller was told of"
        yield Complaint("wrong_spend", entry["user_id"], f"entry {entry_id}", detail)


def check_identities(stored):
    for user_id, wallet in stored.wallets.items():
        balance, entries, remainders = wallet["balance"], wallet["entries"], wallet["remainders"]
        if balance != entries or max(0, balance) != remainders:
            detail = f"holds {balance}, with entries of {entries} and remainders of {remainders}"
            yield Complaint("broken_identity", user_id, "the wallet", detail)
    for user_id, lot_id, remaining, moved in stored.unbalanced_lots:
        yield Complaint("broken_identity", user_id, f"lot {lot_id}", f"holds {remaining}, but got {moved}")
    for user_id, entry_id, balance_after, total in stored.unbalanced_entries:
        detail = f"shows a balance of {balance_after}, not {total}"
        yield Complaint("broken_identity", user_id, f"entry {entry_id}", detail)
