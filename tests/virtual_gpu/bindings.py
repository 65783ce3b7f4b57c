"""What a CUDA build adds to `torch._C` and `torch.cuda`."""

import ctypes
import types

import torch

from .library import TORCH, counter, library

UNLIMITED = 80 << 30  # The memory that a device with no capacity says it has.


def total_memory():
    return counter("capacity").value or UNLIMITED


def properties(device=None):
    total = total_memory()
    return types.SimpleNamespace(name="Virtual GPU", major=8, minor=0, total_memory=total, multi_processor_count=108)


def memory_info(device=None):
    return max(total_memory() - counter("allocated").value, 0), total_memory()


def reset_peak(device=None):
    counter("peak").value = counter("allocated").value


def nothing(*args, **kwargs):
    return None


def default_generator():
    wrap = ctypes.PyDLL(str(TORCH / "lib/libtorch_python.so"))._Z17THPGenerator_WrapRKN2at9GeneratorE
    wrap.argtypes, wrap.restype = [ctypes.c_void_p], ctypes.py_object
    library.default_generator.restype = ctypes.c_void_p
    return wrap(library.default_generator())


def clone_storage(storage, clone=torch.UntypedStorage.clone):
    if storage.device.type != "cuda":
        return clone(storage)
    return torch.empty(0, dtype=torch.uint8, device="cuda").set_(storage).clone().untyped_storage()


def install():
    C, cuda = torch._C, torch.cuda
    C._cuda_getDeviceCount = cuda.device_count = lambda: 1
    C._cuda_getDevice = C._cuda_getCurrentRawStream = lambda *args: 0
    C._cuda_exchangeDevice = C._cuda_maybeExchangeDevice = lambda index: 0
    cuda._exchange_device = cuda._maybe_exchange_device = lambda index: 0
    C._cuda_setDevice = C._cuda_emptyCache = C._cuda_init = nothing
    C._cuda_synchronize = lambda: torch.accelerator.synchronize()
    torch.UntypedStorage.clone = clone_storage
    cuda._initialized, cuda._cudart = True, object()
    cuda.get_device_properties = properties
    cuda.is_bf16_supported = lambda *args, **kwargs: True
    cuda.is_current_stream_capturing = cuda.graphs.is_current_stream_capturing = lambda: False
    cuda.current_stream = cuda.default_stream = lambda device=None: torch.accelerator.current_stream()
    cuda.default_generators = (default_generator(),)
    cuda.mem_get_info = torch.accelerator.get_memory_info = memory_info
    for module in (cuda, torch.accelerator):
        module.memory_allocated = module.memory_reserved = lambda device=None: counter("allocated").value
        module.max_memory_allocated = module.max_memory_reserved = lambda device=None: counter("peak").value
        module.reset_peak_memory_stats = reset_peak
        module.empty_cache = nothing
