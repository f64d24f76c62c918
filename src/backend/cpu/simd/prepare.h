/* Turns an input row into the groups that multiply.h reads. Each group of 32 has its own scale, so an
 * outlier costs the precision of its neighbours only. */
#include <math.h>

/* Of 16 codes, the sum of the first two of every four, and 16 bits higher that of the last two. Each code
 * counts 128 more than it is. */
NB_INLINE uint32_t biased_pair_sums(const int8_t *codes) {
    const uint64_t even_bytes = 0x00ff00ff00ff00ff;
    uint64_t sums = 0, eight;
    UNROLL for (size_t j = 0; j < NB_GROUP / 2; j += sizeof eight) {
        memcpy(&eight, codes + j, sizeof eight);
        eight ^= 0x8080808080808080;
        sums += (eight & even_bytes) + (eight >> 8 & even_bytes);
    }
    return (uint32_t)(sums + (sums >> 32));
}

/* The sum of the `count` codes behind these biased sums. */
NB_INLINE int32_t unbiased(uint32_t sums, int32_t count) {
    return (int32_t)((sums & 0xffff) + (sums >> 16)) - 128 * count;
}

NB_INLINE uint32_t start_for(uint32_t sums, int32_t count) {
#ifdef HAS_BYTE_DOT
    return (uint32_t)(-NB_CENTRE * unbiased(sums, count));
#else /* a start for each of the lane's two shorts; the 0x1000 keeps one from borrowing from the other */
    return (((0x1000 + 64 * (uint32_t)count) * 0x10001 - sums) & 0xffff / NB_CENTRE * 0x10001) * NB_CENTRE;
#endif
}

NB_INLINE void sum_codes(nb_int8_group *group) {
    uint32_t first = biased_pair_sums(group->codes), second = biased_pair_sums(group->codes + NB_GROUP / 2);
    group->sum = (float)unbiased(first + second, NB_GROUP);
    group->starts[NB_FIRST_HALF] = start_for(first, NB_GROUP / 2);
    group->starts[NB_SECOND_HALF] = start_for(second, NB_GROUP / 2);
    group->starts[NB_BOTH_HALVES] = start_for(first + second, NB_GROUP);
}

/* Raises the magnitudes that set a group's scale, so that its codes will meet NB_MAX_PAIR_SUM. */
NB_INLINE ints with_pair_sums(ints magnitudes, const floats *values) {
#ifdef HAS_BYTE_DOT
    (void)values;
#else
    typedef uint64_t pairs __attribute__((vector_size(VECTOR_BYTES)));
    const float share = 127.0F / (NB_MAX_PAIR_SUM - 2); /* rounding may add 1; and even, to halve exactly */
    UNROLL for (size_t i = 0; i < GROUP_VECTORS; i++) {
        floats sums = values[i] + (floats)((pairs)values[i] >> 32);
        magnitudes = larger_ints(magnitudes, (ints)(sums * share) & 0x7fffffff);
    }
#endif
    return magnitudes;
}

/* Up to LANES groups, a stage at a time: one group alone is a long chain of slow steps. Leaves in `values`
 * what the rounding lost. A NaN or an infinity passes into the scale. */
static void quantize_groups(floats (*values)[GROUP_VECTORS], size_t count, bool small_pairs,
                            nb_int8_group *groups, size_t stride) {
    int32_t largest[LANES] = {0};
    NO_UNROLL for (size_t group = 0; group < count; group++) {
        ints magnitudes = (ints)values[group][0] & 0x7fffffff;
        UNROLL for (size_t i = 1; i < GROUP_VECTORS; i++) {
            magnitudes = larger_ints(magnitudes, (ints)values[group][i] & 0x7fffffff);
        }
        if (small_pairs)
            magnitudes = with_pair_sums(magnitudes, values[group]);
        largest[group] = largest_lane(magnitudes);
        __builtin_prefetch(&groups[group * stride].starts[NB_BOTH_HALVES], 1);
    }
    floats scales = load_floats(largest) * (1.0F / 127);
    floats inverses = choose(scales > 0x1p-126F, 1 / scales, splat(0));
    NO_UNROLL for (size_t group = 0; group < count; group++) {
        UNROLL for (size_t i = 0; i < GROUP_VECTORS; i++) {
            floats shifted = multiply_add(values[group][i], splat(inverses[group]), splat(ROUNDER));
            store_bytes(groups[group * stride].codes + i * LANES, (words)shifted);
            values[group][i] = multiply_add(ROUNDER - shifted, splat(scales[group]), values[group][i]);
        }
        groups[group * stride].scale = scales[group];
    }
    NO_UNROLL for (size_t group = 0; group < count; group++) {
        sum_codes(&groups[group * stride]);
    }
}

/* Inputs were mostly written by other cores, and have left their caches if there are many. */
NB_INLINE void prefetch_input(const void *row, size_t at) {
    enum { INPUT_AHEAD_BYTES = 2048 };
    __builtin_prefetch((const uint8_t *)row + at + INPUT_AHEAD_BYTES, 0, 2);
    __builtin_prefetch((const uint8_t *)row + at + INPUT_AHEAD_BYTES + NB_LINE_BYTES, 0, 2);
}

static float inverse_rms(nb_type type, const void *row, uint32_t columns, float epsilon) {
    floats squares[2] = {0}, values[GROUP_VECTORS];
    for (size_t first = 0; first < columns; first += NB_GROUP) {
        prefetch_input(row, first * nb_float_bytes(type));
        load_group(type, row, columns, first, values);
        UNROLL for (size_t i = 0; i < GROUP_VECTORS; i++) {
            squares[i % 2] = multiply_add(values[i], values[i], squares[i % 2]);
        }
    }
    return 1 / sqrtf(sum_lanes(squares[0] + squares[1]) / (float)columns + epsilon);
}

static void prepare(const nb_operand *operand, uint64_t row_index, uint32_t columns, nb_prepared_row to) {
    nb_operand input = *operand;
    const void *row = (const uint8_t *)input.data + row_index * columns * nb_float_bytes(input.type);
    float factor = input.norm ? inverse_rms(input.type, row, columns, input.epsilon) : 1;

    for (size_t first = 0; first < nb_group_count(columns); first += LANES) {
        size_t count = NB_MIN(nb_group_count(columns) - first, LANES);
        floats values[LANES][GROUP_VECTORS], norm[GROUP_VECTORS];
        NO_UNROLL for (size_t group = 0; group < count; group++) {
            size_t column = (first + group) * NB_GROUP;
            prefetch_input(row, column * nb_float_bytes(input.type));
            load_group(input.type, row, columns, column, values[group]);
            if (input.norm) {
                load_group(NB_F32, input.norm, columns, column, norm);
                UNROLL for (size_t i = 0; i < GROUP_VECTORS; i++) {
                    values[group][i] = values[group][i] * factor * norm[i];
                }
            }
            if (to.floats)
                memcpy(&to.floats[(first + group) * to.stride], values[group], sizeof *values);
        }
        size_t stride = to.stride * to.parts;
        for (size_t part = 0; to.int8s && part < to.parts; part++)
            quantize_groups(values, count, to.small_pairs, &to.int8s[first * stride + part], stride);
    }
}
