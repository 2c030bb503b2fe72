"""Arguments and options that several commands share."""

from pathlib import Path
from typing import Annotated, Literal

from typer import Argument, Option

from .. import runtime
from ..pipeline.workdir import WORK
from ..runtime.bundle import store
from ..runtime.bundle.reader import is_bundle
from ..runtime.system.files import user_path


def folder(given: str) -> Path:
    """A stored model's, unless a bundle or a work folder has that path."""
    path = user_path(given)
    if is_bundle(path) or (path / WORK).is_file():
        return path
    entry = store.find(given) or next(iter(store.made_from(given)), None)
    return entry.folder if entry else path


Model = Annotated[
    str,
    Argument(help="A checkpoint's folder or hub name, a GGUF file, or owner/repo:Q4_K_M."),
]
_BUNDLE = Argument(metavar="BUNDLE", parser=folder, help="A bundle's folder, or a stored name.")
BundleFolder = Annotated[Path, _BUNDLE]
AnyBundle = Annotated[Path | None, _BUNDLE]
WorkFolder = Annotated[Path, Argument(metavar="WORK", help="The folder that `trace` filled.")]
Output = Annotated[Path, Option("-o", "--output", help="The folder to write the bundle to.")]

Data = Annotated[
    list[str] | None,
    Option(help="A file, folder or hub dataset; repeat to mix several. Default: built-in text."),
]
Column = Annotated[
    list[str] | None,
    Option(help="The column or field with the text; repeat to join several. Default: found."),
]
Encoding = Annotated[
    str | None, Option(help="Of text files, such as utf-8 or windows-1252. Default: detected.")
]
Revision = Annotated[
    str | None, Option(help="The hub model's branch, tag or commit. Default: main.")
]
Tokens = Annotated[
    int | None, Option(help="Calibration tokens. Default: 4,096 to 64,000; `plan` says.")
]
Activation = Annotated[
    str | None,
    Option(
        help="In place of the config's: relu, relu2, fatrelu:0.01, drelu, silu, gelu or gelu_new."
    ),
]
Device = Annotated[str, Option(help="Where torch computes: auto, cpu, cuda, cuda:1 and so on.")]
MaxKl = Annotated[
    float | None,
    Option(help="The KL from the dense model to stay within. Default: 0.01 for ReLU, else 0.05."),
]

VramBudget = Annotated[
    str | None,
    Option(help="Such as 8GiB, or 12GiB,8GiB for two GPUs. Default: 0, or 90% of --hardware."),
]
VramBudgets = Annotated[
    list[str] | None,
    Option(
        help="Such as 8GiB, or 12GiB,8GiB for two GPUs. Repeat to compare. "
        "Default: 0, or 90% of --hardware."
    ),
]
Formats = Annotated[list[str] | None, Option(help="A format, as for `prepare`. Repeat to compare.")]
RamBudget = Annotated[
    str | None,
    Option(help="Such as 16GiB; the rest goes on disk. Default: what is available."),
]
Hardware = Annotated[
    str | None,
    Option(help="rtx4090, rtx3090, rtx3060 (default), rtx2080ti, rtx4060-laptop, or a JSON file."),
]
Weights = Annotated[
    str | None,
    Option(
        help="f16, q8_0, q4_0, nl4, nl3, nl2, mixed or mxfp4. Default: that of a quantised "
        "checkpoint; or q8_0 under 1B parameters, else nl4 with a ReLU and mixed without."
    ),
]
Context = Annotated[
    int | None, Option("-c", "--context", help="Tokens in the KV cache. Default: at most 4,096.")
]
Objective = Annotated[
    str, Option(help="time, or one of the baselines: layers, attention, powerinfer.")
]

RunDevice = Annotated[
    str, Option("--device", help="auto (a GPU if one works, else the CPU), cpu or cuda.")
]
RunBudget = Annotated[
    str | None,
    Option(
        "--vram-budget",
        help="Such as 8GiB, or 12GiB,8GiB for two GPUs. Default: as solved, or the free VRAM.",
    ),
]
RunRam = Annotated[
    str | None,
    Option(
        "--ram-budget",
        help="Such as 16GiB; the rest is read from disk. Default: as solved, or what is available.",
    ),
]
RunHardware = Annotated[
    str | None,
    Option("--hardware", help="A profile or file to plan by. Default: the GPU's own figures."),
]
ResetIndex = Annotated[
    bool, Option("--reset-gpu-index", help="Solve again, ignoring any stored placement.")
]
DisableIndex = Annotated[
    bool, Option("--disable-gpu-index", help="Keep every FFN neuron on the CPU.")
]
Reference = Annotated[
    str | None, Option(metavar="MODEL", help="The float checkpoint, to measure the total KL from.")
]
Kv = Annotated[str, Option(help="The KV cache to plan for, and to run with: f16 or q8_0.")]
RunKv = Annotated[str | None, Option("--kv", help="The KV cache: f16 or q8_0. Default: as solved.")]
Adapt = Annotated[
    Literal["on", "off"],
    Option(help="Let the neurons in VRAM or RAM follow the conversation, within the budgets."),
]
Slots = Annotated[int, Option(help="How many sequences' KV caches to plan for.")]

Threads = Annotated[
    int | None, Option("-t", "--threads", help="Default: one for each fast physical core.")
]
Json = Annotated[bool, Option("--json", help="Print the result as JSON.")]


def devices(
    device: str,
    vram_budget: str | None,
    ram_budget: str | None,
    hardware: str | None,
    reset: bool,
    disable: bool,
    kv: str | None,
    adapt: str,
) -> "runtime.Devices":
    return runtime.Devices(
        device=device,
        vram_budget=vram_budget,
        ram_budget=ram_budget,
        hardware=hardware,
        objective="attention" if disable else "time",
        reset_gpu_index=reset,
        kv=kv,
        adapt=adapt == "on",
    )
