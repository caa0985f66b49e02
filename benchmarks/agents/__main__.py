"""Runs the days that are asked for, each in a network namespace of its own, and prints the tables."""

import argparse
import json
import os
import shutil
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from huggingface_hub import constants

import templates
from agents import contenders, report
from agents.drivers import DRIVERS
from agents.runs import PARTS, runs_of
from common import OUTPUT
from release import release_env

# Only loopback exists in there, so an agent can reach nothing but the server beside it.
_ISOLATED = ("unshare", "--map-root-user", "--net", "sh", "-c", 'ip link set lo up && exec env -i "$@"', "sh")


def _carry_out(run):
    shutil.rmtree(run.folder, ignore_errors=True)
    run.folder.mkdir(parents=True)
    settings = run._asdict() | {"release_env": release_env(), "folder": str(run.folder)}
    with tempfile.TemporaryDirectory() as home:
        variables = {"HOME": home, "PATH": "/usr/bin:/bin", "HF_HOME": constants.HF_HOME, "HF_HUB_OFFLINE": 1}
        variables |= {"PYTHONPATH": os.pathsep.join(map(os.path.abspath, ("tests", "benchmarks")))}
        assignments = [f"{name}={value}" for name, value in variables.items()]
        command = [*_ISOLATED, *assignments, sys.executable, "-m", "agents.day", json.dumps(settings)]
        done = subprocess.run(command, stderr=subprocess.PIPE, text=True)
    if done.returncode:
        (run.folder / "result.json").write_text(json.dumps({"failure": done.stderr[-2000:]}))
    print(f"{run.folder.name}: {run.result().get('failure', 'done')}", flush=True)


def main():
    parser = argparse.ArgumentParser(prog="make agents", description="The tables also show what earlier runs left.")
    parser.add_argument("--parts", nargs="*", choices=PARTS, default=PARTS)
    parser.add_argument("--agents", nargs="+", choices=DRIVERS, default=DRIVERS)
    parser.add_argument("--servers", nargs="+", choices=contenders.NAMES, default=contenders.NAMES)
    parser.add_argument("--jobs", type=int, default=2, help="days that run at once")
    flags = parser.parse_args()
    runs = [run for part in flags.parts for run in runs_of(part)]
    runs = [run for run in runs if run.agent in flags.agents and run.server in flags.servers]
    OUTPUT.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory() as folder:  # What must be downloaded or unpacked is, while there is a network.
        templates.save_tokenizer(Path(folder), "qwen3.5")
    release_env()
    with ThreadPoolExecutor(flags.jobs) as pool:
        list(pool.map(_carry_out, runs))
    report.print_tables()
    sys.exit(any("failure" in run.result() for run in runs if run.server == contenders.OURS))


main()
