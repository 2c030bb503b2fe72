"""A tiny random model of each architecture, through llama.cpp's converter. real_gguf.py runs this.

The file must compute what the checkpoint does, and what llama.cpp makes of it.
"""

import json
import os
import subprocess
import sys
from pathlib import Path

import current
import gguf
import llama_cpp_reference as theirs
import numpy as np
import pytest
import tiny
import torch
import variants
from gguf_files import OUTLINES, filled, outline_of, write
from hotcold.pipeline.sources.checkpoint import Checkpoint
from safetensors.torch import load_file, save_file
from stock_logits import float_logits, random_sample

CONVERTER = Path(os.environ["HOTCOLD_CONVERTER"])
# The converter knows only published tokenizers, so it is given ours as a plain byte-level one.
DRIVER = """
import json, sys, traceback, transformers
transformers.AutoTokenizer.from_pretrained = transformers.PreTrainedTokenizerFast.from_pretrained
sys.path.insert(0, sys.argv[1])
import convert_hf_to_gguf, conversion
from conversion.base import TextModel
conversion.load_all_models()
def descendants(kind):
    return [kind, *(each for child in kind.__subclasses__() for each in descendants(child))]
for kind in descendants(TextModel):
    kind.set_vocab, kind.get_vocab_base_pre = TextModel._set_vocab_gpt2, lambda *_: "gpt-2"
# transformers' defaults would make it take a dense Nemotron-H for a mixture.
def load_hparams(folder, *rest, usual=conversion.base.ModelBase.load_hparams, **options):
    stated = json.loads((folder / "config.json").read_text())
    dense = "-" in stated.get("hybrid_override_pattern", "")
    return stated | {"num_hidden_layers": 4} if dense else usual(folder, *rest, **options)
conversion.base.ModelBase.load_hparams = staticmethod(load_hparams)
for line in sys.stdin:
    sys.argv[1:] = json.loads(line)
    try:
        convert_hf_to_gguf.main()
        print("answer", json.dumps(""), flush=True)
    except BaseException:
        print("answer", json.dumps(traceback.format_exc()), flush=True)
"""

_NO_WINDOW = {"sliding_window": None, "use_sliding_window": False, "layer_types": None}
_GEMMA_3 = {"query_pre_attn_scalar": 24, "sliding_window_pattern": 6, "num_hidden_layers": 6}
_OLD_NAMES = {"layer_types": ["attention"] * 2, "position_embedding_type": "rope"}
_MAMBA = {"mamba_n_groups": 2, "mamba_expand": 2, "mamba_d_conv": 4, "rms_norm_eps": 1e-5}
_MAMBA |= {"mamba_proj_bias": False}
_GPT_OSS_YARN, _OLMO_YARN = (current.CONFIGS[n]["rope_scaling"] for n in ("gpt-oss", "olmo-3"))
_LAYOUT = {"num_hidden_layers": 2, "rope_layout": [0, 1], "sliding_window_layout": [0, 1]}
# What differs from the models of other tests, because the converter cannot take or record it.
OLDER = {
    **{name: {} for name in ("llama3", "linear", "yarn", "arcee", "mixtral", "granite")},
    **{name: {} for name in ("granite-moe", "qwen3-moe-normalized", "smallthinker-4b")},
    **dict.fromkeys(("mistral", "qwen2", "qwen3"), _NO_WINDOW),
    "granite-4": _OLD_NAMES | {"num_experts_per_tok": 0},
    "granite-4-shared": _OLD_NAMES,
    "smallthinker-21b": _LAYOUT,
}
NEWER = {name: {} for name in current.CONFIGS if name != "ministral"} | {
    **{name: {"mamba_head_dim": 32} for name in current.CONFIGS if name.startswith("nemotron")},
    "granite-4-h": _MAMBA | {"intermediate_size": 96},
    "granite-4-h-moe": _MAMBA,
    "gpt-oss": {"rope_scaling": _GPT_OSS_YARN | {"truncate": True}},  # as llama.cpp always does
    # llama.cpp needs keys and values to be of one size.
    **{name: {"linear_key_head_dim": 40} for name in ("qwen3-next", "qwen3.5")},
    "lfm2": {"conv_bias": False},
    "gemma-2": {"query_pre_attn_scalar": 24},
    "gemma-3-1b": _GEMMA_3,
    "gemma-3": _GEMMA_3,
    "gemma-4-moe": {"num_kv_shared_layers": 0},
    "smollm3": {"no_rope_layers": [1, 0]},
    # These are as llama.cpp assumes, and their namesakes are not.
    "qwen3.5-moe, usual": {"linear_key_head_dim": 40},
    "smollm3, usual": {"num_hidden_layers": 4, "no_rope_layers": [1, 1, 1, 0]},
    "phi-3, usual": {"sliding_window": None, "original_max_position_embeddings": 512},
    "olmo-3": {"rope_scaling": _OLMO_YARN | {"attention_factor": None}},
}
# It cannot load the first three at these sizes and settings, and overrides the others' settings.
OTHERWISE_IN_LLAMA_CPP = {"arcee", "granite-4", "qwen3.5-moe"}
OTHERWISE_IN_LLAMA_CPP |= {"smallthinker-21b", "phi-3", "smollm3"}
FUSED = ["mixtral", "qwen2", "granite-moe", "qwen3.5", "nemotron-3-nano", "glm-4.5"]


@pytest.fixture(scope="module")
def convert():
    command = [sys.executable, "-c", DRIVER, CONVERTER.parent]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.DEVNULL}
    with subprocess.Popen(command, text=True, **pipes) as process:

        def run(*arguments):
            print(json.dumps([*map(str, arguments)]), file=process.stdin, flush=True)
            answer = next(line for line in process.stdout if line.startswith("answer "))
            if failure := json.loads(answer.removeprefix("answer ")):
                pytest.fail(failure)

        yield run


def save(name, folder, monkeypatch):
    if name in OLDER:
        variants.save_checkpoint(name, folder)
        tiny.make_tokenizer("llama").save_pretrained(folder)
        variants.edit_config(folder, **OLDER[name])
        if name.startswith("smallthinker"):
            variants.edit_config(folder, architectures=["SmallThinkerForCausalLM"])
        return
    changes, name = NEWER[name], name.partition(",")[0]
    config = json.loads(json.dumps(current.CONFIGS[name]))
    config.get("text_config", config).update(changes)
    monkeypatch.setitem(current.CONFIGS, name, config)
    current.make_model.cache_clear()
    current.save_checkpoint(name, folder)
    variants.edit_config(folder, architectures=[type(current.make_model(name)).__name__])


@pytest.mark.parametrize(
    ("name", "options"),
    [(name, "") for name in OLDER | NEWER]
    + [(name, "--fuse-qkv") for name in FUSED]
    + [(name, "--fuse-gate-up-exps") for name in ("qwen3-next", "qwen3.5-moe")]
    + [("mixtral", "--split-max-tensors 5"), ("gpt-oss", "--split-max-tensors 3")],
)
def test_the_file_computes_what_the_checkpoint_does(convert, name, options, tmp_path, monkeypatch):
    save(name, folder := tmp_path / "model", monkeypatch)
    no_draft = ["--no-mtp"] * name.startswith(("qwen3-next", "qwen3.5"))  # these have none
    convert(
        folder, "--outfile", tmp_path / "a.gguf", "--outtype", "f32", *options.split(), *no_draft
    )
    path, samples = min(tmp_path.glob("*.gguf")), [random_sample("", 100)]
    assert Checkpoint(str(path)).spec.max_context == Checkpoint(str(folder)).spec.max_context
    found = float_logits(path, samples)
    np.testing.assert_allclose(found, float_logits(folder, samples), atol=1e-4)
    if name not in OTHERWISE_IN_LLAMA_CPP:
        tolerance = 0.01 if name.startswith("gemma") else 1e-4  # its GELU is a table of halves
        np.testing.assert_allclose(found, theirs.logits(path, samples[0].inputs), atol=tolerance)
        if os.environ.get("HOTCOLD_ADD_OUTLINES") and "split" not in options:
            add_outline(f"{name} {options}".strip(), path)


def add_outline(name, path):
    """For the quick suite, with some of llama.cpp's logits once it has random weights."""
    outline = {"name": name} | outline_of(path)
    random = write(path.with_name("random.gguf"), *filled(outline))
    logits = theirs.logits(random, random_sample("", 40).inputs)[-1, :16]
    outline["logits"] = [round(logit, 5) for logit in logits.tolist()]
    with OUTLINES.open("a") as file:
        print(json.dumps(outline, separators=",:"), file=file)


def test_gpt_oss_keeps_its_mxfp4_values(convert, tmp_path, monkeypatch):
    save("gpt-oss", folder := tmp_path / "model", monkeypatch)
    tensors = load_file(folder / "model.safetensors")
    for name in [name for name in tensors if name.endswith("_proj")]:
        experts, inputs, outputs = tensors.pop(name).shape
        shape = experts, outputs, inputs // 32
        tensors[f"{name}_blocks"] = torch.randint(256, (*shape, 16), dtype=torch.uint8)
        tensors[f"{name}_scales"] = torch.randint(119, 124, shape, dtype=torch.uint8)
    save_file(tensors, folder / "model.safetensors")
    variants.edit_config(folder, quantization_config={"quant_method": "mxfp4"})
    convert(folder, "--outfile", path := tmp_path / "a.gguf", "--outtype", "f32")
    assert "MXFP4" in {tensor.tensor_type.name for tensor in gguf.GGUFReader(path).tensors}
    ours, original = Checkpoint(str(path)), Checkpoint(str(folder))
    for part in ours.spec.parts:
        torch.testing.assert_close(ours.load(part), original.load(part), atol=0, rtol=0)
