"""The processes that share a stage under `accelerate launch`."""

import atexit
import os
from datetime import timedelta
from typing import Any

import torch

PATIENCE = timedelta(days=7)  # some processes wait out work that only the first one does


def is_launched() -> bool:
    return int(os.environ.get("WORLD_SIZE", 1)) > 1


def leave_group_at_exit(state: Any) -> None:
    """The group's threads could otherwise abort the interpreter as that shuts down."""
    atexit.register(state.destroy_process_group)


class Processes:
    """One alone, unless a launcher has started several."""

    def __init__(self, device: torch.device) -> None:
        self.device, self.index, self.count = device, 0, 1
        self._state: Any = None
        if is_launched():
            from accelerate import PartialState  # slow to import

            self._state = PartialState(cpu=device.type == "cpu", timeout=PATIENCE)
            leave_group_at_exit(self._state)
            self.device = self._state.device
            self.index, self.count = self._state.process_index, self._state.num_processes

    @property
    def is_main(self) -> bool:
        return self.index == 0

    def from_main(self, value: Any = None) -> Any:
        """Waits for the main process, and gives its `value` to all."""
        if self._state is None:
            return value
        from accelerate.utils import broadcast_object_list

        return broadcast_object_list([value])[0]

    def wait(self) -> None:
        if self._state is not None:
            self._state.wait_for_everyone()
