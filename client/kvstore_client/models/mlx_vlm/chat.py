"""Renders and tokenizes prompts with the processor of one of mlx-vlm's models."""

import io
import re
import threading
from collections.abc import Sequence
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Any

import mlx.core as mx
import mlx_lm.utils
from mlx_lm.tokenizer_utils import TokenizerWrapper
from mlx_vlm import prompt_utils, utils
from mlx_vlm.generate.diffusion import is_diffusion_model
from mlx_vlm.generate.video import processor_handles_video, resolve_video_inputs

from kvstore_client.models.loaded import Encoded
from kvstore_client.models.mlx_vlm.feeds import Inputs
from kvstore_client.models.mlx_vlm.files import as_file, check_audio, check_pixels
from kvstore_client.models.mlx_vlm.media import ids_of_request
from kvstore_client.models.mlx_vlm.model import VlmModel
from kvstore_client.models.options import Media
from kvstore_client.tokenizing import Owner, can_cut, encode_text
from kvstore_client.tokens import as_tokens

# These take one text and no chat.
_WITHOUT_CHATS = ("paligemma", "florence2", "falcon_ocr")
_OF_AUDIO = "audio|sound|feature_extractor"


def _count(message: dict[str, Any], kind: str) -> int:
    content = message.get("content")
    return sum(part.get("type") == kind for part in content) if isinstance(content, list) else 0


def _model_type(config: Any) -> str:
    """Returns the name by which mlx-vlm lays out a model's messages. Several of DeepSeek's share one in their files."""
    if "UnlimitedSVGForCausalLM" in (getattr(config, "architectures", None) or ()):
        return "unlimited_svg"
    name = str(config.model_type).lower()
    return str(utils.get_model_type(vars(config))) if name == "deepseek_vl_v2" else name


def _kinds_of_media(model_type: str, config: Any, processor: Any) -> frozenset[str]:
    """Returns what the model may take. One that takes images takes a video too, if only as its frames."""
    is_tokenizer = not (hasattr(processor, "tokenizer") or hasattr(processor, "image_processor"))
    if is_tokenizer or model_type not in prompt_utils.MODEL_CONFIG:
        return frozenset()
    parts = vars(config) | vars(processor)
    hears = any(value is not None for name, value in parts.items() if re.search(_OF_AUDIO, name))
    return frozenset(["image", "video", *(["audio"] if hears else [])])


def vocabulary_size(module: Any) -> int:
    """Returns the width of a model's logits, which some configurations do not give. It traces one step, lazily."""
    config = getattr(module.config, "text_config", None) or module.config
    if not is_diffusion_model(module):
        tokens, model = as_tokens([0]), VlmModel(module)
        with suppress(Exception):  # Some take no prompt without an image.
            return int(model.feed(tokens, tokens, None).forward(mx.array([0]), 0, model.new_cache()).shape[-1])
    return int(config.vocab_size)


class VlmChatModel:
    """Turns messages into text, and text and media into a model's inputs. `_lock` guards the processor."""

    def __init__(self, module: Any, processor: Any, folder: Path, trust_remote_code: bool) -> None:
        self._config, self._processor, self._lock = module.config, processor, threading.Lock()
        own = getattr(processor, "tokenizer", processor)
        self._renderer = next((each for each in (processor, own) if getattr(each, "chat_template", None)), None)
        ends = utils.resolve_eos_token_ids(getattr(self._config, "eos_token_id", None), own)
        self.end_tokens = frozenset([*ends, *getattr(processor, "additional_eos_token_ids", ())])
        # A second one, since the processor changes its own one's padding, which no other thread may then use.
        options = {"trust_remote_code": trust_remote_code, "chat_template": self.chat_template(has_tools=True)}
        try:
            self.tokenizer = mlx_lm.utils.load_tokenizer(folder, options, eos_token_ids=self.end_tokens)
        except Exception:  # Some processors bring a tokenizer that transformers does not know.
            self.tokenizer = TokenizerWrapper(own, eos_token_ids=self.end_tokens)
        self.vocabulary_size = vocabulary_size(module)
        self._model_type = _model_type(self._config)
        self.takes_media = _kinds_of_media(self._model_type, self._config, processor)

    def chat_template(self, has_tools: bool) -> str | None:
        source = getattr(self._renderer, "chat_template", "")
        if isinstance(source, dict):
            source = source.get("tool_use" if has_tools else "default") or source["default"]
        return source if isinstance(source, str) else ""  # mlx-vlm lays a chat out by itself if there is none.

    def _formatted(self, messages: list[dict[str, Any]]) -> list[Any]:
        """Gives each message the form that this architecture's template reads. Its media stay its own."""
        model_type, formatted, num_images = self._model_type, [], 0
        for message in messages:
            is_about_tools = message.get("tool_calls") or message["role"] == "tool"
            if is_about_tools or model_type not in prompt_utils.MODEL_CONFIG or _count(message, "video"):
                formatted.append(message)
            else:
                images, audios = _count(message, "image"), _count(message, "audio")
                made = prompt_utils.get_message_json(
                    model_type,
                    message.get("content") or "",
                    message["role"],
                    skip_image_token=not images,
                    skip_audio_token=not audios,
                    num_images=images,
                    num_audios=audios,
                    image_offset=num_images,
                )
                formatted.append(message | made if isinstance(made, dict) else made)
            num_images += _count(message, "image")
        return formatted

    def apply_template(self, messages: list[dict[str, Any]], **arguments: Any) -> str:
        formatted, arguments = self._formatted(messages), arguments | {"tokenize": False}
        if self._model_type in _WITHOUT_CHATS:
            return str(formatted[-1])
        if self._renderer is None:
            return str(prompt_utils.get_chat_template(self._processor, formatted, **arguments))
        # mlx-vlm's own call would sort each tool's keys by name, which undoes our order.
        if "thinking_mode" in (self.chat_template(False) or "") and "enable_thinking" in arguments:
            arguments.setdefault("thinking_mode", "enabled" if arguments["enable_thinking"] else "disabled")
        return str(self._renderer.apply_chat_template(formatted, **arguments))

    def expand(self, media: Media) -> list[Media]:
        if media.kind != "video" or processor_handles_video(self._processor):
            return [media]
        with ExitStack() as stack:
            videos = [as_file(media, stack)]
            check_pixels(0, videos, {})
            frames = resolve_video_inputs(self._processor, videos).images
        files = [io.BytesIO() for _ in frames]
        for frame, file in zip(frames, files, strict=True):
            frame.save(file, "BMP")
        return [Media("image", file.getvalue()) for file in files]

    def encode(
        self, text: str, media: Sequence[Media], options: dict[str, Any], is_chat: bool, owner: Owner | None = None
    ) -> Encoded:
        add_special_tokens = utils.should_add_special_tokens(self._config.model_type, self._processor)
        own = getattr(self._processor, "tokenizer", self._processor)
        if not media and can_cut(own):  # mlx-vlm would do no more than call it.
            with self._lock:
                tokens = encode_text(own, text, add_special_tokens, owner)
            mask = mx.ones((1, len(tokens)), mx.int32)
            mx.eval(mask)  # The model's thread could not.
            return Encoded(tokens, tokens, Inputs({"attention_mask": mask}, has_ids=True))
        with ExitStack() as stack:
            images = [utils.load_image(io.BytesIO(each.data)) for each in media if each.kind == "image"]
            audio = [as_file(each, stack) for each in media if each.kind == "audio"]
            videos = [as_file(each, stack) for each in media if each.kind == "video"]
            check_pixels(len(images), videos, options)
            check_audio(audio)
            stack.enter_context(self._lock)
            made = utils.prepare_inputs(
                self._processor,
                images=images or None,
                audio=audio or None,
                videos=videos or None,
                prompts=text,
                image_token_index=getattr(self._config, "image_token_index", None),
                add_special_tokens=add_special_tokens,
                **(options if media else {}),
            )
        mx.eval(list(made.values()))  # The model's thread could not.
        tokens = as_tokens(made["input_ids"])
        ids = ids_of_request(self._config, made, len(images), bool(audio or videos))
        arrays = {name: value for name, value in made.items() if name != "input_ids"}
        inputs = Inputs(arrays, has_ids=ids is not None, may_be_remembered=owner is None or owner.may_write)
        return Encoded(tokens, tokens if ids is None else ids, inputs)
