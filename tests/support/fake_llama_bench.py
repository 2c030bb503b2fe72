"""A stand-in for llama-bench, with the flags of llama.cpp's, of ik_llama.cpp's, or of an old one.

Its speeds depend only on its switches. It notes each call in `calls`, beside itself.
"""

import json
import sys
from pathlib import Path

FLAGS = {
    "main": "-m -t -ngl -p -n -r -o -fa -d --repack",
    "ik": "-m -t -ngl -p -n -r -o -fa -gp -rtr -mqkv -rcache -fmoe -muge",
    "old": "-m -t -ngl -p -n -r -o",
}
# What a switch multiplies prefill's speed by, and decode's.
GAINS = {
    "-fa": (2, 0.5),
    "--repack": (3, 3),
    "-rtr": (3, 3),
    "-mqkv": (1.25, 1.25),
    "-muge": (2, 2),
}


def install(folder, dialect):
    folder.mkdir()
    program, source = folder / "llama-bench", Path(__file__).read_text()
    program.write_text(f"#!{sys.executable} -S\n{source}\nmain({dialect!r})\n")
    program.chmod(0o755)
    return program


def calls(program):
    return [json.loads(line) for line in program.with_name("calls").read_text().splitlines()]


def main(dialect):
    if "--help" in sys.argv:
        return print("\n".join(f"  {flag}, --long-name <n>" for flag in FLAGS[dialect].split()))
    given = dict(zip(sys.argv[1::2], sys.argv[2::2], strict=True))
    with Path(sys.argv[0]).with_name("calls").open("a") as log:
        print(json.dumps(given), file=log)
    if unknown := given.keys() - set(FLAGS[dialect].split()):
        sys.exit(f"error: invalid parameter for argument: {unknown}")
    if given.get("-rcache") == "1":
        sys.exit("GGML_ASSERT failed")
    decoded = int(given.get("-gp", given["-n"]).split(",")[-1])
    speed = 10 if decoded else 100
    for flag, gains in GAINS.items():
        speed *= gains[bool(decoded)] if given.get(flag) == "1" else 1
    result = {"build_commit": "abc123", "n_gen": decoded, "avg_ts": speed}
    print(f"[\n===== a line of its log\n{json.dumps(result, indent=2)}\n]")
