"""Which peers race, and with which weights, from the options that name them."""

import re
import shutil
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from ...runtime.system.errors import HotcoldError
from ...runtime.system.files import user_path

LIBRARY, PROGRAM = "llama.cpp", "llama-bench"  # the two ways to run a GGUF file
_NAMED = (LIBRARY, "transformers", "powerinfer")


@dataclass(frozen=True)
class Peer:
    """With neither a `format` nor a `gguf`, it gets the bundle's own weights, if any."""

    name: str  # in the report
    kind: str
    program: Path | None = None
    format: str = ""  # llama.cpp's, made from the reference
    gguf: Path | None = None

    @property
    def runs_gguf(self) -> bool:
        return self.kind in (LIBRARY, PROGRAM)


def line_up(
    peers: Sequence[str],
    powerinfer: Path | None = None,
    llama_benches: Sequence[str] = (),
    ggufs: Sequence[Path] = (),
) -> list[Peer]:
    names = [*peers, *["powerinfer"] * bool(powerinfer)]
    if ggufs and not llama_benches:
        names.append(LIBRARY)
    files, found = _files(ggufs), list[Peer]()
    for name in dict.fromkeys(names):
        kind, _, format = name.partition(":")
        if kind == LIBRARY and format:
            found.append(Peer(name, LIBRARY, format=format.upper()))
        elif name == LIBRARY and files:
            found += files
        elif name in _NAMED:
            program = powerinfer.resolve() if powerinfer and name == "powerinfer" else None
            found.append(Peer(name, name, program))
        else:
            raise HotcoldError(f"{name!r} is not a peer. Choose from {', '.join(_NAMED)}.")
    given = [peer for peer in found if peer.format] + files
    if twice := _repeated([peer.name for peer in given]):
        raise HotcoldError(f"Two peers would be called {twice}. Rename that --gguf file.")
    for name, program in _programs(llama_benches).items():
        for peer in given or [Peer(LIBRARY, LIBRARY)]:
            own = name + peer.name.removeprefix(LIBRARY)
            found.append(replace(peer, name=own, kind=PROGRAM, program=program))
    # So a build that is called llama.cpp takes the library's place.
    return list({peer.name: peer for peer in found}.values())


def _files(ggufs: Sequence[Path]) -> list[Peer]:
    paths = dict.fromkeys(user_path(path).absolute() for path in ggufs)
    if missing := [path for path in paths if not path.is_file()]:
        raise HotcoldError(f"There is no file at {missing[0]}. Give --gguf a GGUF file.")
    return [Peer(f"{LIBRARY}:{path.stem}", LIBRARY, gguf=path) for path in paths]


def _programs(options: Sequence[str]) -> dict[str, Path]:
    programs = {}
    for option in dict.fromkeys(options):
        if not (match := re.fullmatch(r"(\w[\w.+-]*)=(.+)", option)):
            raise HotcoldError(
                f"{option!r} is not NAME=PROGRAM, with a NAME of letters, digits and _.+- only. "
                "Write it as in --llama-bench ik=build/bin/llama-bench."
            )
        name, program = match[1], user_path(match[2])
        if name in programs or name in _NAMED[1:] or name.startswith("hotcold"):
            raise HotcoldError(f"The name {name!r} is taken. Give this --llama-bench another.")
        if not (found := shutil.which(program.absolute()) or shutil.which(program)):
            raise HotcoldError(
                f"{program} is not a program that can be run. Build llama-bench, and point to it."
            )
        programs[name] = Path(found).absolute()
    return programs


def _repeated(names: list[str]) -> str | None:
    return next((name for name in names if names.count(name) > 1), None)
