"""Judges whether an architecture behaves as its rule says."""

import contextlib
import enum
from dataclasses import dataclass

import mlx.core as mx

from kvstore_client.models.step_rules import StepRule, step_rule
from sweep.architectures import MLX_LM
from sweep.comparing import Comparison, OnePiece, distance, random_tokens
from sweep.configs import ROPE_VARIANTS
from sweep.exclusions import EXCLUDED
from sweep.sequences import LmSequence, VlmSequence

LENGTH = 141
TOLERANCE = 2e-5
"""Of the logits' spread."""
_SLACK = 8
"""A threshold is too low unless a prompt that is longer by this much shows a difference."""


class Verdict(enum.Enum):
    EQUAL = "equal without a rule"
    RULED = "as its rule says"
    ONE_PIECE = "never stored, since mlx-vlm prefills it in one piece"
    NOT_TAKEN = "a RoPE variant that the architecture refuses or ignores"
    EXCLUDED = "excluded"
    FAILED = "FAILED"


@dataclass(frozen=True)
class Outcome:
    case: str
    verdict: Verdict
    detail: str = ""
    refusal: str = ""
    """Why the store would not take one of its caches, if so. The run then went on with the live cache."""


@contextlib.contextmanager
def without_compiling():
    """Turns off `mx.compile`, which on a CPU starts a C++ compiler for each new kernel."""
    mx.disable_compile()
    try:
        yield
    finally:
        mx.enable_compile()


def check_architecture(architecture, client):
    """Returns the outcomes of its usual configuration and of each variant."""
    usual = Case(architecture, None, client)
    outcomes = [usual.check()]
    if outcomes[0].verdict in (Verdict.EQUAL, Verdict.RULED):
        outcomes += [Case(architecture, variant, client).check(usual=usual) for variant in architecture.variants()]
    return outcomes


class Case:
    """One configuration of an architecture."""

    def __init__(self, architecture, variant, client):
        self._architecture, self._variant, self._client = architecture, variant, client
        self._name = f"{architecture}:{variant}" if variant else str(architecture)
        self._runs = self.rule = self.cold_logits = None

    def check(self, find_rule=step_rule, usual=None):
        """Returns the outcome. A RoPE variant that gives just the logits and the rule of `usual` is not run again."""
        if reason := EXCLUDED.get(str(self._architecture)):
            return Outcome(self._name, Verdict.EXCLUDED, reason)
        is_rope_variant = self._variant in ROPE_VARIANTS
        try:
            model = self._architecture.build(self._variant)
            sequence_class = LmSequence if self._architecture.library == MLX_LM else VlmSequence
            self._runs = Comparison(model, sequence_class, self._client)
            self.cold_logits = self._runs.cold(random_tokens(LENGTH, 0))
        except OnePiece:
            return Outcome(self._name, Verdict.ONE_PIECE)
        except (Exception, SystemExit) as error:
            verdict = Verdict.NOT_TAKEN if is_rope_variant else Verdict.FAILED
            return Outcome(self._name, verdict, f"it does not build or run: {error!r}")
        try:
            self.rule = find_rule(model)
            if usual and is_rope_variant and self._repeats(usual):
                return Outcome(self._name, Verdict.NOT_TAKEN)
            is_plain = self._variant is None and self.rule == StepRule()
            problem = self._breach() or (self._blindness() if is_plain else None)
        except Exception as error:
            problem = f"its check raised {error!r}"
        if problem:
            return Outcome(self._name, Verdict.FAILED, problem)
        if self.rule == StepRule():
            return Outcome(self._name, Verdict.EQUAL, refusal=self._runs.refusal)
        detail = self.rule.unstorable or f"threshold {self.rule.threshold}"
        return Outcome(self._name, Verdict.RULED, detail, self._runs.refusal)

    def _repeats(self, usual):
        return self.rule == usual.rule and mx.array_equal(self.cold_logits, usual.cold_logits).item()

    def _blindness(self):
        """Says so if the logits would not show a wrong cache."""
        prompt = random_tokens(LENGTH - 8, 1) + random_tokens(LENGTH, 0)[-8:]
        if distance(self._runs.cold(prompt), self.cold_logits) > 10 * TOLERANCE:
            return None
        return "its logits hardly depend on earlier tokens, so the comparison would show nothing"

    def _breach(self):
        """Says how the model's behaviour contradicts its rule, if it does."""
        odd, grid, threshold = self._runs.at_odd_positions, self._runs.on_the_grid, self.rule.threshold
        if self.rule.unstorable:
            return None if self._gap(odd, LENGTH) else "it is called unstorable, but resumes correctly"
        if threshold is None:
            gap = self._gap(odd, LENGTH)
            return gap and f"it has no rule, but differs by {gap} when resumed at odd positions"
        if threshold + _SLACK > LENGTH:
            return f"the prompt does not cross its threshold of {threshold}: scale that down"
        if gap := self._gap(grid, LENGTH):
            return f"it differs by {gap} even on the cold run's grid"
        # The last token is a step of its own in every run, so the steps that vary end at the threshold.
        if threshold and (gap := self._gap(odd, threshold + 1)):
            return f"it differs by {gap} within its threshold of {threshold}"
        if not self._gap(odd, threshold + _SLACK if threshold else LENGTH):
            return f"its threshold of {threshold} is needless: it resumes correctly past it"
        return None

    def _gap(self, resumed, length):
        """Returns how far a resumed run is from the cold one, as text, or None if that is within rounding.

        Rounding can tip a top-k over on one prompt. Dependence on the steps shows on a second prompt too.
        """
        for seed in (0, 1):
            prompt = random_tokens(length, seed)
            cold = self.cold_logits if (length, seed) == (LENGTH, 0) else self._runs.cold(prompt)
            if (gap := distance(resumed(prompt), cold)) <= TOLERANCE:
                return None
        return f"{gap:.1e}"
