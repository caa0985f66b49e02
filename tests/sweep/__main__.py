"""Runs the sweep, prints a summary, and exits with 1 if a case fails."""

import argparse
import collections
import sys
import time

from harness import Daemon
from sweep.architectures import discover
from sweep.checks import Verdict, check_architecture, without_compiling


def _chosen():
    parser = argparse.ArgumentParser(prog="python -m sweep", description=__doc__)
    parser.add_argument("names", nargs="*", metavar="NAME", help="such as phi3, mlx_vlm.phi3 or mlx_lm; default: all")
    names, found = set(parser.parse_args().names), discover()
    answers_to = {each: {each.library, each.name, str(each)} for each in found}
    if unknown := names.difference(*answers_to.values()):
        parser.error(f"there is no architecture named {', '.join(sorted(unknown))}")
    return [each for each in found if not names or names & answers_to[each]]


def _print_groups(title, pairs):
    groups = collections.defaultdict(list)
    for key, case in pairs:
        groups[key].append(case)
    if groups:
        print(f"\n{title}")
    for key, cases in sorted(groups.items()):
        print(f"  {key}: {' '.join(cases)}")


def _print_summary(outcomes):
    for verdict in (Verdict.EXCLUDED, Verdict.ONE_PIECE, Verdict.RULED):
        pairs = [(each.detail or "cases", each.case) for each in outcomes if each.verdict is verdict]
        _print_groups(verdict.value[0].upper() + verdict.value[1:], pairs)
    refused = [(each.refusal, each.case) for each in outcomes if each.refusal]
    _print_groups("Resumed from a live cache, since the store refused it", refused)
    _print_groups("FAILED", [(each.detail, each.case) for each in outcomes if each.verdict is Verdict.FAILED])
    for library in sorted({each.case.partition(".")[0] for each in outcomes}):
        its_own = [each for each in outcomes if each.case.startswith(library)]
        usual = collections.Counter(each.verdict for each in its_own if ":" not in each.case)
        variants = collections.Counter(each.verdict for each in its_own if ":" in each.case)
        print(f"\n{library}: {usual.total()} architectures, {variants.total()} variants")
        for verdict in Verdict:
            print(f"  {usual[verdict]:4} {variants[verdict]:4}  {verdict.value}")


def main():
    architectures, outcomes, started = _chosen(), [], time.monotonic()
    with Daemon() as daemon, without_compiling():
        client = daemon.client()
        for number, architecture in enumerate(architectures, 1):
            # The name comes first, since a model that writes out of bounds takes the process down.
            print(f"[{number}/{len(architectures)}] {architecture}", file=sys.stderr, flush=True)
            outcomes += check_architecture(architecture, client)
    _print_summary(outcomes)
    print(f"\nThe sweep took {time.monotonic() - started:.0f} s.")
    return int(any(each.verdict is Verdict.FAILED for each in outcomes))


if __name__ == "__main__":
    sys.exit(main())
