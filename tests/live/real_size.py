"""Two layers of GPT-OSS-120B's shape, with random weights: `python tests/live/real_size.py FOLDER`.

Prepares them with calibration and without, and generates within a RAM budget of half the bundle.
Each command is a process of its own, whose peak resident memory includes the files that it maps.
It needs Linux, and 17 GB in FOLDER, which must be on a disk.
"""

import argparse
import json
import os
import re
import shutil
import subprocess
import sys
import time
from pathlib import Path

MOST_MEMORY, PYTHON = 6e9, 0.4e9  # a RAM budget leaves out the interpreter and its libraries
MOST_KL = 0.002  # rounding inputs to eight bits differently gives about a tenth of this
CONFIG = {
    "model_type": "gpt_oss",
    "vocab_size": 201_088,
    "hidden_size": 2880,
    "intermediate_size": 2880,
    "num_hidden_layers": 2,
    "layer_types": ["sliding_attention", "full_attention"],
    "num_attention_heads": 64,
    "num_key_value_heads": 8,
    "head_dim": 64,
    "num_local_experts": 128,
    "num_experts_per_tok": 4,
    "tie_word_embeddings": False,
    "eos_token_id": 1,
    "quantization_config": {"quant_method": "mxfp4"},
}


def make_checkpoint(folder, config):
    """Stored as the published one is. Its tokenizer is a tiny one, which uses few of the rows."""
    sys.path.insert(0, str(Path(__file__).parents[1] / "support"))
    import tiny
    import torch
    from safetensors.torch import save_file

    torch.manual_seed(0)
    hidden, width, experts = (
        config[key] for key in ("hidden_size", "intermediate_size", "num_local_experts")
    )
    heads = config["num_attention_heads"]
    queries, keys = (config["head_dim"] * n for n in (heads, config["num_key_value_heads"]))

    def normal(*shape, spread=None, mean=0.0):
        spread = spread or shape[-1] ** -0.5
        return torch.empty(shape, dtype=torch.bfloat16).normal_(mean, spread)

    def linear(name, rows, columns, bias=0.1):
        return {f"{name}.weight": normal(rows, columns), f"{name}.bias": normal(rows, spread=bias)}

    def mxfp4(name, rows, columns):
        shape = experts, rows, columns // 32
        words = torch.empty(*shape, 2, dtype=torch.int64).random_(-(2**63), None)
        exponent = 127 - int(3 * columns**0.5).bit_length()  # levels are about 3 in size
        return {
            f"{name}_blocks": words.view(torch.uint8),
            f"{name}_scales": torch.randint(exponent, exponent + 2, shape, dtype=torch.uint8),
            f"{name}_bias": normal(experts, rows, spread=0.1),
        }

    def layer(index):
        tensors = {
            "input_layernorm.weight": normal(hidden, spread=0.1, mean=1),
            "post_attention_layernorm.weight": normal(hidden, spread=0.1, mean=1),
            "self_attn.sinks": normal(heads, spread=1),
            **linear("self_attn.q_proj", queries, hidden),
            **linear("self_attn.k_proj", keys, hidden),
            **linear("self_attn.v_proj", keys, hidden),
            **linear("self_attn.o_proj", hidden, queries),
            **linear("mlp.router", experts, hidden, bias=0.3),  # so that some experts are rare
            **mxfp4("mlp.experts.gate_up_proj", 2 * width, hidden),
            **mxfp4("mlp.experts.down_proj", hidden, width),
        }
        return {f"model.layers.{index}.{name}": tensor for name, tensor in tensors.items()}

    def shared():
        return {
            "model.embed_tokens.weight": normal(config["vocab_size"], hidden, spread=1),
            "model.norm.weight": normal(hidden, spread=0.1, mean=3),
            "lm_head.weight": normal(config["vocab_size"], hidden),
        }

    folder.mkdir(parents=True, exist_ok=True)
    files, layers = {}, config["num_hidden_layers"]
    for index in range(layers + 1):
        tensors = layer(index) if index < layers else shared()
        save_file(tensors, folder / (name := f"model-{index:05}.safetensors"))
        files |= dict.fromkeys(tensors, name)
        del tensors
    tiny.make_tokenizer("llama").save_pretrained(folder)
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": files}))
    (folder / "config.json").write_text(json.dumps(config))


def size_of(folder):
    return sum(path.stat().st_size for path in folder.rglob("*") if path.is_file())


def hotcold(title, *arguments):
    """Its JSON and its peak memory. Prints when each stage ended, and what it all took."""
    command = [sys.executable, "-m", "hotcold.cli", *map(str, arguments), "--json"]
    print(f"\n{title}: hotcold {' '.join(command[3:])}", flush=True)
    start, output = time.monotonic(), Path(os.environ["HOTCOLD_CACHE"]) / "output.json"
    with output.open("w") as file:
        process = subprocess.Popen(command, stdout=file, stderr=subprocess.PIPE, text=True)
    for line in process.stderr:
        status = Path(f"/proc/{process.pid}/status").read_text()
        ticks = Path(f"/proc/{process.pid}/stat").read_text().rpartition(")")[2].split()[11:13]
        cpu = sum(map(int, ticks)) / os.sysconf("SC_CLK_TCK")
        peak = re.search(r"VmHWM:\s*(\d+)", status)
        so_far = f"{time.monotonic() - start:6.0f} s, {cpu:5.0f} s of CPU"
        so_far += f", peak {int(peak[1]) * 1024 / 1e9:.2f} GB" if peak else ""
        if not re.search(r": \d+%$", line):
            print(f"  {so_far}: {re.sub(r' +━.*', '', line.strip())}", flush=True)
    _, status, usage = os.wait4(process.pid, 0)
    assert status == 0, f"{title} failed"
    print(
        f"{title}: {time.monotonic() - start:.0f} s, {usage.ru_utime + usage.ru_stime:.0f} s of "
        f"CPU, peak memory {usage.ru_maxrss * 1024 / 1e9:.2f} GB",
        flush=True,
    )
    return json.loads(output.read_text()), usage.ru_maxrss * 1024


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--tokens", default=4000, help="about one whole shard")
    parser.add_argument("--weights", default="mxfp4")
    parser.add_argument("--set", default="{}", help="settings to change in the config, as JSON")
    parser.add_argument("--only", choices=["checkpoint", "dense", "calibrated", "generate"])
    options = parser.parse_args()
    model, bundle, dense, cache = (
        options.folder / n for n in ("model", "bundle", "dense", "cache")
    )
    cache.mkdir(parents=True, exist_ok=True)
    os.environ["HOTCOLD_CACHE"] = str(cache)
    if options.only == "checkpoint":
        return make_checkpoint(model, CONFIG | json.loads(options.set))
    if not (model / "config.json").is_file():  # apart, as a child starts with its parent's peak
        subprocess.run([sys.executable, *sys.argv, "--only", "checkpoint"], check=True)
    print(f"The synthetic checkpoint takes {size_of(model) / 1e9:.2f} GB.")
    same = "--tokens", options.tokens, "--weights", options.weights
    plan, _ = hotcold("Plan", "plan", model, *same)
    print(
        f"It expects {plan['prepare_seconds']:.0f} s, {plan['memory_bytes'] / 1e9:.2f} GB of "
        f"memory and a work folder of {plan['work_bytes'] / 1e9:.2f} GB."
    )
    peaks = []
    if options.only in (None, "calibrated"):
        peaks.append(hotcold("Calibrated", "prepare", model, "-o", bundle, *same)[1])
        work = size_of(bundle.with_suffix(".work"))
        print(f"Work folder {work / 1e9:.2f} GB, bundle {size_of(bundle) / 1e9:.2f} GB.")
    if options.only in (None, "dense"):
        peaks.append(hotcold("Dense", "prepare", model, "-o", dense, "--dense")[1])
        print(f"Bundle {size_of(dense) / 1e9:.2f} GB.")
        shutil.rmtree(dense)
    if options.only in (None, "generate"):
        generate(bundle)
    assert all(peak < MOST_MEMORY for peak in peaks)


def generate(bundle):
    prompt = "The history of the city begins with a bridge, which was built where the river is"
    command = "generate", bundle, "-p", prompt, "-n", 48, "--temperature", 0, "--device", "cpu"
    half, tokens = size_of(bundle) // 2, []
    for title, budget in (
        ("In RAM", "1TiB"),
        ("Half, copying for the disk", f"{half}B"),
        ("Half", f"{half}B"),
    ):
        result, peak = hotcold(title, *command, "--ram-budget", budget)
        print({key: value for key, value in result.items() if "second" in key})
        tokens.append(result["token_ids"])
    print(f"The budget was {half / 1e9:.2f} GB.")
    assert tokens[1] == tokens[2] and peak < half + PYTHON
    # Layers this large are read in turns. That regroups their sums, and can tip a router's tie.
    kl = divergences_on_disk(bundle, f"{half}B", tokens[0])
    print(f"KL of that from RAM: a median of {kl.median():.5f}, and at most {kl.max():.5f}.")
    assert kl.quantile(0.9) < MOST_KL


def divergences_on_disk(folder, budget, tokens):
    """Half of the tokens are the prompt, and the rest are decoded."""
    import numpy as np
    import torch
    from hotcold.pipeline.float_model import row_divergences
    from hotcold.runtime import Devices
    from hotcold.runtime.bundle.reader import Bundle
    from hotcold.runtime.loading.building import load

    def logits(ram_budget):
        model = load(Bundle(folder), 256, None, Devices(device="cpu", ram_budget=ram_budget)).model
        cache, middle = model.new_cache(), len(tokens) // 2
        found = [model.prefill(cache, tokens[:middle])]
        found += [model.decode(cache, token) for token in tokens[middle:]]
        return torch.from_numpy(np.stack(found))

    return row_divergences(logits(budget), logits("1TiB"))


if __name__ == "__main__":
    main()
