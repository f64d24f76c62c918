/* The rotation, the paged cache and attention, against float64, in prefill and token by token. */
#include "backend/device.h"
#include "base/arena.h"
#include "devices.h"

#include <math.h>

enum { MOST_STEP_TOKENS = 128, MOST_COMPANIONS = 40 };

typedef struct scene {
    uint32_t heads, kv_heads, size, window, length;
    bool uniform;        /* equal scores, and every value 100 */
    uint32_t companions; /* other sequences in each step, of one token each */
} scene;

typedef struct arrays {
    float *queries, *keys, *values, *frequencies, *output;
} arrays;

static float *random_floats(nb_arena *arena, size_t count, uint32_t seed) {
    float *values = nb_arena_array(arena, count, sizeof *values);
    for (size_t i = 0; i < count; i++) {
        seed = seed * 1664525 + 1013904223;
        values[i] = (float)(seed >> 8) * 0x1p-22F - 2;
    }
    return values;
}

/* Rotating both by their positions is rotating the query by the distance. */
static double score(const scene *s, const arrays *host, size_t token, size_t head, size_t key) {
    const float *q = host->queries + (token * s->heads + head) * s->size;
    const float *k = host->keys + (key * s->kv_heads + head / (s->heads / s->kv_heads)) * s->size;
    double sum = 0;
    for (size_t i = 0; i < s->size; i += 2) {
        double angle = (double)(token - key) * host->frequencies[i / 2];
        sum += (q[i] * k[i] + q[i + 1] * k[i + 1]) * cos(angle) +
               (q[i] * k[i + 1] - q[i + 1] * k[i]) * sin(angle);
    }
    return sum / sqrt(s->size);
}

static void check_head(const scene *s, const arrays *host, size_t token, size_t head) {
    double total = 0, sums[NB_MAX_HEAD_SIZE] = {0}, error = 0, norm = 0;
    for (size_t key = 0; key <= token; key++) {
        double weight = s->window && token - key >= s->window ? 0 : exp(score(s, host, token, head, key));
        total += weight;
        for (size_t i = 0; i < s->size; i++)
            sums[i] +=
                weight * host->values[(key * s->kv_heads + head / (s->heads / s->kv_heads)) * s->size + i];
    }
    for (size_t i = 0; i < s->size; i++) {
        error += pow(host->output[(token * s->heads + head) * s->size + i] - sums[i] / total, 2);
        norm += pow(sums[i] / total, 2);
    }
    if (!(sqrt(error / norm) <= (s->uniform ? 1e-5 : 5e-3))) /* the cache is f16 */
        fail_msg("error %g: size %u, length %u, token %zu, head %zu", sqrt(error / norm), s->size, s->length,
                 token, head);
}

typedef struct rig {
    nb_device *device;
    nb_memory owned[16];
    size_t owned_count;
} rig;

static void *place(rig *r, const void *host, uint64_t bytes) {
    nb_memory *memory = &r->owned[r->owned_count++];
    assert_ok(nb_device_allocate(r->device, bytes, memory));
    if (host)
        assert_ok(nb_device_copy(r->device, *memory, nb_host(host, bytes)));
    return memory->data;
}

static void release(rig *r, size_t keep) {
    while (r->owned_count > keep)
        nb_device_deallocate(r->device, r->owned[--r->owned_count]);
}

static void run_step(rig *r, const scene *s, const arrays *host, nb_attention_op op, const uint32_t *pages,
                     uint32_t first, uint32_t count) {
    nb_step_token tokens[MOST_STEP_TOKENS + MOST_COMPANIONS];
    nb_span spans[MOST_STEP_TOKENS / NB_SPAN_TOKENS + MOST_COMPANIONS];
    nb_step step = {.shape = {.tokens = count,
                              .spans = (uint32_t)nb_ceil_div(count, NB_SPAN_TOKENS),
                              .longest_span = NB_MIN(count, NB_SPAN_TOKENS)},
                    .host_spans = spans};
    for (uint32_t i = 0; i < count; i++) {
        uint32_t page = pages[(first + i) / NB_PAGE_TOKENS];
        tokens[i] = (nb_step_token){0, first + i, {page, page}};
        if (i % NB_SPAN_TOKENS == 0)
            spans[i / NB_SPAN_TOKENS] = (nb_span){i, NB_MIN(count - i, NB_SPAN_TOKENS), first + i, {0}};
    }
    int32_t page_count = (int32_t)nb_ceil_div(s->length, NB_PAGE_TOKENS);
    for (uint32_t i = 0; i < s->companions; i++, page_count++) { /* they borrow the rows that follow */
        spans[step.shape.spans++] = (nb_span){count, 1, 0, {page_count, page_count}};
        tokens[count++] = (nb_step_token){0, 0, {pages[page_count], pages[page_count]}};
    }
    step.shape.tokens = count;
    size_t kept = r->owned_count, query_width = (size_t)s->heads * s->size,
           kv_width = (size_t)s->kv_heads * s->size;
    step.tokens = place(r, tokens, count * sizeof *tokens);
    step.spans = place(r, spans, step.shape.spans * sizeof *spans);
    step.pages = place(r, pages, (size_t)page_count * sizeof *pages);
    op.queries = place(r, host->queries + first * query_width, count * query_width * sizeof(float));
    op.keys = place(r, host->keys + first * kv_width, count * kv_width * sizeof(float));
    op.values = place(r, host->values + first * kv_width, count * kv_width * sizeof(float));
    op.output = place(r, NULL, count * query_width * sizeof(float));
    nb_angles_op angles = {place(r, host->frequencies, s->size / 2 * sizeof(float)), s->size / 2, 1,
                           place(r, NULL, (size_t)count * s->size * sizeof(float))};
    op.angles = angles.output;
    op.overflow = place(r, NULL, sizeof *op.overflow);
    nb_op ops[] = {{NB_OP_ANGLES, .angles = angles},
                   {NB_OP_ROPE_STORE, .attention = op},
                   {NB_OP_ATTENTION, .attention = op}};
    nb_program program = {.ops = ops, .count = NB_COUNT(ops)};
    program.workspace = place(r, NULL, nb_program_workspace_bytes(r->device, &program, count));
    assert_ok(nb_device_run(r->device, &program, &step));
    uint64_t bytes = count * query_width * sizeof(float);
    assert_ok(nb_device_copy(r->device, nb_host(host->output + first * query_width, bytes),
                             nb_on_device(op.output, bytes)));
    uint32_t overflow;
    assert_ok(nb_device_copy(r->device, nb_host(&overflow, sizeof overflow),
                             nb_on_device(op.overflow, sizeof overflow)));
    assert_int_equal(overflow, 0);
    for (size_t row = first + count - s->companions; row < first + count; row++) /* a lone key's value */
        assert_true(fabsf(host->output[row * query_width] - host->values[row * kv_width]) <= 1e-3F);
    release(r, kept);
}

/* The last `singly` tokens go one at a time. Returns a digest of the output. */
static uint64_t check_scene(nb_device *device, scene s, uint32_t singly) {
    nb_arena arena = {0};
    size_t rows = (size_t)s.length + s.companions, queries = rows * s.heads * s.size,
           keys = rows * s.kv_heads * s.size;
    arrays host = {random_floats(&arena, queries, 1), random_floats(&arena, keys, 2),
                   random_floats(&arena, keys, 3), random_floats(&arena, s.size / 2, 4),
                   random_floats(&arena, queries, 5)};
    for (size_t i = 0; s.uniform && i < keys; i++) {
        host.keys[i] = 0;
        host.values[i] = 100;
    }
    uint32_t page_count = (uint32_t)nb_ceil_div(s.length, NB_PAGE_TOKENS) + s.companions;
    uint32_t *pages = nb_arena_array(&arena, page_count, sizeof *pages);
    for (uint32_t i = 0; i < page_count; i++)
        pages[i] = page_count - 1 - i;
    rig r = {.device = device};
    nb_attention_op op = {s.heads,
                          s.kv_heads,
                          s.size,
                          s.window,
                          .scale = 1 / sqrtf((float)s.size),
                          .page_stride =
                              (uint64_t)s.kv_heads * 2 * NB_PAGE_TOKENS * nb_padded_head_size(s.size)};
    op.cache = place(&r, NULL, page_count * op.page_stride * sizeof(uint16_t));
    for (uint32_t first = 0, count; first < s.length; first += count) {
        count = first + singly >= s.length ? 1 : NB_MIN(s.length - singly - first, MOST_STEP_TOKENS - 3);
        run_step(&r, &s, &host, op, pages, first, count);
    }
    for (size_t token = 0; token < s.length; token++)
        for (size_t head = 0; (token % (s.length / 12 + 1) == 0 || token + 4 > s.length) && head < s.heads;
             head++)
            check_head(&s, &host, token, head);
    uint64_t digest = 0;
    for (size_t i = 0; i < queries; i++)
        digest = digest * 1099511628211 + nb_float_bits(host.output[i]);
    release(&r, 0);
    nb_arena_free(&arena);
    return digest;
}

static void grouped_heads_of_any_size(void **state) {
    nb_device *device = open_or_skip(state);
    static const scene scenes[] = {{9, 3, 64, 0, 200, false, 0},  {2, 2, 6, 0, 37, false, 0},
                                   {5, 1, 80, 0, 67, false, 0},   {4, 1, 128, 0, 700, false, 0},
                                   {1, 1, 256, 0, 300, false, 0}, {2, 1, 512, 0, 200, false, 0},
                                   {38, 2, 24, 0, 140, false, 0}};
    for (size_t i = 0; i < NB_COUNT(scenes); i++)
        check_scene(device, scenes[i], 2);
    nb_device_close(device);
}

static void windows(void **state) {
    nb_device *device = open_or_skip(state);
    static const uint32_t lengths[] = {3, 4, 5, 9, 70};
    for (size_t i = 0; i < 2 * NB_COUNT(lengths); i++)
        check_scene(device, (scene){2, 1, 16, 4, lengths[i / 2], false, 0}, i % 2 * lengths[i / 2]);
    check_scene(device, (scene){3, 1, 32, 150, 400, false, 0}, 2);
    nb_device_close(device);
}

/* A GPU gives the long context more blocks than its companions, in prefill and in decoding. */
static void a_long_context_among_short_ones(void **state) {
    nb_device *device = open_or_skip(state);
    static const scene scenes[] = {{16, 2, 64, 0, 1300, false, 40},
                                   {18, 2, 128, 0, 1130, false, 20},
                                   {4, 2, 256, 0, 700, false, 33},
                                   {2, 1, 512, 0, 600, false, 30},
                                   {4, 4, 24, 600, 900, false, 20}};
    for (size_t i = 0; i < NB_COUNT(scenes); i++)
        assert_int_equal(check_scene(device, scenes[i], 2), check_scene(device, scenes[i], 2));
    nb_device_close(device);
}

static void many_equal_keys(void **state) {
    nb_device *device = open_or_skip(state);
    check_scene(device, (scene){1, 1, 8, 0, 4200, true, 0}, 1);
    nb_device_close(device);
}

/* Long enough for several stripes of keys, which decoding gives to different threads and prefill does not. */
static void decoding_has_the_bits_of_prefill(void **state) {
    nb_device *device = open_or_skip(state), *one_thread;
    assert_ok(nb_device_open(*state, 1, &one_thread));
    static const scene scenes[] = {{3, 1, 16, 0, 1060, false, 0}, {2, 2, 16, 40, 1060, false, 0}};
    for (size_t i = 0; i < NB_COUNT(scenes); i++)
        assert_int_equal(check_scene(device, scenes[i], 70), check_scene(one_thread, scenes[i], 0));
    nb_device_close(one_thread);
    nb_device_close(device);
}

int main(void) {
    const struct CMUnitTest tests[] = {ON_FAST_DEVICES(grouped_heads_of_any_size),
                                       ON_EVERY_DEVICE(windows),
                                       ON_FAST_DEVICES(many_equal_keys),
                                       ON_DEVICE(a_long_context_among_short_ones, "cpu"),
                                       ON_DEVICE(a_long_context_among_short_ones, "cuda"),
                                       ON_EVERY_TIER(decoding_has_the_bits_of_prefill)};
    return cmocka_run_group_tests(tests, NULL, NULL);
}
