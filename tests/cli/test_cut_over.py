import pytest

from paidup.invoices import cursor, cutover
from tests.support.processes import paidup

BACKWARDS = ("reconcile", "--since", "2026-03-02", "--until", "2026-03-01", "--apply")


async def test_a_refused_window_does_not_fix_the_cut_over(make_world, variables):
    watching = await make_world(read_only=True)
    await paidup("reconcile", variables=variables)
    status, _, errors = await paidup(*BACKWARDS, variables=variables)
    assert (status, "after --until" in errors) == (2, True)
    fixed = await cutover.start_from(watching.database)
    await watching.advance(60)
    await watching.pay_by_transfer(await watching.invoice())  # The old system grants this.
    await watching.advance(60)
    world = await make_world(start_from=watching.clock.now())
    await world.settle()
    assert (fixed, await world.balance()) == (None, 0)


async def test_on_a_new_database_only_a_command_that_runs_fixes_it(control, database, variables):
    status, _, errors = await paidup(*BACKWARDS, variables=variables)
    assert (status, "after --until" in errors, await cursor.read_from(database)) == (2, True, None)
    assert (await paidup("reconcile", "--apply", variables=variables))[0] == 0
    assert await cutover.start_from(database)


@pytest.mark.parametrize("command", [["reconcile"], ["replay", "--stuck"]], ids=" ".join)
async def test_after_watching_a_command_must_be_told_the_cut_over(make_world, variables, command):
    watching = await make_world(read_only=True)
    await watching.pay_by_transfer(await watching.invoice())
    await watching.advance(2)
    assert (await paidup("backfill", "--apply", variables=variables))[0] == 0
    status, _, errors = await paidup(*command, "--apply", variables=variables)
    assert (status, "PAIDUP_START_FROM" in errors) == (2, True)
    assert await cutover.start_from(watching.database) is None

    moment = watching.clock.now().replace(microsecond=0)
    told = variables | {"PAIDUP_START_FROM": moment.isoformat()}
    assert (await paidup(*command, "--apply", variables=told))[0] == 0
    assert await cutover.start_from(watching.database) == moment
