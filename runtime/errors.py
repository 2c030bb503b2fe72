"""The one error that users see."""


class HotcoldError(Exception):
    """Bad input. The message is one line that names the cause and the remedy."""


class NewerFormat(HotcoldError):
    """A file from a later hotcold, which must not be taken for a damaged one."""


def first_line(error: BaseException) -> str:
    """A library's error, cut down to fit inside one of our messages."""
    lines = str(error).strip().splitlines()
    return lines[0].rstrip(". ") if lines else type(error).__name__
