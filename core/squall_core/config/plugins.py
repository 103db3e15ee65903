"""Importing and validating plugins: the user's classes and functions, which an experiment names by reference.

A reference is a string `module:attribute`. An object that cannot be imported, such as a class defined in a notebook,
gets a reference that is valid only in the current process.
"""

import importlib
import inspect
import sys
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from functools import reduce
from typing import Any

from squall_core.config.migrations import MOVED_REFERENCES
from squall_core.errors import BadSetting, format_error_location

IN_PROCESS_PREFIX = "__main__:"
"""The prefix of a reference to an object that exists only in this process."""
_in_process_objects: dict[str, Any] = {}


def get_reference(target: Any) -> str:
    """Return `module:attribute` if another process can import `target`, and otherwise an in-process reference.

    An in-process reference has a random suffix, because a notebook can rebind a name that an earlier run still uses.
    """
    module_name, name = getattr(target, "__module__", None), getattr(target, "__qualname__", "")
    if module_name != "__main__" and getattr(sys.modules.get(module_name or ""), name, None) is target:
        return f"{module_name}:{name}"
    if reference := next((key for key, value in _in_process_objects.items() if value is target), None):
        return reference
    variable_names = (key for key, value in vars(sys.modules["__main__"]).items() if value is target and key[0] != "_")
    name = next(variable_names, getattr(target, "__name__", type(target).__name__).strip("<>"))
    _in_process_objects[reference := f"{IN_PROCESS_PREFIX}{name}#{uuid.uuid4().hex[:8]}"] = target
    return reference


def import_attribute(reference: str, key: str) -> Any:
    """Return the object that `reference` names. Raise BadSetting for the settings key `key` if it cannot be loaded."""
    reference = MOVED_REFERENCES.get(reference, reference)
    if reference in _in_process_objects:
        return _in_process_objects[reference]
    module_name, _, attribute = reference.partition("#")[0].partition(":")
    if "/" in module_name or module_name.endswith(".py") or not all(map(str.isidentifier, attribute.split("."))):
        raise BadSetting(key, f"cannot load '{reference}'. Write module:attribute, such as my_module:MySettings.")
    try:
        module = importlib.import_module(module_name)
    except (Exception, SystemExit) as error:
        raise BadSetting(
            key, f"cannot load '{reference}' ({format_error_location(error)}). {_format_import_fix(module_name, error)}"
        ) from error
    try:
        return reduce(getattr, attribute.split("."), module)
    except AttributeError:
        fix = (
            f"It was defined in another process. Define `{attribute}` in this script or notebook, or in a module."
            if reference.startswith(IN_PROCESS_PREFIX)
            else f"{getattr(module, '__file__', module_name)} has no attribute '{attribute}'. Check both names."
        )
        raise BadSetting(key, f"cannot load '{reference}'. {fix}") from None


def _format_import_fix(module_name: str, error: BaseException) -> str:
    if not (isinstance(error, ModuleNotFoundError) and error.name):
        return f"Fix the module so that `import {module_name}` succeeds."
    if f"{module_name}.".startswith(f"{error.name}."):
        return "Install the module, or put it in the experiment file's directory."
    return f"Install '{error.name}', which the module imports."


@contextmanager
def wrap_plugin_errors(reference: str, operation: str, *passthrough_types: type[Exception]) -> Iterator[None]:
    """Convert an exception from the plugin `reference` to a one-line BadSetting that names `operation`.

    BadSetting and `passthrough_types` propagate unchanged. So does every exception if `reference` is the name of a
    built-in kind, since that is a bug in squall and needs its traceback.
    """
    try:
        yield
    except Exception as error:
        if ":" not in reference or isinstance(error, (BadSetting, *passthrough_types)):
            raise
        raise BadSetting(
            "kind", f"'{reference}' failed in {operation} ({format_error_location(error)}). Fix the plugin's code."
        ) from error


@contextmanager
def wrap_user_errors(key: str, problem: str, fix: str) -> Iterator[None]:
    """Convert any exception from the user's code to a BadSetting for `key`, as "`problem` (LOCATION). `fix`"."""
    try:
        yield
    except Exception as error:
        raise BadSetting(key, f"{problem} ({format_error_location(error)}). {fix}") from error


def require_subclass(plugin_class: Any, base: type, reference: str, base_name: str) -> None:
    """Raise BadSetting unless `plugin_class` is a concrete subclass of `base`, which squall exports as `base_name`."""
    if not (isinstance(plugin_class, type) and issubclass(plugin_class, base)):
        raise BadSetting("kind", f"'{reference}' must be a subclass of squall.{base_name}.")
    if inspect.isabstract(plugin_class):
        signatures = (
            _format_signature(plugin_class, name) for name in sorted(vars(plugin_class)["__abstractmethods__"])
        )
        raise BadSetting("kind", f"'{reference}' has unimplemented abstract methods. Add {', '.join(signatures)}.")
    _require_compatible_signatures(plugin_class, reference)


def require_instance(result: Any, base: type, reference: str, method_name: str, *attribute_names: str) -> None:
    """Raise BadSetting unless the `result` of a plugin's method is an instance of `base` with `attribute_names`."""
    if not isinstance(result, base):
        actual = f"the class {result.__name__}" if isinstance(result, type) else f"a {type(result).__name__}"
        raise BadSetting(
            "kind",
            f"`{method_name}` of '{reference}' returned {actual}. Return an instance of squall.{base.__name__}.",
        )
    _require_compatible_signatures(type(result), reference)
    if missing_names := [name for name in attribute_names if not hasattr(result, name)]:
        raise BadSetting(
            "kind", f"'{reference}': {type(result).__name__} has no attribute `{missing_names[0]}`. Set it."
        )


def _require_compatible_signatures(plugin_class: type, reference: str) -> None:
    """Raise BadSetting if an override of a public squall method does not accept that method's positional arguments."""
    for base in (base for base in plugin_class.__mro__[1:] if base.__module__.startswith("squall_")):
        for name, method in vars(base).items():
            override = getattr(plugin_class, name) if name[0] != "_" and inspect.isfunction(method) else None
            if override is not method and inspect.isfunction(override):
                parameters = inspect.signature(method).parameters.values()
                try:
                    inspect.signature(override).bind(
                        *(parameter for parameter in parameters if parameter.kind is parameter.POSITIONAL_OR_KEYWORD)
                    )
                except TypeError:
                    raise BadSetting(
                        "kind",
                        f"'{reference}': {plugin_class.__name__}.{name} has the wrong signature. "
                        f"Write {_format_signature(base, name)}.",
                    ) from None


def _format_signature(owner: type, method_name: str) -> str:
    return f"`def {method_name}({', '.join(inspect.signature(getattr(owner, method_name)).parameters)})`"
