/* The CPU back end's table, and how it shares work between threads. */
#include "backend/cpu/cpu.h"

#include "backend/backend.h"
#include "backend/host_memory.h"
#include "base/error.h"

#include <stdio.h>
#include <stdlib.h>

enum {
    MAX_ROUNDS = 8,
    WORTHWHILE_VALUES = 16384,
    UNCACHED_VALUES = 4 << 20,
    SCAN_BYTES = 4096,
    WORTHWHILE_COPY_BYTES = 1 << 20
};

/* Each round has a piece for every thread and covers half of what is left; the last covers all of it. Long
 * pieces keep a thread's prefetching useful, and the short ones at the end let threads finish together. */
typedef struct split {
    uint64_t count;
    uint64_t rounds;
    uint64_t pieces_per_round;
    nb_range_task *task;
    const void *context;
} split;

static void run_piece(void *context, size_t piece) {
    const split *work = context;
    uint64_t pieces = work->pieces_per_round, round = piece / pieces, left = work->count >> round;
    uint64_t start = work->count - left, length = round + 1 < work->rounds ? left - left / 2 : left;
    piece %= pieces;
    work->task(work->context, start + length * piece / pieces, start + length * (piece + 1) / pieces);
}

void nb_cpu_split(const nb_cpu *cpu, uint64_t count, uint64_t min_piece, nb_range_task *task,
                  const void *context) {
    uint64_t max_pieces = nb_ceil_div(count, NB_MAX(min_piece, 1));
    split work = {count, 1, NB_MIN(nb_pool_threads(cpu->pool), max_pieces), task, context};
    while (work.rounds < MAX_ROUNDS && max_pieces >> work.rounds >= work.pieces_per_round)
        work.rounds++;
    nb_pool_run(cpu->pool, work.rounds * work.pieces_per_round, run_piece, &work);
}

static void decode_rows(const void *context, uint64_t first, uint64_t end) {
    const nb_cpu_job *job = context;
    const nb_op *op = job->op;
    bool expands = op->kind == NB_OP_EXPAND;
    uint64_t values = (uint64_t)job->rows * (expands ? op->expand.source.columns : op->gather.columns);
    bool streaming = job->cpu->tier->streams_quickly && values >= UNCACHED_VALUES;
    if (expands)
        job->cpu->tier->expand(&op->expand, first, end, streaming);
    else
        job->cpu->tier->gather(&op->gather, first, end, streaming);
#ifdef __x86_64__
    __builtin_ia32_sfence();
#endif
}

static void run_op(const nb_cpu_job *job) {
    const nb_op *op = job->op;
    switch (op->kind) {
    case NB_OP_LINEAR:
    case NB_OP_LOGITS: nb_cpu_product(job); break;
    case NB_OP_EXPERTS: nb_cpu_experts(job); break;
    case NB_OP_EXPAND:
        nb_cpu_split(job->cpu, job->rows, WORTHWHILE_VALUES / op->expand.source.columns, decode_rows, job);
        break;
    case NB_OP_GATHER:
        nb_cpu_split(job->cpu, job->rows, WORTHWHILE_VALUES / op->gather.columns, decode_rows, job);
        break;
    case NB_OP_EMBED: nb_cpu_embed(job); break;
    case NB_OP_NORM: nb_cpu_norm(job); break;
    case NB_OP_ROUTE: nb_cpu_route(job); break;
    case NB_OP_ANGLES: nb_cpu_angles(job); break;
    case NB_OP_ROPE_STORE: nb_cpu_rope_store(job); break;
    case NB_OP_ATTENTION: nb_cpu_attention(job); break;
    case NB_OP_DELTA: nb_cpu_delta(job); break;
    case NB_OP_PICK_ROWS: nb_cpu_pick_rows(job); break;
    case NB_OP_TOP_K: nb_cpu_top_k(job); break;
    case NB_OP_LOGPROBS: nb_cpu_logprobs(job); break;
    case NB_OP_SAMPLE: nb_cpu_sample(job); break;
    }
}

static nb_status run(void *state, nb_program *program, const nb_step *step) {
    for (const nb_op *op = program->ops; op < program->ops + program->count; op++) {
        nb_cpu_job job = {state, op, step, nb_op_rows(op, &step->shape), program->workspace};
        if (job.rows)
            run_op(&job);
    }
    return NB_OK;
}

static uint64_t workspace_bytes(const nb_op *op, uint32_t rows) {
    switch (op->kind) {
    case NB_OP_LINEAR:
    case NB_OP_LOGITS: return nb_cpu_product_workspace(&op->product, rows);
    case NB_OP_EXPERTS: return nb_cpu_experts_workspace(&op->experts, rows);
    case NB_OP_ATTENTION: return nb_cpu_attention_workspace();
    case NB_OP_DELTA: return nb_cpu_delta_workspace(&op->delta, rows);
    default: return 0;
    }
}

static bool supports(nb_layout layout) {
    return nb_layout_exists(layout) && (nb_holds_floats(layout) || nb_cpu_has_kernel(layout));
}

static uint64_t packed_bytes(const nb_packed *matrix) {
    return nb_size_mul((uint64_t)matrix->experts * nb_panel_count(matrix->rows), nb_panel_bytes(matrix));
}

typedef struct packing {
    const nb_rows *source;
    const nb_packed *matrix;
} packing;

static void pack_panels(const void *context, uint64_t first, uint64_t end) {
    const packing *work = context;
    for (uint64_t panel = first; panel < end; panel++)
        nb_pack_panel(work->source, work->matrix, panel);
}

static nb_status pack(void *state, const nb_rows *source, const nb_packed *matrix) {
    nb_cpu_split(state, (uint64_t)matrix->experts * nb_panel_count(matrix->rows), 1, pack_panels,
                 &(packing){source, matrix});
    return NB_OK;
}

typedef struct transfer {
    const nb_cpu *cpu;
    uint8_t *to;
    const uint8_t *from;
} transfer;

static void copy_bytes(const void *context, uint64_t first, uint64_t end) {
    const transfer *work = context;
    memcpy(work->to + first, work->from + first, end - first);
}

static nb_status copy(void *state, void *to, const void *from, uint64_t bytes, bool to_host) {
    (void)to_host;
    nb_cpu_split(state, bytes, WORTHWHILE_COPY_BYTES, copy_bytes, &(transfer){state, to, from});
    return NB_OK;
}

static void scan_pages(const void *context, uint64_t first, uint64_t end) {
    const transfer *work = context;
    volatile uint32_t seen =
        work->cpu->tier->scan(work->from + first * SCAN_BYTES, (end - first) * SCAN_BYTES);
    (void)seen;
}

static nb_status scan(void *state, const void *memory, uint64_t bytes) {
    nb_cpu_split(state, bytes / SCAN_BYTES, 1, scan_pages, &(transfer){state, NULL, memory});
    return NB_OK;
}

static nb_status open_cpu(const char *variant, uint32_t threads, void **state, char *description) {
    nb_cpu opened;
    NB_TRY(nb_cpu_find_tier(variant, &opened.tier));
    NB_TRY(nb_pool_create(threads, &opened.pool));
    nb_cpu *cpu = malloc(sizeof *cpu);
    if (!cpu) {
        nb_pool_free(opened.pool);
        return NB_FAIL_MEMORY();
    }
    *cpu = opened;
    *state = cpu;
    threads = nb_pool_threads(cpu->pool);
    snprintf(description, NB_DESCRIPTION_BYTES, "cpu:%s (%u thread%s)", cpu->tier->name, threads,
             threads == 1 ? "" : "s");
    return NB_OK;
}

static void close_cpu(void *state) {
    nb_pool_free(((nb_cpu *)state)->pool);
    free(state);
}

const nb_backend nb_cpu_backend = {
    .name = "cpu",
    .uses_host_memory = true,
    .quantizes_cache = true,
    .open = open_cpu,
    .close = close_cpu,
    .allocate = nb_host_allocate,
    .free = nb_host_free,
    .copy = copy,
    .wait = nb_host_wait,
    .scan = scan,
    .supports = supports,
    .packed_bytes = packed_bytes,
    .pack = pack,
    .workspace_bytes = workspace_bytes,
    .run = run,
};
