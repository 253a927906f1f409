"""`Location` and `/docs` behind a proxy that serves Tilemul under a path."""

import json

import pytest

from tests.system.test_dashboard import PATIENCE_MS, browser  # noqa: F401 - a fixture
from tests.wire import connect

TINY = {"a": [[2]], "b": [[3]]}


@pytest.mark.parametrize(
    ("forwarded", "kept"), [("/a/b", "/a/b"), ("/a/", "/a"), ("/", ""), ("//elsewhere", ""), ("http://x", "")]
)
def test_location_starts_with_the_forwarded_prefix(server, forwarded, kept):
    with connect(server) as http:
        http.headers["X-Forwarded-Prefix"] = forwarded
        for reply, path in [
            (http.post("/v1/matrices?name=prefixed", json=[[1]]), "matrices"),
            (http.post("/v1/matmul", json=TINY | {"store_as": "prefixed"}), "matrices"),
            (http.post("/v1/jobs", json=TINY), "jobs"),
        ]:
            assert reply.headers["location"] == f"{kept}/v1/{path}/{reply.json()['id']}"


def test_a_product_can_be_tried_on_the_docs_page_under_a_prefix(server, browser):  # noqa: F811
    outside = []

    def proxy(route):
        _, prefix, path = route.request.url.partition(f"{server.url}/under/")
        if prefix:
            route.fulfill(response=route.fetch(url=f"{server.url}/{path}"))
        else:
            outside.append(route.request.url)
            route.abort()

    with browser.new_page() as page:
        page.set_default_timeout(PATIENCE_MS)
        page.route("**/*", proxy)
        page.goto(f"{server.url}/under/docs")
        operation = page.locator("#operations-products-matmul")
        operation.click()
        operation.get_by_role("button", name="Try it out").click()
        assert operation.locator("tr[data-param-in=query]").count() == 1
        with page.expect_response("**/v1/matmul*") as answered:
            operation.get_by_role("button", name="Execute").click()
        assert answered.value.url == f"{server.url}/under/v1/matmul"
        assert answered.value.json()["data"] == [[11]]

        operation.locator("textarea.body-param__text").fill(json.dumps({"a": [[2]], "b": [[3]]}))
        operation.locator("tr[data-param-in=query] textarea").fill('{"bias": 10}')
        with page.expect_response("**/v1/matmul*") as answered:
            operation.get_by_role("button", name="Execute").click()
        assert answered.value.json()["data"] == [[16]]
    assert outside == []
