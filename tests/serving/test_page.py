"""``GET /cache`` in a real browser."""

import os
import re
import shutil
from concurrent.futures import ThreadPoolExecutor

import pytest

from mlx_cache.scheduling import policy
from tests.serving.support import SYSTEM, running, system, until, user

MARKUP = "<img src=x>"


@pytest.fixture
def browser():
    program = shutil.which("chromium")
    if not os.environ.get("MLX_CACHE_REQUIRE_BROWSER"):
        pytest.importorskip("playwright")
        if program is None:
            pytest.skip("needs chromium")
    from playwright.sync_api import sync_playwright

    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=program)


@pytest.mark.slow
def test_the_page_updates_shows_where_a_miss_parted_and_fits_any_window(server, browser):
    from playwright.sync_api import expect

    page, urls, errors = browser.new_page(viewport={"width": 340, "height": 700}), [], []
    page.on("request", lambda request: urls.append(request.url))
    page.on("pageerror", lambda error: errors.append(error))
    page.goto(f"{server.url}/cache")
    expect.set_options(timeout=30_000)
    expect(page.locator("#requests")).to_have_text("No requests yet.")

    server.call("POST", "/cache/warm", {"messages": [system()], "pin": True})
    for text in (f"Look {MARKUP}", f"Look\n{MARKUP}"):
        server.chat([system(f"{text} {SYSTEM}"), user("Hi")])
    expect(page.locator("details.miss")).to_have_count(2)
    page.locator("summary").first.click()
    marks = page.locator("details[open] mark")
    expect(marks).to_have_text(["↵ <img·src=x>·You·report·", "·<img·src=x>·You·report·"])
    assert page.locator("img").count() == 0
    assert page.evaluate("visible('a\\u00a0\\u200b\\r')") == "a⟨U+00A0⟩⟨U+200B⟩⟨CR⟩"

    server.chat([system(), user("Hi")])
    expect(page.locator("details").first).to_have_class("hit")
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
def test_the_page_and_the_metrics_show_the_queue_what_is_shared_and_memory_by_use(busy, browser):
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
        "total_memory_limit_bytes": 2e9,
    }
    others = {"shared_tokens_total": shared, "suspensions_total": 1, "queue_seconds_count": 3}
    assert metrics.items() >= (gauges | others).items()
    assert all(f"# TYPE mlx_cache_{name} gauge" in text for name in gauges)
    queued_s = [row["queue_seconds"] for row in rows]
    assert metrics["queue_seconds_sum"] == pytest.approx(sum(queued_s), abs=1e-3)

    page = browser.new_page()
    page.goto(f"{busy.url}/cache")
    expect(page.locator("#now b")).to_have_text(["3", "2", "1", str(shared)], timeout=30_000)
    weights, run, cache = (
        page.evaluate("size", stats[f"{use}_bytes"]) for use in ("weights", "running", "memory")
    )
    uses = f"of 2 GBweights {weights}running requests {run}the cache {cache}"
    expect(page.locator("#memory")).to_contain_text(uses)
    queued = [f"queued {page.evaluate('duration', seconds)} " for seconds in queued_s]
    expect(page.locator("summary")).to_contain_text(queued)
    expect(page.locator("summary").first).to_contain_text(f"{rows[0]['shared_tokens']} shared with")
