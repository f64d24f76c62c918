/* FP8 weights: E4M3 values, and a scale for each block of them. A block may be a row, or the whole matrix. */
#include "model/checkpoint/quantized/quantized.h"

#include <math.h>

#define LARGEST_E4M3 448.0F

typedef struct scaling {
    nb_recipe recipe;
    nb_type type;
    const uint8_t *values;
    uint64_t columns;
    nb_type scale_type;
    const uint8_t *scales; /* [expert][block down][block across] */
    uint64_t blocks_down;
    uint64_t blocks_across;
    uint64_t block_rows;
    uint64_t block_columns;
} scaling;

/* It has no infinities. Its other bits lie as those of an f16 that is 256 times smaller. */
static float e4m3_value(uint32_t code) {
    if ((code & 0x7f) == 0x7f)
        return NAN;
    return 256 * nb_half_to_float((uint16_t)((code & 0x80) << 8 | (code & 0x7f) << 7));
}

/* A block has far more weights than there are codes, so each code is scaled and rounded only once. */
static void fill_table(nb_type type, float scale, uint16_t table[256]) {
    for (uint32_t code = 0; code < 128; code++) {
        float value = e4m3_value(code) * scale;
        table[code] = type == NB_F16 ? nb_float_to_half(value) : nb_float_to_bf16(value);
        table[code + 128] = table[code] ^ 0x8000;
    }
}

static nb_status scale_rows(const nb_recipe *recipe, uint64_t first, uint32_t count, uint8_t *out) {
    const scaling *self = (const scaling *)recipe;
    for (uint64_t row = first; row < first + count;) {
        uint64_t in_expert = row % recipe->rows;
        uint64_t end_row = NB_MIN(row + self->block_rows - in_expert % self->block_rows, first + count);
        uint64_t down = row / recipe->rows * self->blocks_down + in_expert / self->block_rows;
        for (uint64_t across = 0; across < self->blocks_across; across++) {
            uint16_t table[256];
            float scale = nb_load_float(self->scale_type, self->scales, down * self->blocks_across + across);
            if (!isfinite(scale))
                return NB_FAIL(NB_ERROR_FORMAT, "a scale is NaN or infinite");
            fill_table(self->type, scale, table);
            uint64_t end_column = NB_MIN((across + 1) * self->block_columns, self->columns);
            for (uint64_t i = row; i < end_row; i++) {
                const uint8_t *codes = self->values + i * self->columns;
                uint16_t *weights = (uint16_t *)out + (i - first) * self->columns;
                for (uint64_t j = across * self->block_columns; j < end_column; j++)
                    weights[j] = table[codes[j]];
            }
        }
        row = end_row;
    }
    return NB_OK;
}

/* The size of `blocks` blocks that cover `length`, or 0. Only the settings' size may leave a partial one. */
static uint64_t block_size(uint64_t length, uint64_t blocks, uint32_t usual) {
    if (!blocks)
        return 0;
    if (usual && nb_ceil_div(length, usual) == blocks)
        return usual;
    bool is_whole_or_single = blocks == 1 || blocks == length; /* as other modules of the model may be */
    return length % blocks == 0 && (!usual || is_whole_or_single) ? length / blocks : 0;
}

/* F16 is eight times as fine as BF16, for a matrix that lies well inside its range. */
static nb_type choose_type(const nb_tensor *scales, uint64_t count) {
    float largest = 0;
    for (uint64_t i = 0; i < count; i++)
        largest = NB_MAX(largest, LARGEST_E4M3 * fabsf(nb_load_float(scales->rows.type, scales->data, i)));
    return largest > NB_HALF_MAX || largest < 0x1p-11F ? NB_BF16 : NB_F16;
}

nb_status nb_scale_fp8(const nb_quantization *quantization, const nb_tensor *scales, nb_tensor *tensor,
                       nb_arena *arena) {
    scaling *self = nb_arena_array(arena, 1, sizeof *self);
    if (!self)
        return NB_ERROR_MEMORY;
    uint64_t count = scales->shape[0] * nb_tensor_row_count(scales);
    uint64_t experts = nb_tensor_row_count(tensor) / tensor->shape[1];
    uint64_t across = scales->rank == tensor->rank ? scales->shape[0] : 1;
    uint64_t down = count / across / experts;
    *self = (scaling){.recipe = {.compute = scale_rows},
                      .type = choose_type(scales, count),
                      .values = tensor->data,
                      .columns = tensor->shape[0],
                      .scale_type = scales->rows.type,
                      .scales = scales->data,
                      .blocks_down = down,
                      .blocks_across = across,
                      .block_rows = block_size(tensor->shape[1], down, quantization->block_rows),
                      .block_columns = block_size(tensor->shape[0], across, quantization->block_columns)};
    if (!self->block_rows || !self->block_columns || experts * down * across != count)
        return NB_FAIL(NB_ERROR_FORMAT, "tensor %s does not have a scale for each block of weights",
                       scales->name);
    return nb_tensor_set_recipe(tensor, self->type, &self->recipe);
}
