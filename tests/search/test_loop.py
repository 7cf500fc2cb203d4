"""The loop behind `tune`, ``auto``, shared scales and the weighing at a seam."""

import pytest

from et_passkit import Cost
from et_passkit.search.loop import Goal, Search

COSTS = {
    "slow": Cost(1, 0, 900, "cycles", 10, 40),
    "noisy": Cost(1, 0, 100, "cycles", 30, 12),
    "large": Cost(1, 0, 200, "cycles", 99, 30),
    "on the CPU": Cost(1, 3, 1, "cycles", 1, 40),
}


def search(**settings):
    return Search(COSTS.__getitem__, lambda tried: tried.result, **settings)


@pytest.mark.parametrize(
    ("goal", "winner"),
    [
        (Goal(), "noisy"),
        (Goal(min_sqnr_db=20), "large"),
        (Goal(min_sqnr_db=20, sram_limit_kib=50), "slow"),
        (Goal(prefers_less_memory=True), "slow"),
        (Goal(sram_limit_kib=5), "on the CPU"),
    ],
)
def test_the_cheapest_within_the_limits_wins(goal, winner):
    assert search(goal=goal).run([["crashes", *COSTS]]).candidate == winner


def test_a_round_is_proposed_after_the_last_and_none_past_the_budget():
    found = search(most_trials=3)

    def rounds():
        yield ["slow", "crashes"]
        assert [type(tried.error) for tried in found.trials] == [type(None), KeyError]
        yield ["large", "noisy"]
        pytest.fail("The budget is spent.")

    assert found.run(rounds()).candidate == "large"
