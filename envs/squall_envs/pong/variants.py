"""The Pong variants, named sets of them, and their Gymnasium ids. Sizes are in pixels of the 160 x 160 field."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from squall_core.errors import BadSetting, format_suggestion

MAX_GAME_STEPS = 27_000
"""The step count at which a game is truncated. Only a game with many drawn rallies reaches it."""


class Obstacle(NamedTuple):
    """A rectangle that reflects balls. (x, y) is its center, relative to that of the field, with y pointing down."""

    x: float
    y: float
    width: float
    height: float


class Variant(NamedTuple):
    version: str
    """The variant's version number in Pattnaik (2021)."""
    ball_size: float = 4
    paddle_length: float = 15
    obstacle: Obstacle | None = None
    ball_count: int = 1

    @property
    def winning_points(self) -> int:
        return 21 if self.ball_count == 1 else 25


_WALL_OBSTACLE, _FLOATING_OBSTACLE = Obstacle(0, -66, 16, 28), Obstacle(0, 36, 12, 24)

VARIANTS = {
    "original": Variant("v1.0"),
    "big-ball": Variant("v1.1", ball_size=8),
    "big-bat": Variant("v1.2", paddle_length=25),
    "small-bat": Variant("v1.3", paddle_length=10),
    "wall-block": Variant("v2.1", obstacle=_WALL_OBSTACLE),
    "floating-block": Variant("v2.2", obstacle=_FLOATING_OBSTACLE),
    "two-balls": Variant("v3.0", ball_count=2),
    "two-balls-floating-block": Variant("v3.1", obstacle=_FLOATING_OBSTACLE, ball_count=2),
    "two-balls-wall-block": Variant("v3.2", obstacle=_WALL_OBSTACLE, ball_count=2),
}
VARIANT_SETS = {
    "easy": ["original", "small-bat", "wall-block", "floating-block"],
    "hard": ["original", "wall-block", "two-balls-floating-block", "two-balls-wall-block"],
}


def format_gymnasium_id(name: str) -> str:
    """Return the id of the variant or set `name`, such as "squall/PongSmallBat-v0" for "small-bat"."""
    return f"squall/Pong{name.removeprefix('original').title().replace('-', '')}-v0"


def resolve_variant_names(raw_value: Any) -> list[str]:
    """Expand `raw_value`, a list or a comma-separated string, to keys of VARIANTS.

    An item is a variant's name, version number or Gymnasium id, the name of a set, or "all".
    """
    sets = VARIANT_SETS | {"all": list(VARIANTS)}
    names_by_alias = sets | {
        alias: [name]
        for name, variant in VARIANTS.items()
        for alias in (name, variant.version, format_gymnasium_id(name).lower())
    }
    items = raw_value if isinstance(raw_value, list) else str(raw_value).split(",")
    aliases = [str(item).strip().lower().replace("_", "-") for item in items]
    for alias in aliases:
        if alias not in names_by_alias:
            raise BadSetting("", f"'{alias}' is not a variant or a set. {format_suggestion(alias, [*VARIANTS, *sets])}")
    return [name for alias in aliases for name in names_by_alias[alias]]


def register_envs() -> None:
    """Register every variant and set with Gymnasium."""
    import gymnasium

    for name in (*VARIANTS, *VARIANT_SETS):
        gymnasium.register(
            format_gymnasium_id(name),
            entry_point="squall_envs.pong.environments:Pong",
            vector_entry_point="squall_envs.pong.environments:VectorPong",
            reward_threshold=15,
            kwargs={"variants": VARIANT_SETS.get(name, [name])},
        )


def expand_env_names(names: Sequence[str], training_names: Sequence[str]) -> Sequence[str]:
    """Replace variants and sets in `names` with Gymnasium ids, if all `training_names` are Pong ids."""
    if not all(name.startswith("squall/Pong") for name in training_names):
        return names
    return [
        env_id
        for name in names
        for env_id in ([name] if name.endswith("-v0") else map(format_gymnasium_id, resolve_variant_names(name)))
    ]
