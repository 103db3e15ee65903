"""The message handlers of every node role, on random protobuf messages from an authenticated agent."""

import numpy as np
import pytest
from google.protobuf.descriptor import FieldDescriptor
from hypothesis import given, settings, strategies as st

from squall.planning.loader import load_plan
from squall.simulation.event_driven import Simulation
from squall_core.node.base import Message
from squall_protos import wire_pb2 as wire
from squall_services.monitor.records import FinalResultRecord

STRING_VALUES = [
    "",
    "policy",
    "estimates",
    "episodes",
    "model.values",
    "model.policy",
    "float64",
    "float32",
    "object",
    "rounds",
    "server",
    "agent-1",
    "{",
]
BODY_TYPES = [getattr(wire, field.message_type.name) for field in wire.Envelope.DESCRIPTOR.fields if field.message_type]
AVERAGE = {"agents": 3, "task": {"kind": "average", "size": 4}, "network": {"delay": "1ms"}, "stop": {"time": "0.3s"}}
EXPERIMENTS = {
    "push-sum": AVERAGE,
    "rounds": AVERAGE | {"exchange": "rounds"},
    "asynchronous": AVERAGE | {"exchange": "asynchronous"},
    "over-the-air": AVERAGE | {"exchange": {"kind": "rounds", "uplink": "over-the-air"}},
    "shared-environment": AVERAGE | {"task": {"kind": "microgrid", "copies": 4}},
}


def sample_element(elements, rng):
    """Return the same element as `rng.choice(elements)`, without its costly conversion to an array."""
    return elements[rng.integers(len(elements))]


def sample_payload(rng):
    """Return the bytes of a float64 array of edge-case values, sometimes truncated to an invalid length."""
    values = rng.choice([0, 1, -1, np.nan, np.inf, 1e300], sample_element([0, 1, 2, 3, 4, 5, 6, 12, 24], rng))
    return values.tobytes()[: sample_element([None, None, 3], rng)]


def sample_field_value(field, rng):
    if field.message_type:
        return sample_protobuf(getattr(wire, field.message_type.name), rng)
    if field.type == FieldDescriptor.TYPE_BYTES:
        return sample_payload(rng)
    if field.type == FieldDescriptor.TYPE_DOUBLE:
        return float(sample_element([0, 1, 0.5, -1, 1e308, 5e-324, np.nan, np.inf], rng))
    if field.type == FieldDescriptor.TYPE_STRING:
        return sample_element(STRING_VALUES, rng)
    if field.type == FieldDescriptor.TYPE_BOOL:
        return bool(rng.integers(2))
    # Enum values are the default or undefined, because an agent may legitimately end the run with a terminal status.
    return sample_element([0, 7] if field.enum_type else [0, 1, 2, 3, 4, 12, 2**32 - 1], rng)


def sample_protobuf(message_type, rng):
    """Return a `message_type` with random fields, biased toward edge cases and nearly valid values."""
    fields = {}
    for field in message_type.DESCRIPTOR.fields:
        if rng.random() < 0.3:
            continue
        if field.message_type and field.message_type.GetOptions().map_entry:
            value_field = field.message_type.fields[1]
            fields[field.name] = {
                sample_element(STRING_VALUES, rng): sample_field_value(value_field, rng) for _ in range(rng.integers(3))
            }
        elif field.is_repeated:
            fields[field.name] = [sample_field_value(field, rng) for _ in range(rng.integers(3))]
        else:
            fields[field.name] = sample_field_value(field, rng)
    return message_type(**fields)


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize("experiment_name", EXPERIMENTS)
@settings(max_examples=15)
@given(seed=st.integers(0, 10**6))
def test_random_messages_from_an_agent_fail_no_node_and_keep_the_model_finite(experiment_name, seed):
    rng, records, plan = np.random.default_rng(seed), [], load_plan(EXPERIMENTS[experiment_name])
    simulation = Simulation(plan, records.append)
    sender = simulation.simulator.running["agent-0"]
    receivers = [node for node in plan.topology.nodes if node != sender.name]
    for send_time in rng.uniform(0, 0.25, 200):
        receiver, body = sample_element(receivers, rng), sample_protobuf(sample_element(BODY_TYPES, rng), rng)
        message = Message(sender.name, receiver, body, sample_payload(rng))
        simulation.simulator._schedule_event(send_time, sender, lambda now, message: [message], message)
    finish = simulation.run()
    assert (finish.status_name, finish.reason) == ("finished", "")
    (model,) = [record.model for record in records if isinstance(record, FinalResultRecord)]
    assert all(np.isfinite(array[1:]).all() for array in model.values())
