"""The one way to write to Chargebee or refund at Primer, so that an unknown outcome never writes twice.

A writer reads the resource's intents, then reads the provider, then claims the next intent number. If anyone
else has claimed or finished one in between, its reading is stale and the claim is refused. The resource is
an invoice, a checkout, a subscription or a payment; its id is in the column `invoice_id`.
"""

import uuid
from collections.abc import Awaitable, Callable, Iterable, Sequence
from dataclasses import dataclass, field, replace
from datetime import datetime, timedelta
from enum import StrEnum
from typing import Any, TypeVar

import msgspec

from paidup.infra.clock import Clock
from paidup.infra.database import Database, Sql, to_json
from paidup.infra.errors import ReadOnly, RetryLater, describe
from paidup.infra.statements import Statement, together
from paidup.providers.errors import CallFailed, Rejected, Unavailable, Unconfirmed, Unreadable
from paidup.providers.transport import Outcome, Parameters, WriteResult

# How long after its claim a request may still be sent. A worker that was frozen for longer gives up.
SEND_WITHIN = timedelta(seconds=5)
# Chargebee forgets an idempotency key after this, and treats a repeat as a new request.
KEY_LIFETIME = timedelta(minutes=30)
_LONGEST_PAUSE_SECONDS = 60
# After a refusal, a write is tried once more in its plainest form. A second refusal needs a person.
_MAX_REFUSALS = 2
_COLUMNS = "invoice_id, number, action, subject, parameters, idempotency_key, state, held_until, created_at"
T = TypeVar("T")


class Action(StrEnum):
    RECORD_PAYMENT = "record_payment"
    START_SUBSCRIPTION = "start_subscription"
    RECORD_RETURN = "record_return"
    UNDO_PAYMENT = "undo_payment"
    WAIVE_DIFFERENCE = "waive_difference"
    # Fulfils any order, also a change or a trial. Claimed under its checkout's id.
    RAISE_INVOICE = "raise_invoice"
    # These two are claimed under "subscription:<id>".
    CANCEL_SUBSCRIPTION = "cancel_subscription"
    RESUME_SUBSCRIPTION = "resume_subscription"
    # The only one that goes to Primer. Claimed under "payment:<id>".
    REFUND_PAYMENT = "refund_payment"


class IntentState(StrEnum):
    OPEN = "open"
    DONE = "done"
    # Never answered, and never seen to have happened. A repeat uses the same key.
    LAPSED = "lapsed"
    # Got a server error, or was not sent. Chargebee may replay errors, so a repeat uses a new key.
    FAILED = "failed"
    REFUSED = "refused"


@dataclass(frozen=True)
class Intent:
    resource_id: str
    number: int
    action: Action
    subject: str
    parameters: dict[str, str | int]
    idempotency_key: str
    state: IntentState
    held_until: datetime
    created_at: datetime
    is_repeat: bool = False

    @property
    def is_in_doubt(self) -> bool:
        return self.state not in (IntentState.DONE, IntentState.REFUSED)


@dataclass(frozen=True)
class History:
    resource_id: str
    read_at: datetime
    # The latest intent of each subject, the very latest first.
    intents: list[Intent]

    @property
    def resource_name(self) -> str:
        is_named = self.resource_id.startswith(("subscription:", "payment:"))
        return self.resource_id.replace(":", " ", 1) if is_named else f"invoice {self.resource_id}"

    def wait_for_any_write(self) -> None:
        """Raise while a write may be in flight, as it could outdate what was just read."""
        last = self.intents[0] if self.intents else None
        if last is not None and last.state is IntentState.OPEN and last.held_until > self.read_at:
            # Its sender is probably about to finish, so look again well before the hold ends.
            wait = min(3, (last.held_until - self.read_at).total_seconds())
            raise RetryLater(f"a write to {self.resource_name} may be on its way", wait)

    def in_doubt(self, action: Action) -> list[Intent]:
        return [intent for intent in self.intents if intent.action is action and intent.is_in_doubt]

    def unanswered(self, action: Action, subject: str) -> Intent | None:
        for intent in self.intents:
            if (intent.action, intent.subject) == (action, subject):
                return intent if intent.state in (IntentState.OPEN, IntentState.LAPSED) else None
        return None


class Refused(Exception):
    """The provider said no. Read again before deciding what that means."""

    def __init__(self, answer: str, parameter: str = "") -> None:
        super().__init__(answer)
        self.parameter = parameter


class InDoubt(Exception):
    """The write may have happened. Read again; if it has not, give up for now with `error`."""

    def __init__(self, error: Exception) -> None:
        self.error = error


class ReadAgain(Exception):
    """Raised by a step that has more to write, to be run again on a fresh reading."""


@dataclass
class Attempt:
    """What a step knows: the resource's intents, and what came of its own earlier writes."""

    history: History
    refusals: list[str] = field(default_factory=list)
    refused_parameters: set[str] = field(default_factory=set)
    doubt: Exception | None = None

    def raise_if_in_doubt(self) -> None:
        """Leave the next try after an unknown outcome to the job, which backs off."""
        if self.doubt is not None:
            raise self.doubt

    def final_refusal(self) -> str | None:
        """Return the refusal to give up on. Ask when a fresh reading shows that the write is still needed."""
        self.raise_if_in_doubt()
        return self.refusals[-1] if len(self.refusals) >= _MAX_REFUSALS else None

    def forget_failures(self) -> None:
        """Call this when the step goes on to a different write."""
        self.refusals, self.refused_parameters, self.doubt = [], set(), None


class Writes:
    def __init__(
        self, database: Database, clock: Clock, request_timeout_seconds: float, *, read_only: bool
    ) -> None:
        self._read_only = read_only
        self._database = database
        self._clock = clock
        self._hold = SEND_WITHIN + timedelta(seconds=request_timeout_seconds)

    async def execute(
        self, resource_id: str, step: Callable[[Attempt], Awaitable[T]], history: History | None = None
    ) -> T:
        """Run `step`, which reads Chargebee, decides, and may `claim` and `send` a write.

        After a refusal or an unknown outcome it is run again, so that it decides on a fresh reading.
        The first run uses `history`, if it is this resource's. It must be older than what the step reads.
        """
        if history is None or history.resource_id != resource_id:
            history = await self.history(resource_id)
        attempt = Attempt(history)
        while True:
            try:
                return await step(attempt)
            except Refused as refusal:
                attempt.refusals.append(str(refusal))
                attempt.refused_parameters.add(refusal.parameter)
            except InDoubt as doubt:
                attempt.doubt = doubt.error
            except ReadAgain:
                pass
            attempt.history = await self.history(resource_id)

    async def history(self, resource_id: str, sql: Sql | None = None) -> History:
        return await self.reading_history(resource_id).run(sql or self._database)

    def reading_history(self, resource_id: str) -> Statement[History]:
        read_at = self._clock.now()
        return Statement(
            f"""SELECT DISTINCT ON (action, subject) {_COLUMNS} FROM intents WHERE invoice_id = $1
                ORDER BY action, subject, number DESC""",
            (resource_id,),
            lambda rows: History(
                resource_id, read_at, sorted(map(_intent_of, rows), key=lambda it: -it.number)
            ),
        )

    async def claim(
        self,
        sql: Sql,
        history: History,
        action: Action,
        subject: str,
        parameters: Parameters,
        repeating: Intent | None = None,
        *,
        hold: timedelta | None = None,
        first: Sequence[Statement[object]] = (),
        then: Sequence[Statement[object]] = (),
    ) -> Intent:
        """Insert the next intent, or raise if `history` is stale. A repeat keeps its key and parameters.

        It writes in one statement, which includes `first` and `then`, so it needs no transaction.
        """
        if self._read_only:  # The client would refuse as well, but a claim tells others that we may write.
            raise ReadOnly
        stale = RetryLater(f"another write to {history.resource_name} came first", retry_in=0.25)
        last = history.intents[0] if history.intents else None
        now = self._clock.now()
        history.wait_for_any_write()
        is_open = last is not None and last.state is IntentState.OPEN
        lapsing = [replace(_closing(last, IntentState.LAPSED), otherwise=stale)] if last and is_open else []
        if repeating and now - await first_used_at(sql, repeating) > KEY_LIFETIME:
            repeating = None
        intent = Intent(
            history.resource_id,
            last.number + 1 if last else 1,
            action,
            subject,
            repeating.parameters if repeating else dict(parameters),
            repeating.idempotency_key if repeating else f"paidup-{uuid.uuid4()}",
            IntentState.OPEN,
            now + (hold or self._hold),
            now,
            is_repeat=repeating is not None,
        )
        await together(sql, *first, *lapsing, replace(_inserting(intent), otherwise=stale), *then)
        return intent

    async def send(
        self,
        intent: Intent,
        write: Callable[[Parameters, str], Awaitable[WriteResult]],
        read: Callable[[bytes], T],
    ) -> T:
        """Send the write and return its reply. The intent stays open until the caller commits `finish`."""
        if self._clock.now() - intent.created_at > SEND_WITHIN:
            result = WriteResult(
                Outcome.NOT_SENT, error=RetryLater("the claim grew stale before it was used", 0)
            )
        else:
            result = await write(intent.parameters, intent.idempotency_key)
        error = result.error
        if error is None:
            try:
                return read(result.body)
            except Unreadable as unreadable:
                raise InDoubt(Unconfirmed(str(unreadable))) from unreadable
        if isinstance(error, Unavailable):
            # Reads that succeed keep the circuit closed while writes fail, so back off here.
            error.retry_in = max(error.retry_in, min(_LONGEST_PAUSE_SECONDS, 2 ** min(intent.number, 10)))
        if result.outcome is Outcome.NOT_SENT:
            await close_if_open(
                self._database, intent, IntentState.LAPSED if intent.is_repeat else IntentState.FAILED
            )
            raise error
        # An error for a repeated key may only mean that the first request is still running.
        is_bad_input = isinstance(error, Rejected) and _is_about_the_input(error)
        if result.outcome is Outcome.UNKNOWN or (
            intent.is_repeat and not result.replayed and not is_bad_input
        ):
            raise InDoubt(error if isinstance(error, RetryLater) else CallFailed(describe(error)))
        if isinstance(error, Rejected):
            await close_if_open(self._database, intent, IntentState.REFUSED)
            raise Refused(describe(error), error.parameter)
        await close_if_open(self._database, intent, IntentState.FAILED)
        raise InDoubt(error)


def _is_about_the_input(error: Rejected) -> bool:
    """Also a coupon that has run out, or a feature that the site lacks."""
    return error.code in ("param_wrong_value", "configuration_incompatible") or "coupon" in error.parameter


# The intents table


async def first_used_at(sql: Sql, intent: Intent) -> datetime:
    moment: datetime = await sql.fetchval(
        "SELECT min(created_at) FROM intents WHERE invoice_id = $1 AND idempotency_key = $2",
        intent.resource_id,
        intent.idempotency_key,
    )
    return moment


def _inserting(intent: Intent) -> Statement[bool]:
    return Statement(
        f"""INSERT INTO intents ({_COLUMNS}) VALUES ($1, $2, $3, $4, $5, $6, 'open', $7, $8)
            ON CONFLICT DO NOTHING RETURNING true""",
        (
            intent.resource_id,
            intent.number,
            intent.action,
            intent.subject,
            to_json(intent.parameters),
            intent.idempotency_key,
            intent.held_until,
            intent.created_at,
        ),
        bool,
    )


async def close_if_open(sql: Sql, intent: Intent, state: IntentState) -> bool:
    return await _closing(intent, state).run(sql)


def _closing(intent: Intent, state: IntentState) -> Statement[bool]:
    return Statement(
        """UPDATE intents SET state = $3 WHERE invoice_id = $1 AND number = $2 AND state = 'open'
           RETURNING true""",
        (intent.resource_id, intent.number, state),
        bool,
    )


async def give_up(sql: Sql, intent: Intent) -> None:
    """Mark as refused an intent whose hold is over, and of which Chargebee shows no trace."""
    await sql.execute(
        "UPDATE intents SET state = 'refused' WHERE invoice_id = $1 AND number = $2 AND state <> 'done'",
        intent.resource_id,
        intent.number,
    )


async def finish(
    transaction: Sql, resource_id: str, action: Action, subject: str, state: IntentState
) -> bool:
    return await finishing(resource_id, action, subject, state).run(transaction)


def finishing(resource_id: str, action: Action, subject: str, state: IntentState) -> Statement[bool]:
    """Settle a subject's latest intent, if any, now that Chargebee's state shows what came of it."""
    return Statement(
        """UPDATE intents SET state = $4
           WHERE invoice_id = $1 AND state <> 'done' AND number = (
               SELECT max(number) FROM intents WHERE invoice_id = $1 AND action = $2 AND subject = $3)
           RETURNING true""",
        (resource_id, action, subject, state),
        bool,
    )


async def lapse_abandoned_changes(sql: Sql, now: datetime) -> None:
    """Close unanswered cancel and resume intents once their hold is over. No job comes back to them."""
    await sql.execute(
        """UPDATE intents SET state = 'lapsed'
           WHERE state = 'open' AND action IN ('cancel_subscription', 'resume_subscription')
             AND held_until < $1""",
        now,
    )


async def last_start(sql: Sql, subscription_id: str) -> Intent | None:
    row = await sql.fetchrow(
        f"""SELECT {_COLUMNS} FROM intents WHERE action = 'start_subscription' AND subject = $1
           ORDER BY created_at DESC, number DESC LIMIT 1""",
        subscription_id,
    )
    return None if row is None else _intent_of(row)


async def starts_open_or_since(sql: Sql, since: datetime) -> list[Intent]:
    rows = await sql.fetch(
        f"""SELECT {_COLUMNS} FROM intents WHERE action = 'start_subscription'
           AND (state = 'open' OR (state = 'done' AND created_at >= $1))""",
        since,
    )
    return [_intent_of(row) for row in rows]


def _intent_of(row: Iterable[Any]) -> Intent:
    resource_id, number, action, subject, parameters, key, state, held_until, created_at = row
    sent = msgspec.json.decode(parameters, type=dict[str, str | int])
    return Intent(
        resource_id, number, Action(action), subject, sent, key, IntentState(state), held_until, created_at
    )
