"""Which samples share text with others, however the two were cut into windows."""

from collections.abc import Iterator

from ...data.traces import Sample

_SHARED_RUN = 96  # tokens: longer than the opening that a template gives every chat


def unlike(samples: list[Sample], others: list[Sample]) -> Iterator[Sample]:
    longest = (max((len(one.tokens) for one in each), default=1) for each in (samples, others))
    length = min(_SHARED_RUN, *longest)

    def runs(sample: Sample) -> Iterator[tuple[int, ...]]:
        return zip(*(sample.tokens[start:] for start in range(length)), strict=False)

    seen = {hash(run) for sample in others for run in runs(sample)}
    return (sample for sample in samples if seen.isdisjoint(map(hash, runs(sample))))
