"""Which stage of moving in paidup is at, and what comes next."""

from enum import StrEnum

from paidup.billing import backfill, cursor
from paidup.infra.database import Sql
from paidup.infra.errors import PaidupError


class Stage(StrEnum):
    NEW = "new"
    WATCHING = "watching"
    COPIED = "copied"
    MOVING_IN = "moving_in"
    LIVE = "live"


class WrongStage(PaidupError):
    pass


NEXT_STEP = {
    Stage.NEW: "Run `paidup serve`. On a site with history, set PAIDUP_READ_ONLY=true first.",
    Stage.WATCHING: "Copy Chargebee's history, with `paidup backfill --apply`.",
    Stage.COPIED: "Stop the old system, note the time, and preview with `paidup cutover --at TIME`.",
    Stage.MOVING_IN: "Load the old balances with `paidup import-balances`, then run `paidup cutover finish`.",
    Stage.LIVE: "Nothing: the cut-over has ended.",
}


async def stage_of(sql: Sql) -> Stage:
    if await cursor.start_from(sql):
        return Stage.MOVING_IN if await cursor.is_moving_in(sql) else Stage.LIVE
    if await cursor.read_from(sql) is None:
        return Stage.NEW
    return Stage.COPIED if await backfill.has_finished(sql) else Stage.WATCHING


async def require(sql: Sql, action: str, *allowed: Stage) -> Stage:
    if (stage := await stage_of(sql)) not in allowed:
        raise WrongStage(f"{action} is not possible at the stage `{stage}`. Next: {NEXT_STEP[stage]}")
    return stage
