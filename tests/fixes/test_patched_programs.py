"""The patch for a broken program is applied with git, and the patched program is compared with the fixed one."""

import re
import runpy
import shutil
import subprocess
from dataclasses import replace
from pathlib import Path

import pytest
import torch
from helpers import skip_if_torch_cures
from programs import FAULTY, alarms
from torch._functorch import config as aot_config
from torch.utils._pytree import tree_leaves

import ampexplore as ax

pytestmark = pytest.mark.filterwarnings("ignore")

# One for each kind of edit.
QUICK = """
    attention_scores_overflow autocast_other_device backward_inside_region bce_banned_cuda clamp_below_one
    clip_before_unscale custom_fwd_on_backward expert_index_put mask_fill_constant matmul_out_argument
    reference_weight_swap rotary_float_undone selective_checkpoint_cache timestep_cast
    """.split()
# The cure is a setting, other data, another dtype for stored tensors, or a change that no edit of ours makes.
# In `clipping_by_value`, the branch of the fixed version would unscale a second time.
WITHOUT_PATCH = """
    adam_on_float16_weights attention_fast_path average_loss_over_an_epoch branch_on_a_flag_that_changes
    clipping_by_value compiled_remainder_vanishes decorator_for_cuda decorators_swapped decorators_with_setup_context
    deep_stack_of_sigmoids distillation_gradient_is_specified encoder_fast_path_dtype expert_bias_follows_the_model
    float8_without_a_scale float_indices frequencies_converted_with_the_model gradients_accumulate_in_bfloat16
    half_only_while_compiling hook_clips_scaled_gradients injected_gradient_unscaled island_differentiated_in_half
    kahan_summation_switched_off kernel_wants_half_after_a_norm large_loss_backward_overflow mean_over_many_pixels
    moving_average_of_weights nan_in_the_batch nearest_where_stochastic_is_needed no_loss_scaling
    other_order_while_compiling other_path_while_compiling probabilities_cast_before_the_choice
    replay_under_the_default_dtype running_statistics_by_lerp scaler_with_half_params second_moment_never_decays
    shadow_weights_in_half small_steps_on_bfloat16_weights teacher_follows_the_student tiny_auxiliary_weight
    unscale_amid_accumulation unscale_of_half_parameters update_in_float32_written_back weight_decay_lost
    weight_gradient_sums_over_a_long_batch whole_row_masked wrong_shape
    """.split()
# Their fixed versions have other data, another constant or more in float32, so they give other numbers.
FIXED_DIFFERS = """
    additive_mask_with_an_empty_row float32_mask_cast_by_autocast nearest_code_by_expanded_distance
    raw_feature_too_large
    """.split()


@pytest.fixture(autouse=True)
def the_setting_that_a_patch_changes_is_put_back():
    with aot_config.patch(backward_pass_autocast=aot_config.backward_pass_autocast):
        yield


def copy_of(program, file):
    """The same program, from a copy of its file."""
    return replace(program, build=runpy.run_path(str(file))["build"])


def numbers(run):
    leaves = (torch.as_tensor(leaf) for leaf in tree_leaves(run.output) if leaf is not None)
    return torch.cat([torch.empty(0), *(leaf.flatten().double() for leaf in leaves)])


def strange_names(fix, file):
    """Those in the code of a fix that are neither the program's, nor torch's, nor of our own API."""
    advice, _, code = fix.partition("\n")
    code = re.sub(r'"[^"]*"|\btorch\.[\w.]+|\w+=', "", " ".join([*re.findall("`(.*?)`", advice), code]))
    owners = torch, torch.nn.functional, torch.Tensor, torch.device, torch.amp.GradScaler, ax.Capture
    known = {*re.findall(r"\w+", file.read_text()), *(name for owner in owners for name in dir(owner))}
    return set(re.findall(r"(?<![\w.])[A-Za-z_]\w*", code)) - known - {"True", "False"}


def fails(program, is_fixed, seed, monkeypatch):
    """On other weights, another batch and other random numbers."""
    manual_seed = torch.manual_seed
    with monkeypatch.context() as patching:
        patching.setattr(torch, "manual_seed", lambda given: manual_seed(given + seed))
        run = replace(program, backend=None).capture(is_fixed)
    has_error = any(finding.severity == "error" for finding in run.findings)
    return run.exception is not None or has_error or not numbers(run).isfinite().all()


@pytest.mark.parametrize(
    ("program", "seeds"),
    [
        *(pytest.param(program, 1, id=program.name) for program in FAULTY if program.name in QUICK),
        *(pytest.param(program, 20, id=f"{program.name}-20", marks=pytest.mark.slow) for program in FAULTY),
    ],
)
def test_a_patched_program_is_sound_and_agrees_with_the_fixed_one(program, seeds, tmp_path, monkeypatch):
    skip_if_torch_cures(program.name)
    monkeypatch.chdir(tmp_path)
    file = Path(shutil.copy(program.file, tmp_path))
    found = copy_of(program, file).capture(False).diagnose()
    if not found and program.name == "lstm_no_kernel":
        pytest.skip("this CPU runs the LSTM in bfloat16")
    assert file.read_bytes() == Path(program.file).read_bytes()
    assert [name for finding in found for name in strange_names(finding.fix, file)] == []
    assert all(finding.confirmed for finding in found if "\n" in finding.fix), "code is given only if it was run"
    assert (found[0].patch is None) == (program.name in WITHOUT_PATCH or found[0].severity == "note"), (
        "whether it has one"
    )
    if found[0].patch is None:
        return
    subprocess.run(["git", "apply", "-"], input=found[0].patch.encode(), check=True)
    patched = copy_of(program, file)
    run = patched.capture(False)
    assert run.exception is None and numbers(run).isfinite().all()
    assert alarms(run.diagnose()) == []
    if program.name not in FIXED_DIFFERS:
        wanted = numbers(program.capture(True))
        assert (numbers(run) - wanted).norm() <= 0.05 * wanted.norm()
    failing = [seed for seed in range(1, seeds + 1) if fails(patched, False, seed, monkeypatch)]
    assert [seed for seed in failing if not fails(program, True, seed, monkeypatch)] == []
