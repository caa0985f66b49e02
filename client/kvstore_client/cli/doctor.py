"""doctor: checks this machine, and prints a report for a bug."""

import json
import signal
import sys
import textwrap
from pathlib import Path

import click

from kvstore.wire.text import printable
from kvstore_client.cli.common import json_option, new_client


@click.command()
@json_option
def doctor(as_json: bool) -> None:
    """Check that the store works on this machine. Exits 1 if it does not.

    It uses a private daemon and downloads nothing. The report holds no secret and no prompt.
    """
    from kvstore_client.doctor.examination import examine

    signal.signal(signal.SIGTERM, signal.default_int_handler)
    home, findings = str(Path.home()), []
    for finding in examine(new_client()):
        detail = finding.detail.replace(home, "~") if len(home) > 1 else finding.detail  # It has the user's name.
        findings.append(finding._replace(detail=detail))
        if not as_json:
            label = f"{finding.verdict:5} {finding.name:17} "
            click.echo(textwrap.fill(printable(detail), 80, initial_indent=label, subsequent_indent=" " * len(label)))
    failed = sum(finding.verdict == "FAIL" for finding in findings)
    if as_json:
        click.echo(json.dumps({"ok": not failed, "checks": [finding._asdict() for finding in findings]}, indent=2))
    else:
        click.echo(f"\n{failed} of {len(findings)} checks failed." if failed else "\nThe store works on this machine.")
    sys.exit(1 if failed else 0)
