"""Tiny random models of the shapes that PowerInfer runs, and its formula put into transformers."""

from functools import cache

import gguf
import tiny
import torch
import transformers
import variants

FILE = "model.powerinfer.gguf"

_SIZES = tiny.CAUSAL | {"hidden_size": 64}
_GATED = _SIZES | {"intermediate_size": 1024, "num_key_value_heads": 2, "hidden_act": "relu"}
_FALCON = {"new_decoder_architecture": True, "num_kv_heads": 2, "activation": "relu"}
_LINEAR = {"rope_parameters": {"rope_type": "linear", "factor": 2.0, "rope_theta": 500.0}}
# The stock class's model type, and its settings.
MODELS = {
    "llama": ("llama", _GATED | {"num_hidden_layers": 12, "tie_word_embeddings": True}),
    "bamboo": ("mistral", _GATED | _LINEAR),
    "falcon": ("falcon", _SIZES | _FALCON | {"ffn_hidden_size": 1024}),
    "opt": ("opt", _SIZES | {"ffn_dim": 1024, "word_embed_proj_dim": 64}),
}
_FFN_NORMS = ("post_attention_layernorm", "ln_mlp", "final_layer_norm")
_DOWNS = ("down_proj", "dense_4h_to_h", "fc2")


@cache
def make_model(family):
    kind, settings = MODELS[family]
    model = tiny.random_model(transformers.AutoConfig.for_model(kind, **settings))
    # As in a trained model, the residuals share a direction, which keeps most gates shut.
    model.get_input_embeddings().weight.mul_(8)[:, 0] = 12
    for name, tensor in model.named_parameters():
        if name.endswith(("gate_proj.weight", "dense_h_to_4h.weight")):
            tensor[:, 0].uniform_(-0.3, -0.05)
    if family == "bamboo":
        variants.with_formula(model, lambda gate, up: gate.relu() * up.relu())
    return model


def save_checkpoint(family, folder):
    make_model(family).save_pretrained(folder)
    tiny.make_tokenizer(family).save_pretrained(folder)
    if family == "bamboo":
        variants.edit_config(folder, model_type="bamboo")
    return folder


def read_predictors(folder):
    count = len(list(folder.glob("model_*.pt")))
    return [torch.load(folder / f"model_{layer}.pt") for layer in range(count)]


def masked_logits(model, tokens, predictors, threshold=0, masks=None):
    """Also gives, for each layer, which neurons were selected and which would have fired.

    `masks` [layer, token, neuron] are applied in place of those selections.
    """
    in_layers = [(n, m) for n, m in model.named_modules() if any(map(str.isdigit, n.split(".")))]
    norms, downs = ([m for n, m in in_layers if n.endswith(e)] for e in (_FFN_NORMS, _DOWNS))
    selected, firing, hooks = [], [], []

    def predict(_, inputs):
        first, second = (weight.float() for weight in predictors[len(selected)].values())
        selected.append((inputs[0].flatten(0, -2) @ first.T).relu() @ second.T >= threshold)

    def mask(_, inputs):
        activations = inputs[0].flatten(0, -2)
        firing.append(activations != 0)
        activations *= selected[-1] if masks is None else masks[len(selected) - 1]

    for norm, down in zip(norms, downs, strict=True):
        hooks += [norm.register_forward_pre_hook(predict), down.register_forward_pre_hook(mask)]
    logits = tiny.reference_logits(model, tokens)
    for hook in hooks:
        hook.remove()
    return logits, torch.stack(selected), torch.stack(firing)


def read_with_gguf(path, tmp_path):
    content = path.read_bytes()
    assert content.startswith(b"PWRI")
    (tmp_path / "plain.gguf").write_bytes(b"GGUF" + content[4:])
    reader = gguf.GGUFReader(tmp_path / "plain.gguf")
    return reader, {tensor.name: tensor for tensor in reader.tensors}
