"""Tiny bundles that take every shortcut, and transformers with the same thresholds applied."""

from contextlib import contextmanager
from copy import deepcopy

import numpy as np
import pytest
import tiny
import torch
import variants
from hotcold import pipeline
from hotcold.pipeline import estimates
from safetensors.numpy import load_file
from same_weights import dequantised, in_eight_bits

SHORTLIST = 40


@contextmanager
def shortcuts_for_tiny_models():
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(estimates, "_SHORTLISTS", (SHORTLIST,))
        patch.setattr(estimates, "_NARROWEST_COARSE", 0)
        yield


def make_model(name):
    return (tiny if name in tiny.CONFIGS else variants).make_model(name)


def prepare(name, folder, text):
    """The checkpoint is beside the bundle, as `model`."""
    make_model(name).save_pretrained(folder / "model")
    tiny.make_tokenizer(name).save_pretrained(folder / "model")
    with shortcuts_for_tiny_models():
        options = {"data": text, "tokens": 2000, "weights": "f16", "max_kl": 0.1}
        return pipeline.prepare(folder / "model", folder / "bundle", **options)


class Thresholded:
    """A Llama or a Mixtral that skips what docs/formats.md says, from position `prompt` on.

    It counts the rows of weights that those positions read, all of which are equally long.
    """

    def __init__(self, name, bundle, prompt):
        self.model = tiny.random_model(deepcopy(make_model(name).config))
        self.model.set_attn_implementation("half_cache")
        self.model.load_state_dict(
            {
                key: tensor if "norm" in key or "mlp.gate." in key else tensor.half().float()
                for key, tensor in make_model(name).state_dict().items()
            }
        )
        self.prompt, self.ffn_rows = prompt, 0
        self.shared = load_file(bundle / "shared.safetensors")
        for index, layer in enumerate(self.model.model.layers):
            stored = load_file(bundle / f"decoder.{index}.safetensors")
            self._coarsen(layer.self_attn, stored)
            order = stored["ffn.0.original_index"].argsort()
            limits = [
                torch.tensor(stored[f"ffn.0.{kind}_thresholds"][order])
                for kind in ("gate", "contribution")
            ]
            if "ffn.router" in stored:
                self._skip_in_experts(layer.mlp.experts, stored["ffn.routing_thresholds"], limits)
            else:
                self._skip_neurons(layer.mlp, limits)

    def logits(self, tokens, screen_scale):
        with torch.no_grad():
            states = self.model.model(torch.tensor([tokens])).last_hidden_state[0, self.prompt :]
        exact = self.model.lm_head(states)
        screen = torch.tensor(dequantised(self.shared["screen.weight"], states.shape[1]))
        coarse = screen_scale * states @ screen.T
        best = coarse.topk(SHORTLIST).indices
        return coarse.scatter(1, best, exact.gather(1, best)).numpy()

    def _decoded(self, x):
        return (torch.arange(x.shape[-2]) >= self.prompt)[:, None]

    def _coarsen(self, attention, stored):
        for name, letters in ("qkv", "qkv"), ("output", "o"):
            if (copy := stored.get(f"attention.{name}.coarse.weight")) is None:
                continue
            modules = [getattr(attention, f"{letter}_proj") for letter in letters]
            matrix = torch.tensor(dequantised(copy, modules[0].in_features))
            pieces = matrix.split([module.out_features for module in modules])
            for module, piece in zip(modules, pieces, strict=True):
                assert 0.02 < (piece - module.weight).norm() / module.weight.norm() < 0.2

                def coarsely(module, inputs, exact, piece=piece):
                    found = torch.nn.functional.linear(in_eight_bits(inputs[0]), piece, module.bias)
                    return torch.where(self._decoded(exact), found, exact)

                module.register_forward_hook(coarsely)

    def _factors(self, gates, ups, weights, limits, routed):
        decoded = self._decoded(gates)
        kept = routed & ((gates * weights).abs() > limits[0])
        summed = kept & ((gates * weights * ups).abs() > limits[1])
        self.ffn_rows += sum(int((read & decoded).sum()) for read in (routed, kept, summed))
        return gates * weights * ups * (summed | ~decoded)

    def _skip_neurons(self, mlp, limits):
        def forward(x):
            gates, ups = mlp.act_fn(mlp.gate_proj(x)), mlp.up_proj(x)
            return mlp.down_proj(self._factors(gates, ups, 1, limits, gates.isfinite()))

        mlp.forward = forward

    def _skip_in_experts(self, experts, floors, limits):
        def forward(x, chosen, weights):
            every = x.new_zeros(len(x), len(floors)).scatter(1, chosen, weights)
            gates, ups = torch.einsum("th,enh->ten", x, experts.gate_up_proj).chunk(2, -1)
            routed = (every > torch.tensor(floors)).repeat_interleave(gates.shape[2], 1)
            every = every.repeat_interleave(gates.shape[2], 1)
            gates = experts.act_fn(gates).flatten(1)
            factors = self._factors(gates, ups.flatten(1), every, limits, routed)
            return torch.einsum("ten,ehn->th", factors.view_as(ups), experts.down_proj)

        experts.forward = forward


def typical_error(found, wanted):
    """The median position's, since a value at its threshold can fall either way."""
    return np.median(np.abs(found - wanted).mean(1)) / wanted.std()
