"""Local PostgreSQL and Redis, for the demo, the tests and `paidup serve --local`."""

import contextlib
from pathlib import Path
from typing import Self

from paidup.devtools.servers.postgres import Postgres
from paidup.devtools.servers.redis import Redis


class LocalServers:
    """Both servers for the length of a `with` block. PostgreSQL's data is kept if `data_dir` is given."""

    def __init__(self, data_dir: Path | None = None, **postgres_settings: str) -> None:
        self.postgres = Postgres(data_dir, **postgres_settings)
        self.redis = Redis()

    def __enter__(self) -> Self:
        with contextlib.ExitStack() as stack:
            stack.enter_context(self.postgres)
            stack.enter_context(self.redis)
            self._cleanup = stack.pop_all()
        return self

    def __exit__(self, *_: object) -> None:
        self._cleanup.close()

    @property
    def database_url(self) -> str:
        return self.postgres.url

    @property
    def redis_url(self) -> str:
        return self.redis.url
