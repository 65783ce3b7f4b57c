"""The table of what we know about ops: each group holds the ops that have one property.

ATen ops go by their short names, such as "addmm". Groups that end in `_CALLS` hold the names of Python functions and
methods. A wider group is built from narrower ones, so an op is named once. A list that serves only one check, such as
the ops with a pole, stands beside that check. What an op's schema tells, such as being a view, is `Node.kind`.
"""

from __future__ import annotations


def _names(text: str) -> frozenset[str]:
    return frozenset(text.split())


# --- Ops that pass a value on, as views and casts do too ---

# Every element of the result is an element of an operand, so nothing is rounded.
MOVES = _names("clone cat stack repeat index index_select gather")
# These put a constant, or the elements of another tensor, into their result. A constant may be rounded on the way.
FILLS = _names(
    """full full_like new_full fill scalar_tensor masked_fill where copy constant_pad_nd
    index_put _index_put_impl index_fill scatter"""
)
# These keep some elements, and make zeros of the others.
TRIANGLES = _names("triu tril")
# An error in an operand of these is an error of the same size in the result.
SHIFTS = _names("add sub rsub neg")
# A relative error in an operand of these is the same relative error in the result.
SCALINGS = _names("mul div neg")
# An exact zero can come out of these as a zero.
CARRY_ZEROS = MOVES | FILLS | TRIANGLES | SCALINGS
# An infinity can come out of these as an infinity, and a huge constant as a huge number.
CARRY_MASKS = CARRY_ZEROS | SHIFTS | {"_log_softmax"}

# --- Products ---

PLAIN_PRODUCTS = _names("mm addmm bmm baddbmm")
# The first operand of these is only added to the product, and may be wider than its factors.
ADDING_PRODUCTS = _names("addmm baddbmm addbmm addmv")
CONVOLUTIONS = _names("convolution _convolution convolution_backward")
# What tensor cores run. They refuse operands of two dtypes, and the backend chooses what they accumulate in.
MATRIX_KERNELS = PLAIN_PRODUCTS | ADDING_PRODUCTS | CONVOLUTIONS | _names("mv dot vdot _addmm_activation")
# The ops that may use TF32 on CUDA, with the kind of torch's `fp32_precision` setting that decides it.
TF32_SETTINGS = {
    **dict.fromkeys(PLAIN_PRODUCTS | _names("addmm_ baddbmm_ addbmm addbmm_ _addmm_activation"), "matmul"),
    **dict.fromkeys(CONVOLUTIONS, "conv"),
    **dict.fromkeys(["_cudnn_rnn", "_cudnn_rnn_backward"], "rnn"),
}

# --- Sums ---

# These add a term to their first operand, as an optimizer or a running average does.
ADD_TO_FIRST = _names("add sub lerp addcmul addcdiv")
# These add terms one by one, at the places that indices name. So does `index_put`, but only if it is asked to.
SCATTERED_SUMS = _names(
    "index_add index_reduce scatter_add scatter_reduce embedding_dense_backward _embedding_bag_dense_backward"
)
# Given a half-precision gradient, the CPU's kernels round the sum for their weights after each row. CUDA's keep it in
# float32. So the error is the CPU's alone.
HALF_SUMS_OF_CPU = _names("native_layer_norm_backward embedding_dense_backward")

# --- Ops whose results jump, so that the least rounding of an operand can change them wholly ---

# These pick the greatest or the least elements.
RANKINGS = _names("topk argmax argmin sort max min")
CHOICES = RANKINGS | _names(
    """kthvalue median multinomial bernoulli bucketize searchsorted
    max_pool2d_with_indices max_pool3d_with_indices adaptive_max_pool2d adaptive_max_pool3d"""
)
COMPARISONS = _names("gt ge lt le")
TO_WHOLE_NUMBERS = _names("round floor ceil trunc")
STEPS = TO_WHOLE_NUMBERS | _names("sign sgn")
# Their second operand tells on which side of its kink each element of forward was.
KINKS = _names("threshold_backward leaky_relu_backward hardtanh_backward hardswish_backward")

# --- Kernels of other kinds ---

# The fast paths of torch's transformer layers.
FUSED_LAYERS = ("_transformer_encoder_layer_fwd", "_native_multi_head_attention")
# Their kernels check indices or probabilities, with a device-side assert on an accelerator.
ASSERTING = _names(
    """embedding _embedding_bag index index_select index_put index_add index_copy index_fill gather scatter scatter_add
    scatter_reduce take put nll_loss_forward nll_loss2d_forward multinomial binary_cross_entropy _assert_async"""
)

# --- Python calls, for code that sees a call or its source, and not the ops within it ---

# These can convert a tensor between float32 and half precision.
CAST_CALLS = _names("to type type_as float half bfloat16")
# These give the same elements, at most in another shape or order.
RESHAPING_CALLS = _names("view reshape flatten squeeze unsqueeze expand expand_as transpose permute t contiguous clone")
# Every element of the result is an element of an operand.
MOVING_CALLS = _names("cat concat concatenate stack repeat getitem index_select gather")
