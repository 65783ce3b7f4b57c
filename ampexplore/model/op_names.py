"""Groups of ATen ops that several layers must agree on, by their short names."""

from __future__ import annotations

# What tensor cores run. They refuse operands of two dtypes, and the backend chooses what they accumulate in.
MATRIX_KERNELS = frozenset(
    """mm addmm bmm baddbmm addbmm mv addmv dot vdot _addmm_activation
    convolution _convolution convolution_backward""".split()
)
# The fast paths of torch's transformer layers.
FUSED_LAYERS = ("_transformer_encoder_layer_fwd", "_native_multi_head_attention")
