"""Loads a model with mlx-vlm for a server, and makes its caches and samplers."""

import argparse
import dataclasses
import functools
import logging
import os
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import mlx.core as mx
from mlx_vlm import sample_utils, utils
from mlx_vlm.generate import ar
from mlx_vlm.generate.diffusion import is_diffusion_model
from mlx_vlm.speculative.drafters import load_drafter, validate_drafter_compatibility
from mlx_vlm.vision_cache import VisionFeatureCache
from transformers import dynamic_module_utils

from kvstore.wire.errors import InvalidInput
from kvstore_client.models.loaded import ModelPaths, Sampling, context_length
from kvstore_client.models.mlx_vlm.caches import settings_text, single_cache
from kvstore_client.models.mlx_vlm.chat import VlmChatModel
from kvstore_client.models.mlx_vlm.diffusion import denoise
from kvstore_client.models.mlx_vlm.feeds import Drafting, Inputs
from kvstore_client.models.mlx_vlm.model import VlmModel
from kvstore_client.models.options import SamplingOptions, penalties
from kvstore_client.models.protocol import Model
from kvstore_client.tensors.layers import Cache

log = logging.getLogger("kvstore_client")

_KV_FLAGS = (
    "kv_bits",
    "kv_key_bits",
    "kv_value_bits",
    "kv_key_scheme",
    "kv_value_scheme",
    "kv_group_size",
    "kv_quant_scheme",
    "quantized_kv_start",
)


def check_files(paths: ModelPaths) -> None:
    """Raises unless the files are there and of an architecture that mlx-vlm has. It may download them."""
    folder = utils.get_model_path(paths.model)
    config = utils.load_config(folder)
    if not config.get("model_file"):
        utils.get_model_and_args(config)
    if not any(folder.glob("*.safetensors")):
        raise FileNotFoundError(f"there are no weights in {folder}")
    if paths.draft:
        utils.get_model_path(paths.draft)
    if paths.adapter:
        os.stat(paths.adapter)


@contextmanager
def _without_remote_code() -> Iterator[None]:
    """Refuses a folder's own code. Some of mlx-vlm's processors set `trust_remote_code` themselves."""
    refused: list[Exception] = []

    def refuse(*_: Any, **__: Any) -> None:
        refused.append(InvalidInput("it has code of its own, which runs only with --trust-remote-code"))
        raise refused[0]

    usual, dynamic_module_utils.get_cached_module_file = dynamic_module_utils.get_cached_module_file, refuse
    try:
        yield
    finally:
        dynamic_module_utils.get_cached_module_file = usual
        if refused:  # mlx-vlm would go on with another processor than the model's own.
            raise refused[0]


class LoadedMlxVlm(VlmChatModel):
    """Loads a model, its adapter and its drafter."""

    def __init__(self, paths: ModelPaths, flags: argparse.Namespace) -> None:
        trust, folder = flags.trust_remote_code, utils.get_model_path(paths.model)
        load = functools.partial(
            utils.load, paths.model, paths.adapter, expert_cache_gb=flags.expert_cache_gb, max_kv_size=flags.max_context
        )
        module, processor = (
            load(trust_remote_code=True) if trust else _without_remote_code()(load)(trust_remote_code=False)
        )
        super().__init__(module, processor, folder, trust)
        self._flags, self._is_diffusion = flags, is_diffusion_model(module)
        self._drafter: Any
        self._drafter, self._draft_kind = self._load_drafter(module, paths.draft) if paths.draft else (None, "")
        vision_cache = VisionFeatureCache(max_size=flags.vision_cache_size) if flags.vision_cache_size else None
        self._vlm = VlmModel(module, vision_cache, self._drafter is not None, self._is_diffusion)
        self.model: Model = self._vlm
        self.draft: Model | None = None
        self.context_length = context_length(utils.load_config(folder))
        self.store_options: dict[str, Any] = {}

    def _load_drafter(self, module: Any, path: str) -> tuple[Any, str]:
        drafter, kind = load_drafter(path, kind=self._flags.draft_kind, trust_remote_code=self._flags.trust_remote_code)
        try:
            validate_drafter_compatibility(module, drafter, kind)
        except ValueError as error:
            log.warning("generating without the draft model, which does not fit: %s", error)
            return None, ""
        return drafter, kind

    def _batch_cache(self, num_tokens: int) -> Cache:
        options = {name: getattr(self._flags, name) for name in _KV_FLAGS}
        return list(ar._make_cache(self.model.module.language_model, [0], prefill_length=num_tokens, **options))

    def cache_format(self, num_tokens: int) -> tuple[Cache, str]:
        if self._flags.kv_bits is None or self._is_diffusion:
            return self.model.new_cache(), ""
        cache = single_cache(self.model.module, self._batch_cache(num_tokens))
        return cache, settings_text(cache)

    def forget_media(self) -> None:
        self._vlm.forget_features()

    def sampling(self, options: SamplingOptions) -> Sampling:
        processors = sample_utils.make_logits_processors(**penalties(options))
        if not options.temperature:
            return Sampling(None, processors)
        usual = {"top_p": options.top_p or 1.0, "top_k": options.top_k or 0}
        names = ("min_p", "top_n_sigma", "p_less", "xtc_probability", "xtc_threshold")
        others = {name: value for name in names if (value := getattr(options, name))}
        if (options.typical_p or 1) < 1:
            others["typical_p"] = options.typical_p
        if others:
            return Sampling(sample_utils.make_sampler(options.temperature, **usual, **others), processors)
        sampler = ar._PositionedTargetSampler(temperature=options.temperature, seed=options.seed or 0, **usual)
        if options.seed is None:
            return Sampling(sampler.__call__, processors)  # A drafter would otherwise draw by the seed 0.
        return Sampling(
            sampler, processors, lambda logprobs, at: sampler.sample_target(logprobs, row_ids=[0], positions=[at])
        )

    def media_for(
        self, media: Inputs | None, options: SamplingOptions, sampling: Sampling, max_tokens: int, needs_logits: bool
    ) -> Inputs:
        inputs = media or Inputs()
        if self._is_diffusion:
            if needs_logits:
                raise InvalidInput("a diffusion model takes no constraints, penalties or logprobs")
            arguments = (self.model.module, self._processor, inputs.arrays, options, max_tokens)
            return dataclasses.replace(inputs, diffusion=functools.partial(denoise, *arguments, self.end_tokens))
        if self._drafter is None or needs_logits:  # Its rounds show nobody their logits.
            return inputs
        sample = sampling.sample or (lambda logprobs: mx.argmax(logprobs, axis=-1))
        block_size, is_greedy = self._flags.draft_block_size, sampling.sample is None
        drafting = Drafting(
            self._drafter, self._draft_kind, block_size, sample, is_greedy, max_tokens, self._batch_cache
        )
        return dataclasses.replace(inputs, drafting=drafting)
