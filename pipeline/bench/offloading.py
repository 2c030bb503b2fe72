"""How much of a llama.cpp peer goes on the GPU."""

from ...runtime.bundle.reader import Bundle
from .engine import Job
from .gguf_contents import Contents


def layers_that_fit(job: Job, file: Contents) -> int:
    """In hotcold's VRAM budget. The head counts as one more layer."""
    if not job.vram_bytes:
        return 0
    bundle = Bundle(job.bundle)
    spec, sizes = bundle.spec, file.sizes
    layers = sum(size for name, size in sizes.items() if "blk." in name)
    layer = (layers + spec.state_bytes(job.workload.context)) // len(spec.decoder)  # on average
    head = sizes.get("output.weight", sizes["token_embd.weight"])
    room = sum(size - bundle.placement.hardware.reserve_bytes for size in job.vram_bytes)
    return max(0, 1 + (room - head) // layer)
