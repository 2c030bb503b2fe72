"""The string formats that llguidance lacks, or reads more loosely than validators do."""

from typing import Any

_LEAP = r"(?:\d\d(?:0[48]|[2468][048]|[13579][26])|(?:0[48]|[2468][048]|[13579][26])00)"
_YEAR = r"(?:[1-9]\d{3}|0[1-9]\d\d|00[1-9]\d|000[1-9])"
_LATE_DAY = "(?:0[13-9]|1[0-2])-(?:29|30)|(?:0[13578]|1[02])-31"
_DAY = rf"(?:(?:0[1-9]|1[0-2])-(?:0[1-9]|1\d|2[0-8])|{_LATE_DAY})"
_DATE = rf"(?:{_YEAR}-{_DAY}|{_LEAP}-02-29)"
_CLOCK = r"(?:[01]\d|2[0-3]):[0-5]\d"
_TIME = rf"{_CLOCK}:[0-5]\d(?:\.\d+)?(?:[zZ]|[+-]{_CLOCK})"  # no leap second
_BYTE = r"(?:25[0-5]|2[0-4]\d|1\d\d|[1-9]?\d)"
_IPV4 = rf"{_BYTE}(?:\.{_BYTE}){{3}}"
_HEX = "[0-9a-fA-F]"
_URL_TEXT = rf"(?:[\w.~/=&+,;@-]|%{_HEX}{{2}})*"
_RELATIVE = rf"{_URL_TEXT}(?:\?{_URL_TEXT})?(?:#{_URL_TEXT})?"
_LABEL = "[a-zA-Z0-9]+(?:-[a-zA-Z0-9]+)*"
_DOMAIN = rf"(?:{_LABEL}\.)+[a-zA-Z]{{2,}}"
_EMAIL = {
    "format": "email",
    "maxLength": 254,
    "allOf": [
        {"pattern": f"^[^@]+@{_DOMAIN}$"},
        {"pattern": r"^.{1,64}@(?:[^.]{1,63}\.)+[^.]{2,63}$"},
    ],
}


def _uuid(version: str, variant: str) -> str:
    return f"{_HEX}{{8}}-{_HEX}{{4}}-{version}{_HEX}{{3}}-{variant}{_HEX}{{3}}-{_HEX}{{12}}"


def _groups(most: int) -> str:
    return f"(?:{_HEX}{{1,4}}(?::{_HEX}{{1,4}}){{0,{most - 1}}})?" if most else ""


def _base64(letter: str) -> str:
    return f"(?:{letter}{{4}})*(?:{letter}[AQgw]==|{letter}{{2}}[AEIMQUYcgkosw048]=)?"


_SHORTENED = "|".join(f"{_groups(before)}::{_groups(7 - before)}" for before in range(8))
_IPV6 = f"(?:{_HEX}{{1,4}}(?::{_HEX}{{1,4}}){{7}}|{_SHORTENED})"
_RANGE4, _RANGE6 = (
    rf"{_IPV4}(?:/(?:3[0-2]|[12]?\d))?",
    rf"{_IPV6}(?:/(?:12[0-8]|1[01]\d|[1-9]?\d))?",
)

# Patterns of the whole text.
PATTERNS = {
    "date": _DATE,
    "time": _TIME,
    "date-time": f"{_DATE}[tT]{_TIME}",
    "uuid": _uuid(_HEX, _HEX),
    "ipv4": _IPV4,
    "ipv6": _IPV6,
    "ipvanyaddress": f"{_IPV4}|{_IPV6}",
    **dict.fromkeys(("ipv4interface", "ipv4network"), _RANGE4),
    **dict.fromkeys(("ipv6interface", "ipv6network"), _RANGE6),
    **dict.fromkeys(("ipvanyinterface", "ipvanynetwork"), f"{_RANGE4}|{_RANGE6}"),
    **dict.fromkeys(("base64", "byte"), _base64("[A-Za-z0-9+/]")),
    "base64url": _base64("[A-Za-z0-9_-]"),
    "fraction": r"-?\d+(?:/[1-9]\d*|\.\d+)?",
    "name-email": rf"\w+(?: \w+)* <[\w+-]+(?:\.[\w+-]+)*@{_DOMAIN}>",
    "json-pointer": "(?:/(?:[^~/]|~[01])*)*",
    **{f"uuid{version}": _uuid(str(version), "[89abAB]") for version in range(1, 9)},
}

# What each format becomes.
FORMATS: dict[str, dict[str, Any]] = {
    **{name: {"pattern": f"^(?:{pattern})$"} for name, pattern in PATTERNS.items()},
    **{name: {"format": name} for name in ("duration", "hostname", "uri")},
    **{name: {"format": "uri"} for name in ("url", "iri", "multi-host-uri")},
    "uri-reference": {"anyOf": [{"format": "uri"}, {"pattern": f"^{_RELATIVE}$"}]},
    "idn-hostname": {"format": "hostname"},
    **dict.fromkeys(("email", "idn-email"), _EMAIL),
    **{
        name: {}
        for name in ("path", "file-path", "directory-path", "binary", "password", "unknown")
    },
}
