"""Formats commands for a person to paste."""

import shlex
from collections.abc import Iterable


def command_line(words: Iterable[str]) -> str:
    """The result is safe to print, and to paste into a shell."""
    return " ".join(map(_quoted, words))


def _quoted(word: str) -> str:
    if word.isprintable():
        return shlex.quote(word)
    return "$'" + "".join(f"\\x{byte:02x}" for byte in word.encode()) + "'"
