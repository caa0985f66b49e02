"""The flags of `kvstore-cli serve`: ours, and those of each engine's own server that bear on generating text."""

import argparse
import json
import os
from collections.abc import Callable, Sequence
from typing import Any, NoReturn

from kvstore.wire.errors import InvalidInput
from kvstore.wire.text import parse_size
from kvstore_client.models.options import MAX_DRAFT_TOKENS

MLX_LM, MLX_VLM = "mlx-lm", "mlx-vlm"
_SCHEMES = ("uniform", "turboquant")
# They load what is no text generator, or start mlx-vlm's cluster.
_OF_MLX_VLMS_SERVER = (
    *(f"--{kind}-model" for kind in ("image", "mesh", "tts", "stt", "embedding", "decision", "reranker")),
    *(f"--distributed-{name}" for name in ("config", "worker", "backend", "model-dir")),
    "--embedding-image-batch-size",
    "--reload",
)


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise InvalidInput(message.removeprefix("argument ").replace(": must", " must", 1))


def _number(kind: type, least: float, most: float | None = None) -> Callable[[str], Any]:
    def number(text: str) -> Any:
        value = kind(text)
        if not (least <= value and (most is None or value <= most)):
            allowed = f"{least} or more" if most is None else f"{least} to {most}"
            raise argparse.ArgumentTypeError(f"must be {allowed}, not {value}")
        return value

    return number


def _json_object(text: str) -> dict[str, Any]:
    try:
        value = json.loads(text)
    except ValueError:
        value = None
    if not isinstance(value, dict):
        raise argparse.ArgumentTypeError("must be a JSON object")
    return value


_COUNT, _POSITIVE, _SHARE, _AMOUNT = _number(int, 0), _number(int, 1), _number(float, 0, 1), _number(float, 0)


class _Flags:
    """Adds flags to a parser. On mlx-vlm, the variable that its own server reads gives a flag's default."""

    def __init__(self, engine: str) -> None:
        self.parser = _Parser(prog="kvstore-cli serve", usage=argparse.SUPPRESS, add_help=False)
        self._reads_variables = engine == MLX_VLM

    def add(self, names: str, kind: Any, text: str, default: Any = None, variable: str = "", **options: Any) -> None:
        given = os.environ.get(variable) if self._reads_variables else None
        if kind is bool:
            is_set = (given or "").lower() in ("1", "true", "yes", "on")
            self.parser.add_argument(*names.split(), action="store_true", default=is_set, help=text)
            return
        text += "" if default in (None, {}, []) else f" (default: {default})"
        if "choices" not in options:
            options.setdefault("metavar", "TEXT" if kind is str else "N")
        self.parser.add_argument(*names.split(), type=kind, default=given or default, help=text, **options)


def _add_common(flags: _Flags, engine: str) -> None:
    add = flags.add
    add("--model", str, "A folder, or a Hugging Face repository", variable="MLX_VLM_PRELOAD_MODEL", metavar="MODEL")
    add("--adapter-path", str, "An adapter for that model", variable="MLX_VLM_PRELOAD_ADAPTER", metavar="PATH")
    add("--draft-model", str, "A model for speculative decoding", variable="MLX_VLM_DRAFT_MODEL", metavar="MODEL")
    add("--trust-remote-code", bool, "Run code from the model's folder", variable="MLX_TRUST_REMOTE_CODE")
    add("--host", str, "The address to listen on. Beyond loopback it needs --api-key", "127.0.0.1", metavar="HOST")
    add("--port", _number(int, 0, 65535), "The port", 8080)
    key = os.environ.get("KVSTORE_API_KEY") or os.environ.get("MLX_VLM_SERVER_API_KEY") or None
    flags.parser.add_argument("--api-key", default=key, metavar="KEY", help="The key that requests must bring")
    add("--allowed-origins", str, "Web origins and host names to allow, with commas between; or *", metavar="LIST")
    longest = "--max-context --max-kv-size" if engine == MLX_VLM else "--max-context"
    add(longest, _COUNT, "The most tokens in a prompt and its reply (default: the model's)", variable="MAX_KV_SIZE")
    add("--max-tokens", _POSITIVE, "The longest reply, if the request sets no limit", variable="MLX_VLM_MAX_TOKENS")
    add("--temp", _AMOUNT, "The temperature, if the request gives none", 0.0)
    add("--top-p", _SHARE, "Likewise", 1.0)
    add("--top-k", _COUNT, "Likewise", 0)
    add("--min-p", _SHARE, "Likewise", 0.0)
    add("--chat-template-args", _json_object, "Arguments for the chat template", {}, metavar="JSON")
    add("--thinking-budget", _COUNT, "The most tokens of reasoning", variable="MLX_VLM_THINKING_BUDGET")
    add("--thinking-start-token", str, "What opens the reasoning", variable="MLX_VLM_THINKING_START_TOKEN")
    add("--thinking-end-token", str, "What closes it", variable="MLX_VLM_THINKING_END_TOKEN")
    add("--prefill-step-size", _POSITIVE, "Tokens in one step of a prefill", 2048, "PREFILL_STEP_SIZE")
    add("--prompt-concurrency", _POSITIVE, "Prompts that take turns at their prefill", 8)
    add("--decode-concurrency", _POSITIVE, "Requests that run at once", 32)
    add("--prompt-cache-size", _COUNT, "Idle conversations that stay live; the daemon has the rest", 4)
    add("--prompt-cache-bytes", _size, "The most bytes that those and the running ones may take", metavar="SIZE")
    add("--no-work-ahead", bool, "Compute and restore nothing while idle")
    bits = _POSITIVE if engine == MLX_LM else _AMOUNT
    add("--kv-bits", bits, "Bits to quantize the KV cache to, such as 4 or 8", variable="KV_BITS")
    add("--kv-group-size", _POSITIVE, "The size of a quantized group", 64, "KV_GROUP_SIZE")
    add("--quantized-kv-start", _COUNT, "The length from which the cache is quantized", 5000, "QUANTIZED_KV_START")
    levels = ("DEBUG", "INFO", "WARNING", "ERROR", "CRITICAL")
    add("--log-level", str.upper, "What to log", "INFO", choices=levels)


def _size(text: str) -> int:
    """Reads a size as mlx-lm's server does: in bytes, or in decimal MB or GB."""
    units = {"M": 10**6, "MB": 10**6, "G": 10**9, "GB": 10**9, "": 1}
    number = text.upper().rstrip("MGB")
    unit = text.upper().removeprefix(number)
    return (
        int(float(number) * units[unit]) if unit in units and number.replace(".", "", 1).isdigit() else parse_size(text)
    )


def _add_of_mlx_lm(flags: _Flags) -> None:
    add = flags.add
    add("--num-draft-tokens", _number(int, 0, MAX_DRAFT_TOKENS), "Tokens to draft in each round", 3)
    add("--chat-template", str, "A chat template in place of the model's")
    add("--use-default-chat-template", bool, "Use the tokenizer's default template")
    add("--pipeline", bool, "Under a distributed launch, use pipelining and not tensor parallelism")
    flags.parser.set_defaults(
        usual_max_tokens=512, enable_thinking=None, media_options={}, model_dir=[], max_num_seqs=0
    )


def _add_of_mlx_vlm(flags: _Flags) -> None:
    add = flags.add
    add(
        "--enable-thinking",
        bool,
        "Let the model reason, unless the request says otherwise",
        None,
        "MLX_VLM_ENABLE_THINKING",
    )
    add("--max-num-seqs", _COUNT, "In place of --decode-concurrency", variable="MLX_VLM_MAX_NUM_SEQS")
    add("--model-dir", str, "A folder of models to list; may be repeated", [], action="append", metavar="PATH")
    add("--min-pixels", _POSITIVE, "The least pixels of an image", variable="MLX_VLM_MIN_PIXELS")
    add("--max-pixels", _POSITIVE, "The most", variable="MLX_VLM_MAX_PIXELS")
    add("--vision-cache-size", _COUNT, "Images whose features are kept", 20, "MLX_VLM_VISION_CACHE_SIZE")
    add("--kv-quant-scheme", str, "How the cache is quantized", "uniform", "KV_QUANT_SCHEME", choices=_SCHEMES)
    for side in ("key", "value"):
        add(f"--kv-{side}-bits", _AMOUNT, f"TurboQuant's bits for the {side}s", variable=f"KV_{side.upper()}_BITS")
        add(
            f"--kv-{side}-scheme",
            str,
            f"The scheme for the {side}s",
            None,
            f"KV_{side.upper()}_SCHEME",
            choices=_SCHEMES,
        )
    add("--draft-kind", str, "The drafter's kind, such as dflash, eagle3 or mtp", variable="MLX_VLM_DRAFT_KIND")
    add("--draft-block-size", _POSITIVE, "Tokens to draft in each round", variable="MLX_VLM_DRAFT_BLOCK_SIZE")
    add("--expert-cache-gb", _AMOUNT, "Memory for experts that stay on disk", variable="EXPERT_CACHE_GB")
    # Every request may ask for top_logprobs, and no log line counts tokens.
    for name in ("--top-logprobs-k", "--log-progress-interval"):
        flags.parser.add_argument(name, type=_COUNT, help=argparse.SUPPRESS)
    flags.parser.set_defaults(usual_max_tokens=2048, num_draft_tokens=0)


def _parser(engine: str) -> argparse.ArgumentParser:
    flags = _Flags(engine)
    _add_common(flags, engine)
    (_add_of_mlx_lm if engine == MLX_LM else _add_of_mlx_vlm)(flags)
    return flags.parser


def help_text(engine: str) -> str:
    """Returns the list of this engine's flags."""
    return _parser(engine).format_help()


def parse_flags(engine: str, arguments: Sequence[str], aliases: Sequence[str]) -> argparse.Namespace:
    """Reads and checks the flags. Raises InvalidInput, with one line that names the flag."""
    if foreign := [each for each in arguments if each.partition("=")[0] in _OF_MLX_VLMS_SERVER]:
        raise InvalidInput(
            f"{foreign[0].partition('=')[0]} has no part in generating text on the store; use mlx_vlm.server"
        )
    flags = _parser(engine).parse_args(arguments)
    flags.engine, flags.aliases = engine, list(aliases)
    for name, is_given in (("--adapter-path", flags.adapter_path), ("--alias", aliases)):
        if is_given and not flags.model:
            raise InvalidInput(f"{name} needs --model")
    flags.default_tenant = os.environ.get("APC_DEFAULT_TENANT") or None
    flags.max_context, flags.kv_bits = flags.max_context or None, flags.kv_bits or None
    flags.max_requests = flags.max_num_seqs or max(flags.decode_concurrency, flags.prompt_concurrency)
    if engine == MLX_VLM:
        in_environment = os.environ.get("MLX_VLM_MODEL_PATHS", "").split(os.pathsep)
        flags.model_dir = flags.model_dir or list(filter(None, in_environment))
        pixels = {name: getattr(flags, name) for name in ("min_pixels", "max_pixels")}
        flags.media_options = {name: value for name, value in pixels.items() if value}
    return flags
