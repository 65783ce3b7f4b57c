"""How a run changes the weights and buffers, on a sample of the elements of each."""

from __future__ import annotations

from collections.abc import Callable, Iterator

import torch

from ..runtime.internals.dispatcher import unobserved
from ..runtime.memory import host
from ..runtime.program.names import Names, named_own_tensors
from ..runtime.stats.ranges import has_plain_values
from ..runtime.stats.sample import spread_sample


class Changes:
    """Made before the run. A tensor is known by its name, since the code may put another in its place."""

    def __init__(self, names: Names) -> None:
        self._names = names
        self._before = self._samples(lambda tensor: tensor)

    def since(self, stand_in: Callable[[torch.Tensor], torch.Tensor]) -> dict[str, torch.Tensor]:
        """Those that have changed, on the host. `stand_in` gives the tensor that the run wrote in one's place."""
        found, samples = {}, self._samples(stand_in)
        host.wait_for_copies()
        for name, (shape, after) in samples.items():
            if name in self._before and self._before[name][0] == shape:
                with unobserved():
                    change = after.double() - self._before[name][1].double()
                    if change.any():
                        found[name] = change
        return found

    def _samples(self, of: Callable[[torch.Tensor], torch.Tensor]) -> dict[str, tuple[torch.Size, torch.Tensor]]:
        with unobserved():
            return {
                name: (tensor.shape, host.sent(spread_sample(of(tensor).detach())))
                for name, tensor in self._stored()
                if not torch.nn.parameter.is_lazy(tensor) and tensor.is_floating_point() and tensor.itemsize > 1
                if has_plain_values(tensor)
            }

    def _stored(self) -> Iterator[tuple[str, torch.Tensor]]:
        for module, path in self._names.named_modules():
            yield from ((f"{path}.{name}".lstrip("."), tensor) for name, tensor in named_own_tensors(module))
