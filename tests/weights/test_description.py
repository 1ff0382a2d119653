"""Weights whose tensors fit a network that computes something else."""

from kairkit.weights.description import spec_differences

LEAKY = {"netG.act_mode": "L"}


def test_testing_refuses_another_activation_even_if_it_is_the_default(project):
    project.train(LEAKY).ok()
    project.test(LEAKY).ok()
    for mode in ("R", None):
        project.test({"netG.act_mode": mode}).refused("8_", 'was trained with netG.act_mode "L"')


def test_fine_tuning_with_another_activation_warns(project):
    project.train().ok()
    start = {"path.pretrained_netG": str(project.models() / "8_G.pth"), "train.total_iter": 1}
    assert "was trained with" not in project.train({**start, "task": "same"}).ok().text
    assert 'was trained with netG.act_mode "R"' in project.train({**start, **LEAKY, "task": "other"}).ok().text


def test_only_keys_that_both_sides_have_and_that_matter_differ():
    then = {"nc": 4, "dropout": 0.1, "gone": 1, "backbone": {"width": 8, "arguments": {}}}
    now = {"nc": 4, "dropout": 0.5, "added": 1, "backbone": {"width": 9, "arguments": {"a": 1}, "added": 1}}
    assert list(spec_differences(then, now)) == [("backbone.width", 8, 9), ("backbone.arguments", {}, {"a": 1})]
