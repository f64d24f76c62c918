/* Moves integer codes and their scales into the blocks of a type that the kernels run. No code changes.
 *
 * A tile's codes are first laid out by rows, a word at a time. Each row is then spread to a byte a code, put
 * in the order of its groups, and written as blocks. */
#include "model/checkpoint/quantized/quantized.h"

#include "quant/quantize.h"

#include <math.h>
#include <stdlib.h>

enum { WORD_BITS = 32, AWQ_ROWS = 8, WIDE_GROUP = 128 };

typedef struct repacking {
    nb_recipe recipe;
    nb_coded_matrix matrix;
    nb_type type;
    uint32_t columns;
    uint64_t row_words;
    const uint32_t *input_order;
} repacking;

static uint32_t load_word(const uint8_t *bytes) {
    uint32_t word;
    memcpy(&word, bytes, sizeof word);
    return word;
}

/* ---- Zero points ---- */

static uint32_t awq_nibble(uint64_t row) {
    return (uint32_t)(row % 2 * 4 + row % AWQ_ROWS / 2);
}

static uint32_t zero_point(const nb_coded_matrix *matrix, uint64_t row, uint64_t group) {
    const nb_zero_points *zeros = &matrix->zeros;
    uint32_t mask = (1U << matrix->bits) - 1;
    if (!zeros->data)
        return mask / 2 + 1;
    uint64_t place = matrix->code_order == NB_CODES_AWQ ? row - row % AWQ_ROWS + awq_nibble(row) : row;
    uint32_t shift = place * matrix->bits % WORD_BITS;
    const uint8_t *word =
        zeros->data + group * zeros->group_stride + place * matrix->bits / WORD_BITS * zeros->word_stride;
    uint64_t bits = load_word(word);
    if (shift + matrix->bits > WORD_BITS)
        bits |= (uint64_t)load_word(word + zeros->word_stride) << WORD_BITS;
    if (zeros->rule == NB_ZERO_LESS_ONE_WORD && WORD_BITS % matrix->bits == 0)
        return (uint32_t)((bits + UINT32_MAX / mask) >> shift) & mask;
    return (uint32_t)((bits >> shift) + (zeros->rule != NB_ZERO_AS_IS)) & mask;
}

/* ---- Codes ---- */

static void gather_gptq(const repacking *self, uint64_t first, uint32_t count, uint32_t *tile) {
    enum { LINE_WORDS = 16 };
    uint64_t stride = self->recipe.rows * sizeof *tile;
    for (uint64_t start = 0; start < self->row_words; start += LINE_WORDS) {
        uint64_t end = NB_MIN(start + LINE_WORDS, self->row_words);
        for (uint64_t row = 0; row < count; row++) {
            const uint8_t *words = self->matrix.codes + (first + row) * sizeof *tile;
            for (uint64_t word = start; word < end; word++)
                tile[row * self->row_words + word] = load_word(words + word * stride);
        }
    }
}

/* Transposes the nibbles of eight words, by swapping the corners of ever smaller squares. */
NB_INLINE void transpose_nibbles(uint32_t words[AWQ_ROWS]) {
    static const uint32_t masks[] = {[4] = 0x0000ffff, [2] = 0x00ff00ff, [1] = 0x0f0f0f0f};
    NB_UNROLL for (uint32_t step = 4; step; step /= 2) {
        NB_UNROLL for (uint32_t i = 0; i < AWQ_ROWS; i++) {
            if (i & step)
                continue;
            uint32_t swapped = (words[i] >> 4 * step ^ words[i + step]) & masks[step];
            words[i] ^= swapped << 4 * step;
            words[i + step] ^= swapped;
        }
    }
}

/* `first` and `count` are multiples of 8. */
static void gather_awq(const repacking *self, uint64_t first, uint32_t count, uint32_t *tile) {
    uint64_t stride = self->recipe.rows / 2;
    for (uint64_t word = 0; word < self->row_words; word++) {
        for (uint64_t row = 0; row < count; row += AWQ_ROWS) {
            const uint8_t *columns = self->matrix.codes + word * AWQ_ROWS * stride + (first + row) / 2;
            uint32_t square[AWQ_ROWS];
            NB_UNROLL for (uint32_t i = 0; i < AWQ_ROWS; i++) square[i] = load_word(columns + i * stride);
            transpose_nibbles(square);
            NB_UNROLL for (uint32_t i = 0; i < AWQ_ROWS; i++) tile[(row + i) * self->row_words + word] =
                square[awq_nibble(i)];
        }
    }
}

static void spread_codes(const uint8_t *restrict packed, uint32_t bits, uint64_t count,
                         uint8_t *restrict codes) {
    uint64_t done = bits == 4 ? count - count % 2 : 0;
    for (uint64_t j = 0; j < done / 2; j++) {
        codes[2 * j] = packed[j] & 15;
        codes[2 * j + 1] = packed[j] >> 4;
    }
    for (uint64_t j = done; j < count; j++) {
        const uint8_t *byte = packed + j * bits / 8;
        uint32_t shift = j * bits % 8;
        uint32_t both = shift + bits > 8 ? byte[0] | byte[1] << 8 : byte[0];
        codes[j] = (uint8_t)(both >> shift & ((1U << bits) - 1));
    }
}

/* ---- Rows ---- */

static float group_value(const nb_rows *values, uint64_t row, uint64_t group) {
    return nb_load_float(values->type,
                         values->data + row * values->row_stride + group * values->column_stride, 0);
}

/* The header of each block of a group: its scale, and its bias or zero point if the type has one. */
static nb_status make_header(const repacking *self, uint64_t row, uint64_t group, uint16_t header[2]) {
    const nb_coded_matrix *matrix = &self->matrix;
    if (matrix->exponents) {
        header[0] = matrix->exponents[row * (self->columns / NB_GROUP) + group];
        return NB_OK;
    }
    float scale = group_value(&matrix->scales, row, group);
    float second = matrix->biases.data ? group_value(&matrix->biases, row, group)
                                       : (float)zero_point(matrix, row, group);
    if (!(fabsf(scale) <= NB_HALF_MAX && fabsf(second) <= NB_HALF_MAX))
        return NB_FAIL(NB_ERROR_FORMAT, "a scale is NaN, infinite or above 65,504");
    header[0] = nb_float_to_half(scale);
    header[1] = nb_float_to_half(second);
    return NB_OK;
}

static nb_status put_blocks(const repacking *self, uint64_t row, const uint8_t *restrict codes,
                            uint8_t *restrict out) {
    nb_type_facts facts = nb_facts(self->type);
    uint32_t header_bytes = facts.codes.low.offset;
    uint16_t header[2] = {0};
    uint64_t group = 0;
    for (uint64_t first = 0; first < self->columns; first += facts.block_values, out += facts.block_bytes) {
        if (first >= group * self->matrix.group_size)
            NB_TRY(make_header(self, row, group++, header));
        memcpy(out, header, sizeof header); /* the codes then overwrite what is too much */
        if (self->type == NB_Q8_0)
            for (size_t j = 0; j < NB_GROUP; j++)
                out[header_bytes + j] = codes[first + j] ^ 0x80;
        else
            for (size_t j = 0; j < facts.block_values; j += NB_GROUP)
                nb_join_nibbles(codes + first + j, out + header_bytes + j / 2);
    }
    return NB_OK;
}

static nb_status put_floats(const repacking *self, uint64_t row, const uint8_t *codes, float *values,
                            uint8_t *out) {
    const nb_coded_matrix *matrix = &self->matrix;
    for (uint64_t first = 0; first < self->columns; first += matrix->group_size) {
        uint64_t group = first / matrix->group_size;
        float scale = group_value(&matrix->scales, row, group);
        float bias = matrix->biases.data ? group_value(&matrix->biases, row, group) : 0;
        float zero = matrix->biases.data ? 0 : (float)zero_point(matrix, row, group);
        for (uint64_t j = first; j < NB_MIN(first + matrix->group_size, self->columns); j++)
            values[j] = scale * ((float)codes[j] - zero) + bias;
    }
    return nb_encode_row(self->type, values, self->columns, out);
}

static nb_status repack_rows(const nb_recipe *recipe, uint64_t first, uint32_t count, uint8_t *out) {
    const repacking *self = (const repacking *)recipe;
    nb_code_order code_order = self->matrix.code_order;
    uint32_t skipped = code_order == NB_CODES_AWQ ? first % AWQ_ROWS : 0;
    uint64_t tile_rows = code_order == NB_CODES_BY_ROWS ? 0 : nb_round_up(skipped + count, AWQ_ROWS);
    uint64_t padded = nb_round_up(self->columns, WIDE_GROUP);
    uint32_t *tile = calloc(tile_rows * self->row_words + 2 * padded, sizeof *tile);
    if (!tile)
        return NB_FAIL_MEMORY();
    float *values = (float *)(tile + tile_rows * self->row_words);
    uint8_t *codes = (uint8_t *)(values + padded);
    uint8_t *sorted = self->input_order ? codes + padded : codes;

    if (code_order == NB_CODES_GPTQ)
        gather_gptq(self, first, count, tile);
    if (code_order == NB_CODES_AWQ)
        gather_awq(self, first - skipped, (uint32_t)tile_rows, tile);
    const uint8_t *packed = tile_rows ? (const uint8_t *)(tile + skipped * self->row_words)
                                      : self->matrix.codes + first * self->row_words * sizeof *tile;
    const uint32_t *order = self->input_order;
    uint32_t columns = self->columns;
    nb_status status = NB_OK;
    for (uint64_t row = first; status == NB_OK && row < first + count; row++) {
        spread_codes(packed, self->matrix.bits, columns, codes);
        for (uint32_t j = 0; order && j < columns; j++)
            sorted[j] = codes[order[j]];
        status = nb_is_float(self->type) ? put_floats(self, row, sorted, values, out)
                                         : put_blocks(self, row, sorted, out);
        packed += self->row_words * sizeof *tile;
        out += nb_row_bytes(self->type, columns);
    }
    free(tile);
    return status;
}

/* ---- Choosing the type ---- */

static bool is_symmetric(const nb_coded_matrix *matrix, uint32_t middle) {
    if (matrix->biases.data || 1U << matrix->bits != 2 * middle)
        return false;
    for (uint64_t group = 0; matrix->zeros.data && group < matrix->scales.columns; group++)
        for (uint64_t row = 0; row < matrix->scales.rows; row++)
            if (zero_point(matrix, row, group) != middle)
                return false;
    return true;
}

/* Blocks hold their scales as f16, which is coarse below 2^-14. That matters only if no scale is larger. */
static bool has_only_tiny_scales(const nb_rows *scales) {
    if (scales->type == NB_F16)
        return false;
    float largest = 0;
    for (uint64_t row = 0; row < scales->rows && largest < 0x1p-14F; row++)
        for (uint64_t group = 0; group < scales->columns; group++)
            largest = NB_MAX(largest, fabsf(group_value(scales, row, group)));
    return largest > 0 && largest < 0x1p-14F;
}

static nb_type choose_type(const nb_coded_matrix *matrix, uint32_t columns) {
    if (matrix->exponents)
        return NB_MXFP4;
    if (has_only_tiny_scales(&matrix->scales))
        return NB_F32;
    bool whole_row = matrix->group_size >= columns;
    if (!whole_row && matrix->group_size % NB_GROUP)
        return NB_F16;
    if (matrix->bits > 4)
        return is_symmetric(matrix, 128) ? NB_Q8_0 : NB_F16;
    if (matrix->biases.data)
        return NB_Q4_1;
    if (whole_row || matrix->group_size % WIDE_GROUP == 0)
        return NB_Q4_Z128;
    return is_symmetric(matrix, 8) ? NB_Q4_0 : NB_Q4_Z32;
}

nb_status nb_repack(nb_coded_matrix matrix, nb_tensor *tensor, nb_arena *arena) {
    repacking *self = nb_arena_array(arena, 1, sizeof *self);
    if (!self)
        return NB_ERROR_MEMORY;
    uint32_t columns = (uint32_t)tensor->shape[0];
    *self = (repacking){.recipe = {.compute = repack_rows},
                        .matrix = matrix,
                        .type = choose_type(&matrix, columns),
                        .columns = columns,
                        .row_words = nb_ceil_div((uint64_t)columns * matrix.bits, WORD_BITS),
                        .input_order = tensor->input_order};
    return nb_tensor_set_recipe(tensor, self->type, &self->recipe);
}
