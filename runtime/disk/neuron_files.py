"""Copies of a bundle's FFNs with each neuron's rows side by side, so that it costs one read."""

import os
import shutil
from pathlib import Path

import numpy as np
from filelock import FileLock

from ..architecture import SEGMENT
from ..bundle import Bundle
from ..errors import HotcoldError
from ..files import atomic, cache_root
from ..manifest import part_file
from ..planning import show_size
from ..progress import notify, track
from ..tensor_files import map_tensors
from .files import PAGE

VERSION = 1
_NEURONS_AT_ONCE = 1024


def folder() -> Path:
    return Path(os.environ.get("HOTCOLD_DISK") or cache_root() / "neurons").expanduser()


def stored_matrices(gated: bool, with_gate: bool) -> list[str]:
    return ["gate"] * with_gate + ["up"] * gated + ["down"]


def provide(bundle: Bundle, wanted: dict[str, bool]) -> dict[str, Path]:
    """A file for each part, with its gate rows or without. Writes those that are not yet whole."""
    paths, sizes, names = {}, {}, {}
    for part, with_gate in wanted.items():
        matrices = stored_matrices(bundle.architecture.gated, with_gate)
        names[part] = [f"{SEGMENT}.{matrix}.weight" for matrix in matrices]
        digest = bundle.manifest.files[part_file(part)].sha256[:32]
        paths[part] = folder() / f"{digest}.{'-'.join(matrices)}.v{VERSION}"
        size = sum(bundle.parts[part][name].data.nbytes for name in names[part])
        sizes[part] = -(-size // PAGE) * PAGE

    def missing() -> list[str]:
        return [p for p in wanted if not paths[p].is_file() or paths[p].stat().st_size != sizes[p]]

    try:
        if missing():
            folder().mkdir(parents=True, exist_ok=True)
            with FileLock(folder() / ".hotcold-lock"):
                _check_room(sum(sizes[part] for part in missing()))
                for part in track(missing(), "Copying neurons for the disk tier"):
                    bundle.verify([part_file(part)])  # or damage would outlive a fresh copy
                    _write(bundle.folder / part_file(part), names[part], paths[part])
    except OSError as error:
        raise cannot_write(error.strerror) from None
    return paths


def cannot_write(reason: str | None) -> HotcoldError:
    return HotcoldError(
        f"The disk tier cannot write to {folder()} ({reason}). Set HOTCOLD_DISK to a folder on "
        "a fast disk with room, or raise --ram-budget."
    )


def _check_room(size: int) -> None:
    if size > (free := shutil.disk_usage(folder()).free):
        raise cannot_write(f"it needs {show_size(size)}, and {show_size(free)} is free")
    notify(f"Keeping {show_size(size)} of neurons in {folder()}, for next time too.")


def _write(source: Path, names: list[str], path: Path) -> None:
    tensors = map_tensors(source)  # a mapping of its own, so that its pages leave with it
    with atomic(path) as partial, partial.open("wb") as file:
        for first in range(0, len(tensors[names[0]]), _NEURONS_AT_ONCE):
            rows = slice(first, first + _NEURONS_AT_ONCE)
            file.write(np.concatenate([tensors[name][rows] for name in names], 1).data)
        file.write(bytes(-file.tell() % PAGE))
