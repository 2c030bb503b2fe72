"""The whole product on one small model."""

from pathlib import Path
from statistics import median
from typing import Annotated

from typer import Argument, Option

from .. import pipeline, runtime
from . import options, show
from .generate import write_now

MODEL = "google-t5/t5-small"
_MAX_KL = 0.005  # for that model, to which the usual 0.01 gives only 1% more speed
SENTENCE = "The old library by the river stays open until midnight during the summer."
QUESTION = "Explain in two sentences why the sky is blue."
OPENING = "The history of the bicycle begins"
_ROUNDS = 5
_SCORED = 512  # positions for recall and bytes, one at a time. The total KL is from all of them.


def demo(
    model: Annotated[str, Argument(help="A hub name or a path.")] = MODEL,
    output: Annotated[
        Path | None, Option("-o", "--output", help="The bundle's folder. Default: out/NAME")
    ] = None,
    data: options.Data = None,
    column: options.Column = None,
    encoding: options.Encoding = None,
    tokens: options.Tokens = None,
    revision: options.Revision = None,
    vram_budget: Annotated[
        str | None, Option(help="Default: the CUDA reserve and half of the model.")
    ] = None,
    weights: options.Weights = None,
) -> None:
    """Prepare a small model, run it, and show its quality, speed and placement."""
    from ..pipeline.evaluation.against_dense import evaluate_held_out
    from ..runtime.bundle.reader import Bundle

    output = output or Path("out") / Path(model).resolve().name
    result = pipeline.prepare(
        model,
        output,
        data=data or (),
        column=column or (),
        encoding=encoding,
        tokens=tokens,
        revision=revision,
        vram_budget=vram_budget,
        weights=weights,
        max_kl=_MAX_KL if model == MODEL else None,
    )
    assert result.work and result.traced and result.trained
    plan = result.placement
    if vram_budget is None:
        small = plan["vram_overhead_bytes"] + Bundle(output).bytes // 2
        plan = pipeline.solve(output, vram_budget=f"{small}B")
    quality = evaluate_held_out(output, result.work, _SCORED)

    print()
    show.traced(result.traced)
    show.trained(result.trained)
    engine = runtime.Engine(output, speculate="off")  # or sparse and dense would differ by luck
    prompt: str | list[int]
    if prefixes := result.manifest.text.task_prefixes:
        text = prompt = next((p for p in prefixes if "translate" in p), prefixes[0]) + SENTENCE
    elif Bundle(output).tokenizer.chat_template:
        text, prompt = QUESTION, engine.chat_prompt([{"role": "user", "content": QUESTION}])
    else:
        text = prompt = OPENING
    print(f"\n> {text}")
    engine.generate(prompt, max_tokens=64, on_text=write_now)
    print("\n")

    show.evaluation(quality)
    show.bundled(result.manifest, output)
    rounds = [
        [engine.generate(prompt, max_tokens=64, dense=dense) for dense in (False, True)]
        for _ in range(_ROUNDS)
    ]
    sparse, dense = (
        median(c.tokens_per_second for c in runs) for runs in zip(*rounds, strict=True)
    )
    print(f"\nDecoding: {sparse:,.0f} tokens/s sparse, {dense:,.0f} tokens/s dense.")
    print(f"{engine.notice}\n")
    show.placement(plan)
