"""Which web pages may call."""

from tests.support.calling import post

APP = "https://app.example"
USER = {"userId": "user-1"}


def preflight(world, origin):
    headers = {
        "Origin": origin,
        "Access-Control-Request-Method": "POST",
        "Access-Control-Request-Headers": "authorization,content-type",
    }
    return post(world, "GetCurrentUsage", None, token=None, headers=headers, verb="OPTIONS")


async def assert_shut_out(world, origin):
    asked = await preflight(world, origin)
    called = await post(world, "GetCurrentUsage", USER, headers={"Origin": origin})
    assert asked.status == 403
    assert not [name for name in (*asked.headers, *called.headers) if name.startswith("Access-Control")]
    assert called.headers["Vary"] == "Origin"


async def test_no_page_may_call_by_default(world):
    await assert_shut_out(world, APP)


async def test_only_listed_origins_may_call_and_they_can_read_refusals(make_world):
    world = await make_world(cors_origins=f"{APP}/, http://localhost:3000")
    for origin in (APP, "http://localhost:3000"):
        asked = await preflight(world, origin)
        assert (asked.status, asked.headers["Access-Control-Allow-Methods"]) == (204, "POST")
        allowed = set(asked.headers["Access-Control-Allow-Headers"].lower().split(", "))
        assert {"authorization", "content-type", "connect-protocol-version", "connect-timeout-ms"} <= allowed

        called = await post(world, "GetCurrentUsage", USER, headers={"Origin": origin})
        refused = await post(world, "GetCurrentUsage", USER, token="wrong", headers={"Origin": origin})
        assert (called.status, refused.status) == (200, 401)
        for reply in (asked, called, refused):
            assert reply.headers["Access-Control-Allow-Origin"] == origin
            assert "Access-Control-Allow-Credentials" not in reply.headers
        assert refused.headers["Access-Control-Expose-Headers"] == "Retry-After, Paidup-Reason"

    for origin in ("null", "", "http://app.example", f"{APP}:8443", f"{APP}.test", "https://a.app.example"):
        await assert_shut_out(world, origin)
    async with world.http.post(world.webhook_url, headers={"Origin": APP}) as response:
        assert "Access-Control-Allow-Origin" not in response.headers
