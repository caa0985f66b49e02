"""Runs the sweep, prints a summary, and exits with 1 if a case fails."""

import argparse
import collections
import sys
import time

from harness import Daemon
from sweep.architectures import MLX_VLM, discover
from sweep.checks import Verdict, check_architecture, without_compiling


def _chosen():
    parser = argparse.ArgumentParser(prog="python -m sweep", description=__doc__)
    parser.add_argument("names", nargs="*", metavar="NAME", help="such as phi3, mlx_vlm.phi3 or mlx_lm; default: all")
    parser.add_argument("--only", choices=("steps", "serving"), help="one of its two parts; default: both")
    arguments = parser.parse_args()
    names, found = set(arguments.names), discover()
    answers_to = {each: {each.library, each.name, str(each)} for each in found}
    if unknown := names.difference(*answers_to.values()):
        parser.error(f"there is no architecture named {', '.join(sorted(unknown))}")
    return [each for each in found if not names or names & answers_to[each]], arguments.only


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


def _print_serving(served):
    run = [each for each in served if each.sharing]
    unbatched = [(each.sharing.value, each.case) for each in run if each.sharing.value != "batched"]
    _print_groups("Served without batches", unbatched)
    _print_groups("Served, and not stored in full", [(each.unstored, each.case) for each in run if each.unstored])
    _print_groups("FAILED under the scheduler", [(each.problem, each.case) for each in served if each.problem])
    print(f"\nmlx_vlm under the scheduler: {len(run)} architectures")
    for sharing, count in collections.Counter(each.sharing.value for each in run).most_common():
        print(f"  {count:4}  {sharing}")
    print(f"  {sum(bool(each.unstored) for each in run):4}  of these are not stored in full")


def main():
    (architectures, only), outcomes, served, started = _chosen(), [], [], time.monotonic()
    with Daemon() as daemon, without_compiling():
        client = daemon.client()
        for number, architecture in enumerate(architectures, 1):
            # The name comes first, since a model that writes out of bounds takes the process down.
            print(f"[{number}/{len(architectures)}] {architecture}", file=sys.stderr, flush=True)
            if only != "serving":
                outcomes += check_architecture(architecture, client)
            if only != "steps" and architecture.library == MLX_VLM:
                from sweep.serving import check_serving  # It imports mlx-vlm, which may not be installed.

                served.append(check_serving(architecture, client))
    _print_summary(outcomes)
    if served:
        _print_serving(served)
    print(f"\nThe sweep took {time.monotonic() - started:.0f} s.")
    return int(any(each.verdict is Verdict.FAILED for each in outcomes) or any(each.problem for each in served))


if __name__ == "__main__":
    sys.exit(main())
