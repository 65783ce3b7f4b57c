import importlib
import pkgutil
import platform
import sys
from pathlib import Path

import torch

from ampexplore import progress

found = {}
for module in pkgutil.iter_modules([str(Path(__file__).parent)]):
    if module.name != "__main__":
        found |= getattr(importlib.import_module(f"benchmarks.{module.name}"), "BENCHMARKS", {})
if unknown := [name for name in sys.argv[1:] if name not in found]:
    sys.exit(f"There is no benchmark {unknown[0]!r}. Choose among {', '.join(found)}.")

print(f"torch {torch.__version__}, Python {platform.python_version()}, {torch.get_num_threads()} threads")
for name in sys.argv[1:] or found:
    with progress.sent_to(lambda _: None):
        print(f"{name}: {found[name]()}", flush=True)
