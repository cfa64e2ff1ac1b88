import itertools

from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, invariant, precondition, rule, run_state_machine_as_test
from support import MIB

import sharedmem as sm
from sharedmem import _core

SIZES = st.one_of(st.integers(0, 2000), st.integers(0, 300_000), st.integers(MIB, 5 * MIB))


class PoolAgainstModel(RuleBasedStateMachine):
    def __init__(self):
        super().__init__()
        self.start = sm.stats()
        self.blocks = []  # each: size, mark, and its open views

    @rule(
        size=SIZES, power=st.integers(0, 21), shareable=st.sampled_from([False] * 5 + [True]), mark=st.integers(1, 255)
    )
    def allocate(self, size, power, shareable, mark):
        buffer = sm.Buffer(size, 1 << power, shareable=shareable)
        assert buffer.address % max(256, 1 << power) == 0
        buffer.tensor(size, "uint8").numpy()[:] = mark
        self.blocks.append((size, mark, [buffer]))

    @rule(size=SIZES)
    def zeros(self, size):
        assert not sm.zeros(size, "uint8").any()

    @precondition(lambda self: self.blocks)
    @rule(pick=st.integers(0, 99))
    def add_view(self, pick):
        views = self.blocks[pick % len(self.blocks)][2]
        views.append(views[0][:])

    @precondition(lambda self: self.blocks)
    @rule(pick=st.integers(0, 99))
    def close_view(self, pick):
        size, mark, views = self.blocks[pick % len(self.blocks)]
        assert (views[0].tensor(size, "uint8").numpy() == mark).all()
        views.pop(0).close()
        self.blocks = [block for block in self.blocks if block[2]]

    @rule()
    def trim(self):
        sm.trim()
        assert sm.stats().cached_bytes == 0

    @invariant()
    def books_match_the_model(self):
        spans = sorted((views[0].address, max(256, size + -size % 256)) for size, _, views in self.blocks)
        assert all(start + size <= following for (start, size), (following, _) in itertools.pairwise(spans))
        now = sm.stats()
        assert now.live_buffers - self.start.live_buffers == len(spans)
        assert now.in_use_bytes - self.start.in_use_bytes == sum(size for _, size in spans)
        assert now.in_use_bytes <= min(now.peak_bytes, now.reserved_bytes - now.cached_bytes)
        assert _core.is_valid()

    def teardown(self):
        self.blocks.clear()


def test_the_pool_against_a_model(live):
    options = settings(max_examples=50, stateful_step_count=60, derandomize=True, deadline=None, database=None)
    run_state_machine_as_test(PoolAgainstModel, settings=options)
