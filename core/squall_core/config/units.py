"""Pydantic field types for quantities with units, such as 10ms, 0ms..20ms, 10%, 1e-13W and 30m..50m.

A parsed value is a float in the base unit, such as seconds or watts. It is serialized with a unit again.
"""

import math
import re
import reprlib
from dataclasses import dataclass
from typing import Annotated, Any

from pydantic import AfterValidator, BeforeValidator, Field, PlainSerializer, PlainValidator, WithJsonSchema

NUMBER_PATTERN = r"[-+]?(?:\d[\d_]*\.?\d*|\.\d+)(?:[eE][-+]?\d+)?"
_QUANTITY_REGEX = re.compile(rf"\s*({NUMBER_PATTERN})\s*(\S*)\s*")


def build_case_insensitive_pattern(text: str) -> str:
    """Return a regex for `text` that ignores case and treats - and _ alike. JSON Schema patterns have no flags."""
    punctuation = {"-": "[-_]", "_": "[-_]", ".": "[.]"}
    return "".join(
        f"[{char.lower()}{char.upper()}]" if char.isalpha() else punctuation.get(char, char) for char in text
    )


@dataclass(frozen=True, slots=True)
class Range:
    """The bounds of a uniformly distributed quantity. They are equal for a constant."""

    low: float
    high: float

    def interpolate(self, fraction: float) -> float:
        return self.low + fraction * (self.high - self.low)


@dataclass(frozen=True)
class Dimension:
    """A physical dimension such as time, with a parser and a formatter for its units."""

    name: str
    units: dict[str, float]
    """The size of each unit, as a multiple of the first, the base unit."""
    example_unit: str
    """The unit that error messages suggest."""

    def parse(self, raw_value: Any) -> float:
        """Convert a non-negative quantity such as "10ms" to the base unit, or raise ValueError. 0 needs no unit."""
        if (match := _QUANTITY_REGEX.fullmatch(str(raw_value))) is None:
            raise ValueError(
                f"cannot parse {reprlib.repr(raw_value)}. Write a number and a unit, such as 2.5{self.example_unit}."
            )
        number, unit = float(match[1]), match[2]
        if not unit and number != 0:
            raise ValueError(
                f"{match[1]} needs a unit. Write {match[1]}{self.example_unit}, or use one of {', '.join(self.units)}."
            )
        if number < 0 or not math.isfinite(number):
            raise ValueError(f"{reprlib.repr(raw_value)} is out of range. Write a finite value of at least 0.")
        factors = {name.lower(): factor for name, factor in self.units.items()} | {"": 1.0}
        if (factor := factors.get(unit.lower().replace("\N{MICRO SIGN}", "u"))) is None:
            raise ValueError(f"{reprlib.repr(unit)} is not a unit of {self.name}. Use one of {', '.join(self.units)}.")
        # Rounding to the precision of `format` makes parse(format(value)) return the same float.
        return float(f"{number * factor:.12g}")

    def parse_range(self, raw_value: Any) -> Range:
        """Return the Range for "LOW..HIGH" or for a single quantity, or raise ValueError."""
        low, separator, high = str(raw_value).partition("..")
        bounds = Range(self.parse(low), self.parse(high if separator else low))
        if bounds.low > bounds.high:
            raise ValueError(f"the lower bound exceeds the upper bound. Write {high.strip()}..{low.strip()}.")
        return bounds

    def format(self, value: float) -> str:
        """Format `value` in the first unit that gives a number in [1, 1000), or else in the base unit."""
        suitable_units = (unit for unit, factor in self.units.items() if 1 <= value / factor < 1000)
        unit = next(suitable_units, next(iter(self.units)))
        return f"{value / self.units[unit]:.12g}{unit}"

    def format_range(self, bounds: Range) -> str:
        low, high = self.format(bounds.low), self.format(bounds.high)
        return low if low == high else f"{low}..{high}"

    @property
    def json_schema(self) -> WithJsonSchema:
        """The JSON Schema of the values that `parse` accepts."""
        return _build_json_schema(self.name, self._pattern)

    @property
    def range_json_schema(self) -> WithJsonSchema:
        """The JSON Schema of the values that `parse_range` accepts."""
        return _build_json_schema(f"{self.name} or range", rf"{self._pattern}(?:\.\.{self._pattern})?")

    @property
    def _pattern(self) -> str:
        units = "|".join(map(build_case_insensitive_pattern, self.units)).replace("[uU]", "[uU\N{MICRO SIGN}]")
        return rf"\s*(?:{NUMBER_PATTERN}\s*(?:{units})|0+(?:\.0+)?)\s*"


def _build_json_schema(title: str, pattern: str) -> WithJsonSchema:
    """Return a schema that accepts the strings that match `pattern`, and the number 0."""
    return WithJsonSchema({"title": title, "anyOf": [{"type": "string", "pattern": f"^{pattern}$"}, {"const": 0}]})


TIME = Dimension("time", {"s": 1.0, "ms": 1e-3, "us": 1e-6, "min": 60.0, "h": 3600.0}, example_unit="ms")
POWER = Dimension("power", {"W": 1.0, "mW": 1e-3, "uW": 1e-6, "nW": 1e-9}, example_unit="W")
FREQUENCY = Dimension("frequency", {"Hz": 1.0, "kHz": 1e3, "MHz": 1e6, "GHz": 1e9}, example_unit="MHz")
# Rates are in bits per second, and sizes in bytes. Units ignore case, so "Mb" and "MB" cannot both be units.
RATE = Dimension(
    "rate",
    {f"{prefix}{unit}": 1000.0**power for unit in ("bit/s", "bps", "bit") for power, prefix in enumerate(["", *"kMG"])},
    example_unit="Mbit/s",
)
SIZE = Dimension("size", {"B": 1.0, "kB": 1e3, "MB": 1e6, "GB": 1e9, "KiB": 2.0**10, "MiB": 2.0**20}, example_unit="kB")
LENGTH = Dimension("distance", {"m": 1.0, "km": 1e3}, example_unit="m")


def _parse_probability(raw_value: Any) -> float:
    """Return a fraction in [0, 1] from "10%" or 0.1. A bare number from 1 to 100 is ambiguous, and is rejected."""
    match = _QUANTITY_REGEX.fullmatch(str(raw_value))
    if match is None or match[2] not in ("", "%"):
        raise ValueError(f"cannot parse {reprlib.repr(raw_value)}. Write a fraction, such as 10% or 0.1.")
    fraction = float(match[1]) / (100 if match[2] else 1)
    if not match[2] and 1 <= fraction <= 100:
        raise ValueError(f"{match[1]} needs a unit. Write {match[1]}%, or a fraction below 1.")
    if not 0 <= fraction <= 1:
        raise ValueError(f"{reprlib.repr(raw_value)} is out of range. Write 0% to 100%.")
    return float(f"{fraction:.12g}")


def _require_positive(value: float) -> float:
    if value <= 0:
        raise ValueError(f"must be greater than 0, but is {value:g}.")
    return value


def _reject_bool(raw_value: Any) -> Any:
    if isinstance(raw_value, bool):
        raise ValueError(f"must be an integer, but is {str(raw_value).lower()}.")
    return raw_value


_POSITIVE = AfterValidator(_require_positive)

Seconds = Annotated[float, PlainValidator(TIME.parse), PlainSerializer(TIME.format), TIME.json_schema]
"""A time of at least 0, in seconds."""
Duration = Annotated[Seconds, _POSITIVE]
"""A positive time such as "20ms", in seconds."""
Size = Annotated[float, PlainValidator(SIZE.parse), _POSITIVE, PlainSerializer(SIZE.format), SIZE.json_schema]
Power = Annotated[float, PlainValidator(POWER.parse), _POSITIVE, PlainSerializer(POWER.format), POWER.json_schema]
Frequency = Annotated[
    float, PlainValidator(FREQUENCY.parse), _POSITIVE, PlainSerializer(FREQUENCY.format), FREQUENCY.json_schema
]
DurationRange = Annotated[
    Range, PlainValidator(TIME.parse_range), PlainSerializer(TIME.format_range), TIME.range_json_schema
]
DistanceRange = Annotated[
    Range, PlainValidator(LENGTH.parse_range), PlainSerializer(LENGTH.format_range), LENGTH.range_json_schema
]
Probability = Annotated[
    float,
    PlainValidator(_parse_probability),
    PlainSerializer(lambda fraction: f"{100 * fraction:.12g}%"),
    WithJsonSchema(
        {
            "title": "fraction",
            "anyOf": [
                {"type": "string", "pattern": rf"^\s*{NUMBER_PATTERN}\s*%?\s*$"},
                {"type": "number", "minimum": 0, "exclusiveMaximum": 1},
            ],
        }
    ),
]
"""A fraction in [0, 1], written as "10%" or 0.1."""
Count = Annotated[int, Field(ge=1), BeforeValidator(_reject_bool)]
"""A positive integer."""
