"""Statistics that wait on the device, against plain Python."""

import math
import random
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from ampexplore.runtime.stats import aten, buffer
from ampexplore.runtime.stats.rows import DeviceRows, StatisticsRow, row_now

FLOATS = [torch.float16, torch.bfloat16, torch.float32, torch.float64]
INTEGERS = [torch.bool, torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64]
RARE = [torch.float8_e4m3fn, torch.float8_e5m2, torch.complex64, torch.complex128, torch.uint16, torch.uint32]
SPECIALS = [math.nan, math.inf, -math.inf]


def numbers(tensor):
    return [abs(x) if isinstance(x, complex) else float(x) for x in tensor.reshape(-1).tolist()]


def expected_typical(tensor):
    if not (tensor.is_floating_point() or tensor.is_complex()):
        return None
    distinct = tensor[tuple(slice(None) if stride else 0 for stride in tensor.stride())]
    order = sorted(range(distinct.dim()), key=lambda dim: (distinct.stride(dim), distinct.size(dim)), reverse=True)
    elements = numbers(distinct.permute(order))
    count = len(elements)
    step = round(count * (math.sqrt(5) - 1) / 2)
    while math.gcd(step, count) != 1:
        step += 1
    sample = [abs(elements[i * count // 31 if count <= 31 else i * step % count]) for i in range(31)]
    sizes = sorted(x for x in sample if 0 < x < math.inf)
    return sizes[(len(sizes) - 1) // 2] if sizes else None


def expected_row(tensor, source=None, count_zeros=False):
    elements = numbers(tensor)
    finite = [x for x in elements if math.isfinite(x)]
    held = {f"{x:+}" for x in elements if not math.isfinite(x)}
    special = "nan" if "+nan" in held else "+inf" if "+inf" in held else "-inf" if held else None
    flushed = moved = None
    if source is not None:
        pairs = list(zip(numbers(source), elements, strict=True))
        flushed = sum(before != 0 and after == 0 for before, after in pairs)
        moved = 0
        if all(before.is_integer() for before, _ in pairs):
            moved = max(abs(after - before) if math.isfinite(after) else math.inf for before, after in pairs)
    low, high = min(finite, default=None), max(finite, default=None)
    zeros = elements.count(0) if count_zeros else None
    return StatisticsRow(
        low, high, len(elements) - len(finite), special, expected_typical(tensor), zeros, flushed, moved
    )


def random_tensor(rng, dtype):
    shape = [rng.choice([1, 2, 3, 7]) for _ in range(rng.randrange(5))]
    if dtype.is_floating_point or dtype.is_complex:
        info = torch.finfo(dtype)
        edges = [0.0, -0.0, info.max, info.min, info.tiny / 4, -info.tiny / 4]
        pool = rng.choice([edges, [rng.gauss(0, 1) * 10 ** rng.randint(-9, 5) for _ in range(40)], [-2.5], []])
        pool = pool + rng.sample(SPECIALS, rng.choice([0, 0, 1, 2, 3])) or [0.0, 1.0, 257.0, -2049.0, 7e4]
    else:
        least, most = (0, 1) if dtype is torch.bool else (torch.iinfo(dtype).min, torch.iinfo(dtype).max)
        pool = [rng.choice([0, least, most, rng.randint(least, most), rng.randint(0, min(most, 999))]) for _ in "abc"]
    wide = torch.float64 if isinstance(pool[0], float) else torch.int64
    tensor = torch.tensor(rng.choices(pool, k=math.prod(shape)), dtype=wide).to(dtype).view(shape)
    if rng.random() < 0.4:
        tensor = tensor[tuple(slice(rng.randrange(min(size, 2)), None, rng.choice([1, 1, 2])) for size in shape)]
    if rng.random() < 0.4:
        tensor = tensor.permute(rng.sample(range(len(shape)), len(shape)))
    if rng.random() < 0.25:
        tensor = tensor.unsqueeze(dim := rng.randint(0, len(shape)))
        tensor = tensor.expand([3 if i == dim else -1 for i in range(tensor.dim())])
    return tensor


def random_cases(count, dtypes, seed=0):
    """The arguments of `measure`."""
    rng = random.Random(seed)
    for _ in range(count):
        tensor, source = random_tensor(rng, rng.choice(dtypes)), None
        if rng.random() < 0.4 and not tensor.is_complex():
            target = rng.choice([dtype for dtype in dtypes if dtype.is_floating_point])
            layout = rng.choice([torch.preserve_format, torch.contiguous_format])
            tensor, source = tensor.to(target, memory_format=layout), tensor
        yield tensor, source, rng.random() < 0.5


def assert_rows_are_right(rows, cases):
    tickets = [rows.measure(*case) for case in cases]
    found = rows.fetch()
    for ticket, case in zip(tickets, cases, strict=True):
        assert found[ticket] == expected_row(*case), case
    assert not rows.lost


@pytest.mark.parametrize("piece", [aten.PIECE, 20])
def test_rows_of_random_tensors(piece, monkeypatch):
    monkeypatch.setattr(aten, "PIECE", piece)
    assert_rows_are_right(DeviceRows(chunk_size=100), list(random_cases(1500, FLOATS * 3 + INTEGERS + RARE)))


def test_one_row_at_once():
    tensor = torch.tensor([-math.inf, 2.0, 0.0, -3.0, 2.0])
    assert row_now(tensor, count_zeros=True) == StatisticsRow(-3.0, 2.0, 1, "-inf", 2.0, 1, None, None)


def test_packed_formats_are_not_measured():
    assert DeviceRows().measure(torch.zeros(4, dtype=torch.uint8).view(torch.float4_e2m1fn_x2)) is None


class Kernels(TorchDispatchMode):
    """The names of the ops that would launch a kernel or read a number."""

    def __init__(self):
        super().__init__()
        self.names = []

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        if not func.is_view and "empty" not in func.__name__:
            self.names.append(func.overloadpacket.__name__)
        return func(*args, **kwargs or {})


@pytest.mark.parametrize("dtype", FLOATS + INTEGERS)
@pytest.mark.parametrize("part", [..., (slice(None), slice(1, None, 2))], ids=["dense", "strided"])
def test_aten_takes_five_ops_and_one_for_the_sample(dtype, part):
    rows, tensor = DeviceRows(), torch.ones(8, 8, dtype=dtype)[part]
    rows.measure(tensor)
    with Kernels() as kernels:
        rows.measure(tensor)
    floats = ["index_select", "nan_to_num", "nan_to_num", "aminmax", "ne_", "sum"]
    assert kernels.names == (floats if dtype.is_floating_point else ["aminmax"])


def test_measuring_reads_no_number(monkeypatch):
    """A meta tensor has none to read."""
    monkeypatch.setattr("ampexplore.runtime.stats.rows._stream", lambda device: device)
    rows = DeviceRows()
    for tensor, source, count_zeros in random_cases(60, FLOATS + INTEGERS + RARE):
        assert rows.measure(tensor.to("meta"), source if source is None else source.to("meta"), count_zeros) is not None


def test_counts_stay_exact_where_float32_cannot_count():
    tensor = torch.full((2**24 + 2,), math.inf, dtype=torch.bfloat16)
    tensor[-1] = 3
    assert row_now(tensor)[:4] == (3, 3, 2**24 + 1, "+inf")


def test_with_deterministic_algorithms():
    torch.use_deterministic_algorithms(True)
    try:
        assert_rows_are_right(DeviceRows(), list(random_cases(100, FLOATS + INTEGERS + RARE)))
    finally:
        torch.use_deterministic_algorithms(False)


def test_from_threads_in_and_out_of_inference_mode():
    rows, cases = DeviceRows(chunk_size=7), list(random_cases(400, FLOATS, seed=2))

    def measure(index):
        with torch.inference_mode(index % 3 == 0):
            return rows.measure(*cases[index])

    with ThreadPoolExecutor(4) as pool:
        tickets = list(pool.map(measure, range(len(cases))))
    found = rows.fetch()
    assert [found[ticket] for ticket in tickets] == [expected_row(*case) for case in cases]


def test_streams_share_no_memory(monkeypatch):
    rows, written = DeviceRows(), {}
    new_slot = buffer.StreamBuffer.new_slot

    def recording(self):
        chunk, index = new_slot(self)
        written.setdefault(stream, set()).add(chunk.words.data_ptr())
        return chunk, index

    monkeypatch.setattr(buffer.StreamBuffer, "new_slot", recording)
    monkeypatch.setattr("ampexplore.runtime.stats.rows._stream", lambda device: stream)
    for stream in (1, 2, 1, 2):
        rows.measure(torch.full((3,), float(stream)))
    assert len(written[1]) == len(written[2]) == 1 and written[1] != written[2]
    assert [row.high for row in rows.fetch()] == [1, 2, 1, 2]


def end_the_context(monkeypatch):
    def fail(*args):
        raise torch.AcceleratorError("CUDA error: device-side assert triggered")

    for name in ("send", "receive", "field"):
        monkeypatch.setattr(buffer.Chunk, name, fail)


@pytest.mark.parametrize(("is_sent", "arrived"), [(False, 50 + buffer.TRICKLE), (True, 90)])
def test_rows_that_reached_the_host_survive_a_device_side_assert(is_sent, arrived, monkeypatch):
    rows, cpu = DeviceRows(chunk_size=50), torch.device("cpu")
    for number in range(90):
        rows.measure(torch.tensor(float(number)))
    if is_sent:
        rows.send(cpu)
    end_the_context(monkeypatch)
    assert rows.measure(torch.ones(1)) is None
    rows.send(cpu)
    assert [row and row.high for row in rows.fetch()] == [*range(arrived), *[None] * (90 - arrived)]
    assert rows.lost


def test_a_row_is_lost_if_a_piece_of_it_is(monkeypatch):
    monkeypatch.setattr(aten, "PIECE", 1)
    rows = DeviceRows()
    rows.measure(torch.ones(buffer.TRICKLE + 1))
    end_the_context(monkeypatch)
    assert rows.fetch() == [None]
