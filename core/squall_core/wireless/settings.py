"""The settings of over-the-air aggregation, in which agents transmit their updates as uncoded analog signals."""

import math
from typing import Literal, Self

from pydantic import Field, model_validator

from squall_core.config.settings import Settings
from squall_core.config.units import Probability
from squall_core.errors import BadSetting
from squall_core.wireless.power_control import PowerControlField

_DEFAULT_SILENCE = 0.01


class OverTheAirSettings(Settings):
    """The `exchange.air` section."""

    form: Literal["superposition", "orthogonal"] = "superposition"
    """With `superposition` the server receives only the sum of all signals. With `orthogonal` it receives each agent's
    signal on a separate channel."""
    budget: Literal["per-worker", "total"] = "per-worker"
    """Whether `network.radio.power` bounds each agent's transmit power, or the total of all agents."""
    silence: Probability | None = None
    """The expected fraction of an agent's symbols that are not sent because their channel is weakest. By default, 1%
    unless `threshold` is set."""
    threshold: float | None = Field(None, ge=0, le=1e100)
    """The minimum channel amplitude at which a symbol is sent, h0 in Xing et al. It is an alternative to `silence`."""
    estimation_error: Probability = 0.0
    """The variance of an agent's channel estimation error, as a fraction of the mean channel gain."""
    power_control: PowerControlField = "inversion"  # type: ignore[assignment]
    """The rule that precodes and scales the signals: truncated channel inversion, or a plugin as `module:attribute`."""

    @model_validator(mode="after")
    def _validate_and_set_default_silence(self) -> Self:
        if self.silence is not None and self.threshold is not None:
            raise BadSetting("threshold", "`silence` and `threshold` are mutually exclusive. Remove one of them.")
        if self.estimation_error == 1:
            raise BadSetting("estimation_error", "100% leaves agents no channel estimate. Write less than 100%.")
        if self.silence is None and self.threshold is None:
            object.__setattr__(self, "silence", _DEFAULT_SILENCE)  # The model is frozen.
        return self

    def compute_threshold(self, mean_gain: float) -> float:
        """Return the minimum amplitude h0. Under Rayleigh fading, `silence` = 1 - exp(-h0^2 / `mean_gain`)."""
        if self.silence is None:
            return self.threshold or 0.0
        return math.sqrt(-math.log1p(-self.silence) * mean_gain) if self.silence < 1 else math.inf
