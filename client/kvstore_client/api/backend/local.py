"""Passes requests from the event loop to the model's thread, and their events back."""

import argparse
import asyncio
import os
import threading
from collections.abc import AsyncGenerator
from contextlib import aclosing, suppress
from pathlib import Path
from typing import Any

from huggingface_hub import scan_cache_dir
from huggingface_hub.errors import CacheNotFound

from kvstore.wire.errors import Unavailable
from kvstore_client.api.access import is_loopback
from kvstore_client.api.aliases import DEFAULT_MODEL, full_name
from kvstore_client.api.backend.awake import KeepAwake
from kvstore_client.api.backend.defaults import model_of
from kvstore_client.api.backend.engine import Body, ChatEngine
from kvstore_client.api.service import ModelInfo
from kvstore_client.chat.events import ErrorKind, Event, Finished, RequestError
from kvstore_client.chat.request import ChatRequest
from kvstore_client.models.loaded import ModelPaths
from kvstore_client.runtime.inbox import Inbox, Request

_FILES_OF_A_MODEL = {"config.json", "tokenizer_config.json"}


class _Mailbox:
    """Holds one request's events until its coroutine reads them."""

    def __init__(self) -> None:
        self.events: list[Any] = []
        self.arrived = asyncio.Event()


class _Outbox:
    """Carries events from any thread to the event loop, which is woken once for as many as have gathered."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._pending: list[tuple[_Mailbox, Any]] = []

    def send(self, loop: asyncio.AbstractEventLoop, mailbox: _Mailbox, event: Any) -> None:
        with self._lock:
            self._pending.append((mailbox, event))
            is_first = len(self._pending) == 1
        if is_first:
            with suppress(RuntimeError):  # The loop has been closed.
                loop.call_soon_threadsafe(self._deliver)

    def _deliver(self) -> None:
        with self._lock:
            pending, self._pending = self._pending, []
        for mailbox, event in pending:
            mailbox.events.append(event)
            mailbox.arrived.set()


class LocalService:
    """Runs requests on this process's model."""

    def __init__(self, flags: argparse.Namespace, engine: ChatEngine, inbox: Inbox) -> None:
        self._flags, self._engine, self._inbox = flags, engine, inbox
        self._outbox, self._awake = _Outbox(), KeepAwake()
        self._default = ModelPaths(flags.model, flags.adapter_path, flags.draft_model) if flags.model else None

    @property
    def is_stopping(self) -> bool:
        return self._inbox.is_stopping

    @property
    def loaded_model(self) -> str | None:
        paths = self._engine.paths
        return paths.model if paths else None

    def models(self) -> list[ModelInfo]:
        flags = self._flags
        names = [DEFAULT_MODEL, *flags.aliases, flags.model] if flags.model else []
        found = [self._info(name, flags.model) for name in names]
        if is_loopback(flags.host):
            others = [self.loaded_model, *self._models_on_disk()]
            found += [self._info(name, name) for name in dict.fromkeys(others) if name and name not in names]
        return found

    def _info(self, name: str, model: str) -> ModelInfo:
        return ModelInfo(name, self._engine.context_length_of(model), full_name(model))

    def _models_on_disk(self) -> list[str]:
        folders = [each for root in self._flags.model_dir for each in (Path(root), *sorted(Path(root).glob("*")))]
        names = [str(each) for each in folders if each.is_dir() and set(os.listdir(each)) >= _FILES_OF_A_MODEL]
        with suppress(CacheNotFound):
            for repository in sorted(scan_cache_dir().repos, key=lambda each: each.repo_id):
                files = (
                    {file.file_name for file in repository.refs["main"].files} if "main" in repository.refs else set()
                )
                if repository.repo_type == "model" and files >= _FILES_OF_A_MODEL:
                    names.append(repository.repo_id)
        return names

    async def count_tokens(self, request: ChatRequest) -> int:
        async with aclosing(self._run(Body(request, only_counts=True))) as batches:
            counts = [event async for batch in batches for event in batch if isinstance(event, int)]
        return counts[0]

    async def generate(self, request: ChatRequest) -> AsyncGenerator[list[Event], None]:
        with self._awake.during_request():
            async with aclosing(self._run(Body(request))) as batches:
                async for batch in batches:
                    yield batch

    async def _run(self, body: Body) -> AsyncGenerator[list[Any], None]:
        paths, loop, mailbox = model_of(body.chat, self._flags), asyncio.get_running_loop(), _Mailbox()
        if paths not in (self._engine.paths, self._default):  # A swap stops all admissions, and drops every live cache.
            await asyncio.to_thread(self._engine.check_files, paths)
        request = Request(paths, body, deliver=lambda event: self._outbox.send(loop, mailbox, event))
        try:
            self._inbox.submit(request)
        except Unavailable as cause:
            raise RequestError(ErrorKind.UNAVAILABLE, str(cause)) from None
        has_ended, finished = False, []
        try:
            while not has_ended:
                await mailbox.arrived.wait()
                mailbox.arrived.clear()
                batch, mailbox.events = mailbox.events, []
                has_ended = batch[-1] is None or isinstance(batch[-1], RequestError)
                error = batch.pop() if has_ended else None
                # `Finished` is held back until the device has confirmed the last tokens.
                if batch and isinstance(batch[-1], Finished):
                    finished = [batch.pop()]
                if has_ended and not error:
                    batch += finished
                if batch:
                    yield batch
                if error:
                    raise error
        finally:
            if not has_ended:
                self._inbox.cancel(request)
