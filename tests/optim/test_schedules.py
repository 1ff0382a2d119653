"""The built-in schedules, against their formulas."""

import pytest
import torch

from kairkit.optim.schedules import Schedule, ScheduleOptions


def rates(steps, per_epoch=1, total=None, improved=(), **options):
    optimizer = torch.optim.SGD([torch.zeros(1)], lr=0.01)
    schedule = Schedule(optimizer, ScheduleOptions(**options), per_epoch, total, lambda: improved)
    return [schedule.step(step) or optimizer.param_groups[0]["lr"] for step in steps]


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({"type": "cosine", "t_max": 4, "warmup": 2}, [0, 0.5, 1, 1, 0.853553, 0.5, 0.146447, 0, 0]),
        ({"type": "step", "step_size": 2, "warmup": 2}, [0, 0.5, 1, 1, 1, 0.1, 0.1, 0.01]),
        ({"type": "step", "step_size": 2, "warmup": 2, "warmup_multiplier": 10}, [1, 5.5, 10, 10, 10, 1, 1, 0.1]),
        ({"type": "step", "step_size": 2}, [1, 1, 0.1, 0.1]),
        ({"milestones": [3], "warmup": 1, "warmup_multiplier": 2}, [1, 2, 2, 0.2]),
        ({"type": "CosineAnnealingWarmRestarts", "periods": 2, "warmup": 2}, [0, 0.5, 1, 0.5, 1, 0.5]),
    ],
)
def test_schedules_by_epoch(options, expected):
    steps = range(3 * len(expected), 0, -1)  # backwards: the rate depends on the step alone
    ours = rates(steps, per_epoch=3, unit="epoch", **options)[::-1]
    assert ours == pytest.approx([0.01 * factor for factor in expected for _ in range(3)], abs=1e-8)


def test_schedules_by_step():
    by_step = rates(range(1, 9), total=8, type="cosine", warmup=4)
    assert by_step == pytest.approx([0.0025, 0.005, 0.0075, 0.01, 0.01, 0.00853553, 0.005, 0.00146447], abs=1e-8)
    assert rates(range(1, 9), 2, 8, type="cosine", warmup=2, unit="epoch", per_step=True) == by_step
    stale = [True, False, False, False, True, False, False]
    assert rates([9], improved=stale, type="plateau") == pytest.approx([0.001])


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({"type": "linear"}, [1, 0.8, 0.6, 0.4, 0.2]),
        ({"type": "linear", "t_max": 2, "eta_min": 0.002}, [1, 0.6, 0.2, 0.2]),
        ({"type": "linear", "warmup": 3, "warmup_delays": False}, [1 / 3, 2 / 3, 0.6, 0.4, 0.2]),
        ({"milestones": [2, 5], "restarts": [4], "restart_factors": [0.5]}, [1, 0.1, 0.1, 0.5, 0.05]),
        ({"type": "cosine_cycles", "cycles": [2, 2], "restart_factors": [1, 0.5]}, [1, 0.5, 0, 0.25, 0, 0]),
        ({"type": "cosine_cycles", "cycles": [1, 2], "eta_mins": [0.01, 0.002]}, [1, 1, 0.6, 0.2, 0.2]),
    ],
)
def test_lines_cycles_and_restarts(options, expected):
    found = rates(range(1, len(expected) + 1), total=len(expected), **options)
    assert found == pytest.approx([0.01 * factor for factor in expected], abs=1e-12)
