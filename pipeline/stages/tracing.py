"""The trace stage: record what each FFN is given, and which of its neurons are active."""

import shutil
from collections.abc import Sequence
from pathlib import Path

import torch

from ...data import traces
from ...data.sources import Source, Sources, checked_sources
from ...runtime.system.errors import HotcoldError, NewerFormat
from ...runtime.system.files import sha256, user_path
from ...runtime.system.progress import notify
from ..calibration.samples import WINDOW, Author
from ..calibration.splits import Drawn, make_splits, read_documents
from ..estimates import check_tokens, default_tokens, trace_bytes
from ..float_model import FloatModel, choose_device, rough_products
from ..quantizing.quantizer import dense_model
from ..quantizing.sensitivity import input_keeper
from ..sources.checkpoint import Checkpoint
from ..storage.checksums import discard, is_whole, recorded_checksum, seal
from ..storage.free_space import check_disk
from ..storage.staging import check_ours, claim, drop_unfinished, staged
from ..workdir import (
    HEAD_HESSIAN,
    KIND,
    STAGE,
    WORK,
    Traced,
    Work,
    kept_revision,
    read_stage,
    write_origin,
    write_record,
)
from .memory import check_ram, stage_memory
from .processes import Processes
from .trace_shards import read_shards, shard_files, summarize, sums_file, trace_files, trace_missing
from .trace_text import (
    TRACE_TEXT,
    TraceText,
    fill_in,
    recognized_text,
    recorded_text,
    trace_fingerprint,
    with_full_paths,
)


def trace(
    model: str | Path,
    work: str | Path,
    *,
    data: Sources = (),
    column: str | Sequence[str] = (),
    encoding: str | None = None,
    tokens: int | None = None,
    activation: str | None = None,
    revision: str | None = None,
    device: str = "auto",
) -> Traced:
    """Trace `model` (a hub name or a folder) on `data` into the folder `work`.

    `activation` replaces the one in its config. What is left out stays as `work` was made.
    """
    sources = with_full_paths(checked_sources(data, column, encoding))
    check_tokens(tokens)
    folder, processes = user_path(work), Processes(choose_device(device))
    check_ours(folder, KIND, WORK)
    checkpoint = Checkpoint(str(model), activation, revision or kept_revision(folder, str(model)))
    if not processes.is_main:
        return _help(FloatModel(checkpoint, processes.device), folder, processes)
    smooth = [ffn.activation for ffn in checkpoint.spec.ffns if not ffn.exact_zeros]
    if "relu" in Path(model).name.lower() and smooth and not activation:
        notify(f"Its config makes this a {smooth[0]} model. If not, give --activation relu.")

    with claim(folder, KIND, WORK), torch.no_grad():
        _check_same_model(folder, checkpoint)
        write_origin(folder, checkpoint)
        return processes.from_main(_trace(Work(folder, checkpoint), sources, tokens, processes))


def _trace(work: Work, asked: list[Source], tokens: int | None, processes: Processes) -> Traced:
    folder, origin = work.trace_folder, work.origin
    done, before = read_stage(folder, Traced), recorded_text(folder)
    usual = default_tokens(work.spec, processes.device.type != "cpu", bool(asked))
    if done and not before and (before := recognized_text(origin, done, asked, tokens or usual)):
        write_record(folder / TRACE_TEXT, before)
    if done and not before and not asked:
        notify(
            f"Keeping the trace in {work.folder}, which has no record of its text. "
            "To trace again, give --data or another work folder."
        )
        return _keep(work, done, processes)

    sources, tokens = fill_in(before, asked, tokens)
    text = TraceText(identity=origin.identity, sources=sources, tokens=tokens or usual)
    if done and not asked and text == before:  # the files themselves may be gone by now
        return _keep(work, done, processes)
    drawn = read_documents(sources, text.tokens)
    wanted = trace_fingerprint(origin, drawn, text.tokens)
    if done and done.fingerprint == wanted:
        write_record(folder / TRACE_TEXT, text)
        return _keep(work, done, processes)

    with staged(folder, wanted, STAGE, sealed=True, cause=_what_changed(before, text)) as partial:
        check_disk({partial: trace_bytes(work.spec, text.tokens)})
        on_gpu = processes.device.type != "cpu"
        check_ram(stage_memory(work.spec, tokens=text.tokens, on_gpu=on_gpu)["trace"])
        write_record(partial / TRACE_TEXT, text)
        model = FloatModel(work.checkpoint, processes.device)
        if not is_whole(partial / traces.SAMPLES):
            _write_samples(work, model, partial, text, drawn)
        processes.from_main(partial.relative_to(work.folder))
        trace_missing(model, partial, 0, processes.count, input_keeper(work, wanted, text.tokens))
        processes.wait()
        write_record(partial / STAGE, done := summarize(work.spec, partial, wanted))
    return done


def _keep(work: Work, done: Traced, processes: Processes) -> Traced:
    drop_unfinished(work.trace_folder)
    mend_trace(work, processes.device)
    notify("The trace is up to date.")
    processes.from_main(None)
    return done


def _what_changed(before: TraceText | None, text: TraceText) -> str:
    if before is None or before == text:
        change = "its text, or the model's end tokens, have changed"
    else:
        change = f"it was made with {before}, and this run reads {text}"
    return f"{change}. The stages after it are then redone too"


def _help(model: FloatModel, work: Path, processes: Processes) -> Traced:
    if partial := processes.from_main():
        if not (work / partial / traces.SAMPLES).is_file():
            raise HotcoldError(
                f"Process {processes.index} does not see what the first one wrote in {work}. "
                "Put the work folder on a disk that all the machines share."
            )
        trace_missing(model, work / partial, processes.index, processes.count)
        processes.wait()
    return processes.from_main()


def _check_same_model(folder: Path, checkpoint: Checkpoint) -> None:
    if not (folder / "trace" / STAGE).is_file():  # there is no finished work to protect
        return
    try:
        work = Work(folder)
    except NewerFormat:
        raise
    except HotcoldError as error:
        text = recorded_text(folder / "trace")
        if text is None or text.identity != checkpoint.identity:
            raise HotcoldError(
                f"{folder / WORK} is damaged or missing, and nothing else shows that this is "
                "the model that was traced. Trace into a new folder."
            ) from error
        notify(f"{folder / WORK} is damaged or missing, so it is made again.")
    else:
        work.check_model(checkpoint)


def _write_samples(
    work: Work, model: FloatModel, folder: Path, text: TraceText, drawn: Drawn
) -> None:
    path, spec = folder / traces.SAMPLES, work.spec
    before, context = recorded_checksum(path), min(WINDOW, spec.max_context)

    def author() -> Author:
        dense = dense_model(work.checkpoint, "q8_0", folder / ".dense", context)
        return Author(
            dense, work.tokenizer, context, model.encode_ahead if spec.has_encoder else None
        )

    with rough_products(spec):
        splits = make_splits(spec, work.tokenizer, drawn, not text.sources, text.tokens, author)
    shutil.rmtree(folder / ".dense", ignore_errors=True)
    traces.write_samples(folder, splits)
    if before != sha256(path).encode():  # a model's own text can differ between processors
        shutil.rmtree(folder / traces.ACTIVATIONS, ignore_errors=True)
        discard(folder / HEAD_HESSIAN, folder / traces.STATISTICS, *folder.glob(".sums-*"))
    seal(path)


def mend_trace(work: Work, device: torch.device, activations: bool = True) -> None:
    """Make again whatever is damaged or missing in the finished trace.

    Without `activations`, only the samples and the head's Hessian, which bundling reads.
    """
    folder, layers = work.trace_folder, len(work.spec.ffns)
    if not is_whole(folder / traces.SAMPLES):
        _redraw_samples(work, device)
    shards = range(len(read_shards(folder)))
    files = {i: shard_files(folder, layers, i) for i in shards}
    needed = files if activations else {0: [folder / HEAD_HESSIAN]}
    wanted = {i: [path for path in paths if not is_whole(path)] for i, paths in needed.items()}
    if recount := activations and not is_whole(folder / traces.STATISTICS):
        wanted = {i: [*paths, sums_file(folder, i)] for i, paths in wanted.items()}
    if any(wanted.values()):
        trace_files(FloatModel(work.checkpoint, device), folder, wanted)
    if recount:
        write_record(folder / STAGE, summarize(work.spec, folder, work.traced().fingerprint))
        discard(*(sums_file(folder, i) for i in shards))


def _redraw_samples(work: Work, device: torch.device) -> None:
    folder = work.trace_folder
    if text := recorded_text(folder):
        notify(f"Reading {text} again.")
        drawn = read_documents(text.sources, text.tokens, quiet=True)
        if trace_fingerprint(work.origin, drawn, text.tokens) == work.traced().fingerprint:
            return _write_samples(work, FloatModel(work.checkpoint, device), folder, text, drawn)
    raise HotcoldError(
        f"{folder / traces.SAMPLES} is damaged or missing, and its text has changed or is not on "
        f"record. Run `hotcold trace MODEL -w {work.folder} --data TEXT`."
    )
