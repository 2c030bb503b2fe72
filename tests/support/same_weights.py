"""transformers' Llama on the very weights that a bundle holds, read as docs/formats.md describes.

Nothing here decodes or computes with hotcold's code, so the two differ only by float noise.
"""

import json
from dataclasses import dataclass
from itertools import islice

import numpy as np
import tiny
import torch
import transformers
from hotcold.runtime.model.batch import Batch
from safetensors.numpy import load_file

_FORMATS = {64: "f16", 34: "q8_0", 18: "q4_0", 17: "mxfp4", 13: "q3"}  # by a block's bytes
_LEVELS = {
    "nl4": [-32, -26, -21, -16, -12, -9, -6, -3, 0, 3, 6, 10, 14, 18, 23, 29],
    "nl3": [-16, -10, -6, -3, 0, 3, 7, 12],
    "nl2": [-16, -7, 0, 9],
}


def _with_a_half_cache(module, queries, keys, values, mask, **options):
    attend = transformers.AttentionInterface()["sdpa"]
    return attend(module, queries, keys.half().float(), values.half().float(), mask, **options)


transformers.AttentionInterface.register("half_cache", _with_a_half_cache)


def format_of(rows, width):
    return _FORMATS[rows.shape[1] // -(-width // 32)]


def dequantised(rows, width, format=None):
    """Bytes [rows, row bytes] as floats [rows, width]. Uneven levels do not show in their size."""
    format, blocks = format or format_of(rows, width), -(-width // 32)
    if format == "f16":
        return rows.view(np.float16)[:, :width].astype(np.float32)
    size = rows.shape[1] // blocks
    groups = np.split(rows, range(8 * size, rows.shape[1], 8 * size), 1)
    return np.hstack([_group(group, group.shape[1] // size, format) for group in groups])[:, :width]


def _group(group, blocks, format):
    scales, payload = np.split(group, [blocks * (2 if format in ("q8_0", "q4_0") else 1)], 1)
    words = payload.reshape(len(group), -1, blocks, 4).swapaxes(1, 2)  # [rows, blocks, words, 4]
    if format in ("q3", "nl3"):
        fourth = sum((words[:, :, [word]] & 0x11) << (word + 1) for word in range(3))
        words = np.concatenate([words & 0xEE, fourth], 2)
    if format == "nl2":
        words = np.concatenate([words & 0x33, words >> 2 & 0x33], 2)
    payload = words.reshape(len(group), blocks, -1)
    if format in ("q3", *_LEVELS):
        codes = np.concatenate([payload % 16, payload // 16], 2) // (2 if "3" in format else 1)
        table = np.array(_LEVELS.get(format, range(-4, 4)))
        sign, bits = np.divmod(scales[..., None].astype(int), 128)
        largest = (1 - 2 * sign) * (1 + bits % 8 / 8) * 2.0 ** (bits // 8 - 10)
        return (largest * table[codes] / -table[0]).astype(np.float32).reshape(len(group), -1)
    if format == "mxfp4":
        sign, size = np.divmod(np.concatenate([payload % 16, payload // 16], 2).astype(int), 8)
        levels = np.array([0, 0.5, 1, 1.5, 2, 3, 4, 6])[size] * (1 - 2 * sign)
        weights = levels * 2.0 ** (scales[..., None] - 127.0)
        return weights.astype(np.float32).reshape(len(group), -1)
    if format == "q8_0":
        levels = payload.astype(np.int8)
    else:
        levels = np.concatenate([payload % 16, payload // 16], 2).astype(np.int8) - 8
    weights = scales.copy().view(np.float16).astype(np.float32)[..., None] * levels
    return weights.reshape(len(group), -1)


def in_eight_bits(x):
    blocks = [(block, block.abs().amax(-1, keepdim=True) / 127) for block in x.split(32, -1)]
    return torch.cat([(block / step).nan_to_num().round() * step for block, step in blocks], -1)


def _load(path):
    """A part's tensors, and under "formats" what any manifest beside it says of them."""
    manifest = path.with_name("manifest.json")
    files = json.loads(manifest.read_text())["files"] if manifest.is_file() else {}
    return load_file(path) | {"formats": files.get(path.name, {}).get("formats", {})}


def _fill(linear, tensors, name, rows=slice(None)):
    stored, width = tensors[f"{name}.weight"][rows], linear.in_features
    format = tensors["formats"].get(f"{name}.weight") or format_of(stored, width)
    linear.weight.data = torch.tensor(dequantised(stored, width, format))
    if linear.bias is not None:
        linear.bias.data = torch.tensor(tensors[f"{name}.bias"][rows])
    if format != "f16":
        linear.register_forward_pre_hook(lambda _, inputs: in_eight_bits(inputs[0]))
    return linear


class SameWeights:
    """`name` is one of the tiny Llamas, and `folder` holds its parts."""

    def __init__(self, name, folder):
        self.llama, shared = tiny.make_model(name), _load(folder / "shared.safetensors")
        body, hidden = self.llama.model, self.llama.config.hidden_size
        self.llama.config._attn_implementation = "half_cache"
        embedding = torch.tensor(dequantised(shared["embedding.weight"], hidden))
        body.embed_tokens = torch.nn.Embedding.from_pretrained(embedding)
        body.norm.weight.data = torch.tensor(shared["decoder.norm.gain"])
        _fill(self.llama.lm_head, shared, "head" if "head.weight" in shared else "embedding")
        self.layers = body.layers
        self.stored = [_load(path) for path in sorted(folder.glob("decoder.*.safetensors"))]
        for layer, tensors in zip(self.layers, self.stored, strict=True):
            attention, mlp, first = layer.self_attn, layer.mlp, 0
            layer.input_layernorm.weight.data = torch.tensor(tensors["attention.norm.gain"])
            layer.post_attention_layernorm.weight.data = torch.tensor(tensors["ffn.norm.gain"])
            for linear in attention.q_proj, attention.k_proj, attention.v_proj:
                _fill(linear, tensors, "attention.qkv", slice(first, first + linear.out_features))
                first += linear.out_features
            _fill(attention.o_proj, tensors, "attention.output")
            _fill(mlp.gate_proj, tensors, "ffn.0.gate")
            _fill(mlp.up_proj, tensors, "ffn.0.up")
            name = "ffn.0.down.weight"
            down = dequantised(tensors[name], hidden, tensors["formats"].get(name))
            mlp.down_proj.weight.data = torch.tensor(down.T)
            if mlp.down_proj.bias is not None:
                mlp.down_proj.bias.data = torch.tensor(tensors["ffn.0.down.bias"])

    def attention(self, index, x):
        layer, causal = self.layers[index], torch.ones(1, 1, len(x), len(x)).tril().log()
        rotation = self.llama.model.rotary_emb(x, torch.arange(len(x))[None])
        inputs = layer.input_layernorm(x)[None]
        return layer.self_attn(inputs, position_embeddings=rotation, attention_mask=causal)[0][0]

    def ffn(self, index, x, kept=1):
        mlp, x = self.layers[index].mlp, self.layers[index].post_attention_layernorm(x)
        return mlp.down_proj(mlp.act_fn(mlp.gate_proj(x)) * mlp.up_proj(x) * kept)

    def head(self, x):
        return self.llama.lm_head(self.llama.model.norm(x))

    def kept(self, index, x):
        """The neurons that the layer's stored selector keeps."""
        mlp, x = self.layers[index].mlp, self.layers[index].post_attention_layernorm(x)
        tensors, gates = self.stored[index], mlp.act_fn(mlp.gate_proj(x))
        kept = gates.abs() > torch.tensor(tensors.get("ffn.0.gate_thresholds", -1))
        if (limits := tensors.get("ffn.0.contribution_thresholds")) is not None:
            kept &= (gates * mlp.up_proj(x)).abs() > torch.tensor(limits)
        if "ffn.0.predictor.scores.bias" in tensors:
            for name in "ffn.0.predictor.features", "ffn.0.predictor.scores":
                linear = torch.nn.Linear(x.shape[1], 1).requires_grad_(False)
                x = _fill(linear, tensors, name)(x).relu()
            kept &= x > 0
        return kept

    def logits(self, tokens, run=None):
        """A whole pass at f16: dense, or with the neurons that were kept in `run`."""
        x = self.llama.model.embed_tokens(torch.tensor(tokens))
        for index in range(len(self.layers)):
            x = x + self.attention(index, x)
            x = x + self.ffn(index, x, self._checked_kept(index, x, run) if run else 1)
        return self.head(x)

    def block_errors(self, run):
        """[blocks, positions]: how far each block's result is off, given the input that it had."""
        x, pairs = self.llama.model.embed_tokens(torch.tensor(run.tokens)), []
        for index, (before, after, _) in enumerate(run.layers):
            pairs.append((before - x, self.attention(index, x)))
            kept = self._checked_kept(index, before, run)
            pairs.append((after - before, self.ffn(index, before, kept)))
            x = after
        errors = [(found - wanted).norm(dim=1) / wanted.norm(dim=1) for found, wanted in pairs]
        wanted = self.head(x[-len(run.logits) :])
        errors.append(torch.zeros(len(x)))
        errors[-1][-len(wanted) :] = (run.logits - wanted).norm(dim=1) / wanted.norm(dim=1)
        return torch.stack(errors)

    def _checked_kept(self, index, x, run):
        """The run's own choice: a score near zero can fall either way in another program."""
        found, wanted = run.layers[index][2], self.kept(index, x)
        differing = (found != wanted)[run.sparse].sum()
        assert differing <= 8 + 0.01 * wanted[run.sparse].sum(), "other neurons are kept"
        return found


@dataclass
class Run:
    """What the runtime did with a dense prompt and then one token at a time."""

    tokens: list
    sparse: slice  # the positions that took the sparse path
    logits: torch.Tensor  # from the prompt's last position on
    layers: list  # the hidden states before and after each FFN, and what it kept


def recorded(model, cache, tokens, prompt, dense_steps=0):
    seen, entering = [[] for _ in model.spec.ffns], []
    sparse = slice(prompt, len(tokens) - dense_steps)

    def run_and_note(operation, batch):
        if operation.ffn and not entering:  # before its predictor, if it has one
            entering.append(model.backend.read())
        operation.run(batch)
        if operation.kind == "ffn":
            kept = np.ones((len(batch), model.spec.ffns[operation.index].neurons), bool)
            if batch.mode == "sparse":
                kept &= operation.ffn.activity(batch, 0).summed(model.weights.ffns[operation.index])
            seen[operation.index].append((entering.pop(), model.backend.read(), kept))

    model.start(cache)
    logits = [model.forward(Batch.prefill(cache, tokens[:prompt]), run_and_note)[0]]
    for token in tokens[prompt:]:
        logits.append(model.decode(cache, token, cache.length >= sparse.stop, run_and_note))
    layers = [[torch.tensor(np.vstack(c)) for c in zip(*calls, strict=True)] for calls in seen]
    return Run(tokens, sparse, torch.tensor(np.array(logits)), layers)


def assert_computes_the_same(model, reference):
    """Block by block, since an input that rounds the other way would spread through the layers.

    That happens at one position in a hundred, and moves its block by up to 0.01; in attention,
    later ones too. So each position is tried with three texts, or six, and the best must be exact.
    """
    texts, cache = np.random.default_rng(0).integers(3, tiny.VOCABULARY, (6, 8)), model.new_cache()
    runs = (recorded(model, cache, text.tolist(), prompt=5, dense_steps=1) for text in texts)
    errors = torch.stack([reference.block_errors(run) for run in islice(runs, 3)])
    if errors.amin(0).max() >= 4e-4:
        errors = torch.stack([*errors, *map(reference.block_errors, runs)])
    assert errors.amin(0).max() < 4e-4, "a block is off in every text"
    assert errors.max() < 0.05, "a block is far off in one text"
