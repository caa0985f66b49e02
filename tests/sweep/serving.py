"""Runs one of mlx-vlm's architectures under the scheduler, beside mlx-vlm's own batch on each prompt alone."""

import dataclasses
import enum
import functools
import math
import uuid

import mlx.core as mx
from mlx_vlm.generate import ar
from mlx_vlm.generate.diffusion import is_diffusion_model

from kvstore_client.caching.lifecycle import CacheSpec
from kvstore_client.caching.live import LiveCaches
from kvstore_client.caching.planning import Prompt
from kvstore_client.models.mlx_vlm import state
from kvstore_client.models.mlx_vlm.caches import single_cache
from kvstore_client.models.mlx_vlm.chat import vocabulary_size
from kvstore_client.models.mlx_vlm.feeds import Inputs
from kvstore_client.models.mlx_vlm.model import VlmModel
from kvstore_client.models.step_rules import step_rule
from kvstore_client.ranks import Ranks
from kvstore_client.runtime.admission import footprint_of
from kvstore_client.runtime.sampling import Sampler
from kvstore_client.runtime.scheduler import Limits, Scheduler
from kvstore_client.runtime.sequence import DecodeOptions, Sequence
from kvstore_client.tokens import as_tokens
from sweep.checks import TOLERANCE
from sweep.comparing import STEP, distance, random_tokens
from sweep.exclusions import EXCLUDED, ONLY_LIVE

_TURNS = ((53, 5), (37, 4), (13, 9))
"""Lengths of prompts and replies. The last is shorter than a window, and outlasts the batch."""
_QUANTIZED_TOLERANCE = 5e-3
"""A last bit can move a row by a whole level."""


class Sharing(enum.Enum):
    BATCHED = "batched"
    BATCHED_IF_FLOAT = "batched, but taking turns with --kv-bits"
    TAKING_TURNS = "taking turns"
    ALONE = "alone"


@dataclasses.dataclass(frozen=True)
class Served:
    case: str
    sharing: Sharing | None = None
    """None if it was not run, or failed."""
    unstored: str = ""
    """Why its next turn does not hit in full, if so."""
    problem: str = ""


class Mismatch(Exception):
    """Says how the scheduler's run differs from what it should be."""


class Script:
    """Stands in for a sampler: it draws given tokens, so that no tie can part two runs, and keeps what it was shown."""

    def __init__(self, reply):
        self._reply, self._shown = reply, []

    def __call__(self, logprobs):
        self._shown.append(logprobs[0])
        return mx.array([self._reply[min(len(self._shown), len(self._reply)) - 1]])

    def undo_draw(self):
        self._shown.pop()

    @property
    def logprobs(self):
        return mx.stack(self._shown[: len(self._reply)])


class Turn:
    """One prompt with its scripted reply. It is the scheduler's listener."""

    def __init__(self, prompt, reply, arrays=None, ids=None):
        self.prompt, self.reply, self.arrays, self.ids = prompt, reply, arrays or {}, ids or prompt
        self.script, self.reused, self.error, self._count = Script(reply), None, None, 0

    def on_progress(self, done):
        pass

    def on_start(self, reuse):
        self.reused = reuse.length

    def on_token(self, token):
        self._count += 1
        return self._count == len(self.reply)

    def on_end(self, error):
        self.error = error

    def followed_by(self, tokens, reply):
        return Turn(self.prompt + self.reply + tokens, reply, self.arrays, self.ids + self.reply + tokens)


def stock_logprobs(module, turn, step=STEP):
    """Returns what mlx-vlm gives for this turn alone."""
    ids, script, others = mx.array([turn.prompt]), Script(turn.reply), dict(turn.arrays)
    pixels = others.pop("pixel_values", None)
    features = module.get_input_embeddings(ids, pixels, mask=mx.ones_like(ids), **others).to_dict()
    inputs = others | {name: value for name, value in features.items() if value is not None}
    embeddings = inputs.pop("inputs_embeds")
    if not ar._chunked_prefill_enabled(module, input_ids=ids, prefill_kwargs=inputs) or "encoder_outputs" in inputs:
        # The batch would take steps all the same, and would decode without the encoder's output. `generate` does not.
        options = {"max_tokens": len(turn.reply), "sampler": script, "prefill_step_size": None}
        list(ar.generate_step(ids, module, pixels, None, **options, **others))
        return script.logprobs
    batch = ar.PromptProcessingBatch(
        module.language_model, [0], [turn.prompt], [len(turn.reply)], embeddings, inputs, prefill_step_size=step
    )
    while batch.needs_processing():
        batch.prompt_step()
    replying = batch.generate(script, lambda token: False)
    for _ in turn.reply[1:]:
        replying.next()
    return script.logprobs


def _quantized_cache(module, kv_bits):
    return single_cache(module, ar._make_cache(module.language_model, [0], kv_bits=kv_bits, kv_group_size=32))


class Runner:
    """A scheduler that counts the steps of its batches. Unless it `keeps_live`, every hit is the daemon's."""

    def __init__(self, module, client, keeps_live=False, batches_anyway=False, kv_bits=None):
        self.model, self.batch_steps, self._store = VlmModel(module), 0, client.for_id(uuid.uuid4().hex)
        self.rule = step_rule(module)
        self.scheduler = Scheduler(LiveCaches(len(_TURNS) * keeps_live), Limits(STEP, len(_TURNS)), Ranks())
        if batches_anyway:
            self.model.can_merge = lambda cache: True
        self._new_cache = functools.partial(_quantized_cache, module, kv_bits) if kv_bits else self.model.new_cache
        forward_batch = self.model.forward_batch

        def counting(*arguments):
            self.batch_steps += 1
            return forward_batch(*arguments)

        self.model.forward_batch = counting

    def add(self, turn):
        spec = CacheSpec(self._store.scope, self._store.settings, self.rule, self._new_cache)
        prompt = Prompt(as_tokens(turn.prompt), as_tokens(turn.ids), len(turn.prompt) - 4, media=Inputs(turn.arrays))
        seq = Sequence(self.model, spec, prompt, DecodeOptions(Sampler(turn.script), len(turn.reply)), turn)
        self.scheduler.add(seq)
        return seq

    def run(self, turns):
        """Runs the turns at once, after any that were added, and returns their sequences."""
        seqs = [self.add(turn) for turn in turns]
        while self.scheduler.seqs:
            self.scheduler.step()
        self._store.scope.link.saver.drain()
        for turn in turns:
            if turn.error:
                raise turn.error
        return seqs


def _attributes(module):
    """Returns what the model and its language model hold, but for their layers."""
    owners = {"": module, "language_model.": module.language_model}
    return {prefix + name: value for prefix, each in owners.items() for name, value in (vars(each) | each).items()}


def check_logits(module, turns, step=STEP):
    """Raises Mismatch unless each turn saw the logits that mlx-vlm gives it alone."""
    for turn in turns:
        if not (gap := distance(turn.script.logprobs, stock_logprobs(module, turn, step))) <= TOLERANCE:
            raise Mismatch(f"a prompt of {len(turn.prompt)} tokens differs by {gap:.1e}")


def _why_unstored(runner, seq, next_turn, history):
    """Returns why the next turn did not get all of its history from the daemon. Raises if there is no good reason."""
    if next_turn.reused == history:
        return ""
    if seq.feed.ids is None:
        return "mlx-vlm prefills it in one piece"
    if runner.rule.unstorable:
        return runner.rule.unstorable
    if runner.rule.threshold is not None and runner.rule.threshold < history and next_turn.reused == STEP:
        return "only whole steps of a prompt are stored"
    raise Mismatch(f"its next turn reuses {next_turn.reused} of {history} tokens")


def _serve(name, module, runner, seed):
    turns = [Turn(random_tokens(size, seed + size), random_tokens(count, seed + count)) for size, count in _TURNS]
    seqs = runner.run(turns)
    if not all(seq.may_batch for seq in seqs):
        raise Mismatch("its batch failed")
    before, next_turn = _attributes(module), turns[1].followed_by(random_tokens(7, seed), random_tokens(2, seed))
    runner.run([next_turn])
    if kept := [key for key, value in _attributes(module).items() if value is not before.get(key)]:
        raise Mismatch(f"it keeps a request's {kept[0]} on the model")
    check_logits(module, [*turns, next_turn])
    if (size := vocabulary_size(module)) != (width := next_turn.script.logprobs.shape[-1]):
        raise Mismatch(f"its vocabulary is taken to be {size}, and its logits are {width} wide")
    footprint = footprint_of(seqs[0])
    if seqs[0].feed.ids is not None and not (footprint.token_bytes or footprint.windows or footprint.state_bytes):
        raise Mismatch("admission takes its cache to be empty")
    sharing = Sharing.BATCHED if runner.batch_steps else Sharing.TAKING_TURNS
    unstored = _why_unstored(runner, seqs[1], next_turn, sum(_TURNS[1])) or ONLY_LIVE.get(name, "")
    return Served(name, Sharing.ALONE if runner.model.runs_alone else sharing, unstored)


def _try_twice(name, module, new_runner):
    try:
        return _serve(name, module, new_runner(), seed=0)
    except Mismatch:  # Rounding can tip a top-k over on one prompt. A fault shows on others too.
        return _serve(name, module, new_runner(), seed=100)


def _passes(name, module, runner):
    try:
        _serve(name, module, runner, seed=0)
    except Mismatch:
        return False
    return True


def _quantized_run(module, client, kv_bits, **options):
    """Returns how far a short prompt's logits beside a long one are from its own alone, and whether the two batched.

    Returns None if the architecture cannot run on such a cache at all, for which the server refuses the flag.
    """
    alone, *together = (Turn(random_tokens(size, size), random_tokens(4, 0)) for size in (9, 9, 30))
    try:
        Runner(module, client, kv_bits=kv_bits).run([alone])
    except Exception:
        return None
    runner = Runner(module, client, kv_bits=kv_bits, **options)
    if not all(seq.may_batch for seq in runner.run(together)):
        return math.inf, True
    return distance(together[0].script.logprobs, alone.script.logprobs), bool(runner.batch_steps)


def _with_quantized_batches(served, module, client):
    """Adds what becomes of its batches with uniform and with TurboQuant caches."""
    runs = [run for kv_bits in (8, 3.5) if (run := _quantized_run(module, client, kv_bits))]
    if not (gap := max((gap for gap, _ in runs), default=0)) <= _QUANTIZED_TOLERANCE:
        raise Mismatch(f"a quantized batch differs by {gap:.1e}")
    if all(has_batched for _, has_batched in runs):
        return served
    if state.is_wrong_in_a_batch(module, is_quantized=True):
        forced = _quantized_run(module, client, 8, batches_anyway=True)
        if forced and forced[0] <= _QUANTIZED_TOLERANCE:
            raise Mismatch("it is kept out of quantized batches for nothing")
    return dataclasses.replace(served, sharing=Sharing.BATCHED_IF_FLOAT)


def _check_rules_are_needed(name, module, client):
    if name in ONLY_LIVE and _passes(name, module, Runner(module, client)):
        raise Mismatch("it is listed as refused by the store, and yet it hits")
    is_listed = name.partition(".")[2] in state._WRONG_IN_A_BATCH.split()  # Others only inherit from those.
    if is_listed and _passes(name, module, Runner(module, client, batches_anyway=True)):
        raise Mismatch("it is kept out of batches for nothing")


def check_serving(architecture, client):
    """Returns how the architecture's usual configuration is served."""
    name = str(architecture)
    if name in EXCLUDED:
        return Served(name)
    try:
        module = architecture.build()
        if is_diffusion_model(module):  # It needs a tokenizer, and takes none of the scheduler's steps.
            return Served(name, Sharing.ALONE, step_rule(module).unstorable or "it generates by diffusion")
        _check_rules_are_needed(name, module, client)
        served = _try_twice(name, module, lambda: Runner(module, client, keeps_live=name in ONLY_LIVE))
        return _with_quantized_batches(served, module, client) if served.sharing is Sharing.BATCHED else served
    except Mismatch as mismatch:
        return Served(name, problem=str(mismatch))
    except (Exception, SystemExit) as error:
        return Served(name, problem=f"it raised {error!r}")
