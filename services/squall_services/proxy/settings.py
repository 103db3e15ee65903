"""The experiment's `network` section: the impairments of the emulated links."""

from abc import abstractmethod
from typing import TYPE_CHECKING, Annotated, Any, Literal, Self

from pydantic import BeforeValidator, Field, PlainSerializer, PlainValidator, field_serializer, model_validator

from squall_core.config.settings import ComponentSettings, Settings, build_component_validators
from squall_core.config.units import RATE, Count, Duration, DurationRange, Probability, Seconds, Size
from squall_core.errors import BadSetting, prefix_error_key
from squall_core.graphs import MAX_EDGES, Edge, Graph
from squall_core.node.names import PROXIES, SERVER, SERVER_INDEX
from squall_core.wireless.fading import RadioSettings

if TYPE_CHECKING:
    from squall_services.proxy.impairments import Impairment, Route

# docs/networks.md gives the sources of these values.
PRESETS = {
    "lan": {"delay": "0.25ms", "rate": "1Gbit/s"},
    "wifi": {"delay": "1ms", "rate": "15Mbit/s"},
    "lte": {"delay": "35ms", "rate": "12Mbit/s"},
    "satellite": {"delay": "239.6ms..279ms"},
}
FADING = "fading"


def _parse_rate(raw_value: Any) -> float | str:
    """Return a rate in bits per second, or FADING."""
    if str(raw_value).strip().lower() == FADING:
        return FADING
    if not (rate := RATE.parse(raw_value)):
        raise ValueError("got 0; expected a positive rate. For a link that drops everything, set `loss: 100%`.")
    return rate


def _parse_endpoint(raw_value: Any) -> int:
    text = str(raw_value).strip().lower()
    if text != SERVER and not text.isdecimal():
        raise ValueError(f"got {str(raw_value)[:40]!r}; expected an agent index or '{SERVER}'.")
    return SERVER_INDEX if text == SERVER else int(text)


Rate = Annotated[
    float | str,
    PlainValidator(_parse_rate, json_schema_input_type=Annotated[str, RATE.json_schema] | Literal["fading"]),
    PlainSerializer(lambda rate: rate if rate == FADING else RATE.format(rate)),
]
Endpoint = Annotated[
    int,
    PlainValidator(_parse_endpoint, json_schema_input_type=int | Literal["server"]),
    PlainSerializer(lambda index: SERVER if index == SERVER_INDEX else index),
]


class BurstLossSettings(Settings):
    """Gilbert-Elliott burst loss. Set either `length`, or `enter` and `leave` with `loss` as the good state's loss."""

    length: float | None = Field(None, ge=1, le=1e6)
    """The mean number of consecutive messages lost in a burst. `loss` is then the overall loss rate."""
    enter: Probability | None = None
    """The probability, per message, of a transition from the good state to the bad state."""
    leave: Probability | None = None
    """The probability, per message, of a transition from the bad state to the good state."""
    bad_loss: Probability = "100%"  # type: ignore[assignment]
    """With `enter` and `leave`, the probability that a message is lost in the bad state."""

    @model_validator(mode="after")
    def _validate_parameterization(self) -> Self:
        keys = [key for key in ("length", "enter", "leave") if getattr(self, key) is not None]
        if keys not in (["length"], ["enter", "leave"]):
            raise BadSetting("", f"expected either `length`, or both `enter` and `leave`; got {keys}.")
        return self


class LinkFaultSettings(ComponentSettings):
    """Base class of a custom link impairment, which is applied after the built-in ones."""

    @abstractmethod
    def build(self, route: "Route") -> "Impairment | None":
        """Return the impairment for one directed link, or None to leave that link unchanged.

        The impairment maps `(now, size)`, in seconds and bytes, to the times at which the message continues: none to
        drop it, a later one to delay it, or two to duplicate it. `now` can decrease from one call to the next.
        """


class LinkSettings(Settings):
    preset: Literal["lan", "wifi", "lte", "satellite"] | None = None
    """Sets `delay` and `rate` to typical values for this type of link, unless they are set explicitly."""
    delay: DurationRange = "0s"  # type: ignore[assignment]
    """The one-way latency. With a range, it is sampled uniformly for each message."""
    jitter: Seconds = "0s"  # type: ignore[assignment]
    """The standard deviation of a zero-mean random time that is added to `delay`."""
    distribution: Literal["normal", "uniform", "exponential", "lognormal", "pareto"] = "normal"
    """The probability distribution of `jitter`."""
    loss: Probability = 0.0
    """The probability that a message is lost."""
    burst: (
        Annotated[
            BurstLossSettings,
            BeforeValidator(lambda value: {"length": value} if isinstance(value, int | float) else value),
        ]
        | None
    ) = None
    """Makes losses occur in bursts. A plain number is short for `length`."""
    duplicate: Probability = 0.0
    """The probability that a message is delivered twice."""
    reorder: Probability = 0.0
    """The probability that a message is delayed by `reorder_by`, so that later messages overtake it."""
    reorder_by: Duration = "20ms"  # type: ignore[assignment]
    """The additional delay of a reordered message."""
    rate: Rate | None = None
    """The link's bit rate, or `fading` for the Shannon capacity of the `radio` channel. By default, it is unlimited."""
    trace: str | None = None
    """The path of a Mahimahi bandwidth trace, which replaces `rate`."""
    queue: Size = "256kB"  # type: ignore[assignment]
    """With `rate` or `trace`, the size of the send queue. Messages are dropped while it is full."""
    radio: RadioSettings | None = None
    """Models the link as a wireless channel with path loss and Rayleigh fading."""
    faults: Annotated[
        list[Annotated[LinkFaultSettings, *build_component_validators(LinkFaultSettings, {})]],
        BeforeValidator(lambda value: value if isinstance(value, list) else [value] if value else []),
    ] = Field([], max_length=32)
    """Custom link faults, each as module:attribute or as a section with such a `kind`."""

    @model_validator(mode="after")
    def _apply_preset(self) -> Self:
        if self.rate and self.trace:
            raise BadSetting("trace", "`trace` and `rate` are mutually exclusive. Remove one of them.")
        if self.preset:
            preset = LinkSettings.model_validate(PRESETS[self.preset])
            for key in preset.model_fields_set - self.model_fields_set - ({"rate"} if self.trace else set()):
                object.__setattr__(self, key, getattr(preset, key))
                self.model_fields_set.add(key)
        return self

    @property
    def is_impaired(self) -> bool:
        probabilities = self.loss, self.burst, self.duplicate, self.reorder
        return any((self.delay.high, self.jitter, *probabilities, self.rate, self.trace, self.radio, self.faults))

    def validate_merged(self) -> None:
        """Raise BadSetting if keys conflict. Call it on a complete link, since an override alone may lack keys."""
        if self.burst and (length := self.burst.length):
            if not self.loss:
                raise BadSetting("burst", f"length={length:g} requires a nonzero loss rate. Add `loss`.")
            if length / (length + 1) < self.loss < 1:
                raise BadSetting(
                    "burst",
                    f"length={length:g} is too short for loss={self.loss:g}; "
                    f"expected at least {self.loss / (1 - self.loss):.3g}.",
                )
        if self.rate == FADING and self.radio is None:
            raise BadSetting("rate", f"'{FADING}' requires a radio channel. Add `radio: {{}}`.")


class LinkOverride(LinkSettings):
    """Settings that apply only to the links that match `from` and `to`."""

    sender: Endpoint | None = Field(None, alias="from")
    """The sender: an agent index or `server`. By default, any node matches."""
    receiver: Endpoint | None = Field(None, alias="to")
    """The receiver: an agent index or `server`. By default, any node matches."""

    @model_validator(mode="before")
    @classmethod
    def _remove_nulls(cls, section: Any) -> Any:
        return (
            {key: value for key, value in section.items() if value is not None}
            if isinstance(section, dict)
            else section
        )

    def find_matching_edges(self, graph: Graph) -> list[Edge]:
        nodes = range(SERVER_INDEX if graph.has_server else 0, graph.agents)
        return [
            (sender, receiver)
            for sender in (nodes if self.sender is None else [self.sender])
            if sender in nodes
            for receiver in graph.out_neighbours[sender]
            if self.receiver in (None, receiver)
        ]

    def merge_into(self, link: LinkSettings) -> LinkSettings:
        """Return a copy of `link` with the keys that this override sets.

        Either of `rate` and `trace` replaces both, `radio` is merged key by key, and `loss: 0` also clears `burst`.
        """
        updates: dict[str, Any] = {"rate": None, "trace": None} if self.rate or self.trace else {}
        updates |= {key: getattr(self, key) for key in self.model_fields_set - {"sender", "receiver"}}
        if self.radio and link.radio:
            updates["radio"] = link.radio.model_copy(
                update={key: getattr(self.radio, key) for key in self.radio.model_fields_set}
            )
        if updates.get("loss") == 0 and not self.burst:
            updates["burst"] = None
        merged = link.model_copy(update=updates)
        merged.validate_merged()
        return merged


class NetworkSettings(LinkSettings):
    links: list[LinkOverride] = Field([], max_length=MAX_EDGES)
    """Overrides for the links that match `from` and `to`. Later entries take precedence."""
    proxy: bool | None = None
    """Whether messages pass through a proxy node, which emulates the links. By default, only if a link is impaired."""
    proxies: Count = Field(1, le=len(PROXIES))
    """The number of proxy nodes among which the links are divided."""

    @model_validator(mode="before")
    @classmethod
    def _expand_preset_name(cls, section: Any) -> Any:
        return {"preset": section} if isinstance(section, str) else section

    @field_serializer("links")
    def _serialize_links(self, links: list[LinkOverride]) -> list[dict[str, Any]]:
        """Omit the unset keys, whose defaults would override the network's values when they are loaded again."""
        return [link.model_dump(mode="json", exclude_unset=True) for link in links]

    def resolve_links(self, graph: Graph) -> dict[Edge, LinkSettings]:
        """Return the settings of each edge of `graph`, with the overrides applied. May raise BadSetting."""
        self.validate_merged()
        links: dict[Edge, LinkSettings] = dict.fromkeys(graph.edges, self)
        for index, override in enumerate(self.links):
            with prefix_error_key(f"links.{index}"):
                edges = override.find_matching_edges(graph)
                if graph.edges and not edges:
                    raise BadSetting("", "matches no link of the graph. Check `from` and `to`: links are directed.")
                links |= {edge: override.merge_into(links[edge]) for edge in edges}
        return links

    def files(self) -> dict[str, str]:
        """Return the paths of the bandwidth traces, by their dotted key within this section."""
        sections = {"": self} | {f"links.{index}.": link for index, link in enumerate(self.links)}
        return {f"{prefix}trace": link.trace for prefix, link in sections.items() if link.trace}
