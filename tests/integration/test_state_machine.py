"""Random histories of a real store agree with a simple model of it."""

from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, precondition, rule

from caches import assert_same, hybrid, plain, prompt, windowed
from harness import MIB, InProcess

MAKERS = {"plain": plain, "hybrid": hybrid, "windowed": lambda tokens: windowed(tokens, size=4096)}
KINDS = st.sampled_from(list(MAKERS))
AMPLE = 256 * MIB


@st.composite
def prompts(draw):
    """They part from each other on, before and after the edges of blocks."""
    tokens = [token for size in (100, 156, 1, 300, 211) for token in prompt(size, draw(st.integers(0, 1)))]
    return tuple(tokens[: draw(st.sampled_from([1, 99, 100, 101, 255, 256, 257, 400, 512, 557, 768]))])


def shared(a, b):
    return next((i for i, (x, y) in enumerate(zip(a, b, strict=False)) if x != y), min(len(a), len(b)))


class Histories(RuleBasedStateMachine):
    """What is `sure` to be stored must hit; nothing may hit beyond what is `possible`."""

    def __init__(self):
        super().__init__()
        self.site = InProcess(AMPLE, AMPLE)
        self.sure, self.possible = ({kind: set() for kind in MAKERS} for _ in range(2))

    def longest(self, stored, kind, tokens):
        if kind == "hybrid":
            return max((len(each) for each in stored[kind] if tokens[: len(each)] == each), default=0)
        return max((shared(each, tokens) for each in stored[kind]), default=0)

    @rule(kind=KINDS, tokens=prompts(), shared_memory=st.booleans())
    def put(self, kind, tokens, shared_memory):
        saved = self.site.store(kind, shared_memory=shared_memory).put(tokens, MAKERS[kind](tokens))
        self.possible[kind].add(tokens)
        if self.site.disk_budget == AMPLE:
            assert saved
            self.sure[kind].add(tokens)

    @rule(kind=KINDS, tokens=prompts(), shared_memory=st.booleans())
    def get(self, kind, tokens, shared_memory):
        hit = self.site.store(kind, shared_memory=shared_memory).get(tokens, allow_full=True)
        assert self.longest(self.sure, kind, tokens) <= hit.length <= self.longest(self.possible, kind, tokens)
        if hit:
            assert_same(hit.cache, MAKERS[kind](tokens[: hit.length]))

    @precondition(lambda self: any(self.sure.values()))
    @rule(data=st.data())
    def evict_a_prompt(self, data):
        kind, tokens = data.draw(st.sampled_from([(k, t) for k in MAKERS for t in sorted(self.sure[k])]))
        assert self.site.store(kind).evict(tokens).records
        self.sure[kind].remove(tokens)
        # Of plain rows, a block that a shorter prompt needs stays whole.
        if kind == "hybrid" or self.possible[kind] == {tokens}:
            self.possible[kind].remove(tokens)
        self.get(kind, tokens, True)

    @rule(kind=KINDS)
    def evict_a_model(self, kind):
        self.site.store(kind).evict()
        self.sure[kind], self.possible[kind] = set(), set()

    @rule()
    def flush(self):
        assert self.site.flush() or self.site.disk_budget < AMPLE

    @rule()
    def restart(self):
        self.site.stop()
        self.site.start()

    @rule(budget=st.sampled_from([MIB, 2 * MIB, AMPLE]), disk_budget=st.sampled_from([4 * MIB, AMPLE, AMPLE, AMPLE]))
    def change_budgets(self, budget, disk_budget):
        self.site.resize(budget_bytes=budget, disk_budget_bytes=disk_budget)
        self.site.budget, self.site.disk_budget = budget, disk_budget
        assert self.site.disk_bytes() <= disk_budget
        if disk_budget < AMPLE:
            self.sure = {kind: set() for kind in MAKERS}

    def teardown(self):
        try:
            for kind, stored in self.sure.items():
                for tokens in stored:
                    self.get(kind, tokens, True)
            assert self.site.check() == []
        finally:
            self.site.remove()


TestHistories = Histories.TestCase
TestHistories.settings = settings(max_examples=40, stateful_step_count=40)
