"""The bundle stage: write the weights in the runtime's layout, and measure what that cost."""

import tempfile
from collections import Counter
from collections.abc import Callable
from math import prod
from pathlib import Path

import msgspec
import torch

from ...runtime.bundle.architecture import for_hashing, summarize
from ...runtime.bundle.manifest import BUNDLE_VERSION, MANIFEST, PLACEMENT, Manifest, part_file
from ...runtime.bundle.reader import Bundle
from ...runtime.model.selector import KEPT, SELECTED
from ...runtime.placement.layout import Layout
from ...runtime.placement.stored import Placement, read_placement
from ...runtime.system.errors import HotcoldError, NewerFormat
from ...runtime.system.files import read_json, user_path, write_json
from ...runtime.system.progress import notify, track
from ...runtime.system.tensor_files import write_tensors
from ...runtime.text.settings import TEXT_FILES
from ..estimates import bundle_bytes, is_calibrated
from ..evaluation.against_float import compare_with_float
from ..float_model import FloatModel, choose_device
from ..quantizing import sensitivity
from ..quantizing.calibrated import CalibratedMatrices
from ..quantizing.origins import is_quantized
from ..quantizing.quantizer import Arrays, Quantizer, Source, list_files
from ..sources.checkpoint import Checkpoint
from ..storage.checksums import discard, is_damaged, is_whole, seal
from ..storage.free_space import check_disk
from ..storage.staging import check_ours, claim, drop_unfinished, fingerprint, staged
from ..workdir import SOLVED, Stage, Work, read_record
from .memory import check_ram, stage_memory
from .references import references
from .refreshing import take_settings
from .solving import whole_layout
from .trace_text import calibration_of
from .tracing import mend_trace


def bundle(work: str | Path, output: str | Path, *, device: str = "auto") -> Manifest:
    """Write the model that `work` has traced, trained and solved into the folder `output`."""
    opened, output, chosen_device = Work(work), user_path(output), choose_device(device)
    with opened.locked(), torch.no_grad():
        placement, trained = _current_placement(opened), opened.trained()
        weights, wanted = placement.weights, trained.bundle_fingerprint(placement.weights)

        def fill(folder: Path) -> Manifest:
            tokens, on_gpu = opened.traced().tokens, chosen_device.type != "cpu"
            check_ram(stage_memory(opened.spec, weights, tokens, on_gpu)["bundle"])
            mend_trace(opened, chosen_device, activations=False)
            layout = whole_layout(opened, device)
            original = FloatModel(opened.checkpoint, chosen_device)
            if is_calibrated(weights):
                sensitivity.measure(opened, FloatModel(opened.checkpoint, chosen_device))
            else:
                sensitivity.discard_inputs(opened)
            calibrated = CalibratedMatrices(opened, chosen_device)
            shortcuts = trained.shortcuts.at(weights), opened.coarse_copies()
            quantizer = Quantizer(
                opened.checkpoint, weights, layout.mix, calibrated, *shortcuts, unchanged=Counter()
            )
            manifest = _fill(folder, quantizer, opened.selector_arrays, layout, wanted)
            write_json(folder / MANIFEST, manifest)
            shards = references(opened, original, "test")
            samples = [sample for shard in shards for sample in shard.samples]
            states = torch.cat([shard.states for shard in shards])
            measured = compare_with_float(Bundle(folder), original, samples, states)
            recalls = [layer.recall for layer in trained.layers]
            return msgspec.structs.replace(
                manifest,
                recalls=recalls,
                calibration=calibration_of(opened),
                against_float=measured,
            )

        identity, size = opened.origin.identity, bundle_bytes(opened.spec, weights)
        return _write(output, identity, wanted, size, placement, fill, lambda: opened.checkpoint)


def bundle_dense(checkpoint: Checkpoint, output: Path, placement: Placement) -> Manifest:
    """With no calibration: every neuron is computed, and weights are rounded to nearest."""
    layout = Layout.dense(checkpoint.spec)
    quantizer = Quantizer(checkpoint, placement.weights, unchanged=Counter())

    def frequencies(part: str) -> Arrays:
        return dict.fromkeys((SELECTED, KEPT), checkpoint.spec.ffn(part).even_routing())

    return bundle_untraced(quantizer, layout, frequencies, "dense", output, placement)


def bundle_untraced(
    quantizer: Quantizer,
    layout: Layout,
    selector: Callable[[str], Arrays],
    selectors_identity: str,
    output: Path,
    placement: Placement,
) -> Manifest:
    """With no work folder. `selector` gives the arrays of a part that has an FFN."""
    source, weights = quantizer.source, quantizer.weights
    with tempfile.TemporaryDirectory() as scratch:
        text = source.export_tokenizer(Path(scratch))
    stored = for_hashing(quantizer.spec)
    wanted = fingerprint(source.identity, stored, text, weights, selectors_identity)

    def fill(folder: Path) -> Manifest:
        return _fill(folder, quantizer, selector, layout, wanted)

    dense = not any(each.width for each in layout.selectors)
    size = bundle_bytes(quantizer.spec, weights, dense)
    return _write(output, source.identity, wanted, size, placement, fill, lambda: source)


def _write(
    output: Path,
    identity: str,
    wanted: str,
    size: int,
    placement: Placement,
    fill: Callable[[Path], Manifest],
    open_source: Callable[[], Source],
) -> Manifest:
    with claim(output, "bundle", MANIFEST):
        check_replaceable(output, identity)
        before, cause = _existing(output), "it is damaged"
        if before and before.manifest.fingerprint != wanted:
            cause = "its selectors, weight format or tokenizer have changed"
        elif before and _is_whole(before):
            write_json(output / PLACEMENT, placement)
            drop_unfinished(output)
            notify("The bundle's weights are up to date.")
            return _refreshed(output, before.manifest, open_source)
        old_files = set(before.manifest.files if before else TEXT_FILES)
        del before  # Windows cannot replace a mapped file
        with staged(output, wanted, MANIFEST, cause=cause) as folder:
            check_disk({folder: size})
            write_json(folder / PLACEMENT, placement)
            manifest = fill(folder)
            write_json(folder / MANIFEST, manifest)
        for name in old_files - set(manifest.files):
            (output / name).unlink(missing_ok=True)
    return manifest


def _refreshed(output: Path, manifest: Manifest, open_source: Callable[[], Source]) -> Manifest:
    try:
        source = open_source()
    except HotcoldError as error:  # a new placement alone does not need the checkpoint
        notify(f"Its tokenizer could not be compared with the checkpoint's: {error}")
        return manifest
    manifest, changed = take_settings(output, manifest, source)
    if changed:
        notify(f"Taken from the checkpoint again: {', '.join(changed)}.")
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
    if not path.is_file() or read_record(path, Stage, remedy).fingerprint != trained.fingerprint:
        raise HotcoldError(f"{work.folder} has no placement for its selectors. {remedy}")
    if is_damaged(work.folder / PLACEMENT):
        raise HotcoldError(f"{work.folder / PLACEMENT} is damaged (its checksum differs). {remedy}")
    return read_placement(work.folder / PLACEMENT, work.spec)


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


def _fill(
    folder: Path,
    quantizer: Quantizer,
    selector: Callable[[str], Arrays],
    layout: Layout,
    fingerprint: str,
) -> Manifest:
    """Write the tokenizer, and the weights that an interrupted run has not left whole."""
    source = quantizer.source
    discard(*(folder / name for name in TEXT_FILES))
    text = source.export_tokenizer(folder)
    for part in track(quantizer.spec.parts, f"Writing {quantizer.weights} weights"):
        if not is_whole(path := folder / part_file(part)):
            arrays = selector(part) if part in quantizer.spec.ffn_parts else {}
            stored = quantizer.quantize_part(part, arrays)
            if quantizer.unchanged:  # first, so that a whole part always has its count
                write_json(_count_file(folder, part), quantizer.unchanged[part])
            write_tensors(path, stored)
            seal(path)
            del stored
    return Manifest(
        model=source.name,
        commit=source.commit,
        identity=source.identity,
        fingerprint=fingerprint,
        source_config=source.config,
        activation=source.activation,
        weights=quantizer.weights,
        architecture=summarize(quantizer.spec),
        spec=quantizer.spec,
        text=text,
        sampling=source.sampling,
        selectors=layout.selectors,
        shortcuts=quantizer.shortcuts,
        files=list_files(folder, quantizer.spec, quantizer.weights, quantizer.mix),
        exact_share=_exact_share(folder, quantizer),
    )


def _count_file(folder: Path, part: str) -> Path:
    return folder / f".{part}.unchanged.json"


def _exact_share(folder: Path, quantizer: Quantizer) -> float | msgspec.UnsetType:
    source, spec = quantizer.source, quantizer.source.spec
    counts = filter(Path.is_file, (_count_file(folder, part) for part in spec.parts))
    unchanged = sum(int(path.read_bytes()) for path in counts)
    if not unchanged and (quantizer.weights == "f16" or not is_quantized(source)):
        return msgspec.UNSET
    shapes = (each for part in spec.parts for each in spec.tensors(part).items())
    return unchanged / sum(prod(shape) for name, shape in shapes if name.endswith(".weight"))
