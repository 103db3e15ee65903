"""The environment node's deadline for the agents' actions."""

from squall.planning.loader import load_plan
from squall.planning.node_factory import build_node
from squall_core.node.base import Message, RunJob, SetTimer
from squall_protos import wire_pb2 as wire


def test_environment_node_repeats_the_action_of_an_agent_that_misses_the_deadline():
    node = build_node(load_plan("microgrid", ["agents=2"]), "world")
    (tick_timer,) = [effect for effect in node.on_start(0.0) if isinstance(effect, SetTimer)]
    node.on_message(0.0, Message("agent-0", "world", wire.Action(tick=0, actions=bytes(128))))
    (deadline_timer,) = node.on_timer(0.01, tick_timer.token)
    assert deadline_timer == SetTimer(2.01, tick_timer.token)
    (step_effect,) = node.on_timer(2.01, deadline_timer.token)
    assert isinstance(step_effect, RunJob)
    node.on_job_done(2.01, step_effect.job())
    assert node.build_report(is_final=False).metrics["repeated_actions"] == 1
