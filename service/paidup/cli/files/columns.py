"""Which columns of a file hold the user, the credits and their expiry. Where several could, it asks."""

import re
from collections.abc import Sequence
from dataclasses import dataclass

from paidup.cli.files.tables import USER_COLUMN, VAGUE_USER_COLUMN, Source, Table, find_table, key_of, quoted
from paidup.infra.clock import Clock
from paidup.infra.errors import PaidupError

NO_COLUMN = "none"
_SAMPLES = 50


@dataclass(frozen=True)
class Named:
    """The columns that the operator has named."""

    user: str | None = None
    credits: str | None = None
    expiry: str | None = None


@dataclass(frozen=True)
class Columns:
    user: int
    credits: int
    expiry: int | None


@dataclass(frozen=True)
class _Role:
    what: str
    option: str
    # Names that settle it, if no other column could be meant; and names that could be meant.
    sure: re.Pattern[str]
    possible: re.Pattern[str]


_USER = _Role(
    "the Chargebee customer id",
    "--user-column",
    re.compile(f"{USER_COLUMN.pattern}|{VAGUE_USER_COLUMN.pattern}|id"),
    re.compile(
        r".*(chargebee|cb|external|account|billing|client|member|customer|user)s?(id|ref|number|no)|uu?id"
    ),
)
_CREDITS = _Role(
    "the credits that are left",
    "--credits-column",
    re.compile(
        r"(opening|closing|remaining|current|available|unused)?(credits?|balance|credits?balance)"
        r"(remaining|left|available)?"
    ),
    # Beside what was spent, a column of credits may be what was bought.
    re.compile(r".*(credit(?!card)|balance|remaining|available|unused|spent|used|consumed|tokens|points).*"),
)
_EXPIRY = _Role(
    "when the credits expire",
    "--expiry-column",
    re.compile(
        r"(credits?)?(expir(es?|y|ation)|(valid|good)(until|till?|to|through|thru))(at|on|date|time)?(utc)?"
    ),
    re.compile(
        r".*(expir|valid(?!ated|from)|until|through|thru|deadline|useby).*|.*ends?(at|on|date|time)?|exp(date)?"
    ),
)
_MONEY = re.compile(r"[$\u00a2-\u00a5\u20a0-\u20bf]")
# Names of columns whose numbers count nothing, and of those whose dates tell of the past.
_NO_AMOUNT = re.compile(r".*(id|no|nr|number|phone|zip|code|name|year|at|date|time)|row|index|")
_OF_THE_PAST = re.compile(r".*(creat|updat|modif|sign|join|regist|last|since|start|birth|export|asof).*")
_NUMBER = re.compile(r"[-+(]?[\d\s.,']+[-)]?")
_DATE = re.compile(r"\d{1,4}([-/.])\d\d?\1\d{1,4}\b|(\d\d?\W+[^\W\d]{3,}|[^\W\d]{3,}\W+\d\d?)\W+\d{2,4}\b")


def find_columns(source: Source, named: Named) -> tuple[Table, Columns]:
    table = find_table(source, lambda keys: _is_header(keys, named))
    if table is None:
        raise _no_header(source, named)
    wants_no_expiry = (named.expiry or "").lower() == NO_COLUMN
    user, credits = _named(table, named.user), _named(table, named.credits)
    expiry = None if wants_no_expiry else _named(table, named.expiry)
    free = [at for at in range(len(table.header)) if at not in (user, credits, expiry)]

    dated = [at for at in free if _could_be(_EXPIRY, key_of(table.header[at]))]
    if user is None:
        user = _the_one(table, _USER, _users_among(table, free))
    free = [at for at in free if at != user]
    samples = _samples(table, free) if credits is None or not (expiry is not None or wants_no_expiry) else {}
    dated = dated or [at for at in samples if _may_be_expiries(key_of(table.header[at]), samples[at])]
    if credits is None:
        credits = _the_one(
            table, _CREDITS, _credits_among(table, [at for at in free if at not in dated], samples)
        )
    if expiry is None and not wants_no_expiry and dated:
        expiry = _the_one(table, _EXPIRY, dated)
    if len({user, credits, expiry}) < 3:
        raise PaidupError(f"{source.name}: one column cannot hold two things")
    return table, Columns(user, credits, expiry)


def _could_be(role: _Role, key: str) -> bool:
    return bool(role.sure.fullmatch(key) or role.possible.fullmatch(key))


def _is_header(keys: list[str], named: Named) -> bool:
    users, credits = (
        {at for at, key in enumerate(keys) if (key == key_of(name) if name else _could_be(role, key))}
        for role, name in ((_USER, named.user), (_CREDITS, named.credits))
    )
    return bool(users and credits and len(users | credits) > 1)


def _no_header(source: Source, named: Named) -> PaidupError:
    wanted = f"{quoted(named.user or 'user_id')} and {quoted(named.credits or 'credits')}"
    first = find_table(source, lambda keys: sum(map(bool, keys)) > 1)
    seen = (
        f" Line {first.header_line} has {_names(first, range(min(20, len(first.header))))}." if first else ""
    )
    return PaidupError(
        f"{source.name} has no header with the columns {wanted}.{seen} "
        "Add that header, or name the columns with --user-column and --credits-column."
    )


def _named(table: Table, name: str | None) -> int | None:
    if name is None:
        return None
    exact = [at for at, header in enumerate(table.header) if header.casefold() == name.strip().casefold()]
    places = exact or [at for at, header in enumerate(table.header) if key_of(header) == key_of(name)]
    if len(places) != 1:
        raise PaidupError(
            f"{table.source.name} has {'more than one' if places else 'no'} column {quoted(name)}"
        )
    return places[0]


def _users_among(table: Table, free: list[int]) -> list[int]:
    """Beside `user_id`, `id` is the row's own and `Customer` is a name."""
    keys = {at: key_of(table.header[at]) for at in free}
    has_a_plain_one = any(map(USER_COLUMN.fullmatch, keys.values()))
    return [
        at
        for at, key in keys.items()
        if USER_COLUMN.fullmatch(key)
        or _USER.possible.fullmatch(key)
        or (_USER.sure.fullmatch(key) and not has_a_plain_one)
    ]


def _samples(table: Table, places: list[int]) -> dict[int, list[str]]:
    """Each column's first cells that are not empty, however far down those are."""
    samples: dict[int, list[str]] = {at: [] for at in places}
    wanting = set(places)
    for _, cells in table.rows():
        for at in [at for at in wanting if cells[at]]:
            samples[at].append(cells[at])
            if len(samples[at]) == _SAMPLES:
                wanting.remove(at)
        if not wanting:
            break
    return samples


def _credits_among(table: Table, places: list[int], samples: dict[int, list[str]]) -> list[int]:
    """Any other column of amounts could be what is left. A currency beside a balance makes that money."""

    def could_be(key: str, cells: list[str]) -> bool:
        has_amounts = bool(cells) and all(map(_NUMBER.fullmatch, cells)) and not any(map(_DATE.match, cells))
        return (
            _could_be(_CREDITS, key) or "currency" in key or (has_amounts and not _NO_AMOUNT.fullmatch(key))
        )

    return [at for at in places if could_be(key_of(table.header[at]), samples[at])]


def _may_be_expiries(key: str, cells: list[str]) -> bool:
    """Whatever the column is called, and in whichever language."""
    now = Clock().now().timestamp()
    unix_times = [int(cell[:10]) for cell in cells if re.fullmatch(r"[1-4]\d{9}(\d{3})?", cell)]
    is_ahead = any(it > now for it in unix_times) and not re.search("id$|phone", key)
    return not _OF_THE_PAST.fullmatch(key) and (is_ahead or any(map(_DATE.match, cells)))


def _the_one(table: Table, role: _Role, places: list[int]) -> int:
    name = table.header[places[0]] if places else ""
    if len(places) == 1 and role.sure.fullmatch(key_of(name)) and not _MONEY.search(name):
        return places[0]
    doubt = f"{_names(table, places)} could be" if places else "no column is known to be"
    otherwise = f", or give {role.option} {NO_COLUMN}" if role is _EXPIRY else ""
    raise PaidupError(
        f"{table.source.name}: {doubt} {role.what}. Name the column with {role.option}{otherwise}."
    )


def _names(table: Table, places: Sequence[int]) -> str:
    return ", ".join(quoted(table.header[at]) for at in places)
