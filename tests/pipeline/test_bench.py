"""That the benchmark does the work it claims to. No test here depends on how fast anything is."""

import sys
from importlib.util import find_spec

import gguf
import numpy as np
import pytest
import tiny
from hotcold.pipeline.bench.engine import Hotcold, HotcoldDense, Job, Timing
from hotcold.pipeline.bench.gguf_files import write_gguf
from hotcold.pipeline.bench.powerinfer_peer import PowerInfer
from hotcold.pipeline.bench.rounds import summarize
from hotcold.pipeline.bench.synthetic import synthetic_bundle
from hotcold.pipeline.bench.workload import Lengths, Workload, random_workload
from hotcold.pipeline.estimates import selection_frequencies
from hotcold.runtime import Devices, HotcoldError
from hotcold.runtime.bundle.reader import Bundle
from hotcold.runtime.engine import load_model
from hotcold.runtime.model.forward import watching

needs_llama_cpp = pytest.mark.skipif(not find_spec("llama_cpp"), reason="needs the bench extra")

BRIEF = ("--rounds", 1, "--prompt-tokens", 8, "-t", 1)

pytestmark = pytest.mark.usefixtures("private_cache")


def test_the_synthetic_shape_is_selected_and_active_as_stated(hotcold):
    report = hotcold(
        "bench", "--synthetic", "tiny", "--rounds", 2, "--device", "cpu", "--json"
    ).json
    sparse, dense = report["results"]
    assert (report["synthetic"], sparse["engine"], dense["engine"]) == (
        True,
        "hotcold",
        "hotcold-dense",
    )
    assert sparse["selected_share"] == pytest.approx(0.2, abs=0.01)
    assert sparse["firing_share"] == pytest.approx(0.1, abs=0.01)
    by_chance = (selection_frequencies(2048, 0.2) ** 2).mean() / 0.2
    assert sparse["overlap"] == pytest.approx(by_chance, abs=0.02)
    assert dense["parts"]["ffn"]["bytes"] == 2 * 3 * 2048 * 512 * 18 / 32
    assert sparse["parts"]["ffn"]["bytes"] / dense["parts"]["ffn"]["bytes"] == pytest.approx(
        0.4 / 3, rel=0.05
    )
    for result in (sparse, dense):
        least, most = result["decode_range"]
        assert 0 < least <= result["decode_tokens_per_second"] <= most
        assert result["prefill_tokens_per_second"] > 0
        assert result["peak_memory_bytes"] > report["bundle_bytes"]


def test_the_synthetic_experts_are_routed_and_active_as_stated(tmp_path):
    bundle = synthetic_bundle(tmp_path, "tiny-moe", "q4_0", None)
    job = Job(
        bundle.folder, random_workload(1024, Lengths(0, 2, 400)), 1, devices=Devices(device="cpu")
    )
    sparse, dense = Hotcold(job), HotcoldDense(job)
    sparse.run(), dense.run()
    facts, router = sparse.facts(), 8 * 256 * 4
    assert (facts["routed_share"], facts["selected_share"]) == (2 / 8, 1)
    assert facts["firing_share"] == pytest.approx(0.4, abs=0.01)
    assert dense.facts()["parts"]["ffn"]["bytes"] == 2 * (3 * 2 * 256 * 256 * 18 / 32 + router)

    kept, cache = [], sparse.model.new_cache()
    for token in job.workload.decoded:
        sparse.model.decode(cache, token, intercept=watching(lambda *on: kept.append(on[2].kept)))
    found, stated = (np.reshape(k, (-1, 16, 128)).mean((0, 2)) for k in (kept, bundle.layout.kept))
    np.testing.assert_allclose(found, stated, atol=0.03)
    assert stated[0] > 3 * stated[-1]


@pytest.mark.parametrize(("name", "depth"), [("t5", 0), ("opt", 30)])
def test_a_bundle_on_text_beside_transformers(hotcold, prepared, name, depth):
    options = ("--peer", "transformers", *BRIEF, "-n", 4, "--depth", depth)
    result = hotcold("bench", prepared(name).bundle, *options)
    assert result.status == 0, result.err
    for phrase in ("hotcold-dense", "transformers", "predictor", "The bottleneck is", "selected"):
        assert phrase in result.out


def test_engines_are_scored_as_eval_scores_them(hotcold, prepared, checkpoint, texts):
    common = (
        prepared("opt").bundle,
        "--data",
        texts[1],
        "--reference",
        checkpoint("opt"),
        "--json",
    )
    report = hotcold("bench", *common, "--scored", 700, *BRIEF, "-n", 2).json
    wanted = hotcold("eval", *common, "--tokens", 700).json
    (sparse,), (dense,) = (result["quality"] for result in report["results"])
    assert (sparse["tokens"], sparse["text_fingerprint"]) == (700, wanted["text_fingerprint"])
    assert sparse["kl"] == pytest.approx(wanted["total_kl"], abs=1e-5)
    assert dense["kl"] == pytest.approx(wanted["quantization_kl"], abs=1e-5)
    assert sparse["perplexity"] == pytest.approx(wanted["perplexity"])


@needs_llama_cpp
def test_llama_cpp_quantises_and_is_scored_on_the_same_text(hotcold, texts, tmp_path):
    config = tiny.transformers.LlamaConfig(
        **tiny.LLAMA | {"hidden_size": 64, "intermediate_size": 96}
    )
    tiny.transformers.AutoModelForCausalLM.from_config(config).save_pretrained(tmp_path / "m")
    tiny.make_tokenizer("llama").save_pretrained(tmp_path / "m")
    hotcold("prepare", tmp_path / "m", "-o", tmp_path / "b", "--dense")
    options = ("--data", texts[1], "--reference", tmp_path / "m", "--scored", 200, *BRIEF, "-n", 2)
    peers = ("--peer", "llama.cpp:F16", "--peer", "llama.cpp:q4_0")
    *_, halves, nibbles = hotcold("bench", tmp_path / "b", *options, *peers, "--json").json[
        "results"
    ]
    assert 10 * halves["quality"][0]["kl"] < nibbles["quality"][0]["kl"] < 0.01
    hotcold("bench", tmp_path / "b", *options, "--peer", "llama.cpp:Q9").assert_refused("Q4_K_M")


def test_each_measure_takes_the_median_of_its_best_setting():
    rounds = [{"a": Timing(1, s), "b": Timing(2, 0.2)} for s in (0.1, 0.5, 0.25)]
    result = summarize("peer", rounds, Workload([], [0] * 8, [0]), {})
    assert (result["decode_tokens_per_second"], result["decode_setting"]) == (5, "b")
    assert (result["prefill_tokens_per_second"], result["prefill_setting"]) == (8, "a")
    facts = {"bytes_by_setting": {"a": 40, "b": 20}}
    result = summarize("peer", rounds, Workload([], [0] * 8, [0]), facts)
    assert (result["bytes_per_token"], result["bytes_per_second"]) == (20, 100)


@pytest.mark.parametrize("weights", ["f16", "q8_0", "q4_0"])
def test_a_peer_gets_the_same_weights(tmp_path, weights):
    bundle = synthetic_bundle(tmp_path, "tiny", weights, 1)
    write_gguf(bundle.spec, bundle.parts, tmp_path / "file", powerinfer=True)
    content = (tmp_path / "file").read_bytes()
    assert content.startswith(b"PWRI")
    (tmp_path / "plain").write_bytes(b"GGUF" + content[4:])
    tensors = {tensor.name: tensor for tensor in gguf.GGUFReader(tmp_path / "plain").tensors}
    assert len(tensors) == 3 + 11
    ffn = bundle.weights.ffns[0]
    for name, linear in (
        ("ffn_gate", ffn.gate),
        ("ffn_down_t", ffn.down),
        ("fc2", ffn.predictor.scores),
    ):
        tensor = tensors[f"blk.0.{name}.weight"]
        assert np.array_equal(
            gguf.dequantize(tensor.data, tensor.tensor_type), linear.matrix.floats()
        )


@needs_llama_cpp
@pytest.mark.parametrize("shape", ["tiny", "tiny-moe"])
def test_llama_cpp_computes_the_same_model(tmp_path, shape):
    import llama_cpp
    from hotcold.pipeline.bench.llama_cpp_peer import LlamaCpp
    from hotcold.pipeline.sources.families import describe

    bundle = Bundle(synthetic_bundle(tmp_path, shape, "f16", None).folder)
    # llama.cpp always applies SiLU, which costs the same as ReLU.
    bundle.spec = describe(bundle.manifest.source_config, "silu").spec
    write_gguf(bundle.spec, bundle.parts, tmp_path / "file")
    work = random_workload(1024, Lengths(depth=5, prompt=20, decoded=3))
    peer, model = LlamaCpp(Job(bundle.folder, work, 2, tmp_path / "file")), load_model(bundle, 64)
    peer.run(), peer.run()
    wanted = model.prefill(model.new_cache(), work.earlier + work.prompt + work.decoded)
    for context in peer.contexts.values():
        np.testing.assert_allclose(
            llama_cpp.llama_get_logits_ith(context, -1)[:1024], wanted, atol=3e-3
        )


@needs_llama_cpp
def test_a_llama_cpp_without_the_machines_simd_is_refused(monkeypatch):
    from hotcold.pipeline.bench import llama_cpp_peer

    monkeypatch.setattr(llama_cpp_peer, "FEATURES", {"avx2", "neon"})
    monkeypatch.setattr(
        llama_cpp_peer.llama, "llama_print_system_info", lambda: b"CPU : SSE3 = 1 |"
    )
    with pytest.raises(HotcoldError, match=r"without (AVX2|NEON)"):
        llama_cpp_peer.checked_features()


@pytest.mark.skipif(sys.platform == "win32", reason="uses a shell script")
def test_powerinfers_own_timings_are_read(tmp_path):
    log = (
        "llama_print_timings: prompt eval time =    2000.00 ms /     4 tokens\n"
        "llama_print_timings:        eval time =     500.00 ms /     2 runs"
    )
    (tmp_path / "main").write_text(f"#!/bin/sh\necho '{log}' >&2\n")
    (tmp_path / "main").chmod(0o755)
    job = Job(tmp_path / "bundle", Workload([], [0] * 4, [0] * 2), 1, binary=tmp_path / "main")
    assert list(PowerInfer(job).run().values()) == [Timing(2, 0.25)]


@pytest.mark.parametrize(
    ("arguments", "phrase"),
    [
        ((), "either a bundle or --synthetic"),
        (("--synthetic", "9000b"), "not a synthetic shape"),
        (("--synthetic", "7b", "--peer", "vllm"), "not a peer"),
        (("--synthetic", "7b", "--peer", "powerinfer"), "--powerinfer PATH"),
        (("--synthetic", "moe", "--powerinfer", sys.executable), "no experts"),
        (("--synthetic", "7b", "--peer", "llama.cpp:Q4_0"), "--reference"),
        (("--synthetic", "7b", "--reference", "some/model"), "--data"),
        (("--synthetic", "7b", "--depth", 9000), "context"),
        (
            ("--synthetic", "7b", "--layers", 256, "--weights", "f16", "--peer", "transformers"),
            "is free",
        ),
        (("--synthetic", "7b", "-t", 0), "threads"),
    ],
)
def test_bad_requests_are_refused_before_any_weights_are_written(
    hotcold, tmp_path, arguments, phrase
):
    hotcold("bench", *arguments).assert_refused(phrase)
    assert not list(tmp_path.rglob("*.safetensors"))
