"""The two stacks of modes that each thread has, torch-function and dispatch, and how to get past them."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any

from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode as TorchDispatchMode

from .lookup import private

# Within these blocks, calls skip or meet `__torch_function__`: that of modes and that of tensor subclasses.
torch_function_off = private("torch._C.DisableTorchFunction")
torch_function_on = private("torch._C._EnableTorchFunction")
# Within this block, ops skip `__torch_dispatch__`: that of modes and that of tensor subclasses.
torch_dispatch_off = private("torch._C._DisableTorchDispatch")
# Within these blocks, all dispatch modes or the innermost are off the stack. Tensor subclasses still dispatch.
dispatch_modes_off = private("torch.utils._python_dispatch._disable_current_modes")
top_dispatch_mode_off = private("torch.utils._python_dispatch._pop_mode_temporarily")

# Both lists begin with the outermost mode.
function_modes = private("torch.overrides._get_current_function_mode_stack")
dispatch_modes = private("torch.utils._python_dispatch._get_current_dispatch_mode_stack")
top_dispatch_mode = private("torch.utils._python_dispatch._get_current_dispatch_mode")
pop_dispatch_mode = private("torch.utils._python_dispatch._pop_mode")
count_dispatch_modes = private("torch._C._len_torch_dispatch_stack")

# The `__torch_function__` of a tensor subclass that is to behave as a plain tensor.
PLAIN_TORCH_FUNCTION = private("torch._C._disabled_torch_function_impl")

_top_function_mode_off = private("torch.overrides._pop_mode_temporarily")


@contextmanager
def present(mode: TorchFunctionMode) -> Iterator[None]:
    """Have a mode on the stack, once. Torch takes a mode off while it is handling a call."""
    with torch_function_on(), nullcontext() if mode in function_modes() else mode:
        yield


def absent(mode: TorchFunctionMode) -> AbstractContextManager[Any]:
    """Take a mode off the stack for a block, if it is the innermost."""
    is_on_top = function_modes()[-1:] == [mode]
    return _top_function_mode_off() if is_on_top else nullcontext()
