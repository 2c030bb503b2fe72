"""Reading and spoiling what a stage has written."""

import json
from pathlib import Path

FIXTURES = Path(__file__).parent.parent / "fixtures"


class Interrupted(BaseException):
    pass


def edit_json(name, change):
    def damage(folder):
        content = json.loads((folder / name).read_text())
        change(content)
        (folder / name).write_text(json.dumps(content))

    return damage


def contents(folder):
    """Without what is hidden."""
    files = (path.relative_to(folder) for path in folder.rglob("*") if path.is_file())
    visible = (path for path in files if not any(part[0] == "." for part in path.parts))
    return {path.as_posix(): (folder / path).read_bytes() for path in visible}


def write_zeros(path):
    with path.open("r+b") as file:
        file.seek((size := path.stat().st_size) // 2)
        file.write(bytes(size // 8))
