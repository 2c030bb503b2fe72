"""One step's record, which is written out whenever it changes, and the card that it runs on."""

import json
import math
import shutil


class Skipped(Exception):
    pass


class Step:
    def __init__(self, path, rehearsal):
        self.path, self.folder, self.rehearsal = path, path.parent, rehearsal
        self.recorded, self.faults, self.missed = {}, [], []

    def open_card(self):
        from hotcold.pipeline.bench.machine import vram_in_use
        from hotcold.runtime.backends.gpu import driver

        if self.rehearsal and not shutil.which("g++"):
            raise Skipped("The emulator needs g++.")
        try:
            driver.load()
        except driver.CudaUnavailable as reason:
            raise Skipped(reason) from None
        before = vram_in_use()
        self.card = driver.find_cards([0])[0]  # a card that does not open is a failure
        self.context_bytes = 0 if self.rehearsal else max(0, vram_in_use() - before)
        self.record(card=self.card.name)

    def record(self, **figures):
        self.recorded |= figures
        partial = self.path.with_suffix(".partial")
        partial.write_text(json.dumps(self.recorded), "utf-8")
        partial.replace(self.path)

    def note(self, **figures):
        """Records them, and shows them."""
        for name, value in figures.items():
            print(f"{name}: {json.dumps(value)}")
        self.record(**figures)

    def speeds(self, **figures):
        """The emulator's would only mislead."""
        self.note(**{name: self._timed(value) for name, value in figures.items()})

    def target(self, name, measured, least):
        met = None if self.rehearsal else bool(measured >= least)
        self.note(**{name: {"measured": self._timed(measured), "target": least, "met": met}})
        if met is False:
            self.missed.append(f"{name} is {measured:.3g}, under its target of {least}")

    def require(self, holds, fault):
        """The step goes on, and fails when it ends."""
        if not holds:
            self.faults.append(fault)

    def finish(self):
        if self.faults or self.missed:
            reason = "; ".join(self.faults + self.missed)
            self.record(status="failed", reason=reason, only_missed_targets=not self.faults)
        else:
            self.record(status="passed")

    def _timed(self, value):
        return None if self.rehearsal or not math.isfinite(value) else float(f"{value:.4g}")
