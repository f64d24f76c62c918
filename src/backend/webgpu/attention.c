/* The rotation, the KV cache and attention. A cache past the binding limit takes a dispatch for each window
 * of its pages. */
#include "backend/cache_codes.h"
#include "backend/webgpu/gpu.h"

/* A small step splits each head's keys until there are about this many workgroups. */
enum { ENOUGH_WORKGROUPS = 512, MAX_SPLITS = 8 };

typedef struct page_window {
    uint64_t first, pool_pages;
    uint32_t pages;
} page_window;

static bool has_codes(const nb_attention_op *op) {
    return op->cache_type != NB_CACHE_F16;
}

static nb_wgsl_element cache_element(const nb_attention_op *op) {
    return has_codes(op) ? NB_WGSL_U32 : NB_WGSL_VEC4U;
}

static uint64_t cache_items(const nb_attention_op *op, uint64_t bytes) {
    return bytes / nb_wgsl_unit(cache_element(op));
}

#define HEAD_VALUES(op, window)                                                                              \
    nb_wgsl_uint("heads", (op)->heads), nb_wgsl_uint("kv_heads", (op)->kv_heads),                            \
        nb_wgsl_uint("size", (op)->head_size), nb_wgsl_uint("pool", nb_pool_of(op)),                         \
        nb_wgsl_uint("page_stride", cache_items(op, (op)->page_stride * sizeof *(op)->cache)),               \
        nb_wgsl_uint("head_stride", cache_items(op, nb_page_head_bytes((op)->cache_type, (op)->head_size))), \
        nb_wgsl_uint("first_page", (window).first), nb_wgsl_uint("window_pages", (window).pages)

static nb_status first_window(nb_webgpu *gpu, const nb_attention_op *op, page_window *window) {
    uint64_t page_bytes = op->page_stride * sizeof *op->cache;
    *window = (page_window){.pool_pages = nb_webgpu_items_from(gpu, op->cache, page_bytes)};
    return nb_webgpu_window(gpu, page_bytes, &window->pages);
}

static void *head_rows(const nb_webgpu_job *job, const float *array, uint64_t heads) {
    return nb_webgpu_rows(job, array, heads * job->op->attention.head_size * sizeof *array);
}

nb_status nb_webgpu_angles(const nb_webgpu_job *job) {
    const nb_angles_op *op = &job->op->angles;
    nb_webgpu_launch launch = {
        {nb_wgsl_angles},
        .workgroups = job->rows,
        .arrays = {{"tokens", NB_WGSL_VEC4U, job->step->tokens + job->first},
                   {"frequencies", NB_WGSL_F32, op->frequencies},
                   {"output", NB_WGSL_F32, op->output + job->first * op->pairs * 2}},
        .values = {nb_wgsl_uint("pairs", op->pairs), nb_wgsl_float("magnitude", op->magnitude)}};
    return nb_webgpu_dispatch(job->gpu, &launch);
}

/* For the tokens at these places in their pages. */
static nb_status rotate_slots(const nb_webgpu_job *job, uint32_t first_slot, uint32_t end_slot) {
    const nb_attention_op *op = &job->op->attention;
    page_window window;
    NB_TRY(first_window(job->gpu, op, &window));
    for (; window.first < window.pool_pages; window.first += window.pages) {
        uint64_t first_job = window.first ? op->heads : 0; /* the queries turn only once */
        uint64_t jobs = op->heads + (op->keys ? 2 * op->kv_heads : 0) - first_job;
        nb_webgpu_launch launch = {
            {nb_wgsl_rope, nb_wgsl_page, has_codes(op) ? nb_wgsl_write_codes : nb_wgsl_write_halves},
            .cache_type = op->cache_type,
            .constant = nb_wgsl_uint("PADDED_SIZE", nb_padded_head_size(op->head_size)),
            .workgroups = job->rows * jobs,
            .arrays = {{"queries", NB_WGSL_F32, head_rows(job, op->queries, op->heads)},
                       {"keys", NB_WGSL_F32, head_rows(job, op->keys, op->kv_heads)},
                       {"values", NB_WGSL_F32, op->keys ? head_rows(job, op->values, op->kv_heads) : NULL},
                       {"angles", NB_WGSL_F32, head_rows(job, op->angles, 1)},
                       {"query_norm", NB_WGSL_F32, op->query_norm},
                       {"key_norm", NB_WGSL_F32, op->key_norm},
                       {"tokens", NB_WGSL_VEC4U, job->step->tokens + job->first},
                       {"cache", has_codes(op) ? NB_WGSL_ATOMIC_U32 : NB_WGSL_VEC4U,
                        nb_page_keys(op, window.first, 0)}},
            .values = {HEAD_VALUES(op, window), nb_wgsl_uint("first_job", first_job),
                       nb_wgsl_uint("jobs", jobs), nb_wgsl_uint("split_halves", op->split_halves),
                       nb_wgsl_uint("normalizes_values", op->normalizes_values),
                       nb_wgsl_float("epsilon", op->epsilon), nb_wgsl_float("query_growth", op->query_growth),
                       nb_wgsl_uint("growth_period", op->growth_period),
                       nb_wgsl_uint("first_slot", first_slot), nb_wgsl_uint("end_slot", end_slot),
                       nb_wgsl_float("max_share", NB_MAX_SHARE)}};
        NB_TRY(nb_webgpu_dispatch(job->gpu, &launch));
    }
    return NB_OK;
}

nb_status nb_webgpu_rope_store(const nb_webgpu_job *job) {
    bool anchors_first = nb_writes_anchors_first(&job->op->attention, &job->step->shape);
    if (anchors_first)
        NB_TRY(rotate_slots(job, 0, 1));
    return rotate_slots(job, anchors_first, NB_PAGE_TOKENS);
}

static uint64_t part_bytes(const nb_attention_op *op) {
    return (4 + nb_padded_head_size(op->head_size)) * sizeof(float);
}

uint64_t nb_webgpu_attention_row_bytes(const nb_attention_op *op) {
    return op->heads * part_bytes(op);
}

uint64_t nb_webgpu_attention_workspace(const nb_attention_op *op, uint32_t rows) {
    return NB_MAX((uint64_t)rows * op->heads, ENOUGH_WORKGROUPS) * part_bytes(op);
}

nb_status nb_webgpu_attention(const nb_webgpu_job *job) {
    const nb_attention_op *op = &job->op->attention;
    const nb_step *step = job->step;
    uint32_t max_parts;
    NB_TRY(nb_webgpu_window(job->gpu, part_bytes(op), &max_parts));
    uint64_t heads = (uint64_t)job->rows * op->heads, splits = NB_MIN(ENOUGH_WORKGROUPS, max_parts) / heads;
    splits = NB_MAX(NB_MIN(splits, MAX_SPLITS), 1);
    page_window window;
    NB_TRY(first_window(job->gpu, op, &window));
    for (; window.first < window.pool_pages; window.first += window.pages) {
        nb_webgpu_launch launch = {
            {nb_wgsl_attend, nb_wgsl_page, nb_wgsl_span,
             has_codes(op) ? nb_wgsl_read_codes : nb_wgsl_read_halves},
            .cache_type = op->cache_type,
            .constant = nb_wgsl_uint("PADDED_SIZE", nb_padded_head_size(op->head_size)),
            .workgroups = splits * op->heads * step->shape.spans * step->shape.longest_span,
            .arrays = {{"queries", NB_WGSL_F32, head_rows(job, op->queries, op->heads)},
                       {"spans", NB_WGSL_U32, step->spans},
                       {"pages", NB_WGSL_U32, step->pages},
                       {"cache", cache_element(op), nb_page_keys(op, window.first, 0)},
                       {"parts", NB_WGSL_VEC4F, job->workspace},
                       {"overflow", NB_WGSL_U32, op->overflow}},
            .values = {HEAD_VALUES(op, window), nb_wgsl_uint("splits", splits),
                       nb_wgsl_uint("is_last_window", window.first + window.pages >= window.pool_pages),
                       nb_wgsl_uint("longest_span", step->shape.longest_span),
                       nb_wgsl_uint("first_token", job->first), nb_wgsl_uint("tokens", job->rows),
                       nb_wgsl_uint("window", op->window), nb_wgsl_float("scale", op->scale),
                       nb_wgsl_float("softcap", op->softcap)}};
        NB_TRY(nb_webgpu_dispatch(job->gpu, &launch));
    }
    nb_webgpu_launch merge = {{nb_wgsl_merge},
                              .workgroups = heads,
                              .arrays = {{"parts", NB_WGSL_VEC4F, job->workspace},
                                         {"sinks", NB_WGSL_F32, op->sinks},
                                         {"gates", NB_WGSL_F32, head_rows(job, op->gates, op->heads)},
                                         {"output", NB_WGSL_F32, head_rows(job, op->output, op->heads)}},
                              .values = {nb_wgsl_uint("heads", op->heads),
                                         nb_wgsl_uint("size", op->head_size), nb_wgsl_uint("splits", splits),
                                         nb_wgsl_uint("part_stride", part_bytes(op) / 16)}};
    return nb_webgpu_dispatch(job->gpu, &merge);
}
