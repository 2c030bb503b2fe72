"""The server's benchmark."""

from typing import Annotated

from typer import Option

from . import options, show, text_options


def bench_server(
    bundle: options.BundleFolder,
    streams: Annotated[int, Option(min=2, max=64, help="Clients at once.")] = 4,
    prompt_tokens: Annotated[int, Option(min=2, help="The length of each prompt.")] = 128,
    tokens: Annotated[int, Option("-n", "--tokens", min=2, help="Tokens to decode.")] = 64,
    rounds: Annotated[int, Option(min=1, help="Turns for each case, after a warm-up.")] = 5,
    dense: text_options.Dense = False,
    threads: options.Threads = None,
    json: options.Json = False,
) -> None:
    """Measure the server on the CPU: one stream against generate, and several against one."""
    from ..pipeline.bench import serving

    report = serving.bench_server(
        bundle,
        streams=streams,
        prompt_tokens=prompt_tokens,
        tokens=tokens,
        rounds=rounds,
        dense=dense,
        threads=threads,
    )
    if json:
        return show.as_json(report)
    print(
        f"{report['model']}, {report['weights']}, {'dense' if dense else 'sparse'}, "
        f"{report['threads']} threads. {tokens:,} tokens decoded from a context of "
        f"{prompt_tokens:,}; medians of {rounds} rounds.\n"
    )
    cases = (
        ("generate", "generate", ""),
        ("One stream", "one_stream", f"{report['http_ratio']:.1%} of generate"),
        (f"{streams} streams", "all_streams", f"{report['batching_ratio']:.2f}x one stream"),
    )
    rows = ((name, f"{report[f'{key}_tokens_per_second']:.1f}", how) for name, key, how in cases)
    show.table(("Case", "Total tok/s", "Ratio"), rows)
