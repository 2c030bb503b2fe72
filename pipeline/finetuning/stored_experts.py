"""A layer's experts as its checkpoint stores them: one by one, or fused in a few tensors."""

from collections.abc import Iterator

from torch import Tensor

from ...predictors.ffn import Tensors
from ...runtime.model.blocks import DOWN, GATE, ROUTER, SEGMENT, UP
from ...runtime.system.errors import HotcoldError
from ..sources.checkpoint import Checkpoint
from .weights import StoredWeights


class StoredExperts:
    def __init__(self, checkpoint: Checkpoint, stored: StoredWeights, index: int) -> None:
        part = checkpoint.spec.decoder_parts[index]
        self._spec, self._stored = checkpoint.spec.ffn(part), stored
        names = (ROUTER, GATE, UP, DOWN)
        self._sources = {name: checkpoint.spelling.sources(part, name) for name in names}

    def read(self) -> Tensors:
        """By their names in `Experts`."""
        (router,) = self._sources[ROUTER]
        return {"router": self._stored.read(router)} | dict(self._views(self._matrices()))

    def holding(self, trained: Tensors) -> Tensors:
        """The checkpoint's tensors, with these in place of what `read` gives."""
        matrices = {source: tensor.clone() for source, tensor in self._matrices().items()}
        for name, view in self._views(matrices):
            view.copy_(trained[name])
        return matrices

    def _matrices(self) -> Tensors:
        sources = {source for name in (GATE, UP, DOWN) for source in self._sources[name]}
        return {source: self._stored.read(source) for source in sorted(sources)}

    def _views(self, matrices: Tensors) -> Iterator[tuple[str, Tensor]]:
        """Each expert's matrices, within those. A shared MLP is cut into experts."""
        spec, fused = self._spec, self._sources[GATE] == self._sources[UP]
        for name in GATE, UP, DOWN:
            stored = [matrices[source] for source in self._sources[name]]
            if fused and name != DOWN:  # gates are above ups
                stored = [both.chunk(2, -2)[name == UP] for both in stored]
            single = [each for one in stored for each in (one.unbind() if one.ndim == 3 else [one])]
            side = int(name == DOWN)  # along which the neurons lie
            views = [view for each in single for view in each.split(spec.expert_width, side)]
            shapes = [(view.shape[side], view.shape[1 - side]) for view in views]
            if shapes != [(spec.expert_width, spec.hidden)] * spec.expert_count:
                raise HotcoldError(
                    f"{self._sources[name][0]} has another shape than config.json says. "
                    "Check that both are the model's own."
                )
            for expert, view in enumerate(views):
                yield f"experts.{expert}{name.removeprefix(SEGMENT)}", view
