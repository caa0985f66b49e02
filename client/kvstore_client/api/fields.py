"""The request fields that mean the same on every API: the model, sampling, thinking, and the stock servers' own."""

import dataclasses
from typing import Annotated, Any, Literal, Self

from pydantic import BeforeValidator, Field, model_validator

from kvstore_client.api.bodies import Fields, Many, drop_nulls
from kvstore_client.api.errors import invalid, warn_ignored
from kvstore_client.api.media import MAX_IMAGE_PIXELS
from kvstore_client.api.salts import request_salt
from kvstore_client.chat.request import ChatRequest, Thinking
from kvstore_client.models.options import MAX_DRAFT_TOKENS, SamplingOptions

MAX_TOP_LOGPROBS = 20
_MAX_XTC_THRESHOLD = 0.5
_MAX_INT32 = 2**31 - 1  # MLX's sizes and indices.
_NO_EFFORT = {"none", "off", "disabled", "false", "0"}

Count = Annotated[int, Field(ge=0, le=_MAX_INT32)]
TopLogprobs = Annotated[int, Field(ge=-1, le=MAX_TOP_LOGPROBS)]
StopWords = Annotated[Many[Annotated[str, Field(max_length=1024)]], Field(max_length=256)]
_Positive = Annotated[int, Field(ge=1, le=_MAX_INT32)]
_Fraction = Annotated[float, Field(ge=0, le=1)]
_Float32 = Annotated[float, Field(ge=-1e30, le=1e30)]
_NotNegative = Annotated[float, Field(ge=0, le=1e30)]
_Steps = Annotated[int, Field(ge=0, le=65536)]
_Name = Annotated[str, Field(max_length=4096)]


class _Sampling(Fields):
    temperature: _NotNegative | None = None
    top_p: _Fraction | None = None
    top_k: Annotated[Count, BeforeValidator(lambda value: 0 if value == -1 else value)] | None = None  # Either is off.
    min_p: _Fraction | None = None
    seed: Annotated[int, Field(ge=-(2**63), lt=2**64)] | None = None
    logit_bias: dict[Count, _Float32] | None = None
    repetition_penalty: _NotNegative | None = None
    repetition_context_size: Count | None = None
    presence_penalty: _Float32 | None = None
    presence_context_size: Count | None = None
    frequency_penalty: _Float32 | None = None
    frequency_context_size: Count | None = None
    xtc_probability: _Fraction | None = None
    xtc_threshold: _Fraction | None = None
    top_n_sigma: _NotNegative | None = None
    p_less: bool | None = None
    typical_p: _Fraction | None = None


class _Diffusion(Fields):
    max_denoising_steps: _Steps | None = None
    block_length: _Steps | None = None
    num_to_transfer: _Steps | None = None
    max_transfer_per_step: _Steps | None = None
    editing_threshold: _Float32 | None = None
    max_post_steps: _Steps | None = None
    stability_steps: _Steps | None = None
    diffusion_full_canvas: bool | None = None
    diffusion_min_canvas_length: _Steps | None = None
    diffusion_max_canvas_length: _Steps | None = None
    diffusion_sampler: Literal["entropy-bound", "confidence-threshold"] | None = None
    threshold: _Float32 | None = None
    min_threshold: _Float32 | None = None


def _both_sides(shape: Any) -> Any:
    return shape * 2 if isinstance(shape, list) and len(shape) == 1 else shape


_Side = Annotated[int, Field(ge=1, le=8000)]


class _MediaOptions(Fields):
    min_pixels: Annotated[int, Field(ge=1, le=MAX_IMAGE_PIXELS)] | None = None
    max_pixels: _Positive | None = None
    resize_shape: Annotated[tuple[_Side, _Side], BeforeValidator(_both_sides)] | None = None
    fps: Annotated[float, Field(gt=0, le=240)] | None = None


class _JsonSchema(Fields):
    definition: dict[str, Any] | None = Field(None, alias="schema")


class ResponseFormat(_JsonSchema):
    """Says what shape a reply must have. Chat completions nest the schema, and the other APIs do not."""

    type: Literal["text", "json_object", "object", "json_schema"] = "text"
    json_schema: _JsonSchema | None = None

    def to_schema(self) -> dict[str, Any] | Literal["json_object"] | None:
        """Returns the format as a `ChatRequest` has it."""
        if self.type != "json_schema":
            return None if self.type == "text" else "json_object"
        schema = (self.json_schema or self).definition
        if schema is None:
            raise invalid("a format of the type json_schema needs a schema")
        return schema


def _as_reasoning(value: Any) -> Any:
    if isinstance(value, bool):
        return {"enabled": value}
    return {"effort": value} if isinstance(value, str) else value


class _Reasoning(Fields):
    enabled: bool = True
    effort: str | None = None


class CommonFields(_Sampling, _Diffusion, _MediaOptions):
    """Holds the fields that every API takes."""

    model: _Name | None = None
    adapters: _Name | None = None
    adapter_path: _Name | None = None
    draft_model: _Name | None = None
    num_draft_tokens: Annotated[int, Field(ge=0, le=MAX_DRAFT_TOKENS)] | None = None
    cache_salt: str | None = None
    cache_write: bool = True
    stream: bool = False
    n: int = 1
    max_tokens: _Positive | None = None
    max_completion_tokens: _Positive | None = None
    max_output_tokens: _Positive | None = None
    stop: StopWords = Field(default_factory=list)
    response_format: ResponseFormat | None = None

    chat_template_kwargs: dict[str, Any] = Field(default_factory=dict)
    role_mapping: dict[str, str] | None = None
    continue_final_message: bool = False
    tool_parser: _Name | None = None
    enable_thinking: bool | None = None
    reasoning: Annotated[_Reasoning, BeforeValidator(_as_reasoning)] | None = None
    reasoning_effort: str | None = None
    thinking_budget: Count | None = None
    thinking_start_token: _Name | None = None
    thinking_end_token: _Name | None = None

    @model_validator(mode="before")
    @classmethod
    def _without_nulls(cls, value: Any) -> Any:
        """A null `draft_model` is the one null with a meaning: on mlx-lm's server it turns the draft off."""
        if isinstance(value, dict) and value.get("draft_model", "") is None:
            value = value | {"draft_model": ""}
        return drop_nulls(value)

    @model_validator(mode="after")
    def _check_together(self) -> Self:
        if self.n != 1:
            raise ValueError("n must be 1: send the request once for each answer, and its prompt is computed once")
        if self.xtc_probability and (self.xtc_threshold or 0) > _MAX_XTC_THRESHOLD:
            raise ValueError(f"xtc_threshold must be at most {_MAX_XTC_THRESHOLD}")
        if self.min_pixels and self.max_pixels and self.min_pixels > self.max_pixels:
            raise ValueError("min_pixels must not exceed max_pixels")
        return self

    def check_unsupported(self, refused: tuple[str, ...] = (), ignored: tuple[str, ...] = ()) -> None:
        """Raises for a field that the reply would be wrong without, and logs one that it can do without."""
        given = {name for name, value in (self.model_extra or {}).items() if value}
        for name in given.intersection(("continuation", "distributed")):
            raise invalid(f"{name} is not supported here; `mlx_vlm.server` has it")
        for name in given.intersection(refused):
            raise invalid(f"{name} is not supported")
        for name in given.intersection(("resumable", *ignored)):
            warn_ignored("field", name)


def _given(body: CommonFields, group: type[Fields]) -> dict[str, Any]:
    return {name: value for name in group.model_fields if (value := getattr(body, name)) is not None}


def _sampling(body: CommonFields) -> SamplingOptions:
    options = SamplingOptions(**_given(body, _Sampling), diffusion=_given(body, _Diffusion))
    seed = None if body.seed is None else body.seed % 2**64  # MLX takes no negative one.
    return dataclasses.replace(options, seed=seed, xtc_threshold=body.xtc_threshold if body.xtc_probability else None)


def _thinking(body: CommonFields) -> Thinking:
    effort = ((body.reasoning and body.reasoning.effort) or body.reasoning_effort or "").strip().lower()
    in_template = body.chat_template_kwargs.get("enable_thinking")
    switches = (
        body.enable_thinking,
        in_template if isinstance(in_template, bool) else None,
        effort not in _NO_EFFORT if effort else None,
        body.reasoning.enabled if body.reasoning else None,
    )
    return Thinking(
        is_enabled=next((switch for switch in switches if switch is not None), None),
        effort=effort or None,
        budget=body.thinking_budget,
        start_token=body.thinking_start_token,
        end_token=body.thinking_end_token,
    )


def common_request(body: CommonFields, tenant: str | None) -> ChatRequest:
    """Returns a request with all that the common fields say, and no prompt yet."""
    return ChatRequest(
        model=body.model or None,
        adapter=body.adapters or body.adapter_path or None,
        draft_model=body.draft_model,
        salt=request_salt(tenant, body.cache_salt),
        cache_write=body.cache_write,
        continues_last_message=body.continue_final_message,
        template_arguments=body.chat_template_kwargs,
        role_mapping=body.role_mapping,
        thinking=_thinking(body),
        media_options=_given(body, _MediaOptions),
        tool_parser=body.tool_parser,
        response_schema=body.response_format.to_schema() if body.response_format else None,
        sampling=_sampling(body),
        max_tokens=body.max_completion_tokens or body.max_tokens or body.max_output_tokens,
        stop=tuple(filter(None, body.stop)),
        num_draft_tokens=body.num_draft_tokens,
        is_streamed=body.stream,
    )


def wanted_logprobs(is_asked: bool, top: int) -> int | None:
    """Returns a request's `top_logprobs`. As on mlx-lm's server, asking for the likeliest tokens is enough."""
    return max(top, 0) if is_asked or top > 0 else None
