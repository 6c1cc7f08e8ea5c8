"""``GET /cache`` in a real browser."""

import logging
import os
import re
import shutil
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from mlx_cache.engine import policy
from tests.server.support import SYSTEM, running, system, until, user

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
    expect(page.locator("details.mostly-prefilled")).to_have_count(2)
    page.locator("summary").first.click()
    marks = page.locator("details[open] mark")
    expect(marks).to_have_text(["↵ <img·src=x>·You·report·", "·<img·src=x>·You·report·"])
    expect(page.locator("details .text")).to_have_text([MARKUP] * 2)
    expect(page.locator("#pins .text")).to_contain_text(SYSTEM[:20])
    expect(page.locator("#welcome")).to_be_hidden()
    assert page.locator("img").count() == 0
    assert page.evaluate("visible('a\\u00a0\\u200b\\r')") == "a⟨U+00A0⟩⟨U+200B⟩⟨CR⟩"
    sides = {"shared": "caf", "prompt_after": "e", "stored_after": "\u0435", "difference": "U+0435"}
    assert page.evaluate("s => parting(s).at(-1).textContent", sides) == "The difference: U+0435."

    server.chat([system(), user("Hi")])
    page.clock.fast_forward(2000)
    expect(page.locator("details").first).to_have_class("mostly-cached")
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
                until(lambda: len(server.service.activity.latest()) == 3)
                yield server
            finally:
                patch.undo()
                server.scheduler.call(lambda: None)
        assert all(chat.result() for chat in chats)


@pytest.mark.slow
def test_the_page_and_the_metrics_show_the_queue_what_is_shared_and_memory_by_use(busy, page):
    from playwright.sync_api import expect

    stats, rows = busy.call("GET", "/cache/stats"), busy.service.activity.latest()
    shared = sum(row["shared_tokens"] for row in rows)
    assert shared >= 2 * len(SYSTEM)
    assert min(stats[f"{use}_bytes"] for use in ("weights", "running", "memory")) > 0
    text = busy.http("GET", "/metrics").text
    metrics = {name: float(n) for name, n in re.findall(r"^mlx_cache_(\w+) (.*)", text, re.M)}
    gauges = {
        **{"waiting_requests": 3, "running_requests": 2, "suspended_requests": 1},
        **{key: stats[key] for key in ("weights_bytes", "running_bytes", "memory_bytes")},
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
    expect(page.locator("summary")).to_contain_text(queued)
    expect(page.locator("summary").first).to_contain_text(f"{rows[0]['shared_tokens']} shared with")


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
    for number, selector in enumerate(["#pins small", "#totals small", "details .text"], 2):
        page.locator(selector).first.select_text()
        selected = page.evaluate("getSelection().toString()")
        server.chat([user("Hi")])
        page.clock.fast_forward(2000)
        expect(page.locator("details")).to_have_count(number)
        assert page.evaluate("getSelection().toString()") == selected != ""
    server.call("DELETE", "/cache")
    page.clock.fast_forward(2000)
    note = re.compile("since the cache was cleared at .* still count the 4 requests")
    expect(page.locator("#no-requests")).to_have_text(note)
    expect(page.locator("details")).to_have_count(0)


@pytest.mark.slow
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

        goes_on.clear()
        server.service.stats = lambda stats=server.service.stats: goes_on.wait(60) and stats()
        with page.expect_request("**/cache/stats"):
            page.clock.fast_forward(2000)
        expect_status("frozen: the server has not answered")
        expect(page.locator("body")).to_have_class("stale")
        goes_on.set()
        expect_status("live")
    expect_status("the server cannot be reached")


@pytest.mark.slow
def test_a_refused_key_is_no_outage(scripted, browser):
    from playwright.sync_api import expect

    key = {"username": "", "password": "old"}
    with (
        running(scripted, "--admin-key", "old") as server,
        browser.new_context(http_credentials=key) as context,
    ):
        page = context.new_page()
        page.goto(f"{server.url}/cache")
        expect(page.locator("#status")).to_have_text("live", timeout=30_000)
        object.__setattr__(server.service.settings, "admin_key", "new")  # as after a restart
        expect(page.locator("#status")).to_contain_text("refused the admin key", timeout=30_000)


def test_the_cache_is_said_to_have_no_more_memory_than_the_weights_leave(scripted):
    with running(scripted, "--total-memory", "50MB", "--memory-limit", "4GB") as server:
        stats = server.call("GET", "/cache/stats")
    assert 0 < stats["memory_limit"] == 50_000_000 - stats["weights_bytes"]
