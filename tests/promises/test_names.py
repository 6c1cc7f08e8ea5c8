"""What the last release's docs show keeps working, but for the steps in docs/upgrading.md."""

import functools
import json
from pathlib import Path

import pytest

from tests.promises import surface
from tests.support import ROOT

RELEASED = json.loads(Path(__file__).with_name("released.json").read_text())
# What has changed since that release, each as "serve --flag". A release empties both.
CHANGED_DEFAULTS, REMOVED_FLAGS = set(), set()


@functools.cache
def today(part):
    for extra in ("torch", "mlx_vlm") if part in ("names", "defaults") else ():
        pytest.importorskip(extra)
    return surface.PARTS[part]()


def accepts_every_call(then, now):
    old, new = then.split(), now.split()

    def positional(words):
        return [word.rstrip("=") for word in words[: [*words, "*"].index("*")] if word != "**"]

    def required(words):
        return {word for word in words if word[-1] not in "=*"}

    lost = {word.rstrip("=") for word in old} - {word.rstrip("=") for word in new} - {"*"}
    is_in_order = positional(new)[: len(positional(old))] == positional(old)
    return is_in_order and not lost and required(new) <= required(old)


@pytest.mark.parametrize(
    ("now", "is_kept"),
    [
        ("a b= x= * c= y= **", True),
        ("a= b= c=", True),
        ("b= a * c=", False),
        ("a * b= c=", False),
        ("a b * c=", False),
        ("a b=", False),
        ("a b= * c= d", False),
    ],
)
def test_a_break_is_told_from_an_addition(now, is_kept):
    assert accepts_every_call("a b= * c=", now) == is_kept


def test_every_released_call_is_still_accepted():
    released, names = RELEASED["names"], today("names")
    assert released.keys() - names.keys() == set()
    calls = {name: then for name, then in released.items() if then is not None}
    assert [name for name in calls if not accepts_every_call(calls[name], names[name])] == []


@pytest.mark.parametrize("part", ["defaults", "flag_defaults"])
def test_every_released_default_is_kept_or_has_an_upgrade_step(part):
    released, now = RELEASED[part], today(part)
    changed = {name for name, then in released.items() if now.get(name) != then}
    assert changed == (CHANGED_DEFAULTS | REMOVED_FLAGS) & released.keys()
    steps = (ROOT / "docs/upgrading.md").read_text()
    assert [name for name in changed if name.split()[-1] not in steps] == []


@pytest.mark.parametrize("part", ["flags", "json_keys"])
def test_every_released_flag_and_json_key_is_still_there(part):
    for command, released in RELEASED[part].items():
        lost = set(released.split()) - set(today(part)[command].split())
        assert {f"{command} {name}" for name in lost} <= REMOVED_FLAGS
