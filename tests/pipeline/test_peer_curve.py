"""Reading the peers' bytes off their curve, and drawing it."""

import runpy
from pathlib import Path

import pytest
from hotcold.cli.bench import _against_peers
from hotcold.pipeline.bench.curve import against_peers


def result(engine, kl, megabytes, speed=10.0):
    return {
        "engine": engine,
        "format": engine.partition(":")[2] or None,
        "quality": [{"data": "texts/a.txt", "kl": kl}] if kl is not None else [],
        "bytes_per_token": megabytes * 1e6,
        "decode_tokens_per_second": speed,
    }


PEERS = [
    result("llama.cpp:small", 0.16, 800),
    result("llama.cpp:large", 0.01, 1400),
    result("llama.cpp:middle", 0.04, 1000),
    result("ik:middle", 0.04, 1000),
    result("llama.cpp:worse in both", 0.07, 1100),
    result("llama.cpp:worse than a blend", 0.1, 990),
    result("llama.cpp:worst", 0.5, 900),
    result("llama.cpp:unscored", None, 100),
    result("llama.cpp", 0.08, 100),  # our own weights
]


@pytest.mark.parametrize(
    ("kl", "theirs", "formats"),
    [
        (0.08, 900, ["middle", "small"]),
        (0.02, 1200, ["large", "middle"]),
        (0.16, 800, ["middle", "small"]),
    ],
)
def test_bytes_are_linear_in_log_kl_between_the_best_formats(kl, theirs, formats):
    (found,) = against_peers([result("hotcold", kl, 720), *PEERS])
    assert (found["formats"], found["outside"]) == (formats, None)
    assert found["peer_bytes_per_token"] == pytest.approx(theirs * 1e6)
    assert found["bytes_share"] == pytest.approx(720 / theirs)
    assert f"On a.txt, we read {720 / theirs:.2f} of the {theirs:,} MB" in _against_peers(found)


@pytest.mark.parametrize(
    ("kl", "side", "nearest"), [(0, "below", "large"), (0.3, "above", "small")]
)
def test_no_share_is_given_outside_their_range(kl, side, nearest):
    (found,) = against_peers([result("hotcold", kl, 720), *PEERS])
    assert (found["outside"], found["formats"], found["bytes_share"]) == (side, [nearest], None)
    assert f"outside the peers' range, {side} that of {nearest}" in _against_peers(found)


def test_without_scored_formats_there_is_no_curve():
    assert against_peers([result("hotcold", 0.1, 720), *PEERS[-2:]]) == []


def test_the_plot_has_a_row_for_each_model_and_allows_for_drift(tmp_path):
    script = runpy.run_path(str(Path(__file__).parents[2] / "docs/plot_quality.py"))

    def report(model, weights, *results):
        return {"model": model, "weights": weights, "threads": 2, "results": results}

    first = report("a", "mixed", result("hotcold", 0.1, 700, 20), *PEERS[:2])
    slow = report(
        "a", "q4_0", result("hotcold", 0.05, 900, 8), result("llama.cpp:small", 0.16, 800, 5)
    )
    speeds = {point.weights: point.speed for point in script["points_of"]([first, slow])}
    assert speeds == pytest.approx({"mixed": 20, "q4_0": 16, "small": 10, "large": 10})
    script["plot"]([first, slow, first | {"model": "b"}], tmp_path / "plot.png")
    assert len(script["pyplot"].gcf().axes) == 4 and (tmp_path / "plot.png").is_file()
    script["pyplot"].close()
