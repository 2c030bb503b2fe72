"""What is guessed, and how much of it is worth checking."""

from types import SimpleNamespace

import numpy as np
import pytest
from hotcold.runtime.generate.draft_lengths import Costs, choose_lengths
from hotcold.runtime.generate.drafting import Lookup, longest_match

TEXT = list(range(100, 140))


def looking_up(prompt, reply, source=()):
    generation = SimpleNamespace(source=list(source), history=list(prompt))
    lookup = Lookup(generation)
    for token in reply:
        generation.history.append(token)
        lookup.follow(None)
    return lookup


def guessed(lookup, most=4, draft=()):
    return [guess.token for guess in lookup.extend(draft, most)]


@pytest.mark.parametrize("seed", range(20))
def test_the_longest_match_is_what_a_plain_search_finds(seed):
    text = np.random.default_rng(seed).integers(0, 3, 1 + 3 * seed).tolist()
    runs = [
        (length, stop)
        for stop in range(1, len(text))
        for length in range(1, stop + 1)
        if text[stop - length : stop] == text[-length:]
    ]
    assert longest_match(np.array(text)) == max(runs, default=(0, 0))[::-1]


def test_it_copies_from_the_prompt_the_reply_or_an_encoders_input():
    assert guessed(looking_up(TEXT, [1, 105, 106])) == [107, 108, 109, 110]
    assert guessed(looking_up([0], [105], source=TEXT)) == [106, 107, 108, 109]
    assert guessed(looking_up([0], [1, 2, 3, 1]), 7) == [2, 3, 1, 2, 3, 1, 2]
    assert guessed(looking_up(TEXT, [1]), 2, draft=[120]) == [121, 122]
    assert guessed(looking_up(TEXT, [1])) == []


def test_a_copy_is_taken_up_again_after_an_edit():
    lookup = looking_up([*TEXT, 111, 9], [*TEXT[:10], 1, 2, 111])
    assert guessed(lookup, 2) == [112, 113] and lookup.extend([], 1)[0].chance > 0.8


def test_guesses_that_keep_failing_lose_their_chance():
    fresh = looking_up([], [1, 2, 3, 50, 1, 2, 3])
    failing = looking_up([], [t for end in TEXT for t in (1, 2, 3, end)] + [1, 2, 3])
    assert failing.extend([], 1)[0].chance < fresh.extend([], 1)[0].chance / 2


def timed(cost, streams=1):
    costs = Costs(streams)
    for rows in [0, 0, *range(1, 16), *range(1, 16), 0]:
        costs.record(rows, 0.02 * cost(rows))
    return costs


def length(costs, chance, replays=False):
    return choose_lengths([[chance] * 15], costs, 15, 0, replays)[0]


@pytest.mark.parametrize("slope", [0.05, 0.3, 0.5, 1])
@pytest.mark.parametrize("chance", [0.2, 0.7, 0.9, 1])
def test_the_length_gives_the_most_tokens_a_second(slope, chance):
    rates = [sum(chance**i for i in range(n + 1)) / (1 + slope * n) for n in range(16)]
    assert length(timed(lambda rows: 1 + slope * rows), chance) == np.argmax(rates)


def test_it_finds_a_kernels_cheap_sizes():
    assert length(timed(lambda rows: 1 + 1.5 * (rows // 4 + 0.5) * (rows > 0)), 0.9) == 3


def test_a_state_that_must_be_recomputed_makes_it_warier():
    costs = timed(lambda rows: 1 + 0.4 * rows)
    assert length(costs, 0.6, replays=True) == 0 < length(costs, 0.6)
    assert length(costs, 1, replays=True) == 15


def test_streams_share_the_room_by_their_chances():
    chances = [[0.5] * 9, [], [0.99] * 4]
    assert choose_lengths(chances, timed(lambda _: 1, 3), 5, 0, False) == [1, 0, 4]


def test_a_busy_moment_does_not_make_drafts_look_free():
    costs = Costs(1)
    for rows, seconds in (0, 1), (0, 9), (0, 9), (3, 3), (3, 3):
        costs.record(rows, seconds)
    assert length(costs, 0.5) == 0


def test_bad_timings_are_forgotten_and_plain_passes_are_timed_again():
    costs = timed(lambda rows: 1 + 9 * rows)
    assert length(costs, 0.95) == 0
    for _ in range(300):
        costs.record(0, 0.02)
    assert costs.known and length(costs, 0.95) > 0
    for _ in range(40):
        costs.record(3, 0.04)
    assert not costs.known
