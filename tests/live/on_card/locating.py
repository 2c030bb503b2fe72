"""After a failure: which kernel is at fault?"""

import os
import shutil

from emulator.shadow import shadowed
from hotcold.runtime.backends.gpu.paths import ALL_FAST
from hotcold.runtime.loading import trials

from .step import Skipped


def first_wrong_kernel(step, test=None):
    """Repeats the test that failed, and then the first-use check's pass."""
    if not shutil.which("g++"):
        raise Skipped("the emulator needs g++")

    def note(kernel, fault):
        """Before each launch too, in case that one never returns."""
        step.record(kernel=kernel, reason=fault)

    with shadowed(step.card.architecture, note) as shadow:
        if test:
            import pytest

            os.environ["HOTCOLD_TEST_GPU"] = "1"
            pytest.main(["-q", "--tb=line", test])
        for fast in (ALL_FAST, frozenset()):
            if not shadow.fault:
                list(trials.try_paths(0, fast, [trials.PLAIN]))
    if not shadow.fault:
        note(
            None,
            f"all {shadow.launches:,} launches matched their twins, so look at the host's code",
        )
