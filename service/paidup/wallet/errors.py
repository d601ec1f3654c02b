"""Why a wallet refuses a request."""

from paidup.infra.errors import PaidupError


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
        super().__init__("the wallet has been closed since this spend")
