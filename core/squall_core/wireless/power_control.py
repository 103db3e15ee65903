"""The power-control interface of the analog uplink, and its default: truncated channel inversion (Xing et al.).

A slot is one joint transmission by N agents. Each has an update of D values, one per symbol, in K segments.

1. Each agent precodes its update into a signal, and reports the power of each segment to the server.
2. The server computes a scale factor for each agent and segment, within the power budgets.
3. The agents transmit their scaled signals, and the server divides what it receives by the factors.
"""

from abc import abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Annotated

import numpy as np

from squall_core.arrays import Array, Floats, NamedArrays
from squall_core.config.settings import ComponentSettings, build_component_validators
from squall_core.errors import RunError
from squall_core.wireless import over_the_air

_MAX_BUDGET_USAGE = 1 + 1e-6  # Allows for rounding errors.


@dataclass(frozen=True)
class Fading:
    """An agent's channel state information for one slot."""

    estimate: Array
    """The estimated channel coefficient h of each symbol, complex64 [D]."""
    mean_gain: float
    """The expected value of |estimate|^2."""
    threshold: float
    """The minimum |h| at which to send a symbol, from `exchange.air.silence` or `exchange.air.threshold`."""


@dataclass(frozen=True)
class Bids:
    """The power requests and constraints of the N agents that transmit in one slot."""

    agents: Sequence[int]
    """The agents' indices, [N]."""
    costs: Floats
    """The power of each agent's signal in each segment at scale 1, [N, K]. At scale a, it is a^2 times this."""
    shares: Floats
    """Each agent's weight in the mean, [N]. The weights sum to 1."""
    budgets: Floats
    """Each agent's power budget in watts, [N]."""
    noise: Floats
    """The receiver's noise power per symbol on each agent's channel, in watts, [N]."""
    sizes: Sequence[int]
    """The length of each segment, [K]."""
    superposed: bool
    """True if the server receives only the sum of the signals, and False if each has an orthogonal channel."""
    pooled: bool
    """True if the smallest of `budgets` bounds the total power of all agents."""


class PowerControl:
    """Truncated channel inversion. For another rule, override `precode`, `scales` or both.

    Each agent calls `precode` on its own instance, and the server calls `scales` on another.
    """

    def precode(self, change: Floats, fading: Fading) -> Array:
        """Return the signal u for the update `change` at scale 1, complex [D]. The server decodes Re(h u)."""
        return over_the_air.invert_channel(change, fading.estimate, fading.threshold, fading.mean_gain)

    def scales(self, bids: Bids) -> Floats:
        """Return the non-negative factors a [N, K] on the signals. The power a^2 * costs must be within the budgets.

        The server divides a superposition by one value per segment, the maximum of a / shares. An agent with a
        smaller ratio therefore gets less than its weight in the mean.
        """
        return over_the_air.compute_scales(
            bids.costs, bids.shares, bids.budgets, bids.sizes, superposed=bids.superposed, pooled=bids.pooled
        )

    def metrics(self) -> dict[str, float]:
        """Return the metrics to record for the agent or server that owns this instance."""
        return {}

    def state(self) -> NamedArrays:
        """Return the arrays to save in a checkpoint."""
        return {}

    def restore(self, state: NamedArrays) -> None:
        """Load the arrays that `state()` returned."""


class PowerControlSettings(ComponentSettings):
    """The base class of `exchange.air.power_control`."""

    @abstractmethod
    def build(self) -> PowerControl:
        """Build the instance of one agent, or of the server."""


class ChannelInversionSettings(PowerControlSettings):
    def build(self) -> PowerControl:
        return PowerControl()


POWER_CONTROLS = {"inversion": f"{__name__}:{ChannelInversionSettings.__name__}"}
"""The `module:attribute` reference of each built-in kind of power control."""
PowerControlField = Annotated[PowerControlSettings, *build_component_validators(PowerControlSettings, POWER_CONTROLS)]


def precode_and_validate(power_control: PowerControl, update: Floats, fading: Fading) -> Array:
    """Return `power_control.precode(update, fading)` as complex128. Raise RunError if it has the wrong shape."""
    signal = np.asarray(power_control.precode(update, fading))
    if signal.shape != update.shape:
        raise RunError(
            f"{type(power_control).__name__}.precode returned shape {signal.shape}; "
            f"expected {update.shape}, one complex number for each entry of `change`."
        )
    return signal.astype(np.complex128, copy=False)


def compute_validated_scales(power_control: PowerControl, bids: Bids) -> Floats:
    """Return `power_control.scales(bids)`. Raise RunError if the factors are invalid or exceed the power budget.

    Enforcing the budget keeps comparisons between rules fair.
    """
    scales, method_name = np.asarray(power_control.scales(bids), float), f"{type(power_control).__name__}.scales"
    if scales.shape != bids.costs.shape or not (np.isfinite(scales) & (scales >= 0)).all():
        raise RunError(
            f"{method_name} returned {np.array2string(scales, threshold=8)}; "
            f"expected finite, non-negative numbers in the shape of `bids.costs`, {bids.costs.shape}."
        )
    powers = np.square(scales * np.sqrt(bids.costs)).sum(1)
    budget_usage = powers.sum() / bids.budgets.min() if bids.pooled else (powers / bids.budgets).max()
    if budget_usage > _MAX_BUDGET_USAGE:
        raise RunError(
            f"{method_name} uses {budget_usage:.4g} times the power budget. "
            "Keep the sum of scales^2 * bids.costs within `bids.budgets`."
        )
    return scales
