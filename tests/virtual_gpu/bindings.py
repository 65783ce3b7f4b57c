"""What a CUDA build adds to `torch._C` and `torch.cuda`. Most of it is handed on to torch's API for any accelerator."""

import ctypes
import types

import torch

from .library import TORCH, counter, library

C = torch._C


class Stream(torch.Stream):
    def __new__(cls, device=None, priority=0, **identity):
        if identity:
            return super().__new__(cls, **identity)
        return super().__new__(cls, torch.device("cuda", torch.cuda._get_device_index(device, optional=True)))

    @property
    def cuda_stream(self):
        return self.stream_id


class Event(torch.Event):
    def __new__(cls, enable_timing=False, blocking=False, interprocess=False, external=False):
        return torch.Event("cuda", enable_timing=enable_timing)  # Its methods refuse an instance of a subclass.


def start():
    """Torch calls this before the first use of a device."""
    if not library.device_count():
        raise RuntimeError("No CUDA GPUs are available")
    wrap = ctypes.PyDLL(str(TORCH / "lib/libtorch_python.so"))._Z17THPGenerator_WrapRKN2at9GeneratorE
    wrap.argtypes, wrap.restype = [ctypes.c_void_p], ctypes.py_object
    addresses = map(library.default_generator, range(library.device_count()))
    torch.cuda.default_generators = tuple(map(wrap, addresses))


def properties(index):
    total = library.total_memory(index)
    return types.SimpleNamespace(
        name="Virtual GPU",
        major=8,
        minor=0,
        total_memory=total,
        multi_processor_count=108,
        memory_clock_rate=1_215_000,
        memory_bus_width=5120,
    )


def exchange_device(index):
    return -1 if index < 0 else C._accelerator_exchangeDevice(index)


def current_stream(index):
    stream = C._accelerator_getStream(index)
    return stream.stream_id, stream.device_index, stream.device_type


def set_sync_debug_mode(mode):
    counter("sync_debug_mode").value = mode


def nothing(*args, **kwargs):
    return None


def clone_storage(storage, clone=torch.UntypedStorage.clone):
    """A CPU build cannot make a storage on a GPU, but it can make a tensor."""
    if storage.device.type != "cuda":
        return clone(storage)
    return torch.empty(0, dtype=torch.uint8, device=storage.device).set_(storage).clone().untyped_storage()


# Each becomes `torch._C._cuda_<name>`.
FUNCTIONS = {
    "init": start,
    "getDeviceCount": lambda: library.device_count(),
    "hasPrimaryContext": lambda index: bool(counter("has_context", index).value),
    "getDevice": C._accelerator_getDeviceIndex,
    "setDevice": C._accelerator_setDeviceIndex,
    "exchangeDevice": exchange_device,
    "maybeExchangeDevice": lambda index: exchange_device(index),  # Dynamo wants two distinct functions.
    "synchronize": lambda: C._accelerator_synchronizeDevice(C._accelerator_getDeviceIndex()),
    "getCurrentStream": current_stream,
    "getCurrentRawStream": lambda index: current_stream(index)[0],
    "getDefaultStream": lambda index: (0, *current_stream(index)[1:]),
    "setStream": lambda **identity: C._accelerator_setStream(torch.Stream(**identity)),
    "memoryStats": C._accelerator_getDeviceStats,
    "resetPeakMemoryStats": C._accelerator_resetPeakStats,
    "resetAccumulatedMemoryStats": nothing,
    "emptyCache": nothing,
    "sleep": nothing,
    "set_sync_debug_mode": set_sync_debug_mode,
    "get_sync_debug_mode": lambda: counter("sync_debug_mode").value,
}


def install():
    for name, function in FUNCTIONS.items():
        setattr(C, f"_cuda_{name}", function)
    torch.UntypedStorage.clone = clone_storage
    cuda = torch.cuda
    cuda._queued_calls.clear()  # Checks of the driver, and Triton's sparse kernels.
    cuda._cudart = types.SimpleNamespace(cudaMemGetInfo=C._accelerator_getMemoryInfo)
    cuda._device_count_nvml = lambda: -1  # There is no NVML, and that of a real GPU must not be asked.
    cuda._get_device_properties = properties
    cuda._exchange_device, cuda._maybe_exchange_device = C._cuda_exchangeDevice, C._cuda_maybeExchangeDevice
    cuda.graphs._cuda_isCurrentStreamCapturing = lambda: False
    cuda.Stream, cuda.Event = Stream, Event
