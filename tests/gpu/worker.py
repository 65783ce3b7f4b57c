"""A process that runs one side's checks: it reads a name from each line of stdin, and answers with a line of JSON."""

import faulthandler
import json
import os
import sys
import traceback
import warnings

from .checks import Miss, Side, Skip, checks_of


def outcome(name, side):
    try:
        check = checks_of(name.partition(".")[0], side.target)[name]
        if torch := sys.modules.get("torch"):
            torch.manual_seed(0)
        return {"status": "passed", "found": check.run(side)}
    except Skip as reason:
        return {"status": "skipped", "why": str(reason)}
    except Miss as miss:
        return {"status": "failed", "why": str(miss), "found": miss.found}
    except Exception as error:
        why = f"{type(error).__name__}: {error}"[:1000]
        return {"status": "failed", "why": why, "log": traceback.format_exc(-6)[-3000:]}


def device_answers():
    """A device-side assert ends the CUDA context for the rest of the process."""
    torch = sys.modules.get("torch")
    try:
        if torch and torch.cuda.is_initialized():
            torch.cuda.synchronize()
    except RuntimeError:
        return False
    return True


def serve(side):
    # Checks and kernels print, so the answers get a descriptor of their own.
    answers = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)
    faulthandler.enable()
    warnings.simplefilter("ignore")
    for line in sys.stdin:
        result = outcome(line.strip(), side)
        print(json.dumps([result, device_answers()], default=str), file=answers, flush=True)


if __name__ == "__main__":
    serve(Side(sys.argv[1], sys.argv[2] == "imitation"))
