"""The checks that need something which the virtual GPU does not have. They are skipped there."""

# What is lacking, and how the names of the checks that need it begin.
NEEDED_BY = {
    "the speed and the allocator of a real GPU": ["costs"],
    "the arithmetic of CUDA's kernels": [
        "probes.scalar",
        "probes.accumulation",
        "cases.probability_plus_eps_is_one",  # The CPU's `1 + 1e-6 - p` rounds the number first.
    ],
    "TF32": ["probes.matmul_precision", "native.the_reference_is_not_tf32"],
    "fused attention": [
        "probes.region.only_efficient",
        "probes.region.only_cudnn",
        "probes.region.only_flash",
        "probes.region.only_flash_with_a_mask",
        "probes.saved_bytes_of_attention",
        "native.attentions_padding_is_no_overflow",
    ],
    "cuDNN": ["probes.rnn_dtype"],
    "Triton and inductor": [
        "native.the_statistics_kernel_is_used",
        "stack.triton_kernel",
        "stack.reduce_overhead",
        "cases.compiled_remainder_vanishes",
    ],
    "CUDA graphs": ["native.code_that_makes_a_cuda_graph"],
    "device-side asserts": ["native.a_device_side_assert_gives_a_finding"],
    "NCCL": ["stack.fsdp2"],
    "sparse kernels": ["cases.sparse_adjacency"],
    "this kernel in half precision": ["operators.nn.functional.avg_pool3d"],
    "autocast for the ops that this kernel calls": ["operators.matrix_exp"],
}


def lacking_for(name):
    """What the virtual GPU lacks for a check, or None."""
    for what, starts in NEEDED_BY.items():
        if any(f"{name}.".startswith(f"{start}.") for start in starts):
            return what
    return None
