"""Writing the converted model as an ordinary Hugging Face checkpoint."""

from collections.abc import Iterable, Iterator
from pathlib import Path

from safetensors.torch import save

from ...predictors.ffn import Tensors
from ...runtime.system.files import write_bytes, write_json
from ..sources.checkpoint import Checkpoint
from ..sources.quantized.schemes import CONFIG_KEYS
from .ffn import Activation
from .network import Block, Network

SHARD_BYTES = 2**30
_COPIED = (
    "*token*.json",
    "*.model",
    "vocab.*",
    "merges.txt",
    "chat_template.*",
    "additional_chat_templates/*.jinja",
    "generation_config.json",
    "LICEN[CS]E*",
    "NOTICE*",
)


def export(
    checkpoint: Checkpoint,
    network: Network,
    blocks: Iterable[Block],
    activation: Activation,
    folder: Path,
) -> None:
    """The tensors that the model uses keep the source's names and types."""
    _write_shards(_tensors(network, blocks), folder)
    for path in {path for pattern in _COPIED for path in checkpoint.folder.glob(pattern)}:
        if path.is_file():
            write_bytes(folder / path.relative_to(checkpoint.folder), path.read_bytes())
    # The source's own code is not copied, and would not know the activation. transformers knows
    # neither fatrelu nor drelu, so it fails on those and cannot compute something else.
    dropped = ("auto_map", "hidden_act", "hidden_act_param", "_name_or_path", *CONFIG_KEYS)
    config = {name: value for name, value in checkpoint.config.items() if name not in dropped}
    config[checkpoint.description.activation_key] = activation.name
    if activation.name == "fatrelu":
        config["hidden_act_param"] = activation.threshold
    write_json(folder / "config.json", config)


def _tensors(network: Network, blocks: Iterable[Block]) -> Iterator[Tensors]:
    stored, written = network.stored, set[str]()
    for index, block in enumerate(blocks):
        tensors = network.as_stored(index, block)
        written |= tensors.keys()
        yield {
            name: t.to("cpu", stored.read(name).dtype).contiguous() for name, t in tensors.items()
        }
    for name in sorted(stored.names - written):
        yield {name: stored.read(name).contiguous().clone()}


def _write_shards(groups: Iterator[Tensors], folder: Path) -> None:
    shards, shard, total = list[list[str]](), Tensors(), 0

    def flush() -> None:
        # `save_file` would make a file that only its owner can read.
        write_bytes(folder / f".shard-{len(shards)}", save(shard, {"format": "pt"}))
        shards.append(list(shard))
        shard.clear()

    for group in groups:
        if sum(tensor.nbytes for tensor in shard.values()) >= SHARD_BYTES:
            flush()
        shard |= group
        total += sum(tensor.nbytes for tensor in group.values())
    flush()
    files = [f"model-{i + 1:05}-of-{len(shards):05}.safetensors" for i in range(len(shards))]
    for index, file in enumerate(files if shards[1:] else ["model.safetensors"]):
        (folder / f".shard-{index}").replace(folder / file)
    if shards[1:]:
        where = {name: file for file, names in zip(files, shards, strict=True) for name in names}
        index_file = {"metadata": {"total_size": total}, "weight_map": where}
        write_json(folder / "model.safetensors.index.json", index_file)
