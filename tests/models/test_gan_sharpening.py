from unittest.mock import Mock

import torch

from models import loss_list
from tests.support.tasks import tiny_task


def test_a_step_sharpens_its_target_once(tmp_path, monkeypatch):
    project, changes, _ = tiny_task("gan", tmp_path)
    monkeypatch.setattr(loss_list, "sharpen_batch", counted := Mock(wraps=loss_list.sharpen_batch))
    three_uses = {"G_losses": [{"type": "l1", "sharpen": True}], "D_sharpen": True, "gan_type": "ragan"}
    train = three_uses | {"total_iter": 2, "D_init_iters": 0, "D_update_ratio": 1}
    project.train(changes | {f"train.{key}": value for key, value in train.items()}).ok()
    first, second = (call.args[0] for call in counted.call_args_list)
    assert not torch.equal(first, second)


def test_nothing_is_kept_beyond_the_block():
    target = torch.rand(1, 3, 8, 8)
    with loss_list.sharpening_once():
        kept = loss_list.sharpened(target)
        assert loss_list.sharpened(target) is kept
    assert (again := loss_list.sharpened(target)) is not kept and torch.equal(again, kept)
