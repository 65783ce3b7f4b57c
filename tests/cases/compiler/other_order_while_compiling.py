"""The compiled branch scales after its product, which overflows."""
import torch

CHECK = "compile-result-differs"
SETTINGS = dict(dtype="float16", mode="no_grad")
BACKEND = "aot_eager"

def build(fixed=False):
    torch.manual_seed(0)
    def run(q):
        late = torch.compiler.is_compiling() and not fixed
        return (q @ q.T) / 64 if late else (q / 64) @ q.T  # culprit
    return run, (torch.randn(4, 8) * 200,)
