"""The generate command."""

from typing import Annotated

from typer import Option

from .. import runtime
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
