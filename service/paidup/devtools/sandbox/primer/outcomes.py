"""How the next charges of saved cards will go."""

from collections import deque
from typing import Annotated, Literal

import msgspec

from paidup.devtools.sandbox.primer.declines import Decline

OutcomeStatus = Literal["SETTLED", "PENDING", "AUTHORIZED", "SETTLING", "DECLINED", "FAILED"]
RequiredAction = Literal["3DS_AUTHENTICATION", "USE_PRIMER_SDK", "PAYMENT_METHOD_VOUCHER", "PROCESSOR_3DS"]


class Outcome(msgspec.Struct, forbid_unknown_fields=True):
    status: OutcomeStatus | None = None
    decline: Decline | None = None
    required_action: RequiredAction | None = None
    webhook: bool = True
    times: Annotated[int, msgspec.Meta(ge=1)] | None = 1

    def __post_init__(self) -> None:
        check_decline(self.status, self.decline)
        check_required_action(self.status, self.required_action)


def check_decline(status: str | None, decline: Decline | None) -> None:
    """A pending payment can have a reason too: the processor's timeout."""
    if decline is not None and status not in (None, "DECLINED", "FAILED", "PENDING"):
        raise ValueError(f"A payment that is {status} cannot have a decline")


def check_required_action(status: str | None, action: RequiredAction | None) -> None:
    if action is not None and status not in (None, "PENDING"):
        raise ValueError(f"A payment that is {status} cannot require an action")


class PlannedOutcomes:
    def __init__(self) -> None:
        self._queues: dict[tuple[str, str | None], deque[Outcome]] = {}

    def plan(self, customer_id: str, token: str | None, outcomes: list[Outcome]) -> None:
        self._queues[customer_id, token] = deque(outcomes)

    def take(self, customer_id: str, token: str) -> Outcome:
        queue = self._queues.get((customer_id, token)) or self._queues.get((customer_id, None))
        if not queue:
            return Outcome()
        outcome = queue[0]
        if outcome.times == 1:
            queue.popleft()
        elif outcome.times is not None:
            outcome.times -= 1
        return outcome
