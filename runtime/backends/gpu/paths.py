"""The fast paths. Each can be turned off alone, and with none of them the plain path runs."""

FAST_PATHS = (
    "attention",  # split over positions when decoding, and tiled for prompts
    "prefill",  # products on tensor cores, or with dp4a on a card that has none
    "batches",  # decoded tokens share each weight's read
    "streaming",  # long chunks, whose cold weights are copied while others are multiplied
    "graphs",  # a decoded token's launches and transfers are replayed
)
ALL_FAST = frozenset(FAST_PATHS)
