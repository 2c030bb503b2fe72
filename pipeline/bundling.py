"""The bundle stage: write the weights in the runtime's layout, and measure what that cost."""

import tempfile
from collections.abc import Callable
from pathlib import Path

import msgspec
import torch

from ..data import traces
from ..runtime.architecture import SEGMENT
from ..runtime.bundle import Bundle
from ..runtime.errors import HotcoldError, NewerFormat
from ..runtime.files import read_json, write_bytes, write_json
from ..runtime.manifest import (
    BUNDLE_VERSION,
    CHAT_TEMPLATE,
    MANIFEST,
    PLACEMENT,
    TEXT_FILES,
    Manifest,
    TextSettings,
    part_file,
)
from ..runtime.placement import Layout, Placement, read_placement
from ..runtime.progress import notify, track
from ..runtime.tensor_files import write_tensors
from .checkpoint import Checkpoint
from .encoding import Arrays, Encoder, list_files
from .estimates import bundle_bytes, is_calibrated
from .float_reference import compare_with_float
from .forward import FloatModel, choose_device
from .free_space import check_disk
from .quantizing import sensitivity
from .quantizing.rounded import Rounded
from .staging import check_ours, claim, drop_unfinished, fingerprint, staged
from .work import SOLVED, Stage, Work


def bundle(work: str | Path, output: str | Path, *, device: str = "auto") -> Manifest:
    """Write the model that `work` has traced, trained and solved into the folder `output`."""
    opened, output, chosen_device = Work(work), Path(output).expanduser(), choose_device(device)
    with opened.locked(), torch.no_grad():
        placement, trained = _current_placement(opened), opened.trained()
        weights, wanted = placement.weights, fingerprint(trained, placement.weights)

        def fill(folder: Path) -> Manifest:
            layout = opened.layout()
            if is_calibrated(weights):
                sensitivity.measure(opened, FloatModel(opened.checkpoint, chosen_device))
            narrowed = layout.narrowed if weights == "mixed" else frozenset[str]()
            for name in TEXT_FILES:
                if (opened.folder / name).is_file():
                    write_bytes(folder / name, (opened.folder / name).read_bytes())
            encoder = Encoder(opened.checkpoint, weights, narrowed, Rounded(opened, chosen_device))
            _write_weights(folder, encoder, opened.selector_arrays)
            manifest = _manifest(folder, encoder, opened.origin.text, layout, wanted)
            write_json(folder / MANIFEST, manifest)
            samples = traces.read_samples(opened.trace_folder, "test")
            measured = compare_with_float(Bundle(folder), opened.checkpoint, samples, chosen_device)
            recalls = [layer.recall for layer in trained.layers]
            return msgspec.structs.replace(manifest, recalls=recalls, against_float=measured)

        size = bundle_bytes(opened.architecture, weights)
        return _write(output, opened.origin.identity, wanted, size, placement, fill)


def bundle_dense(checkpoint: Checkpoint, output: Path, placement: Placement) -> Manifest:
    """With no calibration: every neuron is computed, and weights are rounded to nearest."""
    layout, encoder = Layout.dense(checkpoint.architecture), Encoder(checkpoint, placement.weights)
    frequencies = {f"{SEGMENT}.{name}": layout.selected[0] for name in ("selected", "kept")}
    return bundle_untraced(encoder, layout, lambda _: frequencies, "dense", output, placement)


def bundle_untraced(
    encoder: Encoder,
    layout: Layout,
    selector: Callable[[str], Arrays],
    selectors_identity: str,
    output: Path,
    placement: Placement,
) -> Manifest:
    """With no work folder. `selector` gives a decoder part's arrays."""
    source, weights = encoder.source, encoder.weights
    with tempfile.TemporaryDirectory() as scratch:
        text = source.export_tokenizer(Path(scratch))
    wanted = fingerprint(source.identity, encoder.model, text, weights, selectors_identity)

    def fill(folder: Path) -> Manifest:
        source.export_tokenizer(folder)
        _write_weights(folder, encoder, selector)
        return _manifest(folder, encoder, text, layout, wanted)

    dense = not any(each.width for each in layout.selectors)
    size = bundle_bytes(encoder.model, weights, dense)
    return _write(output, source.identity, wanted, size, placement, fill)


def _write(
    output: Path,
    identity: str,
    wanted: str,
    size: int,
    placement: Placement,
    fill: Callable[[Path], Manifest],
) -> Manifest:
    with claim(output, "bundle", MANIFEST):
        check_replaceable(output, identity)
        before = _existing(output)
        if before and before.manifest.fingerprint == wanted and _is_whole(before):
            write_json(output / PLACEMENT, placement)
            drop_unfinished(output)
            notify("The bundle's weights are up to date.")
            return before.manifest
        old_files = set(before.manifest.files) if before else {CHAT_TEMPLATE}
        del before  # Windows cannot replace a mapped file
        with staged(output, wanted, MANIFEST) as folder:
            check_disk({folder: size})
            write_json(folder / PLACEMENT, placement)
            manifest = fill(folder)
            write_json(folder / MANIFEST, manifest)
        for name in old_files - set(manifest.files):
            (output / name).unlink(missing_ok=True)
    return manifest


def check_replaceable(output: Path, identity: str, traced: bool = True) -> None:
    """A bundle may be the only copy of hours of work. So it gives way only to the same model's,
    and if it was calibrated, only to one that is `traced` too."""
    check_ours(output, "bundle", MANIFEST)
    try:
        manifest = read_json(output / MANIFEST, Manifest, BUNDLE_VERSION, "")
    except NewerFormat:
        raise
    except HotcoldError:  # none yet, or a damaged one
        return
    if manifest.identity != identity:
        raise HotcoldError(
            f"{output} holds a bundle of another model ({manifest.model}). "
            "Name another folder, or delete that one."
        )
    if manifest.recalls is not None and not traced:
        raise HotcoldError(
            f"{output} holds a calibrated bundle, which this one would not be. "
            "Name another folder, or delete that one."
        )


def _current_placement(work: Work) -> Placement:
    trained, remedy = work.trained(), f"Run `hotcold solve {work.folder}` first."
    path = work.folder / SOLVED
    if not path.is_file() or read_json(path, Stage, 1, remedy).fingerprint != trained.fingerprint:
        raise HotcoldError(f"{work.folder} has no placement for its selectors. {remedy}")
    return read_placement(work.folder / PLACEMENT, work.architecture)


def _existing(folder: Path) -> Bundle | None:
    try:
        return Bundle(folder)
    except HotcoldError:
        return None


def _is_whole(existing: Bundle) -> bool:
    try:
        existing.verify()
    except HotcoldError:
        return False
    return True


def _write_weights(folder: Path, encoder: Encoder, selector: Callable[[str], Arrays]) -> None:
    for part in track(encoder.model.parts, f"Writing {encoder.weights} weights"):
        if not (path := folder / part_file(part)).is_file():
            arrays = selector(part) if part in encoder.model.decoder_parts else {}
            write_tensors(path, encoder.encode_part(part, arrays))


def _manifest(
    folder: Path, encoder: Encoder, text: TextSettings, layout: Layout, fingerprint: str
) -> Manifest:
    source = encoder.source
    return Manifest(
        model=source.name,
        identity=source.identity,
        fingerprint=fingerprint,
        source_config=source.config,
        activation=source.activation,
        weights=encoder.weights,
        architecture=encoder.model,
        text=text,
        selectors=layout.selectors,
        files=list_files(folder, encoder.model, encoder.weights, encoder.narrowed),
    )
