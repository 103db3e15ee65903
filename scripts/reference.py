"""Print docs/reference.md, generated from the JSON Schema of the experiment file."""

import json

from squall.config.json_schema import build_schema

HEADER = """\
# Reference

This page lists every key of an experiment file. `make reference` generates it from the JSON Schema.
[Experiments](experiments.md) explains units, overrides and limits. Where no default is shown,
`squall check FILE` prints the value that an omitted key resolves to.
"""
TYPE_NAMES = {"object": "mapping", "null": ""}
BOUND_OPERATORS = {"minimum": "≥", "exclusiveMinimum": ">", "maximum": "≤", "exclusiveMaximum": "<"}


class Reference:
    """Renders a JSON Schema as Markdown, with one table for each section. `text` is the page."""

    def __init__(self, root_schema):
        self._definitions = root_schema["$defs"]
        self._headings = {}
        """Maps each definition's name to the dotted key under which it first appears."""
        self.text = "\n".join([HEADER, *self._render_section(root_schema, "")]) + "\n"

    def _render_section(self, section, key_prefix):
        """Return the lines of the table of `section`, followed by those of the subsections that it introduces."""
        subsections, rows = [], []
        for key, schema in section["properties"].items():
            if schema:
                default = "required" if key in section.get("required", ()) else format_default(schema.get("default"))
                type_text = self._format_type(schema, key_prefix + key, subsections)
                cells = (f"`{key}`", type_text, default, schema.get("description", ""))
                rows.append("| " + " | ".join(cell.replace("|", "\\|") for cell in cells) + " |")
        lines = ["| Key | Type | Default | Description |", "|---|---|---|---|", *rows]
        for path, definition in subsections:
            lines += self._render_definition(path, definition)
        return lines

    def _render_definition(self, path, definition):
        """Return the heading for the dotted key `path`, and its table or one table for each of its kinds."""
        heading = ["", f"{'###' if '.' in path else '##'} {path}", ""]
        if "x-kinds" not in definition:
            return [*heading, *self._render_section(definition, f"{path}.")]
        kind_names, lines = [], []
        for kind, reference in definition["x-kinds"].items():
            section = self._definitions[get_definition_name(reference)]
            if not any(section["properties"].values()):
                kind_names.append(f"`{kind}`")
                continue
            kind_names.append(format_link(f"`{kind}`", f"{path}: {kind}"))
            description = [" ".join(section["description"].split()), ""] if "description" in section else []
            lines += ["", f"### {path}: {kind}", "", *description, *self._render_section(section, f"{path}.")]
        choices = ", ".join([*kind_names, "or " * bool(kind_names) + "a [plugin](extending.md) as `module:attribute`"])
        return [*heading, f"`kind` is {choices}.", *lines]

    def _format_type(self, schema, path, subsections):
        """Describe the type of `schema`. Append a referenced definition to `subsections` if it has no heading yet."""
        if "$ref" in schema:
            definition = self._definitions[name := get_definition_name(schema)]
            if name not in self._headings:
                self._headings[name] = path
                subsections.append((path, definition))
            return format_link("kind" if "x-kinds" in definition else "section", self._headings[name])
        if "title" in schema:
            text = schema["title"]
        elif "anyOf" in schema:
            alternatives = list(filter(None, self._format_alternatives(schema, path, subsections)))
            text = (", or " if alternatives[0].startswith("list") else " or ").join(alternatives)
        elif schema.get("type") == "array":
            item_schema = schema["items"] if "items" in schema else schema["prefixItems"][0]
            text = self._format_type(item_schema, path, subsections)
            text = f"{'list' if 'items' in schema else 'pair'} of " + (f"({text})" if " or " in text else text)
        elif isinstance(value_schema := schema.get("additionalProperties"), dict) and "$ref" in value_schema:
            text = f"mapping from name to {self._format_type(value_schema, path, subsections)}"
        else:
            json_type = schema["type"][0] if isinstance(schema.get("type"), list) else schema.get("type", "any")
            text = TYPE_NAMES.get(json_type, json_type)
        bounds = [f"{symbol} {format_number(schema[key])}" for key, symbol in BOUND_OPERATORS.items() if key in schema]
        return f"{text} {', '.join(bounds)}".strip()

    def _format_alternatives(self, schema, path, subsections):
        """Return a dict whose keys are the distinct types of a possibly nested `anyOf`, in order."""
        alternatives = {}
        for alternative in schema["anyOf"]:
            if set(alternative) == {"anyOf"}:
                alternatives |= self._format_alternatives(alternative, path, subsections)
            else:
                alternatives[self._format_type(alternative, path, subsections)] = None
        return alternatives


def get_definition_name(reference):
    return reference["$ref"].rpartition("/")[2]


def format_link(text, heading):
    anchor = "".join(character for character in heading.replace(" ", "-") if character.isalnum() or character in "-_")
    return f"[{text}](#{anchor})"


def format_number(value):
    return f"{int(value):,}" if value == int(value) and value < 1e12 else f"{value:g}"


def format_default(default):
    if default in (None, [], {}):
        return ""
    return f"`{default if isinstance(default, str) else json.dumps(default)}`"


if __name__ == "__main__":
    print(Reference(build_schema()).text, end="")
