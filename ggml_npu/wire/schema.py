"""The one definition of all that Python and C exchange or store.

native/base/wire.h is written from this by `python -m ggml_npu.wire.header`. Bundles hold these
records and keys made from them, so none may change: add a section. tests/samples has each format.
"""

import struct
from enum import IntEnum

from ggml_npu.wire.records import Record

# Minus infinity as fp16 masks have it, since HTP's softmax goes wrong on the real one.
MASKED = -60000.0
CONSTANTS = {
    "WIRE_VERSION": (VERSION := 4),
    "WIRE_NONE": (NONE := -1),
    "WIRE_SOURCES": 10,
    "WIRE_RANK": 8,
    "WIRE_GROUPS": (GROUPS := 8),
    "WIRE_LANES": (LANES := 4),
    "WIRE_TRIAL_LANES": (TRIAL_LANES := 255),  # marks the bucket of a bundle's trial of its device
    "WIRE_WINDOWS": (WINDOWS := 32),
    # Half of fp16's range, so that a sum within it shows that neither of its terms overflowed.
    "WIRE_WATCH_LIMIT": (WATCH_LIMIT := 32768),
    "WIRE_WHOLE_LIMIT": (WHOLE_LIMIT := 2048),  # fp16 holds every whole number up to this
    "WIRE_JOB_MB": (JOB_MB := 2400),  # the compiler's memory that shards are sized for
    "WIRE_SMALL_CHUNK": (SMALL_CHUNK := 32),  # so many tokens always fit one chunk
    "WIRE_LARGE_CHUNK": (LARGE_CHUNK := 128),
    # In place of MUL_MAT_ID, it asks whether the device should multiply these experts in a decode.
    "WIRE_DECODE_OP": (DECODE_OP := "DECODE_EXPERTS"),
    "WIRE_MASKED_F16": int.from_bytes(struct.pack("<e", MASKED), "little"),
    "WIRE_MASKED_F32": int.from_bytes(struct.pack("<f", MASKED), "little"),
    "WIRE_SAVING": (SAVING := 2**32 - 1),  # a bucket's `least`, if it saves each token's states
    "WIRE_MAGIC": (MAGIC := "ggml-npu"),
    "WIRE_LABEL_FILE": (LABEL_FILE := "ggml-npu.bundle"),
}
# The kinds of file in a cache or a bundle, and the suffix of each.
SUFFIXES = {
    "SIGNATURE": "step",
    "PLAN": "plan",
    "SHARD": "graph",
    "PACKAGES": "packages",
    "SUPPORT": "ops",
    "LOCK": "lock",
    "MISS": "request",
    "LEARNED": "learned",
    "UNFINISHED": "unfinished",
}
CONSTANTS |= {f"CACHE_{kind}": suffix for kind, suffix in SUFFIXES.items()}
COUNTERS = (
    *("splits", "dispatches", "compiles", "loads", "compiler_starts", "registrations"),
    *("bytes_copied", "host_us", "execute_us", "compile_us", "load_us", "cpu_splits"),
    "cpu_expert_blocks",
)


class Frame(IntEnum):
    """What the plugin asks, what the compiler answers, and what both say meanwhile."""

    SUPPORTS = 1
    FIND_SIGNATURE = 2
    PLAN = 3
    COMPILE = 4
    VALIDATE = 5
    FIND_PACKAGES = 6
    RESULT = 16
    REFUSAL = 17
    ERROR = 18
    WEIGHT = 19


class Section(IntEnum):
    """Each holds records of a like name, or else text or plain bytes."""

    TENSORS = 1
    CONSTANTS = 2
    SCOPE = 3
    SIGNATURE = 4
    PLAN = 5
    SHARDS = 6
    PROGRAMS = 7
    PORTS = 8
    TABLES = 9
    CALLS = 10
    ARGUMENTS = 11
    TITLE = 12
    NOTE = 13
    RECIPES = 14
    CONTEXT = 15
    GRAPHS = 16
    ENDS = 17
    BINARY = 18
    MODEL = 19
    STORED = 20
    DIGEST = 21
    PATHS = 22
    GROUPS = 23
    ROLES = 24
    TERMS = 25
    WHY_STATIC = 30
    WIDTHS = 31
    SEEN = 40
    LESSONS = 41
    REFUSAL = 42


class Mode(IntEnum):
    """With COMPILE_ONLY, QNN executes nothing, so results are meaningless. With SKIP, a compute
    returns at once. With PLAN_ONLY, it only adds to the cost."""

    RUN = 0
    COMPILE_ONLY = 1
    SKIP = 2
    PLAN_ONLY = 3


class Width(IntEnum):
    """What integer arithmetic made of a matrix or a cache, or of a node that it left wider."""

    FOUR_BITS = 0
    EIGHT_BITS = 1
    SENSITIVE = 2
    NO_INTEGER_FORM = 3
    SCALED_ROWS = 4


class TensorFlag(IntEnum):
    """Its bytes are baked in; what the graph writes to it must reach memory; it outlives that."""

    CONSTANT = 1
    KEPT = 2
    PERSISTENT = 4


class PortKind(IntEnum):
    """VIEW has the span's elements, and RANGE its bytes as they lie. INDEX has row numbers as
    int32, checked and moved into a window. ROWS is an output whose rows go where the `other` span
    says. ROTARY has cosines, then sines, of the span's positions. BLANK has zeros, since QNN wants
    every graph to have an input. SCRATCH passes from one call to a later one, and has no span.
    PEAKS is an output with no span, and a wire_limit for each run of it in the table.
    OPERAND is an output of the rows that the matrix `other` multiplied to make the span, whose
    highest elements the host then computes again."""

    VIEW = 0
    RANGE = 1
    INDEX = 2
    ROWS = 3
    ROTARY = 4
    BLANK = 5
    SCRATCH = 6
    PEAKS = 7
    OPERAND = 8


class FloatArg(IntEnum):
    """The `args` of a VIEW or of ROWS in float32. The device has the span's values over two to the
    EXPONENT. Of an input that is WATCHED, none may exceed WIRE_WATCH_LIMIT there. An output with a
    BASE, which is an input's number plus 1, is added to that input's elements from BASE_START on.
    With BASE_ROWS, likewise, it is added to the rows of them which that input lists."""

    WATCHED = 0
    EXPONENT = 1
    BASE = 2
    BASE_ROWS = 3
    BASE_START = 4


class Variable(IntEnum):
    """A batch has TOKENS in each of its STREAMS, whose caches start with FIRST_STREAM. OUTPUTS and
    PICKS are the lengths of lists of tokens. Each group shows so many CELLS, and a cache with no
    list of cell numbers is written from FIRST_CELL on. A recurrent state has SLOTS, of which the
    batch takes those from FIRST_SLOT on, and MOVED more follow them. If CLEARED, CLEARED_SLOT
    starts from zero. TOKENS_AGAIN equals TOKENS, and makes their square. For drafting, the slots
    lie in SAVES planes, which get the states after each of the batch's last SAVED tokens."""

    TOKENS = 0
    STREAMS = 1
    FIRST_STREAM = 2
    OUTPUTS = 3
    CELLS = 4
    FIRST_CELL = CELLS + GROUPS
    PICKS = 13
    SLOTS = 14
    FIRST_SLOT = 15
    MOVED = 16
    CLEARED = 17
    CLEARED_SLOT = 18
    TOKENS_AGAIN = 19
    SAVES = 20
    SAVED = 21
    COUNT = 22


class Slot(IntEnum):
    """The first of each kind of number in a wire_tensor. Parameters count as int32."""

    OFFSET = 0
    NE = 1
    NB = 5
    PARAMS = 9
    COUNT = 25


class RoleKind(IntEnum):
    """A CACHE is a view of `start` bytes into its root, whose new rows go to the group's CELLS: a
    list with `channels` numbers for each token, or with no channels a run of cells. A MASK is
    padded with hidden cells. It and what is BY_CELL have the chunk's own cells after a cache's
    window.

    OUTPUTS lists tokens in their order. Or else PICKS lists tokens, and OUTPUTS lists picks. Then a
    PICKED_MASK has the picks' rows of its group's mask, and PICKED their numbers in the tensor
    `start`.

    A STATE is a root with a slot in each row. SOURCES lists where the batch's slots and the moved
    ones come from, less the first `start`, or if that is negative less the batch's. A TAIL is a
    view of the last real tokens along its root's axis `start`. What is SCANNED has a state in the
    rows after its real tokens. A node that SAVES writes a state to `start` planes. Its program has
    an output for each token whose state it gives, bound to that node's span in a further lane.

    PAIRS is like what is BY_CELL, with all its rows in one. With no group, its cells are tokens.
    The cells of a group that is ENCODED are an encoder's outputs, and one plan has all its windows.
    What is UNMASKED attends all its group's cells, and has in its span a mask that hides the rest.
    """

    CACHE = 1
    CELLS = 2
    MASK = 3
    BY_CELL = 4
    OUTPUTS = 5
    STATE = 6
    SOURCES = 7
    TAIL = 8
    PICKS = 9
    PICKED = 10
    PICKED_MASK = 11
    SCANNED = 12
    SAVES = 13
    PAIRS = 14
    ENCODED = 15
    UNMASKED = 16


ENUMS = {"FRAME": Frame, "SECTION": Section, "TENSOR": TensorFlag, "PORT": PortKind, "WIDTH": Width}
ENUMS |= {"VAR": Variable, "SLOT": Slot, "ROLE": RoleKind, "NPU": Mode, "FLOAT": FloatArg}

DIGEST = Record("npu_digest", "", "uint64_t low, high")
STATS = Record("wire_stats", "docs/usage.md describes each.", f"uint64_t {', '.join(COUNTERS)}")
FRAME = Record("wire_frame", "It comes before each message.", "uint64_t kind, size")
FILE = Record(
    "wire_file",
    "It comes before the content of each stored file. Every version starts with its first two.",
    "char magic[8]",
    "uint32_t version, reserved",
    "npu_digest checksum // of the whole file, with zeros here",
    "npu_digest key",
    "char device[16], description[128]",
)
MODEL = Record(
    "wire_model",
    "Whom a plan or a shard was made for.",
    "npu_digest digest // of its largest weight",
    "uint64_t size // of that weight",
    "char path[1000] // of the file that the weight was mapped from, if any",
)
LABEL = Record(
    "wire_label",
    "What a bundle was compiled for.",
    "uint64_t format // first in every version",
    "npu_digest identity",
    "uint32_t soc, vtcm_mb, for_hardware, max_nodes",
    "char device[16], build[64], version[32], compiler[72]",
    "char forms[1024] // of decoder that it holds, in words",
    "char cpu_ops[2048]",
)
WITNESS = Record(
    "wire_witness",
    "What C stores with Python's list of packages, to see whether that still holds.",
    "npu_digest stamp // of the paths",
    "npu_digest python // of its folder",
)
SAVED = Record(
    "wire_saved",
    "A saved compile request is this, a snapshot, then a digest of each of its constants.",
    "npu_digest identity",
    "uint32_t tensor_count, constant_count, is_static, reserved",
    "char form[96]",
)

# Requests

TENSOR = Record(
    "wire_tensor",
    "A snapshot is an array of these, each after the tensors that it refers to.",
    "char op[24] // empty unless this graph computes the tensor",
    "uint32_t type, flags",
    "int32_t root // the tensor that owns the memory",
    "int32_t sources[10]",
    "char params[64]",
    "uint32_t reserved",
    "int64_t offset, ne[4], nb[4]",
)
CONSTANT = Record(
    "wire_constant",
    "A snapshot's constant, or the part of it that the compiler asks for.",
    "npu_digest digest",
    "uint64_t offset, size",
)
SCOPE = Record(
    "wire_scope",
    "Which graphs of a signature to plan.",
    "uint32_t signature_size // 0 to compile the snapshot for its own shapes",
    "uint32_t many_outputs, windows[2]",
    "uint32_t for_hardware // the simulator cannot load graphs that share their weights",
    "uint32_t is_whole // every window, with few outputs and with many",
)

SEEN = Record(
    "wire_seen",
    "What ggml's CPU has met in a tensor, or zeros. A request has one for each tensor, or none.",
    "float peak // the largest finite magnitude",
    "float quiet // the root mean square of its quietest row that is not all zeros",
    "float inner // the largest magnitude inside its op, such as that of attention's scores",
    "uint32_t has_infinities // or numbers so low that they stand for one",
)
LESSON = Record(
    "wire_lesson",
    "What is stored of a model's node, in the order of the keys. See native/check/learned.c.",
    "uint64_t key",
    "wire_seen seen",
)

# Signatures

SIGNATURE = Record(
    "wire_signature",
    "A signature is this, with its GROUPS, ROLES and TERMS. See shapes/signature.py.",
    "uint32_t tensor_count",
    "uint32_t cut // if not 0 it says no more: take this many nodes apart from the rest",
    "uint32_t lanes // how many streams can each decode a token in one run, or 0",
    "uint32_t fuses // its attention is that of lower/attention/kv_attention.py",
    "uint32_t shortest, lengths[5] // a batch that cannot be divided is padded to one of these",
)
GROUP = Record(
    "wire_group",
    "The caches and masks that number their cells alike. A sliding window makes a second group. "
    "Those beyond a bucket's two show as many cells as the first does.",
    "int64_t cells // of one stream",
    "int64_t windows[32] // the counts of cells that graphs are made for, up to `cells`",
)
ROLE = Record(
    "wire_role",
    "A tensor that is not just narrowed to a chunk's tokens and padded with zeros.",
    "int32_t tensor, kind, group",
    "int32_t transposed // ggml stores this cache with its cells innermost",
    "int32_t order[3] // how QNN wants 0 channels, 1 cells and 2 heads, from the innermost",
    "int32_t heads",
    "int64_t channels, start",
)
TERM = Record(
    "wire_term",
    "The factor times each variable whose bit is set. Neighbours of one slot add up.",
    "uint32_t tensor, slot, variables",
    "uint32_t ignored // the compiler takes it to be so, but any value will do",
    "int64_t factor",
)

# Plans

PLAN = Record(
    "wire_plan",
    "",
    "uint32_t cut // if not 0 there is no program: plan this many nodes apart from the rest",
    "uint32_t layers // how many attend a cache",
    "uint64_t head_size // the bytes of the shards that come after those",
)
WIDTH = Record(
    "wire_width", "Only a plan in integer arithmetic has these.", "uint32_t tensor, width"
)
SHARD = Record(
    "wire_shard",
    "One QNN context: one job, and one file. The last three figures are guesses.",
    "npu_digest content",
    "uint64_t recipe_start, recipe_size // in the RECIPES that come with a new plan",
    "uint64_t graph_count",
    "uint64_t size, job_memory, job_ms",
)
BUCKET = Record(
    "wire_bucket",
    "It takes up to `tokens`, and is the one to use when at least `least` remain.",
    "uint32_t tokens, least, many_outputs, windows[2]",
    "uint32_t lanes // if not 0, it takes one token in each of so many streams",
)
PROGRAM = Record(
    "wire_program",
    "What runs one chunk. Each takes the next of the plan's ports, tables and calls.",
    "uint32_t port_count, table_size",
    "wire_bucket bucket",
    "uint32_t call_count, reserved",
)
CALL = Record(
    "wire_call",
    "One dispatch. It takes the next of the plan's ARGUMENTS, each a port's number as uint32.",
    "uint32_t shard, graph, argument_count",
)
PORT = Record(
    "wire_port",
    "One of a program's tensors, and how to fill it or where to put it. Outputs come last.",
    "uint32_t id, data_type // only format 2 has these",
    "uint32_t is_output, rank, dimensions[8], kind",
    "int32_t span, other",
    "uint32_t element_size",
    "uint32_t converts // the port holds float32 (1) or 16-bit codes (2), whatever the span's type",
    "uint32_t fill // an element for where the port is larger than the span",
    "int64_t ne[4], nb[4] // the port's bytes, along the span's axes",
    "int64_t args[5] // a RANGE's offset, a start in the table, FLOAT_s, or an INDEX's window",
)
ROTATION = Record(
    "wire_rotation",
    "One of the frequencies in a ROTARY port's table.",
    "float frequency, magnitude",
    "int32_t section // which of a token's positions it turns with",
    "int32_t factor // which element of `other` divides it",
)
LIMIT = Record(
    "wire_limit",
    "For the largest magnitude in a run of a PEAKS port. Outside it, no result is committed.",
    "float least, most",
    "int32_t tensor // if not WIRE_NONE, the magnitude times `factor` is this one's `inner`",
    "float factor",
    "uint32_t length // of the run",
)
COST = Record(
    "wire_cost",
    "What compiling the plans so far is expected to take.",
    "uint64_t shards, size, job_memory, job_ms",
)
FIT = Record(
    "wire_fit",
    "What the plans so far need of the device together, and what would fit. Sizes are in bytes.",
    "uint64_t graphs, spill, fits, domains_needed",
    "uint64_t domain_size, domain_count, maps_far // all 0 unless the device is an NPU",
    "uint64_t most_layers, most_cells // for -ngl and -c, or 0",
    "uint64_t machine_memory",
)

# Shards

CONTEXT = Record(
    "wire_context", "", "uint64_t spill_size // the spill-fill buffer that its largest graph needs"
)
ESTIMATE = Record(
    "wire_estimate",
    "What Qualcomm's compiler expects. Only some SoCs have estimates.",
    "uint64_t us, cycles, bytes_read, bytes_spilled, bytes_written, uncosted_ops",
)
GRAPH = Record(
    "wire_graph",
    'They are named "g0", "g1" and so on. Each takes the next of the shard\'s ENDS.',
    "uint32_t input_count, output_count",
    "wire_estimate estimate",
)
END = Record(
    "wire_end",
    "An input or output of a QNN graph.",
    "uint32_t id, data_type, size, rank, dimensions[8]",
)
