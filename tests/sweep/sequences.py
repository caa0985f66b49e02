"""Feeds one prompt to a model step by step, in the way of the model's library."""

import importlib

import mlx.core as mx

from kvstore_client.codecs import load_engine_codecs


class LmSequence:
    """A prompt on an mlx-lm model. `cache`, if given, holds its first `start` tokens."""

    takes_steps = True

    def __init__(self, model, prompt, cache=None, start=0):
        self.model, self.prompt, self.length = model, prompt, start
        self.cache = cache or importlib.import_module("mlx_lm.models.cache").make_prompt_cache(model)

    def prefill(self, count):
        self._forward(self.prompt[self.length : self.length + count])

    def take_last_token(self):
        return self._forward(self.prompt[-1:])

    def decode(self, token):
        return self._forward([token])

    def _forward(self, tokens):
        logits = self.model(mx.array([tokens]), cache=self.cache)[0, -1]
        mx.eval([layer.state for layer in self.cache])
        self.length += len(tokens)
        return logits


class VlmSequence:
    """A prompt on an mlx-vlm model. Its embeddings and positions are made for all of it, and sliced for each step."""

    def __init__(self, model, prompt, cache=None, start=0):
        from mlx_vlm.generate import ar
        from mlx_vlm.models.cache import make_prompt_cache

        self.model, self.length, self._rope_deltas = model.language_model, start, None
        self.cache = cache or make_prompt_cache(self.model)
        load_engine_codecs()
        ids = mx.array([prompt])
        features = model.get_input_embeddings(ids, None, mask=mx.ones_like(ids)).to_dict()
        inputs = {name: value for name, value in features.items() if value is not None}
        embeddings = inputs.pop("inputs_embeds")
        batch = ar.PromptProcessingBatch(self.model, [0], [prompt], [1], embeddings, inputs, warm_cache=self.cache)
        self.takes_steps = ar._chunked_prefill_enabled(model, input_ids=ids, prefill_kwargs=batch._prompt_kwargs)
        batch._input_ids, batch._inputs_embeds = batch._input_ids[:, start:], embeddings[:, start:]
        for key in batch._prompt_length_aware_keys:
            whole = batch._prompt_kwargs[key]
            batch._prompt_kwargs[key] = ar._slice_sequence_aligned_prompt_kwarg(key, whole, start=start)
        self._batch = batch

    def prefill(self, count):
        self._batch.prefill_step_size = count
        self.length += self._batch.prompt_step()

    def take_last_token(self):
        batch, inputs = self._batch, self._batch._prompt_kwargs
        logits = self._forward(batch._input_ids, inputs_embeds=batch._inputs_embeds, logits_to_keep=1, **inputs)
        self._rope_deltas = batch._capture_rope_deltas_from_prompt_kwargs(inputs, self.model, 1)
        return logits

    def decode(self, token):
        inputs = {} if self._rope_deltas is None else {"rope_deltas": self._rope_deltas}
        return self._forward(mx.array([[token]]), **inputs)

    def _forward(self, ids, **inputs):
        output = self.model(ids, cache=self.cache, **inputs)
        self.length += 1
        return getattr(output, "logits", output)[0, -1]
