"""The ways in which a few tensors stand for one matrix of floats."""

from collections.abc import Collection, Iterator, Mapping
from typing import NoReturn, Protocol

import torch
from torch import Tensor

from ....runtime.system.errors import HotcoldError
from .numbers import as_scales, bit_fields, four_bit_floats
from .schemes import Scheme, refuse

Shape = tuple[int, ...]

_FP8 = ("F8_E4M3", "F8_E5M2", "float8_e4m3fn", "float8_e5m2")
_INT8, _BYTES, _WORDS = ("I8", "int8"), ("U8", "uint8"), ("I32", "int32")
_AWQ_PLACES = [0, 4, 1, 5, 2, 6, 3, 7]  # of eight neighbours, among a word's nibbles
_MX_BLOCK = 32


class Piece(Protocol):
    """A stored tensor."""

    @property
    def name(self) -> str: ...

    @property
    def kind(self) -> str: ...

    @property
    def shape(self) -> Shape: ...

    def read(self, rows: slice = ...) -> Tensor: ...


class Packing:
    """Made from headers, so that a misfit is found before any long work."""

    kind = "F32"  # which holds the product of a level and a 16-bit scale exactly
    shape: Shape

    def __init__(self, scheme: Scheme, pieces: dict[str, Piece]) -> None:
        self.scheme, self.pieces, self.values = scheme, pieces, pieces["values"]
        self.scales = self.needed("scales")

    def read(self, rows: slice) -> Tensor:
        raise NotImplementedError

    def needed(self, role: str) -> Piece:
        return self.pieces.get(role) or self.misfit(f"its {role} are missing")

    def expect(self, piece: Piece, kinds: Collection[str]) -> None:
        if piece.kind not in kinds:
            refuse(f"its method is {self.scheme.method}, yet {piece.name} is of type {piece.kind}")

    def expect_shape(self, piece: Piece, shape: Shape) -> None:
        if piece.shape != shape:
            self.misfit(f"{piece.name} has the shape {list(piece.shape)}, not {list(shape)}")

    def misfit(self, reason: str) -> NoReturn:
        raise HotcoldError(
            f"The quantised tensor {self.values.name} cannot be unpacked: {reason}. Check that "
            "the config and all the shards are the model's own."
        )

    def span(self, size: int, scales: int) -> int:
        """How many of `size` weights share each scale. The last may serve fewer."""
        stated = sorted(self.scheme.spans, key=lambda span: (size % span, span))
        for span in 1, size, *stated:
            if span and -(-size // span) == scales:
                return span
        self.misfit(f"{scales} scales for {size} weights do not fit the stated block size")

    def groups(self, size: int, scales: int) -> Tensor:
        """Which scale each input has."""
        if "groups" not in self.pieces:
            return torch.arange(size) // self.span(size, scales)
        groups = self.pieces["groups"].read().long()
        if groups.shape != (size,) or not 0 <= groups.min() <= groups.max() < scales:
            self.misfit(f"{self.pieces['groups'].name} does not give each input a group")
        return groups


class Tiled(Packing):
    """FP8, NVFP4 and compressed-tensors: a scale for each tile of the matrix, or of a stack."""

    def __init__(self, scheme: Scheme, pieces: dict[str, Piece]) -> None:
        super().__init__(scheme, pieces)
        kinds = {"fp8": _FP8, "modelopt": _FP8 + _BYTES}
        self.expect(self.values, kinds.get(scheme.method, _FP8 + _BYTES + _INT8 + _WORDS))
        if len(stored := self.values.shape) < 2:
            self.misfit("it is not a matrix")
        (*leading, width), self.bits = stored, 8
        if self.values.kind in _WORDS:
            width, self.bits = self._packed_width(width)
        elif self.values.kind in _BYTES:
            width *= 2
            if self.scales.kind not in _BYTES:  # NVFP4, as against MXFP4
                self.needed("factors" if scheme.method == "modelopt" else "divisors")
        self.shape, grid = (*leading, width), self.scales.shape
        if len(grid) == 4 and len(leading) == 1:  # ModelOpt keeps the axes that it reduced
            grid = grid[::2]
        self.grid = (*grid, *[1] * len(stored))[: len(stored)]
        if torch.Size(self.grid).numel() != torch.Size(self.scales.shape).numel():
            self.expect_shape(self.scales, self.grid)
        self.spans = [self.span(*sizes) for sizes in zip(leading, self.grid, strict=False)]
        self.groups(width, self.grid[-1])
        for whole in filter(None, map(pieces.get, ("factors", "divisors"))):
            if torch.Size(whole.shape).numel() != 1:
                self.expect_shape(whole, ())
        if zeros := self.needed("zeros") if scheme.offset else pieces.get("zeros"):
            rows = -(-self.grid[0] * self.bits // 32) if zeros.kind in _WORDS else 0
            self.expect_shape(zeros, (rows, *self.grid[1:]) if rows else self.scales.shape)

    def _packed_width(self, words: int) -> tuple[int, int]:
        width = int(self.needed("sizes").read().flatten()[-1])
        for bits in sorted(self.scheme.bits):
            if -(-width * bits // 32) == words:
                return width, bits
        self.misfit(f"{words} words do not hold {width} weights of the stated bits")

    def _integers(self, words: Tensor, count: int) -> Tensor:
        return bit_fields(words, self.bits)[..., :count].float().sub_(2 ** (self.bits - 1))

    def read(self, rows: slice) -> Tensor:
        stored = self.values.read(rows)
        if stored.dtype == torch.int32:
            weights = self._integers(stored, self.shape[-1])
        else:
            weights = four_bit_floats(stored) if stored.dtype == torch.uint8 else stored.float()
        if "zeros" in self.pieces:
            zeros = self.pieces["zeros"].read()
            if zeros.dtype == torch.int32:  # packed down the rows
                zeros = self._integers(zeros.movedim(0, -1), self.grid[0]).movedim(-1, 0)
            weights -= self._spread(zeros.float(), rows)
        scales = as_scales(self.scales.read())
        if "factors" in self.pieces:
            scales = scales * self.pieces["factors"].read().float().flatten()
        if "divisors" in self.pieces:
            scales = scales / self.pieces["divisors"].read().float().flatten()
        return weights.mul_(self._spread(scales, rows))

    def _spread(self, tiles: Tensor, rows: slice) -> Tensor:
        """From a number for each tile to one for each weight."""
        tiles = tiles.reshape(self.grid)
        for axis, span in enumerate(self.spans):
            places = torch.arange(self.shape[axis]) // span
            tiles = tiles.index_select(axis, places if axis else places[rows])
        columns = self.groups(self.shape[-1], self.grid[-1])
        return tiles.index_select(-1, columns) if self.grid[-1] > 1 else tiles


class ExpertBlocks(Packing):
    """GPT-OSS's MXFP4: [experts, out, blocks, 16] bytes, for floats that are [experts, in, out]."""

    kind = "BF16"

    def __init__(self, scheme: Scheme, pieces: dict[str, Piece]) -> None:
        super().__init__(scheme, pieces)
        self.expect(self.values, _BYTES)
        self.expect(self.scales, _BYTES)
        experts, outputs, blocks = (*self.values.shape, 0, 0, 0)[:3]
        self.expect_shape(self.values, (experts, outputs, blocks, _MX_BLOCK // 2))
        self.expect_shape(self.scales, (experts, outputs, blocks))
        self.shape = experts, blocks * _MX_BLOCK, outputs

    def read(self, rows: slice) -> Tensor:
        packed, scales = self.values.read(rows), self.scales.read(rows)
        weights = torch.empty(*packed.shape[:-1], _MX_BLOCK, dtype=torch.bfloat16)
        for expert, target in enumerate(weights):  # one by one, as the indices are large
            levels = four_bit_floats(packed[expert], torch.bfloat16)
            torch.mul(levels, as_scales(scales[expert]).bfloat16()[..., None], out=target)
        return weights.flatten(-2).mT


class Grouped(Packing):
    """GPTQ and AWQ: [in, out] integers, with a scale and a zero point for each group of inputs."""

    def __init__(self, scheme: Scheme, pieces: dict[str, Piece]) -> None:
        super().__init__(scheme, pieces)
        self.zeros = self.needed("zeros")
        for piece in self.values, self.zeros:
            self.expect(piece, _WORDS)
        if any(len(p.shape) != 2 or 0 in p.shape for p in (self.values, self.zeros, self.scales)):
            self.misfit("it or its scales or zeros are not a matrix")
        (groups, outputs), inputs = self.scales.shape, self.values.shape[0]
        self.bits, spare = divmod(32 * self.zeros.shape[1], outputs)
        if spare or self.bits not in scheme.bits:
            self.misfit(f"{self.zeros.name} does not have the stated bits")
        self.expect_shape(self.zeros, (groups, outputs * self.bits // 32))
        if scheme.method == "gptq":
            inputs = inputs * 32 // self.bits
            self.expect_shape(self.values, (inputs // 32 * self.bits, outputs))
        else:
            self.expect_shape(self.values, (inputs, self.zeros.shape[1]))
        self.shape = outputs, inputs
        if scheme.shuffled and groups > 1:
            self.needed("groups")
        self.groups(inputs, groups)

    def read(self, rows: slice) -> Tensor:
        if self.scheme.method == "gptq":
            levels = bit_fields(self.values.read().T[rows], self.bits)
            zeros = self._gptq_zeros().T[rows]
        else:
            levels, zeros = (_in_awq_order(p.read()).T[rows] for p in (self.values, self.zeros))
        groups = self.groups(self.shape[1], self.scales.shape[0])
        weights = levels.contiguous().float().sub_(zeros[:, groups])
        return weights.mul_(self.scales.read().T[rows].float()[:, groups])

    def _gptq_zeros(self) -> Tensor:
        words = self.zeros.read()
        if not self.scheme.lowered_zeros:
            return bit_fields(words, self.bits)
        if self.bits == 3:
            return bit_fields(words, 3) + 1 & 7
        # GPTQModel lowers a word at once, so a zero point of 0 has borrowed from its neighbour.
        return bit_fields(words + (2**32 - 1) // (2**self.bits - 1), self.bits)


def _in_awq_order(words: Tensor) -> Tensor:
    return bit_fields(words, 4).unflatten(-1, (-1, 8))[..., _AWQ_PLACES].flatten(-2)


_FP8_WEIGHT = {"values": "", "scales": "_scale_inv"}
_SCALED_WEIGHT = {"values": "", "scales": "_scale"}
_COMPRESSED = {
    "scales": ".weight_scale",
    "zeros": ".weight_zero_point",
    "groups": ".weight_g_idx",
    "sizes": ".weight_shape",
    "divisors": ".weight_global_scale",
}
_GROUPED = {"values": ".qweight", "scales": ".scales", "zeros": ".qzeros"}
# For each method: the packing, the ending of the float tensor's name, and those of its pieces
_SPELLINGS: dict[str, list[tuple[type[Packing], str, dict[str, str]]]] = {
    "fp8": [(Tiled, "", _FP8_WEIGHT), (Tiled, "", _SCALED_WEIGHT)],
    "modelopt": [(Tiled, "", _SCALED_WEIGHT | {"factors": "_scale_2"})],
    "mxfp4": [(ExpertBlocks, "", {"values": "_blocks", "scales": "_scales"})],
    "compressed-tensors": [
        (Tiled, ".weight", _COMPRESSED | {"values": ending})
        for ending in (".weight_packed", ".weight")
    ],
    "awq": [(Grouped, ".weight", _GROUPED)],
    "gptq": [(Grouped, ".weight", _GROUPED | {"groups": ".g_idx"})],
}


def find_packed(scheme: Scheme, stored: Mapping[str, Piece]) -> Iterator[tuple[str, Packing]]:
    """By the names that the float tensors would have."""
    for packing, ending, endings in _SPELLINGS[scheme.method]:
        for name in stored:
            stem = name.removesuffix(endings["scales"])
            if stem != name and stem + endings["values"] in stored:
                names = {role: stem + each for role, each in endings.items()}
                pieces = {role: stored[name] for role, name in names.items() if name in stored}
                yield stem + ending, packing(scheme, pieces)
