"""The guards, each as the edits that take it out of the source."""

from dataclasses import dataclass


class StaleEdit(Exception):
    pass


@dataclass(frozen=True)
class Edit:
    path: str
    old: str
    new: str
    times: int = 1

    def applied_to(self, text):
        if (found := text.count(self.old)) != self.times:
            raise StaleEdit(f"{self.path} has {self.old!r} {found} times, not {self.times}")
        return text.replace(self.old, self.new)


_SCHEMA = "migrations/0001_initial.sql"
_SOURCE = "service/paidup/"

GUARDS = {
    "grant-key": [
        Edit(_SCHEMA, "CONSTRAINT lots_one_for_each_source UNIQUE (source_id, source_kind, source_part),", "")
    ],
    "posting-the-difference": [Edit(_SOURCE + "wallet/ledger.py", "row = held.get(source)", "row = None")],
    "read-before-repeat": [
        Edit(
            _SOURCE + "payments/facts.py",
            "if record := await _find_on_invoice(ctx, payment, invoice):",
            "if False:",
        ),
        Edit(_SOURCE + "payments/facts.py", "if is_fresh or not", "if True or not"),
    ],
    "intent-number": [Edit(_SOURCE + "providers/writes.py", 'if outcome != "INSERT 0 1":', "if False:")],
    "cursor-fence": [Edit(_SOURCE + "invoices/cursor.py", "WHERE term = $1", "WHERE term >= $1", times=3)],
    "trailing-pass": [
        Edit(
            _SOURCE + "invoices/poller.py",
            "if settled_until - position.trailing >= self._settle / TRAILING_PASSES_PER_SETTLE:",
            "if False:",
        )
    ],
    "claim-token": [
        Edit(_SOURCE + "jobs/claims.py", "AND claim_token = $2", "AND $2::uuid IS NOT NULL", times=4)
    ],
    "one-live-charge": [
        Edit(
            "migrations/0002_checkouts_and_renewals.sql",
            "CREATE UNIQUE INDEX charges_one_live",
            "CREATE INDEX charges_one_live",
        )
    ],
    "waiting-for-a-charge": [
        Edit(_SOURCE + "dunning/policy.py", "own_charge(case) or block_reason(case)", "block_reason(case)"),
        Edit(_SOURCE + "dunning/policy.py", "it.awaits_its_answer(case.now)", "False"),
    ],
}


def sources_without(names, root):
    """The new text of each file that changes, by its path."""
    texts = {}
    for name in names:
        for edit in GUARDS[name]:
            try:
                texts[edit.path] = edit.applied_to(texts.get(edit.path) or (root / edit.path).read_text())
            except (StaleEdit, FileNotFoundError) as error:
                raise StaleEdit(f"{name} can no longer be removed: {error}") from None
    return texts
