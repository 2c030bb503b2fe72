"""Racing builds of llama-bench, which here are stand-ins with speeds of their own."""

import shutil
import sys
from importlib.util import find_spec
from pathlib import Path

import fake_llama_bench as fake
import pytest
from hotcold.pipeline.bench import machine_code
from hotcold.pipeline.bench.engine import Job, Timing
from hotcold.pipeline.bench.gguf_files import write_gguf
from hotcold.pipeline.bench.lineup import line_up
from hotcold.pipeline.bench.llama_bench_peer import LlamaBench, best_switches
from hotcold.pipeline.bench.synthetic import synthetic_bundle
from hotcold.pipeline.bench.workload import Lengths, random_workload
from hotcold.runtime import HotcoldError
from hotcold.runtime.jit.target import AVX2

pytestmark = [
    pytest.mark.skipif(sys.platform == "win32", reason="uses scripts as programs"),
    pytest.mark.usefixtures("private_cache"),
]
TINY = ("bench", "--synthetic", "tiny", "--device", "cpu", "-t", 1)


@pytest.fixture(scope="module")
def mixture(tmp_path_factory):
    folder = tmp_path_factory.mktemp("mixture")
    bundle = synthetic_bundle(folder, "tiny-moe", "q4_0", None)
    write_gguf(bundle.spec, bundle.parts, folder / "experts.gguf")
    return bundle.folder, folder / "experts.gguf"


def peer_of(program, mixture, **options):
    work = random_workload(1024, Lengths(5, 8, 4))
    return LlamaBench(Job(mixture[0], work, 1, mixture[1], program, **options))


def script(path, text):
    path.write_text(f"#!/bin/sh\n{text}\n")
    path.chmod(0o755)
    return path


def test_two_builds_race_at_their_best_settings_on_the_same_lengths(hotcold, tmp_path):
    main, ik = (fake.install(tmp_path / name, name) for name in ("main", "ik"))
    lengths = ("--depth", 5, "--prompt-tokens", 8, "-n", 4, "--rounds", 2)
    builds = ("--llama-bench", f"main={main}", "--llama-bench", f"ik={ik}")
    _, dense, first, second = hotcold(*TINY, *lengths, *builds, "--json").json["results"]
    assert (first["engine"], second["engine"]) == ("main", "ik")
    for result, prefill, decode in (first, 600, 30), (second, 750, 37.5):
        assert result["prefill_range"] == pytest.approx([prefill] * 2)
        assert result["decode_range"] == pytest.approx([decode] * 2)
        assert result["bytes_per_token"] == pytest.approx(dense["bytes_per_token"], rel=0.005)
        assert "abc123" in result["version"] and result["format"] is None
    assert first["prefill_setting"] == "-fa 1 --repack 1"
    assert second["decode_setting"] == "-fa 0 -rtr 1 -mqkv 1 -rcache 0"
    assert "empty context" not in first["notice"] and "prefills into an empty" in second["notice"]

    def tests(program, *flags):
        return [tuple(call.get(flag) for flag in flags) for call in fake.calls(program)[-4:]]

    assert tests(main, "-p", "-n", "-d", "-fa") == [("8", "0", "5", "1"), ("0", "4", "13", "0")] * 2
    assert tests(ik, "-p", "-n", "-gp") == [("8", "0", None), ("0", "0", "13,4")] * 2
    common = {(call["-m"], call["-t"], call["-ngl"]) for call in fake.calls(main) + fake.calls(ik)}
    assert common == {(first["file"], "1", "0")}


def test_a_build_gets_each_file_and_the_report_says_what_differs(hotcold, mixture, tmp_path):
    old, other = fake.install(tmp_path / "old", "old"), shutil.copy(mixture[1], tmp_path / "b.gguf")
    options = ("--llama-bench", f"old={old}", "--gguf", mixture[1], "--gguf", other)
    result = hotcold("bench", mixture[0], *options, "--rounds", 1, "-n", 2, "--prompt-tokens", 2)
    assert result.status == 0, result.err
    for phrase in ("old:experts:", "old:b:", "MB a token", "decodes from an empty context"):
        assert phrase in result.out
    assert [call["-m"] for call in fake.calls(old)[-4:]] == [str(mixture[1])] * 2 + [str(other)] * 2
    assert not list((tmp_path / "bench").glob("*.gguf"))


def test_experts_have_switches_of_their_own_and_a_round_is_two_runs(mixture, tmp_path):
    program = fake.install(tmp_path / "ik", "ik")
    peer = peer_of(program, mixture)
    peer.run()
    searched, rest = len(fake.calls(program)), "-rtr 1 -mqkv 1 -rcache 0 -fmoe 1 -muge 1"
    assert peer.run() == {
        f"-fa 1 {rest}": Timing(8 / 1500, float("inf")),
        f"-fa 0 {rest}": Timing(float("inf"), 1 / 75),
    }
    assert len(fake.calls(program)) == searched + 2


def test_one_slow_run_does_not_choose_a_worse_setting():
    speeds = {1: iter([5, 10]), 0: iter([8])}
    assert best_switches({"-rtr": 1}, lambda tried: next(speeds[tried["-rtr"]])) == {"-rtr": 1}


def test_on_a_gpu_a_build_without_one_is_refused(mixture, tmp_path):
    program = fake.install(tmp_path / "old", "old")
    with pytest.raises(HotcoldError, match="found no GPU"):
        peer_of(program, mixture, vram_bytes=(2**33,)).run()
    assert int(fake.calls(program)[0]["-ngl"]) > 2


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("echo 'main: error: failed to load' >&2; echo bye >&2; exit 3", "status 3.*to load.* -m "),
        ("kill -ILL $$", "failed with status -4"),
        ("echo '| model | t/s |'", r"no timings as JSON \(\| model"),
        ("echo '[]'", "no timings as JSON"),
        ("""echo '[{"avg_ts": 0, "n_gen": 0}, {"avg_ts": "many"}]'""", "no timings as JSON"),
        ("echo 'warning: debug build, performance may be affected' >&2", "Release"),
    ],
)
def test_a_program_that_gives_no_fair_timings_is_refused(mixture, tmp_path, text, message):
    with pytest.raises(HotcoldError, match=message):
        peer_of(script(tmp_path / "program", text), mixture).run()


@pytest.mark.parametrize(
    ("arguments", "phrase"),
    [
        (("--llama-bench", "PROGRAM"), "NAME=PROGRAM"),
        (("--llama-bench", "=PROGRAM"), "NAME=PROGRAM"),
        (("--llama-bench", "ik="), "NAME=PROGRAM"),
        (("--llama-bench", "a:b=PROGRAM"), "NAME=PROGRAM"),
        (("--llama-bench", "hotcold-dense=PROGRAM"), "is taken"),
        (("--llama-bench", "a=PROGRAM", "--llama-bench", "a=sh"), "is taken"),
        (("--llama-bench", "a=PROGRAM.absent"), "not a program"),
        (("--llama-bench", "a=PROGRAM.text"), "does not run"),
        (("--llama-bench", "a=PROGRAM", "--ram-budget", "1GiB"), "RAM budget"),
        (("--llama-bench", "a=PROGRAM", "--gguf", "PROGRAM.absent"), "no file at"),
        (("--llama-bench", "a=PROGRAM", "--gguf", "PROGRAM"), "not a GGUF file"),
        (("--gguf", "PROGRAM", "--gguf", "PROGRAM.text"), "Two peers"),
    ],
)
def test_bad_peers_are_refused_before_any_weights_are_written(hotcold, tmp_path, arguments, phrase):
    program = fake.install(tmp_path / "main", "main")
    program.with_suffix(".text").write_text("no program")
    program.with_suffix(".text").chmod(0o755)
    given = (word.replace("PROGRAM", str(program)) for word in arguments)
    hotcold(*TINY, *given).assert_refused(phrase)
    assert not list(tmp_path.rglob("*.safetensors"))


def test_it_gets_no_encoder(hotcold, prepared):
    result = hotcold("bench", prepared("t5").bundle, "--llama-bench", "a=true", "-n", 2)
    result.assert_refused("never runs an encoder")


def test_who_gets_which_file(tmp_path):
    (file := tmp_path / "mine.gguf").touch()

    def names(*peers, builds=(), files=()):
        found = line_up(peers, None, [f"{name}=sh" for name in builds], files)
        return [peer.name + "*" * (peer.kind == "llama-bench") for peer in found]

    assert names("llama.cpp", builds=["ik"]) == ["llama.cpp", "ik*"]
    assert names(files=[file]) == names("llama.cpp", files=[file]) == ["llama.cpp:mine"]
    assert names("llama.cpp:Q4_0", builds=["ik"], files=[file]) == [
        "llama.cpp:Q4_0",
        "ik:Q4_0*",
        "ik:mine*",
    ]
    assert names("llama.cpp:Q4_0", builds=["llama.cpp", "ik"]) == ["llama.cpp:Q4_0*", "ik:Q4_0*"]


SSE, AVX2_PRODUCT, VNNI = map(bytes.fromhex, ("660f3804c1", "c4e27d04c1", "62f27d2850c1"))


@pytest.mark.parametrize(
    ("code", "missing"), [(SSE, "AVX2, AVX512_VNNI"), (AVX2_PRODUCT, "AVX512_VNNI"), (VNNI, "AVX2")]
)
def test_a_build_without_the_machines_simd_is_refused(
    hotcold, tmp_path, monkeypatch, code, missing
):
    monkeypatch.setattr(machine_code, "X86", True)
    monkeypatch.setattr(machine_code, "FEATURES", {"avx2", "avx512vnni"})
    program = fake.install(tmp_path / "main", "main")
    assert machine_code.checked_instructions(program) is None
    program.with_name("libggml-cpu.so").write_bytes(b"ggml_compute_forward" + 50 * code)
    hotcold(*TINY, "--llama-bench", f"a={program}").assert_refused(f"without {missing}, so")
    best = b"ggml_compute_forward" + 50 * (AVX2_PRODUCT + VNNI)
    program.with_name("libggml-cpu-icelake.so").write_bytes(best)
    assert machine_code.checked_instructions(program) == ["AVX2", "AVX512_VNNI"]


@pytest.mark.skipif(not (AVX2 and find_spec("llama_cpp")), reason="needs the bench extra, on AVX2")
def test_real_machine_code_is_told_apart(tmp_path):
    libraries = Path(find_spec("llama_cpp").origin).with_name("lib")
    assert "AVX2" in machine_code.checked_instructions(next(libraries.glob("libllama.*")))
    no_kernels = next(libraries.glob("libllama.*")).read_bytes()
    (tmp_path / "static").write_bytes(b"ggml_compute_forward" + no_kernels)
    with pytest.raises(HotcoldError, match="without AVX2"):
        machine_code.checked_instructions(tmp_path / "static")
