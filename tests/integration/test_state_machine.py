"""Random histories of a real store agree with a simple model of it."""

from concurrent.futures import ThreadPoolExecutor, wait

from hypothesis import Phase, settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, precondition, rule

from caches import assert_same, hybrid, plain, prompt, windowed, with_state
from harness import MIB, Daemon
from kvstore_client import StorePromptCache
from remains import marked, remains

MAKERS = {
    "plain": plain,
    "marked": lambda tokens: marked(tokens, window=4096),  # Its rows can be searched for.
    "hybrid": hybrid,
    "windowed": lambda tokens: windowed(tokens, size=4096),
    "large": lambda tokens: with_state(tokens, 3 * MIB // 2),  # Its checkpoints pass the smallest RAM budget by.
    "wide": lambda tokens: plain(tokens, heads=8, width=128),  # Two of its blocks are too much for the small disk.
}
KINDS = st.sampled_from(list(MAKERS))
AMPLE = 256 * MIB
BUDGETS = st.sampled_from([MIB, 2 * MIB, AMPLE])
DISK_BUDGETS = st.sampled_from([0, 4 * MIB, 4 * MIB, AMPLE, AMPLE, AMPLE])
STATEFUL = ("hybrid", "large")


@st.composite
def prompts(draw):
    """They part from each other on, before and after the edges of blocks."""
    tokens = [token for size in (100, 156, 1, 300, 211) for token in prompt(size, draw(st.integers(0, 1)))]
    return tuple(tokens[: draw(st.sampled_from([1, 99, 100, 101, 255, 256, 257, 400, 512, 557, 768]))])


def shared(a, b):
    return next((i for i, (x, y) in enumerate(zip(a, b, strict=False)) if x != y), min(len(a), len(b)))


def no_prompts():
    return {kind: set() for kind in MAKERS}


class Histories(RuleBasedStateMachine):
    """What is `sure` to be stored must hit; nothing may hit beyond what is `possible`.

    A kill leaves sure only what is `flushed`. On a small disk anything may be evicted but the latest put.
    No file ever again holds what was `erased`.
    """

    def __init__(self):
        super().__init__()
        self.daemon, self.budget, self.disk_budget = Daemon(), AMPLE, AMPLE
        self.clients = {way: self.daemon.client(shared_memory=way) for way in (True, False)}
        self.sure, self.possible, self.flushed = no_prompts(), no_prompts(), no_prompts()
        self.erased = []

    @initialize(budget=BUDGETS, disk_budget=DISK_BUDGETS)
    def start(self, budget, disk_budget):
        self.budget, self.disk_budget = budget, disk_budget
        self.daemon.start("--budget", budget, "--disk-budget", disk_budget)
        assert all(client.wait_ready() for client in self.clients.values())

    def store(self, kind, shared_memory=True):
        return self.clients[shared_memory].for_id(kind)

    def longest(self, stored, kind, tokens):
        if kind in STATEFUL:
            return max((len(each) for each in stored[kind] if tokens[: len(each)] == each), default=0)
        return max((shared(each, tokens) for each in stored[kind]), default=0)

    def reach(self, kind, tokens, shared_memory=True):
        hit = self.store(kind, shared_memory).get(tokens, allow_full=True)
        assert self.longest(self.sure, kind, tokens) <= hit.length <= self.longest(self.possible, kind, tokens)
        if hit:
            assert_same(hit.cache, MAKERS[kind](tokens[: hit.length]))
        return hit.length

    def save(self, kind, tokens, shared_memory=True):
        saved = self.store(kind, shared_memory).put(tokens, MAKERS[kind](tokens))
        self.possible[kind].add(tokens)
        if self.disk_budget == AMPLE:
            assert saved
            self.sure[kind].add(tokens)
        assert self.reach(kind, tokens) >= saved.length
        return saved.length

    def flushes(self):
        """Whether any of three at once said True."""
        with ThreadPoolExecutor(3) as pool:
            answers = list(pool.map(lambda _: self.daemon.flush(), range(3)))
        caches = (MAKERS[kind](tokens) for kind in MAKERS for tokens in self.possible[kind])
        if not self.disk_budget:
            assert not any(answers)
        elif self.disk_budget == AMPLE or sum(layer.nbytes for cache in caches for layer in cache) < MIB:
            assert all(answers)
        if any(answers):
            self.flushed = {kind: set(stored) for kind, stored in self.sure.items()}
        return any(answers)

    @rule(kind=KINDS, tokens=prompts(), shared_memory=st.booleans())
    def put(self, kind, tokens, shared_memory):
        self.save(kind, tokens, shared_memory)

    @rule(kind=KINDS, tokens=prompts(), more_disk=st.booleans())
    def put_flush_and_kill(self, kind, tokens, more_disk):
        length = self.save(kind, tokens)
        if more_disk:
            self.change_budgets(self.budget, AMPLE)
        is_durable = self.flushes()
        self.kill()
        assert self.reach(kind, tokens) >= (length if is_durable else 0)

    @rule(kind=KINDS, tokens=prompts(), stride=st.sampled_from([20, 50, 128]))
    def take_turns(self, kind, tokens, stride):
        """Automatic saves, which thin each other and nothing else. Each reply is a fork that the next turn drops."""
        cache = StorePromptCache(self.clients[True].for_id, max_size=0)
        for length in range(len(tokens), 0, -stride)[:8][::-1]:
            for held, role in ((tokens[:length], "user"), ((*tokens[:length], 122, 123), "assistant")):
                cache.insert_cache(kind, held, MAKERS[kind](held), cache_type=role)
                self.possible[kind].add(held)
        self.clients[True].link.saver.drain(60)
        assert self.reach(kind, tokens) == len(tokens) or self.disk_budget < AMPLE

    @rule(kind=KINDS, tokens=prompts(), shared_memory=st.booleans())
    def get(self, kind, tokens, shared_memory):
        self.reach(kind, tokens, shared_memory)

    @precondition(lambda self: any(self.sure.values()))
    @rule(data=st.data())
    def evict_a_prompt(self, data):
        kind, tokens = data.draw(st.sampled_from([(k, t) for k in MAKERS for t in sorted(self.sure[k])]))
        assert self.store(kind).evict(tokens).records
        self.sure[kind].remove(tokens)
        self.flushed[kind].discard(tokens)
        self.possible[kind].remove(tokens)
        self.reach(kind, tokens)

    @rule(
        kind=st.sampled_from(["marked", "marked", "hybrid"]),
        start=prompts(),
        other=prompts(),
        is_flushed=st.booleans(),
        seconds_to_kill=st.sampled_from([None, 0.005, 0.02, 0.05, 60]),
    )
    def erase_beside_a_put(self, kind, start, other, is_flushed, seconds_to_kill):
        """The secret follows a start that other prompts may share. The kill comes during the evict, or after it."""
        store, secret = self.store(kind), (*start, 1000, *prompt(300, 1000 + len(self.erased)))
        assert store.put(secret, MAKERS[kind](secret)) or self.disk_budget < AMPLE
        if is_flushed:
            self.flushes()
        self.possible[kind].add(other)
        with ThreadPoolExecutor(2) as pool:
            putting = pool.submit(lambda: store.put(other, MAKERS[kind](other)))
            evicting = pool.submit(store.evict, secret)
            if seconds_to_kill:
                wait([evicting], seconds_to_kill)
                self.daemon.kill()
        if evicting.result().problem is None:
            assert remains(self.daemon.dir, secret, len(start)) == set()
        if seconds_to_kill:
            self.kill()
        else:
            assert evicting.result().problem is None and (putting.result() or self.disk_budget < AMPLE)
        if evicting.result().problem:
            assert store.evict(secret).problem is None
        self.erased.append((secret, len(start)))
        assert store.lookup(secret).matched <= len(start)
        self.reach(kind, start)

    @precondition(lambda self: self.disk_budget)
    @rule(kind=KINDS)
    def evict_a_model(self, kind):
        self.store(kind).evict()
        self.sure[kind], self.possible[kind], self.flushed[kind] = set(), set(), set()

    @rule()
    def flush(self):
        self.flushes()

    @rule()
    def kill(self):
        self.daemon.kill()
        self.sure = {kind: stored & self.flushed[kind] for kind, stored in self.sure.items()}
        self.start(self.budget, self.disk_budget)

    @precondition(lambda self: self.disk_budget == AMPLE)
    @rule()
    def restart(self):
        self.daemon.stop()
        self.start(self.budget, self.disk_budget)

    @rule(budget=BUDGETS, disk_budget=DISK_BUDGETS)
    def change_budgets(self, budget, disk_budget):
        self.daemon.resize(budget_bytes=budget, disk_budget_bytes=disk_budget)
        self.budget, self.disk_budget = budget, disk_budget
        assert not disk_budget or self.daemon.disk_bytes() <= disk_budget
        if disk_budget < AMPLE:
            self.sure, self.flushed = no_prompts(), no_prompts()

    def teardown(self):
        try:
            for kind, stored in self.sure.items():
                for tokens in stored:
                    self.reach(kind, tokens)
            if self.daemon.process:
                assert self.daemon.check() == []
                assert "Traceback" not in self.daemon.log
                for secret, start in self.erased:
                    assert remains(self.daemon.dir, secret, start) == set()
        finally:
            self.daemon.remove()


TestHistories = Histories.TestCase
TestHistories.settings = settings(max_examples=16, stateful_step_count=30, phases=[Phase.generate])
