/* Rotation, the KV cache's writes, and the sharing of attention between threads. The page layout is
 * drawn in simd/attend.h. */
#include "backend/cpu/cpu.h"

#include <math.h>

enum { WORTHWHILE_TOKENS = 4 };

static void compute_angles(const void *context, uint64_t first, uint64_t end) {
    const nb_cpu_job *job = context;
    const nb_angles_op *op = &job->op->angles;
    for (uint64_t row = first; row < end; row++) {
        for (uint64_t pair = 0; pair < op->pairs; pair++) {
            float angle = (float)job->step->tokens[row].position * op->frequencies[pair];
            op->output[(row * op->pairs + pair) * 2] = cosf(angle) * op->magnitude;
            op->output[(row * op->pairs + pair) * 2 + 1] = sinf(angle) * op->magnitude;
        }
    }
}

void nb_cpu_angles(const nb_cpu_job *job) {
    nb_cpu_split(job->cpu, job->rows, WORTHWHILE_TOKENS, compute_angles, job);
}

static void rotate(const nb_attention_op *op, const float *from, const float *norm, const float *angles,
                   float *to) {
    size_t pairs = op->head_size / 2, step = op->split_halves ? 1 : 2, gap = op->split_halves ? pairs : 1;
    if (norm) {
        float factor = nb_inverse_rms(from, op->head_size, op->epsilon);
        for (size_t i = 0; i < op->head_size; i++)
            to[i] = from[i] * factor * norm[i];
        from = to;
    }
    for (size_t pair = 0; pair < pairs; pair++) {
        float first = from[pair * step], second = from[pair * step + gap];
        to[pair * step] = first * angles[2 * pair] - second * angles[2 * pair + 1];
        to[pair * step + gap] = first * angles[2 * pair + 1] + second * angles[2 * pair];
    }
}

static void rotate_and_store(const void *context, uint64_t first, uint64_t end) {
    const nb_cpu_job *job = context;
    const nb_attention_op *op = &job->op->attention;
    size_t size = op->head_size, padded = nb_padded_head_size(op->head_size);
    float key[NB_MAX_HEAD_SIZE] = {0};
    for (uint64_t row = first; row < end; row++) {
        const float *angles = op->angles + row * size;
        for (size_t head = 0; head < op->heads; head++) {
            float *query = op->queries + (row * op->heads + head) * size;
            rotate(op, query, op->query_norm, angles, query);
        }
        nb_step_token token = job->step->tokens[row];
        size_t slot = token.position % NB_PAGE_TOKENS;
        for (uint32_t head = 0; op->keys && head < op->kv_heads; head++) {
            size_t at = (row * op->kv_heads + head) * size;
            uint16_t *keys = nb_page_keys(op, token.pages[nb_pool_of(op)], head),
                     *values = keys + NB_PAGE_TOKENS * padded;
            rotate(op, op->keys + at, op->key_norm, angles, key);
            float factor = op->normalizes_values ? nb_inverse_rms(op->values + at, size, op->epsilon) : 1;
            for (size_t i = 0; i < size; i++) {
                keys[i * NB_PAGE_TOKENS + slot] = nb_float_to_half(nb_clamp_to_half(key[i]));
                values[slot * padded + i] = nb_float_to_half(nb_clamp_to_half(op->values[at + i] * factor));
            }
        }
    }
}

void nb_cpu_rope_store(const nb_cpu_job *job) {
    nb_cpu_split(job->cpu, job->rows, WORTHWHILE_TOKENS, rotate_and_store, job);
}

static size_t blocks_per_span(const nb_cpu_job *job) {
    const nb_attention_op *op = &job->op->attention;
    return nb_ceil_div((uint64_t)job->step->shape.longest_span * (op->heads / op->kv_heads), NB_QUERY_BLOCK);
}

/* Items go through one KV head at a time, which keeps its pages in the cache. */
static void attend_block(void *context, size_t item) {
    const nb_cpu_job *job = context;
    const nb_attention_op *op = &job->op->attention;
    size_t blocks = blocks_per_span(job), spans = job->step->shape.spans, sharing = op->heads / op->kv_heads;
    nb_span span = job->step->spans[item / blocks % spans];
    size_t first = item % blocks * NB_QUERY_BLOCK, queries = span.tokens * sharing;
    if (first >= queries)
        return;
    nb_query_block block = {.pages = job->step->pages,
                            .page_table = span.page_tables[nb_pool_of(op)],
                            .kv_head = (uint32_t)(item / blocks / spans)};
    for (size_t i = 0; i < NB_QUERY_BLOCK; i++) {
        size_t query = NB_MIN(first + i, queries - 1); /* a short block repeats its last query */
        size_t token = query / sharing, head = block.kv_head * sharing + query % sharing;
        block.positions[i] = span.first_position + (uint32_t)token;
        block.sinks[i] = op->sinks ? op->sinks[head] : -INFINITY;
        block.offsets[i] = ((span.first_token + token) * op->heads + head) * op->head_size;
    }
    job->cpu->tier->attend(op, &block);
}

void nb_cpu_attention(const nb_cpu_job *job) {
    nb_pool_run(job->cpu->pool, blocks_per_span(job) * job->step->shape.spans * job->op->attention.kv_heads,
                attend_block, (void *)job);
}
