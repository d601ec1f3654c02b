"""Chargebee's flat form parameters, read with the checks that it applies."""

import json
import re
from collections.abc import Collection, Mapping
from typing import Self

import msgspec

from paidup.devtools.sandbox.chargebee.errors import wrong_value
from paidup.devtools.sandbox.wire import Json

MAX_AMOUNT = 10**15
MAX_QUANTITY = 1_000_000
MAX_TIME = 32_503_680_000  # The year 3000, which also catches milliseconds given for seconds.
MAX_ROWS = 1000
MAX_NET_TERM_DAYS = 365

WHOLE_NUMBER = re.compile(r"-?[0-9]{1,18}")
DECIMAL = re.compile(r"[0-9]{1,3}(\.[0-9]+)?")


class Params:
    def __init__(self, values: Mapping[str, str]) -> None:
        self.values = values

    @classmethod
    def of(cls, values: Mapping[str, object]) -> Self:
        """Puts Python values into their wire form. None leaves a parameter out."""
        return cls(
            {
                name: value if isinstance(value, str) else json.dumps(value)
                for name, value in values.items()
                if value is not None
            }
        )

    def text(self, name: str, max_length: int = 100) -> str | None:
        value = self.values.get(name)
        if value and len(value) > max_length:
            raise wrong_value(name, f"cannot be longer than {max_length} characters")
        return value or None

    def required_text(self, name: str, max_length: int = 100) -> str:
        value = self.text(name, max_length)
        if value is None:
            raise wrong_value(name, "cannot be blank")
        return value

    def integer(self, name: str, lowest: int = 0, highest: int = MAX_AMOUNT) -> int | None:
        value = self.values.get(name)
        if not value:
            return None
        if not (WHOLE_NUMBER.fullmatch(value) and lowest <= int(value) <= highest):
            raise wrong_value(name, f"must be a whole number from {lowest} to {highest}")
        return int(value)

    def percentage(self, name: str) -> float | None:
        value = self.text(name)
        if value is not None and not (DECIMAL.fullmatch(value) and 0.01 <= float(value) <= 100):
            raise wrong_value(name, "must be a number from 0.01 to 100")
        return None if value is None else float(value)

    def time(self, name: str) -> int | None:
        return self.integer(name, 0, MAX_TIME)

    def choice(self, name: str, allowed: Collection[str]) -> str | None:
        value = self.text(name)
        if value is not None and value not in allowed:
            raise wrong_value(name, f"must be one of {', '.join(allowed)}")
        return value

    def required_choice(self, name: str, allowed: Collection[str]) -> str:
        return self.choice(name, allowed) or self.required_text(name)

    def flag(self, name: str, default: bool = False) -> bool:
        value = self.values.get(name, "").lower()
        if value not in ("", "true", "false"):
            raise wrong_value(name, "must be true or false")
        return value == "true" if value else default

    def json_object(self, name: str) -> Json | None:
        value = self.text(name, 65_535)
        try:
            return None if value is None else msgspec.json.decode(value, type=Json)
        except (msgspec.DecodeError, RecursionError):
            raise wrong_value(name, "must be a JSON object") from None

    def rows(self, prefix: str) -> list[int]:
        """The indexes in a list of objects, which is sent as `prefix[field][index]`."""
        pattern = re.compile(re.escape(prefix) + r"\[[a-z_]+\]\[([0-9]{1,6})\]")
        indexes = {int(match[1]) for name in self.values if (match := pattern.fullmatch(name))}
        if len(indexes) > MAX_ROWS:
            raise wrong_value(prefix, f"cannot have more than {MAX_ROWS} entries")
        return sorted(indexes)

    def texts(self, prefix: str) -> dict[str, str]:
        """A list of scalars, which is sent as `prefix[index]`, by parameter name."""
        pattern = re.compile(re.escape(prefix) + r"\[([0-9]{1,6})\]")
        names = sorted((int(match[1]), name) for name in self.values if (match := pattern.fullmatch(name)))
        return {name: self.required_text(name) for _, name in names}

    def array(self, name: str) -> list[str]:
        """Reads `["a","b"]`, `['a', 'b']` and `[a,b]` alike, as Chargebee does."""
        value = self.values[name].strip()
        if not (value.startswith("[") and value.endswith("]")):
            raise wrong_value(name, "must be an array")
        try:
            return [str(member) for member in msgspec.json.decode(value, type=list[str | int])]
        except msgspec.DecodeError:
            return [member.strip().strip("'\"") for member in value[1:-1].split(",")]
