"""A Wine prefix that has Python for Windows, and hotcold installed for running bundles."""

import hashlib
import os
import platform
import shutil
import subprocess
import sys
from pathlib import Path
from tempfile import TemporaryDirectory

ROOT = Path(__file__).parents[3]
FOLDER = ROOT / "build/windows"
DRIVE = FOLDER / "prefix/drive_c"
# Everything is within this user's folder, whose name does not fit the system's code page.
USER = "Zoë Łąka"
HOME = DRIVE / "users" / USER
PYTHON, WHEELS = HOME / "Python", DRIVE / "wheels"

_VERSION, _COMPILER = "3.12", "x86_64-w64-mingw32-gcc"
_PREREQUISITES = {
    "wine": "Debian's packages wine and wine64",
    "wineserver": "Debian's packages wine and wine64",
    _COMPILER: "Debian's package gcc-mingw-w64-x86-64-win32",
    "micromamba": "conda-forge's micromamba",
}
_FOR_TESTS = ("pytest", "anthropic", "ollama", "openai")
_FOR_WINDOWS = ("colorama", "pip")  # `pip download` reads the requirements' markers as on Linux
_PACKAGED = "cli data pipeline predictors runtime solver requirements pyproject.toml"
_ENVIRONMENT = {
    "PATH": os.environ["PATH"],
    "HOME": str(FOLDER),  # or Wine links to the real one
    "USER": USER,
    "LANG": "C.UTF-8",
    "WINEPREFIX": str(DRIVE.parent),
    "WINEDEBUG": "-all",
    # Microsoft's C library, which comes with Python; no .NET, browser, menu entries or debugger
    "WINEDLLOVERRIDES": "ucrtbase=n,b;mscoree,mshtml,winemenubuilder.exe,winedbg.exe=",
}


def check_prerequisites():
    if (sys.platform, platform.machine()) != ("linux", "x86_64"):
        sys.exit("This needs Linux on x86-64.")
    missing = {name: source for name, source in _PREREQUISITES.items() if not shutil.which(name)}
    if missing:
        sys.exit("\n".join(f"{name} is missing. Install {missing[name]}." for name in missing))


def on_windows(path):
    return "C:\\" + "\\".join(path.relative_to(DRIVE).parts)


def python(*arguments, folder=HOME, **variables):
    """Returns its status. Its streams are pipes, since Python rejects what Wine makes of others."""
    command = ["wine", on_windows(PYTHON / "python.exe"), *arguments]
    streams = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
    _wine("wineserver", "--persistent", check=False)  # it may be running
    _wine("wine", "cmd", "/c", "exit")  # or Wine's services would inherit the pipe, and keep it
    with subprocess.Popen(command, cwd=folder, env=_ENVIRONMENT | variables, **streams) as child:
        child.stdin.close()
        while printed := child.stdout.read1():
            sys.stdout.buffer.write(printed)
            sys.stdout.flush()
    return child.returncode


def stop():
    """Ends the programs of this prefix, and no others."""
    if DRIVE.exists():
        _wine("wineserver", "--kill", check=False)
        _wine("wineserver", "--wait", check=False)


def step(name, action, *inputs):
    """Does it, unless it has been done to the end with these texts, files and folders."""
    digest = hashlib.sha256()
    for given in inputs:
        for file in _files(given) if isinstance(given, Path) else ():
            digest.update(bytes(file) + file.read_bytes())
        digest.update(str(given).encode())
    stamp = DRIVE.parent / "done" / action.__name__.strip("_")
    if not stamp.is_file() or stamp.read_text() != digest.hexdigest():
        print(f"{name}.", flush=True)
        stamp.unlink(missing_ok=True)
        action()
        stamp.parent.mkdir(exist_ok=True)
        stamp.write_text(digest.hexdigest())


def install():
    libraries = (_VERSION, *_FOR_TESTS, ROOT / "constraints.txt", ROOT / "requirements/run.txt")
    step("Making a Wine prefix", _make_prefix)
    step("Building bcryptprimitives.dll", _build_dll, Path(__file__).with_name("process_prng.c"))
    step("Installing Python for Windows", _install_python, _VERSION)
    step("Installing the libraries", _install_libraries, *libraries)
    step("Installing hotcold", _install_hotcold, _VERSION, *(ROOT / n for n in _PACKAGED.split()))


def _files(path):
    found = sorted(filter(Path.is_file, [path, *path.rglob("*")]))
    return [file for file in found if "__pycache__" not in file.parts]


def _run(*command, check=True, **options):
    status = subprocess.run(list(map(str, command)), **options).returncode
    if status and check:
        sys.exit(f"{' '.join(map(str, command))} failed with status {status}.")


def _wine(*command, check=True):
    quiet = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.DEVNULL)
    _run(*command, check=check, cwd=DRIVE, env=_ENVIRONMENT, **quiet)


def _make_prefix():
    DRIVE.mkdir(parents=True, exist_ok=True)
    _wine("wine", "wineboot", "--init")
    _wine("wine", "winecfg", "-v", "win10")
    _wine("wineserver", "--wait")
    (DRIVE.parent / "dosdevices/z:").unlink(missing_ok=True)  # or Linux's /proc would be in reach


def _build_dll():
    source, library = Path(__file__).with_name("process_prng.c"), "bcryptprimitives.dll"
    _run(_COMPILER, "-shared", source, "-ladvapi32", "-o", DRIVE / "windows/system32" / library)


def _install_python():
    with TemporaryDirectory(dir=FOLDER) as scratch:
        made = Path(scratch, "python")
        create = ("micromamba", "create", "--yes", "--quiet", "--always-copy", "--prefix", made)
        source = ("--platform", "win-64", "--override-channels", "--channel", "conda-forge")
        _run(*create, *source, f"python={_VERSION}")
        shutil.rmtree(made / "lib", ignore_errors=True)  # pip, where Linux has it. It hides Lib.
        (made / "DLLs/_wmi.pyd").unlink(missing_ok=True)  # Wine's WMI cannot answer `platform`
        shutil.rmtree(PYTHON, ignore_errors=True)
        made.rename(PYTHON)


def _pip_install(*arguments):
    (pip,) = WHEELS.glob("pip-*.whl")
    options = ("--quiet", "--no-index", "--no-compile", "--no-warn-script-location")
    command = (f"{on_windows(pip)}\\pip", "install", *options, "--find-links", on_windows(WHEELS))
    if python(*command, *arguments, folder=WHEELS):
        sys.exit("pip failed under Wine.")


def _install_libraries():
    shutil.rmtree(WHEELS, ignore_errors=True)
    WHEELS.mkdir()
    for name in ("constraints.txt", "requirements/run.txt"):
        shutil.copy(ROOT / name, WHEELS)
    wanted = ("-c", "constraints.txt", "-r", "run.txt", *_FOR_TESTS)
    target = ("--platform", "win_amd64", "--python-version", _VERSION, "--only-binary", ":all:")
    download = (sys.executable, "-m", "pip", "download", "--quiet", *target)
    _run(*download, *wanted, *_FOR_WINDOWS, cwd=WHEELS)
    _pip_install(*wanted)


def _install_hotcold():
    with TemporaryDirectory(dir=DRIVE) as scratch:  # setuptools keeps deleted files in build/
        for name in (*_PACKAGED.split(), "README.md", "LICENSE"):
            (shutil.copytree if (ROOT / name).is_dir() else shutil.copy)(
                ROOT / name, Path(scratch, name)
            )
        build = ("wheel", "--quiet", "--no-deps", "--no-build-isolation", ".")
        _run(sys.executable, "-m", "pip", *build, cwd=scratch)
        (wheel,) = Path(scratch).glob("*.whl")
        _pip_install("--no-deps", "--force-reinstall", on_windows(wheel))
