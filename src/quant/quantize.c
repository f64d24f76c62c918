#include "quant/quantize.h"

#include "base/error.h"

#include <float.h>
#include <math.h>
#include <stdatomic.h>

typedef struct encoder {
    void (*quantize)(const nb_row_span *span, void *out); /* NULL for floats */
    float largest; /* a round number below what the largest F16 scale reaches */
} encoder;

static const encoder encoders[] = {
    [NB_F32] = {NULL, FLT_MAX},           [NB_F16] = {NULL, NB_HALF_MAX},
    [NB_BF16] = {NULL, FLT_MAX},          [NB_Q4_0] = {nb_quantize_q4_0, 5e5F},
    [NB_Q5_0] = {nb_quantize_q5_0, 1e6F}, [NB_Q8_0] = {nb_quantize_q8_0, 4e6F},
    [NB_Q4_K] = {nb_quantize_q4_k, 4e6F}, [NB_Q5_K] = {nb_quantize_q5_k, 4e6F},
    [NB_Q6_K] = {nb_quantize_q6_k, 4e6F},
};

typedef struct job {
    nb_slice slice;
    nb_type type;
    const float *importance;
    uint8_t *out;
    nb_squares *squares;
    atomic_bool bad_weight;
} job;

uint32_t nb_load_span(const nb_rows *rows, uint64_t row, uint64_t column, float *values) {
    uint32_t count = (uint32_t)NB_MIN(rows->columns - column, NB_SUPER_BLOCK);
    const uint8_t *data = nb_row_data(rows, row) + column * rows->column_stride;
    if (rows->type == NB_BF16 && rows->column_stride == 2) /* the usual case, which then vectorizes */
        for (uint32_t j = 0; j < count; j++)
            values[j] = nb_load_float(NB_BF16, data, j);
    else
        for (uint32_t j = 0; j < count; j++)
            values[j] = nb_load_float(rows->type, data + j * rows->column_stride, 0);
    return count;
}

static void add_squares(const float *values, nb_rows written, nb_squares *squares) {
    float decoded[NB_SUPER_BLOCK];
    nb_decode_row(&written, 0, decoded);
    for (uint32_t j = 0; j < written.columns; j++) {
        squares->error += (double)(decoded[j] - values[j]) * (decoded[j] - values[j]);
        squares->weights += (double)values[j] * values[j];
    }
}

static void quantize_row(void *context, size_t index) {
    job *work = context;
    const nb_rows *rows = work->slice.rows;
    encoder chosen = encoders[work->type];
    uint8_t *out = work->out + index * nb_trimmed_row_bytes(work->type, rows->columns);
    nb_squares squares = {0};
    for (uint64_t column = 0; column < rows->columns; column += NB_SUPER_BLOCK) {
        nb_row_span span = {0};
        uint32_t count = nb_load_span(rows, work->slice.first + index, column, span.values);
        uint32_t good = 0;
        for (uint32_t j = 0; j < count; j++) {
            good += fabsf(span.values[j]) <= chosen.largest;
            span.importance[j] = work->importance ? work->importance[column + j] : 1;
        }
        if (good < count) {
            work->bad_weight = true;
            return;
        }
        size_t bytes = nb_trimmed_row_bytes(work->type, count);
        if (chosen.quantize) {
            uint8_t blocks[NB_GROUPS_PER_SUPER_BLOCK * sizeof(nb_block_q8_0)] = {0};
            chosen.quantize(&span, blocks);
            memcpy(out, blocks, bytes);
        } else {
            for (uint32_t j = 0; j < count; j++)
                nb_store_float(work->type, out, j, span.values[j]);
        }
        if (work->squares)
            add_squares(span.values, nb_plain_rows(work->type, 1, count, out, bytes), &squares);
        out += bytes;
    }
    if (work->squares)
        work->squares[index] = squares;
}

static void copy_mxfp4_row(void *context, size_t index) {
    job *work = context;
    const nb_rows *rows = work->slice.rows;
    uint64_t groups = nb_ceil_div(rows->columns, NB_GROUP);
    nb_block_mxfp4 *blocks = (nb_block_mxfp4 *)work->out + index * groups;
    double sum = 0;
    for (uint64_t group = 0; group < groups; group++) {
        uint8_t codes[NB_GROUP];
        nb_group_codes(NB_MXFP4, rows, work->slice.first + index, group, codes);
        nb_join_nibbles(codes, blocks[group].codes);
        blocks[group].exponent = *nb_block_header(rows, work->slice.first + index, group);
        float squares = 0;
        for (int j = 0; work->squares && j < NB_GROUP; j++)
            squares += nb_mxfp4_value(codes[j]) * nb_mxfp4_value(codes[j]);
        double scale = nb_mxfp4_scale(blocks[group].exponent, false);
        sum += scale * scale * squares;
    }
    if (work->squares)
        work->squares[index] = (nb_squares){0, sum};
}

nb_status nb_quantize_rows(nb_pool *pool, nb_slice slice, nb_type type, const float *importance, uint8_t *out,
                           nb_squares *squares) {
    job work = {slice, type, importance, out, squares, false};
    nb_pool_run(pool, slice.count, type == NB_MXFP4 ? copy_mxfp4_row : quantize_row, &work);
    if (work.bad_weight)
        return NB_FAIL(NB_ERROR_FORMAT, "a weight is NaN, infinite or too large for %s", nb_facts(type).name);
    return NB_OK;
}
