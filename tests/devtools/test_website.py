"""The server behind the example billing page."""

from tests.support.calling import post


async def ask(shop, method, path, body=None, **headers):
    options = {"json": body} if isinstance(body, dict) else {"data": body}
    async with shop.http.request(method, shop.page_url + path, headers=headers, **options) as response:
        return response.status, await (response.json if "json" in response.content_type else response.text)()


async def test_its_token_is_one_users_and_its_origin_may_call_paidup(shop):
    _, user = await ask(shop, "POST", "/demo/sign-in", {"userId": "shopper"}, Origin=shop.page_url)
    mine = await post(shop, "ListInvoices", {"userId": "shopper"}, user["token"], {"Origin": shop.page_url})
    assert (mine.code, mine.headers["Access-Control-Allow-Origin"]) == ("OK", shop.page_url)
    assert (await post(shop, "ListInvoices", {"userId": "other"}, user["token"])).code == "PERMISSION_DENIED"


async def test_it_serves_only_its_own_page_and_says_what_is_wrong_with_a_request(shop):
    user, own = {"userId": "shopper"}, {"Origin": shop.page_url}
    for action in ("sign-in", "spend", "renew", "pay", "tokenize"):
        for headers in ({}, {"Origin": "null"}, {"Origin": shop.http_url}, own | {"Host": "other.test"}):
            assert (await ask(shop, "POST", f"/demo/{action}", user, **headers))[0] == 403
    assert (await ask(shop, "GET", "/", Host="other.test"))[0] == 403
    for path in ("/website.py", "/..%2Fwebsite.py", "/missing.js", "/control/now", f"/{'a' * 300}.js"):
        assert (await ask(shop, "GET", path))[0] == 404
    for action, body, words in [
        ("sign-in", {"userId": "<b>"}, "A user id here is"),
        ("sign-in", b"\xff{", "JSON is malformed"),
        ("spend", user, "credits"),
        ("renew", user, "Only an active subscription"),
        ("pay", {"clientToken": "wrong", "card": "visa"}, "The client token is unknown"),
        ("tokenize", {"clientToken": "wrong", "card": "other"}, "card"),
    ]:
        status, answer = await ask(shop, "POST", f"/demo/{action}", body, **own)
        assert (status, words in answer["message"]) == (400, True), answer
