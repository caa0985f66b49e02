from google.protobuf.internal import containers as _containers
from google.protobuf.internal import enum_type_wrapper as _enum_type_wrapper
from google.protobuf import descriptor as _descriptor
from google.protobuf import message as _message
from typing import ClassVar as _ClassVar, Iterable as _Iterable, Mapping as _Mapping, Optional as _Optional, Union as _Union

DESCRIPTOR: _descriptor.FileDescriptor

class Dtype(int, metaclass=_enum_type_wrapper.EnumTypeWrapper):
    __slots__ = ()
    DTYPE_UNSPECIFIED: _ClassVar[Dtype]
    BOOL: _ClassVar[Dtype]
    UINT8: _ClassVar[Dtype]
    UINT16: _ClassVar[Dtype]
    UINT32: _ClassVar[Dtype]
    UINT64: _ClassVar[Dtype]
    INT8: _ClassVar[Dtype]
    INT16: _ClassVar[Dtype]
    INT32: _ClassVar[Dtype]
    INT64: _ClassVar[Dtype]
    FLOAT16: _ClassVar[Dtype]
    BFLOAT16: _ClassVar[Dtype]
    FLOAT32: _ClassVar[Dtype]
    FLOAT64: _ClassVar[Dtype]
    COMPLEX64: _ClassVar[Dtype]

class Tier(int, metaclass=_enum_type_wrapper.EnumTypeWrapper):
    __slots__ = ()
    TIER_NONE: _ClassVar[Tier]
    RAM: _ClassVar[Tier]
    SSD: _ClassVar[Tier]
    SHARED: _ClassVar[Tier]
DTYPE_UNSPECIFIED: Dtype
BOOL: Dtype
UINT8: Dtype
UINT16: Dtype
UINT32: Dtype
UINT64: Dtype
INT8: Dtype
INT16: Dtype
INT32: Dtype
INT64: Dtype
FLOAT16: Dtype
BFLOAT16: Dtype
FLOAT32: Dtype
FLOAT64: Dtype
COMPLEX64: Dtype
TIER_NONE: Tier
RAM: Tier
SSD: Tier
SHARED: Tier

class Model(_message.Message):
    __slots__ = ("id", "salt", "settings", "name", "is_name_guessed", "engine", "tokenizer")
    ID_FIELD_NUMBER: _ClassVar[int]
    SALT_FIELD_NUMBER: _ClassVar[int]
    SETTINGS_FIELD_NUMBER: _ClassVar[int]
    NAME_FIELD_NUMBER: _ClassVar[int]
    IS_NAME_GUESSED_FIELD_NUMBER: _ClassVar[int]
    ENGINE_FIELD_NUMBER: _ClassVar[int]
    TOKENIZER_FIELD_NUMBER: _ClassVar[int]
    id: str
    salt: str
    settings: str
    name: str
    is_name_guessed: bool
    engine: str
    tokenizer: str
    def __init__(self, id: _Optional[str] = ..., salt: _Optional[str] = ..., settings: _Optional[str] = ..., name: _Optional[str] = ..., is_name_guessed: bool = ..., engine: _Optional[str] = ..., tokenizer: _Optional[str] = ...) -> None: ...

class Worker(_message.Message):
    __slots__ = ("pid", "host", "program")
    PID_FIELD_NUMBER: _ClassVar[int]
    HOST_FIELD_NUMBER: _ClassVar[int]
    PROGRAM_FIELD_NUMBER: _ClassVar[int]
    pid: int
    host: str
    program: str
    def __init__(self, pid: _Optional[int] = ..., host: _Optional[str] = ..., program: _Optional[str] = ...) -> None: ...

class RowTensor(_message.Message):
    __slots__ = ("name", "dtype", "outer", "inner")
    NAME_FIELD_NUMBER: _ClassVar[int]
    DTYPE_FIELD_NUMBER: _ClassVar[int]
    OUTER_FIELD_NUMBER: _ClassVar[int]
    INNER_FIELD_NUMBER: _ClassVar[int]
    name: str
    dtype: Dtype
    outer: _containers.RepeatedScalarFieldContainer[int]
    inner: _containers.RepeatedScalarFieldContainer[int]
    def __init__(self, name: _Optional[str] = ..., dtype: _Optional[_Union[Dtype, str]] = ..., outer: _Optional[_Iterable[int]] = ..., inner: _Optional[_Iterable[int]] = ...) -> None: ...

class Layer(_message.Message):
    __slots__ = ("kind", "params", "rows", "track", "stateful", "num_children")
    class ParamsEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: str
        value: int
        def __init__(self, key: _Optional[str] = ..., value: _Optional[int] = ...) -> None: ...
    KIND_FIELD_NUMBER: _ClassVar[int]
    PARAMS_FIELD_NUMBER: _ClassVar[int]
    ROWS_FIELD_NUMBER: _ClassVar[int]
    TRACK_FIELD_NUMBER: _ClassVar[int]
    STATEFUL_FIELD_NUMBER: _ClassVar[int]
    NUM_CHILDREN_FIELD_NUMBER: _ClassVar[int]
    kind: str
    params: _containers.ScalarMap[str, int]
    rows: _containers.RepeatedCompositeFieldContainer[RowTensor]
    track: int
    stateful: bool
    num_children: int
    def __init__(self, kind: _Optional[str] = ..., params: _Optional[_Mapping[str, int]] = ..., rows: _Optional[_Iterable[_Union[RowTensor, _Mapping]]] = ..., track: _Optional[int] = ..., stateful: bool = ..., num_children: _Optional[int] = ...) -> None: ...

class Window(_message.Message):
    __slots__ = ("size", "keep")
    SIZE_FIELD_NUMBER: _ClassVar[int]
    KEEP_FIELD_NUMBER: _ClassVar[int]
    size: int
    keep: int
    def __init__(self, size: _Optional[int] = ..., keep: _Optional[int] = ...) -> None: ...

class Layout(_message.Message):
    __slots__ = ("layers", "windows", "min_length", "tenant")
    LAYERS_FIELD_NUMBER: _ClassVar[int]
    WINDOWS_FIELD_NUMBER: _ClassVar[int]
    MIN_LENGTH_FIELD_NUMBER: _ClassVar[int]
    TENANT_FIELD_NUMBER: _ClassVar[int]
    layers: _containers.RepeatedCompositeFieldContainer[Layer]
    windows: _containers.RepeatedCompositeFieldContainer[Window]
    min_length: int
    tenant: bytes
    def __init__(self, layers: _Optional[_Iterable[_Union[Layer, _Mapping]]] = ..., windows: _Optional[_Iterable[_Union[Window, _Mapping]]] = ..., min_length: _Optional[int] = ..., tenant: _Optional[bytes] = ...) -> None: ...

class StateTensor(_message.Message):
    __slots__ = ("name", "dtype", "shape")
    NAME_FIELD_NUMBER: _ClassVar[int]
    DTYPE_FIELD_NUMBER: _ClassVar[int]
    SHAPE_FIELD_NUMBER: _ClassVar[int]
    name: str
    dtype: Dtype
    shape: _containers.RepeatedScalarFieldContainer[int]
    def __init__(self, name: _Optional[str] = ..., dtype: _Optional[_Union[Dtype, str]] = ..., shape: _Optional[_Iterable[int]] = ...) -> None: ...

class LayerState(_message.Message):
    __slots__ = ("scalars", "arrays")
    class ScalarsEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: str
        value: int
        def __init__(self, key: _Optional[str] = ..., value: _Optional[int] = ...) -> None: ...
    SCALARS_FIELD_NUMBER: _ClassVar[int]
    ARRAYS_FIELD_NUMBER: _ClassVar[int]
    scalars: _containers.ScalarMap[str, int]
    arrays: _containers.RepeatedCompositeFieldContainer[StateTensor]
    def __init__(self, scalars: _Optional[_Mapping[str, int]] = ..., arrays: _Optional[_Iterable[_Union[StateTensor, _Mapping]]] = ...) -> None: ...

class Checkpoint(_message.Message):
    __slots__ = ("layers", "first_rows", "role")
    class Role(int, metaclass=_enum_type_wrapper.EnumTypeWrapper):
        __slots__ = ()
        PUT: _ClassVar[Checkpoint.Role]
        TURN: _ClassVar[Checkpoint.Role]
        REPLY: _ClassVar[Checkpoint.Role]
        BRANCH: _ClassVar[Checkpoint.Role]
        USER: _ClassVar[Checkpoint.Role]
    PUT: Checkpoint.Role
    TURN: Checkpoint.Role
    REPLY: Checkpoint.Role
    BRANCH: Checkpoint.Role
    USER: Checkpoint.Role
    LAYERS_FIELD_NUMBER: _ClassVar[int]
    FIRST_ROWS_FIELD_NUMBER: _ClassVar[int]
    ROLE_FIELD_NUMBER: _ClassVar[int]
    layers: _containers.RepeatedCompositeFieldContainer[LayerState]
    first_rows: _containers.RepeatedScalarFieldContainer[int]
    role: Checkpoint.Role
    def __init__(self, layers: _Optional[_Iterable[_Union[LayerState, _Mapping]]] = ..., first_rows: _Optional[_Iterable[int]] = ..., role: _Optional[_Union[Checkpoint.Role, str]] = ...) -> None: ...

class Part(_message.Message):
    __slots__ = ("state", "track", "start", "end", "use_start", "use_end", "size")
    STATE_FIELD_NUMBER: _ClassVar[int]
    TRACK_FIELD_NUMBER: _ClassVar[int]
    START_FIELD_NUMBER: _ClassVar[int]
    END_FIELD_NUMBER: _ClassVar[int]
    USE_START_FIELD_NUMBER: _ClassVar[int]
    USE_END_FIELD_NUMBER: _ClassVar[int]
    SIZE_FIELD_NUMBER: _ClassVar[int]
    state: bool
    track: int
    start: int
    end: int
    use_start: int
    use_end: int
    size: int
    def __init__(self, state: bool = ..., track: _Optional[int] = ..., start: _Optional[int] = ..., end: _Optional[int] = ..., use_start: _Optional[int] = ..., use_end: _Optional[int] = ..., size: _Optional[int] = ...) -> None: ...

class Piece(_message.Message):
    __slots__ = ("part", "offset", "data", "xxh3")
    PART_FIELD_NUMBER: _ClassVar[int]
    OFFSET_FIELD_NUMBER: _ClassVar[int]
    DATA_FIELD_NUMBER: _ClassVar[int]
    XXH3_FIELD_NUMBER: _ClassVar[int]
    part: int
    offset: int
    data: bytes
    xxh3: int
    def __init__(self, part: _Optional[int] = ..., offset: _Optional[int] = ..., data: _Optional[bytes] = ..., xxh3: _Optional[int] = ...) -> None: ...

class Span(_message.Message):
    __slots__ = ("part", "offset", "size", "segment", "address")
    PART_FIELD_NUMBER: _ClassVar[int]
    OFFSET_FIELD_NUMBER: _ClassVar[int]
    SIZE_FIELD_NUMBER: _ClassVar[int]
    SEGMENT_FIELD_NUMBER: _ClassVar[int]
    ADDRESS_FIELD_NUMBER: _ClassVar[int]
    part: int
    offset: int
    size: int
    segment: int
    address: int
    def __init__(self, part: _Optional[int] = ..., offset: _Optional[int] = ..., size: _Optional[int] = ..., segment: _Optional[int] = ..., address: _Optional[int] = ...) -> None: ...

class Lease(_message.Message):
    __slots__ = ("spans",)
    SPANS_FIELD_NUMBER: _ClassVar[int]
    spans: _containers.RepeatedCompositeFieldContainer[Span]
    def __init__(self, spans: _Optional[_Iterable[_Union[Span, _Mapping]]] = ...) -> None: ...

class FileLease(_message.Message):
    __slots__ = ("parts",)
    class Extent(_message.Message):
        __slots__ = ("offset", "size", "data")
        OFFSET_FIELD_NUMBER: _ClassVar[int]
        SIZE_FIELD_NUMBER: _ClassVar[int]
        DATA_FIELD_NUMBER: _ClassVar[int]
        offset: int
        size: int
        data: bytes
        def __init__(self, offset: _Optional[int] = ..., size: _Optional[int] = ..., data: _Optional[bytes] = ...) -> None: ...
    class Stored(_message.Message):
        __slots__ = ("part", "key", "file", "extents")
        PART_FIELD_NUMBER: _ClassVar[int]
        KEY_FIELD_NUMBER: _ClassVar[int]
        FILE_FIELD_NUMBER: _ClassVar[int]
        EXTENTS_FIELD_NUMBER: _ClassVar[int]
        part: int
        key: bytes
        file: int
        extents: _containers.RepeatedCompositeFieldContainer[FileLease.Extent]
        def __init__(self, part: _Optional[int] = ..., key: _Optional[bytes] = ..., file: _Optional[int] = ..., extents: _Optional[_Iterable[_Union[FileLease.Extent, _Mapping]]] = ...) -> None: ...
    PARTS_FIELD_NUMBER: _ClassVar[int]
    parts: _containers.RepeatedCompositeFieldContainer[FileLease.Stored]
    def __init__(self, parts: _Optional[_Iterable[_Union[FileLease.Stored, _Mapping]]] = ...) -> None: ...

class Query(_message.Message):
    __slots__ = ("model", "tokens", "max_length", "min_length", "kinds", "layout", "held", "can_append", "lasting", "is_reported", "live_length", "is_export", "is_ahead", "leaves_no_excerpt")
    MODEL_FIELD_NUMBER: _ClassVar[int]
    TOKENS_FIELD_NUMBER: _ClassVar[int]
    MAX_LENGTH_FIELD_NUMBER: _ClassVar[int]
    MIN_LENGTH_FIELD_NUMBER: _ClassVar[int]
    KINDS_FIELD_NUMBER: _ClassVar[int]
    LAYOUT_FIELD_NUMBER: _ClassVar[int]
    HELD_FIELD_NUMBER: _ClassVar[int]
    CAN_APPEND_FIELD_NUMBER: _ClassVar[int]
    LASTING_FIELD_NUMBER: _ClassVar[int]
    IS_REPORTED_FIELD_NUMBER: _ClassVar[int]
    LIVE_LENGTH_FIELD_NUMBER: _ClassVar[int]
    IS_EXPORT_FIELD_NUMBER: _ClassVar[int]
    IS_AHEAD_FIELD_NUMBER: _ClassVar[int]
    LEAVES_NO_EXCERPT_FIELD_NUMBER: _ClassVar[int]
    model: Model
    tokens: bytes
    max_length: int
    min_length: int
    kinds: _containers.RepeatedScalarFieldContainer[str]
    layout: Layout
    held: Lengths
    can_append: bool
    lasting: bool
    is_reported: bool
    live_length: int
    is_export: bool
    is_ahead: bool
    leaves_no_excerpt: bool
    def __init__(self, model: _Optional[_Union[Model, _Mapping]] = ..., tokens: _Optional[bytes] = ..., max_length: _Optional[int] = ..., min_length: _Optional[int] = ..., kinds: _Optional[_Iterable[str]] = ..., layout: _Optional[_Union[Layout, _Mapping]] = ..., held: _Optional[_Union[Lengths, _Mapping]] = ..., can_append: bool = ..., lasting: bool = ..., is_reported: bool = ..., live_length: _Optional[int] = ..., is_export: bool = ..., is_ahead: bool = ..., leaves_no_excerpt: bool = ...) -> None: ...

class Reason(_message.Message):
    __slots__ = ("kind", "text")
    class Kind(int, metaclass=_enum_type_wrapper.EnumTypeWrapper):
        __slots__ = ()
        HIT: _ClassVar[Reason.Kind]
        NEW_TOKENS: _ClassVar[Reason.Kind]
        NOTHING_STORED: _ClassVar[Reason.Kind]
        OTHER_SETTINGS: _ClassVar[Reason.Kind]
        DIVERGED: _ClassVar[Reason.Kind]
        NO_CHECKPOINT: _ClassVar[Reason.Kind]
        DAMAGED: _ClassVar[Reason.Kind]
        BUSY: _ClassVar[Reason.Kind]
        DAEMON_AWAY: _ClassVar[Reason.Kind]
        EVICTED: _ClassVar[Reason.Kind]
    HIT: Reason.Kind
    NEW_TOKENS: Reason.Kind
    NOTHING_STORED: Reason.Kind
    OTHER_SETTINGS: Reason.Kind
    DIVERGED: Reason.Kind
    NO_CHECKPOINT: Reason.Kind
    DAMAGED: Reason.Kind
    BUSY: Reason.Kind
    DAEMON_AWAY: Reason.Kind
    EVICTED: Reason.Kind
    KIND_FIELD_NUMBER: _ClassVar[int]
    TEXT_FIELD_NUMBER: _ClassVar[int]
    kind: Reason.Kind
    text: str
    def __init__(self, kind: _Optional[_Union[Reason.Kind, str]] = ..., text: _Optional[str] = ...) -> None: ...

class GetStart(_message.Message):
    __slots__ = ("query", "session", "misses_while_away", "reads_files", "worker", "live_id")
    QUERY_FIELD_NUMBER: _ClassVar[int]
    SESSION_FIELD_NUMBER: _ClassVar[int]
    MISSES_WHILE_AWAY_FIELD_NUMBER: _ClassVar[int]
    READS_FILES_FIELD_NUMBER: _ClassVar[int]
    WORKER_FIELD_NUMBER: _ClassVar[int]
    LIVE_ID_FIELD_NUMBER: _ClassVar[int]
    query: Query
    session: bytes
    misses_while_away: int
    reads_files: bool
    worker: Worker
    live_id: int
    def __init__(self, query: _Optional[_Union[Query, _Mapping]] = ..., session: _Optional[bytes] = ..., misses_while_away: _Optional[int] = ..., reads_files: bool = ..., worker: _Optional[_Union[Worker, _Mapping]] = ..., live_id: _Optional[int] = ...) -> None: ...

class GetRequest(_message.Message):
    __slots__ = ("start", "copied")
    START_FIELD_NUMBER: _ClassVar[int]
    COPIED_FIELD_NUMBER: _ClassVar[int]
    start: GetStart
    copied: bool
    def __init__(self, start: _Optional[_Union[GetStart, _Mapping]] = ..., copied: bool = ...) -> None: ...

class Plan(_message.Message):
    __slots__ = ("length", "matched", "reason", "layout", "checkpoint", "parts", "loading", "first_row")
    LENGTH_FIELD_NUMBER: _ClassVar[int]
    MATCHED_FIELD_NUMBER: _ClassVar[int]
    REASON_FIELD_NUMBER: _ClassVar[int]
    LAYOUT_FIELD_NUMBER: _ClassVar[int]
    CHECKPOINT_FIELD_NUMBER: _ClassVar[int]
    PARTS_FIELD_NUMBER: _ClassVar[int]
    LOADING_FIELD_NUMBER: _ClassVar[int]
    FIRST_ROW_FIELD_NUMBER: _ClassVar[int]
    length: int
    matched: int
    reason: Reason
    layout: Layout
    checkpoint: Checkpoint
    parts: _containers.RepeatedCompositeFieldContainer[Part]
    loading: bool
    first_row: int
    def __init__(self, length: _Optional[int] = ..., matched: _Optional[int] = ..., reason: _Optional[_Union[Reason, _Mapping]] = ..., layout: _Optional[_Union[Layout, _Mapping]] = ..., checkpoint: _Optional[_Union[Checkpoint, _Mapping]] = ..., parts: _Optional[_Iterable[_Union[Part, _Mapping]]] = ..., loading: bool = ..., first_row: _Optional[int] = ...) -> None: ...

class GetResponse(_message.Message):
    __slots__ = ("plan", "piece", "lease", "done", "files")
    PLAN_FIELD_NUMBER: _ClassVar[int]
    PIECE_FIELD_NUMBER: _ClassVar[int]
    LEASE_FIELD_NUMBER: _ClassVar[int]
    DONE_FIELD_NUMBER: _ClassVar[int]
    FILES_FIELD_NUMBER: _ClassVar[int]
    plan: Plan
    piece: Piece
    lease: Lease
    done: Tier
    files: FileLease
    def __init__(self, plan: _Optional[_Union[Plan, _Mapping]] = ..., piece: _Optional[_Union[Piece, _Mapping]] = ..., lease: _Optional[_Union[Lease, _Mapping]] = ..., done: _Optional[_Union[Tier, str]] = ..., files: _Optional[_Union[FileLease, _Mapping]] = ...) -> None: ...

class Lengths(_message.Message):
    __slots__ = ("start", "end")
    START_FIELD_NUMBER: _ClassVar[int]
    END_FIELD_NUMBER: _ClassVar[int]
    start: int
    end: int
    def __init__(self, start: _Optional[int] = ..., end: _Optional[int] = ...) -> None: ...

class LookupResponse(_message.Message):
    __slots__ = ("matched", "lengths", "reason")
    MATCHED_FIELD_NUMBER: _ClassVar[int]
    LENGTHS_FIELD_NUMBER: _ClassVar[int]
    REASON_FIELD_NUMBER: _ClassVar[int]
    matched: int
    lengths: _containers.RepeatedCompositeFieldContainer[Lengths]
    reason: Reason
    def __init__(self, matched: _Optional[int] = ..., lengths: _Optional[_Iterable[_Union[Lengths, _Mapping]]] = ..., reason: _Optional[_Union[Reason, _Mapping]] = ...) -> None: ...

class IdentifyRequest(_message.Message):
    __slots__ = ("model", "former_id", "is_former_sure", "is_draft", "weights", "vocabulary", "parts", "libraries")
    class PartsEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: str
        value: str
        def __init__(self, key: _Optional[str] = ..., value: _Optional[str] = ...) -> None: ...
    MODEL_FIELD_NUMBER: _ClassVar[int]
    FORMER_ID_FIELD_NUMBER: _ClassVar[int]
    IS_FORMER_SURE_FIELD_NUMBER: _ClassVar[int]
    IS_DRAFT_FIELD_NUMBER: _ClassVar[int]
    WEIGHTS_FIELD_NUMBER: _ClassVar[int]
    VOCABULARY_FIELD_NUMBER: _ClassVar[int]
    PARTS_FIELD_NUMBER: _ClassVar[int]
    LIBRARIES_FIELD_NUMBER: _ClassVar[int]
    model: Model
    former_id: str
    is_former_sure: bool
    is_draft: bool
    weights: str
    vocabulary: str
    parts: _containers.ScalarMap[str, str]
    libraries: str
    def __init__(self, model: _Optional[_Union[Model, _Mapping]] = ..., former_id: _Optional[str] = ..., is_former_sure: bool = ..., is_draft: bool = ..., weights: _Optional[str] = ..., vocabulary: _Optional[str] = ..., parts: _Optional[_Mapping[str, str]] = ..., libraries: _Optional[str] = ...) -> None: ...

class IdentifyResponse(_message.Message):
    __slots__ = ("id", "has_former", "is_settled")
    ID_FIELD_NUMBER: _ClassVar[int]
    HAS_FORMER_FIELD_NUMBER: _ClassVar[int]
    IS_SETTLED_FIELD_NUMBER: _ClassVar[int]
    id: str
    has_former: bool
    is_settled: bool
    def __init__(self, id: _Optional[str] = ..., has_former: bool = ..., is_settled: bool = ...) -> None: ...

class OutdatedResponse(_message.Message):
    __slots__ = ("prompts",)
    class Prompt(_message.Message):
        __slots__ = ("tokens", "is_pinned", "is_conversation")
        TOKENS_FIELD_NUMBER: _ClassVar[int]
        IS_PINNED_FIELD_NUMBER: _ClassVar[int]
        IS_CONVERSATION_FIELD_NUMBER: _ClassVar[int]
        tokens: bytes
        is_pinned: bool
        is_conversation: bool
        def __init__(self, tokens: _Optional[bytes] = ..., is_pinned: bool = ..., is_conversation: bool = ...) -> None: ...
    PROMPTS_FIELD_NUMBER: _ClassVar[int]
    prompts: _containers.RepeatedCompositeFieldContainer[OutdatedResponse.Prompt]
    def __init__(self, prompts: _Optional[_Iterable[_Union[OutdatedResponse.Prompt, _Mapping]]] = ...) -> None: ...

class ReadAheadRequest(_message.Message):
    __slots__ = ("model", "session", "worker")
    MODEL_FIELD_NUMBER: _ClassVar[int]
    SESSION_FIELD_NUMBER: _ClassVar[int]
    WORKER_FIELD_NUMBER: _ClassVar[int]
    model: Model
    session: bytes
    worker: Worker
    def __init__(self, model: _Optional[_Union[Model, _Mapping]] = ..., session: _Optional[bytes] = ..., worker: _Optional[_Union[Worker, _Mapping]] = ...) -> None: ...

class ReadAheadResponse(_message.Message):
    __slots__ = ()
    def __init__(self) -> None: ...

class LatestResponse(_message.Message):
    __slots__ = ("tokens", "predicted")
    TOKENS_FIELD_NUMBER: _ClassVar[int]
    PREDICTED_FIELD_NUMBER: _ClassVar[int]
    tokens: bytes
    predicted: bytes
    def __init__(self, tokens: _Optional[bytes] = ..., predicted: _Optional[bytes] = ...) -> None: ...

class LeavePredictionRequest(_message.Message):
    __slots__ = ("model", "tokens", "evictions_version")
    MODEL_FIELD_NUMBER: _ClassVar[int]
    TOKENS_FIELD_NUMBER: _ClassVar[int]
    EVICTIONS_VERSION_FIELD_NUMBER: _ClassVar[int]
    model: Model
    tokens: bytes
    evictions_version: bytes
    def __init__(self, model: _Optional[_Union[Model, _Mapping]] = ..., tokens: _Optional[bytes] = ..., evictions_version: _Optional[bytes] = ...) -> None: ...

class LeavePredictionResponse(_message.Message):
    __slots__ = ()
    def __init__(self) -> None: ...

class ReportRequest(_message.Message):
    __slots__ = ("model", "worker", "tokens_asked", "tokens_reused", "tokens_live", "restore_seconds", "early", "late", "tokens_ahead", "tokens_ahead_used", "not_ready", "running")
    class Prefill(_message.Message):
        __slots__ = ("tokens", "seconds")
        TOKENS_FIELD_NUMBER: _ClassVar[int]
        SECONDS_FIELD_NUMBER: _ClassVar[int]
        tokens: int
        seconds: float
        def __init__(self, tokens: _Optional[int] = ..., seconds: _Optional[float] = ...) -> None: ...
    class NotReady(_message.Message):
        __slots__ = ("asked", "restored", "lost")
        ASKED_FIELD_NUMBER: _ClassVar[int]
        RESTORED_FIELD_NUMBER: _ClassVar[int]
        LOST_FIELD_NUMBER: _ClassVar[int]
        asked: int
        restored: int
        lost: int
        def __init__(self, asked: _Optional[int] = ..., restored: _Optional[int] = ..., lost: _Optional[int] = ...) -> None: ...
    MODEL_FIELD_NUMBER: _ClassVar[int]
    WORKER_FIELD_NUMBER: _ClassVar[int]
    TOKENS_ASKED_FIELD_NUMBER: _ClassVar[int]
    TOKENS_REUSED_FIELD_NUMBER: _ClassVar[int]
    TOKENS_LIVE_FIELD_NUMBER: _ClassVar[int]
    RESTORE_SECONDS_FIELD_NUMBER: _ClassVar[int]
    EARLY_FIELD_NUMBER: _ClassVar[int]
    LATE_FIELD_NUMBER: _ClassVar[int]
    TOKENS_AHEAD_FIELD_NUMBER: _ClassVar[int]
    TOKENS_AHEAD_USED_FIELD_NUMBER: _ClassVar[int]
    NOT_READY_FIELD_NUMBER: _ClassVar[int]
    RUNNING_FIELD_NUMBER: _ClassVar[int]
    model: Model
    worker: Worker
    tokens_asked: int
    tokens_reused: int
    tokens_live: int
    restore_seconds: float
    early: ReportRequest.Prefill
    late: ReportRequest.Prefill
    tokens_ahead: int
    tokens_ahead_used: int
    not_ready: _containers.RepeatedCompositeFieldContainer[ReportRequest.NotReady]
    running: RunningRequests
    def __init__(self, model: _Optional[_Union[Model, _Mapping]] = ..., worker: _Optional[_Union[Worker, _Mapping]] = ..., tokens_asked: _Optional[int] = ..., tokens_reused: _Optional[int] = ..., tokens_live: _Optional[int] = ..., restore_seconds: _Optional[float] = ..., early: _Optional[_Union[ReportRequest.Prefill, _Mapping]] = ..., late: _Optional[_Union[ReportRequest.Prefill, _Mapping]] = ..., tokens_ahead: _Optional[int] = ..., tokens_ahead_used: _Optional[int] = ..., not_ready: _Optional[_Iterable[_Union[ReportRequest.NotReady, _Mapping]]] = ..., running: _Optional[_Union[RunningRequests, _Mapping]] = ...) -> None: ...

class RunningRequests(_message.Message):
    __slots__ = ("requests", "left_out")
    REQUESTS_FIELD_NUMBER: _ClassVar[int]
    LEFT_OUT_FIELD_NUMBER: _ClassVar[int]
    requests: _containers.RepeatedCompositeFieldContainer[RunningRequest]
    left_out: int
    def __init__(self, requests: _Optional[_Iterable[_Union[RunningRequest, _Mapping]]] = ..., left_out: _Optional[int] = ...) -> None: ...

class RunningRequest(_message.Message):
    __slots__ = ("state", "model", "is_ahead", "seconds", "prompt_tokens", "reused_tokens", "done_tokens", "step_tokens", "reply_tokens")
    class State(int, metaclass=_enum_type_wrapper.EnumTypeWrapper):
        __slots__ = ()
        QUEUED: _ClassVar[RunningRequest.State]
        LOADING: _ClassVar[RunningRequest.State]
        SWAP: _ClassVar[RunningRequest.State]
        TOKENIZING: _ClassVar[RunningRequest.State]
        SLOT: _ClassVar[RunningRequest.State]
        LEADER: _ClassVar[RunningRequest.State]
        CLAIM: _ClassVar[RunningRequest.State]
        MEMORY: _ClassVar[RunningRequest.State]
        SAVES: _ClassVar[RunningRequest.State]
        RESTORE: _ClassVar[RunningRequest.State]
        PREFILL: _ClassVar[RunningRequest.State]
        DECODE: _ClassVar[RunningRequest.State]
    QUEUED: RunningRequest.State
    LOADING: RunningRequest.State
    SWAP: RunningRequest.State
    TOKENIZING: RunningRequest.State
    SLOT: RunningRequest.State
    LEADER: RunningRequest.State
    CLAIM: RunningRequest.State
    MEMORY: RunningRequest.State
    SAVES: RunningRequest.State
    RESTORE: RunningRequest.State
    PREFILL: RunningRequest.State
    DECODE: RunningRequest.State
    STATE_FIELD_NUMBER: _ClassVar[int]
    MODEL_FIELD_NUMBER: _ClassVar[int]
    IS_AHEAD_FIELD_NUMBER: _ClassVar[int]
    SECONDS_FIELD_NUMBER: _ClassVar[int]
    PROMPT_TOKENS_FIELD_NUMBER: _ClassVar[int]
    REUSED_TOKENS_FIELD_NUMBER: _ClassVar[int]
    DONE_TOKENS_FIELD_NUMBER: _ClassVar[int]
    STEP_TOKENS_FIELD_NUMBER: _ClassVar[int]
    REPLY_TOKENS_FIELD_NUMBER: _ClassVar[int]
    state: RunningRequest.State
    model: str
    is_ahead: bool
    seconds: float
    prompt_tokens: int
    reused_tokens: int
    done_tokens: int
    step_tokens: int
    reply_tokens: int
    def __init__(self, state: _Optional[_Union[RunningRequest.State, str]] = ..., model: _Optional[str] = ..., is_ahead: bool = ..., seconds: _Optional[float] = ..., prompt_tokens: _Optional[int] = ..., reused_tokens: _Optional[int] = ..., done_tokens: _Optional[int] = ..., step_tokens: _Optional[int] = ..., reply_tokens: _Optional[int] = ...) -> None: ...

class ReportResponse(_message.Message):
    __slots__ = ()
    def __init__(self) -> None: ...

class PutStart(_message.Message):
    __slots__ = ("model", "tokens", "layout", "checkpoint", "session", "rows_only", "live_id", "is_ahead", "evictions_version", "turn")
    MODEL_FIELD_NUMBER: _ClassVar[int]
    TOKENS_FIELD_NUMBER: _ClassVar[int]
    LAYOUT_FIELD_NUMBER: _ClassVar[int]
    CHECKPOINT_FIELD_NUMBER: _ClassVar[int]
    SESSION_FIELD_NUMBER: _ClassVar[int]
    ROWS_ONLY_FIELD_NUMBER: _ClassVar[int]
    LIVE_ID_FIELD_NUMBER: _ClassVar[int]
    IS_AHEAD_FIELD_NUMBER: _ClassVar[int]
    EVICTIONS_VERSION_FIELD_NUMBER: _ClassVar[int]
    TURN_FIELD_NUMBER: _ClassVar[int]
    model: Model
    tokens: bytes
    layout: Layout
    checkpoint: Checkpoint
    session: bytes
    rows_only: bool
    live_id: int
    is_ahead: bool
    evictions_version: bytes
    turn: Turn
    def __init__(self, model: _Optional[_Union[Model, _Mapping]] = ..., tokens: _Optional[bytes] = ..., layout: _Optional[_Union[Layout, _Mapping]] = ..., checkpoint: _Optional[_Union[Checkpoint, _Mapping]] = ..., session: _Optional[bytes] = ..., rows_only: bool = ..., live_id: _Optional[int] = ..., is_ahead: bool = ..., evictions_version: _Optional[bytes] = ..., turn: _Optional[_Union[Turn, _Mapping]] = ...) -> None: ...

class Turn(_message.Message):
    __slots__ = ("prompt_end", "question_end", "messages", "own_words_end")
    PROMPT_END_FIELD_NUMBER: _ClassVar[int]
    QUESTION_END_FIELD_NUMBER: _ClassVar[int]
    MESSAGES_FIELD_NUMBER: _ClassVar[int]
    OWN_WORDS_END_FIELD_NUMBER: _ClassVar[int]
    prompt_end: int
    question_end: int
    messages: _containers.RepeatedScalarFieldContainer[int]
    own_words_end: int
    def __init__(self, prompt_end: _Optional[int] = ..., question_end: _Optional[int] = ..., messages: _Optional[_Iterable[int]] = ..., own_words_end: _Optional[int] = ...) -> None: ...

class Tag(_message.Message):
    __slots__ = ("conversation", "branch", "start", "prompt_end", "question_end", "message", "is_ahead", "own_words_end")
    CONVERSATION_FIELD_NUMBER: _ClassVar[int]
    BRANCH_FIELD_NUMBER: _ClassVar[int]
    START_FIELD_NUMBER: _ClassVar[int]
    PROMPT_END_FIELD_NUMBER: _ClassVar[int]
    QUESTION_END_FIELD_NUMBER: _ClassVar[int]
    MESSAGE_FIELD_NUMBER: _ClassVar[int]
    IS_AHEAD_FIELD_NUMBER: _ClassVar[int]
    OWN_WORDS_END_FIELD_NUMBER: _ClassVar[int]
    conversation: bytes
    branch: int
    start: int
    prompt_end: int
    question_end: int
    message: int
    is_ahead: bool
    own_words_end: int
    def __init__(self, conversation: _Optional[bytes] = ..., branch: _Optional[int] = ..., start: _Optional[int] = ..., prompt_end: _Optional[int] = ..., question_end: _Optional[int] = ..., message: _Optional[int] = ..., is_ahead: bool = ..., own_words_end: _Optional[int] = ...) -> None: ...

class PutRequest(_message.Message):
    __slots__ = ("start", "piece", "copied")
    START_FIELD_NUMBER: _ClassVar[int]
    PIECE_FIELD_NUMBER: _ClassVar[int]
    COPIED_FIELD_NUMBER: _ClassVar[int]
    start: PutStart
    piece: Piece
    copied: bool
    def __init__(self, start: _Optional[_Union[PutStart, _Mapping]] = ..., piece: _Optional[_Union[Piece, _Mapping]] = ..., copied: bool = ...) -> None: ...

class Wanted(_message.Message):
    __slots__ = ("parts", "leased")
    PARTS_FIELD_NUMBER: _ClassVar[int]
    LEASED_FIELD_NUMBER: _ClassVar[int]
    parts: _containers.RepeatedCompositeFieldContainer[Part]
    leased: bool
    def __init__(self, parts: _Optional[_Iterable[_Union[Part, _Mapping]]] = ..., leased: bool = ...) -> None: ...

class PutResult(_message.Message):
    __slots__ = ("length", "sent_bytes", "problem", "is_stale")
    LENGTH_FIELD_NUMBER: _ClassVar[int]
    SENT_BYTES_FIELD_NUMBER: _ClassVar[int]
    PROBLEM_FIELD_NUMBER: _ClassVar[int]
    IS_STALE_FIELD_NUMBER: _ClassVar[int]
    length: int
    sent_bytes: int
    problem: str
    is_stale: bool
    def __init__(self, length: _Optional[int] = ..., sent_bytes: _Optional[int] = ..., problem: _Optional[str] = ..., is_stale: bool = ...) -> None: ...

class PutResponse(_message.Message):
    __slots__ = ("wanted", "lease", "result")
    WANTED_FIELD_NUMBER: _ClassVar[int]
    LEASE_FIELD_NUMBER: _ClassVar[int]
    RESULT_FIELD_NUMBER: _ClassVar[int]
    wanted: Wanted
    lease: Lease
    result: PutResult
    def __init__(self, wanted: _Optional[_Union[Wanted, _Mapping]] = ..., lease: _Optional[_Union[Lease, _Mapping]] = ..., result: _Optional[_Union[PutResult, _Mapping]] = ...) -> None: ...

class ClaimRequest(_message.Message):
    __slots__ = ("model", "tokens", "worker", "computed", "saved", "tokens_per_second", "earliest_stop", "planned")
    MODEL_FIELD_NUMBER: _ClassVar[int]
    TOKENS_FIELD_NUMBER: _ClassVar[int]
    WORKER_FIELD_NUMBER: _ClassVar[int]
    COMPUTED_FIELD_NUMBER: _ClassVar[int]
    SAVED_FIELD_NUMBER: _ClassVar[int]
    TOKENS_PER_SECOND_FIELD_NUMBER: _ClassVar[int]
    EARLIEST_STOP_FIELD_NUMBER: _ClassVar[int]
    PLANNED_FIELD_NUMBER: _ClassVar[int]
    model: Model
    tokens: bytes
    worker: bytes
    computed: int
    saved: int
    tokens_per_second: float
    earliest_stop: int
    planned: _containers.RepeatedScalarFieldContainer[int]
    def __init__(self, model: _Optional[_Union[Model, _Mapping]] = ..., tokens: _Optional[bytes] = ..., worker: _Optional[bytes] = ..., computed: _Optional[int] = ..., saved: _Optional[int] = ..., tokens_per_second: _Optional[float] = ..., earliest_stop: _Optional[int] = ..., planned: _Optional[_Iterable[int]] = ...) -> None: ...

class ClaimResponse(_message.Message):
    __slots__ = ("wait", "progress", "stops")
    WAIT_FIELD_NUMBER: _ClassVar[int]
    PROGRESS_FIELD_NUMBER: _ClassVar[int]
    STOPS_FIELD_NUMBER: _ClassVar[int]
    wait: bool
    progress: int
    stops: _containers.RepeatedScalarFieldContainer[int]
    def __init__(self, wait: bool = ..., progress: _Optional[int] = ..., stops: _Optional[_Iterable[int]] = ...) -> None: ...

class Target(_message.Message):
    __slots__ = ("model", "tokens", "name", "prompt")
    MODEL_FIELD_NUMBER: _ClassVar[int]
    TOKENS_FIELD_NUMBER: _ClassVar[int]
    NAME_FIELD_NUMBER: _ClassVar[int]
    PROMPT_FIELD_NUMBER: _ClassVar[int]
    model: Model
    tokens: bytes
    name: str
    prompt: str
    def __init__(self, model: _Optional[_Union[Model, _Mapping]] = ..., tokens: _Optional[bytes] = ..., name: _Optional[str] = ..., prompt: _Optional[str] = ...) -> None: ...

class EvictRequest(_message.Message):
    __slots__ = ("tenant", "target", "everything", "idle_seconds", "ram_only", "shared")
    class Tenant(_message.Message):
        __slots__ = ("salt", "name")
        SALT_FIELD_NUMBER: _ClassVar[int]
        NAME_FIELD_NUMBER: _ClassVar[int]
        salt: str
        name: str
        def __init__(self, salt: _Optional[str] = ..., name: _Optional[str] = ...) -> None: ...
    TENANT_FIELD_NUMBER: _ClassVar[int]
    TARGET_FIELD_NUMBER: _ClassVar[int]
    EVERYTHING_FIELD_NUMBER: _ClassVar[int]
    IDLE_SECONDS_FIELD_NUMBER: _ClassVar[int]
    RAM_ONLY_FIELD_NUMBER: _ClassVar[int]
    SHARED_FIELD_NUMBER: _ClassVar[int]
    tenant: EvictRequest.Tenant
    target: Target
    everything: bool
    idle_seconds: int
    ram_only: bool
    shared: bool
    def __init__(self, tenant: _Optional[_Union[EvictRequest.Tenant, _Mapping]] = ..., target: _Optional[_Union[Target, _Mapping]] = ..., everything: bool = ..., idle_seconds: _Optional[int] = ..., ram_only: bool = ..., shared: bool = ...) -> None: ...

class EvictResponse(_message.Message):
    __slots__ = ("records", "bytes", "shared_objects", "has_shared_tier", "unmatched", "unlabelled")
    RECORDS_FIELD_NUMBER: _ClassVar[int]
    BYTES_FIELD_NUMBER: _ClassVar[int]
    SHARED_OBJECTS_FIELD_NUMBER: _ClassVar[int]
    HAS_SHARED_TIER_FIELD_NUMBER: _ClassVar[int]
    UNMATCHED_FIELD_NUMBER: _ClassVar[int]
    UNLABELLED_FIELD_NUMBER: _ClassVar[int]
    records: int
    bytes: int
    shared_objects: int
    has_shared_tier: bool
    unmatched: _containers.RepeatedScalarFieldContainer[str]
    unlabelled: _containers.RepeatedScalarFieldContainer[str]
    def __init__(self, records: _Optional[int] = ..., bytes: _Optional[int] = ..., shared_objects: _Optional[int] = ..., has_shared_tier: bool = ..., unmatched: _Optional[_Iterable[str]] = ..., unlabelled: _Optional[_Iterable[str]] = ...) -> None: ...

class EvictionsRequest(_message.Message):
    __slots__ = ("version",)
    VERSION_FIELD_NUMBER: _ClassVar[int]
    version: bytes
    def __init__(self, version: _Optional[bytes] = ...) -> None: ...

class EvictionsResponse(_message.Message):
    __slots__ = ("version", "evictions")
    VERSION_FIELD_NUMBER: _ClassVar[int]
    EVICTIONS_FIELD_NUMBER: _ClassVar[int]
    version: bytes
    evictions: _containers.RepeatedCompositeFieldContainer[Eviction]
    def __init__(self, version: _Optional[bytes] = ..., evictions: _Optional[_Iterable[_Union[Eviction, _Mapping]]] = ...) -> None: ...

class Eviction(_message.Message):
    __slots__ = ("id", "model_id", "scope", "tenant", "prefixes", "idle_seconds", "seconds_since_end")
    class Prefix(_message.Message):
        __slots__ = ("length", "sha256")
        LENGTH_FIELD_NUMBER: _ClassVar[int]
        SHA256_FIELD_NUMBER: _ClassVar[int]
        length: int
        sha256: bytes
        def __init__(self, length: _Optional[int] = ..., sha256: _Optional[bytes] = ...) -> None: ...
    ID_FIELD_NUMBER: _ClassVar[int]
    MODEL_ID_FIELD_NUMBER: _ClassVar[int]
    SCOPE_FIELD_NUMBER: _ClassVar[int]
    TENANT_FIELD_NUMBER: _ClassVar[int]
    PREFIXES_FIELD_NUMBER: _ClassVar[int]
    IDLE_SECONDS_FIELD_NUMBER: _ClassVar[int]
    SECONDS_SINCE_END_FIELD_NUMBER: _ClassVar[int]
    id: int
    model_id: str
    scope: bytes
    tenant: bytes
    prefixes: _containers.RepeatedCompositeFieldContainer[Eviction.Prefix]
    idle_seconds: int
    seconds_since_end: float
    def __init__(self, id: _Optional[int] = ..., model_id: _Optional[str] = ..., scope: _Optional[bytes] = ..., tenant: _Optional[bytes] = ..., prefixes: _Optional[_Iterable[_Union[Eviction.Prefix, _Mapping]]] = ..., idle_seconds: _Optional[int] = ..., seconds_since_end: _Optional[float] = ...) -> None: ...

class ShrinkRequest(_message.Message):
    __slots__ = ("bytes",)
    BYTES_FIELD_NUMBER: _ClassVar[int]
    bytes: int
    def __init__(self, bytes: _Optional[int] = ...) -> None: ...

class ShrinkResponse(_message.Message):
    __slots__ = ("freed_bytes",)
    FREED_BYTES_FIELD_NUMBER: _ClassVar[int]
    freed_bytes: int
    def __init__(self, freed_bytes: _Optional[int] = ...) -> None: ...

class FlushRequest(_message.Message):
    __slots__ = ()
    def __init__(self) -> None: ...

class FlushResponse(_message.Message):
    __slots__ = ("problem",)
    PROBLEM_FIELD_NUMBER: _ClassVar[int]
    problem: str
    def __init__(self, problem: _Optional[str] = ...) -> None: ...

class PinRequest(_message.Message):
    __slots__ = ("target", "seconds", "never_shortens")
    TARGET_FIELD_NUMBER: _ClassVar[int]
    SECONDS_FIELD_NUMBER: _ClassVar[int]
    NEVER_SHORTENS_FIELD_NUMBER: _ClassVar[int]
    target: Target
    seconds: int
    never_shortens: bool
    def __init__(self, target: _Optional[_Union[Target, _Mapping]] = ..., seconds: _Optional[int] = ..., never_shortens: bool = ...) -> None: ...

class PinResponse(_message.Message):
    __slots__ = ("bytes", "tokens", "until")
    BYTES_FIELD_NUMBER: _ClassVar[int]
    TOKENS_FIELD_NUMBER: _ClassVar[int]
    UNTIL_FIELD_NUMBER: _ClassVar[int]
    bytes: int
    tokens: int
    until: float
    def __init__(self, bytes: _Optional[int] = ..., tokens: _Optional[int] = ..., until: _Optional[float] = ...) -> None: ...

class QuotaRequest(_message.Message):
    __slots__ = ("name", "bytes")
    NAME_FIELD_NUMBER: _ClassVar[int]
    BYTES_FIELD_NUMBER: _ClassVar[int]
    name: str
    bytes: int
    def __init__(self, name: _Optional[str] = ..., bytes: _Optional[int] = ...) -> None: ...

class QuotaResponse(_message.Message):
    __slots__ = ("quotas",)
    class Quota(_message.Message):
        __slots__ = ("id", "name", "bytes", "used_bytes")
        ID_FIELD_NUMBER: _ClassVar[int]
        NAME_FIELD_NUMBER: _ClassVar[int]
        BYTES_FIELD_NUMBER: _ClassVar[int]
        USED_BYTES_FIELD_NUMBER: _ClassVar[int]
        id: str
        name: str
        bytes: int
        used_bytes: int
        def __init__(self, id: _Optional[str] = ..., name: _Optional[str] = ..., bytes: _Optional[int] = ..., used_bytes: _Optional[int] = ...) -> None: ...
    QUOTAS_FIELD_NUMBER: _ClassVar[int]
    quotas: _containers.RepeatedCompositeFieldContainer[QuotaResponse.Quota]
    def __init__(self, quotas: _Optional[_Iterable[_Union[QuotaResponse.Quota, _Mapping]]] = ...) -> None: ...

class ResizeRequest(_message.Message):
    __slots__ = ("budget_bytes", "disk_budget_bytes")
    BUDGET_BYTES_FIELD_NUMBER: _ClassVar[int]
    DISK_BUDGET_BYTES_FIELD_NUMBER: _ClassVar[int]
    budget_bytes: int
    disk_budget_bytes: int
    def __init__(self, budget_bytes: _Optional[int] = ..., disk_budget_bytes: _Optional[int] = ...) -> None: ...

class ResizeResponse(_message.Message):
    __slots__ = ("budget_bytes", "disk_budget_bytes")
    BUDGET_BYTES_FIELD_NUMBER: _ClassVar[int]
    DISK_BUDGET_BYTES_FIELD_NUMBER: _ClassVar[int]
    budget_bytes: int
    disk_budget_bytes: int
    def __init__(self, budget_bytes: _Optional[int] = ..., disk_budget_bytes: _Optional[int] = ...) -> None: ...

class FilePiece(_message.Message):
    __slots__ = ("data", "done_bytes", "total_bytes", "left_out")
    DATA_FIELD_NUMBER: _ClassVar[int]
    DONE_BYTES_FIELD_NUMBER: _ClassVar[int]
    TOTAL_BYTES_FIELD_NUMBER: _ClassVar[int]
    LEFT_OUT_FIELD_NUMBER: _ClassVar[int]
    data: bytes
    done_bytes: int
    total_bytes: int
    left_out: int
    def __init__(self, data: _Optional[bytes] = ..., done_bytes: _Optional[int] = ..., total_bytes: _Optional[int] = ..., left_out: _Optional[int] = ...) -> None: ...

class LoadResponse(_message.Message):
    __slots__ = ("done", "models", "new_bytes", "known_bytes", "problem")
    DONE_FIELD_NUMBER: _ClassVar[int]
    MODELS_FIELD_NUMBER: _ClassVar[int]
    NEW_BYTES_FIELD_NUMBER: _ClassVar[int]
    KNOWN_BYTES_FIELD_NUMBER: _ClassVar[int]
    PROBLEM_FIELD_NUMBER: _ClassVar[int]
    done: bool
    models: _containers.RepeatedScalarFieldContainer[str]
    new_bytes: int
    known_bytes: int
    problem: str
    def __init__(self, done: bool = ..., models: _Optional[_Iterable[str]] = ..., new_bytes: _Optional[int] = ..., known_bytes: _Optional[int] = ..., problem: _Optional[str] = ...) -> None: ...

class CheckRequest(_message.Message):
    __slots__ = ()
    def __init__(self) -> None: ...

class CheckProgress(_message.Message):
    __slots__ = ("checked_bytes", "total_bytes", "problems", "done")
    CHECKED_BYTES_FIELD_NUMBER: _ClassVar[int]
    TOTAL_BYTES_FIELD_NUMBER: _ClassVar[int]
    PROBLEMS_FIELD_NUMBER: _ClassVar[int]
    DONE_FIELD_NUMBER: _ClassVar[int]
    checked_bytes: int
    total_bytes: int
    problems: _containers.RepeatedScalarFieldContainer[str]
    done: bool
    def __init__(self, checked_bytes: _Optional[int] = ..., total_bytes: _Optional[int] = ..., problems: _Optional[_Iterable[str]] = ..., done: bool = ...) -> None: ...

class ListRequest(_message.Message):
    __slots__ = ("name", "with_endings", "limit", "offset", "salt", "tenant", "pinned", "among")
    class Ids(_message.Message):
        __slots__ = ("ids",)
        IDS_FIELD_NUMBER: _ClassVar[int]
        ids: _containers.RepeatedScalarFieldContainer[str]
        def __init__(self, ids: _Optional[_Iterable[str]] = ...) -> None: ...
    NAME_FIELD_NUMBER: _ClassVar[int]
    WITH_ENDINGS_FIELD_NUMBER: _ClassVar[int]
    LIMIT_FIELD_NUMBER: _ClassVar[int]
    OFFSET_FIELD_NUMBER: _ClassVar[int]
    SALT_FIELD_NUMBER: _ClassVar[int]
    TENANT_FIELD_NUMBER: _ClassVar[int]
    PINNED_FIELD_NUMBER: _ClassVar[int]
    AMONG_FIELD_NUMBER: _ClassVar[int]
    name: str
    with_endings: bool
    limit: int
    offset: int
    salt: str
    tenant: str
    pinned: bool
    among: ListRequest.Ids
    def __init__(self, name: _Optional[str] = ..., with_endings: bool = ..., limit: _Optional[int] = ..., offset: _Optional[int] = ..., salt: _Optional[str] = ..., tenant: _Optional[str] = ..., pinned: bool = ..., among: _Optional[_Union[ListRequest.Ids, _Mapping]] = ...) -> None: ...

class ListResponse(_message.Message):
    __slots__ = ("prompts", "total", "tokenizers", "matching", "tenants")
    class Prompt(_message.Message):
        __slots__ = ("id", "tokens", "bytes", "last_used", "pinned", "settings", "ending", "opening", "opening_is_question", "tenant", "pinned_until", "pinned_tokens", "pin_scope")
        ID_FIELD_NUMBER: _ClassVar[int]
        TOKENS_FIELD_NUMBER: _ClassVar[int]
        BYTES_FIELD_NUMBER: _ClassVar[int]
        LAST_USED_FIELD_NUMBER: _ClassVar[int]
        PINNED_FIELD_NUMBER: _ClassVar[int]
        SETTINGS_FIELD_NUMBER: _ClassVar[int]
        ENDING_FIELD_NUMBER: _ClassVar[int]
        OPENING_FIELD_NUMBER: _ClassVar[int]
        OPENING_IS_QUESTION_FIELD_NUMBER: _ClassVar[int]
        TENANT_FIELD_NUMBER: _ClassVar[int]
        PINNED_UNTIL_FIELD_NUMBER: _ClassVar[int]
        PINNED_TOKENS_FIELD_NUMBER: _ClassVar[int]
        PIN_SCOPE_FIELD_NUMBER: _ClassVar[int]
        id: str
        tokens: int
        bytes: int
        last_used: float
        pinned: bool
        settings: str
        ending: bytes
        opening: bytes
        opening_is_question: bool
        tenant: str
        pinned_until: float
        pinned_tokens: int
        pin_scope: str
        def __init__(self, id: _Optional[str] = ..., tokens: _Optional[int] = ..., bytes: _Optional[int] = ..., last_used: _Optional[float] = ..., pinned: bool = ..., settings: _Optional[str] = ..., ending: _Optional[bytes] = ..., opening: _Optional[bytes] = ..., opening_is_question: bool = ..., tenant: _Optional[str] = ..., pinned_until: _Optional[float] = ..., pinned_tokens: _Optional[int] = ..., pin_scope: _Optional[str] = ...) -> None: ...
    class Tenant(_message.Message):
        __slots__ = ("label", "count")
        LABEL_FIELD_NUMBER: _ClassVar[int]
        COUNT_FIELD_NUMBER: _ClassVar[int]
        label: str
        count: int
        def __init__(self, label: _Optional[str] = ..., count: _Optional[int] = ...) -> None: ...
    PROMPTS_FIELD_NUMBER: _ClassVar[int]
    TOTAL_FIELD_NUMBER: _ClassVar[int]
    TOKENIZERS_FIELD_NUMBER: _ClassVar[int]
    MATCHING_FIELD_NUMBER: _ClassVar[int]
    TENANTS_FIELD_NUMBER: _ClassVar[int]
    prompts: _containers.RepeatedCompositeFieldContainer[ListResponse.Prompt]
    total: int
    tokenizers: _containers.RepeatedScalarFieldContainer[str]
    matching: int
    tenants: _containers.RepeatedCompositeFieldContainer[ListResponse.Tenant]
    def __init__(self, prompts: _Optional[_Iterable[_Union[ListResponse.Prompt, _Mapping]]] = ..., total: _Optional[int] = ..., tokenizers: _Optional[_Iterable[str]] = ..., matching: _Optional[int] = ..., tenants: _Optional[_Iterable[_Union[ListResponse.Tenant, _Mapping]]] = ...) -> None: ...

class ReadTokensRequest(_message.Message):
    __slots__ = ("name", "known")
    NAME_FIELD_NUMBER: _ClassVar[int]
    KNOWN_FIELD_NUMBER: _ClassVar[int]
    name: str
    known: _containers.RepeatedScalarFieldContainer[int]
    def __init__(self, name: _Optional[str] = ..., known: _Optional[_Iterable[int]] = ...) -> None: ...

class ReadTokensResponse(_message.Message):
    __slots__ = ("blocks", "conversations")
    class Block(_message.Message):
        __slots__ = ("parent", "tokens")
        PARENT_FIELD_NUMBER: _ClassVar[int]
        TOKENS_FIELD_NUMBER: _ClassVar[int]
        parent: int
        tokens: bytes
        def __init__(self, parent: _Optional[int] = ..., tokens: _Optional[bytes] = ...) -> None: ...
    class Conversation(_message.Message):
        __slots__ = ("id", "version", "tips")
        ID_FIELD_NUMBER: _ClassVar[int]
        VERSION_FIELD_NUMBER: _ClassVar[int]
        TIPS_FIELD_NUMBER: _ClassVar[int]
        id: str
        version: int
        tips: _containers.RepeatedScalarFieldContainer[int]
        def __init__(self, id: _Optional[str] = ..., version: _Optional[int] = ..., tips: _Optional[_Iterable[int]] = ...) -> None: ...
    BLOCKS_FIELD_NUMBER: _ClassVar[int]
    CONVERSATIONS_FIELD_NUMBER: _ClassVar[int]
    blocks: _containers.RepeatedCompositeFieldContainer[ReadTokensResponse.Block]
    conversations: _containers.RepeatedCompositeFieldContainer[ReadTokensResponse.Conversation]
    def __init__(self, blocks: _Optional[_Iterable[_Union[ReadTokensResponse.Block, _Mapping]]] = ..., conversations: _Optional[_Iterable[_Union[ReadTokensResponse.Conversation, _Mapping]]] = ...) -> None: ...

class MissesRequest(_message.Message):
    __slots__ = ()
    def __init__(self) -> None: ...

class MissesResponse(_message.Message):
    __slots__ = ("groups", "erased")
    class Group(_message.Message):
        __slots__ = ("latest", "model_id", "count", "tokens_lost", "matched", "before", "asked", "stored", "rejoins", "asked_recurs", "stored_recurs", "tokenizers", "ending", "takes_checkpoints")
        LATEST_FIELD_NUMBER: _ClassVar[int]
        MODEL_ID_FIELD_NUMBER: _ClassVar[int]
        COUNT_FIELD_NUMBER: _ClassVar[int]
        TOKENS_LOST_FIELD_NUMBER: _ClassVar[int]
        MATCHED_FIELD_NUMBER: _ClassVar[int]
        BEFORE_FIELD_NUMBER: _ClassVar[int]
        ASKED_FIELD_NUMBER: _ClassVar[int]
        STORED_FIELD_NUMBER: _ClassVar[int]
        REJOINS_FIELD_NUMBER: _ClassVar[int]
        ASKED_RECURS_FIELD_NUMBER: _ClassVar[int]
        STORED_RECURS_FIELD_NUMBER: _ClassVar[int]
        TOKENIZERS_FIELD_NUMBER: _ClassVar[int]
        ENDING_FIELD_NUMBER: _ClassVar[int]
        TAKES_CHECKPOINTS_FIELD_NUMBER: _ClassVar[int]
        latest: StatsResponse.Miss
        model_id: str
        count: int
        tokens_lost: int
        matched: int
        before: bytes
        asked: bytes
        stored: bytes
        rejoins: bool
        asked_recurs: bool
        stored_recurs: bool
        tokenizers: _containers.RepeatedScalarFieldContainer[str]
        ending: bytes
        takes_checkpoints: bool
        def __init__(self, latest: _Optional[_Union[StatsResponse.Miss, _Mapping]] = ..., model_id: _Optional[str] = ..., count: _Optional[int] = ..., tokens_lost: _Optional[int] = ..., matched: _Optional[int] = ..., before: _Optional[bytes] = ..., asked: _Optional[bytes] = ..., stored: _Optional[bytes] = ..., rejoins: bool = ..., asked_recurs: bool = ..., stored_recurs: bool = ..., tokenizers: _Optional[_Iterable[str]] = ..., ending: _Optional[bytes] = ..., takes_checkpoints: bool = ...) -> None: ...
    GROUPS_FIELD_NUMBER: _ClassVar[int]
    ERASED_FIELD_NUMBER: _ClassVar[int]
    groups: _containers.RepeatedCompositeFieldContainer[MissesResponse.Group]
    erased: int
    def __init__(self, groups: _Optional[_Iterable[_Union[MissesResponse.Group, _Mapping]]] = ..., erased: _Optional[int] = ...) -> None: ...

class StatusRequest(_message.Message):
    __slots__ = ()
    def __init__(self) -> None: ...

class StatusResponse(_message.Message):
    __slots__ = ("pid", "host", "version", "directory", "addresses", "log_file", "workers")
    class Seen(_message.Message):
        __slots__ = ("worker", "model", "last_seen", "running")
        WORKER_FIELD_NUMBER: _ClassVar[int]
        MODEL_FIELD_NUMBER: _ClassVar[int]
        LAST_SEEN_FIELD_NUMBER: _ClassVar[int]
        RUNNING_FIELD_NUMBER: _ClassVar[int]
        worker: Worker
        model: str
        last_seen: float
        running: RunningRequests
        def __init__(self, worker: _Optional[_Union[Worker, _Mapping]] = ..., model: _Optional[str] = ..., last_seen: _Optional[float] = ..., running: _Optional[_Union[RunningRequests, _Mapping]] = ...) -> None: ...
    PID_FIELD_NUMBER: _ClassVar[int]
    HOST_FIELD_NUMBER: _ClassVar[int]
    VERSION_FIELD_NUMBER: _ClassVar[int]
    DIRECTORY_FIELD_NUMBER: _ClassVar[int]
    ADDRESSES_FIELD_NUMBER: _ClassVar[int]
    LOG_FILE_FIELD_NUMBER: _ClassVar[int]
    WORKERS_FIELD_NUMBER: _ClassVar[int]
    pid: int
    host: str
    version: str
    directory: str
    addresses: _containers.RepeatedScalarFieldContainer[str]
    log_file: str
    workers: _containers.RepeatedCompositeFieldContainer[StatusResponse.Seen]
    def __init__(self, pid: _Optional[int] = ..., host: _Optional[str] = ..., version: _Optional[str] = ..., directory: _Optional[str] = ..., addresses: _Optional[_Iterable[str]] = ..., log_file: _Optional[str] = ..., workers: _Optional[_Iterable[_Union[StatusResponse.Seen, _Mapping]]] = ...) -> None: ...

class LogsRequest(_message.Message):
    __slots__ = ("first",)
    FIRST_FIELD_NUMBER: _ClassVar[int]
    first: int
    def __init__(self, first: _Optional[int] = ...) -> None: ...

class LogsResponse(_message.Message):
    __slots__ = ("lines", "next")
    LINES_FIELD_NUMBER: _ClassVar[int]
    NEXT_FIELD_NUMBER: _ClassVar[int]
    lines: _containers.RepeatedScalarFieldContainer[str]
    next: int
    def __init__(self, lines: _Optional[_Iterable[str]] = ..., next: _Optional[int] = ...) -> None: ...

class StatsRequest(_message.Message):
    __slots__ = ("with_history",)
    WITH_HISTORY_FIELD_NUMBER: _ClassVar[int]
    with_history: bool
    def __init__(self, with_history: bool = ...) -> None: ...

class Savings(_message.Message):
    __slots__ = ("tokens_asked", "tokens_reused", "seconds_saved")
    TOKENS_ASKED_FIELD_NUMBER: _ClassVar[int]
    TOKENS_REUSED_FIELD_NUMBER: _ClassVar[int]
    SECONDS_SAVED_FIELD_NUMBER: _ClassVar[int]
    tokens_asked: int
    tokens_reused: int
    seconds_saved: float
    def __init__(self, tokens_asked: _Optional[int] = ..., tokens_reused: _Optional[int] = ..., seconds_saved: _Optional[float] = ...) -> None: ...

class StatsResponse(_message.Message):
    __slots__ = ("ram", "ssd", "shared", "gets", "puts", "tokens_asked", "misses", "bytes_received", "bytes_written", "bytes_written_today", "bytes_saved_by_dedup", "bytes_saved_by_compression", "unwritten_bytes", "pinned_bytes", "damaged", "restore_p50_seconds", "restore_p99_seconds", "uptime_seconds", "models", "recent_misses", "tokens_reused", "seconds_saved", "today", "counted_since", "tokens_served_live", "history", "tokens_ahead", "tokens_ahead_used")
    class Fill(_message.Message):
        __slots__ = ("used_bytes", "budget_bytes", "records", "evictions", "tokens_served", "problem", "budget_reason")
        USED_BYTES_FIELD_NUMBER: _ClassVar[int]
        BUDGET_BYTES_FIELD_NUMBER: _ClassVar[int]
        RECORDS_FIELD_NUMBER: _ClassVar[int]
        EVICTIONS_FIELD_NUMBER: _ClassVar[int]
        TOKENS_SERVED_FIELD_NUMBER: _ClassVar[int]
        PROBLEM_FIELD_NUMBER: _ClassVar[int]
        BUDGET_REASON_FIELD_NUMBER: _ClassVar[int]
        used_bytes: int
        budget_bytes: int
        records: int
        evictions: int
        tokens_served: int
        problem: str
        budget_reason: str
        def __init__(self, used_bytes: _Optional[int] = ..., budget_bytes: _Optional[int] = ..., records: _Optional[int] = ..., evictions: _Optional[int] = ..., tokens_served: _Optional[int] = ..., problem: _Optional[str] = ..., budget_reason: _Optional[str] = ...) -> None: ...
    class Shared(_message.Message):
        __slots__ = ("url", "tokens_served", "bytes_uploaded", "bytes_downloaded", "pending_uploads", "errors", "problem", "encrypted", "key_file")
        URL_FIELD_NUMBER: _ClassVar[int]
        TOKENS_SERVED_FIELD_NUMBER: _ClassVar[int]
        BYTES_UPLOADED_FIELD_NUMBER: _ClassVar[int]
        BYTES_DOWNLOADED_FIELD_NUMBER: _ClassVar[int]
        PENDING_UPLOADS_FIELD_NUMBER: _ClassVar[int]
        ERRORS_FIELD_NUMBER: _ClassVar[int]
        PROBLEM_FIELD_NUMBER: _ClassVar[int]
        ENCRYPTED_FIELD_NUMBER: _ClassVar[int]
        KEY_FILE_FIELD_NUMBER: _ClassVar[int]
        url: str
        tokens_served: int
        bytes_uploaded: int
        bytes_downloaded: int
        pending_uploads: int
        errors: int
        problem: str
        encrypted: bool
        key_file: str
        def __init__(self, url: _Optional[str] = ..., tokens_served: _Optional[int] = ..., bytes_uploaded: _Optional[int] = ..., bytes_downloaded: _Optional[int] = ..., pending_uploads: _Optional[int] = ..., errors: _Optional[int] = ..., problem: _Optional[str] = ..., encrypted: bool = ..., key_file: _Optional[str] = ...) -> None: ...
    class StoredModel(_message.Message):
        __slots__ = ("id", "name", "bytes", "tokens", "hits", "last_used", "tokens_asked", "tokens_reused", "seconds_saved", "today", "engine", "names", "tokens_per_second")
        ID_FIELD_NUMBER: _ClassVar[int]
        NAME_FIELD_NUMBER: _ClassVar[int]
        BYTES_FIELD_NUMBER: _ClassVar[int]
        TOKENS_FIELD_NUMBER: _ClassVar[int]
        HITS_FIELD_NUMBER: _ClassVar[int]
        LAST_USED_FIELD_NUMBER: _ClassVar[int]
        TOKENS_ASKED_FIELD_NUMBER: _ClassVar[int]
        TOKENS_REUSED_FIELD_NUMBER: _ClassVar[int]
        SECONDS_SAVED_FIELD_NUMBER: _ClassVar[int]
        TODAY_FIELD_NUMBER: _ClassVar[int]
        ENGINE_FIELD_NUMBER: _ClassVar[int]
        NAMES_FIELD_NUMBER: _ClassVar[int]
        TOKENS_PER_SECOND_FIELD_NUMBER: _ClassVar[int]
        id: str
        name: str
        bytes: int
        tokens: int
        hits: int
        last_used: float
        tokens_asked: int
        tokens_reused: int
        seconds_saved: float
        today: Savings
        engine: str
        names: _containers.RepeatedScalarFieldContainer[str]
        tokens_per_second: float
        def __init__(self, id: _Optional[str] = ..., name: _Optional[str] = ..., bytes: _Optional[int] = ..., tokens: _Optional[int] = ..., hits: _Optional[int] = ..., last_used: _Optional[float] = ..., tokens_asked: _Optional[int] = ..., tokens_reused: _Optional[int] = ..., seconds_saved: _Optional[float] = ..., today: _Optional[_Union[Savings, _Mapping]] = ..., engine: _Optional[str] = ..., names: _Optional[_Iterable[str]] = ..., tokens_per_second: _Optional[float] = ...) -> None: ...
    class Minute(_message.Message):
        __slots__ = ("time", "savings")
        TIME_FIELD_NUMBER: _ClassVar[int]
        SAVINGS_FIELD_NUMBER: _ClassVar[int]
        time: int
        savings: Savings
        def __init__(self, time: _Optional[int] = ..., savings: _Optional[_Union[Savings, _Mapping]] = ...) -> None: ...
    class Miss(_message.Message):
        __slots__ = ("time", "model", "asked", "restored", "kind", "text")
        TIME_FIELD_NUMBER: _ClassVar[int]
        MODEL_FIELD_NUMBER: _ClassVar[int]
        ASKED_FIELD_NUMBER: _ClassVar[int]
        RESTORED_FIELD_NUMBER: _ClassVar[int]
        KIND_FIELD_NUMBER: _ClassVar[int]
        TEXT_FIELD_NUMBER: _ClassVar[int]
        time: float
        model: str
        asked: int
        restored: int
        kind: str
        text: str
        def __init__(self, time: _Optional[float] = ..., model: _Optional[str] = ..., asked: _Optional[int] = ..., restored: _Optional[int] = ..., kind: _Optional[str] = ..., text: _Optional[str] = ...) -> None: ...
    class MissesEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: str
        value: int
        def __init__(self, key: _Optional[str] = ..., value: _Optional[int] = ...) -> None: ...
    RAM_FIELD_NUMBER: _ClassVar[int]
    SSD_FIELD_NUMBER: _ClassVar[int]
    SHARED_FIELD_NUMBER: _ClassVar[int]
    GETS_FIELD_NUMBER: _ClassVar[int]
    PUTS_FIELD_NUMBER: _ClassVar[int]
    TOKENS_ASKED_FIELD_NUMBER: _ClassVar[int]
    MISSES_FIELD_NUMBER: _ClassVar[int]
    BYTES_RECEIVED_FIELD_NUMBER: _ClassVar[int]
    BYTES_WRITTEN_FIELD_NUMBER: _ClassVar[int]
    BYTES_WRITTEN_TODAY_FIELD_NUMBER: _ClassVar[int]
    BYTES_SAVED_BY_DEDUP_FIELD_NUMBER: _ClassVar[int]
    BYTES_SAVED_BY_COMPRESSION_FIELD_NUMBER: _ClassVar[int]
    UNWRITTEN_BYTES_FIELD_NUMBER: _ClassVar[int]
    PINNED_BYTES_FIELD_NUMBER: _ClassVar[int]
    DAMAGED_FIELD_NUMBER: _ClassVar[int]
    RESTORE_P50_SECONDS_FIELD_NUMBER: _ClassVar[int]
    RESTORE_P99_SECONDS_FIELD_NUMBER: _ClassVar[int]
    UPTIME_SECONDS_FIELD_NUMBER: _ClassVar[int]
    MODELS_FIELD_NUMBER: _ClassVar[int]
    RECENT_MISSES_FIELD_NUMBER: _ClassVar[int]
    TOKENS_REUSED_FIELD_NUMBER: _ClassVar[int]
    SECONDS_SAVED_FIELD_NUMBER: _ClassVar[int]
    TODAY_FIELD_NUMBER: _ClassVar[int]
    COUNTED_SINCE_FIELD_NUMBER: _ClassVar[int]
    TOKENS_SERVED_LIVE_FIELD_NUMBER: _ClassVar[int]
    HISTORY_FIELD_NUMBER: _ClassVar[int]
    TOKENS_AHEAD_FIELD_NUMBER: _ClassVar[int]
    TOKENS_AHEAD_USED_FIELD_NUMBER: _ClassVar[int]
    ram: StatsResponse.Fill
    ssd: StatsResponse.Fill
    shared: StatsResponse.Shared
    gets: int
    puts: int
    tokens_asked: int
    misses: _containers.ScalarMap[str, int]
    bytes_received: int
    bytes_written: int
    bytes_written_today: int
    bytes_saved_by_dedup: int
    bytes_saved_by_compression: int
    unwritten_bytes: int
    pinned_bytes: int
    damaged: int
    restore_p50_seconds: float
    restore_p99_seconds: float
    uptime_seconds: float
    models: _containers.RepeatedCompositeFieldContainer[StatsResponse.StoredModel]
    recent_misses: _containers.RepeatedCompositeFieldContainer[StatsResponse.Miss]
    tokens_reused: int
    seconds_saved: float
    today: Savings
    counted_since: float
    tokens_served_live: int
    history: _containers.RepeatedCompositeFieldContainer[StatsResponse.Minute]
    tokens_ahead: int
    tokens_ahead_used: int
    def __init__(self, ram: _Optional[_Union[StatsResponse.Fill, _Mapping]] = ..., ssd: _Optional[_Union[StatsResponse.Fill, _Mapping]] = ..., shared: _Optional[_Union[StatsResponse.Shared, _Mapping]] = ..., gets: _Optional[int] = ..., puts: _Optional[int] = ..., tokens_asked: _Optional[int] = ..., misses: _Optional[_Mapping[str, int]] = ..., bytes_received: _Optional[int] = ..., bytes_written: _Optional[int] = ..., bytes_written_today: _Optional[int] = ..., bytes_saved_by_dedup: _Optional[int] = ..., bytes_saved_by_compression: _Optional[int] = ..., unwritten_bytes: _Optional[int] = ..., pinned_bytes: _Optional[int] = ..., damaged: _Optional[int] = ..., restore_p50_seconds: _Optional[float] = ..., restore_p99_seconds: _Optional[float] = ..., uptime_seconds: _Optional[float] = ..., models: _Optional[_Iterable[_Union[StatsResponse.StoredModel, _Mapping]]] = ..., recent_misses: _Optional[_Iterable[_Union[StatsResponse.Miss, _Mapping]]] = ..., tokens_reused: _Optional[int] = ..., seconds_saved: _Optional[float] = ..., today: _Optional[_Union[Savings, _Mapping]] = ..., counted_since: _Optional[float] = ..., tokens_served_live: _Optional[int] = ..., history: _Optional[_Iterable[_Union[StatsResponse.Minute, _Mapping]]] = ..., tokens_ahead: _Optional[int] = ..., tokens_ahead_used: _Optional[int] = ...) -> None: ...
