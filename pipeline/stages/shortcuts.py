"""Finding what sparse decoding could skip outside the FFNs: head rows, and attention's inputs."""

import math
from collections import defaultdict
from collections.abc import Callable

from torch import Tensor

from ...data import traces
from ...predictors.ffn import product
from ...predictors.projections import InputOptions, find_input_options
from ...runtime.model.formats import LARGEST
from ...runtime.model.shortcuts import projections
from ...runtime.model.spec import HEAD, SHARED
from ...runtime.system.progress import track
from ..calibration.samples import take
from ..float_model import FloatModel, positions_of
from ..quantizing.calibrated import CalibratedMatrices
from ..quantizing.gptq import largest
from ..quantizing.gradients import Sums, through_head, through_layer
from ..quantizing.sensitivity import ffn_sensitivity
from ..workdir import Work

Logits = Callable[[Tensor], Tensor]  # from final states

_GRADIENT_TOKENS = 2048


class FloatScreen:
    """The head's coarse copy, with the values that a bundle would have."""

    def __init__(self, work: Work, model: FloatModel) -> None:
        head, self.logit_scale = model.head, model.spec.logit_scale
        # A power of two that brings the weights well within q3's range.
        self.scale = 2.0 ** math.ceil(math.log2(4 * largest(head) / LARGEST["q3"] or 1))
        calibrated = CalibratedMatrices(work, model.device)
        self.matrix = calibrated.as_floats(SHARED, HEAD, head / self.scale, "q3")

    def over(self, exact: Logits, shortlist: int) -> Logits:
        def logits(states: Tensor) -> Tensor:
            coarse = product(states * (self.logit_scale * self.scale), self.matrix)
            best = coarse.topk(shortlist, sorted=False).indices
            return coarse.scatter_(1, best, exact(states).gather(1, best))

        return logits


def measure_inputs(work: Work, model: FloatModel) -> tuple[dict[str, InputOptions], list[float]]:
    """Each projection's options, and each FFN's sensitivity, from one backward pass."""
    spec, fit = work.spec, iter(traces.read_samples(work.trace_folder, "fit"))
    samples = take(fit, _GRADIENT_TOKENS, lambda sample: len(sample.inputs))
    sequences, memory = [sample.inputs for sample in samples], model.encode(samples)
    hidden = [model.embed(sequences)]
    for index, part in enumerate(track(spec.decoder_parts, "Running the float model")):
        hidden.append(model.run_layer(index, model.load(part), hidden[-1], samples, memory))
    gradient = through_head(model, hidden.pop(), Sums(), 0)
    options, sensitivities = {}, list[float]()
    # A first token is never decoded sparsely, and its values can dwarf the others.
    later = positions_of(sequences).to(model.device) > 0
    for part in track(spec.decoder_parts[::-1], "Measuring attention's inputs"):
        layer, sums, seen = model.load(part), Sums(), defaultdict[str, list[Tensor]](list)
        index = len(hidden) - 1
        gradient = through_layer(
            model, index, layer, samples, memory, hidden.pop(), gradient, sums, _noting(seen)
        )
        for name, (_, outputs) in projections(spec, part).items():
            inputs, slopes = (rows[later] for rows in seen[f"{part}/{name}"])
            options[f"{part}/{name}"] = find_input_options(inputs, slopes, outputs)
        if spec.layer(part).ffn:
            sensitivities.insert(0, ffn_sensitivity(layer, sums, len(later)))
    return options, sensitivities


def _noting(seen: dict[str, list[Tensor]]) -> Callable[[str, Tensor], Tensor]:
    """Lists each projection's input, and then its gradient."""

    def note(name: str, x: Tensor) -> Tensor:
        seen[name].append(x.detach())
        x = x.view_as(x)  # its own, since the hidden states themselves have other uses
        x.register_hook(seen[name].append)
        return x

    return note
