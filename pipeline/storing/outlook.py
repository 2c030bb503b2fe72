"""Which weights suit this machine, and what they will take and give. All are estimates."""

from contextlib import suppress
from dataclasses import dataclass, replace

import msgspec

from ...runtime.backends.gpu.driver import CudaUnavailable
from ...runtime.jit.target import choose_threads
from ...runtime.loading.deciding import check_device
from ...runtime.loading.gpus import gpus_at_hand
from ...runtime.loading.placements import Devices
from ...runtime.model.precision import Weights, default_weights
from ...runtime.model.spec import ModelSpec
from ...runtime.placement.budget import Budget, cpu_seconds, place, show_size
from ...runtime.placement.layout import Layout
from ...runtime.system.errors import HotcoldError
from ...runtime.system.ram import ram_at_hand
from ...solver.cost import Cost, total_cost
from ..estimates import bundle_bytes, default_tokens
from ..stages.forecast import dense_seconds, prepare_seconds
from ..stages.planning import typical_layout

_BRISK_TOKENS_PER_SECOND = 20  # at this speed, eight bits are worth their bytes
# Assumed, since a measurement on a busy machine would choose weights that then stay.
_CORE_BYTES_PER_SECOND = 16e9


@dataclass(frozen=True)
class Outlook:
    spec: ModelSpec
    weights: Weights
    cost: Cost  # of a token

    def forecast(self, source: str, download_bytes: int) -> str:
        spec, cost = self.spec, self.cost
        size = show_size(bundle_bytes(spec, self.weights, dense=True))
        making = _duration(dense_seconds(spec, self.weights))
        tiers = {"VRAM": cost.vram_bytes, "RAM": cost.ram_bytes, "disk": cost.disk_bytes}
        where = ", ".join(f"{show_size(n)} of {tier}" for tier, n in tiers.items() if n)
        speed = f"{1 / cost.seconds:,.0f}" if cost.seconds < 0.1 else f"{1 / cost.seconds:.1f}"
        lines = [
            f"{source} has {spec.parameters / 1e6:,.0f}M parameters. Estimated for this machine:",
            f"  Download  {show_size(download_bytes) if download_bytes else 'nothing'}",
            f"  Bundle    dense, {self.weights}, {size}, made once in about {making}",
            f"  Memory    {where}",
            f"  Speed     about {speed} tokens/s, with the context half full",
        ]
        return "\n".join(lines)

    def offer(self, name: str) -> str:
        spec = self.spec
        weights = "mxfp4" if self.weights == "mxfp4" else default_weights(spec)
        seconds = sum(prepare_seconds(spec, default_tokens(spec), weights).values())
        gain = cpu_seconds(Layout.dense(spec), self.weights) / cpu_seconds(
            typical_layout(spec)[0], weights
        )
        fewer = ", in fewer bits" * (self.weights in ("q8_0", "f16") and weights != "q8_0")
        return (
            f"Later, `hotcold calibrate {name}` replaces it with a calibrated bundle. That takes "
            f"about {_duration(seconds)}, for an estimated {gain:.1f} times the speed on a CPU"
            f"{fewer}."
        )


def _duration(seconds: float) -> str:
    if seconds < 90:
        return f"{max(5, 5 * round(seconds / 5))} s"
    return f"{seconds / 60:.0f} min" if seconds < 2 * 3600 else f"{seconds / 3600:.0f} hours"


def choose(spec: ModelSpec, weights: Weights | None, budget: Budget) -> Outlook:
    """Without `weights`: eight bits if they fit, and are quick enough or the model is small."""
    layout = Layout.dense(spec)

    def outlook(weights: Weights) -> Outlook:
        placement = place(layout, weights, budget)
        return Outlook(spec, weights, total_cost(layout.problem_of(placement), placement.choices))

    if weights:
        return outlook(weights)
    if bundle_bytes(spec, "q8_0", dense=True) < sum(budget.vram) + (budget.ram_limit or 0):
        with suppress(HotcoldError):  # it does not fit after all
            wide = outlook("q8_0")
            quick = wide.cost.seconds * _BRISK_TOKENS_PER_SECOND <= 1
            if not wide.cost.disk_bytes and (quick or default_weights(spec) == "q8_0"):
                return wide
    return outlook("q4_0")  # uncalibrated, it is closer to float than nl4


def this_machine(devices: Devices, context: int | None, threads: int | None) -> Budget:
    """What is free, unless `devices` sets a budget."""
    check_device(devices.device)
    kv = devices.kv or "f16"
    asked = Budget.parse(devices.vram_budget, devices.ram_budget, devices.hardware, context, 1, kv)
    budgets = None if devices.vram_budget is None else asked.vram
    vram: tuple[int, ...] = (0,)
    hardware = asked.hardware
    if devices.device != "cpu" and (budgets is None or any(budgets)):
        try:
            gpus = gpus_at_hand(budgets, hardware if devices.hardware else None)
            vram, hardware = gpus.budgets, gpus.hardware
        except CudaUnavailable:
            if devices.device == "cuda":
                raise
    if not devices.hardware:
        rate = min(hardware.cpu_bytes_per_second, choose_threads(threads) * _CORE_BYTES_PER_SECOND)
        hardware = msgspec.structs.replace(hardware, cpu_bytes_per_second=rate)
    return replace(asked, vram=vram, hardware=hardware, ram_at_hand=ram_at_hand())
