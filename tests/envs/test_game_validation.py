"""Error messages for invalid payoff tables, and for learner settings that do not fit the game."""

from pathlib import Path

import pytest

import squall
from commands import invoke_cli
from learner_experiments import THREE_PLAYER_PAYOFFS
from squall.planning.loader import load_plan


@pytest.mark.parametrize(
    ("task_keys", "other_sections", "message"),
    [
        ("payoffs: [[[1, 2], [3]], [[1, 2], [3, 4]]]", "", "task.payoffs.0: the table is ragged: row 1 has shape [1]"),
        (
            "payoffs: [[[1, 2], [3, 4]], [[1, 2, 3], [4, 5, 6]]]",
            "",
            "has shape [2, 3]; expected [2, 2], the shape of the first",
        ),
        ("payoffs: [[1, -1], [-1, 1]]", "", "For two players, write two matrices"),
        ("payoffs: [[[1]], [[1]], [[1]]]", "", "have shape [1, 1]; expected 3 dimensions, one per player"),
        ("payoffs: [[[1, 2]]]", "", "with B = -A for a zero-sum game"),
        ("payoffs: [[[1, .nan]], [[1, 2]]]", "", "task.payoffs.0.0.1: invalid payoff nan"),
        ("payoffs: [[[1, x]], [[1, 2]]]", "", "invalid payoff 'x'"),
        ("payoffs: [[[]], [[]]]", "", "invalid payoff []"),
        (f"payoffs: {[[[0] * 101]] * 2}", "", "the limit is 100 actions"),
        ("name: socer", "", "Did you mean 'soccer'?"),
        ("copies: 1", "", "set exactly one of `payoffs: [A, B]` and `name`"),
        ("name: soccer", "agents: 3", "this game has 2 agents, but `agents` is 3"),
        *(
            (f"payoffs: {THREE_PLAYER_PAYOFFS.tolist()}", f"learner: {kind}", "for two players, but the task has 3")
            for kind in ("minimax-q", "nash-q", "wolf-iga")
        ),
        ("name: tricky", "learner: [wpl, iga, giga]", "learner.players: expected 2 learners, one per player; got 3"),
        ("name: tricky", "learner: [wpl, {kind: iga, lerning_rate: 1}]", "learner.players.1.lerning_rate: unknown key"),
        (
            "name: tricky",
            "learner: [wpl, {kind: iga, learning_rate: 0}]",
            "learner.players.1.learning_rate: should be greater",
        ),
        ("name: tricky", "learner: {start: [0.2, 0.2]}", "expected 2 probabilities that sum to 1"),
        ("name: tricky", "learner: {floor: 50%}", "expected a value below 0.5"),
        ("name: tricky", "exchange: push-sum", "Set `exchange: none`"),
        ("name: soccer", "learner: wolf-iga", "needs a matrix game"),
        ("name: soccer", "learner: {kind: wpl, gradient: exact}", "needs a matrix game"),
    ],
)
def test_invalid_game_experiment_is_rejected_with_a_specific_message(task_keys, other_sections, message):
    Path("game.yaml").write_text(f"task: {{kind: game, {task_keys}}}\n{other_sections}\n")
    with pytest.raises(squall.BadInput, match=r"^game\.yaml: ") as error_info:
        load_plan("game.yaml")
    assert message in str(error_info.value)


def test_ragged_payoffs_exit_with_code_2():
    process = invoke_cli("run", "rock-paper-scissors", "task={kind: game, payoffs: [[[1, 2], [3]], [[1], [2]]]}")
    assert process.returncode == 2
    assert "ragged" in process.stderr
    assert not Path("runs").exists()
