"""The commands that use a bundle."""

from typing import Annotated

from typer import Option

from .. import pipeline, runtime
from ..runtime.bundle import Bundle
from ..runtime.plan_report import describe
from ..runtime.progress import notify
from . import options, show


def write_now(text: str) -> None:
    print(text, end="", flush=True)


def generate(
    bundle: options.BundleFolder,
    prompt: Annotated[str, Option("-p", "--prompt", help="Raw text to continue, or T5's input.")],
    max_tokens: Annotated[int, Option("-n", "--max-tokens", help="The most new tokens.")] = 128,
    temperature: Annotated[float, Option("--temp", "--temperature", help="0 is greedy.")] = 0.0,
    top_k: Annotated[int, Option(help="Sample from this many tokens; 0 is all.")] = 0,
    top_p: Annotated[float, Option(help="Sample from this much of the probability.")] = 1.0,
    min_p: Annotated[float, Option(help="Drop tokens under this share of the best one's.")] = 0.0,
    repeat_penalty: Annotated[float, Option(help="Above 1 discourages recent tokens.")] = 1.0,
    repeat_last_n: Annotated[int, Option(help="How many tokens count as recent.")] = 64,
    seed: Annotated[int | None, Option("-s", "--seed", help="Makes sampling repeatable.")] = None,
    stop: Annotated[list[str] | None, Option(help="End before this text; repeatable.")] = None,
    dense: Annotated[bool, Option("--dense", help="Compute every neuron.")] = False,
    context: options.Context = None,
    device: options.RunDevice = "auto",
    vram_budget: options.RunBudget = None,
    hardware: options.RunHardware = None,
    reset_gpu_index: options.ResetIndex = False,
    disable_gpu_index: options.DisableIndex = False,
    threads: options.Threads = None,
    json: options.Json = False,
) -> None:
    """Continue a prompt, streaming the text."""
    sampling = runtime.Sampling(
        temperature=temperature,
        top_k=top_k,
        top_p=top_p,
        min_p=min_p,
        repeat_penalty=repeat_penalty,
        repeat_last_n=repeat_last_n,
        seed=seed,
    )
    devices = options.devices(device, vram_budget, hardware, reset_gpu_index, disable_gpu_index)
    engine = runtime.Engine(bundle, threads=threads, context=context, devices=devices)
    completion = engine.generate(
        prompt,
        max_tokens=max_tokens,
        sampling=sampling,
        stop=stop or (),
        dense=dense,
        on_text=None if json else write_now,
    )
    if json:
        show.as_json(completion)
    else:
        print(flush=True)
    if completion.finish_reason == "context":
        notify(f"Stopped because the context of {engine.context:,} tokens is full.")
    speed = f"{len(completion.token_ids)} tokens at {completion.tokens_per_second:.1f} tokens/s"
    notify(f"{speed}. {engine.notice}")


def evaluate(
    bundle: options.BundleFolder,
    data: Annotated[list[str], Option(help="A file, folder or hub dataset; repeat to mix.")],
    tokens: Annotated[int, Option(help="How many positions to score.")] = 4096,
    device: options.RunDevice = "auto",
    vram_budget: options.RunBudget = None,
    hardware: options.RunHardware = None,
    reset_gpu_index: options.ResetIndex = False,
    disable_gpu_index: options.DisableIndex = False,
    threads: options.Threads = None,
    json: options.Json = False,
) -> None:
    """Measure the sparse path's quality against the same bundle dense."""
    devices = options.devices(device, vram_budget, hardware, reset_gpu_index, disable_gpu_index)
    result = pipeline.evaluate(bundle, data, tokens=tokens, threads=threads, devices=devices)
    (show.as_json if json else show.evaluation)(result)


def inspect(
    bundle: options.BundleFolder,
    verify: Annotated[bool, Option("--verify", help="Check every file's hash.")] = False,
    json: options.Json = False,
) -> None:
    """Describe a bundle: its model, selectors, quality and placement."""
    opened = Bundle(bundle)
    manifest, layout, model = opened.manifest, opened.layout, opened.architecture
    plan = describe(layout, opened.placement)
    if verify:
        opened.verify()
        notify("Every file matches its hash.")
    layers = [
        {"selector": selector, "selected": float(selected.mean()), "kept": float(kept.mean())}
        for selector, selected, kept in zip(
            layout.selectors, layout.selected, layout.kept, strict=True
        )
    ]
    if json:
        facts = {"model": manifest.model, "version": manifest.version, "bytes": opened.bytes}
        details = {"architecture": model, "layers": layers, "against_float": manifest.against_float}
        return show.as_json(facts | details | plan)
    show.bundled(manifest, bundle)
    show.layers(model, layers)
    print()
    show.placement(plan)
