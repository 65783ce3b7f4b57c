"""The fused cells that torch's RNNs call on CUDA where there is no cuDNN. The CPU has no such kernels.

As CUDA's do, they compute in float32 or wider, and keep the gates in a workspace for backward.
"""

import torch


def wide(tensor):
    return tensor.to(torch.promote_types(tensor.dtype, torch.float32))


def biased(gates, bias):
    return wide(gates) if bias is None else wide(gates) + wide(bias)


def lstm(input_gates, hidden_gates, cx, input_bias=None, hidden_bias=None):
    i, f, g, o = (biased(input_gates, input_bias) + biased(hidden_gates, hidden_bias)).chunk(4, 1)
    i, f, g, o = i.sigmoid(), f.sigmoid(), g.tanh(), o.sigmoid()
    cy = f * wide(cx) + i * g
    return tuple(result.to(cx.dtype) for result in (o * cy.tanh(), cy, torch.cat([i, f, g, o], 1)))


def lstm_backward(grad_hy, grad_cy, cx, cy, workspace, has_bias):
    i, f, g, o = wide(workspace).chunk(4, 1)
    squashed = wide(cy).tanh()
    grad_h = torch.zeros_like(squashed) if grad_hy is None else wide(grad_hy)
    grad_c = grad_h * o * (1 - squashed**2)
    if grad_cy is not None:
        grad_c += wide(grad_cy)
    parts = (
        grad_c * g * i * (1 - i),
        grad_c * cx * f * (1 - f),
        grad_c * i * (1 - g**2),
        grad_h * squashed * o * (1 - o),
    )
    grad_gates = torch.cat(parts, 1).to(cx.dtype)
    return grad_gates, (grad_c * f).to(cx.dtype), grad_gates.sum(0) if has_bias else None


def gru(input_gates, hidden_gates, hx, input_bias=None, hidden_bias=None):
    input_r, input_z, input_n = biased(input_gates, input_bias).chunk(3, 1)
    hidden_r, hidden_z, hidden_n = biased(hidden_gates, hidden_bias).chunk(3, 1)
    r, z = (input_r + hidden_r).sigmoid(), (input_z + hidden_z).sigmoid()
    n = (input_n + r * hidden_n).tanh()
    return (n + z * (hx - n)).to(hx.dtype), torch.cat([r, z, n, wide(hx), hidden_n], 1).to(hx.dtype)


def gru_backward(grad_hy, workspace, has_bias):
    r, z, n, hx, hidden_n = wide(workspace).chunk(5, 1)
    grad_n = grad_hy * (1 - z) * (1 - n**2)
    grad_r = grad_n * hidden_n * r * (1 - r)
    grad_z = grad_hy * (hx - n) * z * (1 - z)
    grad_input = torch.cat([grad_r, grad_z, grad_n], 1).to(workspace.dtype)
    grad_hidden = torch.cat([grad_r, grad_z, grad_n * r], 1).to(workspace.dtype)
    grad_biases = (grad_input.sum(0), grad_hidden.sum(0)) if has_bias else (None, None)
    return grad_input, grad_hidden, (grad_hy * z).to(workspace.dtype), *grad_biases


KERNELS = {
    "_thnn_fused_lstm_cell": lstm,
    "_thnn_fused_lstm_cell_backward_impl": lstm_backward,
    "_thnn_fused_gru_cell": gru,
    "_thnn_fused_gru_cell_backward": gru_backward,
}
