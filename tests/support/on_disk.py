"""Bundles loaded with placements chosen by hand."""

from hotcold.runtime.backends.disk.backend import DiskBackend
from hotcold.runtime.backends.gpu.hybrid import HybridBackend
from hotcold.runtime.loading.checking import allowed_paths
from hotcold.runtime.model.forward import Model
from hotcold.solver.cost import Choice, Cut
from hotcold.solver.hardware import Disk
from msgspec.structs import replace
from placed import CONTEXT


def with_choices(bundle, layers, adapt=True):
    choices = [Choice(False)] * bundle.spec.has_encoder + [*layers, Choice(False)]
    hardware = replace(bundle.placement.hardware, disk=Disk(1e9, 1e-6))
    placement = replace(bundle.placement, context=CONTEXT, choices=choices, hardware=hardware)
    backend = DiskBackend(bundle, placement, threads=2, adapt=adapt)
    if any(choice.uses_gpu for choice in choices):
        backend = HybridBackend(backend, choices, {0: 2**23}, hardware, allowed_paths())
    return Model(bundle.weights, backend)


def spilled(bundle, spills, adapt=True):
    return with_choices(bundle, [Choice(False, Cut(0, 0), spill=spill) for spill in spills], adapt)
