"""Validation of a Gymnasium task that lists several environments."""

import pytest

import squall
from squall.planning.loader import load_plan


def test_environments_with_different_spaces_are_rejected_with_both_ids():
    task = {"kind": "gymnasium", "env": ["squall/Pong-v0", "CartPole-v1"]}
    with pytest.raises(squall.BadInput, match=r"squall/Pong-v0 has the spaces .* but CartPole-v1 has"):
        load_plan({"task": task, "learner": "a3c", "exchange": "asynchronous"})
