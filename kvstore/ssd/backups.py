"""Keeps the store out of Time Machine, whose copies of its prompts no eviction would reach."""

import logging
import shutil
import subprocess
import threading
from pathlib import Path

log = logging.getLogger(__name__)

_TIMEOUT_SECONDS = 120


def exclude(folder: Path) -> None:
    """Marks a folder as one that is not backed up, on a machine that has Time Machine.

    The mark stays with the folder. It is set in the background, since `tmutil` can take seconds.
    """
    if tmutil := shutil.which("tmutil"):
        threading.Thread(target=_exclude, args=(tmutil, folder.resolve()), name="kvstore-tmutil", daemon=True).start()


def _exclude(tmutil: str, folder: Path) -> None:
    try:
        subprocess.run([tmutil, "addexclusion", folder], capture_output=True, check=True, timeout=_TIMEOUT_SECONDS)
    except (OSError, subprocess.SubprocessError) as error:
        log.warning("Time Machine may copy the prompts in %s; exclude it in its settings (%s)", folder, error)
