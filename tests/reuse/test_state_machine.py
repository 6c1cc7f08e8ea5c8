"""Any sequence of requests, pins, flushes and restarts gives stock mlx-lm's answers."""

import contextlib
import shutil
import tempfile

import pytest
from hypothesis import seed, settings
from hypothesis import strategies as st
from hypothesis.stateful import (
    RuleBasedStateMachine,
    initialize,
    invariant,
    rule,
    run_state_machine_as_test,
)

from mlx_cache import CacheEngine, CacheError
from tests import zoo
from tests.support import ask, shared, tokens


@seed(7)
class Machine(RuleBasedStateMachine):
    engine = None

    @initialize(
        name=st.sampled_from(["llama", "gemma3_text", "lfm2", "gear"]),
        block_size=st.sampled_from([4, 16, 64]),
        memory_limit=st.sampled_from([0, 60_000, 1 << 30]),
        disk_limit=st.sampled_from([150_000, 1 << 30]),
    )
    def start(self, name, **options):
        self.model, self.options = shared(name), options | {"cache_dir": tempfile.mkdtemp()}
        self.engine = CacheEngine(self.model, **self.options)
        self.histories, self.pins = [[5]], set()

    def prompt(self, data):
        history = data.draw(st.sampled_from(self.histories))
        kept = len(history) - data.draw(st.sampled_from([0, 0, 3, 20, len(history) // 2]))
        return history[: max(1, kept)] + tokens(data.draw(st.integers(0, 30)), len(self.histories))

    @rule(data=st.data(), reply=st.sampled_from([1, 3, 24]), step=st.sampled_from([16, 2048]))
    def generate(self, data, reply, step):
        prompt = self.prompt(data)
        found, _ = ask(self.engine, self.model, prompt, max_tokens=reply, prefill_step_size=step)
        self.histories.append(prompt + found)

    @rule(data=st.data())
    def pin(self, data):
        prompt = self.prompt(data)
        with contextlib.suppress(CacheError):  # it may not fit
            self.engine.prefill(prompt, pin=True)
            self.pins.add(tuple(prompt))

    @rule()
    def unpin(self):
        if self.pins:
            self.pins.remove(prompt := min(self.pins))
            assert self.engine.unpin(prompt)

    @rule()
    def check(self):
        assert self.engine.check() == []

    @rule()
    def reopen(self):
        self.engine.close()
        self.engine = CacheEngine(self.model, **self.options)
        if self.options["disk_limit"] < 1 << 30:  # a pin may have fitted in memory alone
            self.pins.clear()

    @invariant()
    def limits_and_pins_hold(self):
        stats = self.engine.stats()
        assert stats["memory_bytes"] <= stats["memory_limit"]
        for prompt in self.pins:
            assert self.engine.explain(prompt).reuse.cached_tokens == len(prompt) - 1

    def teardown(self):
        if self.engine:
            self.engine.close()
            shutil.rmtree(self.options["cache_dir"])


@pytest.mark.slow
@pytest.mark.parametrize("examples", [7, zoo.full(25)])
def test_the_engine_gives_stocks_answers(examples):
    how = settings(max_examples=examples, stateful_step_count=14, deadline=None, database=None)
    run_state_machine_as_test(Machine, settings=how)
