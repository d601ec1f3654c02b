"""The clients in examples/, run against a real `paidup serve`."""

import fcntl
import re
import shutil
import sys
from dataclasses import replace
from pathlib import Path

import pytest

from paidup.api import rpcs
from paidup.infra.database import DatabaseUnavailable
from tests.support.client import TOKEN
from tests.support.processes import paidup as run
from tests.support.relay import Relay
from tests.support.waiting import eventually

EXAMPLES = Path(__file__).parents[2] / "examples"
TYPESCRIPT = EXAMPLES / "typescript"


async def python():
    return [sys.executable, EXAMPLES / "python" / "buy.py"]


async def typescript(name="buy.js"):
    if not (shutil.which("node") and shutil.which("npm")):
        pytest.skip("Node.js and npm are not installed")
    if not (TYPESCRIPT / "node_modules").exists():
        pytest.skip("Needs `npm ci` in examples/typescript, which scripts/test-long runs on Node.js 20+")
    with (TYPESCRIPT / "package.json").open() as lock:  # Another worker may be building too.
        fcntl.flock(lock, fcntl.LOCK_EX)
        status, output, errors = await run("run", "build", program=["npm", "--prefix", TYPESCRIPT])
    assert status == 0, output + errors
    return ["node", TYPESCRIPT / "dist" / name]


@pytest.mark.parametrize("build", [python, typescript])
async def test_an_example_buys_a_plan_waits_for_its_credits_and_spends(
    build, start, sandbox, control, database
):
    program = await build()
    # With no webhook, and a first try that fails, the client has to submit the payment and then wait.
    await control.configure(tax_percent=20)
    await control.create_customer("user-1")
    await control.add_fault("chargebee", "error", path="/record_payment", status=503)
    [replica] = await start(1)

    async def catalog_is_copied():
        return await database.fetchval("SELECT count(*) FROM item_prices") == 3

    async def buy():
        variables = {"PAIDUP_SERVICE_TOKEN": TOKEN, "no_proxy": "127.0.0.1"}
        return await run(replica.grpc_address, sandbox.url, "user-1", variables=variables, program=program)

    await eventually(catalog_is_copied)
    status, output, errors = await buy()
    assert status == 0, errors
    assert output.splitlines() == [
        "pro-USD: 100 credits for 1000 cents",
        "max-USD: 300 credits for 3000 cents",
        "topup-USD: 100 credits for 1000 cents",
        "Paying 1200 cents for pro-USD",
        "Balance: 100",
        "Balance after spending 5: 95",
    ]
    [invoice] = await control.books("invoice")
    assert (invoice["status"], invoice["amount_paid"]) == ("paid", 1200)

    status, _, errors = await buy()
    assert status == 1
    assert "FAILED_PRECONDITION: this user has a subscription already" in errors


async def test_the_connect_example_pays_once_though_answers_are_lost(world, monkeypatch):
    program = await typescript("hold.js")

    def lose_first_answer(method, mishap):
        rpc = rpcs.RPCS[method]

        async def handler(*arguments):
            monkeypatch.setitem(rpcs.RPCS, method, rpc)
            answer = await rpc.handler(*arguments)
            mishap()
            return answer

        monkeypatch.setitem(rpcs.RPCS, method, replace(rpc, handler=handler))

    def fail():
        raise DatabaseUnavailable(OSError())

    async with Relay(lambda: world.app.settings.http_port) as relay:
        lose_first_answer("HoldCredits", fail)
        lose_first_answer("CaptureHold", relay.cut)
        url, variables = f"http://127.0.0.1:{relay.port}", {"PAIDUP_SERVICE_TOKEN": TOKEN}
        status, output, errors = await run(url, "user-1", variables=variables, program=program)
    shown = re.findall(r"```text\n(.*?)```", (EXAMPLES / "README.md").read_text(), re.DOTALL)[1]
    assert (status, output) == (0, shown), errors
    assert [credits for _, credits in await world.entries()] == [100, -60, 60, -45, -50, 50]


def test_the_lock_file_names_no_registry():
    assert '"resolved"' not in (TYPESCRIPT / "package-lock.json").read_text()
