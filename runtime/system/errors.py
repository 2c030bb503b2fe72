"""The one error that users see."""

import textwrap


class HotcoldError(Exception):
    """Bad input. The message is one line that names the cause and the remedy."""


class NewerFormat(HotcoldError):
    """A file from a later hotcold, which must not be taken for a damaged one."""


class BundleChanged(HotcoldError):
    """A running bundle's file was written over, so nothing more can be computed from it."""


def first_line(error: BaseException) -> str:
    """A library's error, cut down to fit inside one of our messages."""
    lines = str(error).strip().splitlines()
    return (
        textwrap.shorten(lines[0], 200, placeholder="...").rstrip(". ")
        if lines
        else type(error).__name__
    )
