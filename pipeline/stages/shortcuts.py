"""The coarse copies that sparse decoding may read: of the head, and of attention's projections."""

import math
from collections.abc import Callable
from functools import partial

from torch import Tensor

from ...data import traces
from ...predictors.budget import Narrowing
from ...predictors.ffn import Tensors, linear
from ...predictors.prices import row_price
from ...predictors.products import product
from ...predictors.streamed import changed, largest
from ...runtime.model.formats import LARGEST
from ...runtime.model.shortcuts import projections
from ...runtime.model.spec import HEAD, SHARED
from ...runtime.model.weights import Matrix
from ...runtime.system.progress import track
from ..calibration.samples import take
from ..float_model import FloatModel, Project
from ..quantizing.calibrated import CalibratedMatrices
from ..quantizing.gptq import Gptq
from ..quantizing.gradients import Sums, through_head, through_layer
from ..quantizing.sensitivity import ffn_sensitivity
from ..workdir import Work

Logits = Callable[[Tensor], Tensor]  # from final states

_GRADIENT_TOKENS = 2048


class FloatScreen:
    """The head's coarse copy, with the values that a bundle would have."""

    def __init__(self, work: Work, model: FloatModel) -> None:
        head, self.logit_scale, self.capped = model.head, model.spec.logit_scale, model.capped
        # A power of two that brings the weights well within q3's range.
        self.scale = 2.0 ** math.ceil(math.log2(4 * largest(head) / LARGEST["q3"] or 1))
        scaled = changed(head, lambda rows, _: rows / self.scale)
        self.matrix = CalibratedMatrices(work, model.device).as_floats(SHARED, HEAD, scaled, "q3")

    def coarse(self, states: Tensor) -> Tensor:
        return self.capped(product(states * (self.logit_scale * self.scale), self.matrix))

    def over(self, exact: Logits, shortlist: int) -> Logits:
        return lambda states: refined(self.coarse(states), exact(states), shortlist)


def refined(coarse: Tensor, exact: Tensor, shortlist: int) -> Tensor:
    """In place, with the best rows exact."""
    best = coarse.topk(shortlist, sorted=False).indices
    return coarse.scatter_(1, best, exact.gather(1, best))


def coarsen_attention(
    work: Work, model: FloatModel
) -> tuple[dict[str, Matrix], list[Narrowing], list[float]]:
    """From one backward pass: each projection's copy, its price, and each FFN's sensitivity."""
    spec, fit = work.spec, iter(traces.read_samples(work.trace_folder, "fit"))
    samples = take(fit, _GRADIENT_TOKENS, lambda sample: len(sample.inputs))
    hidden, memory = [model.embed([sample.inputs for sample in samples])], model.encode(samples)
    for index, part in enumerate(track(spec.decoder_parts, "Running the float model")):
        hidden.append(model.run_layer(index, model.load(part), hidden[-1], samples, memory))
    gradient = through_head(model, hidden.pop(), Sums(), 0)
    copies, narrowings, sensitivities = {}, [], list[float]()
    for part in track(spec.decoder_parts[::-1], "Quantising attention"):
        layer, sums, own, index = model.load(part), Sums(), Sums(), len(hidden) - 1
        gradient = through_layer(
            model, index, layer, samples, memory, hidden.pop(), gradient, sums, _summing(own)
        )
        for name, (rows, width) in projections(spec, part).items():
            key, matrix, hessian = (
                f"{part}/{name}",
                layer[f"{name}.weight"][:rows],
                own.hessians[name],
            )
            gptq, shares = Gptq(hessian), own.rows[name][:rows] / hessian.trace().clamp(min=1e-30)
            copies[key] = Matrix(gptq.quantize(matrix, "q4_0"), "q4_0", width)
            saved = row_price("dot", width, "q8_0", 1.0) - row_price("dot", width, "q4_0", 1.0)
            kl = gptq.expected_cost(matrix, shares, "q4_0") / (2 * len(gradient))
            narrowings.append(Narrowing(key, rows * saved, kl))
        if spec.layer(part).ffn:
            sensitivities.insert(0, ffn_sensitivity(layer, sums, len(gradient)))
    return copies, narrowings, sensitivities


def _summing(sums: Sums) -> Project:
    """Adds each projection to `sums` when its gradient arrives."""

    def project(part: str, layer: Tensors, name: str, x: Tensor) -> Tensor:
        output = linear(layer, name, x)
        output.register_hook(partial(sums.add, name, x.detach()))
        return output

    return project
