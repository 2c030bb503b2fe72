"""The bundle stage: write the weights in the runtime's layout, and measure what that cost."""

from pathlib import Path

import msgspec
import torch

from ..data import traces
from ..runtime.bundle import Bundle
from ..runtime.engine import check_finite, load_model
from ..runtime.errors import HotcoldError, NewerFormat
from ..runtime.files import read_json, write_bytes, write_json
from ..runtime.formats import Format
from ..runtime.manifest import (
    BUNDLE_VERSION,
    CHAT_TEMPLATE,
    MANIFEST,
    PLACEMENT,
    TOKENIZER,
    FloatComparison,
    Manifest,
    part_file,
)
from ..runtime.model import run_sparse
from ..runtime.placement import Placement, read_placement
from ..runtime.progress import notify, progress, track
from ..runtime.tensor_files import write_tensors
from .encoding import encode_part, list_files
from .evaluation import scoring_context
from .forward import FloatModel, choose_device, scored_rows
from .scoring import Comparison, scored_logits
from .staging import check_ours, claim, drop_unfinished, fingerprint, staged
from .work import SOLVED, Stage, Work


def bundle(work: str | Path, output: str | Path, *, device: str = "auto") -> Manifest:
    """Write the model that `work` has traced, trained and solved into the folder `output`."""
    opened, output, chosen_device = Work(work), Path(output).expanduser(), choose_device(device)
    with opened.locked(), torch.no_grad():
        placement = _current_placement(opened)
        wanted = fingerprint(opened.trained().fingerprint, placement.weights)
        with claim(output, "bundle", MANIFEST):
            check_replaceable(output, opened.origin.identity)
            before = _existing(output)
            if before and before.manifest.fingerprint == wanted and _is_whole(before):
                write_json(output / PLACEMENT, placement)
                drop_unfinished(output)
                notify("The bundle's weights are up to date.")
                return before.manifest
            old_files = set(before.manifest.files) if before else {CHAT_TEMPLATE}
            del before  # Windows cannot replace a mapped file
            with staged(output, wanted, MANIFEST) as partial:
                manifest = _write_files(opened, partial, placement.weights, wanted)
                write_json(partial / PLACEMENT, placement)
                write_json(partial / MANIFEST, manifest)
                measured = _compare_with_float(opened, Bundle(partial), chosen_device)
                manifest = msgspec.structs.replace(manifest, against_float=measured)
                write_json(partial / MANIFEST, manifest)
            for name in old_files - set(manifest.files):
                (output / name).unlink(missing_ok=True)
    return manifest


def check_replaceable(output: Path, identity: str) -> None:
    """A bundle may be the only copy of hours of work, so only the same model's is replaced."""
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


def _write_files(work: Work, folder: Path, weights: Format, fingerprint: str) -> Manifest:
    model, selectors = work.architecture, [layer.selector for layer in work.trained().layers]
    for part in track(model.parts, f"Writing {weights} weights"):
        if not (path := folder / part_file(part)).is_file():
            arrays = work.selector_arrays(part) if part in model.decoder_parts else {}
            write_tensors(path, encode_part(work.checkpoint, part, weights, arrays))
    for name in [TOKENIZER] + [CHAT_TEMPLATE] * bool(work.tokenizer.chat_template):
        write_bytes(folder / name, (work.folder / name).read_bytes())
    return Manifest(
        model=work.origin.model,
        identity=work.origin.identity,
        fingerprint=fingerprint,
        source_config=work.checkpoint.config,
        weights=weights,
        architecture=model,
        text=work.origin.text,
        selectors=[(selector,) for selector in selectors],
        files=list_files(folder, model, weights),
    )


def _compare_with_float(work: Work, written: Bundle, device: torch.device) -> FloatComparison:
    samples = traces.read_samples(work.trace_folder, "test")
    reference = FloatModel(work.checkpoint, device)
    with progress("Running the float model", work.architecture.layers) as advance:
        states = reference.final_states(samples, after_layer=lambda: advance(1))
    counts = [sample.scored for sample in samples]
    scored = states[scored_rows(samples)].split(counts)

    comparison, model = Comparison(), load_model(written, scoring_context(written))
    state = model.new_state()
    with progress("Scoring against float", sum(counts)) as advance:
        for sample, sample_states in zip(samples, scored, strict=True):
            expected = reference.logits(sample_states).cpu().numpy()
            found = scored_logits(model, state, sample, run_sparse)
            for wanted, logits, target in zip(expected, found, sample.targets, strict=True):
                comparison.add(wanted, check_finite(logits, written), target)
                advance(1)
    return FloatComparison(
        kl=comparison.kl, top1_agreement=comparison.top1_agreement, tokens=comparison.tokens
    )
