"""Database URLs as hosts print them, for libpq or for an ORM."""

from urllib.parse import parse_qsl, urlencode

# asyncpg would send these to Postgres as settings, which it refuses.
_FOR_OTHER_CLIENTS = frozenset(
    [
        "channel_binding",
        "connect_timeout",
        "fallback_application_name",
        "gssdelegation",
        "gssencmode",
        "hostaddr",
        "keepalives",
        "keepalives_count",
        "keepalives_idle",
        "keepalives_interval",
        "load_balance_hosts",
        "require_auth",
        "sslcertmode",
        "sslcompression",
        "sslsni",
        "tcp_user_timeout",
        "connection_limit",
        "pgbouncer",
        "pool_timeout",
        "schema",
        "socket_timeout",
        "sslaccept",
        "statement_cache_size",
        "supa",
    ]
)


def for_asyncpg(url: str) -> str:
    base, _, query = url.partition("?")
    given = dict(parse_qsl(query))
    kept = {name: value for name, value in given.items() if name not in _FOR_OTHER_CLIENTS}
    # asyncpg cannot bind to the channel, but can keep the encryption which that implies.
    if given.get("channel_binding") == "require" and kept.get("sslmode", "prefer") in ("allow", "prefer"):
        kept["sslmode"] = "require"
    return f"{base}?{urlencode(kept)}" if kept else base
