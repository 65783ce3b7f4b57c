"""Groups of ATen ops that several layers must agree on, by their short names."""

from __future__ import annotations

# What tensor cores run. They refuse operands of two dtypes, and the backend chooses what they accumulate in.
MATRIX_KERNELS = frozenset(
    """mm addmm bmm baddbmm addbmm mv addmv dot vdot _addmm_activation
    convolution _convolution convolution_backward""".split()
)
# The ops that may use TF32 on CUDA, with the kind of torch's `fp32_precision` setting that decides it.
TF32_SETTINGS = {
    **dict.fromkeys("mm addmm addmm_ bmm baddbmm baddbmm_ addbmm addbmm_ _addmm_activation".split(), "matmul"),
    **dict.fromkeys(["convolution", "_convolution", "convolution_backward"], "conv"),
    **dict.fromkeys(["_cudnn_rnn", "_cudnn_rnn_backward"], "rnn"),
}
# The fast paths of torch's transformer layers.
FUSED_LAYERS = ("_transformer_encoder_layer_fwd", "_native_multi_head_attention")
# Their kernels check indices or probabilities, with a device-side assert on an accelerator.
ASSERTING = frozenset(
    """embedding _embedding_bag index index_select index_put index_add index_copy index_fill gather scatter scatter_add
    scatter_reduce take put nll_loss_forward nll_loss2d_forward multinomial binary_cross_entropy
    _assert_async""".split()
)
