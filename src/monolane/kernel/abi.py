"""What the host and the kernel tell each other. device/launch.cuh is the kernel's side, and says what each field is."""

import ctypes
from ctypes import c_float, c_int, c_uint32, c_uint64, c_void_p
from enum import IntEnum, IntFlag

from monolane.sampling import MAX_STOP_IDS

WARPS = 12  # in a block
COLUMNS = 8
MAX_RANKS = 8
IN_PROMPT = 1 << 30
DRAFTED_SHIFT = 24
ACCEPTED_SHIFT = 28


class Leave(IntFlag):
    ASKED = 1
    MASK_LATE = 2
    LOGITS_INVALID = 4
    NOTHING_ALLOWED = 8
    ANSWER_ENDED = 16


Wait = IntEnum(
    "Wait",
    "NOTHING VECTOR QKV PARTIALS BALLOTS CHUNK RING_ROOM NEXT_PASS PRODUCER PACE MASK ROUTER ROUTES OUTPUTS "
    "SHARD_BALLOTS",
    start=0,
)
Phase = IntEnum(
    "Phase", "EMBEDDING QKV ATTENTION MERGE RECURRENCE OUT ROUTER GATE_UP DOWN HEAD SAMPLER LOOKUP SHARDS", start=0
)
Signal = IntEnum("Signal", "STOP LEAVE STUCK ABORT", start=0)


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


class Job(ctypes.Structure):
    _fields_ = (
        ("sampling", Sampling),
        ("pages", c_void_p),
        ("states", c_void_p * 2),
        ("history", c_void_p),
        ("forced", c_void_p),
        ("mask", c_void_p),
        ("records", c_void_p),
        ("logits", c_void_p),
        ("token", c_int),
        ("position", c_int),
        ("max_tokens", c_int),
        ("forced_count", c_int),
        ("stop_count", c_int),
        ("stop_ids", c_int * MAX_STOP_IDS),
    )


class Pace(ctypes.Structure):
    _fields_ = (("ns_per_mb", c_uint32), ("urgent_ns_per_mb", c_uint32))


class Launch(ctypes.Structure):
    _fields_ = (
        ("weights", c_void_p),
        ("cache", c_void_p),
        ("cache_layer_bytes", c_uint64),
        ("rope", c_void_p),
        ("mail", c_void_p),
        ("candidates", c_void_p),
        ("signals", c_void_p),
        ("profile", c_void_p),
        ("routes", c_void_p),
        ("timeout_ns", c_uint64),
        ("mask_patience_ns", c_uint64),
        ("record_tag", c_uint32),
        ("pace", Pace),
        ("job_count", c_int),
        ("column_bits", c_int),
        ("jobs", Job * COLUMNS),
        ("inboxes", c_void_p * MAX_RANKS),
        ("first_shard", c_int),
    )


def agreements() -> list[str]:
    """C++ conditions that hold if the two sides agree."""
    return [
        f"THREADS == {WARPS} * LANES && COLUMNS == {COLUMNS} && IN_PROMPT == {IN_PROMPT}",
        f"DRAFTED_SHIFT == {DRAFTED_SHIFT} && ACCEPTED_SHIFT == {ACCEPTED_SHIFT}",
        *(f"sizeof({struct.__name__}) == {ctypes.sizeof(struct)}" for struct in (Sampling, Job, Launch)),
        " && ".join(f"{member.name} == {member.value}" for member in Leave),
        " && ".join(f"{member.name}_SIGNAL == {member.value}" for member in Signal),
        *(" && ".join(f"int({kind.__name__}::{m.name}) == {m.value}" for m in kind) for kind in (Wait, Phase)),
    ]
