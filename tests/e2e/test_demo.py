import asyncio
import io
import re
import sys
from functools import partial

import aiohttp
from rich.console import Console

from paidup.devtools.demo import story
from paidup.devtools.demo.replica import only
from paidup.devtools.servers.processes import spawn, stop
from tests.support.client import TOKEN
from tests.support.console import Visitor
from tests.support.processes import paidup
from tests.support.waiting import eventually


async def test_the_demo_is_right_and_the_calls_that_it_prints_work(tmp_path):
    log = tmp_path / "demo.log"
    process = spawn([sys.executable, "-m", "paidup", "demo"], env=only({}), log=log)
    try:
        await eventually(lambda: "billing page is at" in log.read_text() or process.poll() is not None, 120)
        text = log.read_text()
        assert "Every balance was right." in text
        assert "ok    GetCurrentUsage: 25.00 USD overdue, insufficient_funds, next try in 2 days" in text
        assert "ok    user-1: 630 credits" in text
        upgrade, merge = text.split("9. A declined upgrade")[1].split("10. A merge")
        held = re.findall(r"ok    user-1: (.*) \(after", text.split("12. A hold")[1])
        assert held == ["370 credits, 200 held", "450 credits", "450 credits"]
        assert "ok    user-6: 40 credits, 15.00 USD overdue, insufficient_funds" in upgrade
        assert "ok    user-6: 240 credits" in upgrade
        balances = re.findall(r"ok    (user-[67]): (\d+) credits", merge)
        assert 'ok    {"type": "balance.low"' in text
        assert balances == [("user-7", "100"), ("user-6", "340"), ("user-7", "0"), ("user-6", "290")]
        calls = text.split("another terminal:")[1].split("Any gRPC client")[0]
        # The demo plants a dead letter and two findings, so this one exits with 1 once they have landed.
        [look] = re.findall(r".* -m paidup status\n", calls)
        status, output, errors = await paidup("-ec", calls.replace(look, ""), program=["bash"])
        assert status == 0, output + errors
        [forecast] = errors.splitlines()
        assert forecast.startswith("This takes under a minute")
        assert "PAYMENT_STATUS_COMPLETED" in output
        assert '"balance": "95"' in output

        [(url, password)] = re.findall(r"console is at (\S+)/console\n.* password (\S+)", text)
        [page] = re.findall(r"billing page is at (\S+)", text)
        async with aiohttp.ClientSession(headers={"Origin": page}, raise_for_status=True) as browser:
            assert url in await (await browser.get(f"{page}/config.js")).text()
            user = await (await browser.post(f"{page}/demo/sign-in", json={"userId": "user-6"})).json()
            answer = await browser.post(
                f"{url}/paidup.v1.BillingService/GetCurrentUsage",
                json={"userId": "user-6"},
                headers={"Authorization": f"Bearer {user['token']}"},
            )
            assert answer.headers["Access-Control-Allow-Origin"] == page
            assert (await answer.json())["usage"]["balance"] == "290"
        async with Visitor.at(url) as viewer:
            await viewer.sign_in("support", password)

            async def has_data(path):
                seen = await viewer.get(path)
                return seen.status == 200 and seen.html.find("tbody") and not seen.html.select(".empty")

            for path in ("", "payments", "findings", "runs", "queues", "jobs", "events", "audit"):
                await eventually(partial(has_data, path))
        status, output, _ = await paidup("-ec", f"{calls.strip().splitlines()[0]}\n{look}", program=["bash"])
        assert (status, "Dead letters: 1 fatal." in output) == (1, True)
    finally:
        assert await asyncio.to_thread(stop, process, 30) == 0


async def test_the_demo_notices_a_wrong_balance(sandbox, make_world, monkeypatch):
    """Nothing works in the background here, so no credits ever come."""
    monkeypatch.setattr(story, "PATIENCE_SECONDS", 0.2)
    world, output = await make_world(), io.StringIO()
    told = story.Story(world.control, world.stub, TOKEN, None, Console(file=output))
    await told.a_purchase()
    assert not told.all_right
    assert "WRONG" in output.getvalue()
