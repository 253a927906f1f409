"""The dashboard in headless Chromium, against a real server."""

import json
import re
import shutil
import signal

import numpy as np
import pytest
from playwright.sync_api import expect, sync_playwright

from tests.servers import running_server
from tests.wire import connect, ended, endless_product, npy, put, submit, whole_numbers

KEY = "dashboard key"
MARKUP = "<img src=x onerror=alert(1)>"
PATIENCE_MS = 60_000


@pytest.fixture(scope="module")
def browser():
    chromium = next(filter(None, map(shutil.which, ("chromium", "chromium-browser", "google-chrome"))), None)
    if chromium is None:
        pytest.skip("no chromium, chromium-browser or google-chrome is on PATH")
    expect.set_options(timeout=PATIENCE_MS)
    with sync_playwright() as playwright:
        offline = "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1"
        yield playwright.chromium.launch(executable_path=chromium, args=[offline])


@pytest.fixture(scope="module")
def http(server):
    with connect(server) as http:
        yield http


@pytest.fixture
def page(browser):
    """Fails its test on an uncaught error, a breach of the page's policy, or a request to another host."""
    faults = []
    page = browser.new_page()
    page.set_default_timeout(PATIENCE_MS)
    page.on("pageerror", faults.append)
    page.on("console", lambda line: "Failed to load resource" in line.text or faults.append(line.text))
    page.on("request", lambda request: "//127.0.0.1:" in request.url or faults.append(request.url))
    yield page
    page.close()
    assert not faults


def id_of(location):
    return location.rpartition("/")[2]


def drawn_tiles(page):
    """Each lane's rectangles, as top, bottom, left and right."""
    paths = page.locator("#tiles path").evaluate_all(
        "all => all.map(p => [p.textContent, p.getAttribute('d')])"
    )
    return {
        lane: [
            [int(y), int(y) + int(height), int(x), int(x) + int(width)]
            for x, y, width, height in re.findall(r"M(\d+) (\d+)h(\d+)v(\d+)", outline)
        ]
        for lane, outline in paths
    }


def test_the_files_come_with_a_strict_policy(http):
    for path, media_type in {"/": "text/html", "/dashboard/assets/main.js": "text/javascript"}.items():
        headers = http.get(path).headers
        assert headers["content-type"].startswith(media_type)
        assert "default-src 'none'" in headers["content-security-policy"]
        assert "unsafe" not in headers["content-security-policy"]
    assert http.get("/dashboard/assets/overview.py").status_code == 404


def test_a_finished_job_shows_its_tiles_and_timeline_and_gives_its_trace(page, server, http):
    put(http, "dashboard-weights", whole_numbers(1000, 1500))
    options = {"b": "dashboard-weights", "placement": "workers", "kernel": "portable"}
    location = submit(http, params=options, content=npy(whole_numbers(600, 1000)))
    assert ended(http, location)["state"] == "succeeded"
    trace, tiles = http.get(f"{location}/trace").json(), {}
    for event in trace["traceEvents"]:
        if event["name"] == "tile":
            tiles.setdefault(event["args"]["lane"], []).append(event["args"]["extent"])

    page.goto(f"{server.url}/#job={id_of(location)}")
    expect(page.locator("#job")).to_contain_text("600 \N{MULTIPLICATION SIGN} 1,500 float32")
    assert drawn_tiles(page) == tiles
    assert sorted(page.locator(".lanes > span").all_inner_texts()) == sorted(["service", *tiles])
    for worker in http.get("/v1/cluster").json()["workers"]:
        expect(page.locator(f"#workers [data-key={worker['name']}]")).to_contain_text(str(worker["pid"]))
    cache = http.get("/v1/cache").json()
    expect(page.locator("#hit-rate")).to_contain_text(f"{cache['misses']:,} miss")
    used = page.locator("#cache-use progress").get_attribute("value")
    assert float(used) == pytest.approx(cache["bytes"] / cache["budget_bytes"])
    with page.expect_download() as download:
        page.get_by_role("button", name="Download trace").click()
    assert json.loads(download.value.path().read_text()) == trace

    page.set_viewport_size({"width": 360, "height": 700})
    assert page.evaluate("document.documentElement.scrollWidth") == 360


def test_a_running_job_fills_in_and_can_be_cancelled(page, server, http):
    location = submit(http, json=endless_product(http))
    try:
        page.goto(server.url)
        expect(page.locator("#tiles path").first).to_be_attached()
        assert page.locator("#tiles svg").get_attribute("viewBox") == "0 0 1000000 1000000"
        row = page.locator(f"#jobs tr[data-key='{id_of(location)}']")
        row.get_by_role("button", name="Cancel").focus()
        before, caption = sum(map(len, drawn_tiles(page).values())), page.locator("#tiles figcaption")
        expect(caption).not_to_have_text(caption.text_content())
        assert sum(map(len, drawn_tiles(page).values())) > before
        page.keyboard.press("Enter")  # the focus has outlived a refresh
        expect(row).to_contain_text("cancelled")
        assert http.get(location).json()["state"] == "cancelled"
    finally:
        http.delete(location)


def test_a_failure_is_explained_and_text_stays_text(page, server, http):
    big = {"data": [[2**62]], "dtype": "int64"}
    location = submit(http, json={"a": big, "b": big})
    detail = ended(http, location)["error"]["detail"]
    page.goto(f"{server.url}/#job={id_of(location)}")
    expect(page.locator("#job .notice")).to_have_text(detail)
    page.goto(f"{server.url}/#job=forgotten")
    expect(page.locator("#notices")).to_contain_text("no job has the id 'forgotten'")

    # The server refuses such names, so they are put into its answer on the way.
    overview = http.get("/dashboard/overview").json()
    overview["matrices"] = [http.get(f"/v1/matrices/{put(http, 'dashboard-eye', np.eye(2))}").json()]
    overview["trouble"] = overview["matrices"][0]["name"] = overview["workers"][0]["name"] = MARKUP
    page.route("**/overview?*", lambda route: route.fulfill(json=overview))
    page.reload()
    for panel in ("#notices", "#matrices", "#workers"):
        expect(page.locator(panel)).to_contain_text(MARKUP)
        expect(page.locator(f"{panel} img")).to_have_count(0)


def test_from_a_locked_empty_server_to_one_that_is_gone(page):
    with running_server("--workers", 1, "--api-key", KEY) as server, connect(server) as http:
        assert http.get("/dashboard/overview").status_code == 401
        page.goto(server.url)
        page.get_by_label("API key").fill("a guess")
        page.get_by_role("button", name="Unlock").click()
        expect(page.locator("#unlock")).to_contain_text("That key is wrong.")
        page.get_by_label("API key").fill(KEY)
        page.keyboard.press("Enter")
        expect(page.locator("#jobs")).to_contain_text("No jobs yet")
        expect(page.locator("#matrices")).to_contain_text("Nothing is stored yet")
        expect(page.locator("#unlock")).to_be_hidden()

        http.headers["Authorization"] = f"Bearer {KEY}"
        id = put(http, "m00", whole_numbers(16, 32))
        for number in range(1, 25):
            http.put(f"/v1/names/m{number:02}", json={"id": id})
        page.reload()  # the tab still has the key
        rows = page.locator("#matrices tbody tr")
        expect(rows).to_have_count(20)
        page.get_by_role("button", name="Show more").click()
        expect(rows).to_have_count(25)
        expect(rows.last.locator("td")).to_have_text(
            ["m24", "16 \N{MULTIPLICATION SIGN} 32", "float32", "2 KiB"]
        )

        server.process.send_signal(signal.SIGINT)
        expect(page.locator("#notices")).to_contain_text("The server does not answer")
        expect(rows).to_have_count(25)
