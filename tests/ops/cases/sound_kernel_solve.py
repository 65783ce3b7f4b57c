"""An ill-conditioned solve with a Gaussian kernel matrix, by Cholesky where the reference uses LU."""

import torch


def gram(points):
    return (-(points[:, None] - points).square()).exp() + 1e-3 * torch.eye(len(points), dtype=points.dtype)


class Solve(torch.autograd.Function):
    @staticmethod
    @torch.amp.custom_fwd(device_type="cpu", cast_inputs=torch.float32)
    def forward(ctx, matrix, rhs):
        factor = torch.linalg.cholesky(matrix)
        solution = torch.cholesky_solve(rhs, factor)
        ctx.save_for_backward(factor, solution)
        return solution

    @staticmethod
    @torch.amp.custom_bwd(device_type="cpu")
    def backward(ctx, dy):
        factor, solution = ctx.saved_tensors
        drhs = torch.cholesky_solve(dy, factor)
        return -drhs @ solution.T, drhs


def op(points, values):
    return Solve.apply(gram(points.float()), values.float()).to(values.dtype)


def reference(points, values):
    wide = torch.promote_types(points.dtype, torch.float32)
    return torch.linalg.solve(gram(points.to(wide)), values.to(wide)).to(values.dtype)


def example():
    g = torch.Generator().manual_seed(0)
    return torch.rand(12, generator=g).requires_grad_(), torch.randn(12, 3, generator=g).requires_grad_()


CHECK = None
