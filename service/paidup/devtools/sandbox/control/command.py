"""What every control command has in common."""

from typing import Annotated

import msgspec
from msgspec import Meta

from paidup.devtools.sandbox.chargebee.params import MAX_AMOUNT, MAX_QUANTITY
from paidup.devtools.sandbox.world import World

Id = Annotated[str, Meta(min_length=1, max_length=255)]
Amount = Annotated[int, Meta(ge=0, le=MAX_AMOUNT)]
PositiveAmount = Annotated[int, Meta(ge=1, le=MAX_AMOUNT)]
Quantity = Annotated[int, Meta(ge=1, le=MAX_QUANTITY)]
Currency = Annotated[str, Meta(pattern=r"\A[A-Z]{3}\Z")]


class CommandError(Exception):
    """The command is well formed, but cannot be carried out."""


class Command(msgspec.Struct, forbid_unknown_fields=True):
    """The fields are the request's JSON body, and `run` gives the response's."""

    async def run(self, world: World) -> object:
        raise NotImplementedError
