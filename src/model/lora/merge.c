/* Computes the rows of a matrix that an adapter changes. */
#include "model/lora/adapter.h"

#include <math.h>
#include <stdlib.h>

enum { STRIP = 32 }; /* columns whose sums stay in registers */

typedef struct merging {
    nb_recipe recipe;
    nb_tensor base;
    nb_type type;
    const nb_patch **patches; /* a list for each expert, and last one for those that serve all */
} merging;

/* The rows of one call, as floats, with their columns in the base's order and padded to whole strips. */
typedef struct tile {
    const nb_tensor *base;
    uint64_t expert;
    uint32_t first; /* in that expert */
    uint32_t count;
    uint64_t stride;
    float *values;
    float *spare; /* one more row */
} tile;

uint32_t nb_patch_source_row(const nb_patch *patch, uint32_t index) {
    uint32_t size = patch->change.pair_size;
    if (size) {
        uint32_t head_start = index - index % size;
        index = head_start + index % 2 * (size / 2) + index % size / 2;
    }
    return patch->source_first + patch->step * nb_checkpoint_place(patch->change.row_heads, index);
}

/* From the change's order of columns to the base's. */
static void reorder(const tile *rows, const nb_change *change, float *values) {
    const uint32_t *order = rows->base->input_order;
    if (!order && !change->column_heads.key_heads)
        return;
    memcpy(rows->spare, values, rows->stride * sizeof *values);
    for (uint32_t j = 0; j < rows->base->rows.columns; j++)
        values[j] = rows->spare[nb_checkpoint_place(change->column_heads, order ? order[j] : j)];
}

static void decode_a(const tile *rows, const nb_change *change, uint64_t expert, float *spare, float *a) {
    uint32_t rank = change->b.columns;
    for (uint64_t i = 0; i < change->a.rows; i++) {
        nb_decode_row(&change->a, expert * change->a.rows + i,
                      change->a_is_transposed ? spare : a + i * rows->stride);
        for (uint64_t k = 0; change->a_is_transposed && k < rank; k++)
            a[k * rows->stride + i] = spare[k];
    }
    for (uint64_t k = 0; k < rank; k++)
        reorder(rows, change, a + k * rows->stride);
}

static void add_product(const float *restrict b, const float *restrict a, uint32_t rank, uint64_t stride,
                        float scale, float *restrict values) {
    for (uint64_t first = 0; first < stride; first += STRIP) {
        float sums[STRIP] = {0};
        for (uint64_t k = 0; k < rank; k++)
            NB_UNROLL for (size_t j = 0; j < STRIP; j++) sums[j] += b[k] * a[k * stride + first + j];
        for (size_t j = 0; j < STRIP; j++)
            values[first + j] += scale * sums[j];
    }
}

static void stretch(float *values, uint64_t count, float length) {
    double squares = 0;
    for (uint64_t j = 0; j < count; j++)
        squares += (double)values[j] * values[j];
    float factor = (float)(length / sqrt(squares));
    for (uint64_t j = 0; j < count; j++)
        values[j] *= factor;
}

static nb_status apply_patch(const tile *rows, const nb_patch *patch) {
    uint32_t first = NB_MAX(rows->first, patch->first);
    uint32_t end = NB_MIN(rows->first + rows->count, patch->first + patch->count);
    if (first >= end)
        return NB_OK;
    const nb_change *change = &patch->change;
    uint64_t expert = patch->expert == NB_ALL_EXPERTS ? rows->expert : 0;
    uint32_t rank = change->b.columns;
    float *a = calloc(rank * (rows->stride + 1) + 1, sizeof *a);
    if (!a)
        return NB_FAIL_MEMORY();
    float *b = a + rank * rows->stride;
    decode_a(rows, change, expert, b, a);
    for (uint32_t row = first; row < end; row++) {
        float *values = rows->values + (row - rows->first) * rows->stride;
        uint32_t source = nb_patch_source_row(patch, row - patch->first);
        if (change->weight.data) {
            nb_decode_row(&change->weight, expert * change->weight.rows + source, values);
            reorder(rows, change, values);
        }
        if (rank) {
            nb_decode_row(&change->b, expert * change->b.rows + source, b);
            add_product(b, a, rank, rows->stride, change->scale, values);
        }
        if (change->magnitudes.data)
            stretch(values, rows->stride,
                    nb_load_float(change->magnitudes.type, change->magnitudes.data, source));
    }
    free(a);
    return NB_OK;
}

static nb_status fill_tile(const merging *self, const tile *rows) {
    nb_reader reader = {0};
    nb_rows base;
    uint64_t first = rows->expert * self->recipe.rows + rows->first;
    nb_status status = nb_tensor_read(&self->base, first, rows->count, &reader, &base);
    for (uint32_t i = 0; status == NB_OK && i < rows->count; i++)
        nb_decode_row(&base, i, rows->values + i * rows->stride);
    nb_buffer_free(&reader.room);
    NB_TRY(status);
    const nb_patch *lists[] = {self->patches[rows->expert], self->patches[self->base.rows.experts]};
    for (size_t i = 0; i < NB_COUNT(lists); i++)
        for (const nb_patch *patch = lists[i]; patch; patch = patch->next)
            NB_TRY(apply_patch(rows, patch));
    return NB_OK;
}

static nb_status merge_rows(const nb_recipe *recipe, uint64_t first, uint32_t count, uint8_t *out) {
    const merging *self = (const merging *)recipe;
    uint32_t columns = self->base.rows.columns;
    tile rows = {.base = &self->base,
                 .expert = first / recipe->rows,
                 .first = (uint32_t)(first % recipe->rows),
                 .count = count,
                 .stride = nb_round_up(columns, STRIP)};
    rows.values = calloc((count + 1) * rows.stride, sizeof *rows.values);
    if (!rows.values)
        return NB_FAIL_MEMORY();
    rows.spare = rows.values + count * rows.stride;
    nb_status status = fill_tile(self, &rows);
    for (uint32_t i = 0; status == NB_OK && i < count; i++)
        status = nb_encode_row(self->type, rows.values + i * rows.stride, columns,
                               out + i * nb_row_bytes(self->type, columns));
    free(rows.values);
    return status;
}

static nb_status start_merging(nb_tensor *matrix, nb_type type, nb_arena *arena) {
    merging *self = nb_arena_array(arena, 1, sizeof *self);
    const nb_patch **patches = nb_arena_array(arena, matrix->rows.experts + UINT64_C(1), sizeof(void *));
    if (!self || !patches)
        return NB_ERROR_MEMORY;
    *self = (merging){{.compute = merge_rows}, *matrix, type, patches};
    NB_TRY(nb_tensor_set_recipe(matrix, type, &self->recipe));
    return nb_tensor_add_sources(matrix, &self->base, 1, arena);
}

nb_status nb_patch_matrix(nb_tensor *matrix, nb_type type, nb_patch patch, nb_arena *arena) {
    if (!matrix->recipe || matrix->recipe->compute != merge_rows)
        NB_TRY(start_merging(matrix, type, arena));
    const merging *self = (const merging *)matrix->recipe;
    const nb_patch **list =
        &self->patches[patch.expert == NB_ALL_EXPERTS ? matrix->rows.experts : (uint32_t)patch.expert];
    for (const nb_patch *other = *list; other; other = other->next)
        if (other->first == patch.first)
            return NB_FAIL(NB_ERROR_FORMAT, "the adapter changes tensor %s twice", matrix->name);
    nb_patch *kept = nb_arena_array(arena, 1, sizeof *kept);
    if (!kept)
        return NB_ERROR_MEMORY;
    *kept = patch;
    kept->next = *list;
    *list = kept;
    return NB_OK;
}
