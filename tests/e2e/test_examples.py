"""The clients in examples/, run against a real `paidup serve`."""

import shutil
import sys
from pathlib import Path

import pytest

from tests.support.client import TOKEN
from tests.support.processes import paidup as run
from tests.support.waiting import eventually

EXAMPLES = Path(__file__).parents[2] / "examples"
TYPESCRIPT = EXAMPLES / "typescript"


async def python():
    return [sys.executable, EXAMPLES / "python" / "buy.py"]


async def typescript():
    if not (shutil.which("node") and shutil.which("npm")):
        pytest.skip("Node.js and npm are not installed")
    if not (TYPESCRIPT / "node_modules").exists():
        pytest.skip("Needs `npm ci` in examples/typescript, which scripts/test-long runs on Node.js 18+")
    status, output, errors = await run("run", "build", program=["npm", "--prefix", TYPESCRIPT])
    assert status == 0, output + errors
    return ["node", TYPESCRIPT / "dist" / "buy.js"]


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


def test_the_lock_file_names_no_registry():
    assert '"resolved"' not in (TYPESCRIPT / "package-lock.json").read_text()
