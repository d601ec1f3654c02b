"""With no DATABASE_URL, commands use the data of `paidup serve --local`."""

import asyncio
import shutil
from contextlib import asynccontextmanager

import pytest

from paidup.devtools.demo.replica import Replica
from paidup.devtools.servers.folders import temporary_folder
from paidup.devtools.servers.processes import stop
from tests.support.processes import paidup


@pytest.fixture
def folder():
    # Not tmp_path, which `nobody` cannot enter when the tests run as root.
    with temporary_folder() as path:
        yield path


@pytest.fixture
def local(variables):
    return {name: it for name, it in variables.items() if not name.endswith(("DATABASE_URL", "REDIS_URL"))}


@asynccontextmanager
async def serving(variables, data_dir):
    replica = Replica(variables, data_dir.with_suffix(".log"), "--local", "--data-dir", str(data_dir))
    try:
        await replica.wait_until_ready()
        yield
    finally:
        await asyncio.to_thread(stop, replica.process, 30)


async def test_the_advice_of_a_refused_start_can_be_followed(control, local, folder):
    invoice = await control.create_invoice("user-1", "topup-USD")
    await control.create_payment(invoice["id"], "user-1", 1000, webhook=False)
    status, _, errors = await paidup("serve", "--local", "--data-dir", str(folder / "a"), variables=local)
    assert (status, "`paidup cutover`" in errors) == (2, True)

    assert (await paidup("cutover", "--help", variables=local))[2] == ""
    status, _, errors = await paidup("cutover", variables=local)
    assert (status, f"PAIDUP_LOCAL_DATA_DIR={folder / 'a'}" in errors) == (2, True)
    named = local | {"PAIDUP_LOCAL_DATA_DIR": str(folder / "a")}
    status, output, errors = await paidup("cutover", variables=named)
    assert (status, output.startswith("Stage: new"), str(folder / "a") in errors) == (1, True, True)
    assert not (folder / "a/postgres/postmaster.pid").exists()


async def test_a_command_never_chooses_between_two_data_folders(control, local, folder, variables):
    def in_folder(name):
        return {"PAIDUP_LOCAL_DATA_DIR": str(folder / name)}

    async with serving(local, folder / "a"):
        assert (await paidup("queues", "pause", "renewals", "--reason", "test"))[0] == 0
        for meant_elsewhere in ({"DATABASE_URL": ""}, {"PAIDUP_REDIS_URL": variables["PAIDUP_REDIS_URL"]}):
            status, _, errors = await paidup("queues", variables=meant_elsewhere)
            assert (status, "DATABASE_URL" in errors, "local" in errors) == (2, True, False)
        async with serving(local, folder / "b"):
            status, _, errors = await paidup("queues")
            assert (status, f"={folder / 'a'}" in errors, f"={folder / 'b'}" in errors) == (2, True, True)
            assert "PAUSED" in (await paidup("queues", variables=in_folder("a")))[1]
            assert "open" in (output := (await paidup("queues", variables=in_folder("b")))[1])
            assert "PAUSED" not in output
        assert (await paidup("queues"))[0] == 2

    assert (await paidup("queues", variables=variables))[::2] == (0, "")
    status, _, errors = await paidup("migrate", variables=in_folder("c"))
    assert (status, "has kept no data" in errors, (folder / "c").exists()) == (2, True, False)
    shutil.rmtree(folder / "b")
    assert (await paidup("queues"))[:2] == (2, "")
    assert "PAUSED" in (await paidup("queues", variables=in_folder("a")))[1]
