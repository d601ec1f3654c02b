"""What stands around an import of balances: the checks before it, undoing it, and the end of the cut-over."""

from collections.abc import Collection, Sequence
from dataclasses import asdict, dataclass
from datetime import datetime

from paidup.cutover import service as cutover_service
from paidup.cutover.balances import EXPORT, IMPORT, MAX_NAMED_ROWS, BadRows, Row, stage_rows
from paidup.cutover.service import Stage, WrongStage
from paidup.infra import audit
from paidup.infra.audit import Operator
from paidup.infra.bulk import Connection, long_transaction
from paidup.infra.database import Database, Sql
from paidup.infra.errors import PaidupError, printable
from paidup.infra.settings import DatabaseSettings
from paidup.invoices import cutover
from paidup.providers.budget import Priority, spending
from paidup.providers.chargebee.client import IDS_IN_A_FILTER, MAX_ID_LENGTH, Chargebee
from paidup.providers.chargebee.records import Customer
from paidup.wallet import opening_balances

# A hundred requests.
MAX_ASKED_OF_CHARGEBEE = 5000
_EXPORTS_COMPARED = 10
_USERS_UNDONE_AT_ONCE = 50
_BUDGET_PATIENCE_SECONDS = 120

_CUSTOMERS = """SELECT user_id FROM invoice_view UNION SELECT user_id FROM subscriptions
    UNION SELECT user_id FROM wallets"""
_SUBSCRIBERS_WITHOUT_A_BALANCE = """
    SELECT user_id FROM subscriptions
    WHERE status IN ('active', 'non_renewing', 'in_trial', 'paused')
      AND created_at < coalesce((SELECT start_from FROM poller), 'infinity')
    EXCEPT SELECT user_id FROM opening_balances"""
_HAS_ENTRIES = """SELECT DISTINCT user_id FROM incoming
    WHERE EXISTS (SELECT FROM ledger_entries WHERE user_id = incoming.user_id) AND credits <> 0"""
# How many of the file's balances are what their wallets held at a time, and how many it has.
_AS_THEY_STOOD = """
    SELECT count(*) FILTER (WHERE credits = (
               SELECT balance_after FROM ledger_entries WHERE user_id = given.user_id AND created_at <= $1
               ORDER BY created_at DESC, id DESC LIMIT 1)), count(*)
    FROM (SELECT user_id, sum(credits) AS credits FROM incoming GROUP BY 1) AS given WHERE credits <> 0"""


@dataclass(frozen=True)
class Review:
    """How a file fits what paidup and Chargebee know."""

    stage: Stage
    unknown_ids: list[str]
    # Of those, the ones that differ from a customer's id only in letter case, with that id.
    misspelt_ids: dict[str, str]
    subscribers_missing: list[str]
    # Users who are not imported yet, and whose wallets have entries.
    users_with_entries: int
    # When this database made an export that the file repeats.
    exported_at: datetime | None


async def review(settings: DatabaseSettings, rows: Sequence[Row]) -> Review:
    async with long_transaction(settings, snapshot=False) as transaction:
        await stage_rows(transaction, rows)
        missing = await transaction.fetch(
            f"{_SUBSCRIBERS_WITHOUT_A_BALANCE} EXCEPT SELECT user_id FROM incoming"
        )
        unknown = await transaction.fetch(
            f"""WITH known AS ({_CUSTOMERS})
                SELECT unknown.user_id, min(known.user_id)
                FROM (SELECT user_id FROM incoming EXCEPT SELECT user_id FROM known) AS unknown
                LEFT JOIN known ON lower(known.user_id) = lower(unknown.user_id) GROUP BY 1 ORDER BY 1"""
        )
        await transaction.execute(
            "DELETE FROM incoming WHERE user_id IN (SELECT user_id FROM opening_balances)"
        )
        return Review(
            await cutover_service.stage_of(transaction),
            [row[0] for row in unknown],
            {row[0]: row[1] for row in unknown if row[1]},
            sorted(row[0] for row in missing),
            await transaction.fetchval(f"SELECT count(*) FROM ({_HAS_ENTRIES}) AS users"),
            await _export_repeated(transaction),
        )


async def _export_repeated(transaction: Connection) -> datetime | None:
    """By most of its rows, so that one which was sorted, cut or edited is known too."""
    exports = await transaction.fetch(
        "SELECT created_at FROM audit_log WHERE subject = $1 AND action = $1 ORDER BY id DESC LIMIT $2",
        EXPORT,
        _EXPORTS_COMPARED,
    )
    for row in exports:
        [(same, count)] = await transaction.fetch(_AS_THEY_STOOD, row["created_at"])
        if same * 2 > count:
            exported_at: datetime = row["created_at"]
            return exported_at
    return None


async def known_to_chargebee(chargebee: Chargebee, user_ids: Collection[str]) -> set[str]:
    """The mirror holds no customer who has neither an invoice nor a subscription."""
    wanted = [it for it in user_ids if len(it) <= MAX_ID_LENGTH][:MAX_ASKED_OF_CHARGEBEE]
    found = set()
    with spending(Priority.BACKGROUND, _BUDGET_PATIENCE_SECONDS):
        for first in range(0, len(wanted), IDS_IN_A_FILTER):
            customers = await chargebee.every(Customer, {"id": wanted[first : first + IDS_IN_A_FILTER]})
            found |= {customer.id for customer in customers}
    return found


def refusal_of(found: Review, rows: Sequence[Row], *, allows_unknown: bool, adds: bool) -> PaidupError | None:
    """Why the file cannot be loaded as it is."""
    if found.stage not in (Stage.MOVING_IN, Stage.LIVE):
        return WrongStage(
            f"Balances are loaded after the cut-over. Next: {cutover_service.NEXT_STEP[found.stage]}"
        )
    if found.exported_at and not adds:
        return PaidupError(
            f"These are the balances that this database exported at {found.exported_at:%Y-%m-%d %H:%M} UTC, "
            "so each wallet would double. If they really are further credits, give --add."
        )
    if found.users_with_entries and found.stage is Stage.LIVE and not adds:
        return PaidupError(
            f"{found.users_with_entries:,} of these users already have credits or spends in paidup, and no "
            "cut-over is under way. If the file's credits really come on top of those, give --add."
        )
    doubtful = set(found.misspelt_ids if allows_unknown else found.unknown_ids)
    problems = [(row.line, _unknown(row.user_id, found)) for row in rows if row.user_id in doubtful]
    return BadRows(problems[:MAX_NAMED_ROWS], len(problems)) if problems else None


def _unknown(user_id: str, found: Review) -> str:
    if meant := found.misspelt_ids.get(user_id):
        return f"'{user_id}' is no customer's id, but '{meant}' is"
    return (
        f"'{user_id}' is not known as a Chargebee customer's id; if it will be one, give --allow-unknown-ids"
    )


@dataclass(frozen=True)
class Import:
    # Its entry in the audit log.
    number: int
    file: str
    operator: str
    imported_at: datetime
    # Those that have not been undone.
    users: int


@dataclass(frozen=True)
class Undoing:
    users: int
    # What the wallets lose in all. Credits that have expired are not taken again.
    credits: int
    users_left_in_debt: int


async def listed(sql: Sql) -> list[Import]:
    rows = await sql.fetch(
        """SELECT id, subject, operator, created_at, users
           FROM (SELECT imported_at, count(*) AS users FROM opening_balances GROUP BY 1) AS imports
           JOIN audit_log ON created_at = imported_at AND action = $1 ORDER BY id""",
        IMPORT,
    )
    return [Import(*row) for row in rows]


async def undo(database: Database, number: int, by: Operator, now: datetime, *, apply: bool) -> Undoing:
    """A few wallets at a time, so that spends go on. After an interruption it carries on."""
    wanted = next((it for it in await listed(database) if it.number == number), None)
    if wanted is None:
        raise PaidupError(
            f"There is no import {number}, or it has been undone. `paidup undo-import` lists them."
        )
    [figures] = await database.fetch(opening_balances.UNDOING, wanted.imported_at, now)
    undoing = Undoing(wanted.users, *(int(figure or 0) for figure in figures))
    if not apply:
        return undoing
    await audit.record(database, by, "undo_import", printable(wanted.file), None, wanted, undoing, now)
    user_ids = await opening_balances.users_of(database, wanted.imported_at)
    for first in range(0, len(user_ids), _USERS_UNDONE_AT_ONCE):
        async with database.transaction() as transaction:
            await opening_balances.undo(
                transaction, user_ids[first : first + _USERS_UNDONE_AT_ONCE], wanted.imported_at, now
            )
    return undoing


@dataclass(frozen=True)
class MovedIn:
    users: int
    credits: int
    subscribers_without_a_balance: int


async def finish_moving_in(
    database: Database, by: Operator, now: datetime, *, no_balances: bool, apply: bool
) -> MovedIn:
    async with database.transaction() as transaction:
        await cutover_service.require(transaction, "Ending the cut-over", Stage.MOVING_IN)
        [figures] = await transaction.fetch(
            f"""SELECT (SELECT count(*) FROM opening_balances),
                       (SELECT sum(part) FROM opening_balances, unnest(credits) AS part),
                       (SELECT count(*) FROM ({_SUBSCRIBERS_WITHOUT_A_BALANCE}) AS subscribers)"""
        )
        done = MovedIn(*(int(figure or 0) for figure in figures))
        if not (done.users or no_balances):
            raise WrongStage("No balances are loaded. Run `paidup import-balances`, or give --no-balances.")
        if apply:
            await cutover.finish_moving_in(transaction)
            await audit.record(transaction, by, "finish_cutover", "cutover", None, {}, asdict(done), now)
        return done
