"""The model that a server has loaded, with its store."""

import copy
import dataclasses
import functools
from dataclasses import dataclass

from kvstore.wire.limits import MAX_TOKENS
from kvstore_client.api.backend.jobs import Job
from kvstore_client.api.backend.outdated import Recompute, user_header
from kvstore_client.caching.lifecycle import CacheSpec
from kvstore_client.caching.planning import Prompt
from kvstore_client.caching.scope import Scope
from kvstore_client.chat.predicting import Prediction, predict
from kvstore_client.chat.prompts import headers_for, prepare_prompt
from kvstore_client.chat.replies import Reply
from kvstore_client.chat.request import ChatRequest, Message, Tool
from kvstore_client.codecs.registry import has_codec
from kvstore_client.models.loaded import LoadedModel
from kvstore_client.models.step_rules import StepRule
from kvstore_client.runtime.sequence import Ahead, Sequence
from kvstore_client.store import ModelStore
from kvstore_client.tensors.layers import leaves
from kvstore_client.tokenizing import Owner, can_cut
from kvstore_client.tokens import Tokens

_GREETING = ChatRequest(messages=(Message("system", ("Be brief.",)), Message("user", ("Hello.",))))


@dataclass(frozen=True)
class Served:
    """Makes the caches and the work ahead of a loaded model."""

    loaded: LoadedModel
    store: ModelStore
    context_length: int

    def scope(self, salt: str | None) -> Scope:
        return self.store.with_salt(salt).scope

    def cache_spec(self, salt: str | None, num_tokens: int) -> CacheSpec:
        """Returns how a prompt's cache is made and stored. A server's model never changes, so nothing checks that."""
        self.store.settle()
        store = self.store.with_salt(salt)
        scope, rule, module = store.scope, store.step_rule, self.loaded.model.module
        if not (own := self.loaded.cache_format(num_tokens)):
            return CacheSpec(scope, store.settings, rule, functools.partial(store.settings.new_cache, module))
        empty, scope.model.settings = own
        if unknown := [type(layer).__name__ for layer in leaves(empty) if not has_codec(type(layer))]:
            rule = StepRule(unstorable=f"there is no codec for its {unknown[0]}")
        return CacheSpec(scope, store.settings, rule, lambda: copy.deepcopy(empty))

    def predict(self, request: ChatRequest, reply: Message | None) -> Prediction:
        return predict(request, reply, self.loaded, self.context_length)

    def rehearse(self, salt: str | None, ids: Tokens) -> None:
        """Has the template compiled and probed, and the conversation's text tokenized, so that those are remembered."""
        for tools in ((), (Tool("greet", "Greets."),)):
            request = dataclasses.replace(_GREETING, salt=salt, tools=tools)
            Reply(request, self.loaded, prepare_prompt(request, self.loaded), lambda event: None, 1, False)
        if len(ids) and ids.min() >= 0 and can_cut(self.loaded.tokenizer):
            self.loaded.encode(self.loaded.tokenizer.decode(ids.tolist()), (), {}, True, Owner(salt))

    def next_outdated(self, job: Recompute) -> tuple[Prompt, Ahead] | None:
        @functools.cache
        def header() -> Tokens:
            return user_header(lambda request: prepare_prompt(request, self.loaded).ids)

        # On mlx-vlm, a long prompt's cache may be quantized, and so be stored under other settings than a short one's.
        scopes = {}
        for num_tokens in (1, MAX_TOKENS):
            scope = self.scope(job.salt)
            if own := self.loaded.cache_format(num_tokens):
                scope.model.settings = own[1]
            scopes[scope.model.settings] = scope
        return next(filter(None, (job.next_prompt(scope, header) for scope in scopes.values())), None)

    def sequence_ahead(self, prompt: Prompt, ahead: Ahead, job: Job) -> Sequence:
        spec = self.cache_spec(job.salt, len(prompt.ids)).for_request(job.begun_at)
        spec = dataclasses.replace(spec, scope=spec.scope.for_work_ahead())
        prompt = dataclasses.replace(prompt, get_headers=headers_for(self.loaded))  # It may have come as bare tokens.
        return Sequence(self.loaded.model, spec, prompt, None, job, self.loaded.draft, ahead=ahead)
