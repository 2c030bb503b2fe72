"""The files that peers run: what llama.cpp computes from them, and what a token reads of them."""

from importlib.util import find_spec

import current
import gguf
import numpy as np
import pytest
import tiny
import variants
from hotcold.data.traces import Sample
from hotcold.pipeline.bench.engine import HotcoldDense, Job
from hotcold.pipeline.bench.gguf_architectures import changes_activation, check_writable
from hotcold.pipeline.bench.gguf_contents import read_contents
from hotcold.pipeline.bench.gguf_files import write_gguf
from hotcold.pipeline.bench.peer_bytes import float_bytes, gguf_bytes, powerinfer_bytes
from hotcold.pipeline.bench.synthetic import shape_spec, synthetic_bundle
from hotcold.pipeline.bench.workload import Lengths, random_workload
from hotcold.pipeline.quantizing.quantizer import Quantizer, dense_parts
from hotcold.pipeline.sources.checkpoint import Checkpoint
from hotcold.runtime import Devices, HotcoldError

needs_llama_cpp = pytest.mark.skipif(not find_spec("llama_cpp"), reason="needs the bench extra")

WORK = random_workload(tiny.VOCABULARY, Lengths(3, 12, 6))
WIDE, FFN, HEADS = {"hidden_size": 64}, {"intermediate_size": 96}, {"head_dim": 32}
NO_BIASES = {"attention_bias": False, "mlp_bias": False}
# The architecture that each is written as, and what makes its widths multiples of 32.
FAMILIES = {
    "llama3": ("llama", FFN),
    "linear": ("llama", FFN),
    "yarn": ("llama", FFN),
    "mistral": ("llama", FFN),
    "mixtral": ("llama", FFN),
    "qwen2": ("llama", FFN),
    "qwen3": ("qwen3", FFN),
    "qwen3-moe-normalized": ("qwen3moe", {"moe_intermediate_size": 32}),
    "granite": ("granite", FFN),
    "granite-4": ("granite", {"shared_intermediate_size": 96}),
    "granite-moe": ("granitemoe", FFN),
    "smallthinker-4b": ("smallthinker", FFN),
    "arcee": ("arcee", FFN | NO_BIASES),
    "nemotron": ("nemotron", FFN | HEADS),
    "falcon-7b": ("falcon", {}),
    "falcon-40b": ("falcon", {"activation": "gelu", "bias": False}),
    "gpt2-scaled": ("gpt2", {"n_inner": 96}),
}


@needs_llama_cpp
@pytest.mark.parametrize("name", FAMILIES)
def test_llama_cpp_gives_transformers_logits(tmp_path, name):
    architecture, sizes = FAMILIES[name]
    folder = variants.save_checkpoint(name, tmp_path / "m", **WIDE | sizes)
    assert_llama_cpp_matches(folder, variants.make_model(name, **WIDE | sizes), architecture)


@needs_llama_cpp
@pytest.mark.parametrize(
    ("name", "architecture", "changes"),
    [
        ("gpt-oss", "gpt-oss", {"sliding_window": 8, "rope_scaling": {"rope_type": "default"}}),
        ("nemotron-3-nano", "nemotron_h_moe", {"moe_intermediate_size": 32, "mamba_head_dim": 32}),
    ],
)
def test_and_for_the_shapes_of_todays_mixtures(tmp_path, monkeypatch, name, architecture, changes):
    monkeypatch.setitem(
        current.CONFIGS, own := f"{name} for peers", current.CONFIGS[name] | changes
    )
    folder = current.save_checkpoint(own, tmp_path / "m")
    assert_llama_cpp_matches(folder, current.make_model(own), architecture)


def assert_llama_cpp_matches(folder, reference, architecture):
    from hotcold.pipeline.bench.llama_cpp_peer import LlamaCpp

    checkpoint, tmp_path = Checkpoint(str(folder)), folder.parent
    spec, tokens = checkpoint.spec, WORK.earlier + WORK.prompt + WORK.decoded
    check_writable(spec, len(tokens))
    assert not changes_activation(spec)
    write_gguf(spec, dense_parts(Quantizer(checkpoint, "f16"), tmp_path), tmp_path / "file")
    assert (
        gguf.GGUFReader(tmp_path / "file").fields["general.architecture"].contents() == architecture
    )
    peer = LlamaCpp(Job(tmp_path, WORK, 1, tmp_path / "file"))
    found = [logits.copy() for *_, logits in peer.score([Sample([*tokens, 0], 0)])]
    wanted = tiny.reference_logits(reference, tokens)
    np.testing.assert_allclose(found, wanted, atol=0.02 * wanted.std())


def test_a_relu_that_llama_cpp_lacks_is_known_to_be_changed():
    assert changes_activation(shape_spec("tiny", 1)) and changes_activation(shape_spec("moe", 1))


@pytest.mark.parametrize("shape", ["tiny", "tiny-moe"])
def test_a_peer_with_our_weights_reads_what_our_dense_path_does(tmp_path, shape):
    bundle = synthetic_bundle(tmp_path, shape, "f16", None)
    write_gguf(bundle.spec, bundle.parts, tmp_path / "file")
    ours = HotcoldDense(Job(bundle.folder, WORK, 1, devices=Devices(device="cpu")))
    norms = 4 * bundle.spec.hidden * 3  # the two FFNs' and the last, which ours leaves out
    wanted = ours.facts()["bytes_per_token"]
    assert gguf_bytes(read_contents(tmp_path / "file"), bundle.spec, WORK) == wanted + norms
    assert float_bytes(bundle.spec, WORK, 2) == pytest.approx(wanted, rel=0.003)
    assert float_bytes(bundle.spec, WORK, 4) == 2 * float_bytes(bundle.spec, WORK, 2)


def test_powerinfer_reads_its_predictors_and_the_selected_rows(tmp_path):
    bundle = synthetic_bundle(tmp_path, "tiny", "f16", 1)
    for name in ("dense", "sparse"):
        write_gguf(bundle.spec, bundle.parts, tmp_path / name, powerinfer=name == "sparse")
    dense = gguf_bytes(read_contents(tmp_path / "dense"), bundle.spec, WORK)
    predictor, matrix = bundle.weights.ffns[0].predictor, 2 * 2048 * 512
    added = predictor.features.matrix.data.nbytes + predictor.scores.matrix.data.nbytes
    assert powerinfer_bytes(read_contents(tmp_path / "sparse"), bundle, WORK) == pytest.approx(
        dense + added - (0.8 + 0.8 + 0.9) * matrix, rel=0.002
    )


def foreign_file(path, tied, **splitting):
    """1,024 bytes for the embedding, 512 for a head, and 4,096 for 8 experts, with 2 routed."""
    writer = gguf.GGUFWriter(path, "other", **splitting)
    writer.add_expert_count(8)
    writer.add_expert_used_count(2)
    writer.add_tensor("token_embd.weight", np.zeros((8, 32), np.float32))
    writer.add_tensor("position_embd.weight", np.zeros((64, 32), np.float32))
    writer.add_tensor("blk.0.ffn_up_exps.weight", np.zeros((8, 4, 32), np.float32), raw_dtype=144)
    writer.add_tensor("blk.0.ffn_up_shexp.weight", np.zeros((1, 32), np.float32))
    if not tied:
        writer.add_tensor("output.weight", np.zeros((8, 32), np.float16))
    writer.write_header_to_file(), writer.write_kv_data_to_file(), writer.write_tensors_to_file()
    writer.close()
    return sorted(path.parent.glob("*.gguf"))


@pytest.mark.parametrize(("tied", "head", "most"), [(True, 1024, 0), (False, 512, 2)])
def test_any_file_is_counted_even_in_pieces_or_an_unknown_format(tmp_path, tied, head, most):
    paths = foreign_file(tmp_path / "model.gguf", tied, split_max_tensors=most)
    found, keys_and_values = read_contents(paths[0]), 2 * 2 * 64 * 2 * (3 + 12 + 3.5)
    assert (found.paths, found.vocabulary) == (paths, 8)
    assert gguf_bytes(found, shape_spec("tiny", 1), WORK) == head + 1024 + 128 + keys_and_values


def test_an_incomplete_file_is_refused(tmp_path):
    first, second = foreign_file(tmp_path / "model.gguf", True, split_max_tensors=2)
    with pytest.raises(HotcoldError, match="Give the first"):
        read_contents(second)
    second.write_bytes(second.read_bytes()[:-200])
    with pytest.raises(HotcoldError, match="cut short"):
        read_contents(first)
    second.unlink()
    with pytest.raises(HotcoldError, match="one of 2 pieces"):
        read_contents(first)
