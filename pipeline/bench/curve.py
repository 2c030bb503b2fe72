"""Our bytes a token as a share of the peers' at the same KL, read off their curve."""

from dataclasses import dataclass
from itertools import pairwise
from math import log
from typing import Any

_LEAST_KL = 1e-9  # so that it has a logarithm


@dataclass(frozen=True, order=True)
class Point:
    log_kl: float
    bytes: float
    format: str

    def towards(self, other: "Point", log_kl: float) -> float:
        """The bytes on the line between the two."""
        share = (log_kl - self.log_kl) / (other.log_kl - self.log_kl)
        return self.bytes + share * (other.bytes - self.bytes)


def against_peers(results: list[dict[str, Any]]) -> list[dict[str, Any]]:
    """For each scored text. A copy of the bundle's weights is no format of the peers' own."""
    ours, peers = results[0], [one for one in results if one.get("format") and one["quality"]]
    found = []
    for index, mark in enumerate(ours["quality"] if peers else ()):
        points = [
            Point(_log(one["quality"][index]["kl"]), one["bytes_per_token"], one["format"])
            for one in peers
        ]
        reading = _read_off(best_formats(points), _log(mark["kl"]), ours["bytes_per_token"])
        found.append({"data": mark["data"], "kl": mark["kl"]} | reading)
    return found


def best_formats(points: list[Point]) -> list[Point]:
    """By rising KL, the falling part of the lower hull, so that a weak format cannot flatter us."""
    best: list[Point] = []
    for point in sorted(points):
        if best and point.bytes >= best[-1].bytes:
            continue
        while best[1:] and best[-2].towards(point, best[-1].log_kl) < best[-1].bytes:
            best.pop()
        best.append(point)
    return best


def _read_off(curve: list[Point], log_kl: float, ours: float) -> dict[str, Any]:
    for left, right in pairwise(curve):
        if left.log_kl <= log_kl <= right.log_kl:
            theirs = left.towards(right, log_kl)
            return {
                "outside": None,
                "formats": [left.format, right.format],
                "peer_bytes_per_token": theirs,
                "bytes_share": ours / theirs,
            }
    below = log_kl < curve[0].log_kl
    return {
        "outside": "below" if below else "above",
        "formats": [curve[0 if below else -1].format],
        "peer_bytes_per_token": None,
        "bytes_share": None,
    }


def _log(kl: float) -> float:
    return log(max(kl, _LEAST_KL))
