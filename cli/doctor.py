"""`hotcold doctor`."""

from typing import Any

from ..runtime.placement.budget import show_size
from . import options, show


def doctor(json: options.Json = False) -> None:
    """Check each GPU against the CPU, and list what a bug report needs."""
    from ..runtime.loading.diagnosis import diagnose

    found = diagnose()
    if json:
        return show.as_json(found)
    cpu = found["cpu"]
    lines = {
        "System": f"{found['system']}, Python {found['python']}",
        "CPU": f"{cpu['name']}, {cpu['threads']} threads, {cpu['kernels']} kernels",
        "RAM": f"{show_size(cpu['ram_bytes'])}, {show_size(cpu['ram_at_hand_bytes'])} for a model",
        "Libraries": _listed(found["libraries"], " "),
        "Environment": _listed(found["environment"], "="),
        "Driver": _listed(found["driver"] or {}, " "),
        "GPU code": found["gpu_code"],
        "nvidia-smi": "; ".join(found["nvidia_smi"]),
        "No GPU": found["why_no_gpu"],
    }
    for label, text in lines.items():
        if text:
            print(f"{label + ':':<13}{text}")
    for device in found["devices"]:
        _show_device(device)


def _listed(values: dict[str, str], between: str) -> str:
    return ", ".join(f"{name}{between}{value}" for name, value in values.items())


def _show_device(device: dict[str, Any]) -> None:
    if not device["checks"]:
        return print(f"\nGPU {device['index']} does not work ({device['warning']}).")
    free, total = show_size(device["free_bytes"]), show_size(device["total_bytes"])
    print(
        f"\nGPU {device['index']}: {device['name']} ({device['architecture']}), "
        f"{free} of {total} free"
    )
    rows = (
        (
            trial.path,
            trial.status,
            "" if trial.error is None else f"{trial.error:.2%}",
            trial.reason,
        )
        for trial in device["checks"]
    )
    show.table(("Path", "Check", "Off the CPU by", "Reason"), rows)
    if not device["usable"]:
        return print("It will not be used.")
    rate = device["planned_bytes_per_second"] / 1e9
    print(f"It runs the paths that passed, and is planned as reading {rate:,.0f} GB/s.")
