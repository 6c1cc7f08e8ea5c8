"""A long chat is tokenized in pieces, to exactly the tokens of the whole."""

import copy
import itertools
import random
import re

import pytest
from mlx_lm.tokenizer_utils import TokenizerWrapper
from tokenizers import AddedToken, Tokenizer, models, normalizers, pre_tokenizers
from transformers import PreTrainedTokenizerFast

from mlx_cache.bench.tiny import CHATML
from mlx_cache.chat.requests.chat import Chat, function_tool
from mlx_cache.chat.templates import pieces
from mlx_cache.chat.templates.pieces import PieceCache
from mlx_cache.chat.templates.template import ChatTemplate
from mlx_cache.errors import InputError
from tests.chat.replies.support import real_template
from tests.chat.templates.histories import History
from tests.chat.templates.real import NAMES
from tests.support import tokenizer

# Each is a normalizer and a pre-tokenizer.
KINDS = {
    "qwen": (normalizers.NFC(), pre_tokenizers.ByteLevel(add_prefix_space=False)),
    "roberta": (None, pre_tokenizers.ByteLevel(add_prefix_space=True)),
    "mistral": (None, pre_tokenizers.Metaspace(prepend_scheme="first", split=False)),
    "t5": (normalizers.NFKC(), pre_tokenizers.Metaspace(prepend_scheme="always")),
    "llama 2": (
        normalizers.Sequence([normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")]),
        None,
    ),
}
MARKERS = ["<a>", "<a>b", "<a><b>", "<b>", "b<a", "> <", "[a]", "<", "a", " <b>", "\n\n", "<a> "]
FLAGS = ["lstrip", "rstrip", "single_word", "normalized", "special"]


def tokenizer_of(kind, added, template, cls=PreTrainedTokenizerFast):
    """Its merges join white space to its neighbours, so that a wrong cut changes the tokens."""
    letters = [*map(chr, range(10, 127)), *"▁ĠĊ"]
    merges = [*itertools.product("▁ĠĊ\n", "ab<▁ĠĊ\n"), *itertools.product("ab>", "ab<[")]
    vocab = {piece: at for at, piece in enumerate(["?!", *letters, *map("".join, merges)])}
    core = Tokenizer(models.BPE(vocab, merges, unk_token="?!"))
    core.normalizer, core.pre_tokenizer = KINDS[kind]
    core.add_tokens(added)
    return TokenizerWrapper(cls(tokenizer_object=core, chat_template=template))


def chat_of(*texts):
    return Chat.of({"messages": [{"role": "user", "content": text} for text in texts]})


@pytest.fixture
def encoded(monkeypatch):
    """The texts that have been tokenized. Every sure cut is made."""
    texts, encode = [], pieces.array_as_is
    monkeypatch.setattr(pieces, "MIN_PIECE_CHARACTERS", 1)
    monkeypatch.setattr(pieces, "array_as_is", lambda t, by: texts.append(t) or encode(t, by))
    return texts


@pytest.mark.parametrize("count", [12, pytest.param(300, marks=pytest.mark.full)])
@pytest.mark.parametrize("kind", KINDS)
def test_added_tokens_that_overlap_or_take_white_space_change_no_token(kind, count, encoded):
    num_cut = 0
    for draw in map(random.Random, range(count)):
        added = [
            AddedToken(text, **{flag: draw.random() < 0.25 for flag in FLAGS})
            for text in draw.sample(MARKERS, 4)
        ]
        if any(token.lstrip and token.content.isspace() for token in added):
            continue  # the library itself panics on these
        whole = tokenizer_of(kind, added, "".join(MARKERS))
        encode = PieceCache(whole).encoder(None, stores=True)
        for _ in range(8):
            text = "".join(draw.choices([*MARKERS, *"ab \n>\u0338"], k=30))
            assert encode(text).tolist() == whole.encode(text, add_special_tokens=False), added
            num_cut += encoded[-1] != text
    assert num_cut > 2 * count


@pytest.mark.parametrize("names", [["gemma3"], pytest.param(NAMES, marks=pytest.mark.full)])
def test_each_turn_of_a_real_template_has_the_tokens_of_the_whole(names, encoded):
    for (at, name), kind in itertools.product(enumerate(names), KINDS):
        source = real_template(name)
        markup = {"<eos>", *re.findall(r"<[^\s<>'\"]+>|\[/?[A-Z_]{4,}\]", source)}
        whole = tokenizer_of(kind, [AddedToken(m, normalized=False) for m in markup], source)
        whole.bos_token = whole.eos_token = "<eos>"
        template, encode = ChatTemplate(whole), PieceCache(whole).encoder(None, stores=True)
        for chat in map(template.adapt, History(at).chats()):
            assert template.prompt(chat, {}, encode).tolist() == template.prompt(chat, {}).tolist()
        encoded.clear()
        template.prompt(chat, {}, encode)
        assert not encoded


def test_a_turn_tokenizes_what_is_new_unless_another_salt_stored_it_or_nobody_did(encoded):
    template = ChatTemplate(whole := tokenizer())
    cache, texts = PieceCache(whole), [f"Question {at}" for at in range(20)]

    def new_in(num_messages, salt, stores=True):
        encoded.clear()
        template.prompt(chat_of(*texts[:num_messages]), {}, cache.encoder(salt, stores=stores))
        return sum("Question" in each for each in encoded)

    assert (new_in(18, None, stores=False), cache.nbytes) == (18, 0)
    assert [new_in(18, None), new_in(19, None), new_in(19, "a"), new_in(19, "")] == [18, 1, 19, 19]
    assert [new_in(20, "a", stores=False), new_in(20, "a"), new_in(20, "a")] == [1, 1, 0]
    cache.clear()
    assert (cache.nbytes, new_in(20, "a")) == (0, 20)


def test_the_pieces_that_were_used_last_stay_within_the_bound(encoded, monkeypatch):
    monkeypatch.setattr(pieces, "MAX_NBYTES", 4000)
    encode = (cache := PieceCache(tokenizer())).encoder(None, stores=True)
    for at in range(20):
        encode(f"<|start|>Be brief.<|start|>{at:100}")
        assert 0 < cache.nbytes <= 4000
    encode(f"<|start|>{0:100}")
    assert (encoded.count("<|start|>Be brief."), encoded.count(f"<|start|>{0:100}")) == (1, 2)


def test_a_token_that_is_added_later_is_used(encoded):
    whole, text = copy.deepcopy(tokenizer()), "<|start|>one<|end|>two<|end|>"
    encode = PieceCache(whole).encoder(None, stores=True)
    before = encode(text).tolist()
    whole.add_tokens(["two"])
    assert before != encode(text).tolist() == whole.encode(text)


def test_a_tokenizer_with_its_own_way_to_the_tokens_gets_no_pieces():
    def encoder(cls=PreTrainedTokenizerFast, **options):
        whole = tokenizer_of("qwen", [], CHATML, cls)
        for name, value in options.items():
            setattr(whole, name, value)
        return PieceCache(whole).encoder(None, stores=True)

    assert encoder(type("Plain", (PreTrainedTokenizerFast,), {}))
    assert encoder(split_special_tokens=True) is encoder(sanitize_control_tokens=True) is None
    for name in ("apply_chat_template", "encode", "__call__", "_encode_plus"):
        stock = getattr(PreTrainedTokenizerFast, name)
        own = {name: lambda *given, stock=stock, **how: stock(*given, **how)}
        assert encoder(type("Own", (PreTrainedTokenizerFast,), own)) is None


@pytest.mark.parametrize("part", ["pre_tokenizer", "normalizer"])
def test_a_tokenizer_with_a_part_in_python_tokenizes_the_whole(part):
    class Own:
        def normalize(self, text):
            text.lowercase()

        def pre_tokenize(self, text):
            text.split(lambda _, piece: piece.split(" ", "isolated"))

    whole = tokenizer_of("qwen", [], CHATML)
    kind = {"pre_tokenizer": pre_tokenizers.PreTokenizer, "normalizer": normalizers.Normalizer}
    setattr(whole.backend_tokenizer, part, kind[part].custom(Own()))
    cache, template, chat = PieceCache(whole), ChatTemplate(whole), chat_of("Some words " * 400)
    found = template.prompt(chat, {}, cache.encoder(None, stores=True))
    assert found.tolist() == template.prompt(chat, {}).tolist()
    assert cache.nbytes == 0


def test_text_that_no_tokenizer_takes_is_refused_as_without_pieces():
    whole = tokenizer("{{ tools[0].function.name if tools }}{{ mood }}")
    encode = PieceCache(whole).encoder(None, stores=True)
    chat = Chat(chat_of("Hi").messages, [function_tool("f", "", {})])
    with pytest.raises(InputError, match="refuses the chat"):
        ChatTemplate(whole).prompt(chat, {"mood": "\ud83d"}, encode)
