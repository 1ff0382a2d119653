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
