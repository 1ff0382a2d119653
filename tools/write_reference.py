"""Write options/schema.json and docs/options.md from the options' declarations."""

import json
import sys
from collections import defaultdict
from pathlib import Path
from typing import Any

ROOT = Path(__file__).resolve().parents[1]
sys.path.insert(0, str(ROOT))

from data.loader import dataset_declarations  # noqa: E402
from kairkit.config.check import walk  # noqa: E402
from kairkit.config.run_options import RUN_DECLARATIONS  # noqa: E402
from kairkit.config.schema import Block, KeyPath  # noqa: E402
from models.select_model import MODEL_CHOICE  # noqa: E402

Schema = dict[str, Any]
ANY_DATASET = "<name>"

_FILE_KEYS: Schema = {
    "extends": {"type": ["string", "array"], "description": "Option files to merge in before this one."},
    "root": {"type": "boolean", "description": "In a `default.json`: inherit nothing from the folders above."},
    "recursive": {"type": "boolean", "description": "False: inherit from no `default.json`."},
}
_PAGE_HEAD = """# Option reference

Written by `make reference` from the declarations in the code. [Option files](option-files.md) explains syntax and
inheritance. Null means the default. Each table lists the classes that read its keys.
"""


def collect() -> dict[KeyPath, dict[tuple[str, str], list[str]]]:
    """For each section, the classes that read each `(key, schema as JSON)`."""
    sections: dict[KeyPath, dict[tuple[str, str], list[str]]] = defaultdict(lambda: defaultdict(list))
    for key, schema in _FILE_KEYS.items():
        sections[()][key, json.dumps(schema)].append("")
    for owner, item in walk([*RUN_DECLARATIONS, MODEL_CHOICE, *dataset_declarations([ANY_DATASET])]):
        if isinstance(item, Block):
            schema = item.options.model_json_schema()
            keys = {item.prefix + k: _inline(v, schema.get("$defs", {})) for k, v in schema["properties"].items()}
            for key in schema.get("required", ()):
                keys[item.prefix + key]["required"] = True
        else:
            text = f"The {item.registry.kind}, or one of your own as `file.py:Name` or `package.module:Name`."
            names = item.registry.json_schema()
            keys = {item.key: {**names, "description": text, **({"default": item.default} if item.default else {})}}
        for key, schema in keys.items():
            owners = sections[item.path][key, json.dumps(schema)]
            if owner not in owners:
                owners.append(owner)
    return sections


def json_schema() -> Schema:
    """Unknown keys are allowed, as users' classes may read them, and nothing is required, as files inherit."""
    root: Schema = {"$schema": "https://json-schema.org/draft/2020-12/schema", "title": "kairkit options"}
    for path, entries in collect().items():
        node = root
        for name in path:
            is_any = name == ANY_DATASET
            holder, key = (node, "additionalProperties") if is_any else (node.setdefault("properties", {}), name)
            node = holder.setdefault(key, {"type": ["object", "null"]})
        for key, text in entries:
            schema = json.loads(text)
            merged = node.setdefault("properties", {}).setdefault(key, {"anyOf": [{"type": "null"}]})
            merged.setdefault("description", schema.get("description", ""))
            for form in schema.get("anyOf", [schema]):
                form = {k: v for k, v in form.items() if k not in ("description", "default", "required")}
                if form not in merged["anyOf"]:
                    merged["anyOf"].append(form)
    return root


def reference_page() -> str:
    lines = [_PAGE_HEAD]
    for path, entries in sorted(collect().items(), key=lambda section: len(section[0])):
        lines.append(f"## `{'.'.join(path)}`\n" if path else "## Top level\n")
        tables = defaultdict(list)
        everyone = {owner for owners in entries.values() for owner in owners} - {""}
        for (key, text), owners in entries.items():
            schema = json.loads(text)
            default = "required" if schema.get("required") is True else f"`{json.dumps(schema.get('default'))}`"
            readers = () if "" in owners or set(owners) == everyone else tuple(owners)
            tables[readers].append(f"| `{key}` | {_kind(schema)} | {default} | {schema.get('description', '')} |")
        for readers, rows in sorted(tables.items(), key=lambda table: bool(table[0])):
            if readers:
                lines.append(f"For {', '.join(f'`{name}`' for name in readers)}:\n")
            lines += ["| Key | Type | Default | Meaning |", "|---|---|---|---|", *rows, ""]
    return "\n".join(lines)


def _inline(schema: Any, definitions: Schema) -> Any:
    if isinstance(schema, list):
        return [_inline(item, definitions) for item in schema]
    if not isinstance(schema, dict):
        return schema
    schema = {**definitions.get(schema.get("$ref", "").rpartition("/")[2], {}), **schema}
    if isinstance(schema.get("description"), str):
        schema["description"] = " ".join(schema["description"].split())
    return {key: _inline(value, definitions) for key, value in schema.items() if key not in ("title", "$ref")}


def _kind(schema: Schema) -> str:
    if "anyOf" in schema:
        forms = [form for form in schema["anyOf"] if form.get("type") != "null" and "pattern" not in form]
        return " or ".join(dict.fromkeys(map(_kind, forms)))
    if "enum" in schema or "const" in schema:
        return ", ".join(f"`{value}`" for value in schema.get("enum", [schema.get("const")]) if value != "")
    kind = schema.get("type", "any")
    return " or ".join(kind) if isinstance(kind, list) else {"array": "list", "string": "text"}.get(kind, kind)


def generated() -> dict[Path, str]:
    schema = json.dumps(json_schema(), indent=1) + "\n"
    return {ROOT / "options" / "schema.json": schema, ROOT / "docs" / "options.md": reference_page()}


if __name__ == "__main__":
    for target, content in generated().items():
        target.write_text(content, encoding="utf-8", newline="\n")
