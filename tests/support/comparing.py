"""Comparing runs that lie on disk."""

import csv
import json


def compare(project, *words):
    return project.command("kairkit.__main__", "compare", *words)


def table(project, *words):
    """The rows of the CSV file, by their runs."""
    compare(project, *words, "--csv", "table.csv").ok()
    with open(project.folder / "table.csv", newline="", encoding="utf-8") as file:
        return {row["run"]: row for row in csv.DictReader(file)}


def rewrite_scores(run, **figures):
    """Give a run's validations these scores. Further validations are dropped."""
    records = [json.loads(line) for line in (run / "metrics.jsonl").read_text().splitlines()]
    tests = [record for record in records if record["phase"] == "test"]
    changed = [{**record, **dict(zip(figures, values))} for record, *values in zip(tests, *figures.values())]
    lines = sorted([record for record in records if record not in tests] + changed, key=lambda record: record["step"])
    (run / "metrics.jsonl").write_text("".join(f"{json.dumps(line)}\n" for line in lines))
