"""Real training libraries, each healthy and with a planted fault. docs/tasks/training.md has a row for each."""

import json
import linecache
import os
import subprocess
import sys

import pytest
from helpers import TESTS
from jobs import torchrun

pytestmark = pytest.mark.slow

SCRIPTS = TESTS / "scripts" / "libraries"
OFFLINE = {"HF_HUB_OFFLINE": "1", "HF_HUB_DISABLE_TELEMETRY": "1", "GLOO_SOCKET_IFNAME": "lo"}
# The rules, the script and its arguments; the ranks; and whether a step can run again.
STACKS = {
    "TRL's SFT": ("cuda with_trl.py sft", 1, True),
    "TRL's DPO": ("cuda with_trl.py dpo", 1, True),
    "diffusers": ("cpu with_diffusers.py", 1, True),
    "sentence-transformers": ("cuda with_sentence_transformers.py", 1, True),
    "Lightning with DDP": ("cpu with_lightning.py 1", 2, True),
    "DeepSpeed 0": ("cpu with_deepspeed.py 0", 1, False),
    "DeepSpeed 2": ("cpu with_deepspeed.py 2", 1, False),
    "DeepSpeed 2 in bfloat16": ("cpu with_deepspeed.py 2 bf16", 1, False),
    "DeepSpeed 3": ("cpu with_deepspeed.py 3", 1, False),
    "FSDP1": ("cpu with_fsdp.py 1", 2, False),
    "FSDP2": ("cpu with_fsdp.py 2", 2, True),
}


def python(folder, *words):
    done = subprocess.run(
        [sys.executable, *map(str, words)], cwd=folder, env=os.environ | OFFLINE, capture_output=True, text=True
    )
    assert done.returncode in (0, 1) and "Traceback" not in done.stderr, done.stderr[-4000:]
    return done


def alarms(said):
    return [finding for finding in said["findings"] if finding["severity"] != "note"]


def blamed(said):
    first = alarms(said)[0]
    return linecache.getline(first["user_file"] or first["file"], first["user_line"] or first["line"])


@pytest.mark.parametrize("stack", STACKS)
def test_a_healthy_run_is_left_alone_and_a_faulty_one_gets_its_line(stack, tmp_path):
    words, ranks, can_run_again = STACKS[stack]
    rules, script, *arguments = words.split()
    (python if ranks == 1 else torchrun)(tmp_path, SCRIPTS / "in_turn.py", rules, SCRIPTS / script, *arguments)
    for rank in range(ranks):
        outcomes = json.loads((tmp_path / f"outcomes{rank}.json").read_text())
        for name, is_complete in (("watched", True), ("diagnosed", can_run_again)):
            said = outcomes[name]
            assert (alarms(said), said["script_failure"]) == ([], None), name
            # A step that is recorded under imitated rules adds up its products as a GPU does, unlike the others.
            assert said["has_same_bits"] or (name, rules) == ("diagnosed", "cuda"), name
            assert said["complete"] == is_complete, said["notes"]
        assert outcomes["watched"]["status"] == 0 and "No fault in" in outcomes["watched"]["notes"][0]
    faulty = outcomes["faulty"]  # Of the last rank.
    assert "# culprit" in blamed(faulty) and faulty["status"] == (ranks == 1)
    assert faulty["step"] == (1 if stack == "diffusers" else 3)


def test_ranks_that_the_script_starts_itself_never_wait_too_long(tmp_path):
    """The replays of a repair would take longer than the other rank waits."""
    done = python(
        tmp_path,
        "-m",
        "ampexplore",
        "run",
        SCRIPTS / "with_lightning.py",
        "--watch",
        "--repair",
        "--json",
        "--",
        "faulty",
        0,
        20,
    )
    said = json.loads(done.stdout)
    assert "the other ranks wait for no more than 20 s" in done.stderr
    assert (done.returncode, said["script_failure"], said["complete"]) == (1, None, True) and "# culprit" in blamed(
        said
    )
    assert len(list(tmp_path.glob("weights*.pt"))) == 2
