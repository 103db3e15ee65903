from google.protobuf.internal import containers as _containers
from google.protobuf.internal import enum_type_wrapper as _enum_type_wrapper
from google.protobuf import descriptor as _descriptor
from google.protobuf import message as _message
from typing import ClassVar as _ClassVar, Iterable as _Iterable, Mapping as _Mapping, Optional as _Optional, Union as _Union

DESCRIPTOR: _descriptor.FileDescriptor

class Status(int, metaclass=_enum_type_wrapper.EnumTypeWrapper):
    __slots__ = ()
    RUNNING: _ClassVar[Status]
    FINISHED: _ClassVar[Status]
    INTERRUPTED: _ClassVar[Status]
    FAILED: _ClassVar[Status]
RUNNING: Status
FINISHED: Status
INTERRUPTED: Status
FAILED: Status

class Frame(_message.Message):
    __slots__ = ("handshake_request", "handshake_response", "envelopes", "chunked_header", "chunk", "close", "may_reconnect")
    HANDSHAKE_REQUEST_FIELD_NUMBER: _ClassVar[int]
    HANDSHAKE_RESPONSE_FIELD_NUMBER: _ClassVar[int]
    ENVELOPES_FIELD_NUMBER: _ClassVar[int]
    CHUNKED_HEADER_FIELD_NUMBER: _ClassVar[int]
    CHUNK_FIELD_NUMBER: _ClassVar[int]
    CLOSE_FIELD_NUMBER: _ClassVar[int]
    MAY_RECONNECT_FIELD_NUMBER: _ClassVar[int]
    handshake_request: HandshakeRequest
    handshake_response: HandshakeResponse
    envelopes: _containers.RepeatedCompositeFieldContainer[Envelope]
    chunked_header: ChunkedMessageHeader
    chunk: bytes
    close: bool
    may_reconnect: bool
    def __init__(self, handshake_request: _Optional[_Union[HandshakeRequest, _Mapping]] = ..., handshake_response: _Optional[_Union[HandshakeResponse, _Mapping]] = ..., envelopes: _Optional[_Iterable[_Union[Envelope, _Mapping]]] = ..., chunked_header: _Optional[_Union[ChunkedMessageHeader, _Mapping]] = ..., chunk: _Optional[bytes] = ..., close: bool = ..., may_reconnect: bool = ...) -> None: ...

class ChunkedMessageHeader(_message.Message):
    __slots__ = ("payload_bytes", "envelope_bytes")
    PAYLOAD_BYTES_FIELD_NUMBER: _ClassVar[int]
    ENVELOPE_BYTES_FIELD_NUMBER: _ClassVar[int]
    payload_bytes: int
    envelope_bytes: int
    def __init__(self, payload_bytes: _Optional[int] = ..., envelope_bytes: _Optional[int] = ...) -> None: ...

class HandshakeRequest(_message.Message):
    __slots__ = ("instance_id", "config_fingerprint", "clock_seconds", "dataset_statistics", "run_id", "discovery_only", "listen_address")
    class ConfigFingerprintEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: str
        value: str
        def __init__(self, key: _Optional[str] = ..., value: _Optional[str] = ...) -> None: ...
    INSTANCE_ID_FIELD_NUMBER: _ClassVar[int]
    CONFIG_FINGERPRINT_FIELD_NUMBER: _ClassVar[int]
    CLOCK_SECONDS_FIELD_NUMBER: _ClassVar[int]
    DATASET_STATISTICS_FIELD_NUMBER: _ClassVar[int]
    RUN_ID_FIELD_NUMBER: _ClassVar[int]
    DISCOVERY_ONLY_FIELD_NUMBER: _ClassVar[int]
    LISTEN_ADDRESS_FIELD_NUMBER: _ClassVar[int]
    instance_id: str
    config_fingerprint: _containers.ScalarMap[str, str]
    clock_seconds: float
    dataset_statistics: bytes
    run_id: str
    discovery_only: bool
    listen_address: str
    def __init__(self, instance_id: _Optional[str] = ..., config_fingerprint: _Optional[_Mapping[str, str]] = ..., clock_seconds: _Optional[float] = ..., dataset_statistics: _Optional[bytes] = ..., run_id: _Optional[str] = ..., discovery_only: bool = ..., listen_address: _Optional[str] = ...) -> None: ...

class HandshakeResponse(_message.Message):
    __slots__ = ("clock_seconds", "restore_checkpoint", "shared_metadata", "run_id", "experiment_yaml")
    CLOCK_SECONDS_FIELD_NUMBER: _ClassVar[int]
    RESTORE_CHECKPOINT_FIELD_NUMBER: _ClassVar[int]
    SHARED_METADATA_FIELD_NUMBER: _ClassVar[int]
    RUN_ID_FIELD_NUMBER: _ClassVar[int]
    EXPERIMENT_YAML_FIELD_NUMBER: _ClassVar[int]
    clock_seconds: float
    restore_checkpoint: bool
    shared_metadata: bytes
    run_id: str
    experiment_yaml: str
    def __init__(self, clock_seconds: _Optional[float] = ..., restore_checkpoint: bool = ..., shared_metadata: _Optional[bytes] = ..., run_id: _Optional[str] = ..., experiment_yaml: _Optional[str] = ...) -> None: ...

class AddressUpdate(_message.Message):
    __slots__ = ("by_node",)
    class ByNodeEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: str
        value: str
        def __init__(self, key: _Optional[str] = ..., value: _Optional[str] = ...) -> None: ...
    BY_NODE_FIELD_NUMBER: _ClassVar[int]
    by_node: _containers.ScalarMap[str, str]
    def __init__(self, by_node: _Optional[_Mapping[str, str]] = ...) -> None: ...

class Envelope(_message.Message):
    __slots__ = ("sender", "receiver", "share", "step", "action", "status_report", "checkpoint", "stop_request", "reliable_packet", "pilot_request", "pilot", "transmitted_signal", "received_signal", "transition_batch", "address_update", "payload")
    SENDER_FIELD_NUMBER: _ClassVar[int]
    RECEIVER_FIELD_NUMBER: _ClassVar[int]
    SHARE_FIELD_NUMBER: _ClassVar[int]
    STEP_FIELD_NUMBER: _ClassVar[int]
    ACTION_FIELD_NUMBER: _ClassVar[int]
    STATUS_REPORT_FIELD_NUMBER: _ClassVar[int]
    CHECKPOINT_FIELD_NUMBER: _ClassVar[int]
    STOP_REQUEST_FIELD_NUMBER: _ClassVar[int]
    RELIABLE_PACKET_FIELD_NUMBER: _ClassVar[int]
    PILOT_REQUEST_FIELD_NUMBER: _ClassVar[int]
    PILOT_FIELD_NUMBER: _ClassVar[int]
    TRANSMITTED_SIGNAL_FIELD_NUMBER: _ClassVar[int]
    RECEIVED_SIGNAL_FIELD_NUMBER: _ClassVar[int]
    TRANSITION_BATCH_FIELD_NUMBER: _ClassVar[int]
    ADDRESS_UPDATE_FIELD_NUMBER: _ClassVar[int]
    PAYLOAD_FIELD_NUMBER: _ClassVar[int]
    sender: str
    receiver: str
    share: Share
    step: Step
    action: Action
    status_report: StatusReport
    checkpoint: Checkpoint
    stop_request: StopRequest
    reliable_packet: ReliablePacket
    pilot_request: PilotRequest
    pilot: Pilot
    transmitted_signal: TransmittedSignal
    received_signal: ReceivedSignal
    transition_batch: TransitionBatch
    address_update: AddressUpdate
    payload: bytes
    def __init__(self, sender: _Optional[str] = ..., receiver: _Optional[str] = ..., share: _Optional[_Union[Share, _Mapping]] = ..., step: _Optional[_Union[Step, _Mapping]] = ..., action: _Optional[_Union[Action, _Mapping]] = ..., status_report: _Optional[_Union[StatusReport, _Mapping]] = ..., checkpoint: _Optional[_Union[Checkpoint, _Mapping]] = ..., stop_request: _Optional[_Union[StopRequest, _Mapping]] = ..., reliable_packet: _Optional[_Union[ReliablePacket, _Mapping]] = ..., pilot_request: _Optional[_Union[PilotRequest, _Mapping]] = ..., pilot: _Optional[_Union[Pilot, _Mapping]] = ..., transmitted_signal: _Optional[_Union[TransmittedSignal, _Mapping]] = ..., received_signal: _Optional[_Union[ReceivedSignal, _Mapping]] = ..., transition_batch: _Optional[_Union[TransitionBatch, _Mapping]] = ..., address_update: _Optional[_Union[AddressUpdate, _Mapping]] = ..., payload: _Optional[bytes] = ...) -> None: ...

class Share(_message.Message):
    __slots__ = ("sequence", "epoch")
    SEQUENCE_FIELD_NUMBER: _ClassVar[int]
    EPOCH_FIELD_NUMBER: _ClassVar[int]
    sequence: int
    epoch: bytes
    def __init__(self, sequence: _Optional[int] = ..., epoch: _Optional[bytes] = ...) -> None: ...

class MembershipView(_message.Message):
    __slots__ = ("generation", "suspicions")
    GENERATION_FIELD_NUMBER: _ClassVar[int]
    SUSPICIONS_FIELD_NUMBER: _ClassVar[int]
    generation: int
    suspicions: _containers.RepeatedCompositeFieldContainer[SuspicionList]
    def __init__(self, generation: _Optional[int] = ..., suspicions: _Optional[_Iterable[_Union[SuspicionList, _Mapping]]] = ...) -> None: ...

class SuspicionList(_message.Message):
    __slots__ = ("agent", "version", "suspected_neighbors")
    AGENT_FIELD_NUMBER: _ClassVar[int]
    VERSION_FIELD_NUMBER: _ClassVar[int]
    SUSPECTED_NEIGHBORS_FIELD_NUMBER: _ClassVar[int]
    agent: int
    version: int
    suspected_neighbors: _containers.RepeatedScalarFieldContainer[int]
    def __init__(self, agent: _Optional[int] = ..., version: _Optional[int] = ..., suspected_neighbors: _Optional[_Iterable[int]] = ...) -> None: ...

class ReliablePacket(_message.Message):
    __slots__ = ("sequence", "ack_sequence", "sent_at", "echo_timestamp", "ping", "stream_id", "train_request", "client_update", "grant", "resend_request", "micro_batch")
    SEQUENCE_FIELD_NUMBER: _ClassVar[int]
    ACK_SEQUENCE_FIELD_NUMBER: _ClassVar[int]
    SENT_AT_FIELD_NUMBER: _ClassVar[int]
    ECHO_TIMESTAMP_FIELD_NUMBER: _ClassVar[int]
    PING_FIELD_NUMBER: _ClassVar[int]
    STREAM_ID_FIELD_NUMBER: _ClassVar[int]
    TRAIN_REQUEST_FIELD_NUMBER: _ClassVar[int]
    CLIENT_UPDATE_FIELD_NUMBER: _ClassVar[int]
    GRANT_FIELD_NUMBER: _ClassVar[int]
    RESEND_REQUEST_FIELD_NUMBER: _ClassVar[int]
    MICRO_BATCH_FIELD_NUMBER: _ClassVar[int]
    sequence: int
    ack_sequence: int
    sent_at: float
    echo_timestamp: float
    ping: bool
    stream_id: int
    train_request: TrainRequest
    client_update: ClientUpdate
    grant: TransmitGrant
    resend_request: bool
    micro_batch: MicroBatch
    def __init__(self, sequence: _Optional[int] = ..., ack_sequence: _Optional[int] = ..., sent_at: _Optional[float] = ..., echo_timestamp: _Optional[float] = ..., ping: bool = ..., stream_id: _Optional[int] = ..., train_request: _Optional[_Union[TrainRequest, _Mapping]] = ..., client_update: _Optional[_Union[ClientUpdate, _Mapping]] = ..., grant: _Optional[_Union[TransmitGrant, _Mapping]] = ..., resend_request: bool = ..., micro_batch: _Optional[_Union[MicroBatch, _Mapping]] = ...) -> None: ...

class TrainRequest(_message.Message):
    __slots__ = ("round", "request_id", "buffers", "is_final", "is_retry", "local_steps", "is_sparse", "accepted_step_count")
    ROUND_FIELD_NUMBER: _ClassVar[int]
    REQUEST_ID_FIELD_NUMBER: _ClassVar[int]
    BUFFERS_FIELD_NUMBER: _ClassVar[int]
    IS_FINAL_FIELD_NUMBER: _ClassVar[int]
    IS_RETRY_FIELD_NUMBER: _ClassVar[int]
    LOCAL_STEPS_FIELD_NUMBER: _ClassVar[int]
    IS_SPARSE_FIELD_NUMBER: _ClassVar[int]
    ACCEPTED_STEP_COUNT_FIELD_NUMBER: _ClassVar[int]
    round: int
    request_id: int
    buffers: bytes
    is_final: bool
    is_retry: bool
    local_steps: int
    is_sparse: bool
    accepted_step_count: int
    def __init__(self, round: _Optional[int] = ..., request_id: _Optional[int] = ..., buffers: _Optional[bytes] = ..., is_final: bool = ..., is_retry: bool = ..., local_steps: _Optional[int] = ..., is_sparse: bool = ..., accepted_step_count: _Optional[int] = ...) -> None: ...

class ClientUpdate(_message.Message):
    __slots__ = ("request_id", "sample_weight", "total_step_count", "buffer_delta", "segment_powers", "all_symbols_truncated", "estimates", "needs_full_model")
    REQUEST_ID_FIELD_NUMBER: _ClassVar[int]
    SAMPLE_WEIGHT_FIELD_NUMBER: _ClassVar[int]
    TOTAL_STEP_COUNT_FIELD_NUMBER: _ClassVar[int]
    BUFFER_DELTA_FIELD_NUMBER: _ClassVar[int]
    SEGMENT_POWERS_FIELD_NUMBER: _ClassVar[int]
    ALL_SYMBOLS_TRUNCATED_FIELD_NUMBER: _ClassVar[int]
    ESTIMATES_FIELD_NUMBER: _ClassVar[int]
    NEEDS_FULL_MODEL_FIELD_NUMBER: _ClassVar[int]
    request_id: int
    sample_weight: float
    total_step_count: int
    buffer_delta: bytes
    segment_powers: _containers.RepeatedScalarFieldContainer[float]
    all_symbols_truncated: bool
    estimates: SmoothnessEstimates
    needs_full_model: bool
    def __init__(self, request_id: _Optional[int] = ..., sample_weight: _Optional[float] = ..., total_step_count: _Optional[int] = ..., buffer_delta: _Optional[bytes] = ..., segment_powers: _Optional[_Iterable[float]] = ..., all_symbols_truncated: bool = ..., estimates: _Optional[_Union[SmoothnessEstimates, _Mapping]] = ..., needs_full_model: bool = ...) -> None: ...

class SmoothnessEstimates(_message.Message):
    __slots__ = ("loss", "lipschitz", "smoothness", "learning_rate", "seconds_per_step", "single_step_learning_rate")
    LOSS_FIELD_NUMBER: _ClassVar[int]
    LIPSCHITZ_FIELD_NUMBER: _ClassVar[int]
    SMOOTHNESS_FIELD_NUMBER: _ClassVar[int]
    LEARNING_RATE_FIELD_NUMBER: _ClassVar[int]
    SECONDS_PER_STEP_FIELD_NUMBER: _ClassVar[int]
    SINGLE_STEP_LEARNING_RATE_FIELD_NUMBER: _ClassVar[int]
    loss: float
    lipschitz: float
    smoothness: float
    learning_rate: float
    seconds_per_step: float
    single_step_learning_rate: float
    def __init__(self, loss: _Optional[float] = ..., lipschitz: _Optional[float] = ..., smoothness: _Optional[float] = ..., learning_rate: _Optional[float] = ..., seconds_per_step: _Optional[float] = ..., single_step_learning_rate: _Optional[float] = ...) -> None: ...

class MicroBatch(_message.Message):
    __slots__ = ("phase", "batch_id", "micro_batch_count", "sample_fraction")
    class Phase(int, metaclass=_enum_type_wrapper.EnumTypeWrapper):
        __slots__ = ()
        INFERENCE: _ClassVar[MicroBatch.Phase]
        TRAIN: _ClassVar[MicroBatch.Phase]
        AVERAGE: _ClassVar[MicroBatch.Phase]
    INFERENCE: MicroBatch.Phase
    TRAIN: MicroBatch.Phase
    AVERAGE: MicroBatch.Phase
    PHASE_FIELD_NUMBER: _ClassVar[int]
    BATCH_ID_FIELD_NUMBER: _ClassVar[int]
    MICRO_BATCH_COUNT_FIELD_NUMBER: _ClassVar[int]
    SAMPLE_FRACTION_FIELD_NUMBER: _ClassVar[int]
    phase: MicroBatch.Phase
    batch_id: int
    micro_batch_count: int
    sample_fraction: float
    def __init__(self, phase: _Optional[_Union[MicroBatch.Phase, str]] = ..., batch_id: _Optional[int] = ..., micro_batch_count: _Optional[int] = ..., sample_fraction: _Optional[float] = ...) -> None: ...

class TransmitGrant(_message.Message):
    __slots__ = ("slot", "scales", "aggregation_weight", "sender_count", "superposed", "issued_at", "group")
    SLOT_FIELD_NUMBER: _ClassVar[int]
    SCALES_FIELD_NUMBER: _ClassVar[int]
    AGGREGATION_WEIGHT_FIELD_NUMBER: _ClassVar[int]
    SENDER_COUNT_FIELD_NUMBER: _ClassVar[int]
    SUPERPOSED_FIELD_NUMBER: _ClassVar[int]
    ISSUED_AT_FIELD_NUMBER: _ClassVar[int]
    GROUP_FIELD_NUMBER: _ClassVar[int]
    slot: int
    scales: _containers.RepeatedScalarFieldContainer[float]
    aggregation_weight: float
    sender_count: int
    superposed: bool
    issued_at: float
    group: int
    def __init__(self, slot: _Optional[int] = ..., scales: _Optional[_Iterable[float]] = ..., aggregation_weight: _Optional[float] = ..., sender_count: _Optional[int] = ..., superposed: bool = ..., issued_at: _Optional[float] = ..., group: _Optional[int] = ...) -> None: ...

class TransitionBatch(_message.Message):
    __slots__ = ()
    def __init__(self) -> None: ...

class PilotRequest(_message.Message):
    __slots__ = ("slot", "symbol_count")
    SLOT_FIELD_NUMBER: _ClassVar[int]
    SYMBOL_COUNT_FIELD_NUMBER: _ClassVar[int]
    slot: int
    symbol_count: int
    def __init__(self, slot: _Optional[int] = ..., symbol_count: _Optional[int] = ...) -> None: ...

class Pilot(_message.Message):
    __slots__ = ("slot", "mean_gain")
    SLOT_FIELD_NUMBER: _ClassVar[int]
    MEAN_GAIN_FIELD_NUMBER: _ClassVar[int]
    slot: int
    mean_gain: float
    def __init__(self, slot: _Optional[int] = ..., mean_gain: _Optional[float] = ...) -> None: ...

class TransmittedSignal(_message.Message):
    __slots__ = ("grant", "segment_sizes")
    GRANT_FIELD_NUMBER: _ClassVar[int]
    SEGMENT_SIZES_FIELD_NUMBER: _ClassVar[int]
    grant: TransmitGrant
    segment_sizes: _containers.RepeatedScalarFieldContainer[int]
    def __init__(self, grant: _Optional[_Union[TransmitGrant, _Mapping]] = ..., segment_sizes: _Optional[_Iterable[int]] = ...) -> None: ...

class ReceivedSignal(_message.Message):
    __slots__ = ("slot", "agent", "group")
    SLOT_FIELD_NUMBER: _ClassVar[int]
    AGENT_FIELD_NUMBER: _ClassVar[int]
    GROUP_FIELD_NUMBER: _ClassVar[int]
    slot: int
    agent: str
    group: int
    def __init__(self, slot: _Optional[int] = ..., agent: _Optional[str] = ..., group: _Optional[int] = ...) -> None: ...

class Step(_message.Message):
    __slots__ = ("tick", "observation", "allowed", "state", "actions", "reward", "terminated", "ended", "final_state", "rewards", "strategies", "present", "retired", "final_observation")
    TICK_FIELD_NUMBER: _ClassVar[int]
    OBSERVATION_FIELD_NUMBER: _ClassVar[int]
    ALLOWED_FIELD_NUMBER: _ClassVar[int]
    STATE_FIELD_NUMBER: _ClassVar[int]
    ACTIONS_FIELD_NUMBER: _ClassVar[int]
    REWARD_FIELD_NUMBER: _ClassVar[int]
    TERMINATED_FIELD_NUMBER: _ClassVar[int]
    ENDED_FIELD_NUMBER: _ClassVar[int]
    FINAL_STATE_FIELD_NUMBER: _ClassVar[int]
    REWARDS_FIELD_NUMBER: _ClassVar[int]
    STRATEGIES_FIELD_NUMBER: _ClassVar[int]
    PRESENT_FIELD_NUMBER: _ClassVar[int]
    RETIRED_FIELD_NUMBER: _ClassVar[int]
    FINAL_OBSERVATION_FIELD_NUMBER: _ClassVar[int]
    tick: int
    observation: bytes
    allowed: bytes
    state: bytes
    actions: bytes
    reward: bytes
    terminated: bytes
    ended: bytes
    final_state: bytes
    rewards: bytes
    strategies: bytes
    present: bytes
    retired: bytes
    final_observation: bytes
    def __init__(self, tick: _Optional[int] = ..., observation: _Optional[bytes] = ..., allowed: _Optional[bytes] = ..., state: _Optional[bytes] = ..., actions: _Optional[bytes] = ..., reward: _Optional[bytes] = ..., terminated: _Optional[bytes] = ..., ended: _Optional[bytes] = ..., final_state: _Optional[bytes] = ..., rewards: _Optional[bytes] = ..., strategies: _Optional[bytes] = ..., present: _Optional[bytes] = ..., retired: _Optional[bytes] = ..., final_observation: _Optional[bytes] = ...) -> None: ...

class Action(_message.Message):
    __slots__ = ("tick", "actions", "strategy")
    TICK_FIELD_NUMBER: _ClassVar[int]
    ACTIONS_FIELD_NUMBER: _ClassVar[int]
    STRATEGY_FIELD_NUMBER: _ClassVar[int]
    tick: int
    actions: bytes
    strategy: bytes
    def __init__(self, tick: _Optional[int] = ..., actions: _Optional[bytes] = ..., strategy: _Optional[bytes] = ...) -> None: ...

class StatusReport(_message.Message):
    __slots__ = ("status", "reason", "step_count", "metrics", "arrays", "links", "log_lines")
    class MetricsEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: str
        value: float
        def __init__(self, key: _Optional[str] = ..., value: _Optional[float] = ...) -> None: ...
    class ArraysEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: str
        value: Array
        def __init__(self, key: _Optional[str] = ..., value: _Optional[_Union[Array, _Mapping]] = ...) -> None: ...
    STATUS_FIELD_NUMBER: _ClassVar[int]
    REASON_FIELD_NUMBER: _ClassVar[int]
    STEP_COUNT_FIELD_NUMBER: _ClassVar[int]
    METRICS_FIELD_NUMBER: _ClassVar[int]
    ARRAYS_FIELD_NUMBER: _ClassVar[int]
    LINKS_FIELD_NUMBER: _ClassVar[int]
    LOG_LINES_FIELD_NUMBER: _ClassVar[int]
    status: Status
    reason: str
    step_count: int
    metrics: _containers.ScalarMap[str, float]
    arrays: _containers.MessageMap[str, Array]
    links: _containers.RepeatedCompositeFieldContainer[LinkTraffic]
    log_lines: _containers.RepeatedScalarFieldContainer[str]
    def __init__(self, status: _Optional[_Union[Status, str]] = ..., reason: _Optional[str] = ..., step_count: _Optional[int] = ..., metrics: _Optional[_Mapping[str, float]] = ..., arrays: _Optional[_Mapping[str, Array]] = ..., links: _Optional[_Iterable[_Union[LinkTraffic, _Mapping]]] = ..., log_lines: _Optional[_Iterable[str]] = ...) -> None: ...

class LinkTraffic(_message.Message):
    __slots__ = ("sender", "receiver", "sent", "delivered", "dropped", "bytes", "delay_seconds", "duplicated")
    SENDER_FIELD_NUMBER: _ClassVar[int]
    RECEIVER_FIELD_NUMBER: _ClassVar[int]
    SENT_FIELD_NUMBER: _ClassVar[int]
    DELIVERED_FIELD_NUMBER: _ClassVar[int]
    DROPPED_FIELD_NUMBER: _ClassVar[int]
    BYTES_FIELD_NUMBER: _ClassVar[int]
    DELAY_SECONDS_FIELD_NUMBER: _ClassVar[int]
    DUPLICATED_FIELD_NUMBER: _ClassVar[int]
    sender: str
    receiver: str
    sent: int
    delivered: int
    dropped: int
    bytes: int
    delay_seconds: float
    duplicated: int
    def __init__(self, sender: _Optional[str] = ..., receiver: _Optional[str] = ..., sent: _Optional[int] = ..., delivered: _Optional[int] = ..., dropped: _Optional[int] = ..., bytes: _Optional[int] = ..., delay_seconds: _Optional[float] = ..., duplicated: _Optional[int] = ...) -> None: ...

class Checkpoint(_message.Message):
    __slots__ = ()
    def __init__(self) -> None: ...

class StopRequest(_message.Message):
    __slots__ = ("status",)
    STATUS_FIELD_NUMBER: _ClassVar[int]
    status: Status
    def __init__(self, status: _Optional[_Union[Status, str]] = ...) -> None: ...

class Array(_message.Message):
    __slots__ = ("dtype", "shape", "data")
    DTYPE_FIELD_NUMBER: _ClassVar[int]
    SHAPE_FIELD_NUMBER: _ClassVar[int]
    DATA_FIELD_NUMBER: _ClassVar[int]
    dtype: str
    shape: _containers.RepeatedScalarFieldContainer[int]
    data: bytes
    def __init__(self, dtype: _Optional[str] = ..., shape: _Optional[_Iterable[int]] = ..., data: _Optional[bytes] = ...) -> None: ...
