"""What an audit found."""

from dataclasses import dataclass

SHOWN = 20


@dataclass(frozen=True)
class Complaint:
    kind: str
    user_id: str | None
    subject: str
    detail: str

    def __str__(self):
        return f"{self.kind}: {self.subject} of {self.user_id}: {self.detail}"


@dataclass(frozen=True)
class Report:
    complaints: list[Complaint]
    # How much was examined. `payments` counts those that settled.
    payments: int
    recorded: int
    wallets: int

    @property
    def clean(self):
        return not self.complaints

    @property
    def kinds(self):
        return {complaint.kind for complaint in self.complaints}

    @property
    def lost(self):
        return sum(complaint.kind == "lost" for complaint in self.complaints)

    @property
    def doubled(self):
        return sum(complaint.kind in ("doubled", "charged_twice") for complaint in self.complaints)

    @property
    def wrongly_charged(self):
        kinds = ("wrong_charge", "wrong_price", "wrong_top_up")
        return sum(complaint.kind in kinds for complaint in self.complaints)

    def check(self):
        if self.complaints:
            lines = "\n".join(map(str, self.complaints[:SHOWN]))
            raise AssertionError(f"the audit has {len(self.complaints)} complaints:\n{lines}")
