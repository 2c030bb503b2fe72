"""What a bundle adds to a quantised checkpoint, for docs/quantized.md.

The checkpoint is a published float model, rounded to nearest here by the gguf library.
Usage: python tests/live/real_requantized.py MODEL Q4_0|Q8_0|MXFP4 TEXT [WEIGHTS ...]
"""

import json
import subprocess
import sys
import tempfile
from pathlib import Path

import gguf
import torch
import transformers
from hotcold import pipeline


def save_rounded(model, kind, folder):
    """MXFP4 is for experts alone, as in GPT-OSS."""
    floats = transformers.AutoModelForCausalLM.from_pretrained(model, dtype=torch.float32)
    # GPT-OSS has no multiplier. Granite's goes into the weights, all but a power of two.
    multiplier = getattr(floats.config, "residual_multiplier", 1)
    floats.config.update({"residual_multiplier": 0.25} if multiplier != 1 else {})
    for name, weights in floats.requires_grad_(False).named_parameters():
        if multiplier != 1 and ("o_proj" in name or "down_proj" in name):
            weights *= multiplier / 0.25
        if weights.ndim == 3 or (weights.ndim == 2 and kind.name != "MXFP4"):
            own = gguf.GGMLQuantizationType.Q8_0 if "embed" in name else kind
            weights.copy_(torch.tensor(gguf.dequantize(gguf.quantize(weights.numpy(), own), own)))
    floats.save_pretrained(folder)
    transformers.AutoTokenizer.from_pretrained(model).save_pretrained(folder)


def measure(source, bundle, text, **options):
    manifest = pipeline.prepare(source, bundle, context=512, **options).manifest
    command = "eval", bundle, "--reference", source, "--data", text, "--tokens", 1024, "--json"
    printed = subprocess.check_output([sys.executable, "-m", "hotcold.cli", *map(str, command)])
    size = sum(file.bytes for file in manifest.files.values())
    print(
        f"{manifest.weights}, {options}: {size / 1e6:,.0f} MB, {manifest.exact_share:.1%} exact, "
        f"KL {json.loads(printed)['quantization_kl']:.4f}",
        flush=True,
    )


if __name__ == "__main__":
    model, kind, text, *formats = sys.argv[1:]
    with tempfile.TemporaryDirectory() as scratch:
        source = Path(scratch, "source")
        save_rounded(model, gguf.GGMLQuantizationType[kind], source)
        for weights in None, *formats:
            measure(source, Path(scratch, f"dense-{weights}"), text, dense=True, weights=weights)
        if kind == "Q4_0":
            measure(source, Path(scratch, "calibrated"), text, tokens=4096, max_kl=0)
