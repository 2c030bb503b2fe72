"""A transformers model taken apart, so that its layers load and run one at a time."""

import copy
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
import transformers
from accelerate import init_empty_weights
from torch import Tensor, nn

from ...predictors.ffn import Tensors
from ..checkpoint import Checkpoint
from .attention import IN_STRIPS
from .ffn import Activation, Ffn
from .layouts import layout_of
from .weights import StoredWeights


@contextmanager
def replaced(parent: nn.Module, name: str, stand_in: nn.Module) -> Iterator[None]:
    original = parent.get_submodule(name)
    parent.set_submodule(name, stand_in)
    try:
        yield
    finally:
        parent.set_submodule(name, original)


class _StandIn(nn.Module):
    """Notes what it is called with, and gives `result`."""

    def __init__(self, result: Any = None) -> None:
        super().__init__()
        self.result = result

    def forward(self, hidden: Tensor, *arguments: Any, **options: Any) -> Any:
        self.hidden, self.call = hidden, (arguments, options)
        return torch.zeros_like(hidden) if self.result is None else self.result


class Block(nn.Module):
    """One layer with our FFN in it, which maps [windows, tokens, hidden] to the same."""

    def __init__(self, layer: nn.Module, slot: str, post_norm: str, call: Any) -> None:
        super().__init__()
        self.layer, self._slot, self._post_norm, self._call = layer, slot, post_norm, call

    @property
    def ffn(self) -> Ffn:
        return getattr(self.layer, self._slot)

    def forward(self, hidden: Tensor) -> Tensor:
        arguments, options = self._call
        output = self.layer(hidden, *arguments, **options)
        return output[0] if isinstance(output, tuple) else output

    def summed(self, hidden: Tensor) -> Tensor:
        """The residual once the FFN's output is added. `finish` makes that the layer's output."""
        if not self._post_norm:
            return self(hidden)
        with replaced(self.layer, self._post_norm, nn.Identity()):
            return self(hidden)

    def finish(self, summed: Tensor) -> Tensor:
        return self.layer.get_submodule(self._post_norm)(summed) if self._post_norm else summed

    def around_ffn(self, hidden: Tensor) -> tuple[Tensor, Tensor]:
        """The FFN's input, and the residual that its output is added to."""
        with replaced(self.layer, self._slot, absent := _StandIn()):
            rest = self.summed(hidden)
        return absent.hidden.view_as(rest), rest


class Network:
    """Holds the embeddings and the head. Every window that it runs has `window` tokens."""

    def __init__(
        self, checkpoint: Checkpoint, window: int, device: torch.device, dtype: torch.dtype
    ) -> None:
        self.architecture, self.device, self.dtype = checkpoint.architecture, device, dtype
        self.window, self._tied = window, "lm_head.weight" not in checkpoint.stored
        self.layout, self.stored = layout_of(checkpoint.config), StoredWeights(checkpoint)
        self.activation = Activation(
            self.architecture.activation, self.architecture.activation_threshold
        )
        # transformers may not know the activation, and our FFN replaces its own anyway.
        settings = checkpoint.config | {self.layout.activation_key: "relu", "auto_map": {}}
        with init_empty_weights(include_buffers=False):
            self.model = transformers.AutoModelForCausalLM.from_config(
                transformers.AutoConfig.for_model(**settings), trust_remote_code=False
            )
        if device.type == "cpu" and self.model._supports_attention_backend:
            self.model.set_attn_implementation(IN_STRIPS)
        self._empty_layers = self.model.get_submodule(self.layout.layers)
        self.model.set_submodule(self.layout.layers, nn.ModuleList())
        self._load_shared()
        self._calls: list[Any] = []
        _, stand_ins = self._run_around(torch.zeros(1, window, dtype=torch.long), None)
        self._calls = [stand_in.call for stand_in in stand_ins]  # masks and positions

    def embed(self, tokens: Tensor) -> Tensor:
        return self._run_around(tokens, None)[1][0].hidden

    def logits(self, hidden: Tensor) -> Tensor:
        """From the last layer's output."""
        states, _ = self._run_around(torch.zeros(hidden.shape[:2], dtype=torch.long), hidden)
        return self.model.lm_head(states)

    def block(self, index: int, activation: Activation | None = None) -> Block:
        """The original's layer, or that with another activation."""
        model, layout = self.architecture, self.layout
        layer = copy.deepcopy(self._empty_layers[index])
        shape = (model.hidden, model.neurons, model.gated, model.ffn_bias)
        layer.set_submodule(layout.slot, Ffn(*shape, activation or self.activation))
        for name in layout.absorbed:
            layer.set_submodule(name, nn.Identity())
        post_norm = layout.post_norm if model.blocks == "post-norm" else ""
        block = Block(layer, layout.slot, post_norm, self._calls[index])
        block.ffn.constant = torch.zeros(model.hidden)
        tensors = {}
        for name, _ in block.named_parameters():
            source, transposed = self._source(index, name)
            tensor = self.stored.read(source)
            tensors[name] = (tensor.T if transposed else tensor).to(self.dtype, copy=True)
        block.load_state_dict({n: t.contiguous() for n, t in tensors.items()}, False, assign=True)
        return block.to(self.device).eval().requires_grad_(False)

    def as_stored(self, index: int, block: Block) -> Tensors:
        """A block's FFN and whatever else is trained, under the checkpoint's own names."""
        tensors = {}
        for name, tensor in block.named_parameters():
            if tensor.requires_grad or name.startswith(f"layer.{self.layout.slot}."):
                source, transposed = self._source(index, name)
                tensors[self.stored.name(source)] = (tensor.T if transposed else tensor).detach()
        return tensors

    @contextmanager
    def whole(self) -> Iterator[Any]:
        """The original with all of its layers in memory."""
        layers = nn.ModuleList(self.block(i).layer for i in range(self.architecture.layers))
        with replaced(self.model, self.layout.layers, layers):
            yield self.model

    def _source(self, index: int, name: str) -> tuple[str, bool]:
        """The name in transformers of a block's tensor, and whether it is transposed there."""
        layout, name = self.layout, name.removeprefix("layer.")
        module, _, rest = name.partition(".")
        if module != layout.slot:
            return f"{layout.layers}.{index}.{name}", False
        matrix, kind = rest.split(".")
        transposed = layout.transposed and kind == "weight"
        return f"{layout.layers}.{index}.{layout.matrices[matrix]}.{kind}", transposed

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
            result = torch.zeros(*tokens.shape, self.architecture.hidden, dtype=self.dtype)
        result = result.to(self.device)
        given = (result, None) if self.model.config.model_type == "falcon" else result
        stand_ins = [_StandIn(given) for _ in self._empty_layers]
        with replaced(self.model, self.layout.layers, nn.ModuleList(stand_ins)):
            output = self.model.base_model(tokens.to(self.device), use_cache=False)
        return output.last_hidden_state, stand_ins
