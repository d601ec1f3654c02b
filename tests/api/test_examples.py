"""The curl and fetch examples in the manual run as they are printed."""

import json
import re
import shutil
from pathlib import Path

import pytest

from tests.support.client import TOKEN
from tests.support.processes import paidup

PAGE = Path(__file__).parents[2] / "docs" / "api.md"


def example(language, page=PAGE):
    return re.search(rf"```{language}\n(.*?)```", page.read_text(), re.DOTALL)[1]


async def test_the_curl_example(world):
    script = f"PAIDUP_URL={world.http_url} PAIDUP_SERVICE_TOKEN={TOKEN}\n{example('sh')}"
    status, output, errors = await paidup("-ec", script, program=["bash"])
    assert (status, errors) == (0, "")
    assert re.findall(r'"balance":"(\d+)"', output) == ["50", "45", "50"]
    assert re.findall(r"LEDGER_ENTRY_KIND_(\w+)", output) == ["REVERSAL", "SPEND", "GRANT"]


async def test_the_checkout_example(world, sandbox):
    await world.control.create_price("big-USD", price=2500, credits=300)
    rpc = example("sh").split("\nrpc ")[0]
    blanks, answers = {"SANDBOX_URL": sandbox.url, "pro-USD": "big-USD"}, []
    for line in example("sh", PAGE.with_name("checkout.md")).splitlines():
        filled = "".join(blanks.get(part, part) for part in re.split(f"({'|'.join(blanks)})", line))
        script = f"PAIDUP_URL={world.http_url} PAIDUP_SERVICE_TOKEN={TOKEN}\n{rpc}\n{filled}"
        answers.append(json.loads((await paidup("-ec", script, program=["bash"]))[1]))
        if "clientToken" in answers[-1]:
            blanks |= {"CLIENT_TOKEN": answers[-1]["clientToken"], "CHECKOUT_ID": answers[-1]["checkoutId"]}
    assert answers[0]["now"]["amountDue"] == answers[1]["amount"] == "2500"
    assert [(it["usage"]["balance"], it["usage"]["subscription"]["status"]) for it in answers[3:]] == [
        ("300", "active"),
        ("300", "non_renewing"),
        ("300", "active"),
    ]


@pytest.mark.skipif(not shutil.which("node"), reason="needs Node.js")
async def test_the_fetch_example(make_world, issuer):
    world = await make_world(**issuer.settings)
    await world.buy()
    given = json.dumps([world.http_url, issuer.token(), "user-1"])
    script = f"const [paidupUrl, token, userId] = {given};\n{example('js')}console.log(String(balance));"
    status, output, errors = await paidup("--input-type=module", "-e", script, program=["node"])
    assert (status, output) == (0, "100\n"), errors
