"""Generates the JSON Schema of experiment files from the pydantic settings classes, for editors.

The schema accepts every spelling that the loader accepts. Constraints between keys are left to `squall check`.
A family is a section whose `kind` key selects its settings class, such as `task` or `learner`.
"""

import ast
import inspect
import json
from collections.abc import Collection, Mapping
from itertools import pairwise
from typing import Any

from pydantic.json_schema import GenerateJsonSchema, models_json_schema

from squall.config.experiment import Experiment
from squall.config.registry import FAMILIES
from squall_core.config.plugins import import_attribute
from squall_core.config.settings import ComponentSettings, DerivedDefault, Settings
from squall_core.config.units import NUMBER_PATTERN, build_case_insensitive_pattern
from squall_core.interfaces.learner import LearnerSettings
from squall_services.proxy.settings import LinkFaultSettings

Schema = dict[str, Any]

_KINDS_BY_FAMILY: dict[type[Settings], Mapping[str, str]] = dict([*FAMILIES.values(), (LinkFaultSettings, {})])
_PLUGIN_KIND_PATTERN = r"^[\w.]+:[\w.]+$"


def build_schema() -> Schema:
    families = {
        base: {kind: import_attribute(reference, "kind") for kind, reference in built_in_kinds.items()}
        for base, built_in_kinds in _KINDS_BY_FAMILY.items()
    }
    classes: list[type[Settings]] = [Experiment, *families]
    classes += [cls for kinds in families.values() for cls in kinds.values()]
    refs, document = models_json_schema([(cls, "validation") for cls in classes], schema_generator=_SchemaGenerator)
    definitions = document["$defs"]
    for base, kinds in families.items():
        kind_refs = {kind: refs[cls, "validation"] for kind, cls in kinds.items()}
        definitions[base.__name__] = _build_family_schema(base, kind_refs)
    root = definitions.pop(Experiment.__name__) | {"title": "squall experiment", "type": "object"}
    return {"$schema": _SchemaGenerator.schema_dialect, **root, "$defs": definitions}


def format_schema() -> str:
    return json.dumps(build_schema(), indent=1) + "\n"


class _SchemaGenerator(GenerateJsonSchema):
    """Extends pydantic's schemas with the alternative spellings that squall accepts.

    `title` is reserved for a description of the accepted values, which docs/reference.md prints as the type.
    """

    def sort(self, value: Schema, parent_key: str | None = None) -> Schema:
        """Keep the keys in declaration order."""
        return value

    def field_title_should_be_set(self, schema: Any) -> bool:
        return False

    def generate_inner(self, schema: Any) -> Schema:
        """Rename bounds such as `ge` to `minimum`, which pydantic omits to do for a bound after a validator."""
        json_schema = super().generate_inner(schema)
        return {self.ValidationsMapping.numeric.get(key, key): value for key, value in json_schema.items()}

    # Some YAML parsers read 500_000 and 1e-6 as strings.
    def int_schema(self, schema: Any) -> Schema:
        return super().int_schema(schema) | {"type": ["integer", "string"], "pattern": f"^{NUMBER_PATTERN}$"}

    def float_schema(self, schema: Any) -> Schema:
        return super().float_schema(schema) | {"type": ["number", "string"], "pattern": f"^{NUMBER_PATTERN}$"}

    def bool_schema(self, schema: Any) -> Schema:
        pattern = _build_choice_pattern(["true", "false", "yes", "no", "on", "off"])
        return {"type": ["boolean", "string"], "pattern": pattern}

    def str_schema(self, schema: Any) -> Schema:
        accepts_numbers = schema.get("coerce_numbers_to_str") or self._config.coerce_numbers_to_str
        return super().str_schema(schema) | ({"type": ["string", "number"]} if accepts_numbers else {})

    def literal_schema(self, schema: Any) -> Schema:
        return _build_choice_schema(schema["expected"])

    def function_before_schema(self, schema: Any) -> Schema:
        """Add the shorthands that a "before" validator accepts: one item for a list, or a scalar for a section."""
        json_schema = super().function_before_schema(schema)
        if "json_schema_input_schema" in schema or json_schema.get("type") == "object":
            return json_schema
        shorthands: list[Schema] = []
        for alternative in json_schema.get("anyOf", [json_schema]):
            if "items" in alternative:
                shorthands += [alternative["items"], {"type": "null"}]
            elif "$ref" in alternative and self.get_schema_from_definitions(alternative["$ref"]):
                shorthands.append({"not": {"type": "object"}, "title": ""})
        return {"anyOf": [json_schema, *shorthands]} if shorthands else json_schema

    def model_schema(self, schema: Any) -> Schema:
        cls = schema["cls"]
        if cls in _KINDS_BY_FAMILY:
            return {}  # build_schema replaces it after all kinds of the family are defined.
        json_schema, docstrings = super().model_schema(schema), _read_field_docstrings(cls)
        for name, field in cls.model_fields.items():
            field_schema = json_schema["properties"][field.alias or name]
            field_schema.setdefault("description", docstrings.get(name, ""))
            if field.default is None or DerivedDefault in field.metadata:
                field_schema.pop("default", None)
        if issubclass(cls, ComponentSettings):
            json_schema["properties"]["kind"] = {}
        # A "before" model validator other than that of Settings expands a string into a section.
        accepts_string = any(
            validator.info.mode == "before" and not hasattr(Settings, name)
            for name, validator in cls.__pydantic_decorators__.model_validators.items()
        )
        return json_schema | {
            "type": ["object", "null", "string"] if accepts_string else ["object", "null"],
            "patternProperties": {_build_choice_pattern(json_schema["properties"]): {}},
            "additionalProperties": False,
        }


def _build_family_schema(base: type, kinds: Mapping[str, Schema]) -> Schema:
    """Return the schema of a section whose `kind` selects one of `kinds`. A plugin kind may have any keys."""

    def match_kind(pattern: str) -> Schema:
        return {"required": ["kind"], "properties": {"kind": {"type": "string", "pattern": pattern}}}

    built_in_name = [_build_choice_schema(kinds)] if kinds else []
    kind_name = {"anyOf": [*built_in_name, {"type": "string", "pattern": _PLUGIN_KIND_PATTERN}, {"type": "null"}]}
    by_kind = [{"if": match_kind(_build_choice_pattern([kind])), "then": schema} for kind, schema in kinds.items()]
    without_kind = {"if": match_kind(""), "else": {"anyOf": list(kinds.values())} if kinds else False}
    # `learner` may also be a list, with one learner per player.
    as_list = [{"type": "array", "items": {"$ref": f"#/$defs/{base.__name__}"}}] if base is LearnerSettings else []
    return {
        "if": {"type": "object"},
        "then": {"properties": {"kind": kind_name}, "allOf": [*by_kind, without_kind]},
        "else": {"anyOf": [kind_name, *as_list]},
        "x-kinds": kinds,
    }


def _build_choice_schema(choices: Collection[str]) -> Schema:
    """Return a schema whose `enum` drives completion, and whose `pattern` accepts any spelling of `choices`."""
    return {
        "title": ", ".join(f"`{choice}`" for choice in choices),
        "anyOf": [{"enum": list(choices)}, {"type": "string", "pattern": _build_choice_pattern(choices)}],
    }


def _build_choice_pattern(choices: Collection[str]) -> str:
    return f"^(?:{'|'.join(map(build_case_insensitive_pattern, choices))})$"


def _read_field_docstrings(cls: type) -> dict[str, str]:
    """Return the docstring of each field. pydantic's `use_attribute_docstrings` would slow every node's startup."""
    docstrings = {}
    for base in reversed(cls.__mro__):
        if issubclass(base, Settings):
            (definition,) = ast.parse(inspect.getsource(base)).body
            assert isinstance(definition, ast.ClassDef)
            for statements in pairwise(definition.body):
                match statements:
                    case ast.AnnAssign(target=ast.Name(id=name)), ast.Expr(value=ast.Constant(value=str(text))):
                        docstrings[name] = " ".join(text.split())
    return docstrings
