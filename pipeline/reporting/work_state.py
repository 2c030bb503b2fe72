"""Reading a work folder at any stage. It locks and writes nothing, so a stage may be running."""

from contextlib import suppress
from pathlib import Path
from subprocess import list2cmdline
from typing import Literal

import numpy as np

from ...data import traces
from ...runtime.bundle.manifest import PLACEMENT, part_file
from ...runtime.placement.stored import Placement, read_placement
from ...runtime.system.errors import HotcoldError
from ...runtime.system.progress import track
from ..stages.solving import weights_for
from ..storage.checksums import is_damaged, recorded_checksum
from ..storage.staging import unfinished
from ..workdir import SOLVED, STAGE, Stage, Trained, Work, hottest_first, read_arrays, read_record
from .activity import Activity
from .subject import Selectors, Subject

StageName = Literal["interrupted", "traced", "trained", "solved"]


class WorkState:
    """A stage counts only if it was made from the one before it as that is now."""

    def __init__(self, folder: str | Path) -> None:
        self.work = work = Work(folder)
        self.folder, self.spec = work.folder, work.spec
        self.traced = work.traced() if (work.trace_folder / STAGE).is_file() else None
        self.trained = self._trained()
        self.tokens, means = self._statistics() if self.traced else self._statistics_so_far()
        activities = [Activity(ffn, *own) for ffn, own in zip(self.spec.ffns, means, strict=False)]
        placement = self._placement()
        self.subject = Subject(
            work.origin.model, self.spec, activities, self._selectors(placement), placement
        )

    @property
    def stage(self) -> StageName:
        if self.trained:
            return "solved" if self.subject.placement else "trained"
        return "traced" if self.traced else "interrupted"

    @property
    def next_command(self) -> str:
        following = {"interrupted": "trace", "traced": "train", "trained": "solve"}
        return self._command(following.get(self.stage, "bundle"))

    def status(self) -> str:
        """How far it has got."""
        if not self.traced:
            so_far = f" These figures are of its first {self.tokens:,} tokens." * bool(self.tokens)
            return f"Its trace has not finished.{so_far}"
        later = {"trained": " and trained", "solved": ", trained and solved"}.get(self.stage, "")
        done, ffns = f"Traced on {self.tokens:,} tokens{later}.", len(self.spec.ffns)
        if unfinished(self.work.trace_folder).is_dir():
            return f"{done} Another trace has not finished, and is not counted here."
        if not self.trained and (fitted := self._fitted_layers()):
            return f"{done} Training has not finished: {fitted} of {ffns} FFNs are fitted."
        return done

    def verify(self) -> int:
        """Returns how many files have a checksum. Version 1 wrote none."""
        paths = [path for path in self.folder.rglob("[!.]*") if recorded_checksum(path)]
        for path in track(paths, "Checking the files"):
            if is_damaged(path):
                raise HotcoldError(
                    f"{path} is damaged (its checksum differs). "
                    "The next stage that needs it will make it again."
                )
        return len(paths)

    def _command(self, name: str) -> str:
        """Paths with spaces get double quotes, which every system's shell takes."""
        origin, words = self.work.origin, [str(self.folder)]
        if name == "trace":
            given = ["--activation", origin.activation] if origin.activation else []
            words = [origin.location, "-w", *words, *given]
        return list2cmdline(["hotcold", name, *words, *["-o", "BUNDLE"] * (name == "bundle")])

    def _remedy(self, command: str) -> str:
        return f"Run `{self._command(command)}` to make it again."

    def _whole(self, path: Path, command: str) -> Path:
        if not path.is_file() or is_damaged(path):
            raise HotcoldError(f"{path} is damaged or missing. {self._remedy(command)}")
        return path

    def _statistics(self) -> tuple[int, list[np.ndarray]]:
        path = self._whole(self.work.trace_folder / traces.STATISTICS, "trace")
        means = traces.read_statistics(path.parent)
        if [own.shape[1] for own in means] != [ffn.neurons for ffn in self.spec.ffns]:
            raise HotcoldError(f"{path} is of another model. Delete it. {self._remedy('trace')}")
        return self.work.traced().tokens, means

    def _statistics_so_far(self) -> tuple[int, list[np.ndarray]]:
        """Of the shards up to the first that is not whole. A shard writes its sums last."""
        folder, shards = unfinished(self.work.trace_folder), list[tuple[np.ndarray, np.ndarray]]()
        with suppress(HotcoldError):  # `trace` will redo that one, or has just moved it into place
            while (path := traces.sums_file(folder, len(shards))).is_file() and not is_damaged(
                path
            ):
                shards.append(
                    (read_arrays(path)["sums"], traces.read_positions(folder, len(shards)))
                )
        if not shards:
            return 0, []
        sums, positions = zip(*shards, strict=True)
        every = np.concatenate(positions)
        padded = np.sum(sums, 0) / np.count_nonzero(every)  # position 0 is not counted
        pairs = zip(padded, self.spec.ffns, strict=True)
        return len(every), [rows[:, : ffn.neurons] for rows, ffn in pairs]

    def _fitted_layers(self) -> int:
        finished = self.work.predictor_folder
        folder = unfinished(finished)
        with suppress(HotcoldError):
            if (
                read_record(finished / STAGE, Stage, "").fingerprint
                == self.work.traced().fingerprint
            ):
                folder = finished
        return sum((folder / f"{part}.json").is_file() for part in self.spec.ffn_parts)

    def _trained(self) -> Trained | None:
        if not (self.traced and (path := self.work.train_folder / STAGE).is_file()):
            return None
        trained = read_record(path, Trained, self._remedy("train"))
        return trained if trained.trace == self.traced.fingerprint else None

    def _placement(self) -> Placement | None:
        if not (self.trained and (path := self.folder / SOLVED).is_file()):
            return None
        if read_record(path, Stage, self._remedy("solve")).fingerprint != self.trained.fingerprint:
            return None
        return read_placement(self._whole(self.folder / PLACEMENT, "solve"), self.spec)

    def _selectors(self, placement: Placement | None) -> Selectors | None:
        if not self.trained:
            return None
        work = self.work
        for part in self.spec.ffn_parts:
            self._whole(work.train_folder / part_file(part), "train")
        return Selectors(
            work.layout(self.trained),
            placement.weights if placement else weights_for(work, None),
            [layer.recall for layer in self.trained.layers],
            lambda part: hottest_first(self.spec.ffn(part), work.selector_arrays(part)),
        )
