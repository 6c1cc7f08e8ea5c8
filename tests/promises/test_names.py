"""What a release offered keeps working, and nothing becomes public by accident."""

import functools
from pathlib import Path

import pytest

from mlx_cache import Reuse
from mlx_cache.store import Match, Restored
from tests.promises import surface

RELEASES = sorted(path.stem for path in Path(__file__).parent.glob("[0-9]*.json"))
each_release = pytest.mark.parametrize("version", RELEASES)

# Defaults of 0.1 that 0.2 changed on purpose, and must now keep.
CHANGED_IN_0_2 = {
    "mlx_cache.decode.ImportanceCompressor num_queries",  # these three are in the upgrade notes
    "mlx_cache.decode.KVCompressor num_queries",
    "mlx_cache.diffusion.ChunkOutputCache threshold",
    "bench compress --prompt-tokens",
    "bench compress --texts",
    "generate --prompt",  # still mlx-lm's, but now filled in after parsing
}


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


@each_release
def test_every_released_call_is_still_accepted(version):
    released, names = surface.recorded(version)["names"], today("names")
    assert released.keys() - names.keys() == set()
    calls = {name: then for name, then in released.items() if then is not None}
    assert [name for name in calls if not accepts_every_call(calls[name], names[name])] == []


@each_release
@pytest.mark.parametrize("part", ["defaults", "flag_defaults"])
def test_every_released_default_is_kept(version, part):
    released, now = surface.recorded(version)[part], today(part)
    changed = {name for name, then in released.items() if now.get(name) != then}
    changed -= {"serve --max-tokens"}  # a correction: without it, a chat was cut at 512 tokens
    assert changed == (CHANGED_IN_0_2 & released.keys() if version == "0.1.0" else set())


@each_release
@pytest.mark.parametrize("part", ["flags", "json_keys"])
def test_every_released_flag_and_json_key_is_still_there(version, part):
    for command, released in surface.recorded(version)[part].items():
        assert set(released.split()) <= set(today(part)[command].split()), command


@pytest.mark.parametrize("part", surface.PARTS)
def test_all_that_is_new_since_the_latest_release_is_recorded(part):
    assert surface.unreleased(part, today(part)) == surface.recorded("unreleased")[part]


@pytest.mark.parametrize(
    ("match", "limits", "reason"),
    [
        (Match(9, 9), "a limit", None),
        (Match(), None, "nothing stored begins like this prompt"),
        (Match(9, 4), None, "no checkpoint near token 9, so resumed at 4"),
        (Match(6, 4), "a {limit}", "nothing stored beyond token 6; a {limit}"),
    ],
)
def test_reuse_of_takes_limits_and_gives_the_first_releases_reasons(match, limits, reason):
    expected = Reuse(10, match.matched_tokens, match.cached_tokens, "disk", reason)
    assert Reuse.of(Restored(match, tier="disk"), 10, limits=limits) == expected
