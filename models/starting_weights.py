"""Options that name the first weights of one part of a network. Whole weights make them needless."""

from typing import Annotated, get_args

from pydantic.fields import FieldInfo

from kairkit.core.files import user_path

_Name = Annotated[str, "starting weights"]
StartingWeights = _Name | None  # Python 3.10 would wrap an annotated union in another, for a default of None
"""The type of such an option: a file or an address."""


def names_starting_weights(field: FieldInfo) -> bool:
    return _Name in get_args(field.annotation)


def if_at_hand(name: str | None) -> str | None:
    """For a network that gets other weights next. Those may lack the part, so a file that is there still counts."""
    return name if name and user_path(name).is_file() else None
