// Written by `python -m ggml_npu.wire.header` from ggml_npu/wire/schema.py. Edit that.
#pragma once

#include <stdint.h>

#define WIRE_VERSION (4)
#define WIRE_NONE (-1)
#define WIRE_SOURCES (10)
#define WIRE_RANK (8)
#define WIRE_GROUPS (8)
#define WIRE_LANES (4)
#define WIRE_TRIAL_LANES (255)
#define WIRE_WINDOWS (32)
#define WIRE_WATCH_LIMIT (32768)
#define WIRE_WHOLE_LIMIT (2048)
#define WIRE_JOB_MB (2400)
#define WIRE_SMALL_CHUNK (32)
#define WIRE_LARGE_CHUNK (128)
#define WIRE_DECODE_OP "DECODE_EXPERTS"
#define WIRE_MASKED_F16 (64339)
#define WIRE_MASKED_F32 (3345637376)
#define WIRE_SAVING (4294967295)
#define WIRE_MAGIC "ggml-npu"
#define WIRE_LABEL_FILE "ggml-npu.bundle"
#define CACHE_SIGNATURE "step"
#define CACHE_PLAN "plan"
#define CACHE_SHARD "graph"
#define CACHE_PACKAGES "packages"
#define CACHE_SUPPORT "ops"
#define CACHE_LOCK "lock"
#define CACHE_MISS "request"
#define CACHE_LEARNED "learned"
#define CACHE_UNFINISHED "unfinished"
#define WIRE_COUNTERS(X) X(splits) X(dispatches) X(compiles) X(loads) X(compiler_starts) X(registrations) X(bytes_copied) X(host_us) X(execute_us) X(compile_us) X(load_us) X(cpu_splits) X(cpu_expert_blocks)

// What the plugin asks, what the compiler answers, and what both say meanwhile.
enum {
    FRAME_SUPPORTS = 1,
    FRAME_FIND_SIGNATURE = 2,
    FRAME_PLAN = 3,
    FRAME_COMPILE = 4,
    FRAME_VALIDATE = 5,
    FRAME_FIND_PACKAGES = 6,
    FRAME_RESULT = 16,
    FRAME_REFUSAL = 17,
    FRAME_ERROR = 18,
    FRAME_WEIGHT = 19,
};

// Each holds records of a like name, or else text or plain bytes.
enum {
    SECTION_TENSORS = 1,
    SECTION_CONSTANTS = 2,
    SECTION_SCOPE = 3,
    SECTION_SIGNATURE = 4,
    SECTION_PLAN = 5,
    SECTION_SHARDS = 6,
    SECTION_PROGRAMS = 7,
    SECTION_PORTS = 8,
    SECTION_TABLES = 9,
    SECTION_CALLS = 10,
    SECTION_ARGUMENTS = 11,
    SECTION_TITLE = 12,
    SECTION_NOTE = 13,
    SECTION_RECIPES = 14,
    SECTION_CONTEXT = 15,
    SECTION_GRAPHS = 16,
    SECTION_ENDS = 17,
    SECTION_BINARY = 18,
    SECTION_MODEL = 19,
    SECTION_STORED = 20,
    SECTION_DIGEST = 21,
    SECTION_PATHS = 22,
    SECTION_GROUPS = 23,
    SECTION_ROLES = 24,
    SECTION_TERMS = 25,
    SECTION_WHY_STATIC = 30,
    SECTION_WIDTHS = 31,
    SECTION_SEEN = 40,
    SECTION_LESSONS = 41,
    SECTION_REFUSAL = 42,
};

// Its bytes are baked in; what the graph writes to it must reach memory; it outlives that.
enum {
    TENSOR_CONSTANT = 1,
    TENSOR_KEPT = 2,
    TENSOR_PERSISTENT = 4,
};

// VIEW has the span's elements, and RANGE its bytes as they lie. INDEX has row numbers as int32,
// checked and moved into a window. ROWS is an output whose rows go where the `other` span says. ROTARY
// has cosines, then sines, of the span's positions. BLANK has zeros, since QNN wants every graph to
// have an input. SCRATCH passes from one call to a later one, and has no span. PEAKS is an output with
// no span, and a wire_limit for each run of it in the table. OPERAND is an output of the rows that the
// matrix `other` multiplied to make the span, whose highest elements the host then computes again.
enum {
    PORT_VIEW = 0,
    PORT_RANGE = 1,
    PORT_INDEX = 2,
    PORT_ROWS = 3,
    PORT_ROTARY = 4,
    PORT_BLANK = 5,
    PORT_SCRATCH = 6,
    PORT_PEAKS = 7,
    PORT_OPERAND = 8,
};

// What integer arithmetic made of a matrix or a cache, or of a node that it left wider.
enum {
    WIDTH_FOUR_BITS = 0,
    WIDTH_EIGHT_BITS = 1,
    WIDTH_SENSITIVE = 2,
    WIDTH_NO_INTEGER_FORM = 3,
    WIDTH_SCALED_ROWS = 4,
};

// A batch has TOKENS in each of its STREAMS, whose caches start with FIRST_STREAM. OUTPUTS and PICKS
// are the lengths of lists of tokens. Each group shows so many CELLS, and a cache with no list of cell
// numbers is written from FIRST_CELL on. A recurrent state has SLOTS, of which the batch takes those
// from FIRST_SLOT on, and MOVED more follow them. If CLEARED, CLEARED_SLOT starts from zero.
// TOKENS_AGAIN equals TOKENS, and makes their square. For drafting, the slots lie in SAVES planes,
// which get the states after each of the batch's last SAVED tokens.
enum {
    VAR_TOKENS = 0,
    VAR_STREAMS = 1,
    VAR_FIRST_STREAM = 2,
    VAR_OUTPUTS = 3,
    VAR_CELLS = 4,
    VAR_FIRST_CELL = 12,
    VAR_PICKS = 13,
    VAR_SLOTS = 14,
    VAR_FIRST_SLOT = 15,
    VAR_MOVED = 16,
    VAR_CLEARED = 17,
    VAR_CLEARED_SLOT = 18,
    VAR_TOKENS_AGAIN = 19,
    VAR_SAVES = 20,
    VAR_SAVED = 21,
    VAR_COUNT = 22,
};

// The first of each kind of number in a wire_tensor. Parameters count as int32.
enum {
    SLOT_OFFSET = 0,
    SLOT_NE = 1,
    SLOT_NB = 5,
    SLOT_PARAMS = 9,
    SLOT_COUNT = 25,
};

// A CACHE is a view of `start` bytes into its root, whose new rows go to the group's CELLS: a list
// with `channels` numbers for each token, or with no channels a run of cells. A MASK is padded with
// hidden cells. It and what is BY_CELL have the chunk's own cells after a cache's window. OUTPUTS
// lists tokens in their order. Or else PICKS lists tokens, and OUTPUTS lists picks. Then a PICKED_MASK
// has the picks' rows of its group's mask, and PICKED their numbers in the tensor `start`. A STATE is
// a root with a slot in each row. SOURCES lists where the batch's slots and the moved ones come from,
// less the first `start`, or if that is negative less the batch's. A TAIL is a view of the last real
// tokens along its root's axis `start`. What is SCANNED has a state in the rows after its real tokens.
// A node that SAVES writes a state to `start` planes. Its program has an output for each token whose
// state it gives, bound to that node's span in a further lane. PAIRS is like what is BY_CELL, with all
// its rows in one. With no group, its cells are tokens. The cells of a group that is ENCODED are an
// encoder's outputs, and one plan has all its windows. What is UNMASKED attends all its group's cells,
// and has in its span a mask that hides the rest.
enum {
    ROLE_CACHE = 1,
    ROLE_CELLS = 2,
    ROLE_MASK = 3,
    ROLE_BY_CELL = 4,
    ROLE_OUTPUTS = 5,
    ROLE_STATE = 6,
    ROLE_SOURCES = 7,
    ROLE_TAIL = 8,
    ROLE_PICKS = 9,
    ROLE_PICKED = 10,
    ROLE_PICKED_MASK = 11,
    ROLE_SCANNED = 12,
    ROLE_SAVES = 13,
    ROLE_PAIRS = 14,
    ROLE_ENCODED = 15,
    ROLE_UNMASKED = 16,
};

// With COMPILE_ONLY, QNN executes nothing, so results are meaningless. With SKIP, a compute returns at
// once. With PLAN_ONLY, it only adds to the cost.
enum {
    NPU_RUN = 0,
    NPU_COMPILE_ONLY = 1,
    NPU_SKIP = 2,
    NPU_PLAN_ONLY = 3,
};

// The `args` of a VIEW or of ROWS in float32. The device has the span's values over two to the
// EXPONENT. Of an input that is WATCHED, none may exceed WIRE_WATCH_LIMIT there. An output with a
// BASE, which is an input's number plus 1, is added to that input's elements from BASE_START on. With
// BASE_ROWS, likewise, it is added to the rows of them which that input lists.
enum {
    FLOAT_WATCHED = 0,
    FLOAT_EXPONENT = 1,
    FLOAT_BASE = 2,
    FLOAT_BASE_ROWS = 3,
    FLOAT_BASE_START = 4,
};

// Messages and files are runs of sections: this, then `size` bytes, padded to its own size. A reader
// skips the tags that it does not know, so a format grows by a new one.
typedef struct {
    uint64_t tag, size, reserved[6];
} wire_section;
_Static_assert(sizeof(wire_section) == 64, "it has no padding");

typedef struct {
    uint64_t low, high;
} npu_digest;
_Static_assert(sizeof(npu_digest) == 16, "it has no padding");

// docs/usage.md describes each.
typedef struct {
    uint64_t splits, dispatches, compiles, loads, compiler_starts, registrations, bytes_copied, host_us, execute_us, compile_us, load_us, cpu_splits, cpu_expert_blocks;
} wire_stats;
_Static_assert(sizeof(wire_stats) == 104, "it has no padding");

// It comes before each message.
typedef struct {
    uint64_t kind, size;
} wire_frame;
_Static_assert(sizeof(wire_frame) == 16, "it has no padding");

// It comes before the content of each stored file. Every version starts with its first two.
typedef struct {
    char magic[8];
    uint32_t version, reserved;
    npu_digest checksum; // of the whole file, with zeros here
    npu_digest key;
    char device[16], description[128];
} wire_file;
_Static_assert(sizeof(wire_file) == 192, "it has no padding");

// Whom a plan or a shard was made for.
typedef struct {
    npu_digest digest; // of its largest weight
    uint64_t size; // of that weight
    char path[1000]; // of the file that the weight was mapped from, if any
} wire_model;
_Static_assert(sizeof(wire_model) == 1024, "it has no padding");

// What a bundle was compiled for.
typedef struct {
    uint64_t format; // first in every version
    npu_digest identity;
    uint32_t soc, vtcm_mb, for_hardware, max_nodes;
    char device[16], build[64], version[32], compiler[72];
    char forms[1024]; // of decoder that it holds, in words
    char cpu_ops[2048];
} wire_label;
_Static_assert(sizeof(wire_label) == 3296, "it has no padding");

// What C stores with Python's list of packages, to see whether that still holds.
typedef struct {
    npu_digest stamp; // of the paths
    npu_digest python; // of its folder
} wire_witness;
_Static_assert(sizeof(wire_witness) == 32, "it has no padding");

// A saved compile request is this, a snapshot, then a digest of each of its constants.
typedef struct {
    npu_digest identity;
    uint32_t tensor_count, constant_count, is_static, reserved;
    char form[96];
} wire_saved;
_Static_assert(sizeof(wire_saved) == 128, "it has no padding");

// A snapshot is an array of these, each after the tensors that it refers to.
typedef struct {
    char op[24]; // empty unless this graph computes the tensor
    uint32_t type, flags;
    int32_t root; // the tensor that owns the memory
    int32_t sources[10];
    char params[64];
    uint32_t reserved;
    int64_t offset, ne[4], nb[4];
} wire_tensor;
_Static_assert(sizeof(wire_tensor) == 216, "it has no padding");

// A snapshot's constant, or the part of it that the compiler asks for.
typedef struct {
    npu_digest digest;
    uint64_t offset, size;
} wire_constant;
_Static_assert(sizeof(wire_constant) == 32, "it has no padding");

// Which graphs of a signature to plan.
typedef struct {
    uint32_t signature_size; // 0 to compile the snapshot for its own shapes
    uint32_t many_outputs, windows[2];
    uint32_t for_hardware; // the simulator cannot load graphs that share their weights
    uint32_t is_whole; // every window, with few outputs and with many
} wire_scope;
_Static_assert(sizeof(wire_scope) == 24, "it has no padding");

// What ggml's CPU has met in a tensor, or zeros. A request has one for each tensor, or none.
typedef struct {
    float peak; // the largest finite magnitude
    float quiet; // the root mean square of its quietest row that is not all zeros
    float inner; // the largest magnitude inside its op, such as that of attention's scores
    uint32_t has_infinities; // or numbers so low that they stand for one
} wire_seen;
_Static_assert(sizeof(wire_seen) == 16, "it has no padding");

// What is stored of a model's node, in the order of the keys. See native/check/learned.c.
typedef struct {
    uint64_t key;
    wire_seen seen;
} wire_lesson;
_Static_assert(sizeof(wire_lesson) == 24, "it has no padding");

// A signature is this, with its GROUPS, ROLES and TERMS. See shapes/signature.py.
typedef struct {
    uint32_t tensor_count;
    uint32_t cut; // if not 0 it says no more: take this many nodes apart from the rest
    uint32_t lanes; // how many streams can each decode a token in one run, or 0
    uint32_t fuses; // its attention is that of lower/attention/kv_attention.py
    uint32_t shortest, lengths[5]; // a batch that cannot be divided is padded to one of these
} wire_signature;
_Static_assert(sizeof(wire_signature) == 40, "it has no padding");

// The caches and masks that number their cells alike. A sliding window makes a second group. Those
// beyond a bucket's two show as many cells as the first does.
typedef struct {
    int64_t cells; // of one stream
    int64_t windows[32]; // the counts of cells that graphs are made for, up to `cells`
} wire_group;
_Static_assert(sizeof(wire_group) == 264, "it has no padding");

// A tensor that is not just narrowed to a chunk's tokens and padded with zeros.
typedef struct {
    int32_t tensor, kind, group;
    int32_t transposed; // ggml stores this cache with its cells innermost
    int32_t order[3]; // how QNN wants 0 channels, 1 cells and 2 heads, from the innermost
    int32_t heads;
    int64_t channels, start;
} wire_role;
_Static_assert(sizeof(wire_role) == 48, "it has no padding");

// The factor times each variable whose bit is set. Neighbours of one slot add up.
typedef struct {
    uint32_t tensor, slot, variables;
    uint32_t ignored; // the compiler takes it to be so, but any value will do
    int64_t factor;
} wire_term;
_Static_assert(sizeof(wire_term) == 24, "it has no padding");

typedef struct {
    uint32_t cut; // if not 0 there is no program: plan this many nodes apart from the rest
    uint32_t layers; // how many attend a cache
    uint64_t head_size; // the bytes of the shards that come after those
} wire_plan;
_Static_assert(sizeof(wire_plan) == 16, "it has no padding");

// Only a plan in integer arithmetic has these.
typedef struct {
    uint32_t tensor, width;
} wire_width;
_Static_assert(sizeof(wire_width) == 8, "it has no padding");

// One QNN context: one job, and one file. The last three figures are guesses.
typedef struct {
    npu_digest content;
    uint64_t recipe_start, recipe_size; // in the RECIPES that come with a new plan
    uint64_t graph_count;
    uint64_t size, job_memory, job_ms;
} wire_shard;
_Static_assert(sizeof(wire_shard) == 64, "it has no padding");

// It takes up to `tokens`, and is the one to use when at least `least` remain.
typedef struct {
    uint32_t tokens, least, many_outputs, windows[2];
    uint32_t lanes; // if not 0, it takes one token in each of so many streams
} wire_bucket;
_Static_assert(sizeof(wire_bucket) == 24, "it has no padding");

// What runs one chunk. Each takes the next of the plan's ports, tables and calls.
typedef struct {
    uint32_t port_count, table_size;
    wire_bucket bucket;
    uint32_t call_count, reserved;
} wire_program;
_Static_assert(sizeof(wire_program) == 40, "it has no padding");

// One dispatch. It takes the next of the plan's ARGUMENTS, each a port's number as uint32.
typedef struct {
    uint32_t shard, graph, argument_count;
} wire_call;
_Static_assert(sizeof(wire_call) == 12, "it has no padding");

// One of a program's tensors, and how to fill it or where to put it. Outputs come last.
typedef struct {
    uint32_t id, data_type; // only format 2 has these
    uint32_t is_output, rank, dimensions[8], kind;
    int32_t span, other;
    uint32_t element_size;
    uint32_t converts; // the port holds float32 (1) or 16-bit codes (2), whatever the span's type
    uint32_t fill; // an element for where the port is larger than the span
    int64_t ne[4], nb[4]; // the port's bytes, along the span's axes
    int64_t args[5]; // a RANGE's offset, a start in the table, FLOAT_s, or an INDEX's window
} wire_port;
_Static_assert(sizeof(wire_port) == 176, "it has no padding");

// One of the frequencies in a ROTARY port's table.
typedef struct {
    float frequency, magnitude;
    int32_t section; // which of a token's positions it turns with
    int32_t factor; // which element of `other` divides it
} wire_rotation;
_Static_assert(sizeof(wire_rotation) == 16, "it has no padding");

// For the largest magnitude in a run of a PEAKS port. Outside it, no result is committed.
typedef struct {
    float least, most;
    int32_t tensor; // if not WIRE_NONE, the magnitude times `factor` is this one's `inner`
    float factor;
    uint32_t length; // of the run
} wire_limit;
_Static_assert(sizeof(wire_limit) == 20, "it has no padding");

// What compiling the plans so far is expected to take.
typedef struct {
    uint64_t shards, size, job_memory, job_ms;
} wire_cost;
_Static_assert(sizeof(wire_cost) == 32, "it has no padding");

// What the plans so far need of the device together, and what would fit. Sizes are in bytes.
typedef struct {
    uint64_t graphs, spill, fits, domains_needed;
    uint64_t domain_size, domain_count, maps_far; // all 0 unless the device is an NPU
    uint64_t most_layers, most_cells; // for -ngl and -c, or 0
    uint64_t machine_memory;
} wire_fit;
_Static_assert(sizeof(wire_fit) == 80, "it has no padding");

typedef struct {
    uint64_t spill_size; // the spill-fill buffer that its largest graph needs
} wire_context;
_Static_assert(sizeof(wire_context) == 8, "it has no padding");

// What Qualcomm's compiler expects. Only some SoCs have estimates.
typedef struct {
    uint64_t us, cycles, bytes_read, bytes_spilled, bytes_written, uncosted_ops;
} wire_estimate;
_Static_assert(sizeof(wire_estimate) == 48, "it has no padding");

// They are named "g0", "g1" and so on. Each takes the next of the shard's ENDS.
typedef struct {
    uint32_t input_count, output_count;
    wire_estimate estimate;
} wire_graph;
_Static_assert(sizeof(wire_graph) == 56, "it has no padding");

// An input or output of a QNN graph.
typedef struct {
    uint32_t id, data_type, size, rank, dimensions[8];
} wire_end;
_Static_assert(sizeof(wire_end) == 48, "it has no padding");
