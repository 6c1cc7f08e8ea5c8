"""The policy against a simulated model, in which a token takes a millisecond."""

import bisect
import cProfile
import itertools
import random
from dataclasses import dataclass, field

import pytest

from mlx_cache.engine import policy
from mlx_cache.engine.policy import (
    Admit,
    Decode,
    Phase,
    Prefill,
    PrefillTogether,
    Priority,
    SchedulerState,
    SequenceStatus,
    Suspend,
)
from mlx_cache.models.footprint import Footprint
from tests import zoo

STEP_MS, STOCK_STEP, DECODE_MS = 200, 2048, 10
FOOTPRINT = Footprint(
    1000, state_nbytes=50_000, width_nbytes=500, score_nbytes=20, growth_nbytes=99
)
AMPLE = 1 << 50
SEEDS = zoo.by_default(range(60), *range(5))


def shared_length(a, b):
    lengths = range(1, min(len(a), len(b)) + 1)
    return bisect.bisect(lengths, False, key=lambda length: a[:length] != b[:length])


@dataclass
class Request:
    tokens: str  # a character for each
    reply: int = 8
    arrival_ms: int = 0
    priority: Priority = Priority.REPLY
    can_suspend: bool = True
    cancel_ms: float = float("inf")
    token_times: list = field(default_factory=list)


class Simulation:
    """Its store keeps all that is committed, unless it ``forgets``."""

    def __init__(self, requests, room=AMPLE, forgets=False, max_running=32, max_prefilling=8):
        self.state = SchedulerState(
            FOOTPRINT, room, STEP_MS, max_running, max_prefilling, shared_pass_tokens=64
        )
        self.coming = sorted(requests, key=lambda request: request.arrival_ms)
        self.requests, self.stored, self.forgets = {}, [""], forgets
        self.now = self.prefilled = self.peak = 0
        self.steps, self.longest_pass_over, self._ids = [], 0, itertools.count()

    def run(self):
        while self.coming or self.requests:
            assert len(self.steps) < 200_000, "it makes no progress"
            if not self.requests:
                self.now = max(self.now, self.coming[0].arrival_ms)
            while self.coming and self.coming[0].arrival_ms <= self.now:
                self.add(self.coming.pop(0))
            for key in [k for k, request in self.requests.items() if request.cancel_ms <= self.now]:
                self.remove(key)
            if self.requests:
                self.step()
        return self

    def add(self, request):
        length = len(request.tokens)
        new = SequenceStatus(
            next(self._ids),
            length - bool(request.reply),
            length + request.reply,
            request.priority,
            can_suspend=request.can_suspend,
            can_share_pass=bool(request.reply),
            tokens_per_s=1000,
        )
        self.requests[new.id], self.state.sequences[new.id] = request, new
        new.position = self.stored_tokens(new.id)

    def remove(self, key):
        self.commit(key)
        del self.requests[key], self.state.sequences[key]
        for other in self.state.sequences.values():
            if other.phase is Phase.WAITING:
                other.position = self.stored_tokens(other.id)

    def text(self, key):
        request = self.requests[key]
        return request.tokens + chr(0x4E00 + key) * len(request.token_times)

    def stored_tokens(self, key):
        text = self.text(key)[: self.state.sequences[key].prefill_end]
        return max(shared_length(text, each) for each in self.stored)

    def commit(self, key):
        if self.state.sequences[key].phase is not Phase.WAITING and not self.forgets:
            self.stored.append(self.text(key)[: self.state.sequences[key].position])

    def find_lenders(self):
        lenders = [each for each in self.state.running if each.priority is not Priority.IDLE]
        for own in self.state.sequences.values():
            own.lender, own.borrowable_tokens = None, 0
            for other in sorted(lenders, key=lambda each: -each.position):
                length = shared_length(*(self.requests[s.id].tokens[:-1] for s in (own, other)))
                if own.phase is Phase.WAITING and length >= own.least_useful_loan(1):
                    own.lender, own.borrowable_tokens = other, length

    def step(self):
        state = self.state
        self.find_lenders()
        step = policy.next_step(state)
        assert step is not None, "requests wait, and nothing is done"
        self.steps.append(step)
        if not isinstance(step, Suspend):
            self.peak = max(self.peak, policy.needed_nbytes(state, step))
        elapsed = self.carry_out(step)
        self.now += elapsed
        policy.record(state, step, elapsed)
        self.longest_pass_over = max(self.longest_pass_over, state.passed_over_ms)
        for key, each in list(state.sequences.items()):
            request = self.requests[key]
            if each.phase is Phase.DECODING and len(request.token_times) == request.reply:
                self.remove(key)

    def carry_out(self, step):
        sequences = self.state.sequences
        if isinstance(step, Decode):
            for each in (each for each in sequences.values() if each.phase is Phase.DECODING):
                each.position, each.awaits_first_token = each.position + 1, False
                self.requests[each.id].token_times.append(self.now + DECODE_MS)
            return DECODE_MS
        if isinstance(step, PrefillTogether):
            widths = [sequences[key].tokens_left for key in step.ids]
            for key, width in zip(step.ids, widths, strict=True):
                self.carry_out(Prefill(key, width))
            return len(widths) * max(widths)
        own, elapsed = sequences[step.id], 1
        if isinstance(step, Suspend):
            self.commit(own.id)
            own.prefill_end = len(self.text(own.id)) - bool(self.requests[own.id].reply)
            own.phase, own.position = Phase.WAITING, self.stored_tokens(own.id)
            return elapsed
        if isinstance(step, Admit):
            assert own.phase is Phase.WAITING
            lent = 0
            if step.lender is not None:
                self.commit(step.lender)
                length = step.shared_tokens
                assert sequences[step.lender].position >= length
                lent = length * (sequences[step.lender].position == length)
            own.position = max(lent, self.stored_tokens(own.id))
        else:
            assert own.phase is Phase.PREFILLING
            assert 0 < step.num_tokens <= own.next_cut - own.position
            own.position, elapsed = own.position + step.num_tokens, step.num_tokens
            self.prefilled += step.num_tokens
        own.phase = Phase.DECODING if own.position == own.prefill_end else Phase.PREFILLING
        own.next_cut = min(own.prefill_end, (own.position // STOCK_STEP + 1) * STOCK_STEP)
        own.can_share_pass = own.next_cut == own.prefill_end and bool(self.requests[own.id].reply)
        if isinstance(step, Prefill) and step.ends_at_fork:
            self.commit(own.id)
        return elapsed


def traffic(seed, **how):
    """Prompts that are paths in a tree, so that prefixes nest, and some are the same."""
    draw = random.Random(seed)
    sizes = [draw.choice([40, 300, 1500]) for _ in range(3)]
    return [
        Request(
            "".join(draw.choice("ab") * size for size in sizes[: draw.randint(1, 3)]) + "?",
            reply=draw.choice([1, 20, 600]),
            arrival_ms=draw.choice([0, draw.randrange(6000)]),
            **{name: draw.choice(values) for name, values in how.items()},
        )
        for _ in range(draw.randint(2, 14))
    ]


def distinct_tokens(requests):
    heads = sorted(request.tokens[:-1] for request in requests)
    pairs = itertools.pairwise(["", *heads])
    return sum(len(b) - shared_length(a, b) for a, b in pairs)


@pytest.mark.parametrize("seed", SEEDS)
def test_each_distinct_token_is_prefilled_once(seed):
    requests = traffic(seed)
    assert Simulation(requests).run().prefilled == distinct_tokens(requests)


@pytest.mark.parametrize("seed", SEEDS)
def test_cancelled_leaders_and_few_places_cost_no_token_twice(seed):
    requests = traffic(seed, cancel_ms=[float("inf"), 700, 2500])
    found = Simulation(requests, max_running=3, max_prefilling=1).run()
    assert found.prefilled <= distinct_tokens(requests)
    assert all(len(r.token_times) == r.reply for r in requests if r.cancel_ms == float("inf"))


def test_requests_that_come_together_need_no_store_to_share():
    requests = [Request("s" * 3000 + branch * 500 + tail * 50) for branch in "ab" for tail in "xyz"]
    requests += [Request(requests[0].tokens) for _ in range(3)]
    assert Simulation(requests, forgets=True).run().prefilled == distinct_tokens(requests)


@pytest.mark.parametrize("forgets", [False, True])
@pytest.mark.parametrize("seed", SEEDS)
def test_memory_stays_within_the_room_and_every_request_ends(seed, forgets):
    requests = traffic(seed, can_suspend=[True, True, False])
    requests += [
        Request("w" * 900, 0, 100, priority) for priority in (Priority.WARM, Priority.IDLE)
    ]
    longest = max(len(request.tokens) + request.reply for request in requests)
    alone = FOOTPRINT.held(longest) + FOOTPRINT.scratch(policy.MIN_STEP_TOKENS, longest)
    room = int(alone * random.Random(seed).uniform(1, 3))
    assert FOOTPRINT.longest(alone, policy.MIN_STEP_TOKENS) == longest
    assert Simulation(requests, room, forgets).run().peak <= room
    assert [len(request.token_times) for request in requests] == [r.reply for r in requests]


def test_replies_that_outgrow_the_room_suspend_the_newest():
    requests = [Request(letter * 100, reply=3000) for letter in "abc"]
    steps = Simulation(requests, room=6_000_000).run().steps
    assert next(step for step in steps if isinstance(step, Suspend)) == Suspend(2)
    assert Suspend(0) not in steps


@pytest.mark.parametrize("seed", SEEDS)
def test_no_reply_stalls_and_the_oldest_request_is_not_passed_over_for_long(seed):
    requests = traffic(seed)
    requests += [Request(chr(0x100 + n) * 150, 2, 100 * n) for n in range(60)]  # an overload
    found = Simulation(requests, max_running=100, max_prefilling=100).run()
    gaps = [b - a for request in requests for a, b in itertools.pairwise(request.token_times)]
    assert max(gaps) <= STEP_MS + 2 * DECODE_MS
    assert found.longest_pass_over <= 4 * STEP_MS


def test_a_long_prompt_keeps_a_share_of_the_time_among_short_ones():
    long = Request("l" * 4000)
    Simulation([long, *(Request(chr(0x100 + n) * 150, 2, 100 * n) for n in range(200))]).run()
    assert long.token_times[0] <= 5 * 4000


def test_a_hit_waits_for_one_step_of_a_cold_prefill():
    stream, cold = Request("s" * 10, reply=500), Request("c" * 4000, arrival_ms=50)
    hit = Request("s" * 10 + "?" * 20, arrival_ms=1001)
    Simulation([stream, cold, hit]).run()
    assert hit.token_times[0] - hit.arrival_ms <= STEP_MS + 30 + 2 * DECODE_MS < 3000
    assert cold.token_times[0] > 4000


def test_a_request_that_is_alone_has_stocks_passes_and_warming_has_short_ones():
    def widths(request):
        return [s.num_tokens for s in Simulation([request]).run().steps if isinstance(s, Prefill)]

    assert widths(Request("a" * 5000)) == [2048, 2048, 903]
    assert max(widths(Request("a" * 5000, 0, priority=Priority.WARM))) == STEP_MS


def test_idle_work_yields_to_a_request_and_loses_nothing():
    ahead, request = Request("a" * 1000, 0, priority=Priority.IDLE), Request("b" * 50, 30, 300)
    found = Simulation([ahead, request]).run()
    assert request.token_times[-1] <= 300 + STEP_MS + 60 + 30 * DECODE_MS
    assert found.prefilled == 1000 + 49


@pytest.mark.parametrize("warm_arrival_ms", [0, 200])
def test_warming_keeps_no_reply_waiting_for_memory(warm_arrival_ms):
    stream = Request("s" * 10, reply=900, arrival_ms=100 - warm_arrival_ms // 2)
    warm, short = Request("w" * 2500, 0, warm_arrival_ms, Priority.WARM), Request("?" * 9, 2, 1500)
    Simulation([stream, warm, short], room=5_300_000).run()
    assert short.token_times[0] - short.arrival_ms <= 2 * STEP_MS


def test_a_stream_has_its_share_of_the_time_among_many_short_prefills():
    stream = Request("s", reply=400)
    Simulation([stream, *(Request(chr(0x100 + n) * 40, 1, 40 * n) for n in range(100))]).run()
    assert sum(at < 4000 for at in stream.token_times) * DECODE_MS >= 4000 / 6


def test_short_prefills_share_passes_that_are_dense_and_within_the_time():
    lengths = [5, 9, 12, 20, 60, 61, 62, 63, 64]
    requests = [Request(chr(0x100 + n) * (length + 1)) for n, length in enumerate(lengths)]
    found = Simulation(requests).run()
    groups = [step.ids for step in found.steps if isinstance(step, PrefillTogether)]
    assert groups[0] == (0, 1, 2, 3)
    assert all(len(ids) * max(lengths[key] for key in ids) <= STEP_MS for ids in groups)
    assert found.prefilled == sum(lengths)


def test_a_shared_pass_charges_a_long_chat_at_its_own_slow_rate():
    state = SchedulerState(FOOTPRINT, AMPLE, STEP_MS, 32, 8, shared_pass_tokens=64)
    for key, (position, rate) in enumerate([(0, 1000), (40_000, 100), (0, 1000)]):
        state.sequences[key] = SequenceStatus(
            *(key, position + 30, position + 99),
            phase=Phase.PREFILLING,
            position=position,
            next_cut=position + 30,
            tokens_per_s=rate,
            can_share_pass=True,
        )
    assert policy.next_step(state) == PrefillTogether((0, 2))
    state.shared_pass_tokens = 0
    assert policy.next_step(state) == Prefill(0, 30)


@pytest.mark.parametrize("room", [zoo.full(AMPLE), 6_000_000])
def test_a_decision_costs_no_more_for_each_request_in_a_long_queue(room):
    def calls_a_request(count):
        chats = [Request("s" * 500 + f"{chr(0x100 + idx)} why?", reply=4) for idx in range(count)]
        simulation, most = Simulation([], room), 0
        for chat in chats:
            simulation.add(chat)
        for _ in range(80):
            simulation.find_lenders()
            with cProfile.Profile() as profile:
                policy.next_step(simulation.state)
            most = max(most, sum(each.callcount for each in profile.getstats()))
            if simulation.requests:
                simulation.step()
        return most / count

    assert calls_a_request(256) <= calls_a_request(20)


def test_time_between_steps_counts_against_the_stall_and_starves_no_prefill():
    simulation = Simulation([Request("a?", reply=500), Request("b" * 3000, arrival_ms=50)])
    step = simulation.step

    def after_a_delay():
        simulation.now += 20
        policy.record_delay(simulation.state, 20)
        step()

    simulation.step, (stream, long) = after_a_delay, simulation.coming
    simulation.run()
    assert long.token_times[-1] < stream.token_times[-1]
    assert max(b - a for a, b in itertools.pairwise(stream.token_times)) <= STEP_MS + 20 + DECODE_MS
