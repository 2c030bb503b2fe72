"""A transformers model taken apart, so that its layers load and run one at a time."""

import copy
import json
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
import transformers
from accelerate import init_empty_weights
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

from ...predictors.ffn import Tensors
from ...runtime.model.blocks import SEGMENT
from ..sources.checkpoint import Checkpoint
from .attention import IN_STRIPS
from .experts import Experts
from .ffn import Activation, Ffn
from .layouts import Layout, layout_of
from .stored_experts import StoredExperts
from .weights import StoredWeights


@contextmanager
def replaced(parent: nn.Module, name: str, stand_in: nn.Module) -> Iterator[None]:
    original = parent.get_submodule(name)
    parent.set_submodule(name, stand_in)
    try:
        yield
    finally:
        parent.set_submodule(name, original)


def _special_float(value: dict[str, Any]) -> Any:
    """transformers saves infinity as {"__float__": "Infinity"}."""
    return float(value["__float__"]) if value.keys() == {"__float__"} else value


class _StandIn(nn.Module):
    """Notes what it is called with, and gives `result`."""

    def __init__(self, result: Any = None) -> None:
        super().__init__()
        self.result = result

    def forward(self, hidden: Tensor, *arguments: Any, **options: Any) -> Any:
        self.hidden, self.call = hidden, (arguments, options)
        return torch.zeros_like(hidden) if self.result is None else self.result


class _Silent(nn.Module):
    def forward(self, hidden: Tensor) -> Tensor:
        return hidden.new_zeros(())


class Block(nn.Module):
    """One layer with our FFN in it, which maps [windows, tokens, hidden] to the same."""

    def __init__(self, layer: nn.Module, layout: Layout, call: Any) -> None:
        super().__init__()
        self.layer, self.layout, self._call = layer, layout, call

    @property
    def ffn(self) -> Ffn | Experts:
        return getattr(self.layer, self.layout.slot)

    def forward(self, hidden: Tensor) -> Tensor:
        arguments, options = self._call
        output = self.layer(hidden, *arguments, **options)
        return output[0] if isinstance(output, tuple) else output

    def summed(self, hidden: Tensor) -> Tensor:
        """The residual once the FFN's output is added. `finish` makes that the layer's output."""
        if not self.layout.post_norm:
            return self(hidden)
        with replaced(self.layer, self.layout.post_norm, nn.Identity()):
            return self(hidden)

    def finish(self, summed: Tensor) -> Tensor:
        norm = self.layout.post_norm
        return self.layer.get_submodule(norm)(summed) if norm else summed

    def around_ffn(self, hidden: Tensor) -> tuple[Tensor, Tensor]:
        """The FFN's input, and the residual that its output is added to."""
        with replaced(self.layer, self.layout.slot, absent := _StandIn()):
            rest = self.summed(hidden)
        return absent.hidden.view_as(rest), rest


class Network:
    """Holds the embeddings and the head. Every window that it runs has `window` tokens."""

    def __init__(
        self, checkpoint: Checkpoint, window: int, device: torch.device, dtype: torch.dtype
    ) -> None:
        self.spec, self.device, self.dtype = checkpoint.spec, device, dtype
        self.window, self._tied = window, "lm_head.weight" not in checkpoint.stored
        self.stored, self._description = StoredWeights(checkpoint), checkpoint.description
        self.depth, self._layers = len(self.spec.decoder), layout_of(self._description, 0).layers
        self._experts = {
            index: StoredExperts(checkpoint, self.stored, index)
            for index, ffn in enumerate(self.spec.ffns)
            if ffn.experts
        }
        ffn = self.spec.ffns[0]  # a config names one activation for all
        self.activation = Activation(ffn.activation, ffn.activation_threshold)
        # transformers may not know the activation, and our FFN replaces its own anyway.
        settings = json.loads(json.dumps(checkpoint.config), object_hook=_special_float)
        settings |= {self._description.activation_key: "relu", "auto_map": {}}
        with init_empty_weights(include_buffers=False):
            self.model = transformers.AutoModelForCausalLM.from_config(
                transformers.AutoConfig.for_model(**settings), trust_remote_code=False
            )
        if device.type == "cpu" and self.model._supports_attention_backend:
            self.model.set_attn_implementation(IN_STRIPS)
        self._empty_layers = self.model.base_model.get_submodule(self._layers)
        self.model.base_model.set_submodule(self._layers, nn.ModuleList())
        self._load_shared()
        self._calls: list[Any] = []
        _, stand_ins = self._run_around(torch.zeros(1, window, dtype=torch.long), None)
        self._calls = [stand_in.call for stand_in in stand_ins]  # masks and positions

    def embed(self, tokens: Tensor) -> Tensor:
        return self._run_around(tokens, None)[1][0].hidden

    def logits(self, hidden: Tensor) -> Tensor:
        """From the last layer's output."""
        states, _ = self._run_around(torch.zeros(hidden.shape[:2], dtype=torch.long), hidden)
        return self.model.lm_head(states * self.spec.logit_scale)

    def block(self, index: int, activation: Activation | None = None) -> Block:
        """The original's layer, or that with another activation."""
        ffn, layout = self.spec.ffns[index], layout_of(self._description, index)
        layer = copy.deepcopy(self._empty_layers[index])
        shape = (ffn.hidden, ffn.neurons, ffn.gated, ffn.bias)
        activation = activation or self.activation
        ours = Experts(ffn, activation) if ffn.experts else Ffn(*shape, activation)
        layer.set_submodule(layout.slot, ours)
        for name in layout.absorbed:
            layer.set_submodule(name, nn.Identity())
        for name in layout.silenced:
            layer.set_submodule(name, _Silent())
        block, tensors = Block(layer, layout, self._calls[index]), {}
        for name, tensor in self._experts[index].read().items() if ffn.experts else ():
            tensors[f"layer.{layout.slot}.{name}"] = tensor.to(self.dtype, copy=True)
        for source, names in self._sources(index, block).items():
            pieces = self._turned(block, source, self.stored.read(source)).chunk(len(names))
            for name, piece in zip(names, pieces, strict=True):
                tensors[name] = piece.to(self.dtype, copy=True)
        block.load_state_dict({n: t.contiguous() for n, t in tensors.items()}, False, assign=True)
        return block.to(self.device).eval().requires_grad_(False)

    def as_stored(self, index: int, block: Block) -> Tensors:
        """A block's FFN and whatever else is trained, under the checkpoint's own names."""
        tensors = {}
        if experts := self._experts.get(index):
            matrices = experts.holding(block.ffn.state_dict())
            tensors = {self.stored.name(source): tensor for source, tensor in matrices.items()}
        for source, names in self._sources(index, block).items():
            pieces: list[Tensor] = [block.get_parameter(name) for name in names]
            if pieces[0].requires_grad or names[0].startswith(f"layer.{block.layout.slot}."):
                joined = torch.cat(pieces).detach()
                tensors[self.stored.name(source)] = self._turned(block, source, joined)
        return tensors

    @contextmanager
    def whole(self) -> Iterator[Any]:
        """The original with all of its layers in memory."""
        layers = nn.ModuleList(self.block(i).layer for i in range(self.depth))
        with replaced(self.model.base_model, self._layers, layers):
            yield self.model

    def _sources(self, index: int, block: Block) -> dict[str, list[str]]:
        """Each stored tensor, and the block's that it holds: two if gate and up are fused.

        Experts are left to `StoredExperts`.
        """
        sources, ffn = dict[str, list[str]](), f"layer.{block.layout.slot}"
        for name, _ in block.named_parameters():
            source = f"{self._layers}.{index}.{name.removeprefix('layer.')}"
            if name.startswith(f"{ffn}."):
                if index in self._experts:
                    continue
                ours = SEGMENT + name.removeprefix(ffn)
                (source,) = self._description.sources(self.spec.decoder_parts[index], ours)
            sources.setdefault(source, []).append(name)
        return sources

    def _turned(self, block: Block, source: str, tensor: Tensor) -> Tensor:
        """Between our FFN's orientation and the checkpoint's. A Conv1D is [inputs, outputs]."""
        module = source.removeprefix(f"{self._layers}.").rpartition(".")[0]
        in_ffn = block.layout.slot in module.split(".")
        turns = in_ffn and isinstance(self._empty_layers.get_submodule(module), Conv1D)
        return tensor.t() if turns else tensor

    def _load_shared(self) -> None:
        embedding = self.model.get_input_embeddings()
        tied = self._tied
        if tied:
            self.model.lm_head.weight = nn.Parameter(torch.empty(0, device="meta"))
        names = [n for n, _ in self.model.named_parameters() if n != "lm_head.weight" or not tied]
        tensors = {name: self.stored.read(name).to(self.dtype, copy=True) for name in names}
        self.model.load_state_dict(tensors, strict=False, assign=True)
        if tied:
            self.model.lm_head.weight = embedding.weight
        self.model.to(self.device).eval().requires_grad_(False)

    def _run_around(self, tokens: Tensor, result: Tensor | None) -> tuple[Tensor, list[_StandIn]]:
        """Run what comes before and after the layers, as if those gave `result`."""
        if result is None:
            result = torch.zeros(*tokens.shape, self.spec.hidden, dtype=self.dtype)
        result = result.to(self.device)
        given = (result, None) if self.model.config.model_type == "falcon" else result
        stand_ins = [_StandIn(given) for _ in self._empty_layers]
        with replaced(self.model.base_model, self._layers, nn.ModuleList(stand_ins)):
            output = self.model.base_model(tokens.to(self.device), use_cache=False)
        return output.last_hidden_state, stand_ins
