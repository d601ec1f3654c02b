"""Finds the user, credits and expiry columns of a file of balances.

A column is chosen unasked only if it has a usual name and no other column could be meant.
"""

import re
from collections.abc import Callable
from dataclasses import dataclass
from datetime import timedelta

from paidup.cli.files.cells import DATE, NUMBER, may_be_after
from paidup.cli.files.tables import HEADER_WITHIN_ROWS, Source, Table, find_table, key_of, quoted
from paidup.infra.clock import Clock
from paidup.infra.errors import PaidupError

# "Customer Id", customerId, customer[id], customers.id, and so on.
USER_ID = r"(chargebee|primer|subscriptions?|invoices?|transactions?)?(customer|user)s?id"
_OTHER_ID = r".*(chargebee|cb|external|account|billing|client|member|customer|user)s?(id|ref|number|no)|uu?id"
_USUAL = {
    "user": rf"{USER_ID}|(customer|user)s?|id",
    "credits": r"(opening|closing|remaining|current|available|unused)?(credits?|balance|credits?balance)"
    r"(remaining|left|available)?",
    "expiry": r"(credits?)?(expir(es?|y|ation)|(valid|good)(until|till?|to|through|thru))"
    r"(at|on|date|time)?(utc)?",
}
_MEANING = {
    "user": "the Chargebee customer id",
    "credits": "the credits that are left",
    "expiry": "when the credits expire",
}
# Beside a column of what was spent, "credits" may be what was bought.
_MAYBE_CREDITS = r".*(credit(?!card)|balance|remaining|available|spent|used|consumed|tokens|points).*"
_MAYBE_EXPIRY = (
    r".*(expir|valid(?!ated|from)|until|thr(ough|u)|deadline|useby).*|.*(ends?|^exp)(at|on|date|time)?"
)
_CODE = r".*(id|no|nr|number|phone|zip|code)|row|index"
_NOT_AN_AMOUNT = rf"{_CODE}|.*(name|year|at|date|time)|"
_OF_THE_PAST = r".*(creat|updat|modif|sign|join|regist|last(?!.*day|date)|since|start|birth|export|asof).*"
_CURRENCY_SIGN = r"[$\u00a2-\u00a5\u20a0-\u20bf]"


@dataclass(frozen=True)
class Named:
    """The columns that the operator has named. The expiry may be `none`."""

    user: str | None = None
    credits: str | None = None
    expiry: str | None = None


def find_columns(source: Source, named: Named) -> tuple[Table, int, int, int | None]:
    """Return the table, and the positions of its user, credits and expiry."""
    table = _table_in(source, named)
    has_no_expiry = (named.expiry or "").lower() == "none"
    names = (named.user, named.credits, None if has_no_expiry else named.expiry)
    user, credits, expiry = (None if name is None else table.column_named(name) for name in names)
    free = set(range(len(table.header))) - {user, credits, expiry}
    if user is None:
        # Beside `user_id`, `id` is the row's own and `Customer` is a name.
        usual = USER_ID if table.columns_like(USER_ID) else _USUAL["user"]
        user = _choose(table, "user", free & set(table.columns_like(f"{usual}|{_OTHER_ID}")))
    free -= {user}
    expiries = _possible_expiries(table, free)
    if credits is None:
        credits = _choose(table, "credits", _possible_credits(table, free - expiries))
    if expiry is None and expiries and not has_no_expiry:
        expiry = _choose(table, "expiry", expiries)
    if len({user, credits, expiry}) < 3:
        raise PaidupError(f"{source.name}: one column cannot hold two things")
    return table, user, credits, expiry


def is_numeric(table: Table, column: int) -> bool:
    """Whether a column holds only numbers, and not just ones that could be the tail of 1,200."""
    if _holding(table, {column}, lambda cell: not NUMBER.fullmatch(cell)):
        return False
    is_named_so = column in table.columns_like(f"{_CODE}|{_MAYBE_CREDITS}")
    return is_named_so or bool(_holding(table, {column}, lambda cell: not re.match(r"\d{3}\b", cell)))


def _table_in(source: Source, named: Named) -> Table:
    user = re.escape(key_of(named.user)) if named.user else f"{_USUAL['user']}|{_OTHER_ID}"
    credits = re.escape(key_of(named.credits)) if named.credits else _MAYBE_CREDITS

    def is_header(keys: list[str]) -> bool:
        users, amounts = (
            {at for at, key in enumerate(keys) if re.fullmatch(it, key)} for it in (user, credits)
        )
        return bool(users and amounts and len(users | amounts) > 1)

    if table := find_table(source, is_header):
        return table
    first = find_table(source, lambda keys: sum(map(bool, keys)) > 1)
    raise PaidupError(
        f"{source.name} has no header with the columns {quoted(named.user or 'user_id')} and "
        f"{quoted(named.credits or 'credits')} in its first {HEADER_WITHIN_ROWS} rows. "
        + (f"Line {first.header_line} has {first.names()}. " if first else "")
        + "Put that header at the top, or name the columns with --user-column and --credits-column."
    )


def _possible_credits(table: Table, free: set[int]) -> set[int]:
    """Any column of amounts could be what is left. Beside a currency, a balance may be money."""
    amounts = _holding(table, free - set(table.columns_like(_NOT_AN_AMOUNT)), NUMBER.fullmatch)
    amounts -= _holding(table, amounts, lambda cell: not NUMBER.fullmatch(cell) or DATE.match(cell))
    return amounts | (free & set(table.columns_like(f"{_MAYBE_CREDITS}|.*currency.*")))


def _possible_expiries(table: Table, free: set[int]) -> set[int]:
    """Any column with a future date could be the expiry. So could any other dates, if none is named so."""
    found = free & set(table.columns_like(f"{_USUAL['expiry']}|{_MAYBE_EXPIRY}"))
    free = free - set(table.columns_like(_USUAL["credits"]))
    found = found or _holding(table, free - set(table.columns_like(_OF_THE_PAST)), DATE.match)
    tomorrow = Clock().now() + timedelta(days=1)  # Today's local times can be ahead of UTC.
    free -= found | set(table.columns_like(_CODE))
    return found | _holding(table, free, lambda cell: may_be_after(cell, tomorrow))


def _holding(table: Table, columns: set[int], passes: Callable[[str], object]) -> set[int]:
    """Return those of the columns in which some cell passes."""
    found: set[int] = set()
    for _, cells in table.rows() if columns else ():
        found.update(at for at in columns - found if cells[at] and passes(cells[at]))
    return found


def _choose(table: Table, role: str, candidates: set[int]) -> int:
    if len(candidates) == 1:
        [column] = candidates
        if column in table.columns_like(_USUAL[role]) and not re.search(_CURRENCY_SIGN, table.header[column]):
            return column
    doubt = f"{table.names(sorted(candidates))} could be" if candidates else "no column is known to be"
    otherwise = ", or give --expiry-column none" if role == "expiry" else ""
    raise PaidupError(
        f"{table.source.name}: {doubt} {_MEANING[role]}. Name the column with --{role}-column{otherwise}."
    )
