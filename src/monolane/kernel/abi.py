"""What the host and the kernel tell each other. device/launch.cuh is the kernel's side, and says what each field is."""

import ctypes
from ctypes import c_float, c_int, c_uint32, c_uint64, c_void_p
from enum import IntEnum, IntFlag

from monolane import jobs
from monolane.sampling import MAX_STOP_IDS

WARPS = 12  # in a block
COLUMNS = 8
MAX_RANKS = 8
MAX_POOLS = 10
MAX_ROPES = 8
WAIT_BITS = 5
IN_PROMPT = 1 << 30
DRAFTED_SHIFT = 24
ACCEPTED_SHIFT = 28
MAX_DRAFTS = jobs.MAX_DRAFTS
ACCEPTANCE_MEMORY = jobs.Acceptance.MEMORY


class Leave(IntFlag):
    ASKED = 1
    MASK_LATE = 2
    LOGITS_INVALID = 4
    NOTHING_ALLOWED = 8
    ANSWER_ENDED = 16


Wait = IntEnum(
    "Wait",
    "NOTHING VECTOR QKV PARTIALS REDUCTION CHUNK RING_ROOM NEXT_PASS PRODUCER PACE MASK ROUTER ROUTES OUTPUTS "
    "SHARD_REDUCTION STREAMS ENTRIES CANDIDATES",
    start=0,
)
Phase = IntEnum(
    "Phase",
    "EMBEDDING STREAMS QKV QUERIES ABSORB ATTENTION MERGE VALUES RECURRENCE OUT ROUTER GATE_UP DOWN COMPRESSOR "
    "INDEXER TOP_K HEAD SAMPLER LOOKUP SHARDS DRAFTER",
    start=0,
)
Signal = IntEnum("Signal", "STOP ABORT LEAVE MAIL_BYTES INBOX_BYTES CANDIDATES_BYTES STUCK", start=0)


class Sampling(ctypes.Structure):
    _fields_ = (
        ("seed", c_uint64),
        ("bias", c_void_p),
        ("seen", c_void_p),
        ("repetition_penalty", c_float),
        ("frequency_penalty", c_float),
        ("presence_penalty", c_float),
        ("temperature", c_float),
        ("log_min_p", c_float),
        ("top_p", c_float),
        ("top_k", c_int),
        ("logprobs", c_int),
        ("vocab_limit", c_int),
    )


class Speculation(ctypes.Structure):
    _fields_ = (
        ("logits", c_void_p),
        ("tokens", c_void_p),
        ("worth", c_float),
        ("rate", c_float),
        ("weight", c_float),
        ("dictated", c_float),
    )


class Job(ctypes.Structure):
    _fields_ = (
        ("sampling", Sampling),
        ("speculation", Speculation),
        ("pages", c_void_p),
        ("history", c_void_p),
        ("forced", c_void_p),
        ("mask", c_void_p),
        ("records", c_void_p),
        ("logits", c_void_p),
        ("table_length", c_int),
        ("slots", c_int * 2),
        ("token", c_int),
        ("position", c_int),
        ("max_tokens", c_int),
        ("forced_count", c_int),
        ("stop_count", c_int),
        ("stop_ids", c_int * MAX_STOP_IDS),
    )


class Pace(ctypes.Structure):
    _fields_ = (("ns_per_mb", c_uint32), ("urgent_ns_per_mb", c_uint32), ("drafted_ns_per_mb", c_uint32))


class Drafts(ctypes.Structure):
    _fields_ = (
        ("token_ids", c_void_p),
        ("most_looked_up", c_int),
        ("most_learned", c_int),
        ("probe_interval", c_uint32),
        ("costs", c_float * COLUMNS),
    )


class Pool(ctypes.Structure):
    _fields_ = (("start", c_void_p), ("stride_bytes", c_uint64), ("journals", c_void_p))


class Launch(ctypes.Structure):
    _fields_ = (
        ("weights", c_void_p),
        ("offloadable", c_void_p),
        ("offloadable_bytes", c_uint64),
        ("pools", Pool * MAX_POOLS),
        ("ropes", c_void_p * MAX_ROPES),
        ("mail", c_void_p),
        ("candidates", c_void_p),
        ("signals", c_void_p),
        ("profile", c_void_p),
        ("routes", c_void_p),
        ("route_starts", c_void_p),
        ("timeout_ns", c_uint64),
        ("mask_patience_ns", c_uint64),
        ("record_tag", c_uint32),
        ("pace", Pace),
        ("drafts", Drafts),
        ("job_count", c_int),
        ("column_bits", c_int),
        ("jobs", Job * COLUMNS),
        ("inboxes", c_void_p * MAX_RANKS),
        ("first_shard", c_int),
    )


def agreements() -> list[str]:
    """C++ conditions that hold if the two sides agree: on the constants, every code, and every field's place."""
    constants = (
        "COLUMNS",
        "IN_PROMPT",
        "DRAFTED_SHIFT",
        "ACCEPTED_SHIFT",
        "WAIT_BITS",
        "MAX_DRAFTS",
        "ACCEPTANCE_MEMORY",
    )
    groups = [
        [f"THREADS == {WARPS} * LANES", *(f"{name} == {globals()[name]}" for name in constants)],
        [f"{member.name} == {member.value}" for member in Leave],
    ]
    for codes in (Wait, Phase, Signal):
        values = {member.name: member.value for member in codes} | {"COUNT": len(codes)}
        groups.append([f"int({codes.__name__}::{name}) == {value}" for name, value in values.items()])
    for struct in (Sampling, Speculation, Job, Pace, Drafts, Pool, Launch):
        name, fields = struct.__name__, {field: getattr(struct, field) for field, *_ in struct._fields_}
        groups.append([f"OFFSET_OF({name}, {field}) == {at.offset}" for field, at in fields.items()])
        sizes = {name: ctypes.sizeof(struct)} | {f"{name}::{field}": at.size for field, at in fields.items()}
        groups.append([f"sizeof({what}) == {size}" for what, size in sizes.items()])
    return [" && ".join(group) for group in groups]
