"""Writing the layers and the hot neurons as CSV or Parquet. See docs/inspecting.md."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import msgspec
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from pyarrow import csv

from ...runtime.model.blocks import FeedForwardSpec
from ...runtime.system.errors import HotcoldError
from ...runtime.system.files import atomic, user_path
from ...runtime.system.progress import notify
from .activity import hot_count
from .layers import layer_facts
from .subject import Subject

TABLE_VERSION = 1
_VERSION_KEY = b"hotcold_table_version"
_COUNT, _SHARE, _WORD = pa.int64(), pa.float64(), pa.string()


def _schema(*groups: tuple[str, pa.DataType]) -> pa.Schema:
    fields = [(name, kind) for names, kind in groups for name in names.split()]
    return pa.schema(fields, {_VERSION_KEY: str(TABLE_VERSION)})


# Every stage and every bundle gives the same columns, so that their tables can be joined.
LAYERS = _schema(
    ("layer ffn", _COUNT),
    ("activation", _WORD),
    ("neurons experts routed_experts", _COUNT),
    ("sparsity routed_sparsity effective_sparsity skew", _SHARE),
    ("skew_by", _WORD),
    ("expert_skew", _SHARE),
    ("selector", _WORD),
    ("selected kept summed recall precision", _SHARE),
    ("predictor_width predictor_parameters predictor_bytes gpu_neurons disk_neurons", _COUNT),
)
NEURONS = _schema(
    ("layer ffn neuron expert row rank", _COUNT),
    ("cumulative_share", _SHARE),
    ("frequency mean_magnitude selected kept summed", pa.float32()),
    ("stored_row", _COUNT),
    ("device", _WORD),
)


@dataclass(frozen=True)
class TableFile:
    path: Path
    schema: pa.Schema

    @property
    def is_csv(self) -> bool:
        return self.path.suffix.lower() == ".csv"

    def check(self) -> None:
        """Only an earlier table of the same kind gives way."""
        if self.path.is_dir():
            raise HotcoldError(f"{self.path} is a folder. Name a .csv or .parquet file.")
        if not self.is_csv and self.path.suffix.lower() != ".parquet":
            raise HotcoldError(f"{self.path} names no format. End it with .csv or .parquet.")
        if self.path.exists() and not (self.path.is_file() and self._is_ours()):
            raise HotcoldError(
                f"{self.path} exists and is not such a table from hotcold. Name another file."
            )

    def write(self, tables: Iterable[pa.Table]) -> None:
        writer, rows = csv.CSVWriter if self.is_csv else pq.ParquetWriter, 0
        with (
            atomic(self.path) as partial,
            partial.open("wb") as file,
            writer(file, self.schema) as opened,
        ):
            for table in tables:
                opened.write_table(table)
                rows += len(table)
        notify(f"Wrote {rows:,} rows to {self.path}.")

    def _is_ours(self) -> bool:
        with self.path.open("rb") as file:
            if self.is_csv:  # which has nothing but its header to be known by
                header = ",".join(f'"{name}"' for name in self.schema.names).encode() + b"\n"
                return file.read(len(header)) in (header, b"")
            try:
                found = pq.read_schema(file)
            except (OSError, pa.ArrowException):
                return not self.path.stat().st_size
            return found.names == self.schema.names and _VERSION_KEY in (found.metadata or {})


def write_tables(
    subject: Subject, layers: Path | None, hot_neurons: Path | None, hot_share: float
) -> None:
    """Neither is written unless both can be."""
    if not 0 < hot_share <= 1:
        raise HotcoldError(f"{hot_share:g} is not a share. Give one such as 0.8, or 1 for all.")
    wanted = []
    if hot_neurons:
        wanted.append((TableFile(user_path(hot_neurons), NEURONS), _neurons(subject, hot_share)))
    if layers:
        wanted.append((TableFile(user_path(layers), LAYERS), _layers(subject)))
    if len({file.path.resolve() for file, _ in wanted}) < len(wanted):
        raise HotcoldError(f"Both tables would be written to {layers}. Name two files.")
    for file, _ in wanted:
        file.check()
    for file, tables in wanted:
        file.write(tables)


def _layers(subject: Subject) -> Iterator[pa.Table]:
    rows = msgspec.to_builtins(layer_facts(subject))
    for row in rows:
        if selector := row["selector"]:
            row |= {"selector": selector["kind"], "predictor_width": selector["width"]}
    yield pa.Table.from_pylist(rows, LAYERS)


def _neurons(subject: Subject, share: float) -> Iterator[pa.Table]:
    """A layer at a time, since a large mixture has millions."""
    if not (subject.activities or subject.selectors):
        raise HotcoldError(
            "Too little is traced to rank the neurons. Finish `hotcold trace` first."
        )
    unranked = []
    for index, layer in enumerate(subject.ffn_layers):
        ffn, known = subject.spec.ffns[index], _by_neuron(subject, index)
        heat = subject.activities[index].heat if subject.activities else known["summed"]
        if share < 1 and not subject.activities and _is_unmeasured(ffn, heat):
            unranked.append(layer)
            continue
        hottest = np.argsort(-heat, kind="stable")
        hot = hottest if share == 1 else hottest[: hot_count(heat, share)]
        totals = np.append(0, heat[hottest].cumsum(dtype=float))
        columns = {name: values[hot] for name, values in known.items()} | _places(ffn, hot)
        columns |= {
            "layer": np.full(len(hot), layer),
            "ffn": np.full(len(hot), index),
            "rank": np.arange(len(hot)),
            "cumulative_share": totals[1 : len(hot) + 1] / (totals[-1] or 1),
        }
        yield pa.table(
            {name: columns.get(name, pa.nulls(len(hot))) for name in NEURONS.names}, schema=NEURONS
        )
    remedy = "A work folder's trace ranks them, and --hot-share 1 lists them all."
    if len(unranked) == len(subject.ffn_layers):
        raise HotcoldError(f"This bundle does not tell hot neurons from cold. {remedy}")
    if unranked:
        names = ", ".join(map(str, unranked))
        notify(f"These layers use all their neurons alike, and are left out: {names}. {remedy}")


def _is_unmeasured(ffn: FeedForwardSpec, heat: np.ndarray) -> bool:
    """As in a dense layer, or after an import without counts."""
    return not np.ptp(heat) or np.array_equal(heat, ffn.even_routing())


def _by_neuron(subject: Subject, index: int) -> dict[str, np.ndarray]:
    """What is known of each, in the checkpoint's order."""
    known: dict[str, np.ndarray] = {}
    if subject.activities:
        activity = subject.activities[index]
        known |= {"frequency": activity.frequency, "mean_magnitude": activity.mean_magnitude}
    if selectors := subject.selectors:
        rows = np.argsort(selectors.original_index(subject.spec.ffn_parts[index]))
        known |= {name: own[rows] for name, own in selectors.frequencies(index).items()}
        known["stored_row"] = rows
        if subject.placement:
            choice = [choice for choice in subject.placement.choices if choice.cut][index]
            tiers = [rows < choice.gpu_neurons, rows >= len(rows) - choice.disk_neurons]
            known["device"] = np.select(tiers, ["gpu", "disk"], "ram")
    return known


def _places(ffn: FeedForwardSpec, neurons: np.ndarray) -> dict[str, Any]:
    """A checkpoint holds its shared experts as one MLP, which has no number."""
    first_shared = ffn.experts.scored * ffn.expert_width if ffn.experts else 0
    in_mlp, (experts, rows) = neurons >= first_shared, np.divmod(neurons, ffn.expert_width)
    return {
        "neuron": neurons,
        "expert": pa.array(experts, mask=in_mlp),
        "row": np.where(in_mlp, neurons - first_shared, rows),
    }
