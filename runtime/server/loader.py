"""From a bundle's folder to a running model, with the settings that the server was given."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from ...solver.cost import all_in_ram
from ..bundle.reader import Bundle
from ..generate.decoding import Speculate
from ..generate.prompt_caching import PromptCaching
from ..generate.runner import Runner
from ..jit.target import choose_threads
from ..loading.deciding import check_device
from ..loading.placements import Chooser, Devices
from ..placement.budget import Budget, show_size
from ..system.errors import HotcoldError
from ..system.progress import notify
from ..text.chat_format import check_template_name
from .service import Service


@dataclass(frozen=True, kw_only=True)
class Loader:
    threads: int | None = None
    context: int | None = None
    devices: Devices = field(default_factory=Devices)
    slots: int | None = None
    max_queue: int = 64
    template: str | None = None
    template_arguments: Mapping[str, Any] = field(default_factory=dict)
    dense: bool = False
    speculate: Speculate = "auto"
    prompt_cache: PromptCaching = field(default_factory=PromptCaching)

    def check(self) -> None:
        """Refuses at once what is wrong for any model, though none is loaded until later."""
        devices = self.devices
        choose_threads(self.threads)
        check_device(devices.device)
        check_template_name(self.template)
        sizes = devices.vram_budget, devices.ram_budget
        Budget.parse(*sizes, devices.hardware, None, self.slots or 1, devices.kv or "f16")
        if self.context is not None and self.context < 1:
            raise HotcoldError(f"{self.context} is not a context. Give 1 token or more.")

    def load(self, name: str, folder: Path) -> Service:
        runner = Runner(
            folder,
            self.threads,
            self.context,
            self.devices,
            self.slots,
            self.prompt_cache,
            self.speculate,
        )
        chat_format = runner.chat_format(self.template, self.template_arguments)
        chat_format.check()
        notify(
            f"{runner.notice} {runner.slots} slots of {runner.context:,} tokens take up to "
            f"{show_size(runner.kv_bytes)}, and idle prompts up to "
            f"{show_size(runner.prompt_cache_bytes)}."
        )
        if chat_format.notice:
            notify(chat_format.notice)
        if sampling := runner.bundle.manifest.sampling:
            settings = ", ".join(f"{name} {value:g}" for name, value in sampling.items())
            notify(f"Requests default to the model's own sampling settings: {settings}.")
        return Service(runner, chat_format, name, self.max_queue, self.dense)

    def least_ram(self, bundle: Bundle) -> int:
        """To keep all of it off the disk, with no slots but those that were asked for."""
        plan, weights = bundle.placement, bundle.manifest.weights
        context, slots = self.context or plan.context, self.slots or plan.slots
        budget = Chooser(bundle, context, slots, self.devices).budget
        problem = bundle.layout.problem(weights, context, slots, budget.hardware, budget.kv)
        return all_in_ram(problem).ram_bytes
