"""The HTML report, against `solve` and `inspect`."""

import re

import numpy as np
import pytest
from folders import edit_json
from hotcold import pipeline
from hotcold.runtime.bundle.reader import Bundle
from pages import Page
from placed import budget


@pytest.mark.parametrize("name", ["llama-relu", "t5"])
def test_its_figures_are_the_solvers(hotcold, prepared, hardware, tmp_path, name):
    made, path = prepared(name), tmp_path / "page.html"
    bundle = Bundle(made.bundle)
    (vram,) = budget(bundle, hardware, 0.7)
    planned = ("--hardware", hardware, "--vram-budget", f"{vram}B", "--json")
    report = hotcold("report", made.bundle, "-o", path, *planned).json
    middle, last = report["vram_budgets"][5], report["vram_budgets"][-1]
    others = [f"--vram-budget={size}B" for size in (middle, last)]
    shown, swept, whole = hotcold("solve", made.bundle, *planned, *others).json["plans"]

    uses = report["vram_bytes_by_use"]
    assert sum(uses.values()) == shown["vram_bytes"] > 0
    assert min(uses.values()) >= 0
    assert report["hit_rates"].get("ram", 0) == pytest.approx(
        shown["gpu_activation_share"], abs=0.2
    )
    assert uses["KV cache"] > 0
    assert uses["KV cache"] % bundle.spec.decoder[0].state_bytes(bundle.placement.context) == 0
    speeds = report["estimated_tokens_per_second"]
    assert speeds["hotcold"][5] == swept["estimated_tokens_per_second"]
    assert speeds["PowerInfer's objective"][5] == swept["estimated_baselines"]["powerinfer"]
    assert whole["vram_bytes"] <= report["full_vram_bytes"] == last

    page, kept = Page(path), np.sort(np.concatenate(bundle.layout.kept))[::-1]
    assert page.tags.count("svg") == 6
    assert page.tags.count("tr") == 1 + len(bundle.spec.ffns)
    assert all(f"{layer.recall:.1%}" in page.text for layer in made.trained.layers)
    hot = next(n for n in range(len(kept)) if kept[:n].sum() >= 0.8 * kept.sum()) / len(kept)
    assert f"{hot:.0%} do 80%" in page.text


def test_its_hit_rate_is_what_the_calibration_text_would_get(bundle, tight, tmp_path):
    report = pipeline.report(bundle, tmp_path / "page.html", ram_budget=tight.ram_budget)
    plan, layout = pipeline.solve(bundle, ram_budget=tight.ram_budget), Bundle(bundle).layout
    steps = zip(plan["steps"], layout.selected, layout.kept, strict=False)
    layers = [
        (3 * selected if step["disk_gate_rows"] else 2 * kept, step["disk_neurons"])
        for step, selected, kept in steps
        if step["disk_neurons"]
    ]
    rate = sum(rows[:-cold].sum() for rows, cold in layers) / sum(rows.sum() for rows, _ in layers)
    assert report["hit_rates"] == {"disk": pytest.approx(rate, abs=1e-5)}
    assert f"RAM over the disk is {rate:.1%}" in Page(tmp_path / "page.html").text


def test_it_is_self_contained_keeps_text_as_text_and_replaces_only_its_own(hotcold, bundle):
    name = '<script src="//example.com">{{ 7 * 7 }}</script>'
    edit_json("manifest.json", lambda manifest: manifest.update(model=name, recalls=None))(bundle)
    before = {path: path.read_bytes() for path in bundle.iterdir()}
    assert "of VRAM" in hotcold("report", bundle, "--ram-budget", "8").out
    page = Page(path := bundle.with_suffix(".html"))
    assert name in page.text and "not measured" in page.text and "script" not in page.tags
    assert page.links and all(link.startswith("#") for link in page.links)
    assert not re.search(r"url\((?!#)|@import", path.read_text("utf-8"))
    assert pipeline.report(bundle)["page"] == str(path)

    hotcold("report", bundle, "-o", bundle / "manifest.json").assert_refused("not a hotcold report")
    hotcold("report", bundle, "-o", bundle).assert_refused("is a folder")
    assert {path: path.read_bytes() for path in bundle.iterdir()} == before


def test_an_imported_bundle_gets_no_judgement(exported, tmp_path):
    pipeline.import_model(exported("opt") / "export", tmp_path / "b", ram_budget=3)
    first, *others = pipeline.report(tmp_path / "b", context=16)["verdict"]
    assert "are assumed" in first and not any("Sparsity" in line for line in others)
