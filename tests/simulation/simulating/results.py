"""Each seed's result in a file of its own, so that a long run can be resumed, and shared among machines."""

import hashlib
from dataclasses import dataclass
from pathlib import Path

import msgspec

ROOT = Path(__file__).parents[3]
_CODE = ("service/**/*.py", "migrations/*.sql", "tests/simulation/**/*.py", "tests/support/*.*", "uv.lock")


@dataclass(frozen=True)
class Result:
    payments: int = 0
    recorded: int = 0
    lost: int = 0
    doubled: int = 0
    wrongly_charged: int = 0
    # Of every kind, also the three above.
    complaints: int = 0
    # False too if it ended before its audit.
    is_clean: bool = False

    @classmethod
    def of(cls, report):
        counts = (report.payments, report.recorded, report.lost, report.doubled, report.wrongly_charged)
        return cls(*counts, len(report.complaints), report.clean)


def counts_of(results):
    names = ("payments", "recorded", "lost", "doubled", "wrongly_charged", "complaints")
    return ", ".join(f"{sum(getattr(it, name) for it in results)} {name.replace('_', ' ')}" for name in names)


class Results:
    """Results count only for the code that gave them. A failed seed stays failed, as a rerun may not race."""

    def __init__(self, folder, payments, root=ROOT):
        digest = hashlib.sha256()
        for path in sorted(path for pattern in _CODE for path in root.glob(pattern)):
            digest.update(path.read_bytes())
        self.code = digest.hexdigest()[:12]
        self._folder = folder / self.code / f"{payments}-payments"
        self._folder.mkdir(parents=True, exist_ok=True)

    def of(self, seeds):
        paths = {seed: self._folder / f"{seed}.json" for seed in seeds}
        return {
            seed: msgspec.json.decode(it.read_bytes(), type=Result)
            for seed, it in paths.items()
            if it.exists()
        }

    def count_left_out(self):
        """How many results in the folder are from other code, or of another size."""
        return sum(it.parent != self._folder for it in self._folder.parents[1].glob("*/*-payments/*.json"))

    def keep(self, seed, result, failure=""):
        if failure:
            (self._folder / f"{seed}.txt").write_text(failure)
        unfinished = self._folder / f"{seed}.new"
        unfinished.write_bytes(msgspec.json.encode(result))
        unfinished.rename(self._folder / f"{seed}.json")
