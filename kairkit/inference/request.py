"""What the user asks of a trained task."""

from dataclasses import dataclass

from kairkit.core.errors import InputError


@dataclass(frozen=True)
class Request:
    """The user's own files, from `main_test.py --input`."""

    input: str
    output: str | None = None
    query: str | None = None
    skip_existing: bool = False
    strip_metadata: bool = False

    @property
    def output_folder(self) -> str:
        """`output`, for a task that cannot do without."""
        if self.output is None:
            raise InputError("--input needs --output, the folder for the results.")
        return self.output
