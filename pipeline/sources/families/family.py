"""What a model family must say about itself."""

import math
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Annotated, Any, NoReturn

import msgspec

from ....runtime.model.blocks import Activation, AttentionSpec
from ....runtime.model.spec import MOST_LAYERS, Block, LayerSpec, ModelSpec
from ....runtime.system.errors import HotcoldError

if TYPE_CHECKING:
    from torch import Tensor

Fields = dict[str, Any]  # some of a spec's
Names = dict[str, str | tuple[str, ...]]
Convert = Callable[..., "Tensor"]

_ACTIVATIONS: dict[str, Activation] = {
    "relu": "relu",
    "relu2": "relu2",
    "fatrelu": "fatrelu",
    "drelu": "drelu",
    "silu": "silu",
    "swish": "silu",
    "gelu": "gelu",
    "gelu_new": "gelu_tanh",
    "gelu_fast": "gelu_tanh",
    "gelu_tanh": "gelu_tanh",
    "gelu_pytorch_tanh": "gelu_tanh",
}

# Settings that cannot change the logits: bookkeeping, training, and defaults for generating.
_HARMLESS = re.compile(
    r"_.*|.*_version|.*_token_id|.*dropout.*|.*layerdrop|init(ializer)?_.*|output_.*|return_dict.*"
    r"|(torch_)?dtype|architectures|model_type|use_cache|tokenizer_class|transformers\.js_config"
    r"|is_.*_config|unsloth_.*|gradient_checkpointing|id2label|label2id|num_labels|problem_type"
    r"|finetuning_task|prefix|task_specific_params|torchscript|use_bfloat16|tf_legacy_loss"
    r"|chunk_size_feed_forward|(min|max)_length|do_sample|early_stopping|num_beam.*|temperature"
    r"|top_[kp]|typical_p|.*_penalty|.*no_repeat_ngram_size|bad_words_ids|num_return_sequences"
    r"|.*suppress_tokens|remove_invalid_values|pretraining_tp|name_or_path|auto_map|.*_pdrop"
    r"|attn_implementation|use_flash_att.*|is_decoder|max_new_tokens|cache_implementation"
)
# Settings that transformers acts on whatever the model's class, or that promise more tensors.
_NEVER_IGNORED = re.compile(
    r"per_layer_config|text_config|attention_chunk_size|kv_sharing_modes|num_kv_shared_layers"
    r"|pruned_heads|add_cross_attention|is_encoder_decoder|transformers_weights|.*shared_expert.*"
)
_REQUIRED: Any = object()
_replace = msgspec.structs.replace


class Whole(str):
    """A tensor's whole name, where a module's is usual."""


def parse_activation(text: str) -> Fields:
    """The value of `--activation`."""
    name, colon, parameter = text.lower().partition(":")
    if name in _ACTIVATIONS and name != "fatrelu" and not colon:
        return {"activation": _ACTIVATIONS[name]}
    try:
        threshold = float(parameter)
    except ValueError:
        threshold = math.nan
    if name != "fatrelu" or not 0 <= threshold < math.inf:
        raise HotcoldError(
            f"{text!r} is not an activation. Choose relu, relu2, drelu, silu, gelu, gelu_new, "
            "or fatrelu with its threshold, as in fatrelu:0.01."
        )
    return {"activation": "fatrelu", "activation_threshold": threshold}


class Config:
    """A `config.json` that notes which settings were read, so that none is silently ignored."""

    def __init__(self, settings: dict[str, Any], activation: str | None = None) -> None:
        self._settings = settings
        self._read: set[str] = set()
        self._sections: list[Config] = []
        self.scaled_context = 0  # what RoPE scaling stretches the context to
        self.activation_key = ""
        self.given_activation = None if activation is None else parse_activation(activation)

    def get(self, name: str, default: Any = _REQUIRED) -> Any:
        """`name` may be several spellings, as in `new|old`. The first that is set counts."""
        spellings = name.split("|")
        self.ignore(*spellings)
        for spelling in spellings:
            if (value := self._settings.get(spelling)) is not None:
                return value
        if default is _REQUIRED:
            raise HotcoldError(
                f"config.json has no {spellings[0]}. Check that it is the model's own."
            )
        return default

    def section(self, settings: dict[str, Any]) -> "Config":
        """Nested settings, which count among these."""
        self._sections.append(Config(settings))
        return self._sections[-1]

    def assume(self, **defaults: Any) -> None:
        """Where a family's defaults differ from those of the relative that reads its config."""
        self.ignore(*defaults)
        missing = {name: value for name, value in defaults.items() if self.get(name, None) is None}
        self._settings = self._settings | missing

    def override(self, **settings: Any) -> None:
        """For a family that spells these otherwise than the relative that reads its config."""
        self._settings = self._settings | settings

    def layers(self, name: str = "num_hidden_layers") -> int:
        """Checked at once, since something is listed for each."""
        return msgspec.convert(self.get(name), Annotated[int, msgspec.Meta(ge=0, le=MOST_LAYERS)])

    def nullable(self, name: str, default: Any) -> Any:
        """For a setting that null turns off, and that is on when it is left out."""
        self.ignore(name)
        return self._settings.get(name, default)

    def ignore(self, *names: str) -> None:
        self._read.update(names)

    def require(self, name: str, supported: Any) -> None:
        if (value := self.get(name, supported)) != supported:
            self.refuse(name, value)

    def activation(self, name: str, default: str, gated: bool) -> Fields:
        """Of an FFN's spec."""
        value, self.activation_key = self.get(name, default), name.partition("|")[0]
        self.ignore("hidden_act_param")
        if self.given_activation:
            fields = self.given_activation
        elif value == "fatrelu":
            fields = {"activation": value, "activation_threshold": self.get("hidden_act_param")}
        elif value in _ACTIVATIONS:
            fields = {"activation": _ACTIVATIONS[value]}
        else:
            self.refuse(name, value)
        if fields["activation"] == "drelu" and not gated:
            raise HotcoldError("drelu needs an up matrix, and this model has none. Choose relu.")
        return fields | {"gated": gated}

    def own_activation(self, name: str, default: str) -> Activation:
        """Of what is not the FFN, and so keeps it whatever was given."""
        if (value := self.get(name, default)) not in _ACTIVATIONS:
            self.refuse(name, value)
        return _ACTIVATIONS[value]

    def refuse(self, name: str, value: Any) -> NoReturn:
        raise HotcoldError(
            f"config.json sets {name} to {value!r}, which hotcold does not support. "
            "Choose a model without that setting."
        )

    def unread(self) -> list[str]:
        """The settings that are on, and that nothing has read. Null, false and empty are off."""
        names = [name for name, value in self._settings.items() if value and name not in self._read]
        for name in filter(_NEVER_IGNORED.fullmatch, names):
            self.refuse(name, self._settings[name])
        nested = [name for own in self._sections for name in own.unread() if name not in self._read]
        return [name for name in names if not _HARMLESS.fullmatch(name)] + nested


@dataclass(frozen=True)
class Description:
    """One checkpoint's spec, and where its tensors are.

    `names` maps `shared`, `decoder` and `encoder` to our module names and the checkpoint's, in
    which `{}` is the layer. An entry such as `decoder.3` has what differs in that layer. A norm's
    gain is its `weight`. Where our name ends in `.weight`, the checkpoint's is a tensor's whole
    name. A tensor's sources are passed to its function in `convert`, or if it has none are joined
    by rows.
    """

    spec: ModelSpec
    names: dict[str, Names]
    # By our tensor name, or for one layer only as in `decoder.3/attention.qkv.weight`.
    convert: dict[str, Convert] = field(default_factory=dict)
    # By our tensor name: constants of the model's formula, which are folded into its weights.
    scales: dict[str, float] = field(default_factory=dict)
    # By layer and tensor, as above: its share of a source that all the layers have in common.
    cuts: dict[str, tuple[slice, ...]] = field(default_factory=dict)
    unused: str = "$^"  # a pattern for the checkpoint's tensors that are not needed
    # Copies of the embedding, other than a tied head. Any one may be stored in its place.
    embedding_copies: tuple[str, ...] = ()
    needs_bos: bool = False  # trained with a first token that its tokenizer may leave out
    stock_type: str | None = None  # the nearest model_type in transformers, if it lacks this one
    other_spellings: tuple["Description", ...] = ()  # of which only `names` and `convert` count
    # Fields of version 1's flat record that the spec does not give back. Identities hash them.
    stated: Fields = field(default_factory=dict)
    # `describe` fills in the rest.
    activation_key: str = ""  # the setting that names the FFN's activation
    ignored: tuple[str, ...] = ()  # settings that the model's class does not read
    is_tower: bool = False  # the text model of one that also sees or hears
    has_own_code: bool = False  # so that transformers' class is no guide to what it ignores

    def changed(self, name: str, **fields: Any) -> "Description":
        """With other fields in the decoder's blocks of that name. A list is by layer."""
        layers = self.spec.decoder
        for key, values in fields.items():
            if isinstance(values, list) and len(values) != len(layers):
                raise ValueError(f"{len(values)} values of {name} {key} for {len(layers)} layers")

        def change(index: int, layer: LayerSpec) -> LayerSpec:
            own = {key: v[index] if isinstance(v, list) else v for key, v in fields.items()}
            blocks = (_replace(b, **own) if b.name == name else b for b in layer.blocks)
            return _replace(layer, blocks=tuple(blocks))

        decoder = tuple(change(index, layer) for index, layer in enumerate(layers))
        return replace(self, spec=_replace(self.spec, decoder=decoder))

    def with_blocks(self, layers: Sequence[tuple[Any, ...]]) -> "Description":
        decoder = tuple(LayerSpec(blocks=blocks) for blocks in layers)
        return replace(self, spec=_replace(self.spec, decoder=decoder))

    def named(self, names: Names, part: str = "decoder") -> "Description":
        return replace(self, names=self.names | {part: self.names.get(part, {}) | names})

    def nested(self, body: str, head: str = "") -> "Description":
        """With a prefix on the checkpoint's names."""

        def moved(name: str) -> str:
            return type(name)((head if name == "lm_head" else body) + name)

        def all_moved(theirs: str | tuple[str, ...]) -> str | tuple[str, ...]:
            return moved(theirs) if isinstance(theirs, str) else tuple(map(moved, theirs))

        names = {p: {ours: all_moved(own[ours]) for ours in own} for p, own in self.names.items()}
        return replace(self, names=names)

    def with_windows(self, windows: Sequence[int]) -> "Description":
        """One for each layer, or none."""
        windowed = self.changed("attention", window=list(windows)) if windows else self
        return replace(windowed, stated=self.stated | {"windows": tuple(windows)})

    def sources(self, part: str, tensor: str) -> list[str]:
        """The checkpoint's tensors that one of ours is made from."""
        stack, _, layer = part.partition(".")
        names = self.names[stack] | self.names.get(part, {})
        if tensor in names:
            found, suffix = names[tensor], "" if tensor.endswith(".weight") else ".weight"
        else:
            module, _, kind = tensor.rpartition(".")
            found, suffix = names[module], ".bias" if kind == "bias" else ".weight"
        listed = [found] if isinstance(found, str) else found
        return [name.format(layer) + ("" if type(name) is Whole else suffix) for name in listed]

    def converter(self, part: str, tensor: str) -> Convert | None:
        return self.convert.get(f"{part}/{tensor}") or self.convert.get(tensor)


def gains_from_zero(model: Description) -> Description:
    """For norms that multiply by one more than they store. Those with a converter do not."""
    gains = (n for p in model.spec.parts for n in model.spec.tensors(p) if n.endswith(".gain"))
    return replace(model, convert=dict.fromkeys(gains, lambda stored: 1 + stored) | model.convert)


def alike(depth: int, *blocks: Block, parallel: bool = False) -> tuple[LayerSpec, ...]:
    """So many layers of the same blocks."""
    return (LayerSpec(blocks=blocks, parallel=parallel),) * depth


def even_heads(hidden: int, heads: int) -> Fields:
    """Of attention whose heads share the model's width, each with its own keys and values."""
    size = hidden // heads
    return {"heads": heads, "kv_heads": heads, "head_size": size, "scale": size**-0.5}


def ungroup_qkv(attention: AttentionSpec) -> dict[str, Convert]:
    """For a fused matrix that has, for each KV head in turn, its queries, its key and its value."""

    def convert(fused: "Tensor") -> "Tensor":
        import torch

        groups = fused.reshape(attention.kv_heads, -1, *fused.shape[1:])
        sizes = [attention.query_rows // attention.kv_heads, *[attention.head_size] * 2]
        return torch.cat([rows.flatten(0, 1) for rows in groups.split(sizes, 1)])

    return {"attention.qkv.weight": convert, "attention.qkv.bias": convert}
