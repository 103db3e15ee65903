"""Splits a torch module into a sequence of blocks, each with one input and one output tensor, and profiles them."""

import copy
import statistics
import timeit
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor, fx, nn
from torch.fx.passes.split_module import split_module
from torch.utils.flop_counter import FlopCounterMode

from squall_agent.split.planner import BlockProfile
from squall_core.config.plugins import wrap_user_errors
from squall_core.errors import BadSetting

# The simulator's model of one core: its arithmetic speed, and its memory bandwidth in tensor elements.
_FLOPS_PER_SECOND, _ELEMENTS_PER_SECOND = 5e10, 1e9
_TIMING_RUNS = 5


def split_into_blocks(module: nn.Module, prefix: str = "") -> dict[str, nn.Module]:
    """Return the blocks of `module` by name, in order. They share its tensors.

    Nested nn.Sequentials are flattened, with `prefix` as the path so far. Any other top-level module is traced with
    torch.fx, which raises BadSetting if it fails.
    """
    if type(module) is not nn.Sequential:
        return {prefix: module} if prefix else _trace_blocks(module)
    children = {f"{prefix}.{name}".lstrip("."): child for name, child in module._modules.items() if child is not None}
    return {name: block for path, child in children.items() for name, block in split_into_blocks(child, path).items()}


def get_validated_blocks(module: nn.Module, is_training: bool) -> dict[str, nn.Module]:
    """Return the blocks for that mode. Raise BadSetting if the modes differ in block count, as cuts apply to both."""
    eval_blocks, train_blocks = split_into_blocks(module.eval()), split_into_blocks(module.train())
    if len(eval_blocks) != len(train_blocks):
        raise BadSetting(
            "model",
            f"the module has {len(train_blocks)} blocks in training mode, but {len(eval_blocks)} in evaluation mode. "
            "Return a list of blocks.",
        )
    return train_blocks if is_training else eval_blocks


def _trace_blocks(module: nn.Module) -> dict[str, nn.Module]:
    """End a block at each graph node whose result is the only live value, which keeps residual blocks intact."""
    with wrap_user_errors("model", "torch.fx cannot trace the module", "Return a list of blocks, or an nn.Sequential."):
        traced = fx.symbolic_trace(module)
    names: list[str] = []
    block_indices, live_nodes = {}, set[fx.Node]()
    for node in traced.graph.nodes:
        block_indices[node] = len(names)
        live_nodes = {value for value in (*live_nodes, node) if any(user not in block_indices for user in value.users)}
        if live_nodes == {node} and node.op not in ("placeholder", "get_attr"):
            names.append(node.target if node.op == "call_module" and node.target not in names else node.name)
    partitioned = split_module(traced, module, lambda node: min(block_indices[node], len(names) - 1))
    return {name: getattr(partitioned, f"submod_{index}") for index, name in enumerate(names)}


def profile_blocks(
    blocks: dict[str, nn.Module], inputs: Tensor, is_training: bool, timer: Callable[[], float] | None
) -> list[BlockProfile]:
    """Run copies of `blocks` in sequence on `inputs`, and return each block's time and sizes.

    The time includes the backward pass if `is_training`. It is measured with the wall clock `timer`. If that is None,
    it is estimated from operation counts, so that simulated runs are reproducible.
    """
    profiles = []
    for name, block in copy.deepcopy(blocks).items():
        run = partial(_run_block, block.eval(), inputs, is_training)
        if not isinstance(outputs := run(), Tensor):
            raise BadSetting(
                "model",
                f"block '{name}' returned a {type(outputs).__name__}; expected a single tensor. "
                "Merge it with the next block.",
            )
        seconds = _measure_seconds(run, timer) if timer else _estimate_seconds(run, inputs.numel() + outputs.numel())
        weight_bytes = sum(tensor.nbytes for tensor in (*block.parameters(), *block.buffers()))
        profiles.append(BlockProfile(name, seconds, weight_bytes, outputs.nbytes))
        inputs = outputs.detach()
    return profiles


def _run_block(block: nn.Module, inputs: Tensor, is_training: bool) -> Any:
    with torch.set_grad_enabled(is_training):
        # The second clone is not a leaf, so the block may modify it in place.
        outputs = block(inputs.clone().requires_grad_(is_training and inputs.is_floating_point()).clone())
        if getattr(outputs, "requires_grad", False):
            outputs.backward(outputs.detach())
    return outputs


def _measure_seconds(run: Callable[[], Any], timer: Callable[[], float]) -> float:
    return statistics.median(timeit.repeat(run, timer=timer, repeat=_TIMING_RUNS, number=1))


def _estimate_seconds(run: Callable[[], Any], element_count: int) -> float:
    with FlopCounterMode(display=False) as counter:
        run()
    return counter.get_total_flops() / _FLOPS_PER_SECOND + element_count / _ELEMENTS_PER_SECOND
