"""Talks to `codex app-server` as Codex's own screen does. `codex exec` has no plan mode, and ends with each turn."""

import itertools
import json

ARGUMENTS = ["app-server"]


class Session:
    def __init__(self, process):
        self._process, self._numbers, self.output = process, itertools.count(), ""
        client = {"name": "codex_exec", "version": "0"}
        self._call("initialize", clientInfo=client, capabilities={"experimentalApi": True})
        print(json.dumps({"method": "initialized"}), file=process.stdin, flush=True)

    def _await(self, **fields):
        for line in self._process.stdout:
            self.output += line
            if line.startswith("{") and fields.items() <= (message := json.loads(line)).items():
                assert "error" not in message, line
                return message
        raise AssertionError(self.output[-2000:])

    def _call(self, method, **parameters):
        number = next(self._numbers)
        print(json.dumps({"id": number, "method": method, "params": parameters}), file=self._process.stdin, flush=True)
        return self._await(id=number)["result"]

    def say(self, messages, thread=None, mode="default"):
        """Sends messages one by one, in a new conversation unless `thread` names one. Returns all that Codex said."""
        opened = self._call("thread/resume", threadId=thread) if thread else self._call("thread/start")
        thread, settings = opened["thread"]["id"], {"mode": mode, "settings": {"model": opened["model"]}}
        for message in messages:
            if message == "/compact":
                self._call("thread/compact/start", threadId=thread)
            else:
                text = [{"type": "text", "text": message}]
                self._call("turn/start", threadId=thread, input=text, collaborationMode=settings)
            self._await(method="turn/completed")
        return self.output
