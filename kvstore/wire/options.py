"""The daemon's options: flags over KVSTORE_* variables over the TOML file over the defaults.

They live here since `kvstore-cli service install` checks the same flags.
"""

import difflib
import os
import re
import tomllib
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Final, Literal, TypeVar

import click

from kvstore.wire import addresses
from kvstore.wire.addresses import Address, TcpAddress, parse_address
from kvstore.wire.errors import InvalidInput
from kvstore.wire.text import parse_size

F = TypeVar("F", bound=Callable[..., Any])

NO_KEY: Final = "none"
KeyOption = Path | Literal["none"] | None
"""A key file; no encryption; or the default, which goes by what the prefix has."""

_MAX_CONFIG_BYTES = 1 << 20
_LOG_LEVELS = ("debug", "info", "warning", "error")


@dataclass(frozen=True)
class Options:
    """Gives the daemon's settings, parsed. None leaves the choice to the daemon, or turns the feature off."""

    budget: int | None
    dir: Path
    disk_budget: int | None
    daily_write_cap: int | None
    listen: tuple[Address, ...]
    token_file: Path | None
    tls_cert: Path | None
    tls_key: Path | None
    shared: str | None
    shared_key: KeyOption
    credentials: Path | None
    metrics: TcpAddress | None
    log_level: str
    log_file: Path | None
    config_folder: Path
    """Not an option: where the config file is, or would be."""


def _path(text: str) -> Path:
    if not text.strip():
        raise InvalidInput("the path is empty")
    return Path(os.path.abspath(os.path.expanduser(text)))


def _shared_key(text: str) -> KeyOption:
    if re.fullmatch("[0-9a-fA-F]{64}", text.strip()):
        raise InvalidInput("give the path of the key's file, not the key")
    return NO_KEY if text.strip().lower() == NO_KEY else _path(text)


def _metrics(text: str) -> Address:
    address = parse_address(text if ":" in text else f"127.0.0.1:{text.strip()}")
    if not isinstance(address, TcpAddress):
        raise InvalidInput(f"{text!r} is not PORT or HOST:PORT")
    return address


def _log_level(text: str) -> str:
    if text.strip().lower() not in _LOG_LEVELS:
        raise InvalidInput(f"{text!r} is not one of {', '.join(_LOG_LEVELS)}")
    return text.strip().lower()


# The parser, the placeholder and the help of each field of Options.
_SPECS: dict[str, tuple[Callable[[str], Any], str, str]] = {
    "budget": (parse_size, "SIZE", "RAM for blocks, such as 28G. Default: a quarter of the machine's."),
    "dir": (_path, "PATH", "The store's directory. Default: the user's cache directory."),
    "disk_budget": (
        parse_size,
        "SIZE",
        "SSD space; 0 for RAM only. Default: a third of what is free or the store's, up to 200G.",
    ),
    "daily_write_cap": (parse_size, "SIZE", "The most to write to the SSD in a day. Default: no cap."),
    "listen": (
        parse_address,
        "ADDRESS",
        "unix:PATH or HOST:PORT; may be repeated. Default: a private socket.",
    ),
    "token_file": (_path, "PATH", "Holds the secret that TCP clients must give. Or set $KVSTORE_TOKEN."),
    "tls_cert": (_path, "PATH", "The certificate chain for TCP, in PEM. Required beyond loopback."),
    "tls_key": (_path, "PATH", "Its private key."),
    "shared": (str.strip, "URL", "s3://bucket/prefix: a third tier, configured by the AWS_* variables."),
    "shared_key": (
        _shared_key,
        "FILE|none",
        "The key that encrypts the shared tier. Default: a file beside the config file, which the first daemon makes.",
    ),
    "credentials": (_path, "PATH", "A private TOML file of AWS_* variables, for a daemon that has no shell."),
    "metrics": (_metrics, "[HOST:]PORT", "Serve Prometheus metrics, on loopback unless a host is given."),
    "log_level": (_log_level, "LEVEL", "debug, info, warning or error. Default: info."),
    "log_file": (_path, "PATH", "Log there, and keep the last 1 to 2 MiB. Default: standard error."),
}
NAMES = (*_SPECS, "config")


def is_path(name: str, text: str) -> bool:
    """Returns True if the text, as that option's value, names a file or a folder."""
    if name == "shared_key":
        return isinstance(_shared_key(text), Path)
    return name == "config" or _SPECS[name][0] is _path


def flag(name: str) -> str:
    """Returns the flag for an option's name, such as `--disk-budget` for `disk_budget`."""
    return "--" + name.replace("_", "-")


def daemon_flags(command: F) -> F:
    """Adds every flag to a click command, as text."""
    for name, (_, placeholder, text) in reversed(_SPECS.items()):
        command = click.option(flag(name), metavar=placeholder, help=text, multiple=name == "listen")(command)
    text = "A TOML file of these options. Default: kvstored.toml in the user's config directory."
    return click.option("--config", metavar="PATH", help=text)(command)


def _read_config(path: Path) -> dict[str, Any]:
    try:
        with path.open(encoding="utf-8-sig") as file:
            content = file.read(_MAX_CONFIG_BYTES + 1)
        if len(content) > _MAX_CONFIG_BYTES:
            raise InvalidInput(f"{path} is larger than 1 MiB")
        table = tomllib.loads(content)
    except OSError as error:
        raise InvalidInput(f"cannot read {path}: {error.strerror}") from error
    except UnicodeDecodeError:
        raise InvalidInput(f"{path} is not UTF-8 text; save it as UTF-8") from None
    except (tomllib.TOMLDecodeError, RecursionError) as error:
        raise InvalidInput(f'{path} is not valid TOML: {error}. Each line must look like: budget = "28G"') from None
    values: dict[str, Any] = {}
    for key, value in table.items():
        name = key.replace("-", "_")
        if name not in _SPECS:
            nearest = difflib.get_close_matches(name.lower(), _SPECS, 1, 0.4)
            advice = f"did you mean {nearest[0]!r}?" if nearest else f"the keys are {', '.join(_SPECS)}"
            raise InvalidInput(f"{path} has the unknown key {key!r}; {advice}")
        items = value if name == "listen" and isinstance(value, list) else [value]
        if name in values or not all(type(item) in (str, int) for item in items):
            raise InvalidInput(f"{key!r} in {path} must be given once, as text in quotes")
        texts = [str(item) for item in items if str(item).strip()]  # Like an empty variable, "" is unset.
        # A relative path starts from the file's folder, wherever the daemon is started.
        values[name] = [str(path.parent / os.path.expanduser(t)) if is_path(name, t) else t for t in texts]
    return values


def resolve(flags: Mapping[str, Any], environment: Mapping[str, str] = os.environ) -> Options:
    """Merges the flags, the variables, the TOML file and the defaults. Raises InvalidInput, naming the source."""
    named = flags.get("config") or environment.get("KVSTORE_CONFIG")
    path = _path(named) if named else addresses.default_config_file()
    from_file = _read_config(path) if named or path.exists() else {}
    values: dict[str, Any] = {}
    for name in _SPECS:
        variable, given = f"KVSTORE_{name.upper()}", flags.get(name)
        if given not in (None, ()):
            source, texts = flag(name), list(given) if name == "listen" else [given]
        elif text := environment.get(variable, "").strip():
            source, texts = f"${variable}", text.split(",") if name == "listen" else [text]
        else:
            source, texts = f"{name} in {path}", from_file.get(name, [])
        try:
            parsed = [_SPECS[name][0](text) for text in texts]
        except InvalidInput as error:
            raise InvalidInput(f"{source}: {error}") from None
        values[name] = tuple(dict.fromkeys(parsed)) if name == "listen" else next(iter(parsed), None)
    values["listen"] = values["listen"] or (parse_address(addresses.default_address()),)
    values["dir"] = values["dir"] or addresses.default_directory()
    values["log_level"] = values["log_level"] or "info"
    config_file = path if path.is_file() else addresses.default_config_file()  # It may be /dev/null.
    return Options(**values, config_folder=config_file.parent)
