"""Compares each tiny architecture's identity with the rows that it computes, from release to release.

It exits with 1 if two releases give one identity and other rows, if a function ran that the identity leaves out, or if
a stock model seems patched.
"""

import argparse
import collections
import importlib.metadata
import itertools
import json
import os
import subprocess
import sys
from pathlib import Path

LIBRARIES = ("mlx_lm", "mlx_vlm")


def _version_in(folder, library):
    """Returns the library's version in a folder of `pip install --target`, or None."""
    found = importlib.metadata.distributions(name=library, path=[str(folder)])
    return next((each.version for each in found), None)


def samples_of(library, folder, names):
    """Returns each architecture's sample by name, from the release in a folder; for None, from the installed one."""
    path = os.pathsep.join(str(each) for each in (folder, Path(__file__).parent.parent) if each)
    command = [sys.executable, "-m", "sweep.samples", library, *names]
    done = subprocess.run(command, env=os.environ | {"PYTHONPATH": path}, stdout=subprocess.PIPE, text=True, check=True)
    lines = (line for line in done.stdout.splitlines() if line.startswith('{"name"'))  # Some models print too.
    return {each["name"]: each for each in map(json.loads, lines)}


def _run_on_both(old, new):
    return [name for name in new if "rows" in new[name] and "rows" in old.get(name, {})]


def stale_hits(old, new):
    """Returns the architectures whose identity is the same on two releases, and whose rows are not."""
    same = (name for name in _run_on_both(old, new) if old[name]["identity"] == new[name]["identity"])
    return [name for name in same if old[name]["rows"] != new[name]["rows"]]


def _report_upgrade(title, old, new):
    both = _run_on_both(old, new)
    cold = [name for name in both if old[name]["identity"] != new[name]["identity"]]
    other_rows = [name for name in cold if old[name]["rows"] != new[name]["rows"]]
    warm = len(both) - len(cold)
    print(f"\n{title}: {warm} of {len(both)} stay warm ({warm / max(len(both), 1):.0%})")
    print(f"  Of the {len(cold)} that start cold, {len(other_rows)} compute other rows here: {' '.join(other_rows)}")
    causes = collections.Counter(
        part
        for name in cold
        for part, digest in new[name]["parts"].items()
        if old[name]["parts"].get(part, digest) != digest
    )
    for part, count in causes.most_common(5):
        print(f"  {count:4}  {part}")


def _compare(library, folders, names):
    """Prints how a library's releases compare, and returns the failures."""
    releases = {version: folder for folder in folders if (version := _version_in(folder, library))}
    if not releases:
        return []
    releases[importlib.metadata.version(library)] = None
    samples, failures = {}, []
    for version, folder in releases.items():
        samples[version] = found = samples_of(library, folder, names)
        broken = [name for name, each in found.items() if "error" in each]
        print(f"{library} {version}: {len(found) - len(broken)} ran; these did not: {' '.join(broken)}", flush=True)
        for name, each in found.items():
            if each.get("missed"):
                failures.append(f"{library}.{name} ran {', '.join(each['missed'])} on {version}, which is not counted")
            if each.get("patch") and folder is None:
                failures.append(
                    f"{library}.{name} seems patched, and so would lose what 0.2.0.dev0 stored: {each['patch']}"
                )
    for old, new in itertools.pairwise(samples):
        _report_upgrade(f"{library} {old} to {new}", samples[old], samples[new])
    for old, new in itertools.combinations(samples, 2):
        for name in stale_hits(samples[old], samples[new]):
            failures.append(f"{library}.{name} has one identity and other rows on {old} and {new}")
    return failures


def main():
    parser = argparse.ArgumentParser(prog="python -m sweep.upgrades", description=__doc__)
    parser.add_argument("folders", nargs="+", type=Path, help="each with an earlier release, oldest first")
    parser.add_argument("--only", nargs="+", default=[], metavar="NAME", help="architectures, such as llama")
    arguments = parser.parse_args()
    if empty := [each for each in arguments.folders if not any(_version_in(each, name) for name in LIBRARIES)]:
        parser.error(f"{empty[0]} has neither mlx-lm nor mlx-vlm")
    failures = [each for library in LIBRARIES for each in _compare(library, arguments.folders, arguments.only)]
    for failure in failures:
        print(f"FAILED: {failure}")
    return int(bool(failures))


if __name__ == "__main__":
    sys.exit(main())
