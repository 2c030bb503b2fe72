"""What the compilers make of the kernels for real cards. No card is needed."""

import re
import sys

import machine_code
import pytest
from hotcold.runtime.backends.gpu.source import signatures, source
from random_blocks import THOROUGH

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="the tools have Linux's names")

NVIDIA = (
    ["sm_61", "sm_75", "sm_86", "sm_89", "sm_90", "sm_120"] if THOROUGH else ["sm_61", "sm_120"]
)
AMD = ["gfx1030", "gfx1100", "gfx90a"] if THOROUGH else ["gfx90a"]  # RDNA2, RDNA3 and CDNA
# Each in NVIDIA's machine code, or in PTX.
WIDE_LOAD = r"LDG\.E\S*\.128|ld\.global\S*\.v4"
DOT_BYTES, ARITHMETIC = r"IDP\.4A|dp4a", r"IDP\.4A|dp4a|FFMA|fma\.rn"
READERS = ["project", "activate_rows", "add_rows"]
READERS += [f"{name}_batch" for name in READERS] + ["attend_split", "attend_tiles"]
READERS += ["multiply_quantized", "multiply_f16", "multiply_down"]


@pytest.fixture(scope="module", params=NVIDIA)
def target(request):
    return request.param


@pytest.fixture(scope="module")
def kernels(target):
    return machine_code.for_nvidia(source(), target)


def count(pattern, lines):
    return sum(bool(re.match(pattern, line)) for line in lines)


def in_a_loop(kernel, pattern):
    """The most in any one."""
    return max((count(pattern, loop) for loop in kernel.loops), default=0)


def loads_ahead(kernel):
    """The most wide loads that a loop starts with no arithmetic or branch between them."""
    runs = (run for loop in kernel.loops for run in split(loop, f"{ARITHMETIC}|BRA|bra"))
    return max((count(WIDE_LOAD, run) for run in runs), default=0)


def split(lines, pattern):
    cuts = [-1, *(at for at, line in enumerate(lines) if re.match(pattern, line)), len(lines)]
    return [lines[cuts[i] + 1 : cuts[i + 1]] for i in range(len(cuts) - 1)]


def test_no_kernel_spills(kernels):
    assert {name: own.spilled_bytes for name, own in kernels.items()} == dict.fromkeys(
        signatures(), 0
    )


def test_weights_and_keys_are_read_sixteen_bytes_a_lane(kernels):
    assert [name for name in READERS if not in_a_loop(kernels[name], WIDE_LOAD)] == []


@pytest.mark.parametrize("name", ["project", "activate_rows", "add_rows", "attend_split"])
def test_decoding_has_several_loads_under_way(kernels, name):
    assert loads_ahead(kernels[name]) >= 2


def test_prompts_use_tensor_cores_or_else_dp4a(kernels, target):
    modern = target != "sm_61"
    wanted = {"multiply_quantized": "IMMA"}
    wanted |= dict.fromkeys(["multiply_f16", "multiply_down", "attend_tiles"], "HMMA")
    for name, instruction in wanted.items():
        assert (in_a_loop(kernels[name], instruction) >= 8) == modern, name
        assert bool(in_a_loop(kernels[name], "LDSM")) == modern, name
    assert bool(in_a_loop(kernels["multiply_quantized"], DOT_BYTES)) != modern
    assert in_a_loop(kernels["project"], DOT_BYTES)


def test_the_checks_tell_a_poor_kernel(target):
    code = """extern "C" __global__ void poor(const float* in, float* out, int count) {
        float held[300];
        for (int i = 0; i < count; i++) held[i] = in[i] * out[i];
        out[0] = held[count / 2];
    }"""
    poor = machine_code.for_nvidia(code, target)["poor"]
    assert poor.spilled_bytes and poor.loops and not loads_ahead(poor)


@pytest.mark.skipif(not machine_code.CLANG, reason="needs clang 15 or later")
@pytest.mark.parametrize("architecture", AMD)
def test_they_build_as_hip(architecture):
    if (architecture, machine_code.CLANG) == ("gfx1100", "clang-15"):
        pytest.skip("clang 15 gives RDNA3 only half of its registers")
    kernels = machine_code.for_amd(source(), architecture)
    assert {name: own.spilled_bytes for name, own in kernels.items()} == dict.fromkeys(
        signatures(), 0
    )
    assert [
        name for name in READERS if not count(r"global_load_(dwordx4|b128)", kernels[name].lines)
    ] == []
    for name in "project", "multiply_quantized":
        assert count("v_dot4", kernels[name].lines), name
