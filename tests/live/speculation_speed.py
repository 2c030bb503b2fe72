"""Decoding with and without speculation: `make bench-speculation BUNDLE=...`.

The two take turns, greedily, for as many rounds as fit in four minutes. The tokens must be the
same. Speeds are medians, and each ratio is taken within a round.
"""

import argparse
import sys
import time
from statistics import geometric_mean, median

from hotcold.runtime import Engine

PASSAGE = """\
The ferry leaves the harbour at seven, wether or not anyone is on board. In winter the crossing \
takes nearly an hour, becuase the pilot must steer around the sandbanks that shift after every \
storm. Most of the passengers are teachers and nurses who work on the island, and they have sat in \
the same seats for years. A small kiosk sells coffee, newspapers and, on Fridays, fresh bread. \
Visitors are often suprised that nobody checks their tickets untill the return journey, but the \
crew say that there is no other way to get home."""

FUNCTION = '''\
def summarise_orders(orders, tax_rate):
    """Return the number of paid orders and their total, with tax."""
    count = 0
    total = 0.0
    for order in orders:
        if order["status"] != "paid":
            continue
        price = order["quantity"] * order["unit_price"]
        if order.get("discount"):
            price -= price * order["discount"]
        total += price
        count += 1
    return {"count": count, "total": round(total * (1 + tax_rate), 2)}'''

DOCUMENT = """\
Rules of the Millbrook allotments

1. Plots. Each plot is let for one year from the first of March. A tenant may not sublet a plot, \
and must keep at least three quarters of it under cultivation.

2. Water. The taps are turned on from April to October. Hoses may be used only to fill butts and \
cans, and must never be left running unattended. Sprinklers are not allowed at any time. A tenant \
who finds a leak should close the valve beside the main gate and tell the secretary on the same day.

3. Fires. Bonfires may be lit only after six in the evening, and only when the wind blows away \
from the houses on Mill Lane. Nothing but dry plant waste may be burned.

4. Animals. Hens may be kept with written permission. Dogs must stay on a lead."""

COPYING = {
    "Fix spelling": f"Fix the spelling in this passage. Reply with the whole passage.\n\n{PASSAGE}",
    "Edit a function": f"Rename `total` to `amount` in this code.\n\n```python\n{FUNCTION}\n```",
    "Quote": f"{DOCUMENT}\n\nQuote the whole of the rule about water, word for word.",
}
FREE = {
    "Story": "Write a story about a lighthouse keeper who receives an unexpected letter.",
    "Explanation": "Explain why the sky is blue, and why sunsets are red.",
}
TOKENS, MOST_ROUNDS = 160, 7
LEAST_GAIN, LEAST_KEPT = 1.3, 0.97


def race(engines, request, first):
    """One completion from each of the two, starting with either."""
    prompt = engines[0].chat_prompt([{"role": "user", "content": request}])
    done = {i: engines[i].generate(prompt, max_tokens=TOKENS) for i in (first, 1 - first)}
    return done[0], done[1]


def measure(engines, seconds):
    found = {name: [] for name in COPYING | FREE}
    start = time.monotonic()
    for number in range(1, MOST_ROUNDS + 1):
        for name, request in (COPYING | FREE).items():
            print(f"Round {number}: {name}", file=sys.stderr)
            found[name].append(race(engines, request, number % 2))
        if (time.monotonic() - start) * (number + 1) / number > seconds:
            break
    return found


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("bundle")
    parser.add_argument("--threads", type=int)
    parser.add_argument("--seconds", type=float, default=240)
    options = parser.parse_args()
    engines = [
        Engine(options.bundle, threads=options.threads, context=1024, speculate=mode)
        for mode in ("off", "auto")
    ]
    for engine in engines:
        engine.generate("Compile the kernels first.", max_tokens=4)
    found, ratios = measure(engines, options.seconds), {}

    print("| Task | Tokens | Drafted | Accepted | Off, tokens/s | Auto | Ratio |")
    print("|---" * 7 + "|")
    for name, pairs in found.items():
        ratios[name] = median(on.tokens_per_second / off.tokens_per_second for off, on in pairs)
        off, on = (median(c.tokens_per_second for c in side) for side in zip(*pairs, strict=True))
        last = pairs[-1][1]
        counts = f"{len(last.token_ids)} | {last.drafted_tokens} | {last.accepted_tokens}"
        print(f"| {name} | {counts} | {off:.1f} | {on:.1f} | {ratios[name]:.2f} |")
    copying, free = (geometric_mean(map(ratios.get, kind)) for kind in (COPYING, FREE))
    same = all(off.token_ids == on.token_ids for pairs in found.values() for off, on in pairs)
    print(
        f"\nOver {len(pairs)} rounds, copying runs at {copying:.2f} times its speed (target "
        f"{LEAST_GAIN}) and free writing at {free:.2f} (target {LEAST_KEPT}). "
        f"The tokens are {'the same' if same else 'DIFFERENT'}."
    )
    sys.exit(not same)


if __name__ == "__main__":
    main()
