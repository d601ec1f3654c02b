"""How a command ends: its exit status, and the failures that are a message instead of a traceback."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager
from importlib.util import find_spec

import typer

from paidup.infra.errors import PaidupError

ALL_WELL, LEFT_TO_LOOK_AT, COULD_NOT_RUN = 0, 1, 2


@contextmanager
def plain_errors(*also: type[Exception]) -> Iterator[None]:
    """Turn an expected failure into a message and exit status 2."""
    expected: tuple[type[Exception], ...] = (PaidupError, *also)
    try:
        yield
    except expected as error:
        print(f"paidup: {error}", file=sys.stderr)
        raise typer.Exit(COULD_NOT_RUN) from None


@plain_errors()
def require_devtools(command: str) -> None:
    if find_spec("paidup.devtools") is None:
        raise PaidupError(
            f"`paidup {command}` needs the development tools, which the production image leaves out. "
            "Run it from a checkout, or after `pip install 'paidup[demo] @ git+<the repository>'`."
        )
