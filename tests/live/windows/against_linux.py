"""The same bundle gives the same tokens and logits as it did on Linux, on this processor."""

from pathlib import Path

import numpy as np
import pytest
from hotcold.runtime.bundle.reader import Bundle

from . import answers


@pytest.mark.parametrize(
    "folder", answers.compared(Path.home()), ids=lambda path: f"{path.parent.name}-{path.name}"
)
def test_tokens_and_logits(folder):
    got, wanted = answers.compute(folder), answers.recorded(Path.home(), folder)
    error = np.abs(got.pop("logits") - (logits := wanted.pop("logits"))).max() / logits.std()
    print(f"The logits of {folder.name} differ by at most {error:.2g} of their spread.")
    # The C libraries' `exp` may differ in the last bit, which rounding to 8 bits can enlarge.
    assert error < (1e-3 if Bundle(folder).manifest.weights == "f16" else 0.02)
    assert got == {name: tokens.tolist() for name, tokens in wanted.items()}
