"""The suite itself, on the CPU and on the virtual GPU, and the imitation against the evidence of real GPUs."""

import json
import os
import subprocess
import sys
from pathlib import Path

import programs
import pytest
import torch

from gpu import cases, costs
from gpu.checks import Miss, checks_of
from gpu.lacking import NEEDED_BY
from gpu.runner import ROOT

REAL_EVIDENCE = sorted(Path(__file__).with_name("devices").glob("*.json"))
LACKING = [start for starts in NEEDED_BY.values() for start in starts]
QUICK = """
    native stack.adamw probes.region probes.backward_links probes.module_dtypes.blocks probes.module_dtypes.llama
    cases.clip_before_unscale cases.hook_clips_scaled_gradients cases.speech_with_ctc
    cases.mixture_of_experts cases.gumbel_noise
""".split()


def command(*arguments):
    env = os.environ | {"PYTHONPATH": f"{ROOT}{os.pathsep}{ROOT / 'tests'}", "CUDA_VISIBLE_DEVICES": ""}
    return subprocess.run([sys.executable, "-m", "gpu", *map(str, arguments)], env=env, capture_output=True, text=True)


def suite(out, *arguments, device="cpu"):
    done = command("--device", device, "--jobs", 1, "--out", out, *arguments)
    assert out.exists(), done.stderr
    evidence = json.loads(out.read_text(), parse_constant=pytest.fail)
    assert done.returncode == bool(evidence["counts"]["failed"]), done.stderr
    return evidence


def having(status, evidence):
    return {name: entry.get("why") for name, entry in evidence["results"].items() if entry["status"] == status}


def departures(path, out, *only):
    """Where the imitation agreed with the device when the evidence was taken, and no longer does."""
    known = having("failed", json.loads(path.read_text()))
    now = suite(out, "--against", path, "--seconds", 3600, *only)
    return {name: why for name, why in having("failed", now).items() if name not in known}


@pytest.fixture(scope="module")
def faults(tmp_path_factory):
    return suite(tmp_path_factory.mktemp("gpu") / "faults.json", "faults", "--limit", 3)


def test_the_run_carries_on_past_every_kind_of_failure(faults):
    assert having("failed", faults) == {
        "faults.raises": "ValueError: a wrong value",
        "faults.crashes": "its process died with status -9",
        "faults.hangs": "no answer in 3 s",
        "faults.differs": "/path: 1 on the device, None imitated\n/value: 1 on the device, 1.1 imitated",
        "faults.imitation_raises": "imitated: AssertionError: only here",
        "faults.misses_a_target": "too slow",
    }
    assert having("skipped", faults) == {"faults.lacks_a_package": "a_package_that_is_not_there is not installed"}
    assert faults["counts"] == {"passed": 6, "failed": 6, "skipped": 1}


def test_a_process_is_replaced_only_once_it_is_unfit(faults):
    names = ("first", "after_an_error", "ends_the_context", "spoils", "after_a_spoiler")
    first, *later = (faults["results"][f"faults.{name}"]["device"]["pid"] for name in names)
    assert first == later[0] and len(set(later)) == 4


def test_the_evidence_is_complete(faults):
    results = faults["results"]
    assert results.keys() == checks_of("faults", "cpu").keys()
    assert faults["device"]["type"] == "cpu" and torch.__version__.startswith(faults["versions"]["torch"])
    if (ROOT / ".git").exists():
        assert faults["commit"] == subprocess.check_output(["git", "rev-parse", "HEAD"], cwd=ROOT, text=True).strip()
    assert "last words" in results["faults.crashes"]["log"]
    assert 'File "tests/gpu/faults.py"' in results["faults.raises"]["log"]
    assert results["faults.agrees"]["device"]["peak"] == "Infinity"
    assert results["faults.differs"]["imitation"] == {"path": None, "value": 1.1}
    assert results["faults.misses_a_target"]["device"] == {"time_ratio": 2.0}


def test_what_the_deadline_cuts_off_has_failed(tmp_path):
    evidence = suite(tmp_path / "late.json", "faults.first", "faults.agrees", "--seconds", 1e-9)
    assert list(having("failed", evidence).values()) == ["the time was up before it started"] * 2


@pytest.mark.parametrize(
    ("arguments", "said"),
    [
        (["nothing"], "there is no group 'nothing'"),
        (["faults.nothing"], "no check's name begins with 'faults.nothing'"),
        (["--against", __file__], "is no file of evidence"),
        (["--against", "same.json", "--out", "same.json"], "would be overwritten"),
        (["--out", "no/such/folder.json"], "cannot write"),
        (["--jobs", 0], "must be positive"),
    ],
)
def test_a_wrong_option_is_named(arguments, said):
    done = command("--device", "cpu", *arguments)
    assert done.returncode == 2 and said in done.stderr


def test_a_cost_beyond_its_target_fails():
    targets = costs.TARGETS["llama_1b", "capture"]
    assert costs.judged({"time_ratio": 1.5, "memory_ratio": 1.1}, targets)
    for key, found in (("time", (1.51, 1.0)), ("memory", (1.0, 1.11))):
        with pytest.raises(Miss, match=f"^{key}_ratio"):
            costs.judged(dict(zip(("time_ratio", "memory_ratio"), found, strict=True)), targets)


def test_weights_are_the_cpus_on_any_device():
    """The meta device draws nothing by itself, so the generator moves only if the CPU drew in its place."""
    torch.nn.Linear(4, 4), torch.randn(3)
    expected = torch.get_rng_state()
    torch.manual_seed(0)
    with torch.device("meta"), cases.CpuDraws("meta"):
        assert torch.randn(3).is_meta
    drawn = torch.get_rng_state()
    torch.manual_seed(0), torch.randn(3)
    assert torch.equal(drawn, torch.get_rng_state())
    torch.manual_seed(0)
    with cases.CpuDraws("cpu"):
        torch.nn.Linear(4, 4), torch.randn(3)
    assert torch.equal(expected, torch.get_rng_state())


def test_the_imitation_is_held_to_evidence(tmp_path):
    """The CPU's evidence holds for the CPU's rules. Passed off as CUDA's it must not, as their lists differ."""
    only = ("probes.module_dtypes.convolutions.bfloat16", "probes.accumulation.mean")
    path, out = tmp_path / "cpu.json", tmp_path / "out.json"
    evidence = suite(path, *only)
    assert having("passed", evidence).keys() == set(only)
    assert evidence["results"][only[1]]["device"] == {"dtype": "float16", "first": 100}
    evidence["device"]["type"] = "cuda"
    path.write_text(json.dumps(evidence))
    found = departures(path, out, *only)
    assert found.keys() == {only[0]} and "/4: bfloat16 on the device, float32 imitated" in found[only[0]]


@pytest.mark.skipif(not REAL_EVIDENCE, reason="tests/gpu/devices holds no file from a real GPU")
def test_the_imitation_agrees_with_real_gpus(tmp_path):
    for path in REAL_EVIDENCE:
        assert json.loads(path.read_text())["device"]["type"] == "cuda"
        assert departures(path, tmp_path / path.name) == {}


@pytest.mark.slow
def test_what_the_virtual_gpu_must_skip_runs_on_the_cpu(tmp_path):
    """At small sizes. Some of these checks need CUDA itself, and skip here too."""
    only = [start for start in LACKING if not start.startswith("operators.")]  # The CPU gets only a sample of them.
    evidence = suite(tmp_path / "cpu.json", *only, "--seconds", 1800)
    assert having("failed", evidence) == {}
    assert {name.partition(".")[0] for name in having("passed", evidence)} >= {"cases", "costs", "probes"}


def test_a_quick_part_on_the_virtual_gpu(virtual_environment, tmp_path):
    evidence = suite(tmp_path / "virtual.json", *QUICK, "probes.rnn_dtype.float32", device="virtual")
    assert having("failed", evidence) == {}
    assert all(any(name.startswith(start) for name in having("passed", evidence)) for start in QUICK)
    assert having("skipped", evidence)["probes.rnn_dtype.float32"] == "the virtual GPU lacks cuDNN"
    assert evidence["device"]["type"] == "virtual" and "cuda" not in evidence["versions"]
    assert evidence["results"]["probes.region.tensor_on_the_cpu"]["device"] == {"dtype": "float32", "first": 8}


@pytest.mark.slow
@pytest.mark.parametrize("groups", ["cases", "stack native probes operators"])
def test_all_that_applies_on_the_virtual_gpu(groups, virtual_environment, tmp_path):
    evidence = suite(tmp_path / "virtual.json", *groups.split(), "--seconds", 1800, device="virtual")
    assert having("failed", evidence) == {}
    assert {name.partition(".")[0] for name in having("passed", evidence)} == set(groups.split())
    for start in LACKING:  # None has outlived its checks.
        assert start.partition(".")[0] not in groups.split() or any(n.startswith(start) for n in evidence["results"])
    if groups == "cases":
        every = {f"cases.{name}" for name in programs.PROGRAMS}
        assert every - having("passed", evidence).keys() <= set(LACKING)
