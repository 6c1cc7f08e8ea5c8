"""What ``explain`` shows of the place where a prompt parts from the store."""

import pytest
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import AutoTokenizer, PreTrainedTokenizerFast

from mlx_cache import CacheEngine, Explanation, Reuse
from mlx_cache.cli import main
from tests.support import save_model, shared


def byte_level():
    """As GPT-2's, with one token a byte."""
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    core = Tokenizer(models.BPE({piece: idx for idx, piece in enumerate(alphabet)}, []))
    core.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    core.decoder = decoders.ByteLevel()
    return PreTrainedTokenizerFast(tokenizer_object=core, eos_token=alphabet[0])


def byte_fallback():
    """As SentencePiece's, which spoils a whole run of bytes if one of them is stray."""
    core = Tokenizer(models.BPE({f"<0x{n:02X}>": n for n in range(256)}, [], byte_fallback=True))
    core.decoder = decoders.Sequence([decoders.ByteFallback(), decoders.Fuse()])
    return PreTrainedTokenizerFast(tokenizer_object=core)


@pytest.fixture(scope="module", params=["byte level", "byte fallback", "SmolLM2"])
def tokenizer(request):
    if request.param == "SmolLM2":
        return AutoTokenizer.from_pretrained(request.getfixturevalue("smollm2_folder"))
    return byte_level() if request.param == "byte level" else byte_fallback()


def texts(tokenizer, prompt, stored):
    ours, theirs = tokenizer.encode(prompt), tokenizer.encode(stored)
    at = next(idx for idx, (a, b) in enumerate(zip(ours, theirs, strict=False)) if a != b)
    sides = ours[max(0, at - 24) : at], ours[at : at + 24], theirs[at : at + 24]
    return Explanation(Reuse(len(ours)), *sides).texts(tokenizer)


@pytest.mark.parametrize(
    ("ours", "theirs", "code_points"),
    [
        ("😀", "😁", ("U+1F600", "U+1F601")),
        ("晴", "暖", ("U+6674", "U+6696")),
        ("\u00e9", "e\u0301", ("U+00E9", "U+0065 U+0301")),
        ("e", "e\u0301", ("U+0065", "U+0065 U+0301")),
        ("a", "\u0430", ("U+0061", "U+0430")),
        ("👍🏻", "👍🏿", ("U+1F44D U+1F3FB", "U+1F44D U+1F3FF")),
        ("🇩🇪", "🇩🇰", ("U+1F1E9 U+1F1EA", "U+1F1E9 U+1F1F0")),
    ],
)
@pytest.mark.parametrize("padding", ["", "1", "12"])  # moves the outer cuts through a character
def test_the_text_is_cut_between_whole_characters(tokenizer, ours, theirs, code_points, padding):
    before, after = f"{'天気' * 12}{padding}:", f":{padding}{'予報' * 12}"
    found = texts(tokenizer, before + ours + after, before + theirs + after)
    for character, side in ((ours, "prompt_after"), (theirs, "stored_after")):
        assert f":{character}:" in found["shared"] + found[side] in before + character + after
        assert character in found[side]
    assert len(found["shared"]) >= 5
    assert found["difference"] == "{} in this prompt, and {} in the stored one".format(*code_points)


def test_a_difference_is_named_only_if_the_eye_might_miss_it(smollm2_folder):
    tokenizer = AutoTokenizer.from_pretrained(smollm2_folder)
    assert texts(tokenizer, "At 09:41", "At 09:57")["difference"] is None
    word, letters = tokenizer.encode("cat"), [tokenizer.encode(c)[0] for c in "cat"]
    for sides, expected in [
        ((word, letters), "the same text, in other tokens"),
        (([-5, *word], [-7, *word]), "a picture"),
        ((word, []), None),
    ]:
        assert Explanation(Reuse(9), word, *sides).texts(tokenizer)["difference"] == expected


def test_the_command_shows_whole_characters_and_their_code_points(tmp_path, capsys):
    folder = save_model("llama", tmp_path / "model")
    (folder / "chat_template.jinja").unlink()
    byte_level().save_pretrained(folder)
    flags = ["--model", str(folder), "--cache-dir", str(tmp_path / "cache"), "-p"]
    assert main(["warm", *flags, "It is 晴 now"]) == main(["explain", *flags, "It is 暖 now"]) == 0
    assert capsys.readouterr().out.splitlines()[-4:] == [
        "both end with    …It is ",
        "then this prompt  暖 now…",
        "then the stored   晴 now…",
        "the difference    U+6696 in this prompt, and U+6674 in the stored one",
    ]


@pytest.mark.parametrize("block_size", [5, 256])
@pytest.mark.parametrize("place", ["memory", "disk"])
def test_of_the_prompts_that_tie_the_likest_is_shown_but_never_under_another_salt(
    place, block_size, tmp_path
):
    rules = "You are a careful clerk. Answer in one line."
    monday, tuesday = f"<s>Monday 23:59. {rules}", f"<s>Tuesday 00:01. {rules}"
    others = [f"<s>{start} is a poem that is about the sea, and long." * 2 for start in "AMSUZ"]
    where = {"cache_dir": tmp_path, "memory_limit": 0} if place == "disk" else {}
    with CacheEngine(shared("llama"), block_size=block_size, **where) as engine:
        for prompt in (*others[:3], monday, *others[3:]):
            engine.prefill(list(prompt.encode()))
        engine.prefill(list(f"<s>Xuesday 00:01. {rules}".encode()), salt="other")
        engine.flush()
        found = engine.explain(list(tuesday.encode()))
        assert (found.reuse.matched_tokens, bytes(found.stored_after).decode()) == (3, monday[3:27])
        assert engine.explain(list(tuesday.encode()), salt="third").stored_after == []
