"""Which vector instructions a build of llama-bench has, judged by its machine code.

It does not say so itself, and one without them can be 16 times slower.
"""

import re
import shutil
import subprocess
from pathlib import Path

from ...runtime.jit.target import FEATURES, X86
from ...runtime.system.errors import HotcoldError

_KERNELS = b"ggml_compute_forward"  # in whichever file has them, even if it is stripped


def _byte(mask: int, wanted: int) -> bytes:
    return b"[%s]" % re.escape(bytes(byte for byte in range(256) if byte & mask == wanted))


# The integer products of every quantised format: vpmaddubsw on 256 bits, and vpdpbusd.
_INSTRUCTIONS = {
    "avx2": ("AVX2", b"\xc4" + _byte(0x1F, 0x02) + _byte(0x07, 0x05) + b"\x04"),
    "avx512vnni": ("AVX512_VNNI", b"\x62" + _byte(0x0F, 0x02) + _byte(0x87, 0x05) + b".\x50"),
}


def checked_instructions(program: Path) -> list[str] | None:
    """None if they cannot be told: behind a script, or on a processor other than x86."""
    contents = (path.read_bytes() for path in _files_of(program)) if X86 else ()
    if not (codes := [content for content in contents if _KERNELS in content]):
        return None
    wanted = dict(found for ours, found in _INSTRUCTIONS.items() if ours in FEATURES)
    built = [name for name, pattern in wanted.items() if any(_has(c, pattern) for c in codes)]
    if missing := [name for name in wanted if name not in built]:
        raise HotcoldError(
            f"{program} was built without {', '.join(missing)}, so it is no fair peer. Build it "
            "on this machine, with -DCMAKE_BUILD_TYPE=Release -DGGML_NATIVE=ON."
        )
    return built


def _has(code: bytes, pattern: bytes) -> bool:
    """Far more often than other bytes would match by chance."""
    return len(re.findall(pattern, code, re.DOTALL)) > 10 + len(code) // 2**22


def _files_of(program: Path) -> set[Path]:
    """It may have ggml within it, link to it, or load one of several from its own folder."""
    program = program.resolve()
    libraries = list(program.parent.glob("*ggml*"))
    if shutil.which("ldd"):
        listed = subprocess.run(["ldd", program], capture_output=True, text=True).stdout
        libraries += map(Path, re.findall(r"ggml\S* => (.+) \(0x", listed))
    shared = (path for path in libraries if {".so", ".dll", ".dylib"} & set(path.suffixes))
    return {program, *(path.resolve() for path in shared if path.is_file())}
