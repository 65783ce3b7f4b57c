import platform
import sys

import torch

from . import overhead

BENCHMARKS = {"per_op": overhead.per_op, "full_size": overhead.full_size}

print(f"torch {torch.__version__}, Python {platform.python_version()}, {torch.get_num_threads()} threads")
for name in sys.argv[1:] or BENCHMARKS:
    print(f"{name}: {BENCHMARKS[name]()}", flush=True)
