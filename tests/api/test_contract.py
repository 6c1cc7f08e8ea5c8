"""The same scenarios through every frontend: the same reuse, and stock mlx-lm's answer."""

import itertools
import json

import numpy as np
import pytest

from tests import zoo
from tests.api import drivers
from tests.support import cold, save_model, shared, tokens

PLAIN, WINDOW, RECURRENT = "llama", "gemma3_text", "qwen3_5"
PROMPT = tokens(50)
MLX_DRIVERS = ["Steps", "Stream", "Batch", "Server", "ServerInCompany", "OwnServer"]
# Each of these runs nearly the same code as another case.
ONLY_IN_FULL = {
    ("Stream", WINDOW),
    ("Stream", RECURRENT),
    ("Batch", WINDOW),
    ("Server", WINDOW),
    ("Server", RECURRENT),
    ("ServerInCompany", PLAIN),
    ("OwnServer", WINDOW),
}
CASES = [
    zoo.full(case) if case in ONLY_IN_FULL else case
    for case in itertools.product(MLX_DRIVERS, (PLAIN, WINDOW, RECURRENT))
]


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    saved = {n: save_model(n, tmp_path_factory.mktemp(n)) for n in (PLAIN, WINDOW, RECURRENT)}
    config = saved[PLAIN] / "config.json"  # transformers' default differs from mlx-lm's
    config.write_text(json.dumps({"tie_word_embeddings": True} | json.loads(config.read_text())))
    return saved


class Frontend:
    def __init__(self, kind, name, folder):
        self.kind, self.name, self._folder, self.driver = kind, name, folder, None
        self.unfed = int(kind == "Torch")  # transformers does not feed a reply's last token
        # A caller's own loop shows the cache only where it inserts it.
        self.sees_every_step = kind != "OwnServer" or name == PLAIN

    def start(self, **options):
        if self.driver:
            self.driver.close()
        self.driver = getattr(drivers, self.kind)(self._folder, block_size=16, **options)

    def ask(self, prompt, max_tokens=3, **options):
        """The reply, and how many tokens were skipped."""
        found = self.driver.ask(prompt, max_tokens, **options)
        reply, logprobs = cold(shared(self.name), prompt, max_tokens=len(found.tokens))
        assert found.tokens == reply
        np.testing.assert_allclose(found.logprobs, logprobs.max(1), atol=2e-4)
        return reply, found.cached


@pytest.fixture(params=[*CASES, ("Torch", PLAIN)], ids="-".join)
def frontend(request, folders):
    kind, name = request.param
    if kind == "Torch":
        pytest.importorskip("torch")
    frontend = Frontend(kind, name, folders[name])
    yield frontend
    frontend.driver.close()


def other(token):
    return 3 + (token - 2) % 250


def test_a_repeat_and_the_next_turn(frontend):
    frontend.start()
    reply, cached = frontend.ask(PROMPT)
    assert (cached, frontend.ask(PROMPT)[1]) == (0, 49)
    assert frontend.ask(PROMPT + reply + tokens(9, 1))[1] == 53 - frontend.unfed


@pytest.mark.slow
def test_a_reply_whose_tail_is_rewritten(frontend):
    frontend.start()
    reply, _ = frontend.ask(PROMPT, 60)
    cached = frontend.ask([*PROMPT, *reply[:57], other(reply[57]), *tokens(12, 1)])[1]
    if frontend.name == PLAIN or (frontend.name == WINDOW and frontend.sees_every_step):
        assert cached == 107
    else:
        assert (107 - 16 if frontend.sees_every_step else 49) <= cached <= 107


@pytest.mark.slow
def test_a_branch(frontend):
    frontend.start()
    frontend.ask(PROMPT)
    branches = [[*PROMPT[:25], 3 + (PROMPT[25] + n) % 250, *tokens(20, n)] for n in range(2)]
    first, second = (frontend.ask(branch)[1] for branch in branches)
    if frontend.name != RECURRENT:
        assert first == 25
    if frontend.sees_every_step:
        assert second == 25


@pytest.mark.slow
def test_a_cancelled_reply_keeps_what_was_read(frontend):
    frontend.start()
    reply, _ = frontend.ask(PROMPT, 40, read=2)
    assert frontend.ask(PROMPT)[1] == 49
    cached = frontend.ask([*PROMPT, *reply, 1, 1])[1]
    assert cached >= 52 - frontend.unfed


@pytest.mark.slow
def test_salts_keep_requests_apart(frontend):
    frontend.start()
    cached = [frontend.ask(PROMPT, salt=salt)[1] for salt in ("a", None, "b", "a", None)]
    assert cached == [0, 0, 0, 49, 49]


@pytest.mark.slow
def test_no_store_reads_and_leaves_nothing(frontend):
    frontend.start()
    reply, _ = frontend.ask(PROMPT)
    longer = PROMPT + reply + tokens(30, 1)
    assert [frontend.ask(longer, store=False)[1] for _ in range(2)] == [53 - frontend.unfed] * 2


@pytest.mark.slow
def test_a_restart(frontend, tmp_path):
    frontend.start(cache_dir=tmp_path)
    reply, _ = frontend.ask(PROMPT)
    frontend.start(cache_dir=tmp_path)
    assert frontend.ask(PROMPT)[1] == 49
    frontend.start(cache_dir=tmp_path)
    assert frontend.ask(PROMPT + reply + tokens(9, 1))[1] == 53 - frontend.unfed


@pytest.mark.slow
def test_a_tight_budget_holds_and_the_disk_serves_the_rest(frontend, tmp_path):
    frontend.start(cache_dir=tmp_path, memory_limit=120_000)
    prompts = [tokens(80, seed) for seed in range(4)]
    for expected in (0, 79):
        for prompt in prompts:
            assert frontend.ask(prompt, 2)[1] == expected
            frontend.driver.engine.flush()
            assert frontend.driver.engine.stats()["memory_bytes"] <= 120_000
    assert frontend.driver.engine.stats()["memory_evictions"] > 0
