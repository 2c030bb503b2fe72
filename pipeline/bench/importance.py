"""llama.cpp's importance matrix, from our float model: each input's mean square, by tensor."""

from dataclasses import replace

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from ...data.traces import Sample
from ...predictors.ffn import FeedForward, Inputs, Tensors, linear
from ...runtime.system.progress import track
from ..float_model import FloatModel
from ..sources.checkpoint import Checkpoint

Importance = dict[str, np.ndarray]  # experts lie end to end

# A file has either the first three or the fourth. llama.cpp ignores those that it lacks.
_ATTENTION = {"attention.qkv": ("q", "k", "v", "qkv"), "attention.output": ("output",)}


@torch.no_grad()
def importance_matrix(checkpoint: Checkpoint, samples: list[Sample]) -> Importance:
    """The head has none, as with llama-imatrix's defaults."""
    model, found, matrix = FloatModel(checkpoint, torch.device("cpu")), Tensors(), Importance()

    def run_ffn(_: int, ffn: FeedForward, inputs: Inputs) -> Tensor:
        output, means = _through_ffn(ffn, inputs)
        found.update(means)
        return output

    def project(part: str, layer: Tensors, name: str, x: Tensor) -> Tensor:
        found.update({f"attn_{theirs}": x.square().mean(0) for theirs in _ATTENTION[name]})
        return linear(layer, name, x)

    hidden = model.embed([sample.inputs for sample in samples])
    for index, part in track(enumerate(model.spec.decoder_parts), "Making the importance matrix"):
        hidden = model.run_layer(index, model.load(part), hidden, samples, None, run_ffn, project)
        for name, means in found.items():
            matrix[f"blk.{index}.{name}.weight"] = means.flatten().numpy()
    return matrix


def _through_ffn(ffn: FeedForward, inputs: Inputs) -> tuple[Tensor, Tensors]:
    """Each expert's means are over its own tokens, and before its routing weight."""
    experts, outputs = inputs.routing.count, []
    given, made = torch.zeros(experts, ffn.spec.hidden), torch.zeros(ffn.spec.neurons)
    for x, routing in ffn.chunks(inputs):
        plain = ffn.activations(x, replace(routing, weights=torch.ones_like(routing.weights)))
        outputs.append(ffn.down(routing.weigh(plain), routing))
        given += functional.one_hot(routing.experts, experts).sum(1).T.float() @ x.square()
        made += routing.total(plain.square())
    visits, suffix = inputs.routing.visits[:, None], "_exps" if ffn.spec.experts else ""
    sums = {"gate": given, "up": given, "down": made.view(experts, -1)}
    # To an expert that no token reached, all inputs matter alike.
    means = {f"ffn_{name}{suffix}": (sums[name] / visits).where(visits > 0, 1) for name in sums}
    return torch.cat(outputs), means
