"""The machines that a placement can be planned for."""

from typing import Annotated, Literal

from msgspec import Meta, Struct

MIB, GIB = 2**20, 2**30

Rate = Annotated[float, Meta(ge=1e6, le=1e15)]
Seconds = Annotated[float, Meta(ge=0, le=1)]
Bytes = Annotated[int, Meta(ge=0)]


class Disk(Struct, frozen=True, forbid_unknown_fields=True):
    """With many reads under way at once, each takes `read_seconds` and the time for its bytes."""

    bytes_per_second: Rate
    read_seconds: Seconds

    @property
    def gap_bytes(self) -> float:
        """Between two reads, this much is as quick to read as to skip."""
        return self.read_seconds * self.bytes_per_second


class Hardware(Struct, frozen=True, forbid_unknown_fields=True, kw_only=True):
    version: Literal[1] = 1
    name: str = "custom"
    vram_bytes: Bytes
    gpu_bytes_per_second: Rate  # what decoding reaches, not the peak
    cpu_bytes_per_second: Rate
    transfer_bytes_per_second: Rate = 10e9  # from RAM to the GPU
    cpu_multiplies_per_second: Rate = 500e9  # on a prompt
    sync_seconds: Seconds = 30e-6  # sending a hidden state to the other device and back
    layer_seconds: Seconds = 30e-6  # a layer's fixed costs on the CPU
    gpu_layer_seconds: Seconds = 30e-6  # and on a GPU: its launches
    reserve_bytes: Bytes = 300 * MIB  # the CUDA context
    disk: Disk | None = None  # without one, nothing is placed there


def from_peaks(
    name: str, vram_gib: float, gpu_gb_per_s: float, ram_gb_per_s: float = 51.2
) -> Hardware:
    return Hardware(
        name=name,
        vram_bytes=int(vram_gib * GIB),
        gpu_bytes_per_second=0.8 * gpu_gb_per_s * 1e9,
        cpu_bytes_per_second=0.7 * ram_gb_per_s * 1e9,
        reserve_bytes=(450 if vram_gib > 16 else 300) * MIB,  # a larger card has a larger context
    )


# Each card's published peak, with the dual-channel memory of a PC of its time.
PROFILES = {
    profile.name: profile
    for profile in (
        from_peaks("rtx4090", 24, 1008, 67.2),
        from_peaks("rtx3090", 24, 936, 51.2),
        from_peaks("rtx3060", 12, 360, 51.2),
        from_peaks("rtx2080ti", 11, 616, 38.4),
        from_peaks("rtx4060-laptop", 8, 256, 76.8),
    )
}
DEFAULT_PROFILE = "rtx3060"
