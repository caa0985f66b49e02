"""What a request tells a model besides its tokens."""

from dataclasses import dataclass, field
from typing import Any, Literal

MAX_DRAFT_TOKENS = 256
"""A round holds up every other stream, and few drafts agree with the model for even a tenth of this."""
MAX_TOTAL_PIXELS = 2_000_000_000


@dataclass(frozen=True)
class Media:
    """Holds the bytes of one image, video or audio file."""

    kind: Literal["image", "video", "audio"]
    data: bytes = field(repr=False)


@dataclass(frozen=True)
class SamplingOptions:
    """Says how tokens are drawn. A field that is None takes the default of the server's flags or of the engine."""

    temperature: float | None = None
    top_p: float | None = None
    top_k: int | None = None
    min_p: float | None = None
    seed: int | None = None
    logit_bias: dict[int, float] | None = None
    repetition_penalty: float | None = None
    repetition_context_size: int | None = None
    presence_penalty: float | None = None
    presence_context_size: int | None = None
    frequency_penalty: float | None = None
    frequency_context_size: int | None = None
    xtc_probability: float | None = None
    xtc_threshold: float | None = None
    top_n_sigma: float | None = None
    p_less: bool | None = None
    typical_p: float | None = None
    diffusion: dict[str, Any] = field(default_factory=dict)
    """The fields of mlx-vlm's for diffusion models, such as max_denoising_steps."""


def penalties(options: SamplingOptions) -> dict[str, Any]:
    """Returns the arguments of either library's `make_logits_processors` that the request has set."""
    kinds = ("repetition", "presence", "frequency")
    names = ["logit_bias", *(f"{kind}_{part}" for kind in kinds for part in ("penalty", "context_size"))]
    return {name: value for name in names if (value := getattr(options, name)) is not None}
