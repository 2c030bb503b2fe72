"""The generate command."""

import time
from pathlib import Path
from typing import Annotated, Any

from typer import Context, Option

from .. import runtime
from ..runtime.system.errors import HotcoldError
from ..runtime.system.progress import notify
from . import options, show, text_options


def write_now(text: str) -> None:
    print(text, end="", flush=True)


def generate(
    command: Context,
    bundle: options.BundleFolder,
    prompt: Annotated[
        str | None, Option("-p", "--prompt", help="Raw text to continue, or T5's input.")
    ] = None,
    file: Annotated[Path | None, Option("-f", "--file", help="A file that is one prompt.")] = None,
    prompts: Annotated[
        Path | None, Option(help="A prompt on each line, or in each record; run as a batch.")
    ] = None,
    column: options.Column = None,
    encoding: options.Encoding = None,
    max_tokens: Annotated[int, Option("-n", "--max-tokens", help="The most new tokens.")] = 128,
    temperature: text_options.Temperature = 0.0,
    top_k: text_options.TopK = 0,
    top_p: text_options.TopP = 1.0,
    min_p: text_options.MinP = 0.0,
    repeat_penalty: text_options.RepeatPenalty = 1.0,
    repeat_last_n: text_options.RepeatLastN = 64,
    presence_penalty: text_options.PresencePenalty = 0.0,
    frequency_penalty: text_options.FrequencyPenalty = 0.0,
    seed: text_options.Seed = None,
    stop: text_options.Stop = None,
    grammar: text_options.Grammar = None,
    json_schema: text_options.JsonSchema = None,
    dense: text_options.Dense = False,
    speculate: text_options.Speculate = "auto",
    slots: text_options.Slots = None,
    prompt_cache: text_options.PromptCache = None,
    prompt_cache_size: text_options.PromptCacheSize = None,
    prompt_cache_ram: text_options.PromptCacheRam = None,
    context: options.Context = None,
    device: options.RunDevice = "auto",
    vram_budget: options.RunBudget = None,
    ram_budget: options.RunRam = None,
    hardware: options.RunHardware = None,
    reset_gpu_index: options.ResetIndex = False,
    disable_gpu_index: options.DisableIndex = False,
    kv: options.RunKv = None,
    adapt: options.Adapt = "on",
    threads: options.Threads = None,
    json: options.Json = False,
) -> None:
    """Continue a prompt, streaming the text, or a file of prompts as a batch.

    With --temp above 0, the sampling settings that the model states replace the defaults below.
    """
    if [prompt, file, prompts].count(None) != 2:
        raise HotcoldError("Give exactly one of -p TEXT, -f FILE and --prompts FILE.")
    if (column and not prompts) or (encoding and not (file or prompts)):
        raise HotcoldError("--column goes with --prompts, and --encoding with -f or --prompts.")
    if file:
        prompt = text_options.read_text(file, encoding).removesuffix("\n")
    batch = text_options.prompts(prompts, column or [], encoding) if prompts else []
    settings: dict[str, Any] = {
        "max_tokens": max_tokens,
        "sampling": runtime.Sampling(
            temperature=temperature,
            top_k=top_k,
            top_p=top_p,
            min_p=min_p,
            repeat_penalty=repeat_penalty,
            repeat_last_n=repeat_last_n,
            presence_penalty=presence_penalty,
            frequency_penalty=frequency_penalty,
            seed=seed,
        ),
        "stop": stop or (),
        "grammar": text_options.grammar(grammar),
        "json_schema": text_options.schema(json_schema),
        "dense": dense,
    }
    devices = options.devices(
        device, vram_budget, ram_budget, hardware, reset_gpu_index, disable_gpu_index, kv, adapt
    )
    engine = runtime.Engine(
        bundle,
        threads=threads,
        context=context,
        devices=devices,
        slots=slots if batch else 1,
        prompt_cache=prompt_cache,
        prompt_cache_size=prompt_cache_size,
        prompt_cache_ram=prompt_cache_ram if batch else prompt_cache_ram or 0,
        speculate=speculate,
    )
    if temperature > 0:
        settings["sampling"] = text_options.fill_sampling(
            command, settings["sampling"], engine.model_sampling
        )
    if prompt is None:
        return _generate_batch(engine, batch, settings, json)

    completion = engine.generate(prompt, **settings, on_text=None if json else write_now)
    if json:
        show.as_json(completion)
    else:
        print(flush=True)
    if completion.finish_reason == "context":
        notify(f"Stopped because the context of {engine.context:,} tokens is full.")
    elif completion.finish_reason == "length" and (grammar or json_schema):
        notify("Stopped before the grammar or schema had ended. Raise -n.")
    speed = f"{len(completion.token_ids)} tokens at {completion.tokens_per_second:.1f} tokens/s"
    notify(f"{speed}. {engine.notice}")


def _generate_batch(
    engine: "runtime.Engine", prompts: list[str], settings: dict[str, Any], json: bool
) -> None:
    start, completions = time.perf_counter(), []
    for prompt, completion in zip(prompts, engine.generate_many(prompts, **settings), strict=True):
        completions.append(completion)
        if not json:
            print(f"> {prompt}\n{completion.text}\n", flush=True)
    tokens = sum(len(completion.token_ids) for completion in completions)
    speed = tokens / (time.perf_counter() - start)
    if json:
        show.as_json({"completions": completions, "tokens_per_second": speed})
    if full := sum(completion.finish_reason == "context" for completion in completions):
        notify(f"{full:,} stopped because the context of {engine.context:,} tokens was full.")
    notify(
        f"{tokens:,} tokens at {speed:.1f} tokens/s, the prompts' time included. {engine.notice}"
    )
