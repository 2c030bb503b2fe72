"""What the user asked of a file's reading, and what they are told about it."""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field

from ..runtime.system.errors import HotcoldError, first_line
from ..runtime.system.progress import notify

FILES_NAMED, NAMES_LISTED, LONGEST_NAME = 3, 20, 60


class NoTextError(HotcoldError):
    """An empty or binary file, or a table without text: skipped when met in a folder."""


@dataclass(frozen=True)
class Reading:
    name: str
    columns: tuple[str, ...] = ()
    encoding: str | None = None
    quiet: bool = False
    # The files named under each topic. Those of one folder share this.
    told: defaultdict[str, set[str]] = field(default_factory=lambda: defaultdict(set))

    def tell(self, topic: str, message: str) -> None:
        """Once for a file, and for only the first few files of a folder."""
        files = self.told[topic]
        if self.quiet or self.name in files or len(files) > FILES_NAMED:
            return
        files.add(self.name)
        last = " Further such files are not listed." * (len(files) > FILES_NAMED)
        notify(f"'{self.name}': {message}.{last}")


def listed(names: Iterable[str]) -> str:
    shown = [repr(name[:LONGEST_NAME]) for name in dict.fromkeys(names)]
    more = len(shown) - NAMES_LISTED
    return ", ".join(shown[:NAMES_LISTED]) + f" and {more:,} more" * (more > 0)


@contextmanager
def naming(name: str) -> Iterator[None]:
    """Start every error with the name of what was being read."""
    try:
        yield
    except HotcoldError as error:
        raise HotcoldError(" ".join(f"'{name}': {error}".splitlines())) from error
    except (OSError, RuntimeError) as error:  # RuntimeError: ~name of an unknown user
        raise HotcoldError(
            f"{name!r}: cannot be read ({first_line(error)}); check the path and its permissions"
        ) from error
