from datetime import timedelta

from paidup.infra.audit import Operator
from paidup.reconciliation import service as reconciliation
from paidup.reconciliation.model import Request

ON_CALL = Operator("on-call", "a test")


async def reconcile(world, apply=False, grace=0, since=None, until=None, complete=True, **request):
    """Whatever else a test is about, the totals of a complete run must tie out."""
    until = until or world.clock.now() + timedelta(seconds=2)
    request = Request(since or until - timedelta(days=30), until, grace_seconds=grace, **request)
    result = await reconciliation.reconcile(world.app, request, repair_as=ON_CALL if apply else None)
    if complete:
        assert result.errors == []
        assert result.explained() == {currency: it.difference for currency, it in result.totals.items()}
    return result


def gaps(result, *fields):
    fields = fields or ("kind", "state", "difference")
    return sorted(tuple(getattr(gap, field) for field in fields) for gap in result.gaps)


async def everything_stored(world):
    """The tables that hold money or its traces."""
    tables = (
        "ledger_entries",
        "wallets",
        "lots",
        "payments",
        "invoices",
        "subscriptions",
        "intents",
        "audit_log",
    )
    stored = {name: await world.database.fetch(f"SELECT * FROM {name} ORDER BY 1, 2") for name in tables}
    return stored | {"findings": await world.database.fetch("SELECT id, state FROM findings ORDER BY id")}


async def provider_writes(world):
    return await world.requests("chargebee", "POST") + await world.requests("primer", "POST")
