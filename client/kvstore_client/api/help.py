"""An engine's own --help, corrected where our server differs."""

import argparse
from collections.abc import Mapping
from types import SimpleNamespace
from typing import Any


def reword_help(module: Any, engine: str, texts: Mapping[str, str]) -> None:
    """For the module whose `main` builds the parser. `texts` go by each flag's `dest`."""

    class Parser(argparse.ArgumentParser):
        def add_argument(self, *arguments: Any, **options: Any) -> argparse.Action:
            action = super().add_argument(*arguments, **options)
            action.help = texts.get(action.dest, action.help)
            return action

        def format_help(self) -> str:
            self.usage, self.description = argparse.SUPPRESS, f"These come from {engine}'s server."
            return super().format_help()

    module.argparse = SimpleNamespace(**vars(argparse) | {"ArgumentParser": Parser})
