"""The kernels as real cards would get them: compiled by NVRTC and disassembled, or built as HIP."""

import ctypes
import os
import re
import shutil
import subprocess
import tempfile
from dataclasses import dataclass
from importlib import metadata
from pathlib import Path

CLANG = next(filter(shutil.which, (f"clang{v}" for v in ("-19", "-16", "-15", ""))), None)
NVDISASM = os.environ.get("NVDISASM")


def installed(package, pattern):
    return next(str(f.locate()) for f in metadata.files(package) if f.match(pattern))


@dataclass
class Kernel:
    registers: int
    spilled_bytes: int  # with its stack frame
    lines: list  # labels and instructions

    @property
    def loops(self):
        """The instructions between each label and a later branch back to it."""
        labels = {line[:-1]: at for at, line in enumerate(self.lines) if line.endswith(":")}
        branches = (
            (at, re.search(r"(?i)\bbra\b.*?([.$]L\w+)", line)) for at, line in enumerate(self.lines)
        )
        spans = ((labels.get(branch[1], at), at) for at, branch in branches if branch)
        return [self.lines[first:last] for first, last in spans if first < last]


def compile_with_nvrtc(code, target):
    """The binary and the log."""
    package = "nvidia-cuda-nvrtc-cu12"
    ctypes.CDLL(installed(package, "libnvrtc-builtins.so*"))
    nvrtc, program = ctypes.CDLL(installed(package, "libnvrtc.so.12")), ctypes.c_void_p()
    nvrtc.nvrtcCreateProgram(ctypes.byref(program), code.encode(), b"kernels.cu", 0, None, None)
    options = [f"-arch={target}".encode(), b"-std=c++17", b"-ftz=true", b"--ptxas-options=-v"]
    status = nvrtc.nvrtcCompileProgram(program, len(options), (ctypes.c_char_p * 4)(*options))

    def result(name):
        size = ctypes.c_size_t()
        getattr(nvrtc, f"nvrtcGet{name}Size")(program, ctypes.byref(size))
        getattr(nvrtc, f"nvrtcGet{name}")(program, found := ctypes.create_string_buffer(size.value))
        return found.raw

    log = result("ProgramLog").decode()
    assert status == 0 and "): warning" not in log, log
    return result("CUBIN"), result("PTX").decode(), log


def disassemble(binary):
    with tempfile.NamedTemporaryFile() as file:
        Path(file.name).write_bytes(binary)
        command = [NVDISASM or installed("nvidia-cuda-nvdisasm", "nvdisasm"), "-c", file.name]
        listing = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    line = r"^(\.L\w+:)|/\*[0-9a-f]+\*/\s+\{?\s*(?:@\S+ )?(.*?) *[;}]?$"
    bodies = re.findall(r"^\.text\.(\w+):(.*?)(?=^//-|\Z)", listing, re.M | re.S)
    return {name: list(map("".join, re.findall(line, body, re.M))) for name, body in bodies}


def for_nvidia(code, target):
    """Today's nvdisasm has dropped sm_61, whose lines are then PTX. NVDISASM can name CUDA 12's."""
    binary, ptx, log = compile_with_nvrtc(code, target)
    if target == "sm_61" and not NVDISASM:
        bodies = re.findall(r"\.entry (\w+)\((.*?)^}", ptx, re.M | re.S)
        lines = {name: [line.strip() for line in body.splitlines()] for name, body in bodies}
    else:
        lines = disassemble(binary)
    usage = r"properties for (\w+)\s\D*(\d+) bytes stack frame, (\d+) bytes spill.*?Used (\d+) reg"
    return {
        name: Kernel(int(registers), int(stack) + int(spilled), lines[name])
        for name, stack, spilled, registers in re.findall(usage, log, re.S)
    }


def for_amd(code, target):
    header = Path(__file__).parent / "emulator" / "hip_on_clang.h"
    flags = "-x hip -std=c++14 -O3 --cuda-device-only -nogpuinc -nogpulib -S -o - -"
    command = [CLANG, f"--offload-arch={target}", "-include", header, *flags.split()]
    listing = subprocess.check_output(command, input=code, text=True)
    each = r"^(\w+): +; @\1$(.*?); NumVgprs: (\d+).*?; ScratchSize: (\d+)"
    kernels = {}
    for name, body, registers, scratch in re.findall(each, listing, re.M | re.S):
        # A frame is also reserved, and never used, when scalars are kept in a vector's lanes.
        used = re.search(r"\b(scratch|buffer)_(load|store)", body)
        lines = [line.strip() for line in body.splitlines()]
        kernels[name] = Kernel(int(registers), int(scratch) if used else 0, lines)
    return kernels
