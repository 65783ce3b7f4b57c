"""Checks ampexplore on a device, and writes one file of evidence."""

import argparse
import json
import os
import signal
import sys
import threading
import time
import traceback
import warnings
from pathlib import Path

import virtual

from . import evidence
from .checks import checks_of
from .lacking import lacking_for
from .runner import run_all

GROUPS = ("stack", "native", "probes", "cases", "operators", "costs")  # Those with the longest checks start first.
SHARED_TIME = 0.65  # The rest is kept for the checks that run alone.


def parse():
    parser = argparse.ArgumentParser(prog="make gpu", description=__doc__)
    add = parser.add_argument
    add("only", nargs="*", help=f"groups ({', '.join(GROUPS)}), or how the names of checks begin")
    add("--device", choices=("cuda", "virtual", "cpu"), default="cuda", help="the last two need no GPU")
    add("--out", type=Path, default=Path("gpu-evidence.json"))
    add("--against", type=Path, help="run only the imitation, and take the device's results from this evidence")
    add("--jobs", type=int, default=min(16, os.cpu_count() or 1), help="worker processes")
    add("--seconds", type=float, default=460, help="the limit for the whole run")
    add("--limit", type=float, default=150, help="the limit for one check, in seconds")
    options = parser.parse_args()
    if min(options.jobs, options.seconds, options.limit) <= 0:
        parser.error("--jobs, --seconds and --limit must be positive")
    if options.out.is_dir() or not os.access(options.out.parent, os.W_OK):
        parser.error(f"cannot write {options.out}")
    options.recorded = None
    if options.against:
        if options.against.resolve() == options.out.resolve():
            parser.error(f"{options.against} would be overwritten: name another file with --out")
        try:
            earlier = json.loads(options.against.read_text())
            options.device, options.recorded = earlier["device"]["type"], earlier["results"]
        except (OSError, ValueError, LookupError, TypeError) as error:
            parser.error(f"{options.against} is no file of evidence: {error!r}")
    elif options.device == "virtual" and not virtual.available():
        parser.error("the virtual GPU needs a CPU build of torch, and g++")
    elif options.device == "cuda":
        import torch

        if not torch.cuda.is_available():
            parser.error(f"torch {torch.__version__} sees no CUDA device. `make gpu DEVICE=virtual` runs without one")
    return parser, options


def select(parser, options, results):
    """The checks to run, by name. A group that cannot be listed is a failure among the results."""
    wanted, chosen = options.only or GROUPS, {}
    for start in wanted:
        group = start.partition(".")[0]
        if not Path(__file__).with_name(f"{group}.py").exists():
            parser.error(f"there is no group {group!r}. Choose among {', '.join(GROUPS)}")
        try:
            found = {name: check for name, check in checks_of(group, options.device).items() if name.startswith(start)}
        except Exception as error:
            results[group] = {"status": "failed", "why": repr(error), "log": traceback.format_exc(-3), "seconds": 0}
            continue
        if not found:
            parser.error(f"no check's name begins with {start!r}")
        chosen |= found
    if options.recorded is not None:
        chosen = {n: check for n, check in chosen.items() if check.compared and "device" in options.recorded.get(n, ())}
        if not chosen:
            parser.error(f"{options.against} holds none of these comparisons")
    return chosen


def main():
    start = time.monotonic()
    warnings.simplefilter("ignore")
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    parser, options = parse()
    results, lock = {}, threading.Lock()
    chosen = select(parser, options, results)
    head = evidence.machine("cpu" if options.against else options.device) | {"only": options.only}
    sides = {name: {} for name in chosen}
    if options.against:
        head["against"] = options.against.name
        for name in chosen:
            sides[name]["device"] = {"status": "passed", "found": options.recorded[name]["device"], "seconds": 0}
    print(f"{len(chosen)} checks on {head['device']['name']}, in {options.jobs} processes", flush=True)

    def done(name, side, result):
        with lock:
            sides[name][side] = result
            if len(sides[name]) == 1 + chosen[name].compared:
                entry = results[name] = evidence.verdict(chosen[name], **sides[name])
                if entry["status"] == "failed":
                    print(f"FAILED {name}: {entry['why'].splitlines()[0][:200]}", flush=True)

    for name in chosen if options.device == "virtual" else ():
        if what := lacking_for(name):
            results[name] = {"status": "skipped", "why": f"the virtual GPU lacks {what}", "seconds": 0}
    possible = {name: check for name, check in chosen.items() if name not in results}
    jobs = [(name, check, "device") for name, check in possible.items() if not sides[name]]
    jobs += [(name, check, "imitation") for name, check in possible.items() if check.compared]
    alone = [job for job in jobs if job[1].alone]
    shared = [job for job in jobs if not job[1].alone]
    try:
        shared_seconds = options.seconds * (SHARED_TIME if alone else 1)
        run_all(shared, options.device, options.jobs, options.limit, start + shared_seconds, done)
        run_all(alone, options.device, 1, options.limit, start + options.seconds, done)
    except KeyboardInterrupt:
        for name in chosen.keys() - results.keys():
            results[name] = {"status": "failed", "why": "the run was interrupted", "seconds": 0}
    counts, seconds = evidence.counts(results), round(time.monotonic() - start)
    evidence.write(options.out, head | {"seconds": seconds, "counts": counts}, results)
    for name, entry in results.items():
        if name not in chosen:
            print(f"FAILED {name}: {entry['why']}")
        elif chosen[name].alone and "device" in entry:
            print(f"{name}: {entry['device']}")
    print(", ".join(f"{count} {status}" for status, count in counts.items()), f"in {seconds} s. See {options.out}.")
    return 1 if counts["failed"] else 0


if __name__ == "__main__":
    sys.exit(main())
