#include "format/computed.h"

#include "base/error.h"
#include "quant/quantize.h"

#include <float.h>
#include <math.h>
#include <stdatomic.h>
#include <stdio.h>
#include <stdlib.h>

/* A tile is the rows of one call of a recipe. Those that transpose read 8 rows with each word, and 128 with
 * each cache line. */
enum { MIN_TILE_ROWS = 8, MAX_TILE_ROWS = 128, TILES_PER_THREAD = 2 };

/* ---- Reading ---- */

/* Each expert is cut into tiles, which are numbered through all experts. */
typedef struct job {
    const nb_tensor *tensor;
    uint64_t first;
    uint64_t end;
    uint64_t tile_rows;
    uint64_t expert_tiles;
    uint8_t *out;
    atomic_bool failed;
    nb_status status;
    char message[NB_MESSAGE_BYTES]; /* each thread has a message of its own */
} job;

static uint64_t tile_of(const job *work, uint64_t row) {
    uint32_t rows = work->tensor->recipe->rows;
    return row / rows * work->expert_tiles + row % rows / work->tile_rows;
}

static uint64_t tile_start(const job *work, uint64_t tile) {
    return tile / work->expert_tiles * work->tensor->recipe->rows +
           tile % work->expert_tiles * work->tile_rows;
}

static void compute_tile(void *context, size_t item) {
    job *work = context;
    uint64_t tile = tile_of(work, work->first) + item;
    uint64_t first = NB_MAX(tile_start(work, tile), work->first);
    uint32_t count = (uint32_t)(NB_MIN(tile_start(work, tile + 1), work->end) - first);
    const nb_recipe *recipe = work->tensor->recipe;
    uint8_t *out = work->out + (first - work->first) * work->tensor->rows.row_stride;
    nb_status status = work->failed ? NB_OK : recipe->compute(recipe, first, count, out);
    if (status != NB_OK && !atomic_exchange(&work->failed, true)) {
        work->status = status;
        snprintf(work->message, sizeof work->message, "%s", nb_error_message());
    }
}

static nb_status compute_rows(const nb_tensor *tensor, uint64_t first, uint64_t count, nb_pool *pool,
                              uint8_t *out) {
    job work = {.tensor = tensor, .first = first, .end = first + count, .out = out};
    uint64_t share = pool ? nb_ceil_div(count, TILES_PER_THREAD * (uint64_t)nb_pool_threads(pool)) : count;
    work.tile_rows = NB_MIN(nb_round_up(share, MIN_TILE_ROWS), MAX_TILE_ROWS);
    work.expert_tiles = nb_ceil_div(tensor->recipe->rows, work.tile_rows);
    size_t tiles = tile_of(&work, work.end - 1) - tile_of(&work, first) + 1;
    if (pool)
        nb_pool_run(pool, tiles, compute_tile, &work);
    for (size_t i = 0; !pool && i < tiles; i++)
        compute_tile(&work, i);
    return work.failed ? NB_FAIL(work.status, "%s", work.message) : NB_OK;
}

static nb_rows some_rows(nb_rows rows, uint64_t first, uint64_t count) {
    if (count == (uint64_t)rows.experts * rows.rows)
        return rows;
    if (rows.order) {
        rows.order += first;
    } else {
        rows.scales = rows.scales ? nb_block_header(&rows, first, 0) : NULL;
        rows.data = nb_row_data(&rows, first);
    }
    rows.expert_data = NULL;
    rows.experts = 1;
    rows.rows = (uint32_t)count;
    return rows;
}

nb_status nb_tensor_read(const nb_tensor *tensor, uint64_t first, uint64_t count, nb_reader *reader,
                         nb_rows *rows) {
    if (!tensor->recipe) {
        *rows = some_rows(tensor->rows, first, count);
        return NB_OK;
    }
    /* With an order, all the rows between the lowest and the highest that it names are computed. */
    const uint32_t *order = tensor->rows.order;
    uint64_t lowest = order ? UINT64_MAX : first;
    uint64_t end = order ? 0 : first + count;
    for (uint64_t i = 0; order && i < count; i++) {
        lowest = NB_MIN(lowest, order[first + i]);
        end = NB_MAX(end, order[first + i] + UINT64_C(1));
    }
    size_t order_bytes = order ? count * sizeof *order : 0;
    NB_TRY(nb_buffer_reserve(&reader->room, order_bytes + (end - lowest) * tensor->rows.row_stride));
    uint32_t *new_order = (uint32_t *)reader->room.data;
    uint8_t *data = (uint8_t *)reader->room.data + order_bytes;
    for (uint64_t i = 0; order && i < count; i++)
        new_order[i] = (uint32_t)(order[first + i] - lowest);
    *rows = tensor->rows;
    rows->data = data;
    *rows = some_rows(*rows, 0, count);
    rows->order = order ? new_order : NULL;
    return compute_rows(tensor, lowest, end - lowest, reader->pool, data);
}

/* ---- Making them ---- */

nb_status nb_tensor_set_recipe(nb_tensor *tensor, nb_type type, nb_recipe *recipe) {
    uint64_t row_bytes = nb_row_bytes(type, tensor->shape[0]);
    recipe->rows = (uint32_t)tensor->shape[1];
    tensor->recipe = recipe;
    tensor->data = NULL;
    tensor->bytes = nb_size_mul(row_bytes, nb_tensor_row_count(tensor));
    tensor->runs = NULL;
    tensor->run_count = 0;
    return nb_tensor_set_rows(tensor, type, row_bytes);
}

nb_status nb_tensor_add_sources(nb_tensor *tensor, const nb_tensor *sources, size_t count, nb_arena *arena) {
    size_t total = tensor->run_count;
    for (size_t i = 0; i < count; i++)
        total += nb_tensor_run_count(&sources[i]);
    nb_mapping *runs = nb_arena_array(arena, total, sizeof *runs);
    if (!runs)
        return NB_ERROR_MEMORY;
    for (uint32_t j = 0; j < tensor->run_count; j++)
        runs[j] = tensor->runs[j];
    for (size_t i = 0; i < count; i++)
        for (uint32_t j = 0; j < nb_tensor_run_count(&sources[i]); j++)
            runs[tensor->run_count++] = nb_tensor_run(&sources[i], j);
    tensor->runs = runs;
    return NB_OK;
}

nb_status nb_tensor_select_rows(nb_tensor *tensor, const uint32_t *rows, uint32_t count, nb_arena *arena) {
    if (nb_tensor_row_count(tensor) > UINT32_MAX)
        return NB_FAIL(NB_ERROR_LIMIT, "tensor %s has more than %u rows", tensor->name, UINT32_MAX);
    if (tensor->rows.expert_data) /* which knows no order */
        NB_TRY(nb_tensor_expand(tensor, NB_F32, arena));
    const nb_tensor whole = *tensor;
    uint32_t *order = nb_arena_array(arena, (uint64_t)whole.rows.experts * count, sizeof *order);
    if (!order)
        return NB_ERROR_MEMORY;
    for (uint64_t expert = 0; expert < whole.rows.experts; expert++)
        for (uint32_t i = 0; i < count; i++)
            order[expert * count + i] =
                (uint32_t)nb_stored_row(&whole.rows, expert * whole.rows.rows + rows[i]);
    tensor->rows.order = order;
    tensor->shape[1] = tensor->rows.rows = count;
    tensor->bytes = whole.bytes / whole.rows.rows * count;
    tensor->run_count = 0;
    return nb_tensor_add_sources(tensor, &whole, 1, arena);
}

typedef struct stacking {
    nb_recipe recipe;
    const nb_tensor *experts; /* all computed */
} stacking;

static nb_status stack_rows(const nb_recipe *recipe, uint64_t first, uint32_t count, uint8_t *out) {
    const nb_tensor *source = &((const stacking *)recipe)->experts[first / recipe->rows];
    first %= recipe->rows;
    if (!source->rows.order)
        return source->recipe->compute(source->recipe, first, count, out);
    nb_reader reader = {0};
    nb_rows rows;
    nb_status status = nb_tensor_read(source, first, count, &reader, &rows);
    for (uint32_t i = 0; status == NB_OK && i < count; i++)
        memcpy(out + i * rows.row_stride, nb_row_data(&rows, i), rows.row_stride);
    nb_buffer_free(&reader.room);
    return status;
}

nb_status nb_tensor_stack(nb_tensor *experts, uint32_t count, nb_arena *arena, nb_tensor *stack) {
    bool alike = true;
    for (uint32_t i = 0; i < count; i++)
        alike = alike && experts[i].recipe && experts[i].rows.type == experts[0].rows.type;
    for (uint32_t i = 0; !alike && i < count; i++)
        NB_TRY(nb_tensor_expand(&experts[i], NB_F16, arena));
    stacking *recipe = nb_arena_array(arena, 1, sizeof *recipe);
    if (!recipe)
        return NB_ERROR_MEMORY;
    *recipe = (stacking){{.compute = stack_rows}, experts};
    *stack = experts[0];
    stack->rank = 3;
    stack->shape[2] = count;
    NB_TRY(nb_tensor_set_recipe(stack, experts[0].rows.type, &recipe->recipe));
    return nb_tensor_add_sources(stack, experts, count, arena);
}

typedef struct expansion {
    nb_recipe recipe;
    nb_tensor source;
    nb_type type;
} expansion;

static nb_status expand_rows(const nb_recipe *recipe, uint64_t first, uint32_t count, uint8_t *out) {
    const expansion *self = (const expansion *)recipe;
    const uint32_t *order = self->source.input_order;
    uint32_t columns = self->source.rows.columns;
    float *stored = malloc(2 * sizeof(float) * columns);
    if (!stored)
        return NB_FAIL_MEMORY();
    float *values = order ? stored + columns : stored;
    nb_reader reader = {0};
    nb_rows rows;
    nb_status status = nb_tensor_read(&self->source, first, count, &reader, &rows);
    for (uint32_t row = 0; status == NB_OK && row < count; row++) {
        nb_decode_row(&rows, row, stored);
        for (uint32_t j = 0; order && j < columns; j++)
            values[order[j]] = stored[j];
        status = nb_encode_row(self->type, values, columns, out + row * nb_row_bytes(self->type, columns));
    }
    nb_buffer_free(&reader.room);
    free(stored);
    return status;
}

nb_status nb_tensor_expand(nb_tensor *tensor, nb_type type, nb_arena *arena) {
    expansion *recipe = nb_arena_array(arena, 1, sizeof *recipe);
    if (!recipe)
        return NB_ERROR_MEMORY;
    *recipe = (expansion){{.compute = expand_rows}, *tensor, type};
    tensor->input_order = NULL;
    NB_TRY(nb_tensor_set_recipe(tensor, type, &recipe->recipe));
    return nb_tensor_add_sources(tensor, &recipe->source, 1, arena);
}

nb_status nb_encode_row(nb_type type, const float *values, uint32_t count, uint8_t *out) {
    float largest = type == NB_F32 ? FLT_MAX : NB_HALF_MAX;
    uint32_t good = 0;
    for (uint32_t j = 0; j < count; j++)
        good += fabsf(values[j]) <= largest;
    if (good < count)
        return NB_FAIL(NB_ERROR_FORMAT, "a weight is NaN, infinite or too large for %s", nb_facts(type).name);
    if (type == NB_F32)
        memcpy(out, values, count * sizeof *values);
    for (uint32_t j = 0; type == NB_F16 && j < count; j++)
        nb_store_float(NB_F16, out, j, values[j]);
    for (uint64_t first = 0; type == NB_Q8_0 && first < count; first += NB_SUPER_BLOCK) {
        uint64_t length = NB_MIN(count - first, NB_SUPER_BLOCK);
        nb_row_span span = {0};
        nb_block_q8_0 blocks[NB_GROUPS_PER_SUPER_BLOCK] = {0};
        memcpy(span.values, values + first, length * sizeof *values);
        nb_quantize_q8_0(&span, blocks);
        memcpy(out + nb_row_bytes(type, first), blocks, nb_row_bytes(type, length));
    }
    return NB_OK;
}
