"""`squall eval`: the score of a trained policy on new episodes, and a GIF of one episode."""

import itertools
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from os import PathLike
from pathlib import Path

import numpy as np
from PIL import Image

from squall.inference import rollout
from squall.inference.model import load
from squall.report.intervals import compute_mean_and_margin
from squall_core.arrays import Array, Floats
from squall_core.errors import BadInput, BadSetting, format_error_location
from squall_core.interfaces.task import SharedTask
from squall_core.interfaces.task_protocols import EnvTask
from squall_core.randomness import stream
from squall_envs.games.stochastic_game import Game
from squall_envs.gymnasium_env.task import GymnasiumTask
from squall_envs.pong.variants import expand_env_names

MAX_EPISODES = 1_000_000
_MAX_GIF_FRAMES, _MAX_GIF_FPS, _MAX_GIF_SIDE_PIXELS = 500, 25, 480


@dataclass(frozen=True)
class Evaluation:
    """The result of `squall.evaluate`."""

    scores: dict[str, Floats]
    """The score of each episode, by environment or, in a game, by player."""
    gif: Path | None = None
    """The recorded episode, if one was requested and the environment renders."""
    gif_error: str = ""
    """The error that prevented the recording, if any."""
    notes: Sequence[str] = ()
    """Lines to print after the scores."""
    groups: dict[str, Floats] = field(default_factory=dict)
    """The score of each episode, by group of agents."""

    @property
    def score(self) -> float:
        """The mean of all `scores`."""
        return float(np.mean(list(self.scores.values())))

    @property
    def interval(self) -> tuple[float, float]:
        """The 95% confidence interval of `score`. It covers the variance over episodes, not over training seeds."""
        return _compute_interval(np.mean(list(self.scores.values()), axis=0))

    def __str__(self) -> str:
        lines = [
            "{}: {:.4g} (95% interval {:.4g} to {:.4g}, {} episodes)".format(
                name, scores.mean(), *_compute_interval(scores), len(scores)
            )
            for name, scores in [*self.scores.items(), *self.groups.items()]
        ]
        if self.gif or self.gif_error:
            lines.append(f"GIF: {self.gif}" if self.gif else f"No GIF: {self.gif_error}")
        return "\n".join([*lines, *self.notes])


def evaluate(
    run_directory: str | PathLike[str],
    *,
    episodes: int = 100,
    seed: int = 0,
    gif: bool = False,
    envs: Sequence[str] = (),
) -> Evaluation:
    """Evaluate the policy of a run with greedy actions or, in a game, with actions sampled from the mixed policies.

    Args:
        run_directory: The directory of a run that has ended.
        episodes: The number of episodes in each environment.
        seed: The seed of the evaluation episodes.
        gif: Whether to record one episode as episode-SEED.gif in `run_directory`, if the environment renders.
        envs: Environments to use instead of the training ones: Gymnasium ids, or for Pong also variants and sets.
    """
    if not 2 <= episodes <= MAX_EPISODES:
        raise BadInput(f"episodes: {episodes} is out of range; expected 2 to {MAX_EPISODES:,}.")
    model = load(run_directory)
    if not isinstance(model.task, EnvTask | SharedTask):
        raise BadInput(f"{run_directory}: this run learned no policy. Its score is in summary.json.")
    if envs:
        if not isinstance(model.task, GymnasiumTask):
            raise BadInput(
                f"--env: {run_directory} was not trained on Gymnasium ids or Pong, so its environment cannot be "
                "replaced. Omit --env."
            )
        try:
            env_names = expand_env_names([envs] if isinstance(envs, str) else envs, model.task.env_names)
            model.task = model.task.copy_with_envs(env_names)
        except BadSetting as error:
            raise BadInput(f"--env: {error}") from None
    if isinstance(game := model.task, Game):
        policies = list(map(model.policy, range(game.agents)))
        return Evaluation(
            game.evaluate_policies(policies, episodes, stream(seed, "evaluation")),
            notes=game.describe_policies(policies),
        )
    agent_scores = rollout.compute_episode_scores(model, episodes, stream(seed, "evaluation"))
    groups = model.task.groups if isinstance(model.task, SharedTask) else {}
    evaluation = Evaluation(
        {name: scores.mean(0) for name, scores in agent_scores.items()},
        groups={name: scores[agents].mean(0) for scores in agent_scores.values() for name, agents in groups.items()},
    )
    try:
        video = rollout.record_video(model, stream(seed, "film")) if gif else None
        gif_path = _save_gif(Path(run_directory) / f"episode-{seed}.gif", *video) if video else None
        return replace(evaluation, gif=gif_path)
    except Exception as error:  # A failure in the environment's renderer must not discard the scores.
        return replace(evaluation, gif_error=format_error_location(error))


def _compute_interval(scores: Floats) -> tuple[float, float]:
    mean, margin = compute_mean_and_margin(scores)
    return float(mean - margin), float(mean + margin)


def _save_gif(path: Path, frames: Iterator[Array], fps: float) -> Path:
    """Write `frames` to `path`, subsampled, truncated and downscaled to the GIF limits."""
    stride = math.ceil(fps / _MAX_GIF_FPS)
    images = [Image.fromarray(frame) for frame in itertools.islice(frames, 0, _MAX_GIF_FRAMES * stride, stride)]
    for image in images:
        image.thumbnail((_MAX_GIF_SIDE_PIXELS, _MAX_GIF_SIDE_PIXELS))
    images[0].save(path, save_all=True, append_images=images[1:], duration=1000 * stride / fps, loop=0)
    return path
