"""The file that a run leaves: where it ran, and each check's result."""

import importlib.metadata
import json
import os
import platform
import subprocess
from collections import Counter
from datetime import datetime, timezone

from .checks import differences
from .runner import ROOT

PACKAGES = ("torch", "triton", "transformers", "accelerate", "numpy", "pandas")
STATUSES = ("passed", "failed", "skipped")


def _output(*command):
    try:
        return subprocess.check_output(command, cwd=ROOT, text=True, stderr=subprocess.DEVNULL, timeout=20).strip()
    except (OSError, subprocess.SubprocessError):
        return None


def _version(package):
    try:
        return importlib.metadata.version(package)
    except importlib.metadata.PackageNotFoundError:
        return None


def machine(device):
    about = {"type": device, "name": platform.machine(), "cores": os.cpu_count()}
    versions = {"python": platform.python_version(), **{package: _version(package) for package in PACKAGES}}
    if device == "virtual":
        about["name"] = "the virtual GPU, whose kernels are the CPU's"
    if device == "cuda":
        import torch

        gpu = torch.cuda.get_device_properties(0)
        about |= {"name": gpu.name, "capability": f"{gpu.major}.{gpu.minor}", "bytes": gpu.total_memory}
        driver = _output("nvidia-smi", "--query-gpu=driver_version", "--format=csv,noheader", "--id=0")
        versions |= {"cuda": torch.version.cuda, "cudnn": torch.backends.cudnn.version(), "driver": driver}
    changes = _output("git", "status", "--porcelain", "--untracked-files=no")
    return {
        "date": datetime.now(timezone.utc).isoformat(timespec="seconds"),
        "commit": _output("git", "rev-parse", "HEAD"),
        "uncommitted_changes": None if changes is None else bool(changes),
        "device": about,
        "versions": versions,
    }


def verdict(check, device, imitation=None):
    """A check's entry, from the result of each side."""
    entry = {key: value for key, value in device.items() if key != "found"}
    if device.get("found") is not None:
        entry["device"] = device["found"]
    if not check.compared or device["status"] != "passed":
        return entry
    entry["seconds"] = round(device["seconds"] + imitation["seconds"], 2)
    if imitation["status"] != "passed":
        return entry | imitation | {"why": f"imitated: {imitation['why']}", "seconds": entry["seconds"]}
    real, imitated = device["found"], imitation["found"]
    if real.get("given") != imitated.get("given"):
        return entry | {"status": "skipped", "why": "the two sides were given different inputs"}
    if differing := list(differences(real, imitated, check.tolerance)):
        return entry | {"status": "failed", "why": "\n".join(differing), "imitation": imitated}
    return entry


def counts(results):
    found = Counter(result["status"] for result in results.values())
    return {status: found[status] for status in STATUSES}


def write(path, head, results):
    """A line for each result, so that two files can be compared with `diff`."""
    lines = [f"{json.dumps(key)}: {json.dumps(value)}" for key, value in head.items()]
    rows = ",\n".join(f" {json.dumps(name)}: {json.dumps(results[name])}" for name in sorted(results))
    path.write_text("{\n" + ",\n".join([*lines, f'"results": {{\n{rows}\n}}']) + "\n}\n")
