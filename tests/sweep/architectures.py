"""Finds the architectures of mlx-lm and mlx-vlm, and builds them tiny with random float32 weights."""

import importlib
import importlib.util
import pkgutil
import re
from dataclasses import dataclass
from pathlib import Path

import mlx.core as mx
from mlx.utils import tree_flatten, tree_unflatten

from sweep import configs
from sweep.overrides import other_settings_for, overrides_for
from sweep.repairs import REPAIRS

MLX_LM, MLX_VLM = "mlx_lm", "mlx_vlm"
MAX_PARAMETERS = 20_000_000


@dataclass(frozen=True)
class Architecture:
    library: str
    name: str

    def __str__(self):
        return f"{self.library}.{self.name}"

    @property
    def module(self):
        return importlib.import_module(f"{self.library}.models.{self.name}")

    def config(self, variant=None):
        """Returns its tiny config.json: the usual one, or that of one of `variants()`."""
        other = other_settings_for(self.library, self.name).get(variant, {})
        config = configs.tiny_config(self.module, self.name, overrides_for(self.library, self.name) | other)
        return configs.with_rope(config, variant) if variant in configs.ROPE_VARIANTS else config

    def variants(self):
        ropes = configs.ROPE_VARIANTS if configs.takes_rope_variants(self.config()) else ()
        return [*other_settings_for(self.library, self.name), *ropes]

    def build(self, variant=None):
        """Returns the model. Weights outside its language model stay lazy, so they cost nothing until they are used."""
        config = configs.flattened(self.config(variant))
        mx.random.seed(0)
        if self.library == MLX_LM:
            model = text_model = self.module.Model(self.module.ModelArgs.from_dict(config))
        else:
            model = self.module.Model(_vlm_arguments(self.module, config))
            text_model = model.language_model
        weights = [each for each in tree_flatten(text_model.parameters()) if "vision" not in each[0]]
        count = sum(array.size for _, array in weights)
        if count > MAX_PARAMETERS:
            raise ValueError(f"its tiny configuration still has {count:,} parameters")
        mx.eval(weights)
        weights = [(name, _varied(name, array)) for name, array in weights]
        mx.eval(weights)
        text_model.update(tree_unflatten(weights))
        if repair := REPAIRS.get(str(self)):
            repair(model)
        model.eval()
        return model


def discover():
    """Returns every architecture in the `models` folders of the libraries that are installed, and imports none."""
    found = []
    for library in (MLX_LM, MLX_VLM):
        if spec := importlib.util.find_spec(library):
            folder = Path(spec.origin).with_name("models")
            entries = pkgutil.iter_modules([str(folder)])
            found += [Architecture(library, each.name) for each in entries if each.ispkg or _has_model(folder, each)]
    return found


def _has_model(folder, entry):
    """Tells an architecture's file from one of shared layers."""
    return bool(re.search(r"(class|import) Model\b", (folder / f"{entry.name}.py").read_text()))


def _vlm_arguments(module, config):
    """Returns the config object, made in the way of mlx-vlm's loader."""
    from mlx_vlm.utils import update_module_configs

    config = {"text_config": config.get("llm_config", {}), "vision_config": {}, "audio_config": {}} | config
    arguments = module.ModelConfig.from_dict(config)
    parts = ("text", "vision", "perceiver", "projector", "audio")
    known = [part for part in parts if hasattr(module, f"{part.title()}Config")]
    return update_module_configs(arguments, module, config, known)


def _varied(name, array):
    """Adds noise to a parameter that starts as a constant, since a gate of 0 would hide what lies behind it."""
    if array.dtype == mx.uint8 and name.endswith(".weight"):  # Packed ternary weights.
        return mx.random.randint(0, 256, array.shape).astype(mx.uint8)
    if not (array.size and mx.issubdtype(array.dtype, mx.floating)):
        return array
    array = array.astype(mx.float32)
    if (array.min() != array.max()).item():
        return array
    return array + mx.random.normal(array.shape) * (0.2 if array.ndim < 2 else min(0.2, array.shape[-1] ** -0.5))
