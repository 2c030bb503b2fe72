"""Count how much of each column's text is read, and tell the user."""

from collections import Counter

from .reading import Reading, listed
from .records import Found, Record, fields, is_prose


class Tally:
    def __init__(self, reading: Reading) -> None:
        self.reading = reading
        self.records = self.read = self.skipped = self.first_skipped = 0
        self.used: dict[str, None] = {}
        self.unread: Counter[str] = Counter()  # characters of prose, by column

    def add(self, record: Record, found: Found) -> None:
        document, used = found
        parts = [document] if isinstance(document, str) else [turn["content"] for turn in document]
        self.records += 1
        self.read += sum(map(len, parts))
        self.used |= dict.fromkeys(used)
        rest = {k: v for k, v in record.items() if k not in used or not isinstance(v, str)}
        if not (prose := [(name, text) for name, text in fields(rest) if is_prose(text)]):
            return
        lines = {line for part in parts for line in part.split("\n")}
        for name, text in prose:
            # Many sets give each chat again, laid out as one text.
            repeats = len(parts) > 1 and all(part in text for part in parts)
            if not repeats and not lines.issuperset(text.split("\n")):
                self.unread[name] += len(text)
        if not document:
            self.skipped += 1
            self.first_skipped = self.first_skipped or self.records

    def report(self) -> None:
        """Says only what is news. A reader may be stopped early, so this is called as it goes."""
        if not self.used:
            return
        unread = [name for name, _ in self.unread.most_common()]
        used = listed(self.used)
        others = [name for name in unread if name not in self.used]
        left = f", and not {listed(others)}" if others else ""
        self.reading.tell(used, f"reading the column{'s' * (len(self.used) > 1)} {used}{left}")
        lost = self.unread.total()
        if lost > self.read and not self.reading.columns:
            self.reading.tell(
                "unread",
                f"warning: most of the text is not read ({lost / (lost + self.read):.0%} in the "
                f"first {self.records:,} records), chiefly in {unread[0]!r}; choose with --column",
            )
        if self.skipped:
            self.reading.tell(
                "skipped records",
                f"skipping records whose text is in other columns ({self.skipped:,} of the first "
                f"{self.records:,}, from record {self.first_skipped:,}); choose with --column",
            )
