"""The emitted kernels of a processor that this one is not: built for it, and run in emulation.

Run as a script with that processor's name, since the kernels ask about it when they are imported.
ARM's machine code runs under QEMU. QEMU has no VNNI, so x86's special instructions are replaced by
what Intel's manual says that each does, and the rest runs here.
"""

import ctypes
import mmap
import re
import subprocess
import sys
import tempfile
from collections import Counter
from pathlib import Path

import numpy as np
from hotcold.runtime.jit import target
from llvmlite import binding, ir

# The triple and the CPU to build for, and what `target` would find there.
PROCESSORS = {
    "avx-vnni": ("x86_64-linux-gnu", "alderlake", {"AVX2", "VNNI"}),
    "avx512-vnni": ("x86_64-linux-gnu", "icelake-server", {"AVX2", "VNNI", "AVX512"}),
    "arm-sdot": ("aarch64-linux-gnu", "cortex-a76", {"SDOT"}),
}
NAME = sys.argv[1]
TRIPLE, CPU, FEATURES = PROCESSORS[NAME]
for feature in ("AVX2", "VNNI", "AVX512", "SDOT"):
    setattr(target, feature, feature in FEATURES)
target.LANES, target.CONVERTS_HALVES = 16 if "AVX512" in FEATURES else 8, True

from hotcold.runtime.backends.cpu.kernels import emit  # noqa: E402
from hotcold.runtime.backends.twin import in_eight_bits, round_inputs  # noqa: E402
from hotcold.runtime.jit.simd import I8, I16, I32, I64, Code, Value  # noqa: E402
from hotcold.runtime.model.formats import BLOCK_BYTES, decode, encode  # noqa: E402

MEMORY_BYTES, ARM_ADDRESS = 2**22, 0x2000000000
_ARM_RUNNER = f"""
#include <fcntl.h>
#include <stdlib.h>
#include <sys/mman.h>
void kernel({", ".join(["long"] * 12)});
int main(int count, char **given) {{
    mmap((void *){ARM_ADDRESS}, {MEMORY_BYTES}, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_FIXED,
         open(given[1], O_RDWR), 0);
    kernel({", ".join(f"atol(given[{2 + i}])" for i in range(12))});
}}
"""
binding.initialize_all_targets()
binding.initialize_all_asmprinters()
binding.initialize_native_asmparser()


def _lane_sums(products, size):
    parts = [products.shuffle(range(first, products.lanes, size)) for first in range(size)]
    return sum(parts[1:], parts[0])


def _wide(value, element, extension="sext"):
    return value.view(element).convert(extension, I32)


def _shuffled_bytes(table, indices):
    code, result = table.code, table
    for lane in range(table.lanes):
        place = (indices.lane(lane) & 15).convert("zext", I32) + lane // 16 * 16
        found = code.builder.extract_element(table.raw, place.raw)
        result = Value(code, code.builder.insert_element(result.raw, found, I32(lane)))
    return result.like(0).where(indices < 0, result)


_BY_THE_MANUAL = {
    "vpdpbusd": lambda s, a, b: s + _lane_sums(_wide(a, I8, "zext") * _wide(b, I8), 4),
    "vpdpwssd": lambda s, a, b: s + _lane_sums(_wide(a, I16) * _wide(b, I16), 2),
    "pmul.hr.sw.512": lambda a, b: (_wide(a, I16) * _wide(b, I16) + 0x4000 >> 15).convert(
        "trunc", I16
    ),
    "pshuf.b.512": _shuffled_bytes,
}


class _Spelt(Code):
    def call(self, name, result, *arguments):
        own = next((how for part, how in _BY_THE_MANUAL.items() if part in name), None)
        return own(*arguments) if own else super().call(name, result, *arguments)


def build(label, emulated=False):
    """The optimised module, and the machine that it is for."""
    module = ir.Module()
    function = ir.Function(module, ir.FunctionType(ir.VoidType(), [I64] * 12), "kernel")
    builder = ir.IRBuilder(function.append_basic_block())
    if emulated:  # hints for registers that this processor may lack
        builder.asm = lambda kind, text, constraints, arguments, side_effect: arguments[0]
    code = (_Spelt if emulated else Code)(builder)
    emit(label, code, [Value(code, argument) for argument in function.args])
    builder.ret_void()
    cpu = binding.get_host_cpu_name() if emulated else CPU
    machine = binding.Target.from_triple(TRIPLE).create_target_machine(
        cpu, opt=3, reloc="pic", codemodel="small"
    )
    parsed = binding.parse_assembly(str(module))
    parsed.triple, parsed.data_layout = TRIPLE, str(machine.target_data)
    passes = binding.create_pass_builder(machine, binding.create_pipeline_tuning_options(3))
    passes.getModulePassManager().run(parsed, passes)
    return parsed, machine


class Machine:
    """Its memory, and a way to call a kernel on that."""

    def __init__(self, folder):
        self.folder, self.used, self.built = folder, 0, {}
        (folder / "memory").write_bytes(bytes(MEMORY_BYTES))
        with (folder / "memory").open("r+b") as file:
            self.memory = np.frombuffer(mmap.mmap(file.fileno(), 0), np.uint8)

    def put(self, array):
        own = self.memory[self.used :][: array.nbytes].view(array.dtype).reshape(array.shape)
        own[:], self.used = array, self.used + array.nbytes // 64 * 64 + 128
        return own

    def call(self, label, *arguments):
        shift = ARM_ADDRESS - self.memory.ctypes.data if "SDOT" in FEATURES else 0
        words = [a.ctypes.data + shift if isinstance(a, np.ndarray) else a for a in arguments]
        if label not in self.built:
            self.built[label] = self._link(label)
        self.built[label](*words, *[0] * (12 - len(words)))

    def _link(self, label):
        module, machine = build(label, emulated="SDOT" not in FEATURES)
        (path := self.folder / f"{label}.o").write_bytes(machine.emit_object(module))
        linked = path.with_suffix("")
        if "SDOT" not in FEATURES:
            subprocess.run(["gcc", "-shared", path, "-o", linked], check=True)
            return ctypes.CFUNCTYPE(None, *[ctypes.c_int64] * 12)(("kernel", ctypes.CDLL(linked)))
        command = ["aarch64-linux-gnu-gcc", "-static", path, "-xc", "-", "-o", linked]
        subprocess.run(command, input=_ARM_RUNNER, text=True, check=True)
        start = ["qemu-aarch64", "-cpu", CPU, linked, self.folder / "memory"]
        return lambda *words: subprocess.run([*start, *map(str, words)], check=True)


def assert_close(found, wanted, tolerance=5e-4):
    assert np.linalg.norm(found - wanted) < tolerance * np.linalg.norm(wanted)


def check_matrices(machine, format):
    """Rows of two groups and a short one, and enough tokens for each size of tile."""
    random, width, count, tokens = np.random.default_rng(0), 608, 141, 15
    stored = encode(random.standard_normal((150, width), np.float32), format)
    rows = machine.put(random.permutation(150).astype(np.int32))
    weights, matrix = decode(stored, format, width)[rows[:count]], machine.put(stored)
    given = matrix, stored.shape[1], width // 32, rows, count
    inputs, outputs = (machine.put(np.zeros((tokens, 1200), np.float32)) for _ in range(2))
    inputs[:, :width] = x = random.standard_normal((tokens, width), np.float32)
    for row in inputs:
        machine.call("pack_input f16", row, width // 32)
    machine.call(f"dot {format}", *given, inputs, 4800, tokens, outputs, 4800)
    assert_close(outputs[:, :count], (x if format == "f16" else round_inputs(x)) @ weights.T)
    machine.call(f"add {format}", *given, inputs, outputs)
    assert_close(outputs[0, :width], x[0, :count] @ weights)
    if format != "f16":
        machine.call(f"add_together {format}", *given, inputs, 4800, 5, outputs, 4800)
        assert_close(outputs[:5, :width], x[:5, :count] @ weights)
    scratch = machine.put(np.zeros(2**16, np.float32))
    for group in range(3):
        machine.call(
            f"combine {format}", *given, group, inputs, 4800, tokens, outputs, 4800, scratch
        )
    assert_close(outputs[:, :width], x[:, :count] @ weights)


def check_heads(machine):
    heads = machine.put(np.random.default_rng(0).standard_normal((12, 64), np.float32))
    query, keys = heads[0].copy(), in_eight_bits(heads[1:])
    cache, rows = (
        machine.put(np.zeros((11, 68), np.uint8)),
        machine.put(np.arange(11, dtype=np.int32)),
    )
    scores = machine.put(np.zeros(32, np.float32))
    for head, row in zip(heads[1:], cache, strict=True):
        machine.call("store q8_0 64", head, row)
    machine.call("rotate q8_0 64", heads[0])
    machine.call("score q8_0 64", cache, rows, 11, heads[0], scores)
    assert_close(scores[:11], keys @ query)
    machine.call("mix q8_0 64", cache, rows, 11, scores, heads[0])
    machine.call("rotate q8_0 64", heads[0])
    assert_close(heads[0], scores[:11] @ keys)


def check_instructions(label, wanted):
    """The largest loop must be mostly made of the instruction that it was written for."""
    module, machine = build(label)
    loops = re.split(r"\n\.LBB", machine.emit_assembly(module))
    counts = (
        Counter(re.findall(r"^\t(?:\{vex\}\s)?([a-z]\w+)", loop, re.MULTILINE)) for loop in loops
    )
    best = max(counts, key=lambda own: (own[wanted], -own.total()))
    print(f"{NAME}, {label}: {best[wanted]} {wanted} in {best.total()} instructions")
    assert best[wanted] >= best.total() / 5, best


def main(formats):
    product = "sdot" if "SDOT" in FEATURES else "vpdpbusd"
    check_instructions("dot q4_0", product)
    check_instructions("dot q8_0", product)
    for format in formats:
        with tempfile.TemporaryDirectory() as folder:
            check_matrices(Machine(Path(folder)), format)
    with tempfile.TemporaryDirectory() as folder:
        check_heads(Machine(Path(folder)))


if __name__ == "__main__":
    main(sys.argv[2:] or list(BLOCK_BYTES))
