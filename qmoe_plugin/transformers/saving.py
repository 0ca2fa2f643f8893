"""`save_pretrained` for models with qmoe's layers."""

from typing import TypeVar

from torch import nn

Model = TypeVar("Model", bound=nn.Module)


def make_saveable(model: Model) -> Model:
    return model
