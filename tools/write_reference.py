"""Write options/schema.json, docs/options.md and the pages in docs/options/ from the options' declarations."""

import inspect
import json
import re
import sys
from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

ROOT = Path(__file__).resolve().parents[1]
sys.path.insert(0, str(ROOT))

from data.loader import dataset_declarations  # noqa: E402
from kairkit.config.check import walk  # noqa: E402
from kairkit.config.registry import Choice, Declaration, Registry  # noqa: E402
from kairkit.config.run_options import RUN_DECLARATIONS  # noqa: E402
from kairkit.config.schema import Block, KeyPath  # noqa: E402
from kairkit.exporting.formats import ExportOptions  # noqa: E402
from models.select_model import MODEL_CHOICE  # noqa: E402

Schema = dict[str, Any]
Keys = dict[tuple[KeyPath, str], Schema]
"""By section and key."""
ANY_DATASET = "<name>"
DECLARATIONS = [
    *RUN_DECLARATIONS,
    MODEL_CHOICE,
    *dataset_declarations([ANY_DATASET]),
    Block(("export",), ExportOptions),
]

_FILE_KEYS: Schema = {
    "extends": {"type": ["string", "array"], "description": "Option files to merge in before this one."},
    "root": {"type": "boolean", "description": "In a `default.json`: inherit nothing from the folders above."},
    "recursive": {"type": "boolean", "description": "False: inherit from no `default.json`."},
}
_WRITTEN = "Written by `make reference` from the declarations in the code."
_FIRST_KEYS = """
    task model scale n_channels gpu_ids path.root path.pretrained_netG datasets.<name>.dataset_type
    datasets.<name>.dataloader_batch_size datasets.<name>.dataloader_num_workers train.total_iter train.G_optimizer_lr
    train.G_scheduler_type train.E_decay train.fast train.manual_seed train.checkpoint_save train.checkpoint_test
    train.keep_last
""".split()  # noqa: SIM905
_PAGE_OF_SECTION = {(): "tasks", ("netG",): "networks", ("netD",): "networks", ("datasets", ANY_DATASET): "datasets"}
"""Where the classes stand that a key of this section chooses."""
_SHARED = 4  # keys that so many classes of a page read get one table, to which each class links


def keys_of(item: Declaration) -> Keys:
    if isinstance(item, Choice):
        text = f"The {item.registry.kind}, or one of your own as `file.py:Name` or `package.module:Name`."
        default = {"default": item.default} if item.default else {}
        return {(item.path, item.key): {**item.registry.json_schema(), "description": text, **default}}
    schema = item.options.model_json_schema()
    keys = {key: _inline(entry, schema.get("$defs", {})) for key, entry in schema["properties"].items()}
    for key in schema.get("required", ()):
        keys[key]["required"] = True
    return {(item.path, item.prefix + key): entry for key, entry in keys.items()}


def collect() -> dict[KeyPath, dict[tuple[str, str], None]]:
    """For each section, every `(key, schema as JSON)` that some class reads."""
    sections: dict[KeyPath, dict[tuple[str, str], None]] = defaultdict(dict)
    sections[()] = {(key, json.dumps(schema)): None for key, schema in _FILE_KEYS.items()}
    for item in dict.fromkeys(item for _, item in walk(DECLARATIONS)):
        for (path, key), schema in keys_of(item).items():
            sections[path][key, json.dumps(schema)] = None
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


@dataclass
class Part:
    """A class that an option chooses: a task, a network or a dataset."""

    page: str
    registry: Registry
    chosen: Any
    declared: list[Declaration]
    names: list[str] = field(default_factory=list)

    @property
    def purpose(self) -> str:
        """The first sentence of its module's docstring."""
        return _sentence(_paragraph(inspect.getmodule(self.chosen).__doc__))

    @property
    def summary(self) -> str:
        """A task's own docstring is about its workings, which do not belong here."""
        return (self.page != "tasks" and _paragraph(self.chosen.__doc__)) or self.purpose

    @property
    def link(self) -> str:
        return f"[`{self.names[0]}`](options/{self.page}.md#{_anchor(self.names[0])})"


def parts(declarations: Iterable[Declaration], found: dict[Any, Part]) -> list[Part]:
    """Every class that these declarations lead to, each once with all its names."""
    for choice in filter(_chooses_part, declarations):
        for name in choice.registry.entries:
            chosen = choice.registry.resolve(name)
            if chosen not in found:
                declared = [replace(item, path=choice.path + item.path) for item in choice.registry.declares(chosen)]
                found[chosen] = Part(_PAGE_OF_SECTION[choice.path], choice.registry, chosen, declared)
                parts(declared, found)
            if name not in found[chosen].names:
                found[chosen].names.append(name)
    return list(found.values())


class Reference:
    """The entry page, a page of the keys that every run has, and one each for tasks, networks and datasets."""

    def __init__(self) -> None:
        self.parts = parts(DECLARATIONS, {})
        tasks = self.on("tasks")
        of_every_task = [item for item in tasks[0].declared if all(item in task.declared for task in tasks)]
        self.common = [*DECLARATIONS, *of_every_task]
        self.common_keys = {((), key): schema for key, schema in _FILE_KEYS.items()} | _merged(self.common)
        first, *others = (_merged(part.declared) for part in self.on("datasets"))
        self.common_keys |= {key: first[key] for key in first if all(keys.get(key) == first[key] for keys in others)}

    def on(self, page: str) -> list[Part]:
        return [part for part in self.parts if part.page == page]

    def pages(self) -> dict[str, str]:
        lines = {"options.md": self.entry(), "options/run.md": self.run()}
        lines |= {f"options/{page}.md": self.classes(page) for page in ("tasks", "networks", "datasets")}
        return {name: "\n\n".join(paragraphs) + "\n" for name, paragraphs in lines.items()}

    def entry(self) -> Iterator[str]:
        yield "# Option reference"
        yield f"{_WRITTEN} [Option files](option-files.md) explains syntax and\ninheritance. Null means the default."
        yield "## The keys that most runs set"
        yield "Start from a recipe: `kairkit recipes` lists them, and `kairkit copy sr/small mine.json` copies one."
        by_name = {_dotted(*key): schema for key, schema in self.common_keys.items()}
        yield _table(
            ("Key", "Default", "Meaning"),
            ((f"`{name}`", _default(by_name[name]), by_name[name]["description"]) for name in _FIRST_KEYS),
        )
        yield "The data's folder, such as `dataroot_H`, and the patches' size are keys of the [dataset](#datasets)."
        yield "## Sections of an option file"
        yield _table(("Section", "In every run", "Further keys come with"), self._sections())
        yield "## Tasks"
        yield _table(("`model`", "Does"), ((task.link, task.purpose) for task in self.on("tasks")))
        yield "## Networks"
        yield _table(("For the tasks", "Section", "`net_type`"), self._networks())
        yield "## Datasets"
        purposes = defaultdict(list)
        for part in self.on("datasets"):
            purposes[part.purpose].append(part.link + (f" (or {_quoted(part.names[1:])})" if part.names[1:] else ""))
        yield _table(("`dataset_type`", "For"), ((", ".join(links), text) for text, links in purposes.items()))

    def _sections(self) -> Iterator[tuple[str, str, str]]:
        common = dict.fromkeys(path for path, _ in self.common_keys)
        readers: dict[KeyPath, dict[str, None]] = {path: {} for path in common}
        for part in self.parts:
            for path, _ in self._own(part.declared):
                reader = part.link if part.page == "tasks" else f"the [{part.page[:-1]}](#{part.page})"
                readers.setdefault(path, {})[reader] = None
        for path, links in readers.items():
            general = [link for link in links if link.startswith("the ")]
            count = sum(section == path for section, _ in self.common_keys)
            table = f"[{count} keys](options/run.md#{_anchor(_title(path))})" if path in common else ""
            yield _title(path), table, ", ".join(general or links)

    def _networks(self) -> Iterator[tuple[str, str, str]]:
        users = defaultdict(list)
        for task in self.on("tasks"):
            for choice in filter(_chooses_part, task.declared):
                users[choice].append(task.names[0])
        for choice, tasks in users.items():
            links = (part.link for part in self.parts if part.registry is choice.registry)
            default = f". By default `{choice.default}`." if choice.default else ""
            yield _quoted(tasks), _title(choice.path), ", ".join(links) + default

    def run(self) -> Iterator[str]:
        yield "# Options of every run"
        yield f"{_WRITTEN} The [reference](../options.md) leads to the other keys."
        for path in dict.fromkeys(path for path, _ in self.common_keys):
            keys = {key: schema for key, schema in self.common_keys.items() if key[0] == path}
            groups = [item for item in self.common if item.path == path and _is_group(item)]
            grouped = _merged(groups)
            yield f"## {_title(path)}"
            yield _keys_table({key: schema for key, schema in keys.items() if key not in grouped}, path)
            for group in groups:
                yield f"### `{group.prefix}*`"
                yield _keys_table(keys_of(group), path)

    def classes(self, page: str) -> Iterator[str]:
        yield f"# Options of the {page}"
        yield f"{_WRITTEN} The [reference](../options.md#{page}) has an index."
        yield "These keys come on top of [those of every run](run.md)."
        shared: dict[str, Keys] = {}
        for part in self.on(page):
            yield f"## `{part.names[0]}`"
            yield part.summary + (f" Also named {_quoted(part.names[1:])}." if part.names[1:] else "")
            own, links, groups = [], [], defaultdict(list)
            for item in self._extra(part):
                readers = [one.names[0] for one in self.on(page) if any(_alike(item, it) for it in self._extra(one))]
                if twin := next((other for other in self.common if _is_group(item) and _alike(other, item)), None):
                    links.append(f"`{item.prefix}*`, like [`{twin.prefix}*`](run.md#{_anchor(twin.prefix)})")
                elif len(readers) >= _SHARED:
                    groups[(item.path, *readers)].append(item)
                else:
                    own.append(item)
            for (path, first, *_), items in groups.items():
                keys = {((), key): schema for (_, key), schema in _merged(items).items()}
                title = _quoted(key for _, key in keys) if len(keys) <= 4 else f"{_title(path)} as for `{first}`"
                shared[title] = keys
                links.append(f"[{title}](#{_anchor(title)})")
            if keys := self._own(own):
                yield _keys_table(keys, () if page == "tasks" else own[0].path)
            if links:
                yield f"{'Also' if keys else 'Takes'} {'; '.join(links)}."
        if shared:
            yield "## Shared keys"
        for title, keys in shared.items():
            yield f"### {title}"
            yield _keys_table(keys, ())

    def _extra(self, part: Part) -> list[Declaration]:
        """What a class declares beyond the keys of every run. The entry page has each task's choice of networks."""
        return [item for item in part.declared if item not in self.common and not _chooses_part(item)]

    def _own(self, declarations: Iterable[Declaration]) -> Keys:
        return {key: schema for key, schema in _merged(declarations).items() if self.common_keys.get(key) != schema}


def _merged(declarations: Iterable[Declaration]) -> Keys:
    return {key: schema for item in declarations for key, schema in keys_of(item).items()}


def _chooses_part(item: Declaration) -> bool:
    return isinstance(item, Choice) and item.path in _PAGE_OF_SECTION


def _is_group(item: Declaration) -> bool:
    """Whether this is a long list of keys with one prefix, such as an optimiser's."""
    return isinstance(item, Block) and bool(item.prefix) and len(item.keys()) > 6


def _alike(one: Declaration, other: Declaration) -> bool:
    """The same keys, but for their section or prefix."""
    return one.options is other.options if isinstance(one, Block) and isinstance(other, Block) else one == other


def _title(path: KeyPath) -> str:
    return f"`{'.'.join(path)}`" if path else "Top level"


def _dotted(path: KeyPath, key: str) -> str:
    return ".".join((*path, key))


def _anchor(heading: str) -> str:
    return re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-")


def _quoted(names: Iterable[str]) -> str:
    return ", ".join(f"`{name}`" for name in names)


def _paragraph(docstring: str | None) -> str:
    return " ".join((docstring or "").split("\n\n")[0].split())


def _sentence(text: str) -> str:
    return re.split(r"(?<=\.)(?<!al\.) (?=[A-Z`0-9])", text, maxsplit=1)[0]


def _default(schema: Schema) -> str:
    return "required" if schema.get("required") is True else f"`{json.dumps(schema.get('default'))}`"


def _keys_table(keys: Keys, section: KeyPath) -> str:
    """Keys outside `section` are given with theirs."""
    rows = []
    for (path, key), schema in keys.items():
        name = key if path == section else _dotted(path, key)
        rows.append((f"`{name}`", _kind(schema), _default(schema), schema.get("description", "")))
    return _table(("Key", "Type", "Default", "Meaning"), rows)


def _table(head: tuple[str, ...], rows: Iterable[tuple[str, ...]]) -> str:
    lines = [f"| {' | '.join(cell.replace('|', '&#124;') for cell in row)} |" for row in (head, *rows)]
    return "\n".join((lines[0], "|---" * len(head) + "|", *lines[1:]))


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
    return {ROOT / "options" / "schema.json": schema} | {
        ROOT / "docs" / name: text for name, text in Reference().pages().items()
    }


if __name__ == "__main__":
    for target, content in generated().items():
        target.parent.mkdir(exist_ok=True)
        target.write_text(content, encoding="utf-8", newline="\n")
