"""The benchmark command."""

from pathlib import Path
from typing import Annotated, Any

from typer import Option

from ..runtime.placement.budget import show_size
from ..runtime.system.files import user_path, write_json
from . import options, show


def bench(
    bundle: options.AnyBundle = None,
    synthetic: Annotated[
        str | None,
        Option(
            help="Random weights instead: 7b, moe, gpt-oss-20b, nemotron-3-nano, tiny or tiny-moe."
        ),
    ] = None,
    weights: Annotated[str | None, Option(help="Synthetic only. Default: q4_0.")] = None,
    layers: Annotated[int | None, Option(min=1, max=256, help="Synthetic only.")] = None,
    data: Annotated[
        list[str] | None,
        Option(help="The text; timed on the first, scored on each. Default: built-in prose."),
    ] = None,
    column: options.Column = None,
    encoding: options.Encoding = None,
    reference: options.Reference = None,
    scored: Annotated[int, Option(min=1, help="Positions of each --data to score.")] = 4096,
    peer: Annotated[
        list[str] | None,
        Option(help="llama.cpp, llama.cpp:FORMAT, transformers or powerinfer; repeatable."),
    ] = None,
    llama_bench: Annotated[
        list[str] | None,
        Option(metavar="NAME=PROGRAM", help="A build of llama-bench, as a peer; repeatable."),
    ] = None,
    gguf: Annotated[
        list[Path] | None, Option(help="A file for llama.cpp or each --llama-bench; repeatable.")
    ] = None,
    powerinfer: Annotated[Path | None, Option(help="PowerInfer's `main` program.")] = None,
    prompt_tokens: Annotated[int, Option(min=2, help="The length of the timed prompt.")] = 128,
    tokens: Annotated[int, Option("-n", "--tokens", min=2, help="Tokens to decode.")] = 64,
    depth: Annotated[int, Option(min=0, help="Tokens in the context before the prompt.")] = 0,
    rounds: Annotated[int, Option(min=1, help="Turns for each engine, after a warm-up.")] = 5,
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
    """Measure speed and memory, beside other engines."""
    from ..pipeline.bench import run

    devices = options.devices(
        device, vram_budget, ram_budget, hardware, reset_gpu_index, disable_gpu_index, kv, adapt
    )
    report = run.bench(
        bundle,
        synthetic=synthetic,
        weights=weights,
        layers=layers,
        data=data or (),
        column=column or (),
        encoding=encoding,
        reference=reference,
        scored=scored,
        peers=peer or (),
        powerinfer=powerinfer,
        llama_benches=llama_bench or (),
        ggufs=gguf or (),
        lengths=run.Lengths(depth, prompt_tokens, tokens),
        rounds=rounds,
        threads=threads,
        devices=devices,
    )
    (show.as_json if json else show_report)(report)


def hardware(
    output: Annotated[Path | None, Option("-o", "--output", help="The file to write.")] = None,
    threads: options.Threads = None,
) -> None:
    """Measure this machine, as a profile for --hardware."""
    from ..pipeline.bench.machine import check_output, measure_machine

    check_output(output)
    profile = measure_machine(threads)
    if output:
        write_json(user_path(output), profile)
    show.as_json(profile)


def show_report(report: dict[str, Any]) -> None:
    ours, start = report["results"][0], report["depth"] + report["prompt_tokens"]
    print(f"{report['model']}, {report['weights']}, {show_size(report['bundle_bytes'])}")
    print(f"{report['processor']}, {report['threads']} threads, {report['kernels']} kernels")
    print(ours["notice"])
    print(
        f"A prompt of {report['prompt_tokens']:,} tokens, then {report['decoded_tokens']:,} "
        f"decoded from a context of {start:,}. Medians of {report['rounds']} rounds (least-most).\n"
    )

    def speed(result: dict[str, Any], measure: str) -> tuple[str, str]:
        key, (least, most) = f"{measure}_tokens_per_second", result[f"{measure}_range"]
        digits, ratio = 1 + (result[key] < 10), f"{ours[key] / result[key]:.2f}x"
        return f"{result[key]:.{digits}f} ({least:.{digits}f}-{most:.{digits}f})", ratio

    speeds = ("Decode tok/s", "Ours is", "Prefill tok/s", "Ours is")
    rows = (
        (
            result["engine"],
            *speed(result, "decode"),
            *speed(result, "prefill"),
            f"{result['first_token_seconds']:.2f} s",
            f"{result['bytes_per_token'] / 1e6:,.0f}",
            show_size(result["peak_memory_bytes"]),
        )
        for result in report["results"]
    )
    show.table(("Engine", *speeds, "First token", "MB a token", "Peak memory"), rows)
    for peer in (one for one in report["results"] if not one["engine"].startswith("hotcold")):
        facts = [peer.get("version"), " ".join(peer.get("features", []))]
        best = (
            f"decodes best with {peer['decode_setting']}, prefills with {peer['prefill_setting']}"
        )
        if peer["settings_in_memory"] > 1:
            best += "; its peak memory is that of both settings together"
        print(f"{peer['engine']}: {'; '.join(filter(None, [*facts, best, peer.get('notice')]))}")
    if text := next(
        filter(None, (one.get("importance_matrix") for one in report["results"])), None
    ):
        print(f"Their importance matrix is from {text['tokens']:,} tokens of {text['text']}.")
    print()
    if ours["quality"]:
        _show_quality([result for result in report["results"] if result["quality"]])
    if report["against_peers"]:
        print(*map(_against_peers, report["against_peers"]), "", sep="\n")
    if ours["disk"]:
        _show_disk([result for result in report["results"] if result["disk"]])
    _show_parts(ours, report["read_bytes_per_second"])
    if gpu := ours.get("gpu"):
        print(
            f"The GPU computed {gpu['activation_share']:.1%} of the activations; "
            f"{gpu['planned_activation_share']:.1%} was planned. For each token the CPU waited "
            f"{1000 * gpu['cpu_wait_seconds']:.2f} ms for it, and it waited "
            f"{1000 * gpu['gpu_wait_seconds']:.2f} ms for the CPU."
        )


def _show_quality(results: list[dict[str, Any]]) -> None:
    headings = (
        f"{Path(one['data']).name}, {one['tokens']:,} tokens\n"
        f"({show.text_label(one['text_fingerprint'])})"
        for one in results[0]["quality"]
    )
    rows = (
        (
            result["engine"],
            *(f"{q['kl']:.4f} ({q['top1_agreement']:.1%})" for q in result["quality"]),
        )
        for result in results
    )
    show.table(("KL from float (top-1)", *headings), rows)
    print()


def _against_peers(reading: dict[str, Any]) -> str:
    opening, formats = f"On {Path(reading['data']).name}", " and ".join(reading["formats"])
    if side := reading["outside"]:
        size = "larger" if side == "below" else "smaller"
        return (
            f"{opening}, our KL of {reading['kl']:.4f} is outside the peers' range, {side} that of "
            f"{formats}. To compare bytes, add a {size} format."
        )
    return (
        f"{opening}, we read {reading['bytes_share']:.2f} of the "
        f"{reading['peer_bytes_per_token'] / 1e6:,.0f} MB that the peers read at our KL of "
        f"{reading['kl']:.4f}, between {formats}."
    )


def _show_disk(results: list[dict[str, Any]]) -> None:
    def row(name: str, disk: dict[str, Any]) -> tuple[str, ...]:
        return (
            name,
            show_size(disk["bytes"]),
            f"{disk['reads_per_token']:,.0f}",
            show_size(disk["bytes_per_token"]),
            f"{disk['cache_hit_share']:.0%}",
            f"{1000 * disk['wait_seconds']:.1f}",
            f"{disk['estimated_tokens_per_second']:.2f}",
        )

    headings = ("On disk", "Reads a token", "Read", "Hit rate", "Wait, ms", "Estimated tok/s")
    show.table(("Engine", *headings), (row(one["engine"], one["disk"]) for one in results))
    print()


def _show_parts(ours: dict[str, Any], bandwidth: float) -> None:
    total = sum(part["seconds"] for part in ours["parts"].values())
    rows = (
        (
            name,
            f"{1000 * part['seconds']:.2f}",
            f"{part['seconds'] / total:.0%}",
            f"{part['bytes'] / part['seconds'] / 1e9:.1f}" if part["bytes"] else "",
        )
        for name, part in ours["parts"].items()
    )
    show.table(("A hotcold token", "ms", "Share", "GB/s"), rows)
    print(f"The bottleneck is: {ours['bottleneck']}.")
    print(
        f"It reads {ours['bytes_per_token'] / 1e6:,.0f} MB a token at "
        f"{ours['bytes_per_second'] / 1e9:.1f} GB/s: {ours['bytes_per_second'] / bandwidth:.0%} of "
        f"the {bandwidth / 1e9:.1f} GB/s at which these threads read memory."
    )
    if serial := ours["serial"]:
        for name, own in serial.items():
            print(
                f"Serial in {name}: {own['share']:.1%} of one thread's time, so 16 threads could "
                f"be at most {own['most_speedup_on_16']:.1f} times as fast as one."
            )
    routed = f"{ours['routed_share']:.1%} routed, and of those " if ours["routed_share"] < 1 else ""
    print(
        f"Neurons: {routed}{ours['selected_share']:.1%} selected, "
        f"{ours['firing_share']:.1%} firing. "
        f"{ours['overlap']:.0%} of those selected were selected for the token before."
    )
