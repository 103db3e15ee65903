"""The settings of the `game` task."""

from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import Field, model_validator

from squall_core.config.settings import DerivedDefault
from squall_core.config.stop_criteria import StopCriteria
from squall_core.config.units import Count
from squall_core.errors import BadSetting
from squall_core.interfaces.task import SharedTaskSettings, require_agent_count
from squall_envs.games.grid_games import GRID_GAMES
from squall_envs.games.matrix import MATRIX_GAME_PRESETS, MatrixGame, validate_payoffs
from squall_envs.games.stochastic_game import TabularGame

# With this many copies, one step of all copies visits a large fraction of the states.
_DEFAULT_GRID_COPIES = 512


class GameSettings(SharedTaskSettings):
    """A matrix game, soccer or a grid game, in which each player maximizes its own reward."""

    default_exchange = "none"
    default_stop = StopCriteria(steps=2_000_000)

    copies: Annotated[Count, DerivedDefault] = Field(64, le=65_536)
    """The number of copies of the game that are stepped in lockstep. By default, 64, or 512 for a game on a grid."""
    name: Literal[*MATRIX_GAME_PRESETS, *GRID_GAMES] | None = None  # type: ignore[valid-type]
    """The name of a built-in game."""
    payoffs: list[Any] | None = None
    """A custom matrix game, instead of `name`: one payoff table per player, whose axis i is player i's action."""
    starts: Literal["anywhere", "usual"] = "anywhere"
    """Whether training episodes on a grid start in a random state or the standard one. Scores use the standard one."""

    @property
    def default_learner(self) -> str:  # type: ignore[override]
        return "minimax-q" if self.name == "soccer" else "nash-q" if self.name in GRID_GAMES else "wpl"

    def open(self, agent_count: int | None, seed: int, base_directory: Path) -> TabularGame:
        if (self.name is None) == (self.payoffs is None):
            raise BadSetting("", "set exactly one of `payoffs: [A, B]` and `name`, such as matching-pennies.")
        game: TabularGame
        if self.payoffs is not None:
            game = MatrixGame(validate_payoffs(self.payoffs))
        elif self.name in MATRIX_GAME_PRESETS:
            game = MATRIX_GAME_PRESETS[self.name].build_game()
        else:
            game = GRID_GAMES[str(self.name)]()
        require_agent_count(agent_count, game.agents, "this game")
        game.has_exploring_starts = self.starts == "anywhere"
        return game

    @model_validator(mode="after")
    def _fill_default_copies(self) -> Self:
        uses_grid_default = self.name in GRID_GAMES and "copies" not in self.model_fields_set
        return self.model_copy(update={"copies": _DEFAULT_GRID_COPIES}) if uses_grid_default else self
