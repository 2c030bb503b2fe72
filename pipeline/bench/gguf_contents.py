"""What any llama.cpp file holds, even in formats that only a fork of it knows."""

import re
from dataclasses import dataclass
from pathlib import Path

from ...runtime.system.errors import HotcoldError
from ..powerinfer.gguf_reading import MAGIC, GgufHeader


@dataclass(frozen=True)
class Contents:
    paths: list[Path]  # a large model may be split over several
    sizes: dict[str, int]  # each tensor's bytes
    vocabulary: int
    routed_share: float  # of the experts, for one token


class _Header(GgufHeader):
    most_dimensions = 4

    def check_magic(self, magic: bytes) -> None:
        if magic not in (b"GGUF", MAGIC):
            raise HotcoldError(f"{self.path} is not a GGUF file. Check the path and the download.")

    def sizes(self) -> dict[str, int]:
        """From where each tensor starts, so that its format need not be known."""
        starts = sorted((self.start + offset, name) for name, _, _, offset in self.records)
        ends = [*(start for start, _ in starts[1:]), self.path.stat().st_size]
        if starts and starts[-1][0] >= ends[-1]:
            raise self.damaged("it is cut short")
        return {name: end - start for (start, name), end in zip(starts, ends, strict=False)}


def read_contents(path: Path) -> Contents:
    first = _Header(path)
    headers = [first, *map(_Header, _later_pieces(first))]
    shapes = {name: shape for header in headers for name, shape, _, _ in header.records}
    if "token_embd.weight" not in shapes:
        raise HotcoldError(f"{path} holds no language model. Give the model's own GGUF file.")
    family = first.get("general.architecture", str)
    count, routed = (first.get(f"{family}.expert_{key}", int, 0) for key in ("count", "used_count"))
    return Contents(
        paths=[header.path for header in headers],
        sizes={name: size for header in headers for name, size in header.sizes().items()},
        vocabulary=shapes["token_embd.weight"][0],
        routed_share=routed / count if count else 1,
    )


def _later_pieces(first: _Header) -> list[Path]:
    path, count, pieces = first.path, first.get("split.count", int, 1), []
    for number in range(2, count + 1):
        piece = path.with_name(re.sub(r"-00001(?=-of-\d+\.gguf$)", f"-{number:05}", path.name))
        if piece == path or not piece.is_file():
            raise HotcoldError(
                f"{path} is one of {count} pieces. Give the first, with the others beside it."
            )
        pieces.append(piece)
    return pieces
