"""The sandbox's clock: real time plus an offset that only grows."""

import time

DAY_SECONDS = 86_400


class Clock:
    def __init__(self) -> None:
        self._offset_seconds = 0.0

    def now(self) -> float:
        return time.time() + self._offset_seconds

    def microseconds(self) -> int:
        return int(self.now() * 1_000_000)

    def advance(self, seconds: float) -> None:
        self._offset_seconds += seconds
