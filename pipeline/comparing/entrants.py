"""The bundles in a comparison: their names, their settings, and the text that they have seen."""

from collections import Counter
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from ...data.sources import Source
from ...data.traces import Sample, read_samples
from ...runtime.bundle import store
from ...runtime.bundle.manifest import UNNAMED_TEXT, Calibration
from ...runtime.bundle.reader import Bundle
from ...runtime.system.errors import HotcoldError
from ..calibration.overlap import unlike
from ..stages.trace_text import calibration_of, short_name, with_full_paths
from ..workdir import Work, work_beside


@dataclass(frozen=True)
class Settings:
    model: str
    commit: str | None
    activation: str | None  # given in place of the config's
    weights: str
    narrowed: int  # how many matrices have fewer bits than the rest
    calibrated: bool
    calibration: Calibration | None
    selectors: dict[str, int]  # how many FFNs have each kind
    shortlist: int
    coarse: int  # how many of attention's projections have a four-bit copy
    kv: str
    version: int  # of the bundle's format


@dataclass(frozen=True, eq=False)
class Entrant:
    name: str
    bundle: Bundle

    @cached_property
    def settings(self) -> Settings:
        manifest, calibration = self.bundle.manifest, self.bundle.manifest.calibration
        if not calibration and self._work:
            calibration = calibration_of(self._work)
        return Settings(
            model=printable(manifest.model),
            commit=manifest.commit,
            activation=manifest.activation,
            weights=manifest.weights,
            narrowed=len(manifest.narrowed) if manifest.weights == "mixed" else 0,
            calibrated=manifest.is_calibrated,
            calibration=calibration,
            selectors=dict(sorted(Counter(each.kind for each in manifest.selectors).items())),
            shortlist=manifest.shortcuts.shortlist,
            coarse=len(manifest.shortcuts.coarse),
            kv=self.bundle.placement.kv,
            version=manifest.version,
        )

    @property
    def fineness(self) -> int:
        """The bytes of its layers' matrices, which rise with their bits."""
        spec, parts = self.bundle.spec, self.bundle.parts
        names = ((part, name) for part in spec.decoder_parts for name in spec.tensors(part))
        return sum(parts[part][name].data.nbytes for part, name in names)

    def has_seen(self, sources: list[Source], samples: list[Sample]) -> bool | None:
        """Whether it was calibrated on this text. None if that is not known."""
        if not self.settings.calibrated:
            return False
        # With an encoder the samples are a model's outputs, which say nothing of their text.
        if self._work and not self.bundle.spec.has_encoder:
            with suppress(HotcoldError):
                folder = self._work.trace_folder
                seen = read_samples(folder, "fit") + read_samples(folder, "tune")
                return len(list(unlike(samples, seen))) < len(samples)
        if not (calibration := self.settings.calibration) or calibration.sources is None:
            return None
        if any(short_name(each) in calibration.sources for each in with_full_paths(sources)):
            return True
        return None if UNNAMED_TEXT in calibration.sources else False

    @cached_property
    def _work(self) -> Work | None:
        """The folder beside it, unless that has been traced or trained again since."""
        manifest = self.bundle.manifest
        with suppress(HotcoldError):
            work = Work(work_beside(self.bundle.folder))
            if work.trained().bundle_fingerprint(manifest.weights) == manifest.fingerprint:
                return work
        return None


def enter(folders: Sequence[Path]) -> list[Entrant]:
    """A bundle that is given twice is the same entrant. Namesakes go by their paths."""
    bundles = {folder.resolve(): Bundle(folder) for folder in reversed(folders)}
    names = Counter(map(store.name_of, bundles))
    entrants = {}
    for path, bundle in bundles.items():
        name = store.name_of(path)
        by_name = names[name] == 1 or store.holding(path)
        entrants[path] = Entrant(printable(name if by_name else str(bundle.folder)), bundle)
    return [entrants[folder.resolve()] for folder in folders]


def printable(name: str) -> str:
    """A terminal would obey control characters, and SVG cannot hold them."""
    return "".join(character if character.isprintable() else "?" for character in name)
