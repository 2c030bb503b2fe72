"""The one error that users see."""


class HotcoldError(Exception):
    """Bad input. The message is one line that names the cause and the remedy."""


def first_line(error: BaseException) -> str:
    """A library's error, cut down to fit inside one of our messages."""
    lines = str(error).strip().splitlines()
    return lines[0].rstrip(". ") if lines else type(error).__name__
