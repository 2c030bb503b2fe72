import numpy as np
import pytest
from hotcold.runtime.placement.hot_set import HotSet


def zipf(units):
    return np.minimum(0.9, units**0.6 / 5 / np.arange(1, units + 1) ** 0.8)


def gain(frequencies, needed, copy_cost, expert_of=None):
    """A fixed placement's misses, over the policy's misses and copies."""
    held = np.arange(len(frequencies)) < len(frequencies) // 4
    policy, cost = HotSet(frequencies, held, copy_cost, expert_of), 0
    for row in needed:
        cost += (row & ~policy.held).sum()
        policy.observe(row[None])
        entering, leaving = policy.proposals(None if copy_cost else row)
        assert policy.held[leaving].all() and not policy.held[entering].any()
        assert copy_cost or row[entering].all()
        policy.swap(entering, leaving)
        assert policy.held.sum() == held.sum()
        cost += copy_cost * len(entering)
    return (needed & ~held).sum() / cost


@pytest.mark.parametrize("copy_cost", [0, 1])
@pytest.mark.parametrize(("units", "expert_of"), [(32, np.arange(32)), (1000, None)])
def test_it_follows_other_text_and_loses_little_on_the_same(units, expert_of, copy_cost):
    frequencies = zipf(units)
    needed = np.random.default_rng(0).random((600, units)) < frequencies
    assert gain(frequencies, needed[:, ::-1], copy_cost, expert_of) > 1.5
    assert gain(frequencies, needed, copy_cost, expert_of) > (0.9 if units == 32 else 0.97)


def test_free_swaps_learn_which_experts_follow_which():
    """Even counts say nothing of these. Half of each token's experts serve the next one too."""
    needed = (np.arange(32) - 4 * np.arange(600)[:, None]) % 32 < 8
    assert gain(np.full(32, 0.25), needed, 0, np.arange(32)) > 1.4


def test_a_prompt_moves_whole_experts_unless_the_copy_costs_too_much():
    expert_of, held = np.array([0, 0, 1, 1, 2, 2]), np.arange(6) < 2
    frequencies, prompt = np.repeat([0.6, 0.3, 0.1], 2), np.tile([False, False, True], (50, 1))
    cheap, dear = (HotSet(frequencies, held, cost, expert_of) for cost in (1, 12))
    for policy in (cheap, dear):
        assert not len(policy.proposals()[0])
        policy.observe(prompt)
    assert [list(units) for units in cheap.proposals()] == [[4, 5], [1, 0]]
    assert [list(units) for units in cheap.proposals(most=1)] == [[4], [1]]
    assert not len(dear.proposals()[0])
