"""Starts a real job of two gloo processes on loopback."""

import os
import socket
import subprocess
import sys


def torchrun(folder, *words):
    with socket.socket() as free:
        free.bind(("127.0.0.1", 0))
        port = free.getsockname()[1]
    launch = f"-m torch.distributed.run --nproc-per-node 2 --master-addr 127.0.0.1 --master-port {port}".split()
    env = os.environ | {"GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo"}
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
    with subprocess.Popen([sys.executable, *launch, *map(str, words)], cwd=folder, env=env, **pipes) as job:
        try:
            output = job.communicate(timeout=400)[0]
        finally:
            job.terminate()  # The launcher then ends its ranks.
    assert job.returncode == 0, output
    return output
