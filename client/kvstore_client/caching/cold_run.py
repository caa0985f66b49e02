"""Which of a prompt's rows are the same for every prompt that begins with those tokens.

Most rows are, wherever the prefill's steps end. There are two exceptions:

- Past a threshold, some models' rows depend on where their step ends. Such a prompt takes the steps of a cold run,
  and only its whole steps are stored and restored.
- A cache is quantized at the end of the first step that reaches `quantized_kv_start`. A prompt or a reply that gets
  there before that step is whole has fewer rows of float attention than a longer one. Its float rows are stored.
"""

from dataclasses import dataclass

from kvstore.wire.limits import MAX_TOKENS
from kvstore_client.caching.settings import Settings
from kvstore_client.models.step_rules import StepRule
from kvstore_client.tensors.layers import Cache, sink_window
from kvstore_client.tokens import Tokens, hit_boundary


@dataclass(frozen=True)
class ColdRun:
    """Describes the steps that one prompt would take with an empty store."""

    step_size: int
    prefill_end: int
    threshold: int | None = None
    """Steps that end past this many tokens give rows that depend on where they end."""
    is_storable: bool = True
    float_end: int | None = None
    """The length at which this prompt's cache is quantized."""
    usual_float_end: int | None = None
    """The same for any prompt that is long enough."""

    @classmethod
    def of(
        cls, rule: StepRule, settings: Settings, empty: Cache, step_size: int, num_tokens: int, has_reply: bool
    ) -> "ColdRun":
        """Works out the cold run of a prompt. With a reply, the prefill leaves its last token to the decoding."""
        prefill_end = num_tokens - 1 if has_reply else num_tokens
        threshold = min((each for each in (rule.threshold, sink_window(empty)) if each is not None), default=None)
        float_end = usual = None
        if settings.will_quantize(empty):
            usual = max(-(-settings.start // step_size), 1) * step_size
            float_end = min(max(settings.start, prefill_end, 1), usual) if has_reply else usual
        return cls(step_size, prefill_end, threshold, not rule.unstorable, float_end, usual)

    @property
    def grid(self) -> int:
        """Hits and checkpoints lie at multiples of this."""
        return self.step_size if self.is_past_threshold else 1

    @property
    def is_past_threshold(self) -> bool:
        return self.threshold is not None and self.prefill_end > self.threshold

    @property
    def reusable_length(self) -> int:
        """The most tokens whose rows may serve another prompt."""
        if not self.is_storable:
            return 0
        if self.is_past_threshold:
            return self.prefill_end // self.step_size * self.step_size
        return MAX_TOKENS if self.threshold is None else self.threshold

    @property
    def takes_replies_in_steps(self) -> bool:
        """Whether a reply that is prefilled gets the rows that decoding gave it."""
        return self.threshold is None and self.float_end == self.usual_float_end

    def last_boundary(self, ids: Tokens, length: int) -> int:
        """Returns the longest length up to this one at which a checkpoint can serve another prompt."""
        return hit_boundary(ids, min(length, self.reusable_length), self.grid)

    def step_end(self, start: int, is_float: bool) -> int:
        """Returns the furthest that a prefill step from `start` may go."""
        end = start + self.step_size
        if self.threshold is not None:
            # Only a request that is computed again has a reply to prefill.
            end = start + 1 if start >= self.prefill_end else min(end // self.grid * self.grid, self.prefill_end)
        return min(end, self.float_end) if is_float and self.float_end else end
