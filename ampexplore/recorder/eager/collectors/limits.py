"""Says where an imitated or a fake run fell short of a real one."""

from __future__ import annotations

import re

from ....analysis import fallback
from ....model.graph import Failure, Stage
from ....runtime.internals import frames
from .base import Collector

_NEEDS_VALUES = re.compile(
    r"^(DataDependentOutputException|DynamicOutputShapeException)|is not supported for tensor subclasses"
    r"|Cannot access data pointer"
)
_NO_FAKE_KERNEL = re.compile(r"^UnsupportedOperatorException|no fake impl", re.IGNORECASE)
_NO_CPU_KERNEL = re.compile(
    r"not implemented for '(Half|BFloat16|ComplexHalf)'|Unsupported dtype Half|mixed dtype \(CPU\)"
    r"|with arguments from the 'CPU' backend|no (kernel|implementation).* cpu|could not create a primitive",
    re.IGNORECASE,
)
_NEEDS_THE_DEVICE = re.compile(
    r"not compiled with|not linked with|no NVIDIA driver|driver version|No CUDA GPUs|active drivers|dummy base class"
    r"|Cannot access accelerator|must be a CUDA tensor|cannot be accessed from Triton",
    re.IGNORECASE,
)


class LimitsCollector(Collector):
    def finish(self, stage: Stage) -> None:
        settings = self.run.program.settings
        if settings.fake:
            self.recording.notes.append(
                "fake=True: no kernel ran. There are no ranges, and a dtype that only a kernel refuses goes unnoticed."
            )
        if settings.imitated:
            self.recording.lines_on_cpu = self.run.kernels.lines_on_cpu
            stage.notes += [*self.run.kernels.remarks, *self._unhonoured_rules(stage)]
        if stage.failure and (cause := self._cause(stage.failure)):
            stage.notes.insert(0, cause)
        if settings.imitated:
            site = self.run.kernels.chose_cpu
            if note := fallback.note(stage, settings, site and f"{frames.label(site.file)}:{site.line}"):
                stage.notes.insert(0, note)

    def _unhonoured_rules(self, stage: Stage) -> list[str]:
        kernels, rules = self.run.kernels, self.run.program.settings.rules
        missed = {name.replace("::", ".") for name in kernels.unhonoured}
        ran = dict.fromkeys(op for n in stage.nodes if n.autocast and (op := n.op.removesuffix(".default")) in missed)
        return [
            f"{name} did not run under {rules.upper()}'s autocast rule for it, so its dtypes may differ there: "
            "the rule is more than a cast of all inputs, or the op has another one for the CPU."
            for name in ran
        ]

    def _cause(self, failure: Failure) -> str | None:
        """Where the error is ours, and the real run might have gone on."""
        settings, error = self.run.program.settings, f"{failure.kind}: {failure.message}"
        device = settings.rules.upper()
        if settings.fake and _NEEDS_VALUES.search(error):
            return (
                f"The code{_at(failure)} needs a tensor's real values, and fake=True has none. "
                "Skip that line, or capture a smaller model with weights."
            )
        if settings.fake and _NO_FAKE_KERNEL.search(error):
            return f"The op{_at(failure)} cannot run with fake=True until torch.library.register_fake gives its shapes."
        if settings.imitated and _NO_CPU_KERNEL.search(error):
            return f"The error{_at(failure)} comes from a kernel that the CPU lacks. {device} may have it."
        if settings.imitated and _NEEDS_THE_DEVICE.search(error):
            return f"The code{_at(failure)} needs a real {device} device, which imitating its rules does not give."
        if settings.rules == "cpu" and _NEEDS_THE_DEVICE.search(error):
            return f"The code{_at(failure)} asks for a GPU. With rules='cuda' it runs on the CPU in its place."
        return None


def _at(failure: Failure) -> str:
    return f" at {frames.label(failure.site.file)}:{failure.site.line}" if failure.site else ""
