"""What a profile holds, and several as a table with all that a reader must know about its figures."""

from collections.abc import Sequence
from dataclasses import dataclass

from kairkit.run.report.table import Cell, Number, Table

_COUNTERS = (
    "Each row is one untiled pass of G in evaluation mode. Its input is the shape that G got, padding included, and "
    "ends in height x width.",
    "Multiply-adds, torch: half the FLOPs of torch's FlopCounterMode: convolutions, matrix products and attention. "
    "Not counted: biases, activation functions, normalisation, softmax, pooling, resizing and other elementwise work.",
    "Multiply-adds, KAIR: as in the NTIRE challenges: Conv2d, ConvTranspose2d, Linear, BatchNorm2d and ReLU-like "
    "modules. Not counted: biases, the products of attention, Conv3d, recurrent layers and all functions.",
    "Activations: the values that Conv2d and ConvTranspose2d modules give, as in those challenges.",
)


@dataclass(frozen=True)
class Profile:
    """What one untiled pass of G costs. Printed, it is a table that says what is not counted."""

    name: str
    network: str
    size: tuple[int, int] | None
    """Height and width before any padding. None for a network that takes no pictures."""
    inputs: list[tuple[int, ...]]
    """The shape of each tensor that G got."""
    parameters: int
    multiply_adds: int
    """Half the FLOPs of torch's counter."""
    multiply_adds_by_operator: dict[str, int]
    added_operators: list[str]
    """Those that are counted by formulas of ours, as torch has none."""
    not_counted: list[str]
    """Heavy operators that ran and have no formula."""
    kair_multiply_adds: int
    """By the counter of KAIR and the NTIRE challenges, as are the next two."""
    activations: int
    convolutions: int
    seconds: float | None
    """The median of `passes` passes. None if none was timed."""
    passes: int
    peak_memory: int
    """In bytes, with the weights and the input."""
    memory_method: str
    device: str
    processor: str
    threads: int
    precision: str
    torch_version: str
    remarks: list[str]
    """What else bears on these figures, such as a number of classes that had to be assumed."""

    def __str__(self) -> str:
        return str(self.table())

    def table(self) -> Table:
        return table_of([self])

    @property
    def notes(self) -> list[str]:
        """Sentences on this network alone."""
        notes = list(self.remarks)
        if self.added_operators:
            added = sum(self.multiply_adds_by_operator[name] for name in self.added_operators)
            names = ", ".join(self.added_operators)
            notes.append(f"{added:,} of torch's multiply-adds are by kairkit's formulas, as it has none for {names}.")
        if self.not_counted:
            notes.append(f"These heavy operators ran and are not counted: {', '.join(self.not_counted)}.")
        return notes


def table_of(profiles: Sequence[Profile]) -> Table:
    head = ["source", "input", "parameters", "multiply-adds, torch (G)", "multiply-adds, KAIR (G)", "activations (M)"]
    notes = list(_COUNTERS)
    for sentences in ([_timing(p) for p in profiles], [f"Peak memory: {p.memory_method}." for p in profiles]):
        for sentence in filter(None, dict.fromkeys(sentences)):
            names = [profile.name for profile, own in zip(profiles, sentences) if own == sentence]
            notes.append(sentence if len(names) == len(profiles) else f"{', '.join(names)}: {sentence}")
    notes += [f"{profile.name}: {note}" for profile in profiles for note in profile.notes]
    return Table([*head, "time (ms)", "passes", "peak memory (MB)"], list(map(_row, profiles)), notes)


def _row(profile: Profile) -> list[Cell]:
    return [
        profile.name,
        "x".join(map(str, profile.inputs[0])),
        Number(profile.parameters),
        _figure(profile.multiply_adds / 1e9),
        _figure(profile.kair_multiply_adds / 1e9),
        _figure(profile.activations / 1e6),
        None if profile.seconds is None else _figure(profile.seconds * 1e3, decimals=1),
        Number(profile.passes),
        _figure(profile.peak_memory / 1e6, decimals=1),
    ]


def _figure(value: float, decimals: int = 2) -> Number:
    """A small network's figure must not be rounded to zero."""
    while 0 < value < 10 ** (1 - decimals):
        decimals += 1
    return Number(value, f",.{decimals}f")


def _timing(profile: Profile) -> str:
    if profile.seconds is None:
        return ""
    threads = f"{profile.threads} thread{'s' * (profile.threads != 1)}"
    setting = f"{profile.device}; {profile.processor}, {threads}; {profile.precision}; torch {profile.torch_version}"
    return f"Time: the median of the passes after a warm-up, on {setting}."
