"""Why a wallet refuses a request."""

from paidup.infra.errors import PaidupError
from paidup.wallet.model import HoldState


class TooFewCredits(PaidupError):
    def __init__(self, balance: int, wanted: int) -> None:
        super().__init__(f"too few credits: the balance is {balance}, and {wanted} are needed")


class KeyReused(PaidupError):
    def __init__(self) -> None:
        super().__init__("idempotency_key was already used with other values")


class SpendReversed(PaidupError):
    def __init__(self) -> None:
        super().__init__("the spend with this idempotency_key has been reversed; spend under a new key")


class Overflow(PaidupError):
    def __init__(self) -> None:
        super().__init__("credits would overflow the wallet")


class AlreadyExpired(PaidupError):
    def __init__(self) -> None:
        super().__init__("expires_at is not in the future")


class NoSuchSpend(PaidupError):
    def __init__(self) -> None:
        super().__init__("this user has no such spend")


class WalletClosed(PaidupError):
    def __init__(self) -> None:
        super().__init__("the wallet has been closed since this spend or hold")


class ReversalKeyReused(PaidupError):
    def __init__(self) -> None:
        super().__init__("reversal_key was already used on this spend with other credits")


class MoreThanSpent(PaidupError):
    def __init__(self, left: int) -> None:
        super().__init__(f"credits is more than the {left} of this spend that have not been reversed")


class NoSuchHold(PaidupError):
    def __init__(self) -> None:
        super().__init__("this user has no such hold")


class MoreThanHeld(PaidupError):
    def __init__(self, held: int) -> None:
        super().__init__(f"credits is more than the {held} that are held")


class TooManyHolds(PaidupError):
    def __init__(self) -> None:
        super().__init__("this user has 10,000 open holds; capture or release some first")


class HoldCaptured(PaidupError):
    def __init__(self) -> None:
        super().__init__("the hold has been captured; to give credits back, reverse its spend")


class HoldReleased(PaidupError):
    def __init__(self) -> None:
        super().__init__("the hold has been released; hold or spend under a new key")


class HoldExpired(PaidupError):
    def __init__(self) -> None:
        super().__init__("the hold has expired; hold or spend under a new key")


def hold_ended(state: HoldState) -> PaidupError:
    return {
        HoldState.CAPTURED: HoldCaptured,
        HoldState.RELEASED: HoldReleased,
        HoldState.EXPIRED: HoldExpired,
        HoldState.CLOSED: WalletClosed,
    }[state]()
