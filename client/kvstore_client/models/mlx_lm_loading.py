"""Loads a model with mlx-lm for a server, and makes its samplers."""

import argparse
import os
from typing import Any

import mlx.core as mx
from mlx_lm import utils
from mlx_lm.processors import load_processor
from mlx_lm.sample_utils import make_logits_processors, make_sampler

from kvstore.wire.errors import InvalidInput
from kvstore_client.models.loaded import ModelPaths, Sampling, context_length
from kvstore_client.models.mlx_lm import MlxLmChatModel, MlxLmModel
from kvstore_client.models.options import Media, SamplingOptions, penalties
from kvstore_client.models.protocol import Model

_XTC_THRESHOLD = 0.1


def check_files(paths: ModelPaths) -> None:
    """Raises unless the files are there and of an architecture that mlx-lm has. It may download them."""
    for name in filter(None, (paths.model, paths.draft)):
        folder = utils._download(name)
        config = utils.load_config(folder)
        if not config.get("model_file"):
            utils._get_classes(config)
        if not any(folder.glob("model*.safetensors")):
            raise FileNotFoundError(f"there are no weights in {folder}")
    if paths.adapter:
        for file in ("adapter_config.json", "adapters.safetensors"):
            os.stat(os.path.join(paths.adapter, file))


class LoadedMlxLm(MlxLmChatModel):
    """Loads a model, its adapter and its draft model; under a distributed launch, this rank's shard."""

    def __init__(self, paths: ModelPaths, flags: argparse.Namespace) -> None:
        group, trust = mx.distributed.init(), flags.trust_remote_code
        of_tokenizer = {"trust_remote_code": trust} | (
            {"chat_template": flags.chat_template} if flags.chat_template else {}
        )
        common = {"tokenizer_config": of_tokenizer, "return_config": True, "trust_remote_code": trust}
        if group.size() == 1:
            module, tokenizer, config = utils.load(paths.model, adapter_path=paths.adapter, **common)
        elif paths.adapter or paths.draft:
            raise InvalidInput("a distributed launch takes no adapter and no draft model")
        else:
            kind = "pipeline_group" if flags.pipeline else "tensor_group"
            module, tokenizer, config = utils.sharded_load(paths.model, **{kind: group}, **common)
        if flags.use_default_chat_template and tokenizer.chat_template is None:
            tokenizer.chat_template = tokenizer.default_chat_template
        super().__init__(tokenizer, module, load_processor(module, config))
        draft = utils.load(paths.draft, trust_remote_code=trust)[0] if paths.draft else None
        self.model: Model = MlxLmModel(module)
        self.draft: Model | None = None if draft is None else MlxLmModel(draft)
        self.context_length = context_length(config)
        self.store_options: dict[str, Any] = {
            "draft_model": draft,
            "kv_bits": flags.kv_bits,
            "kv_group_size": flags.kv_group_size,
            "quantized_kv_start": flags.quantized_kv_start,
            "group": group if group.size() > 1 else None,
        }
        self._xtc_special_tokens = [*tokenizer.encode("\n"), *tokenizer.eos_token_ids]

    def cache_format(self, num_tokens: int) -> None:
        return None

    def expand(self, media: Media) -> list[Media]:
        return [media]

    def forget_media(self) -> None:
        """Does nothing, since it remembers none."""

    def sampling(self, options: SamplingOptions) -> Sampling:
        processors = make_logits_processors(**penalties(options))
        if not options.temperature:
            return Sampling(None, processors)
        sample = make_sampler(
            options.temperature,
            top_p=options.top_p or 0.0,
            top_k=options.top_k or 0,
            min_p=options.min_p or 0.0,
            xtc_probability=options.xtc_probability or 0.0,
            xtc_threshold=_XTC_THRESHOLD if options.xtc_threshold is None else options.xtc_threshold,
            xtc_special_tokens=self._xtc_special_tokens,
        )
        return Sampling(sample, processors)

    def media_for(
        self, media: Any, options: SamplingOptions, sampling: Sampling, max_tokens: int, needs_logits: bool
    ) -> Any:
        return media
