"""Whether each hold ended once, as its callers were told, and what is still held is what they left open."""

from collections import Counter

from tests.simulation.auditing.journal import CAPTURE, HOLD, REFUSED, RELEASE
from tests.simulation.auditing.report import Complaint

# An idle wallet's expired holds wait for a sweep.
SWEPT_WITHIN_SECONDS = 300


def check_holds(books, stored, journal):
    least, most, held = Counter(), Counter(), Counter()
    for (user_id, kind, key), hold in journal.requests.items():
        if kind != HOLD or not hold.is_acknowledged:
            continue
        capture, release = (journal.requests.get((user_id, end, key)) for end in (CAPTURE, RELEASE))
        is_captured, is_released = (bool(it and it.is_acknowledged) for it in (capture, release))
        # A hold whose only answer was that it had ended has no expiry.
        is_gone = books.is_deleted(user_id) or hold.expires_at is None
        is_live = not (is_gone or is_captured or is_released)
        if is_captured and is_released:
            yield Complaint("wrong_hold", user_id, f"hold {key}", "was both captured and released")
        if release and release.outcome == REFUSED and not is_captured:
            yield Complaint("wrong_hold", user_id, f"hold {key}", "could not be released")
        if capture and capture.outcome == REFUSED and is_live and books.now < hold.expires_at:
            yield Complaint("wrong_hold", user_id, f"hold {key}", "could not be captured while it was open")
        if is_live:
            account = journal.account_of(user_id)
            least[account] -= hold.credits * (books.now + SWEPT_WITHIN_SECONDS < hold.expires_at)
            most[account] -= hold.credits * (books.now - SWEPT_WITHIN_SECONDS < hold.expires_at)
    held.update({user_id: wallet["held"] for user_id, wallet in stored.wallets.items()})
    for user_id in sorted(most.keys() | held.keys()):
        if not least[user_id] <= held[user_id] <= most[user_id]:
            due = " to ".join(map(str, sorted({least[user_id], most[user_id]})))
            yield Complaint("wrong_hold", user_id, "the wallet", f"has {held[user_id]} on hold, not {due}")
