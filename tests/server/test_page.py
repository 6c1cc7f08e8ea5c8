"""``GET /cache`` in a real browser."""

import logging
import os
import re
import shutil
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from mlx_cache.engine import policy
from tests.server.support import SYSTEM, held_prefill, running, system, until, user

MARKUP = "<img src=x>"


@pytest.fixture(scope="module")
def browser():
    program = shutil.which("chromium")
    if not os.environ.get("MLX_CACHE_REQUIRE_BROWSER"):
        pytest.importorskip("playwright")
        if program is None:
            pytest.skip("needs chromium")
    from playwright.sync_api import sync_playwright

    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=program)


@pytest.fixture
def page(browser):
    """``page.clock.fast_forward`` brings its next refresh about at once."""
    from playwright.sync_api import expect

    expect.set_options(timeout=30_000)
    with browser.new_context(viewport={"width": 340, "height": 700}) as context:
        context.clock.install()
        yield context.new_page()


@pytest.mark.slow
def test_the_page_updates_shows_where_a_miss_parted_and_fits_any_window(server, page):
    from playwright.sync_api import expect

    urls, errors = [], []
    page.on("request", lambda request: urls.append(request.url))
    page.on("pageerror", lambda error: errors.append(error))
    page.goto(f"{server.url}/cache")
    expect(page.locator("#no-requests")).to_have_text("No requests yet.")
    expect(page.locator("#welcome")).to_contain_text(f"curl {server.url}/v1/chat/completions")
    expect(page.locator("#welcome")).to_be_visible()

    server.call("POST", "/cache/warm", {"messages": [system()], "pin": True})
    for text in (f"Look {MARKUP}", f"Look\n{MARKUP}"):
        server.chat([system(f"{text} {SYSTEM}"), user(MARKUP)])
    page.clock.fast_forward(2000)
    expect(page.locator("details.mostly-prefilled")).to_have_count(3)  # with the warming
    page.locator("#requests summary").first.click()
    marks = page.locator("details[open] mark")
    expect(marks).to_have_text(["↵ <img·src=x>·You·report·", "·<img·src=x>·You·report·"])
    expect(page.locator("#requests .text")).to_have_text([MARKUP, MARKUP, SYSTEM])
    expect(page.locator("#pins .text")).to_contain_text(SYSTEM[:20])
    expect(page.locator("#welcome")).to_be_hidden()
    assert page.locator("img").count() == 0
    assert page.evaluate("visible('a\\u00a0\\u200b\\r')") == "a⟨U+00A0⟩⟨U+200B⟩⟨CR⟩"
    sides = {"shared": "caf", "prompt_after": "e", "stored_after": "\u0435", "difference": "U+0435"}
    assert page.evaluate("s => parting(s).at(-1).textContent", sides) == "The difference: U+0435."

    server.chat([system(), user("Hi")])
    page.clock.fast_forward(2000)
    expect(page.locator("#requests details").first).to_have_class("mostly-cached")
    expect(marks).to_have_count(2)  # it is still open
    expect(page.locator("#pins")).to_contain_text(f"{len(SYSTEM) + 15} tokens")
    stats = server.call("GET", "/cache/stats")
    share = f"{100 * stats['cached_tokens'] / stats['prompt_tokens']:.1f}%"
    expect(page.locator("#totals b").first).to_have_text(share)
    assert page.evaluate("document.documentElement.scrollWidth") == 340
    backgrounds = set()
    for scheme in ("light", "dark"):
        page.emulate_media(color_scheme=scheme)
        backgrounds.add(page.evaluate("getComputedStyle(document.body).backgroundColor"))
    assert len(backgrounds) == 2
    page.reload()
    expect(marks).to_have_count(2)
    assert errors == []
    assert all(url.startswith(f"{server.url}/cache") for url in urls)


@pytest.fixture
def busy(scripted, monkeypatch):
    """A server that is held with three requests waiting, two running and one suspended."""
    next_step, is_held = policy.next_step, []

    def held(board):
        replies = [s for s in board.sequences.values() if not s.awaits_first_token]
        if len(board.sequences) < 6 or is_held:
            return None
        if len(replies) < 3:
            return next_step(board)
        is_held.append(True)
        return policy.Suspend(replies[-1].id)

    flags = "--decode-concurrency", 3, "--total-memory", "2GB"
    with running(scripted, *flags) as server, ThreadPoolExecutor(6) as clients:
        with monkeypatch.context() as patch:
            patch.setattr(policy, "next_step", held)
            patch.setattr(policy, "_RUN_TOKENS", 1)
            endless = {"max_tokens": 30, "logit_bias": {"65": 100}, "temperature": 0}
            chats = [clients.submit(server.chat, [system(), user(q)], **endless) for q in "abcdef"]
            try:
                until(lambda: server.scheduler.stats()["suspensions"])
                until(lambda: len(server.rows()) == 3)
                yield server
            finally:
                patch.undo()
                server.scheduler.call(lambda: None)
        assert all(chat.result() for chat in chats)


@pytest.mark.slow
def test_the_page_and_the_metrics_show_the_queue_what_is_shared_and_memory_by_use(busy, page):
    from playwright.sync_api import expect

    stats, rows = busy.call("GET", "/cache/stats"), busy.rows()
    shared = sum(row["shared_tokens"] for row in rows)
    assert shared >= 2 * len(SYSTEM)
    assert min(stats[f"{use}_bytes"] for use in ("weights", "running", "memory")) > 0
    text = busy.http("GET", "/metrics").text
    metrics = {name: float(n) for name, n in re.findall(r"^mlx_cache_(\w+) (.*)", text, re.M)}
    gauges = {
        **{"waiting_requests": 3, "running_requests": 2, "suspended_requests": 1},
        **{key: stats[key] for key in ("weights_bytes", "running_bytes", "memory_bytes")},
        "fitting_tokens": stats["fitting_tokens"],
        "total_memory_limit": 2e9,
    }
    others = {"shared_tokens_total": shared, "suspensions_total": 1, "queue_seconds_count": 3}
    assert metrics.items() >= (gauges | others).items()
    assert all(f"# TYPE mlx_cache_{name} gauge" in text for name in gauges)
    queued_s = [row["queue_seconds"] for row in rows]
    assert metrics["queue_seconds_sum"] == pytest.approx(sum(queued_s), abs=1e-3)

    page.goto(f"{busy.url}/cache")
    expect(page.locator("#now b")).to_have_text(["3", "2", "1", str(shared)])
    weights, run, cache = (
        page.evaluate("size", stats[f"{use}_bytes"]) for use in ("weights", "running", "memory")
    )
    uses = f"of 2 GBweights {weights}running requests {run}the cache {cache}"
    expect(page.locator("#memory")).to_contain_text(uses)
    queued = [f"queued {page.evaluate('duration', seconds)} " for seconds in queued_s]
    replies = page.locator("summary", has_text="first token")
    expect(replies).to_contain_text(queued)
    expect(replies.first).to_contain_text(f"{rows[0]['shared_tokens']} shared with")
    states = ["replying"] * 2 + ["suspended"] + ["waiting"] * 3
    assert sorted(page.locator(".in-flight .state").all_inner_texts()) == states
    assert sorted(page.locator(".in-flight .text").all_inner_texts()) == list("abcdef")

    busy.call("DELETE", "/cache")
    with page.expect_response("**/cache/requests") as response:
        page.clock.fast_forward(2000)
    assert sum(map(len, response.value.json().values())) == 6
    expect(page.locator("#no-requests")).to_be_hidden()


@pytest.mark.slow
def test_a_refresh_keeps_a_selection_and_logs_nothing_and_a_clear_is_explained(
    server, page, caplog
):
    from playwright.sync_api import expect

    server.call("POST", "/cache/warm", {"messages": [system()], "pin": True})
    server.chat([user("Hi")])
    with caplog.at_level(logging.DEBUG):
        page.goto(f"{server.url}/cache")
        expect(page.locator("#status")).to_have_text("live")
    assert [r.message for r in caplog.records if r.name.startswith(("mlx_cache", "uvicorn"))] == []
    for number, selector in enumerate(["#pins small", "#totals small", "#requests .text"], 3):
        page.locator(selector).first.select_text()
        selected = page.evaluate("getSelection().toString()")
        server.chat([user("Hi")])
        page.clock.fast_forward(2000)
        expect(page.locator("#requests details")).to_have_count(number)
        assert page.evaluate("getSelection().toString()") == selected != ""
    server.call("DELETE", "/cache")
    page.clock.fast_forward(2000)
    note = re.compile("since the cache was cleared at .* still count the 4 requests")
    expect(page.locator("#no-requests")).to_have_text(note)
    expect(page.locator("#requests details")).to_have_count(0)


@pytest.mark.full
def test_the_status_tells_a_stalled_model_a_frozen_server_and_an_outage_apart(scripted, page):
    from playwright.sync_api import expect

    def expect_status(start):
        page.clock.fast_forward(5000)
        expect(page.locator("#status")).to_have_text(re.compile(f"^{start}"))

    with running(scripted) as server, ThreadPoolExecutor(1) as caller:
        page.goto(f"{server.url}/cache")
        expect_status("live")
        scheduler, has_begun, goes_on = server.scheduler, threading.Event(), threading.Event()
        caller.submit(scheduler.call, lambda: (has_begun.set(), goes_on.wait(60)))
        assert has_begun.wait(60)
        scheduler._busy_since -= 40
        assert re.search(
            r"current_step_seconds gauge\n\S+ 4\d", server.http("GET", "/metrics").text
        )
        expect_status(r"stalled: the model has been inside one step for \d\d")
        goes_on.set()
        expect_status("live")

        scheduler.release_memory(unloads=False)
        expect_status("idle")
        server.chat([user("Hi")], max_tokens=1)

        goes_on.clear()
        server.service.stats = lambda stats=server.service.stats: goes_on.wait(60) and stats()
        with page.expect_request("**/cache/stats"):
            page.clock.fast_forward(2000)
        expect_status("frozen: the server has not answered")
        expect(page.locator("body")).to_have_class("stale")
        goes_on.set()
        expect_status("live")
    expect_status("the server cannot be reached")


@pytest.mark.full
def test_after_a_restart_with_a_key_the_browser_asks_once_and_waits_for_the_answer(scripted, page):
    from playwright.sync_api import expect

    def await_question(count):
        until(lambda: page.evaluate("true") and len(questions) == count)

    def answer(**response):
        reply = {"requestId": questions[-1]["requestId"], "authChallengeResponse": response}
        devtools.send("Fetch.continueWithAuth", reply)

    # DevTools stands in for the browser's dialog, which stays open until it is answered.
    devtools, questions, failed = page.context.new_cdp_session(page), [], []
    devtools.on("Fetch.authRequired", lambda question: questions.append(question))
    devtools.on(
        "Fetch.requestPaused",
        lambda each: devtools.send("Fetch.continueRequest", {"requestId": each["requestId"]}),
    )
    status = page.locator("#status")
    with running(scripted) as server:
        page.goto(f"{server.url}/cache")
        expect(status).to_have_text("live")
        page.clock.pause_at(page.evaluate("Date.now() / 1000 + 1"))
    with running(scripted, "--admin-key", "new", "--port", server.port) as server:
        devtools.send("Fetch.enable", {"handleAuthRequests": True})
        page.on("requestfailed", lambda request: failed.append(request.url))
        page.clock.fast_forward(2000)
        await_question(1)
        for _ in range(3):
            page.clock.fast_forward(10_000)
            expect(status).to_contain_text("needs its admin key")
        assert (len(questions), failed) == (1, [])
        answer(response="ProvideCredentials", username="", password="new")
        page.clock.resume()
        expect(status).to_have_text("live")

        object.__setattr__(server.service.settings, "admin_key", "newer")
        page.clock.fast_forward(2000)
        await_question(2)
        with page.expect_response("**/cache"):
            answer(response="CancelAuth")
        page.clock.run_for(60_000)
        expect(status).to_contain_text("needs its admin key")
        assert (len(questions), failed) == (2, [])


@pytest.mark.slow
def test_a_request_has_a_row_from_its_arrival_and_keeps_it_when_it_is_cancelled(
    scripted, page, monkeypatch
):
    from playwright.sync_api import expect

    def expect_rows(*starts, waiting):
        page.clock.fast_forward(2000)
        headlines = page.locator("#requests .row > span")
        expect(headlines).to_have_text([re.compile(f"^{start}") for start in starts])
        expect(page.locator("#now b").first).to_have_text(str(waiting))

    with (
        running(scripted, "--prefill-step-size", 64) as server,
        held_prefill(monkeypatch, after_tokens=64) as is_held,
    ):
        page.goto(f"{server.url}/cache")
        long = server.send({"messages": [user("Long " * 60)]})
        assert is_held.wait(60)
        behind = server.send({"messages": [user("A secret")], "cache_salt": "s"})
        until(lambda: server.rows("before_first_token")[0]["private"])
        other = server.send({"messages": [user("Other")], "adapters": str(scripted)})
        prefilling = "prefilling: 64 of 308 tokens prefilled"
        until(lambda: len(server.rows("before_first_token")) == 3)
        salted = "waiting: 0 of 16 tokens prefilledsalted"
        expect_rows("waiting for its model", salted, prefilling, waiting=2)
        texts = ["Other", "", re.compile("^Long Long")]
        expect(page.locator("#requests .text")).to_have_text(texts)
        for connection in (other, long):
            connection.close()
        until(lambda: len(server.service.activity.in_flight) == 1)
        expect_rows("cancelled$", salted, "cancelled: 64 of 308", waiting=1)
        behind.close()


@pytest.mark.full
def test_pins_can_be_told_apart_and_what_is_being_read_stays_in_sight(scripted, tmp_path, page):
    from playwright.sync_api import expect

    texts = [f"{SYSTEM} Today is {day}. {MARKUP} {SYSTEM}" for day in ("Monday", "Friday")]
    with running(scripted, cache_dir=tmp_path) as server:
        for text in texts:
            server.call("POST", "/cache/warm", {"messages": [system(text)], "pin": True})
        server.chat([user("Hi")])
        page.goto(f"{server.url}/cache")
        expect(page.locator("#totals")).to_contain_text("waits to be written")
        pin = page.locator("#pins details", has=page.locator("mark", has_text="Friday"))
        expect(pin.locator("mark")).to_have_text(re.compile("^Friday"))
        pin.locator("summary").click()
        expect(pin.locator("pre")).to_be_visible()
        expect(pin.locator("pre")).to_contain_text(texts[1])
        pin.locator("summary").click()

        for number, height in enumerate([700, 3000], 4):  # with and without a scroll bar
            page.set_viewport_size({"width": 340, "height": height})
            row = page.locator("#requests details", has_text="Request #3")
            row.evaluate("row => { row.open = true; row.scrollIntoView() }")
            top = row.bounding_box()["y"]
            server.chat([user("Hi")])
            server.scheduler.await_commits()
            server.scheduler.flush()
            page.clock.fast_forward(2000)
            expect(page.locator("#requests details")).to_have_count(number)
            assert row.bounding_box()["y"] == pytest.approx(top, abs=1)
            assert page.evaluate("scrollY") > 0
            expect(page.locator("#status")).to_be_in_viewport()
        expect(page.locator("#totals")).not_to_contain_text("waits to be written")
    sizes = page.evaluate("[0, 999, 999_499, 999_500, 1_234_567, 999_999_999].map(size)")
    assert sizes == ["0 B", "999 B", "999 kB", "1 MB", "1.23 MB", "1 GB"]


def test_the_cache_is_said_to_have_no_more_memory_than_the_weights_leave(scripted):
    with running(scripted, "--total-memory", "50MB", "--memory-limit", "4GB") as server:
        stats = server.call("GET", "/cache/stats")
    assert 0 < stats["memory_limit"] == 50_000_000 - stats["weights_bytes"]
