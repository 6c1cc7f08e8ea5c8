"""The store against a naive model: a list of blocks, each named by its whole prefix."""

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

from tests import zoo
from tests.store.support import BLOCK, chain, commit, fetch, new_store

sequences = st.lists(st.integers(0, 2), min_size=1, max_size=14).map(tuple)
TOKEN_NBYTES = 16 + 8  # a row, and the token itself


def prefixes(tokens):
    return [tokens[:end] for end in (*range(BLOCK, len(tokens), BLOCK), len(tokens))]


def depth(block):
    return (len(block) - 1) // BLOCK


def nbytes(blocks):
    return sum(len(block) - depth(block) * BLOCK for block in blocks) * TOKEN_NBYTES


def shared(a, b):
    return next(
        (i for i, (x, y) in enumerate(zip(a, b, strict=False)) if x != y), min(len(a), len(b))
    )


@seed(20261225)
class Machine(RuleBasedStateMachine):
    @initialize(limit=st.integers(0, 40).map(lambda tokens: tokens * TOKEN_NBYTES))
    def start(self, limit):
        self.store, self.limit = new_store(limit), limit
        self.blocks = []  # the least recently used first
        self.pins = {}  # the blocks that each pinned prompt needs

    @property
    def pinned(self):
        return set().union(*self.pins.values())

    def holder(self, prefix):
        return min(
            (b for b in self.blocks if depth(b) == depth(prefix) and b[: len(prefix)] == prefix),
            default=None,
        )

    def touch(self, path):
        self.blocks = [b for b in self.blocks if b not in path] + path[::-1]

    def evict(self, target, spared=()):
        for block in [b for b in self.blocks if b not in self.pinned and b not in spared]:
            if nbytes(self.blocks) > target:
                assert not any(
                    len(b) > len(block) and b[: len(block)] == block for b in self.blocks
                )
                self.blocks.remove(block)

    @rule(tokens=sequences, resident=st.booleans())
    def insert(self, tokens, resident):
        commit(self.store, tokens, resident=resident)
        path = []
        for prefix in prefixes(tokens):
            if holder := self.holder(prefix):
                path.append(holder)
                continue
            shorter = [
                b for b in self.blocks if depth(b) == depth(prefix) and prefix[: len(b)] == b
            ]
            if nbytes({*path, *self.pinned, prefix} - set(shorter)) > self.limit:
                path += shorter
                break
            for pin, needed in self.pins.items():
                self.pins[pin] = {prefix if block in shorter else block for block in needed}
            self.blocks = [b for b in self.blocks if b not in shorter] + [prefix]
            path.append(prefix)
            self.evict(self.limit, spared=path)
        self.touch(path)

    @rule(tokens=sequences)
    def match(self, tokens):
        match = fetch(self.store, tokens).match
        expected = max((shared(block, tokens) for block in self.blocks), default=0)
        assert match.matched_tokens == match.cached_tokens == expected
        # Several blocks may hold the match's last tokens, and any of them will do.
        used = [tokens[: e.start] + tuple(memoryview(e.tokens).cast("q")) for e, _ in match.blocks]
        assert set(used) <= set(self.blocks)
        self.touch(used)

    @rule(tokens=sequences)
    def pin(self, tokens):
        path = [self.holder(prefix) for prefix in prefixes(tokens)]
        assert self.store.pin(chain(tokens)) == all(path)
        if all(path):
            self.pins[tokens] = self.pins.get(tokens, set()) | set(path)

    @rule(stranger=sequences, data=st.data())
    def unpin(self, stranger, data):
        tokens = data.draw(st.sampled_from([*self.pins, stranger]))
        assert self.store.unpin(chain(tokens)) == (tokens in self.pins)
        self.touch(sorted(self.pins.pop(tokens, ()), key=len))

    @rule(target_tokens=st.integers(0, 30))
    def shrink(self, target_tokens):
        self.store.shrink(target_tokens * TOKEN_NBYTES)
        self.evict(target_tokens * TOKEN_NBYTES)

    @invariant()
    def holds_the_same_blocks_within_the_limit(self):
        assert self.store.check() == []
        assert set(self.store.memory.nodes) == {
            list(chain(b).blocks())[-1].key for b in self.blocks
        }
        stats = self.store.stats()
        assert stats["memory_bytes"] - stats["resident_bytes"] == nbytes(self.blocks)
        assert stats["memory_bytes"] <= self.limit


@pytest.mark.parametrize("examples", [60, zoo.full(200)])
def test_the_store_agrees_with_the_naive_model(examples):
    how = settings(max_examples=examples, stateful_step_count=40, deadline=None, database=None)
    run_state_machine_as_test(Machine, settings=how)
