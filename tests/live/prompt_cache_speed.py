"""A long prompt, before and after a restart: `make bench-prompt-cache BUNDLE=...`.

Each run is a new `hotcold generate`. Before the second, the system is told to forget its copies of
the cache's files, so that they come from the disk. Further arguments go to both runs.
"""

import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path

from hotcold.runtime.bundle.reader import Bundle
from hotcold.runtime.placement.budget import show_size

TOKENS, TARGET = 4000, 10
DOCS = Path(__file__).parents[2] / "docs"


def generate(bundle, *arguments):
    command = [sys.executable, "-m", "hotcold.cli", "generate", bundle, "-n", 32, "--json"]
    command += ["-c", TOKENS + 96, *arguments]
    return json.loads(subprocess.check_output(list(map(str, command))))


def forget(path):
    with path.open("rb") as file:
        os.fsync(file.fileno())
        if hasattr(os, "posix_fadvise"):
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def main(bundle, *arguments):
    tokenizer = Bundle(bundle).tokenizer
    text = "".join(path.read_text("utf-8") for path in sorted(DOCS.glob("*.md")))
    with tempfile.TemporaryDirectory(dir=Path(bundle).parent) as scratch:  # /tmp may be RAM
        prompt, folder = Path(scratch, "prompt.txt"), Path(scratch, "cache")
        prompt.write_text(tokenizer.decode(tokenizer.encode(text[: 20 * TOKENS])[:TOKENS]), "utf-8")
        generate(bundle, "-p", "Compile the kernels first.", *arguments)
        asking = bundle, "-f", prompt, "--prompt-cache", folder, *arguments
        first = generate(*asking)
        for path in (files := list(folder.glob("*/*"))):
            forget(path)
        second, size = generate(*asking), sum(path.stat().st_size for path in files)
    before, after = first["first_token_seconds"], second["first_token_seconds"]
    same = first["token_ids"] == second["token_ids"]
    print(
        f"{first['prompt_tokens']:,} tokens: {before:.1f} s to the first token, and {after:.2f} s "
        f"after a restart, {before / after:.0f} times sooner. {second['cached_tokens']:,} came "
        f"from {show_size(size)} on the disk. The answer is {'the same' if same else 'DIFFERENT'}."
    )
    sys.exit(not same or before < TARGET * after)


if __name__ == "__main__":
    main(*sys.argv[1:])
