"""How much of everything a run does."""

from dataclasses import dataclass
from pathlib import Path


@dataclass(frozen=True)
class Plan:
    rounds: int = 5
    round_seconds: float = 3
    callers: int = 64
    wallets: int = 10_000
    # The baseline tries each, and keeps the best.
    baseline_pool_sizes: tuple[int, ...] = (1, 2, 4, 8, 16, 32)
    payments_in_a_round: int = 160
    counted_payments: int = 10
    idle_replicas: int = 3
    idle_seconds: float = 60
    events: int = 100_000
    # Purchases, of three events each.
    backlog: int = 2000
    # Each of these four is measured beside ten times as many.
    small_ledger: int = 100_000
    few_wallets: int = 100_000
    few_lots: int = 1000
    small_backlog: int = 100_000
    memory_seconds: float = 60
    overload_seconds: float = 3
    # A copy of pgledger's repository. Without one, that part is left out.
    pgledger: Path | None = None

    # A lone caller is timed in many short rounds, so that both sides meet the same noise.
    @property
    def short_rounds(self) -> int:
        return 20 * self.rounds

    @property
    def short_round_seconds(self) -> float:
        return self.round_seconds / 100


FULL = Plan()
# Shows that every part runs and gets right answers. Its figures mean nothing.
SMOKE = Plan(
    rounds=1,
    round_seconds=0.1,
    callers=8,
    wallets=20,
    baseline_pool_sizes=(2,),
    payments_in_a_round=2,
    counted_payments=1,
    idle_replicas=1,
    idle_seconds=0.5,
    events=150,
    backlog=5,
    small_ledger=100,
    few_wallets=20,
    few_lots=5,
    small_backlog=50,
    memory_seconds=0.4,
    overload_seconds=0.1,
)
