"""Distillation: a small restorer learns from the targets, and from the results of a large, trained one."""

from pydantic import NonNegativeFloat
from torch import Tensor

from kairkit.config.schema import Block, Options
from models.model_plain import ModelPlain


class TeacherOptions(Options):
    weights: str
    """The teacher's file, ours or a published one."""
    loss_weight: NonNegativeFloat = 1
    """Factor on the distance to the teacher's result."""


class ModelDistil(ModelPlain):
    declarations = (*ModelPlain.declarations, Block(("train",), TeacherOptions, "teacher_"))

    def define_loss(self) -> None:
        """Only training calls this, so the student is tested and used without its teacher."""
        super().define_loss()
        options = TeacherOptions.read(self.opt_train, "teacher_", "train")
        self.teacher, self.teacher_weight = self.load_frozen(options.weights), options.loss_weight

    def compute_losses(self) -> dict[str, Tensor]:
        losses = super().compute_losses()  # sets self.E
        taught = self.teacher(self.L)
        return losses | {"teacher_loss": self.teacher_weight * (self.E - taught).abs().mean()}
