"""Runs checks in worker processes, and carries on when one fails, hangs or dies."""

import contextlib
import json
import os
import select
import signal
import subprocess
import sys
import tempfile
import time
from collections import deque
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import virtual

ROOT = Path(__file__).resolve().parents[2]


def environment(device, side, folder):
    inherited = virtual.environment() if (device, side) == ("virtual", "device") else os.environ
    paths = [ROOT, ROOT / "tests", *filter(None, inherited.get("PYTHONPATH", "").split(os.pathsep))]
    variables = inherited | {
        "PYTHONPATH": os.pathsep.join(map(os.path.abspath, paths)),
        # Compile caches start empty, and nothing is left in the user's.
        **dict.fromkeys(("TMPDIR", "XDG_CACHE_HOME", "TRITON_CACHE_DIR"), folder),
        "OMP_NUM_THREADS": "1",
        "TORCHINDUCTOR_COMPILE_THREADS": "1",
        "CUBLAS_WORKSPACE_CONFIG": ":4096:8",  # For deterministic matmuls.
        "HF_HUB_OFFLINE": "1",
    }
    variables.pop("AMPEXPLORE_ACCELERATOR_PATH", None)
    if side == "imitation" or device == "cpu":
        variables["CUDA_VISIBLE_DEVICES"] = ""  # Those who imitate have no GPU, and torch behaves otherwise with one.
    if side == "device" and device == "cpu":
        variables["AMPEXPLORE_ACCELERATOR_PATH"] = "1"
    return variables


class Worker:
    def __init__(self, device, side):
        self.side, self.fit = side, True
        self.folder = tempfile.TemporaryDirectory(prefix="ampexplore-gpu-", ignore_cleanup_errors=True)
        self.log = Path(self.folder.name, "log")
        with self.log.open("ab") as log:
            self.process = subprocess.Popen(
                [sys.executable, "-m", "gpu.worker", device, side],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=log,
                cwd=self.folder.name,
                env=environment(device, side, self.folder.name),
                start_new_session=True,
            )

    def ask(self, name, seconds):
        with contextlib.suppress(BrokenPipeError):
            os.write(self.process.stdin.fileno(), f"{name}\n".encode())
        if not select.select([self.process.stdout], [], [], seconds)[0]:
            return self._lost(f"no answer in {seconds:.0f} s")
        if not (line := self.process.stdout.readline().decode()).endswith("\n"):
            return self._lost(f"its process died with status {self.process.wait()}")
        # JSON has no inf or NaN.
        result, self.fit = json.loads(self._relative(line), parse_constant=str)
        return result

    def _lost(self, why):
        self.fit = False
        return {"status": "failed", "why": why, "log": self._relative(self.log.read_text(errors="replace")[-3000:])}

    def _relative(self, text):
        for folder in (self.folder.name, sys.prefix, ROOT):
            text = text.replace(f"{folder}{os.sep}", "")
        return text

    def kill(self):
        """With whatever it has started."""
        with contextlib.suppress(ProcessLookupError):
            os.killpg(self.process.pid, signal.SIGKILL)

    def close(self):
        self.kill()
        with self.process:
            self.folder.cleanup()


def run_all(jobs, device, processes, limit, deadline, done):
    """Calls `done(name, side, result)` for each `(name, check, side)`, also for those that the deadline cuts off."""
    waiting, workers = deque(jobs), {}

    def work(seat):
        try:
            while job := take():
                name, check, side = job
                start = time.monotonic()
                if start >= deadline:
                    done(name, side, {"status": "failed", "why": "the time was up before it started", "seconds": 0})
                    continue
                if seat in workers and workers[seat].side != side:
                    workers.pop(seat).close()
                if seat not in workers:
                    workers[seat] = Worker(device, side)
                result = workers[seat].ask(name, min(limit, deadline - start))
                if check.spoils or not workers[seat].fit:
                    workers.pop(seat).close()
                done(name, side, result | {"seconds": round(time.monotonic() - start, 2)})
        finally:
            if seat in workers:
                workers.pop(seat).close()

    def take():
        with contextlib.suppress(IndexError):
            return waiting.popleft()

    with ThreadPoolExecutor(processes) as pool:
        try:
            list(pool.map(work, range(processes)))
        finally:  # Ctrl-C does not reach the workers' sessions.
            waiting.clear()
            for worker in list(workers.values()):
                worker.kill()
