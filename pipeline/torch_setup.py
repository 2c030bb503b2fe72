"""Loading torch with the two settings that it reads from the environment alone."""

import os

_SETTINGS = {
    # Its idle threads spin for milliseconds by default. That starves our own threads, and with
    # another program on one core, each other.
    "GOMP_SPINCOUNT": "2000",
    # Large tensors come and go all the time, and small pages fault 512 times as often.
    "THP_MEM_ALLOC_ENABLE": "1",
}


def load_torch() -> None:
    """The user's own settings win, and programs that we start do not inherit ours."""
    ours = {name: value for name, value in _SETTINGS.items() if name not in os.environ}
    os.environ.update(ours)
    try:
        import torch

        torch.empty(2**20)
    finally:
        for name in ours:
            del os.environ[name]
