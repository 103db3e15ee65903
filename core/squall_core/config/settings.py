"""The pydantic base classes of all sections of an experiment file, and the lookup of components by `kind`.

A component is a replaceable part such as a task, learner or graph. The key `kind` in its section selects the settings
class, either by a built-in name or as a plugin reference `module:attribute`.
"""

import importlib.util
import reprlib
from collections.abc import Collection, Iterator, Mapping
from functools import cache
from typing import Any, ClassVar, Literal, Self, get_args, get_origin

from pydantic import BaseModel, BeforeValidator, ConfigDict, PlainSerializer, ValidationError, model_validator

from squall_core.config.migrations import RENAMED_KEYS
from squall_core.config.plugins import get_reference, import_attribute, require_subclass, wrap_plugin_errors
from squall_core.errors import BadSetting, format_suggestion

# Maps other libraries' hyperparameter names to squall's keys. Error messages suggest the first that the section has.
_EQUIVALENT_KEYS = {
    "lr": ("learner.learning_rate", "learner.actor_learning_rate", "exchange.server_learning_rate"),
    "gamma": ("learner.discount",),
    "batch_size": ("learner.minibatch", "learner.batch"),
    "num_envs": ("task.copies",),
    "n_envs": ("task.copies",),
    "n_steps": ("learner.horizon",),
    "num_steps": ("learner.horizon",),
    "ent_coef": ("learner.entropy",),
    "vf_coef": ("learner.value_weight",),
    "clip_range": ("learner.clip",),
}


def normalize_key(key: object) -> str:
    """Return `key` in the canonical form of keys, snake_case."""
    return str(key).strip().lower().replace("-", "_")


def find_raw_key(section: Mapping[str, Any], name: str) -> str:
    """Return the key of `section` that equals `name` after normalization, or `name` if there is none."""
    return next((key for key in section if normalize_key(key) == normalize_key(name)), name)


def normalize_choice(choice: str) -> str:
    """Return `choice` in the canonical form of kinds and Literal values, kebab-case."""
    return choice.strip().lower().replace("_", "-")


class Settings(BaseModel):
    """An immutable section that rejects unknown keys. Keys and Literal values ignore case, and treat - and _ alike."""

    model_config = ConfigDict(
        frozen=True, allow_inf_nan=False, validate_default=True, serialize_by_alias=True, defer_build=True
    )

    @classmethod
    def validate_section(cls, key: str, raw_section: Any) -> Self:
        """Parse `raw_section`, the value of `key`. Raise its first validation error as a BadSetting."""
        try:
            return cls.model_validate(raw_section)
        except ValidationError as error:
            first_error = _convert_first_error(error)
            raise first_error.add_key_prefix(key) from first_error.__cause__

    @classmethod
    @cache
    def get_renamed_keys(cls) -> dict[str, str]:
        """Return the entries of RENAMED_KEYS whose new key is declared by one of squall's classes in the MRO."""
        squall_bases = [
            base for base in cls.__mro__ if issubclass(base, Settings) and base.__module__.startswith("squall_")
        ]
        return {old: new for old, new in RENAMED_KEYS.items() if any(new in base.model_fields for base in squall_bases)}

    def fill_defaults(self, **defaults: Any) -> Self:
        """Return a copy in which the fields that are None take their values from `defaults`, without validation."""
        return self.model_copy(update={key: value for key, value in defaults.items() if getattr(self, key) is None})

    @model_validator(mode="before")
    @classmethod
    def _check_keys(cls, raw_section: Any) -> Any:
        """Return `raw_section` with canonical keys and Literal values. Reject unknown and duplicate keys."""
        if raw_section is None:
            return {}
        if isinstance(raw_section, cls):
            return raw_section
        fields = {field.alias or name: field for name, field in cls.model_fields.items()}
        if not isinstance(raw_section, Mapping):
            raise BadSetting(
                "", f"must be a mapping, but is {reprlib.repr(raw_section)}. Valid keys: {', '.join(fields)}."
            )
        section, key_by_spelling = {}, cls.get_renamed_keys() | {normalize_key(name): name for name in fields}
        for raw_key, value in raw_section.items():
            if (key := raw_key if raw_key in fields else key_by_spelling.get(normalize_key(raw_key))) is None:
                raise BadSetting(str(raw_key), f"unknown key. {_format_key_suggestion(normalize_key(raw_key), fields)}")
            if key in section:
                raise BadSetting(key, f"duplicate key, also spelled '{raw_key}'. Remove one.")
            if isinstance(value, str) and (choices := _get_literal_choices(fields[key].annotation)):
                if (value := normalize_choice(value)) not in choices:
                    raise BadSetting(
                        key, f"unknown value {reprlib.repr(value)}. {format_suggestion(value, choices.values())}"
                    )
                value = choices[value]
            section[key] = value
        return section


def _format_key_suggestion(key: str, known_keys: Collection[str]) -> str:
    if not (equivalents := _EQUIVALENT_KEYS.get(key)):
        return format_suggestion(key, known_keys)
    local_keys = (name for dotted_key in equivalents if (name := dotted_key.rpartition(".")[2]) in known_keys)
    return f"Did you mean '{next(local_keys, equivalents[0])}'?"


def _get_literal_choices(annotation: Any) -> dict[str, str]:
    """Return the strings of a Literal `annotation`, or of the Literals in a union, keyed by their canonical form."""
    literals = [member for member in (annotation, *get_args(annotation)) if get_origin(member) is Literal]
    return {
        normalize_choice(value): value for literal in literals for value in get_args(literal) if isinstance(value, str)
    }


def _convert_first_error(error: ValidationError) -> BadSetting:
    details = error.errors()[0]
    key, cause = ".".join(map(str, details["loc"])), details.get("ctx", {}).get("error")
    if isinstance(cause, BadSetting):
        return cause.add_key_prefix(key)
    if cause is not None:
        return BadSetting(key, str(cause))
    if details["type"] == "missing":
        return BadSetting(key, "missing required key. Add it.")
    expectation = details["msg"].replace("Input should", "should").partition(", unable to")[0]
    return BadSetting(key, f"{expectation}, but is {reprlib.repr(details['input'])}.")


class ComponentSettings(Settings):
    """The settings of a replaceable component. Each family of components, such as learners, has a base class."""

    kind: str = ""
    """The built-in name or the `module:attribute` reference that selected this class."""
    extras: ClassVar[tuple[str, ...]] = ()
    """The pip extras of squall that the component always needs, such as "torch"."""
    public_name: ClassVar[str] = ""
    """The exported base class to name in error messages, if the family's own base is not exported."""

    @classmethod
    def parse(cls, raw_value: Any, built_in_kinds: Mapping[str, str], default_kind: str | None = None) -> Self:
        """Return the settings for `raw_value`: a mapping `{kind: NAME, ...}`, a name, a settings class or an instance.

        `built_in_kinds` maps names to references. `default_kind` applies if `raw_value` has no kind.
        """
        raw_value = raw_value.to_section() if isinstance(raw_value, ComponentSettings) else raw_value
        raw_value = get_reference(raw_value) if isinstance(raw_value, type) else raw_value
        section = {"kind": raw_value} if isinstance(raw_value, str) else raw_value or {}
        built_in_hint = f"{format_suggestion('', built_in_kinds)} " if built_in_kinds else ""
        hint = f"{built_in_hint}For a plugin, write module:attribute."
        if not isinstance(section, Mapping):
            raise BadSetting("", f"must be a name or {{kind: NAME, ...}}, but is {reprlib.repr(section)}. {hint}")
        kind_key = find_raw_key(section, "kind")
        if (raw_kind := section.get(kind_key)) is None and default_kind is None:
            raise BadSetting("kind", f"missing required key. {hint}")
        kind = str(default_kind if raw_kind is None else raw_kind)
        settings_class = cls.find_class(kind, built_in_kinds)
        for extra in settings_class.extras:
            require_extra(extra)
        with wrap_plugin_errors(kind, "settings validation", ValidationError):
            return settings_class.model_validate({**section, kind_key: kind if ":" in kind else normalize_choice(kind)})

    @classmethod
    def find_class(cls, kind: str, built_in_kinds: Mapping[str, str]) -> type[Self]:
        """Import the subclass that `kind` names. Raise BadSetting if it is unknown, or an invalid plugin."""
        if ":" in kind:
            plugin_class = import_attribute(kind, "kind")
            require_subclass(plugin_class, cls, kind, cls.public_name or cls.__name__)
            for old_key, new_key in plugin_class.get_renamed_keys().items():
                if old_key in plugin_class.model_fields:  # It would fail to override squall's field `new_key`.
                    raise BadSetting("kind", f"'{kind}' redefines `{old_key}`. Rename that field to `{new_key}`.")
            return plugin_class
        if (name := normalize_choice(kind)) not in built_in_kinds:
            expects_plugin = "." in kind or "/" in kind or not built_in_kinds
            fix = "For a plugin, write module:attribute." if expects_plugin else format_suggestion(name, built_in_kinds)
            raise BadSetting("kind", f"unknown kind {reprlib.repr(name)}. {fix}")
        return import_attribute(built_in_kinds[name], "kind")

    def to_section(self) -> dict[str, Any]:
        """Return `kind` and the explicitly set fields, in the form of an experiment file."""
        return self.model_dump(mode="json", exclude_unset=True) | {"kind": self.kind or get_reference(type(self))}

    @property
    def is_plugin(self) -> bool:
        """True if `kind` is a `module:attribute` reference instead of a built-in name."""
        return ":" in self.kind

    def files(self) -> dict[str, str]:
        """Return the path of each input file, by the key that names it. Launchers copy these files to the nodes."""
        return {}

    def list_modules(self) -> list[str]:
        """Return the names of the Python modules that keys other than `kind` refer to."""
        return []


def build_component_validators(
    base: type[ComponentSettings], built_in_kinds: Mapping[str, str]
) -> tuple[BeforeValidator, PlainSerializer]:
    """Return the `Annotated` metadata for a field that holds a component of the family `base`.

    A component whose only key is `kind` is serialized as that string.
    """

    def serialize_component(settings: ComponentSettings) -> Any:
        return settings.kind if len(section := settings.model_dump(mode="json")) == 1 else section

    return BeforeValidator(lambda raw_value: base.parse(raw_value, built_in_kinds)), PlainSerializer(
        serialize_component
    )


def iterate_components(value: Any, key: str = "") -> Iterator[tuple[str, ComponentSettings]]:
    """Yield (dotted key, settings) for each component in `value`, a tree of settings and lists, parents first."""
    if isinstance(value, ComponentSettings):
        yield key, value
    children = value if isinstance(value, Settings) else enumerate(value) if isinstance(value, list) else ()
    for name, child in children:
        if isinstance(child, Settings | list):
            yield from iterate_components(child, f"{key}.{name}".lstrip("."))


def require_extra(extra: str) -> None:
    """Raise BadSetting unless squall's pip extra `extra` is installed. An extra is named after its main module."""
    if importlib.util.find_spec(extra) is None:
        raise BadSetting("kind", f"{extra} is required but not installed. Run: pip install 'squall[{extra}]'")


class DerivedDefault:
    """Marks a field whose declared default is replaced during planning, so that the JSON Schema omits it."""
