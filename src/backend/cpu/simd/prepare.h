/* Turns an input row into the groups that multiply.h reads. Each group of 32 has its own scale, so an
 * outlier costs the precision of its neighbours only. */
#include <math.h>

NB_INLINE void load_group(nb_type type, const void *row, uint32_t columns, size_t first, float *values) {
    if (first + NB_GROUP <= columns) {
        UNROLL for (size_t j = 0; j < NB_GROUP; j += LANES) {
            store_floats(values + j, load_as_floats(type, row, first + j));
        }
        return;
    }
    for (size_t j = 0; j < NB_GROUP; j++)
        values[j] = first + j < columns ? nb_load_float(type, row, first + j) : 0;
}

/* Leaves in `values` what the rounding lost. A NaN or an infinity passes into the scale. */
NB_INLINE void quantize_group(float *restrict values, nb_int8_group *restrict group) {
    int32_t largest = 0;
    _Pragma("GCC unroll 1") for (int j = 0; j < NB_GROUP; j++) {
        int32_t magnitude = (int32_t)(nb_float_bits(values[j]) & 0x7fffffff);
        largest = NB_MAX(largest, magnitude);
    }
    float scale = nb_float_from_bits((uint32_t)largest) * (1.0F / 127);
    float inverse = scale > 0x1p-126F ? 1 / scale : 0;
    uint32_t total = 0, first_half = 0;
    _Pragma("GCC unroll 1") for (int j = 0; j < NB_GROUP; j++) {
        float shifted = values[j] * inverse + ROUNDER;
        uint32_t code = nb_float_bits(shifted) - nb_float_bits(ROUNDER);
        group->codes[j] = (int8_t)code;
        values[j] -= (shifted - ROUNDER) * scale;
        total += code;
        first_half += j < NB_GROUP / 2 ? code : 0;
    }
    group->scale = scale;
    group->sum = (float)(int32_t)total;
    group->half_sums[0] = (float)(int32_t)first_half;
    group->half_sums[1] = (float)(int32_t)(total - first_half);
}

static float inverse_rms(const nb_operand *input, const void *row, uint32_t columns) {
    floats squares = {0};
    for (size_t first = 0; first < columns; first += NB_GROUP) {
        float values[NB_GROUP];
        load_group(input->type, row, columns, first, values);
        UNROLL for (size_t j = 0; j < NB_GROUP; j += LANES) {
            squares = multiply_add(load_floats(values + j), load_floats(values + j), squares);
        }
    }
    return 1 / sqrtf(sum_lanes(squares) / (float)columns + input->epsilon);
}

static void prepare(const nb_operand *input, uint64_t row_index, uint32_t columns, size_t stride,
                    size_t parts, nb_int8_group *int8s, nb_float_group *float_groups) {
    const void *row = (const uint8_t *)input->data + row_index * columns * nb_facts(input->type).block_bytes;
    float factor = input->norm ? inverse_rms(input, row, columns) : 1;

    for (size_t group = 0; group < nb_group_count(columns); group++) {
        float values[NB_GROUP], norm[NB_GROUP];
        load_group(input->type, row, columns, group * NB_GROUP, values);
        if (input->norm) {
            load_group(NB_F32, input->norm, columns, group * NB_GROUP, norm);
            UNROLL for (size_t j = 0; j < NB_GROUP; j += LANES) {
                store_floats(values + j, load_floats(values + j) * factor * load_floats(norm + j));
            }
        }
        if (float_groups)
            memcpy(&float_groups[group * stride], values, sizeof values);
        for (size_t part = 0; int8s && part < parts; part++)
            quantize_group(values, &int8s[group * stride * parts + part]);
    }
}
