"""What a release offered keeps working, and nothing becomes public by accident."""

import json
from pathlib import Path

import pytest

import mlx_cache
from tests.promises import surface

RELEASES = {
    path.stem: json.loads(path.read_text()) for path in Path(__file__).parent.glob("*.json")
}


@pytest.fixture(scope="module")
def names():
    for extra in ("torch", "mlx_vlm"):
        pytest.importorskip(extra)
    return surface.names()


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


@pytest.mark.parametrize("version", RELEASES)
def test_every_released_call_is_still_accepted(version, names):
    released = RELEASES[version]["names"]
    assert released.keys() - names.keys() == set()
    calls = {name: then for name, then in released.items() if then is not None}
    assert [name for name in calls if not accepts_every_call(calls[name], names[name])] == []


@pytest.mark.parametrize("version", RELEASES)
def test_every_released_flag_is_still_there(version):
    flags = surface.flags()
    for command, released in RELEASES[version]["flags"].items():
        assert set(released.split()) <= set(flags[command].split()), command


def test_this_version_has_the_recorded_names(names):
    assert names == RELEASES[mlx_cache.__version__]["names"]


def test_this_version_has_the_recorded_flags():
    assert surface.flags() == RELEASES[mlx_cache.__version__]["flags"]
