"""The Parquet files of a trace, whose layers are the decoder's FFNs. See docs/formats.md."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import asdict, dataclass, field
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from ..runtime.system.errors import HotcoldError, NewerFormat, first_line
from ..runtime.system.files import atomic

TRACE_VERSION = 1
SAMPLES, ACTIVATIONS, STATISTICS = "samples.parquet", "activations", "statistics.parquet"
_VERSION_KEY = b"hotcold_trace_version"
_MEANS = "frequency", "mean_magnitude", "mean_square"


Routes = tuple[np.ndarray, np.ndarray]  # each token's experts, and their weights


@dataclass(frozen=True)
class Sample:
    """One sequence. Every token but the last is an input; the last is only a target."""

    tokens: list[int]
    prompt: int  # how many inputs are processed densely before scoring starts
    source: list[int] = field(default_factory=list)  # for the encoder

    @property
    def inputs(self) -> list[int]:
        return self.tokens[:-1]

    @property
    def targets(self) -> list[int]:
        """What follows each scored input."""
        return self.tokens[self.prompt + 1 :]

    @property
    def scored(self) -> int:
        return len(self.targets)


def _write(path: Path, table: pa.Table) -> None:
    table = table.replace_schema_metadata({_VERSION_KEY: str(TRACE_VERSION)})
    with atomic(path) as partial:
        pq.write_table(table, partial, use_dictionary=False, write_page_checksum=True)


@contextmanager
def _reading(path: Path) -> Iterator[pq.ParquetFile]:
    try:
        with pq.ParquetFile(path, page_checksum_verification=True) as file:
            version = int((file.schema_arrow.metadata or {})[_VERSION_KEY])
            if version > TRACE_VERSION:
                raise NewerFormat(f"{path} has trace version {version}. Upgrade hotcold.")
            yield file
    except (OSError, KeyError, ValueError, pa.ArrowException) as error:
        raise HotcoldError(
            f"{path} is damaged ({first_line(error)}). Delete it, and run this again."
        ) from None


def write_samples(folder: Path, splits: dict[str, list[Sample]]) -> None:
    tokens = pa.list_(pa.int32())
    schema = pa.schema(
        {"split": pa.string(), "tokens": tokens, "prompt": pa.int32(), "source": tokens}
    )
    rows = [{"split": name} | asdict(sample) for name in splits for sample in splits[name]]
    _write(folder / SAMPLES, pa.Table.from_pylist(rows, schema))


def read_samples(folder: Path, split: str) -> list[Sample]:
    with _reading(folder / SAMPLES) as file:
        return [Sample(**row) for row in file.read().to_pylist() if row.pop("split") == split]


def shard_path(folder: Path, layer: int, shard: int) -> Path:
    return folder / ACTIVATIONS / f"layer={layer}" / f"part-{shard:05}.parquet"


def sums_file(folder: Path, shard: int) -> Path:
    """A shard's share of the statistics. It is not kept once those are written."""
    return folder / f".sums-{shard}.safetensors"


def write_shard(
    path: Path,
    samples: np.ndarray,
    positions: np.ndarray,
    residuals: np.ndarray,
    active: np.ndarray | None,
    routes: Routes | None = None,
) -> None:
    """A row for each token. With `routes`, `active` has its experts' neurons side by side."""
    # Each row has a scale, as some inputs are far beyond float16's range.
    scales = np.maximum(np.abs(residuals).max(1), 1e-20) / np.float32(2**14)
    halves = (residuals / scales[:, None]).astype(np.float16)
    columns = {
        "sample": samples.astype(np.int32),
        "position": positions.astype(np.int32),
        "scale": scales,
        "input": _as_lists(halves),
    }
    if routes:
        columns["experts"] = _as_lists(routes[0].astype(np.int32))
        columns["expert_weights"] = _as_lists(routes[1])
    if active is not None:
        offsets = np.append(0, active.sum(1).cumsum()).astype(np.int32)
        tokens, neurons = active.nonzero()
        if routes:
            width = active.shape[1] // routes[0].shape[1]
            neurons = routes[0][tokens, neurons // width] * width + neurons % width
        columns["active"] = pa.ListArray.from_arrays(offsets, neurons.astype(np.int32))
    _write(path, pa.table(columns))


def _as_lists(rows: np.ndarray) -> pa.Array:
    return pa.FixedSizeListArray.from_arrays(rows.ravel(), rows.shape[1])


def _rows(folder: Path, layer: int, shard: int, *columns: str) -> list[np.ndarray]:
    """Each as [tokens, values], after a mask of the tokens that are past position 0."""
    with _reading(shard_path(folder, layer, shard)) as file:
        table = file.read(["position", *columns])
        found = [table["position"].to_numpy() > 0]
        for name in columns:
            column = table[name].combine_chunks()
            values = column.flatten() if isinstance(column, pa.FixedSizeListArray) else column
            found.append(values.to_numpy().reshape(len(table), -1))
        return found


def read_residuals(folder: Path, layer: int, shard: int) -> np.ndarray:
    """Without position 0, which always runs densely."""
    return read_openings_and_rest(folder, layer, shard)[1]


def read_openings_and_rest(folder: Path, layer: int, shard: int) -> tuple[np.ndarray, np.ndarray]:
    """The residuals at position 0, and the others."""
    later, halves, scales = _rows(folder, layer, shard, "input", "scale")
    return halves[~later] * scales[~later], halves[later] * scales[later]


def read_routes(folder: Path, layer: int, shard: int) -> Routes:
    later, experts, weights = _rows(folder, layer, shard, "experts", "expert_weights")
    return experts[later].astype(np.int64), weights[later]


def read_positions(folder: Path, shard: int) -> np.ndarray:
    """Of each of its tokens, in that token's sample."""
    with _reading(shard_path(folder, 0, shard)) as file:
        return file.read(["position"])["position"].to_numpy()


def read_statistics(folder: Path) -> list[np.ndarray]:
    """As `write_statistics` takes them."""
    with _reading(folder / STATISTICS) as file:
        table = file.read(["neuron", *_MEANS])
        starts = np.flatnonzero(table["neuron"].to_numpy() == 0)
        return np.split(np.stack([table[name].to_numpy() for name in _MEANS]), starts[1:], axis=1)


def read_frequencies(folder: Path) -> list[np.ndarray]:
    """For each layer, how often each neuron was active."""
    return [means[0] for means in read_statistics(folder)]


def write_statistics(folder: Path, means: Sequence[np.ndarray]) -> None:
    """For each layer, [(active, magnitude, square), neuron]."""
    widths = [layer.shape[1] for layer in means]
    columns = {
        "layer": np.arange(len(widths), dtype=np.int32).repeat(widths),
        "neuron": np.concatenate([np.arange(width, dtype=np.int32) for width in widths]),
    }
    values = np.concatenate(means, axis=1, dtype=np.float32)
    columns |= zip(_MEANS, values, strict=True)
    _write(folder / STATISTICS, pa.table(columns))
