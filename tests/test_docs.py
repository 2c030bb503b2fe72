"""What the manual points to exists: pages, headings, commands, flags, make targets and files."""

import re

import manual
import pytest
import typer.main
from hotcold.cli.main import app
from manual import PAGES, ROOT

each_page = pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)


def broken_links(page):
    for link in manual.links(page):
        path, _, anchor = link.partition("#")
        target = page.parent / (path or page.name)
        if "://" not in link and (
            not target.exists() or (anchor and anchor not in manual.anchors(target))
        ):
            yield link


def typed(page):
    """Its shell lines and inline code, without quoted text and comments."""
    lines = manual.shell_lines(page) + manual.inline_code(page)
    return [re.sub(r"""(?<=\s)("[^"]*"|'[^']*'|#.*)""", "", line) for line in lines]


def unknown_commands(page):
    commands = typer.main.get_command(app).commands
    calls = r"(?:^|[ \\])hotcold(?:\.cli)? ([a-z][\w-]*)( .*?)??(?= [|&>]|$)"
    for name, rest in (call for line in typed(page) for call in re.findall(calls, line)):
        if name not in commands:
            yield name
            continue
        known = [flag for p in commands[name].params for flag in (*p.opts, *p.secondary_opts)]
        for flag in re.findall(r"(?<=[\s\[|])--?[a-z][\w-]*", rest):
            if flag not in (*known, "--help"):
                yield f"{name} {flag}"


def unknown_targets(page):
    targets = re.findall(r"^([\w-]+):", (ROOT / "Makefile").read_text("utf-8"), re.MULTILINE)
    named = (re.match(r"make((?: [a-z][\w-]*)+)", line) for line in typed(page))
    return [name for match in named if match for name in match[1].split() if name not in targets]


@pytest.fixture(scope="module")
def source_files():
    folders = "cli", "pipeline", "predictors", "data", "runtime", "solver", "tests", "docs"
    paths = (path for folder in (*folders, "integrations") for path in (ROOT / folder).rglob("*"))
    return "".join(f"/{path.relative_to(ROOT).as_posix()}\n" for path in paths)


@each_page
def test_links_lead_somewhere(page):
    assert list(broken_links(page)) == []


@each_page
def test_commands_flags_and_make_targets_exist(page):
    assert [*unknown_commands(page), *unknown_targets(page)] == []


@each_page
def test_source_files_exist(page, source_files):
    """A page may give only the end of a path. The converters are other projects'."""
    words = (word for line in typed(page) for word in re.split(r"[\s=]", line))
    named = (word for word in words if re.fullmatch(r"[\w/-]+\.(py|cu|h)", word))
    ours = (path for path in named if not re.search(r"(^|/)convert(_hf_to_gguf)?\.py", path))
    assert [path for path in ours if f"/{path}\n" not in source_files] == []


def test_the_readme_lists_every_page():
    readme, *others = PAGES
    assert {f"docs/{page.name}" for page in others} <= set(manual.links(readme))


def test_planted_faults_are_found(tmp_path):
    page = tmp_path / "page.md"
    page.write_text(
        "# `run`'s use\n\n[a](#runs-use) [b](page.md#gone) ![c](gone.png) `hotcold walk`\n\n"
        "```sh\nhotcold generate B -p 'a --b' \\\n  --dense --sparse  # --c\nmake test tset\n```\n"
    )
    assert list(broken_links(page)) == ["page.md#gone", "gone.png"]
    assert list(unknown_commands(page)) == ["generate --sparse", "walk"]
    assert unknown_targets(page) == ["tset"]
