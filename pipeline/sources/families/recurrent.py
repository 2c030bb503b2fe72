"""What the families with recurrent layers share: our order of a mixer's inputs, from theirs."""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import TYPE_CHECKING

from ....runtime.model.mixers import Mamba2Spec, MixerSpec
from .family import Config, Convert, Description, Names, Whole

if TYPE_CHECKING:
    from torch import Tensor

Mixer = tuple[MixerSpec, Names, dict[str, Convert]]


def with_mixers(model: Description, mixer: Mixer, mixes: Sequence[bool]) -> Description:
    """In place of attention, in the layers where `mixes` is true."""
    spec, names, convert = mixer
    if len(mixes) != len(model.spec.decoder):
        raise ValueError(f"{len(mixes)} layer types for {len(model.spec.decoder)} layers")
    layers = [
        (spec, *layer.blocks[1:]) if mixed else layer.blocks
        for layer, mixed in zip(model.spec.decoder, mixes, strict=True)
    ]
    names = {"mixer.norm": model.names["decoder"]["attention.norm"]} | names
    return replace(model.with_blocks(layers).named(names), convert=model.convert | convert)


def recurrent_names(module: str) -> Names:
    return {
        "mixer.convolution": f"{module}.conv1d",
        "mixer.step_bias": Whole(f"{module}.dt_bias"),
        "mixer.rates": Whole(f"{module}.A_log"),
        "mixer.inner_norm": f"{module}.norm",
        "mixer.output": f"{module}.out_proj",
    }


def by_tap(stored: "Tensor") -> "Tensor":
    """A convolution's [channels, 1, taps] as [taps, channels]."""
    return stored.flatten(1).T.contiguous()


def mamba2(config: Config, spec: Mamba2Spec, module: str) -> Mixer:
    """They have z, x, B, C and dt, of which the middle three are convolved."""
    limit = config.get("time_step_limit", [0, math.inf])
    # Infinity, as Python, transformers and a manifest write it.
    if list(limit) not in ([0, math.inf], [0, {"__float__": "Infinity"}], [0, None]):
        config.refuse("time_step_limit", limit)
    sizes = [spec.inner, *[spec.groups * spec.key_size] * 2]

    def channels(stored: "Tensor") -> "Tensor":
        import torch

        return torch.cat(stored.split(sizes)[::-1])

    def inputs(stored: "Tensor") -> "Tensor":
        import torch

        gates, convolved, steps = stored.split([spec.inner, spec.channels, spec.heads])
        return torch.cat([channels(convolved), gates, steps])

    names = {"mixer.input": f"{module}.in_proj", "mixer.skips": Whole(f"{module}.D")}
    convert: dict[str, Convert] = {
        "mixer.input.weight": inputs,
        "mixer.input.bias": inputs,
        "mixer.convolution": lambda stored: by_tap(channels(stored)),
        "mixer.convolution.bias": channels,
        "mixer.rates": lambda stored: stored.exp(),
    }
    return spec, recurrent_names(module) | names, convert
