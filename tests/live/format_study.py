"""Bits against KL for each format of few bits, with calibrated rounding, in torch.

Usage: python tests/live/format_study.py WORK [FORMAT ...]

WORK is a traced work folder. Every layer's matrices get the format; the head stays in float.
"""

import sys

import torch
from hotcold.data.traces import read_samples
from hotcold.pipeline.float_model import FloatModel, divergences
from hotcold.pipeline.quantizing import sensitivity
from hotcold.pipeline.quantizing.calibrated import CalibratedMatrices
from hotcold.pipeline.workdir import Work
from hotcold.runtime.model.formats import BLOCK, BLOCK_BYTES

WINDOWS, CPU = 4, torch.device("cpu")


class Quantized(FloatModel):
    def __init__(self, work, format):
        super().__init__(work.checkpoint, CPU)
        self.matrices, self.format = CalibratedMatrices(work, CPU), format

    def load(self, part):
        tensors = super().load(part)
        for name in tensors if part.startswith("decoder") else ():
            if name.endswith(".weight"):
                tensors[name] = self.matrices.as_floats(part, name, tensors[name], self.format)
        return tensors


@torch.no_grad()
def main(folder, *formats):
    work = Work(folder)
    model = FloatModel(work.checkpoint, CPU)
    sensitivity.measure(work, model)
    samples = read_samples(work.trace_folder, "tune")[:WINDOWS]
    scored = torch.cat([torch.arange(len(s.inputs)) >= s.prompt for s in samples])
    wanted = model.final_states(samples)[scored]
    print(f"KL on {len(wanted)} positions")
    for format in formats or ("q4_0", "nl4", "q3", "nl3", "nl2"):
        states = Quantized(work, format).final_states(samples)[scored]
        kl = divergences(model.logits, wanted, model.logits, states).mean()
        print(format, 8 * BLOCK_BYTES[format] / BLOCK, f"{kl:.3f}", flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
