"""``GET /cache`` in a real browser."""

import os
import shutil

import pytest

from tests.serving.support import SYSTEM, system, user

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
