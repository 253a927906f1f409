"""The dashboard and `/docs` in headless Chromium, against a real server."""

import json
import os
import re
import shutil
import signal
import subprocess
import sys
from datetime import datetime
from urllib.parse import parse_qs, urlsplit

import numpy as np
import pytest
from playwright.sync_api import expect, sync_playwright

import tilemul
from tests.servers import clean_environment, local_server, wait_until
from tests.wire import (
    connect,
    ended,
    endless_product,
    job_in,
    npy,
    put,
    submit,
    whole_numbers,
    workers_suspended,
)

KEY, READ_KEY = "dashboard key", "reading key"
MARKUP = "<img src=x onerror=alert(1)>"
PATIENCE_MS = 60_000
_BROKEN_NUMBERS = r"""() => {
  const texts = document.createTreeWalker(document.querySelector("main"), NodeFilter.SHOW_TEXT), broken = [];
  while (texts.nextNode()) {
    for (const number of texts.currentNode.data.matchAll(/\d{1,3}(,\d{3})+|\d{16,}/g)) {
      const range = new Range();
      range.setStart(texts.currentNode, number.index);
      range.setEnd(texts.currentNode, number.index + number[0].length);
      if (range.getClientRects().length > 1) broken.push(number[0]);
    }
  }
  return broken;
}"""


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


@pytest.fixture
def held_jobs(http):
    """Submits jobs that stay unfinished, at no cost, until they are cancelled or the test ends."""
    ids = []

    def submit_held(count):
        product = {"a": [[1.0]], "b": [[2.0]], "placement": "workers"}
        ids.extend(id_of(submit(http, json=product)) for _ in range(count))
        job_in(http, f"/v1/jobs/{ids[0]}", "running")
        return ids[-count:]

    with workers_suspended(http):
        yield submit_held
        for id in reversed(ids):
            http.delete(f"/v1/jobs/{id}")


def state_of(http, id):
    return http.get(f"/v1/jobs/{id}").json()["state"]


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
    count = sum(map(len, tiles.values()))
    expect(page.locator("#tiles figcaption")).to_contain_text(f"{count} of {count} done")
    expect(page.locator("#timeline .legend li", has_text="tile").locator(".swatch")).to_have_count(len(tiles))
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


def test_a_job_over_locations_shows_them_with_its_tiles_and_bytes(page, tmp_path):
    (tmp_path / "x.npy").write_bytes(npy(whole_numbers(512, 256)))
    x, y = (tmp_path / "x.npy").as_uri(), (tmp_path / "y").as_uri()
    with local_server("--storage-root", tmp_path.as_uri()) as server, connect(server) as http:
        location = submit(http, json={"a": x, "b": x, "transpose_a": True, "out": y})
        assert ended(http, location)["streamed"]["tiles"] == 1
        page.set_viewport_size({"width": 360, "height": 700})
        page.goto(server.url)
        expect(page.locator("#traffic")).to_have_text(
            re.compile(r"1 of 1 tile done\. .* read \d+ .iB and wrote")
        )
        expect(page.locator("#job .product")).to_contain_text(f"{x}.T @ {x}")
        expect(page.locator("#job .product")).to_contain_text(f"at {y}")
        assert page.evaluate("document.documentElement.scrollWidth") == 360
        page.goto("about:blank")


def test_a_running_job_fills_in_and_can_be_cancelled(page, server, http):
    location = submit(http, json=endless_product(http))
    try:
        page.goto(server.url)
        expect(page.locator("#tiles path").first).to_be_attached()
        done, planned = re.findall(r"[\d,]+", page.locator("#tiles figcaption").text_content())
        assert int(done.replace(",", "")) < int(planned.replace(",", ""))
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


def test_a_double_click_cancels_one_job_and_the_card_stays_on_it(page, server, http, held_jobs):
    other, latest = held_jobs(2)
    job_in(http, f"/v1/jobs/{latest}", "running")
    page.goto(server.url)
    card = page.locator("#job")
    expect(card).to_contain_text(latest[:8])
    card.get_by_role("button", name="Cancel").click()
    expect(page.locator(f"#jobs [data-key='{latest}']").first).to_contain_text("cancelled")
    expect(card.locator(".badge")).to_have_text("cancelled")
    assert page.url.endswith(f"#job={latest}")
    # The second click of the pair does nothing, whatever lies under the pointer by then.
    asked = []
    page.on("request", lambda request: asked.append(request.method))
    with page.expect_response("**/overview?*"):
        page.locator(f"#jobs button[data-key='{other}']").dispatch_event("click", {"detail": 2})
    assert "DELETE" not in asked
    assert state_of(http, other) == "running"
    expect(card).to_contain_text(latest[:8])


def test_running_jobs_stay_listed_and_the_counts_match_the_rows(page, server, http, held_jobs):
    ids = held_jobs(19)
    page.goto(server.url)
    oldest = page.locator(f"#jobs tr[data-key='{ids[0]}']")
    expect(oldest).to_contain_text("running")
    expect(page.locator(f"#jobs tr[data-key='{ids[8]}']")).to_have_count(0)  # queued, behind ten newer ones
    oldest.get_by_role("button", name="Cancel").click()
    expect(oldest).to_contain_text("cancelled")  # it keeps its row

    page.locator("#jobs").get_by_role("button", name="Show more").click()
    expect(page.locator(f"#jobs tr[data-key='{ids[8]}']")).to_be_visible()
    running, queued, summary = page.evaluate(
        """[...[".running", ".queued"].map(kind => document.querySelectorAll(`#jobs .badge${kind}`).length),
            document.getElementById("job-count").textContent]"""
    )
    assert (running + queued, summary) == (18, f"Running jobs{running}{queued} queued")


def test_slowness_and_failures_are_told_apart_and_stay_in_sight(page, server, http):
    location = submit(http, json={"a": [[1]], "b": [[2]]})
    ended(http, location)
    page.clock.install(time=0)
    page.clock.pause_at(datetime.now())  # the page's time now passes only in `run_for`
    page.route("**/trace", lambda route: route.abort())
    page.set_viewport_size({"width": 390, "height": 300})
    page.goto(server.url)
    status = page.locator("#status")
    expect(page.locator("#job .notice")).to_contain_text("Cannot load this job's trace")
    expect(status).to_contain_text("Ready")
    held = []
    page.route("**/overview?*", lambda route: held.append(route))
    page.unroute("**/trace")
    page.clock.run_for(1000)
    expect(page.locator("#tiles")).to_be_visible()
    expect(page.locator("#job .notice")).to_have_count(0)

    wait_until(lambda: page.evaluate("0") or held)
    page.clock.run_for(10_000)  # one reply takes ten seconds
    expect(status).to_have_text("Slow")
    held.pop().continue_()
    expect(status).to_contain_text("Ready")
    page.clock.run_for(1000)
    wait_until(lambda: page.evaluate("0") or held)  # and a second later it asks again

    page.evaluate("scrollTo(0, 400)")
    held.pop().abort()
    expect(status).to_have_text("Offline")
    assert page.evaluate("scrollY") == 400
    expect(status).to_be_in_viewport()
    expect(page.locator("#notices .notice")).to_be_in_viewport()


def test_a_job_shows_the_names_it_was_given_and_opens_by_its_short_id(page, server, http, tm):
    x = whole_numbers(3, 2, seed=41)
    for name in ("dashboard-alias", "dashboard-given"):
        handle = tm.put(x, name)
    by_name = tm.submit("dashboard-given", "dashboard-alias", transpose_b=True)
    by_handle = tm.submit(handle.T, np.ones((3, 1), np.float32))
    by_name.result(), by_handle.result()
    tm.delete("dashboard-given")
    page.goto(f"{server.url}/#job={by_name.id[:8]}")
    expect(page.locator("#job .product")).to_contain_text("dashboard-given @ dashboard-alias.T")
    expect(page.locator(f"#jobs tr[data-key='{by_handle.id}']")).to_contain_text("dashboard-given.T @ inline")
    expect(page.locator(f"#jobs tr[data-key='{by_name.id}']")).to_have_attribute("aria-current", "true")


def test_a_failed_cancel_names_its_job_at_once_and_then_goes(page, server, http, held_jobs):
    [id] = held_jobs(1)
    page.clock.install()
    page.goto(server.url)
    cancel, notices = page.locator("#job").get_by_role("button", name="Cancel"), page.locator("#notices")
    expect(cancel).to_be_visible()
    page.route(f"**/v1/jobs/{id}", lambda route: route.fulfill(status=503, json={"detail": "not now"}))
    cancel.click()
    expect(notices).to_contain_text(f"Could not cancel job {id[:8]}: not now.")
    page.clock.fast_forward(15_000)
    expect(notices).not_to_contain_text("Could not")

    held = []
    page.route("**/overview?*", lambda route: held.append(route))  # it needs no refresh to say so
    cancel.click()
    expect(notices).to_contain_text("Could not cancel")


def test_names_have_room_at_every_width(page, server, tm):
    name = "dashboard.encoder.layers.11.self_attention.query_projection.weight"
    w = tm.put(whole_numbers(1200, 1100, seed=42), name)
    tm.submit(np.ones((1, 1100), np.float32), w.T).result()
    page.goto(server.url)
    page.get_by_label("Search matrices").fill("Dashboard.Encoder")
    expect(page.locator("#matrices td.name")).to_have_text([name])
    expect(page.locator("#job")).to_contain_text(name)
    for width in (390, 900, 1400):
        page.set_viewport_size({"width": width, "height": 700})
        assert min(page.locator("td.name:visible").evaluate_all("all => all.map(e => e.offsetWidth)")) >= 120
        assert page.evaluate("document.documentElement.scrollWidth") == width
        assert page.locator(".scroller").evaluate_all("all => all.every(e => e.scrollWidth <= e.clientWidth)")


def test_the_key_form_goes_once_the_server_needs_no_key(page, server):
    page.route("**/overview?*", lambda route: route.fulfill(status=401, json={"detail": "no key"}))
    page.goto(server.url)
    expect(page.locator("#status")).to_have_text("Locked")
    page.get_by_label("API key").fill("half typed")
    with page.expect_response("**/overview?*"):
        pass
    expect(page.get_by_label("API key")).to_have_value("half typed")
    page.unroute("**/overview?*")
    expect(page.locator("#unlock")).to_be_hidden()
    expect(page.locator("#status")).to_contain_text("Ready")


def run_hint(page, panel, folder):
    """Runs the command that an empty panel offers, in a shell that knows of no server."""
    command = page.locator(f"{panel} .command").text_content().replace("YOUR_KEY", repr(KEY))
    path = f"{os.path.dirname(sys.executable)}:{os.environ['PATH']}"
    environment = clean_environment({"PATH": path, "TILEMUL_DATA_DIR": str(folder)})
    return subprocess.check_output(command, shell=True, cwd=folder, env=environment, text=True)


def test_from_a_locked_empty_server_to_one_that_is_gone(page, tmp_path):
    with (
        local_server("--api-key", KEY, "--read-key", READ_KEY) as server,
        connect(server) as http,
    ):
        assert http.get("/dashboard/overview").status_code == 401
        page.goto(server.url)
        page.get_by_label("API key").fill("a guess")
        page.get_by_role("button", name="Unlock").click()
        expect(page.locator("#unlock")).to_contain_text("That key is wrong.")
        page.get_by_label("API key").fill(READ_KEY)
        page.keyboard.press("Enter")
        expect(page.locator("#unlock")).to_contain_text("That key is read-only.")
        expect(page.locator("#status")).to_have_text("Locked")
        page.get_by_label("API key").fill(KEY)
        page.keyboard.press("Enter")
        expect(page.locator("#jobs")).to_contain_text("No jobs yet")
        expect(page.locator("#matrices")).to_contain_text("Nothing is stored yet")
        expect(page.locator("#unlock")).to_be_hidden()

        http.headers["Authorization"] = f"Bearer {KEY}"
        np.save(tmp_path / "weights.npy", whole_numbers(16, 32))
        run_hint(page, "#matrices", tmp_path)
        assert run_hint(page, "#jobs", tmp_path) == "[[11]]\n"
        expect(page.locator("#jobs")).to_contain_text("succeeded")
        assert http.delete("/v1/matrices/weights").status_code == 204
        np.save(tmp_path / "vectors.npy", whole_numbers(16, 32))
        run_hint(page, "#collections", tmp_path)
        expect(page.locator("#collections tbody tr")).to_contain_text("docs32 float32")

        id = put(http, "m00", whole_numbers(16, 32))
        for number in range(1, 25):
            http.put(f"/v1/names/m{number:02}", json={"id": id})
        page.reload()  # the tab still has the key
        rows = page.locator("#matrices tbody tr")
        expect(rows).to_have_count(20)
        expect(page.locator("#matrices .heading")).to_contain_text("25 matrices, 2 KiB in all")
        page.get_by_label("Search matrices").press_sequentially("M24")  # beyond the rows that are shown
        expect(rows.locator(".name")).to_have_text(["m24"])
        page.get_by_label("Search matrices").fill("")
        expect(rows).to_have_count(20)
        page.get_by_role("button", name="Show more").click()
        expect(rows).to_have_count(25)
        expect(rows.last.locator("td")).to_have_text(
            ["m24", "16 \N{MULTIPLICATION SIGN} 32", "float32", "2 KiB"]
        )

        server.process.send_signal(signal.SIGINT)
        expect(page.locator("#notices")).to_contain_text("The server does not answer")
        expect(rows).to_have_count(25)


def test_collections_are_listed_and_a_filter_can_be_tried(page, server, tm):
    docs = tm.create_collection("00-dashboard", 2)
    ids, large = [MARKUP, *range(2**62, 2**62 + 1199)], 2**53
    docs.upsert(ids, np.ones((1200, 2)), [{"n": large + n, MARKUP: MARKUP} for n in range(1200)])
    page.goto(server.url)
    listed = page.locator('#collections tr[data-key="00-dashboard"]')
    expect(listed).to_contain_text("2 float32, cosine1,200")

    def tried(text):
        page.get_by_label("Filter", exact=True).fill(text)
        page.get_by_role("button", name="Try filter").click()
        return page.locator("#trial")

    expect(tried("")).to_contain_text("1,200 rows of 00-dashboard match. The first 5:")
    expect(page.locator("#trial td").first).to_have_text(json.dumps(MARKUP))
    expect(tried('{"n": {"$near": 1}}')).to_contain_text("'$near' is an unknown operator")
    expect(tried('{}, "limit": 9')).to_contain_text("it is not JSON")
    expect(tried(where := json.dumps({"n": large + 1}))).to_contain_text("1 row of 00-dashboard matches.")
    expect(page.locator("#trial td")).to_contain_text([str(2**62), f'"n":{large + 1}'])

    docs.delete(ids[:200])
    expect(listed).to_contain_text("1,000")
    expect(page.get_by_label("Filter", exact=True)).to_have_value(where)
    docs.drop()
    expect(listed).to_have_count(0)


def try_filter(page, name, text=""):
    page.get_by_label("Collection", exact=True).select_option(name)
    page.get_by_label("Filter", exact=True).fill(text)
    page.get_by_role("button", name="Try filter").click()
    return page.locator("#trial")


def test_a_collection_with_a_text_field_is_searched_by_keywords(page, server, tm):
    docs, plain = (
        tm.create_collection("dashboard-words", text_field="t"),
        tm.create_collection("dashboard-plain", 2),
    )
    docs.upsert(
        ["a", "b", "c"], None, [{"t": "red fox", "n": 1}, {"t": f"red {MARKUP}", "n": 2}, {"t": "hen"}]
    )
    page.goto(server.url)
    picker, keywords, trial = (
        page.get_by_label("Collection", exact=True),
        page.get_by_label("Keywords"),
        page.locator("#trial"),
    )
    picker.select_option(docs.name)
    keywords.fill('"Red\\')
    keywords.press("Enter")
    expect(trial).to_contain_text("3 rows of dashboard-words match. The best 2 by keywords:")
    expect(trial.locator("td")).to_contain_text(
        ['"a"', f"{docs.search(text='red').scores[0]:#.4g}", "red fox", '"b"']
    )
    page.get_by_label("Filter", exact=True).fill('{"n": 2}')
    page.get_by_role("button", name="Search").click()
    expect(trial.locator("td").first).to_have_text('"b"')
    docs.upsert(["b"], None, [{"t": "blue", "n": 2}])
    expect(trial).to_contain_text("None has any of those words.")
    picker.select_option(plain.name)
    expect(keywords).to_have_count(0)
    docs.drop()
    plain.drop()


def test_the_picker_offers_every_collection_and_keeps_its_choice(page, server, tm):
    made = [tm.create_collection(f"0-pick-{number:02}", 2) for number in range(1, 13)]
    page.goto(server.url)
    picker = page.get_by_label("Collection", exact=True)
    expect(picker).to_have_value("0-pick-01")
    made.append(tm.create_collection("0-pick-00", 2))
    expect(picker.locator("option").first).to_have_text("0-pick-00")
    expect(picker).to_have_value("0-pick-01")
    expect(try_filter(page, "0-pick-12")).to_contain_text("0 rows of 0-pick-12 match.")
    for collection in made:
        collection.drop()


def test_a_filters_result_follows_its_rows_and_goes_with_its_collection(page, server, tm):
    docs, other = (tm.create_collection(f"dashboard-{name}", 2) for name in ("followed", "other"))
    docs.upsert(["a", "b"], np.ones((2, 2)), [{"n": 1}, {"n": 2}])
    page.goto(server.url)
    trial = try_filter(page, docs.name, '{"n": {"$gte": 1}}')
    expect(trial).to_contain_text("2 rows")
    docs.delete(["a"])
    expect(trial.locator("td")).to_have_text(['"b"', '{"n":2}'])
    docs.upsert(["b"], np.ones((1, 2)), [{"n": 3}])
    expect(trial.locator("td")).to_have_text(['"b"', '{"n":3}'])
    docs.drop()
    expect(trial).to_be_empty()
    other.drop()


def test_a_result_keeps_its_spaces_and_characters_and_opens_in_full(page, server, tm):
    family = "\N{MAN}\N{ZERO WIDTH JOINER}\N{WOMAN}\N{ZERO WIDTH JOINER}\N{GIRL}"
    docs = tm.create_collection("dashboard-long", 2)
    docs.upsert(["two  spaces"], np.ones((1, 2)), [{"t": family * 200}])
    page.goto(server.url)
    id, metadata = try_filter(page, docs.name).locator("code").first, page.locator("#trial code").last
    assert id.inner_text() == '"two  spaces"'
    assert metadata.inner_text() == '{"t":"' + family * 154 + "\N{HORIZONTAL ELLIPSIS}"
    page.get_by_role("button", name="Show all").click()
    with page.expect_response("**/overview?*"):
        expect(page.get_by_role("button", name="Show less")).to_be_visible()
    assert json.loads(metadata.inner_text()) == {"t": family * 200}
    docs.drop()


def test_a_timeline_shows_the_wait_for_a_worker(page, server, http, held_jobs):
    [id] = held_jobs(1)
    page.goto(f"{server.url}/#job={id}")
    wait = page.locator("#timeline .legend li", has_text="wait for a worker")
    expect(wait).to_contain_text(re.compile(r"\d s$"))
    job = http.delete(f"/v1/jobs/{id}").json()
    seconds = (
        datetime.fromisoformat(job["finished"]) - datetime.fromisoformat(job["created"])
    ).total_seconds()
    spans = [event for event in http.get(f"/v1/jobs/{id}/trace").json()["traceEvents"] if event["ph"] == "X"]
    assert max(span["ts"] + span["dur"] for span in spans) / 1e6 == pytest.approx(seconds, abs=1e-3)


def test_a_timeline_shows_a_restart(page, tmp_path):
    with local_server(data_dir=tmp_path) as server, connect(server) as http:
        location = submit(http, json=endless_product(http))
        job_in(http, location, "running")
    with local_server(data_dir=tmp_path) as server:
        page.goto(f"{server.url}/#job={id_of(location)}")
        expect(page.locator("#timeline .legend")).to_contain_text("until the server restarted")
        expect(page.locator("#timeline path.restart")).to_be_attached()


def test_a_phone_shows_types_and_whole_numbers_and_has_room_for_a_finger(page, server, tm):
    tall = tm.put(np.ones((1_234_567, 1), np.int8), "dashboard-tall-and-with-a-long-name")
    tm.submit(tall, np.ones((1, 2), np.int8)).result()
    docs = tm.create_collection("dashboard-phone", 2)
    docs.upsert([2**62], np.ones((1, 2)), [{"a long name for a field": 9000000006000000001}])
    page.set_viewport_size({"width": 320, "height": 700})
    page.goto(server.url)
    page.get_by_label("Search matrices").fill("dashboard-tall")
    expect(page.locator("#matrices").get_by_text("int8")).to_be_visible()
    expect(try_filter(page, docs.name)).to_contain_text("9000000006000000001")
    expect(page.locator("#job")).to_contain_text("1,234,567")
    for width in range(320, 440, 10):
        page.set_viewport_size({"width": width, "height": 700})
        assert page.evaluate(_BROKEN_NUMBERS) == []
        assert page.evaluate("document.documentElement.scrollWidth") == width
    controls = page.locator("main").locator("button, input, select, a")
    assert min(controls.evaluate_all("all => all.map(e => e.offsetHeight)")) >= 44
    docs.drop()


def executed(page, operation_id, body=None, query=None):
    """Tries an operation on `/docs`, and returns its part of the page once the reply shows."""
    operation = page.locator(f"#operations-{operation_id}")
    operation.click()
    operation.get_by_role("button", name="Try it out").click()
    if body:
        operation.locator("textarea.body-param__text").fill(json.dumps(body))
    if query:
        operation.locator("tr[data-param-in=query] textarea").fill(json.dumps(query))
    operation.get_by_role("button", name="Execute").click()
    expect(operation.locator(".live-responses-table")).to_be_visible()
    return operation


def shown_reply(operation):
    return json.loads(operation.locator(".live-responses-table .highlight-code code").inner_text())


def test_the_docs_page_keeps_every_digit(page, server, tm):
    docs = tm.create_collection("docs", 2)
    docs.upsert([2**62 + 1], np.ones((1, 2)))
    page.goto(f"{server.url}/docs")
    assert shown_reply(executed(page, "collections-list_rows"))["ids"] == [2**62 + 1]
    side, large = {"data": [[3000000001]], "dtype": "int64"}, 2**53 + 1
    assert shown_reply(executed(page, "products-matmul", {"a": side, "b": side}))["data"] == [[3000000001**2]]
    with page.expect_request("**/v1/explain*") as asked:
        executed(page, "products-explain", {"a": side, "b": side}, {"bias": large, "clamp": [0, None]})
    assert parse_qs(urlsplit(asked.value.url).query) == {"bias": [str(large)], "clamp": ["[0,null]"]}
    docs.drop()


def test_the_docs_page_has_working_examples_and_documents_errors(page, server, http):
    page.goto(f"{server.url}/docs")
    missing = executed(page, "collections-get_collection")
    assert "'docs'" in shown_reply(missing)["detail"]
    expect(missing).not_to_contain_text("Undocumented")
    created = executed(page, "collections-create_collection")
    assert shown_reply(created)["dim"] == 2
    expect(created).not_to_contain_text(re.compile("safetensors|queries"))
    assert shown_reply(executed(page, "collections-upsert_rows")) == {"upserted": 2}
    assert http.delete("/v1/collections/docs").status_code == 204


def test_quantized_weights_show_their_bits_and_groups(page, server, tm):
    tm.put(tilemul.quantize(np.ones((2, 64))), "0-quantized")
    page.goto(server.url)
    expect(page.locator("tr", has_text="0-quantized")).to_contain_text("4 bits in groups of 32")
    for width in (900, 1400):
        page.set_viewport_size({"width": width, "height": 700})
        assert page.locator(".scroller").evaluate_all("all => all.every(e => e.scrollWidth <= e.clientWidth)")
