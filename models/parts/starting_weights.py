"""Options that name the first weights of one part of a network. Whole weights make them needless."""

from typing import Annotated

from pydantic.fields import FieldInfo

from kairkit.core.files import user_path

_MARK = object()
StartingWeights = Annotated[str | None, _MARK]
"""The type of such an option: a file or an address."""


def names_starting_weights(field: FieldInfo) -> bool:
    return _MARK in field.metadata


def if_at_hand(name: str | None) -> str | None:
    """For a network that gets other weights next. Those may lack the part, so a file that is there still counts."""
    return name if name and user_path(name).is_file() else None
