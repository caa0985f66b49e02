"""Starts and stops the daemon."""

import logging
import os
import resource
import signal
import sys
from contextlib import ExitStack, suppress
from typing import Any

import click

from kvstore.wire import credentials
from kvstore.wire.errors import KVStoreError
from kvstore.wire.options import Options, daemon_flags, resolve
from kvstore.wire.text import format_size, printable
from kvstored import logs

log = logging.getLogger("kvstored")

_STOP_SIGNALS = {signal.SIGTERM, signal.SIGINT}
if signal.getsignal(signal.SIGHUP) != signal.SIG_IGN:  # As it is under nohup.
    _STOP_SIGNALS.add(signal.SIGHUP)
_WANTED_DESCRIPTORS = 10240  # The most that macOS grants without ceremony.


def _prepare_process(options: Options) -> None:
    os.umask(0o077)  # The store holds prompts.
    logs.set_up(options.log_level, options.log_file)
    if options.credentials:
        os.environ |= credentials.read(options.credentials)
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    with suppress(ValueError, OSError):
        resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, min(hard, _WANTED_DESCRIPTORS)), hard))
    # Before any thread starts, so that the signals wait for the main one.
    signal.pthread_sigmask(signal.SIG_BLOCK, _STOP_SIGNALS)
    os.environ.setdefault("GRPC_VERBOSITY", "NONE")


def _serve(options: Options, is_watched: bool) -> int:
    """Runs the daemon until a signal stops it, and returns the exit status."""
    # Imported here so that --help and a mistyped option answer at once.
    from kvstore.engine.store import Config, Store
    from kvstore.ram.memory import share_one_heap
    from kvstore.shared.prefix import SharedConfig
    from kvstored.listeners import Listeners
    from kvstored.service import stats_reader

    share_one_heap()
    lost: list[str | None] = []
    shared = SharedConfig(options.shared, options.config_folder, options.shared_key) if options.shared else None
    with ExitStack() as stack:
        listeners = Listeners(options, stack)
        store = Store(Config(options.dir, options.budget, options.disk_budget, options.daily_write_cap, shared))
        stack.callback(lambda: lost.append(store.close()))
        if options.metrics:
            from kvstored.metrics import serve_metrics

            serve_metrics(stats_reader(store), options.metrics)
        stack.callback(listeners.stop)
        listeners.sign(restart_with=sys.argv[1:] if is_watched else None)
        listeners.start(store)
        ssd = store.tiers.ssd
        log.info(
            "listening on %s with %s of RAM and %s",
            ", ".join(map(str, options.listen)),
            format_size(store.ram.usage().budget_bytes),
            f"{format_size(ssd.budget_bytes)} of SSD in {options.dir}" if ssd else "no SSD tier",
        )
        signal.sigwait(_STOP_SIGNALS)
        listeners.sign(restart_with=None)
    if lost[0]:
        log.error("stopped, and not all is durable: %s", lost[0])
        return 1
    log.info("stopped")
    return 0


@click.command(context_settings={"help_option_names": ["-h", "--help"]})
@daemon_flags
@click.option("--watched", is_flag=True, hidden=True, help="A running `serve` starts another if this one crashes.")
@click.version_option(package_name="mlx-kvstore")
def main(watched: bool, **flags: Any) -> None:
    """Keep MLX prompt caches in RAM and on SSD, for every worker on this machine.

    Each option can also be given as a variable, such as KVSTORE_DISK_BUDGET.
    """
    try:
        options = resolve(flags)
        _prepare_process(options)
        status = _serve(options, watched)
    except (KVStoreError, OSError) as error:
        sys.exit(f"kvstored: {printable(str(error))}")
    # A thread that waits on a dead bucket or a paused client must not hold up the exit.
    logging.shutdown()
    os._exit(status)
