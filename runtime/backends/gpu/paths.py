"""The fast paths. Each can be turned off alone, and with none of them the plain path runs."""

FAST_PATHS = (
    "attention",  # decoding splits it over positions
    "prefill",  # products and attention on any tensor cores, with 8-bit and float16 operands
    "batches",  # decoded tokens share each weight's read
    "streaming",  # long chunks, whose cold weights are copied while others are multiplied
    "graphs",  # a decoded token's launches and transfers are replayed
)
ALL_FAST = frozenset(FAST_PATHS)
