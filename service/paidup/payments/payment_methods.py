"""A user's saved cards: which are theirs, which is the default, and adding, choosing and removing one.

The cards are in Primer's vault. Primer's calls take a token and no customer, so every change starts from the
user's own list. Users see only an id that is derived from the card, and cannot be charged.
"""

import hashlib
import math
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from datetime import UTC, datetime, timedelta

import structlog

from paidup.context import Context
from paidup.customers import repository as customer_repository
from paidup.customers import service as customers
from paidup.infra.clock import as_utc, from_unix
from paidup.infra.database import Sql
from paidup.infra.errors import NotFound, NotPossible, PaidupError, RefusalReason
from paidup.payments import collection_lock, repository
from paidup.providers.primer.records import PaymentDetails, PaymentInstrument
from paidup.wallet import repository as wallets
from paidup.wallet import transfers

log = structlog.get_logger()

# Stands for the default's id in a request.
DEFAULT = "default"
LONG_AGO = datetime.fromtimestamp(0, UTC)
# For one user. Each new card can be charged at once, so more would be of use for testing stolen cards.
MAX_A_DAY = {"session": 20, "save": 5}
_DAY = timedelta(days=1)


class InvalidCardToken(PaidupError):
    def __init__(self) -> None:
        super().__init__("Primer did not accept payment_method_token; enter the card again")


class TooManyCards(PaidupError):
    def __init__(self, wait: timedelta) -> None:
        self.retry_in_seconds = math.ceil(wait.total_seconds())
        super().__init__(f"this user has tried to add too many cards; try again in {self.retry_in_seconds} s")


@dataclass(frozen=True)
class SavedMethod:
    """One token in the vault. A card that was saved twice has two, with one `id`."""

    instrument: PaymentInstrument = field(repr=False)
    # The customer id that Primer keeps it under, which a merge in Chargebee does not change.
    owner_id: str
    # False if it was saved by someone else who had that id, before or after a merge or a deletion.
    is_theirs: bool = True
    # When the user chose it as the default.
    chosen_at: datetime | None = None

    @property
    def token(self) -> str:
        return self.instrument.token

    @property
    def card(self) -> str:
        """The same for every token of one card."""
        return self.instrument.analytics_id or self.token

    @property
    def id(self) -> str:
        return f"pm_{_digest(self.card)}"

    @property
    def saved_at(self) -> datetime:
        return as_utc(self.instrument.created_at) if self.instrument.created_at else LONG_AGO

    @property
    def is_usable(self) -> bool:
        return self.is_theirs and not self.instrument.deleted


# Reading


async def vault_of(ctx: Context, user_id: str) -> list[SavedMethod]:
    """Return every token under the user's present and former ids, deleted ones too."""
    user_ids = [user_id, *await customer_repository.former_ids(ctx.database, user_id)]
    merged_at = await wallets.last_emptied(ctx.database, user_ids[1:])
    own_since = await _own_since(ctx.database, user_id)
    vault = []
    for owner_id in user_ids:
        for instrument in await ctx.primer.saved_methods(owner_id, deleted_too=True):
            method = SavedMethod(instrument, owner_id)
            if owner_id == user_id:
                is_theirs = own_since is None or method.saved_at > own_since
            else:
                is_theirs = method.saved_at <= merged_at[owner_id]
            vault.append(replace(method, is_theirs=is_theirs))
    choices = await ctx.database.fetch(
        "SELECT * FROM default_payment_methods WHERE user_id = ANY($1) ORDER BY array_position($1, user_id)",
        user_ids,
    )
    for choice in choices:
        if chosen := next((it for it in cards_in(vault) if it.id == choice["method_id"]), None):
            return [replace(it, chosen_at=choice["chosen_at"]) if it is chosen else it for it in vault]
    return vault


async def _own_since(sql: Sql, user_id: str) -> datetime | None:
    """Return when the id last changed hands: its customer was deleted, or merged into another."""
    deleted_at = await customers.deleted_at(sql, user_id)
    times = [from_unix(deleted_at)] if deleted_at else []
    if emptied_at := (await wallets.last_emptied(sql, [user_id])).get(user_id):
        came_back = any(it.from_user_id == user_id for it in await transfers.inward(sql, user_id))
        times += [] if came_back else [emptied_at]
    return max(times, default=None)


def cards_in(vault: Sequence[SavedMethod]) -> list[SavedMethod]:
    """Return the newest usable token of each card, the newest first."""
    newest = {it.card: it for it in sorted(vault, key=lambda it: it.saved_at) if it.is_usable}
    return sorted(newest.values(), key=lambda it: it.saved_at, reverse=True)


async def cards_of(ctx: Context, user_id: str) -> list[SavedMethod]:
    """Return the user's cards: the default first, then the newest."""
    return await _default_first(ctx, await vault_of(ctx, user_id))


async def has_any(ctx: Context, user_id: str) -> bool:
    return bool(cards_in(await vault_of(ctx, user_id)))


async def find(ctx: Context, user_id: str, method_id: str) -> SavedMethod:
    """Return the user's card with this id, or the default."""
    if method_id != DEFAULT:
        return _named(cards_in(await vault_of(ctx, user_id)), method_id)
    if cards := await cards_of(ctx, user_id):
        return cards[0]
    raise NotPossible(RefusalReason.NO_PAYMENT_METHOD, "the user has no saved card")


def _named(methods: Sequence[SavedMethod], method_id: str) -> SavedMethod:
    for method in methods:
        if method.id == method_id:
            return method
    raise NotFound("the user has no such payment method")


async def _default_first(ctx: Context, vault: Sequence[SavedMethod]) -> list[SavedMethod]:
    """The default is the user's choice. Without one it is Primer's, unless a newer card has paid since."""
    cards = cards_in(vault)
    default = next((it.card for it in cards if it.chosen_at), None)
    if default is None and len(cards) > 1:
        likely = {it.card for it in vault if it.is_usable and it.instrument.default}
        if cards[0].card not in likely and (payment := await _last_payment(ctx, vault)):
            likely |= {it.card for it in used_by(payment, vault)}
        default = next((it.card for it in cards if it.card in likely), None)
    return sorted(cards, key=lambda it: it.card != default)


async def _last_payment(ctx: Context, vault: Sequence[SavedMethod]) -> PaymentDetails | None:
    """Fetch the last payment that was not for a top-up."""
    payment_id = await ctx.database.fetchval(
        """SELECT id FROM payments WHERE user_id = ANY($1) AND state = 'completed'
             AND NOT EXISTS (SELECT FROM checkouts WHERE id = payments.checkout_id AND kind = 'top_up')
           ORDER BY paid_at DESC NULLS LAST LIMIT 1""",
        list({it.owner_id for it in vault}),
    )
    return await ctx.primer.details(payment_id) if payment_id else None


def used_by(payment: PaymentDetails, vault: Sequence[SavedMethod]) -> list[SavedMethod]:
    """Return the token that made the payment, or else the tokens of its card."""
    used = payment.payment_method
    if used is None:
        return []
    # A first payment can show a token for a single use, while its card was saved under another.
    same = [it for it in vault if it.token == used.payment_method_token]
    return same or [it for it in vault if it.card == used.analytics_id]


async def added_ids(sql: Sql, vault: Sequence[SavedMethod]) -> set[str]:
    """Return the ids of the cards that were added on purpose, and not saved by a payment."""
    rows = await sql.fetch(
        "SELECT result FROM card_setups WHERE user_id = ANY($1) AND step = 'save' AND result IS NOT NULL",
        list({it.owner_id for it in vault}),
    )
    return {row[0] for row in rows}


# Adding


async def open_session(ctx: Context, user_id: str, key: str) -> str:
    """Return the client token of a session to enter a card in. A repeat gets the same one."""
    if client_token := await _begin_step(ctx, user_id, "session", key):
        return client_token
    session = await ctx.primer.create_card_session(user_id)
    return await _finish_step(ctx.database, user_id, "session", key, session.client_token)


async def save(
    ctx: Context, user_id: str, single_use_token: str, *, as_default: bool
) -> tuple[SavedMethod, bool]:
    """Save the card that the SDK tokenized. Returns it, and whether it is the default."""
    request = _digest(single_use_token)
    method_id = await _begin_step(ctx, user_id, "save", request)
    token = None if method_id else await ctx.primer.save_method(user_id, single_use_token)
    vault = await vault_of(ctx, user_id)
    # Primer answers a token that is already saved with that token, also if it is another customer's.
    saved = next((it for it in vault if it.is_usable and (it.token == token or it.id == method_id)), None)
    if saved is None:
        raise InvalidCardToken
    if method_id is None:
        if as_default:
            vault = await _choose(ctx, user_id, vault, saved.id)
        async with ctx.database.transaction() as transaction:
            await _finish_step(transaction, user_id, "save", request, saved.id)
            await _retry_what_waits(transaction, user_id, ctx.clock.now())
        log.info("payment_method_saved", payment_method_id=saved.id)
    cards = await _default_first(ctx, vault)
    return _named(cards, saved.id), cards[0].id == saved.id


async def _begin_step(ctx: Context, user_id: str, step: str, request: str) -> str | None:
    """Count a new request towards the day's limit. Returns the result of a repeat, if it has one."""
    now = ctx.clock.now()
    async with ctx.database.transaction() as transaction:
        await collection_lock.lock_payer(transaction, user_id)
        rows = await transaction.fetch(
            """SELECT * FROM card_setups
               WHERE user_id = $1 AND step = $2 AND (request = $3 OR created_at > $4) ORDER BY created_at""",
            user_id,
            step,
            request,
            now - _DAY,
        )
        for row in rows:
            if row["request"] == request:
                result: str | None = row["result"]
                return result
        if len(rows) >= MAX_A_DAY[step]:
            raise TooManyCards(rows[0]["created_at"] + _DAY - now)
        # Primer's sessions last a day.
        await transaction.execute(
            "DELETE FROM card_setups WHERE user_id = $1 AND step = 'session' AND created_at <= $2",
            user_id,
            now - _DAY,
        )
        await transaction.execute(
            "INSERT INTO card_setups (user_id, step, request, created_at) VALUES ($1, $2, $3, $4)",
            user_id,
            step,
            request,
            now,
        )
    return None


async def _finish_step(sql: Sql, user_id: str, step: str, request: str, result: str) -> str:
    """Return the first result that was stored."""
    first = await sql.fetchval(
        """UPDATE card_setups SET result = coalesce(result, $4)
           WHERE user_id = $1 AND step = $2 AND request = $3 RETURNING result""",
        user_id,
        step,
        request,
        result,
    )
    return first or result


# Choosing and removing. Each returns the cards as they are afterwards.


async def set_default(ctx: Context, user_id: str, method_id: str) -> list[SavedMethod]:
    return await _default_first(ctx, await _choose(ctx, user_id, await vault_of(ctx, user_id), method_id))


async def remove(ctx: Context, user_id: str, method_id: str) -> list[SavedMethod]:
    """Delete every token of the card. If it was the default, the next card takes its place."""
    vault = await vault_of(ctx, user_id)
    _named([it for it in vault if it.is_theirs], method_id)
    cards = await _default_first(ctx, vault)
    for method in vault:
        if method.id == method_id and method.is_usable:
            await ctx.primer.delete_method(method.token)
            log.info("payment_method_removed", payment_method_id=method_id)
    left = [it for it in cards if it.id != method_id]
    async with ctx.database.transaction() as transaction:
        await transaction.execute(
            "DELETE FROM default_payment_methods WHERE user_id = ANY($1) AND method_id = $2",
            [user_id, *(it.owner_id for it in vault)],
            method_id,
        )
        if left and cards[0].id == method_id:
            await _store_choice(transaction, user_id, left[0].id, ctx.clock.now())
        await _retry_what_waits(transaction, user_id, ctx.clock.now())
    return left


async def _choose(
    ctx: Context, user_id: str, vault: Sequence[SavedMethod], method_id: str
) -> list[SavedMethod]:
    """Return the vault as it is with that card chosen."""
    chosen, now = _named(cards_in(vault), method_id), ctx.clock.now()
    if not chosen.instrument.default and not await ctx.primer.make_default(chosen.token):
        raise NotFound("the payment method has just been removed")
    async with ctx.database.transaction() as transaction:
        await _store_choice(transaction, user_id, method_id, now)
    return [replace(it, chosen_at=now if it is chosen else None) for it in vault]


async def _store_choice(transaction: Sql, user_id: str, method_id: str, now: datetime) -> None:
    is_new = await transaction.fetchval(
        """INSERT INTO default_payment_methods AS old (user_id, method_id, chosen_at) VALUES ($1, $2, $3)
           ON CONFLICT (user_id) DO UPDATE SET method_id = $2, chosen_at = $3 WHERE old.method_id <> $2
           RETURNING true""",
        user_id,
        method_id,
        now,
    )
    if is_new:
        await _retry_what_waits(transaction, user_id, now)


async def _retry_what_waits(transaction: Sql, user_id: str, now: datetime) -> None:
    await repository.wake_dunning_of(transaction, user_id, now)
    await repository.wake_auto_top_up(transaction, user_id, now)


def _digest(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()[:24]
