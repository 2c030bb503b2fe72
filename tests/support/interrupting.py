"""Stopping a stage partway, as Ctrl-C would."""

from contextlib import contextmanager
from unittest import mock

import pytest


@contextmanager
def interrupted(owner, name, call):
    """What runs inside must be stopped by that call of that function, counting from 1."""
    real, calls = getattr(owner, name), []

    def stand_in(*arguments):
        calls.append(None)
        if len(calls) == call:
            raise KeyboardInterrupt
        return real(*arguments)

    with mock.patch.object(owner, name, stand_in), pytest.raises(KeyboardInterrupt):
        yield
