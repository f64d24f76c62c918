/* The gated delta net's convolution and recurrence.
 *
 *   a head's matrix  | strip 0 | strip 1 | ...    columns do not meet, so each strip runs by itself
 *   strip            [key size][32 columns]       16 KB for keys of 128: it stays in L1 for all tokens
 *
 *   for each token, for each row i:   row += key[i] * write     found += query[i] * row
 *                                     recalled += next_key[i] * row
 *
 * That is one pass for a token, with a load, a store and three multiply-adds for each vector. The decay takes
 * none: it goes into a scale for the whole strip, which is multiplied out only when it has become tiny. A
 * token takes the same steps wherever a run starts or ends, so its result does not depend on the batch. */
#include <math.h>

/* Writes are divided by the scale. This leaves them half of a float's range. */
static const float MIN_STRIP_SCALE = 0x1p-60F;

/* Wide vectors sum even and odd rows apart, for enough chains to cover a multiply-add's latency. */
enum { ROWS_TOGETHER = GROUP_VECTORS < 4 ? 2 : 1, TOKENS_AHEAD = 4, CHANNELS_AHEAD = 256 };

/* A group of zeros if there is no row. The heads that follow are asked for meanwhile. */
NB_INLINE void load_channels(const float *row, uint32_t size, size_t first, floats *values) {
    if (!row) {
        memset(values, 0, NB_GROUP * sizeof(float));
        return;
    }
    __builtin_prefetch(row + first + CHANNELS_AHEAD, 0, 2);
    __builtin_prefetch(row + first + CHANNELS_AHEAD + NB_GROUP / 2, 0, 2);
    load_group(NB_F32, row, size, first, values);
}

static void scale_to_length(float *vector, size_t size, float length) {
    floats squares[GROUP_VECTORS] = {0};
    for (size_t first = 0; first < size; first += NB_GROUP) {
        UNROLL for (size_t v = 0; v < GROUP_VECTORS; v++) {
            floats values = load_floats(vector + first + v * LANES);
            squares[v] = multiply_add(values, values, squares[v]);
        }
    }
    UNROLL for (size_t v = 1; v < GROUP_VECTORS; v++) {
        squares[0] += squares[v];
    }
    float factor = length / sqrtf(sum_lanes(squares[0]) + NB_DELTA_LENGTH_EPSILON);
    for (size_t i = 0; i < size; i += LANES)
        store_floats(vector + i, load_floats(vector + i) * factor);
}

static void convolve(const nb_convolution *head, float *output) {
    size_t padded = nb_round_up(head->size, NB_GROUP), tokens = head->tokens;
    for (size_t first = 0; first < padded; first += NB_GROUP) {
        floats taps[NB_DELTA_TAPS][GROUP_VECTORS], inputs[NB_COUNT(head->inputs)][GROUP_VECTORS];
        NO_UNROLL for (size_t tap = 0; tap < NB_DELTA_TAPS; tap++) {
            load_channels(head->taps + tap * head->tap_stride, head->size, first, taps[tap]);
        }
        NO_UNROLL for (size_t row = 0; row < NB_DELTA_TAPS - 1 + tokens; row++) {
            load_channels(head->inputs[row], head->size, first, inputs[row]);
        }
        for (size_t token = 0; token < tokens; token++) {
            UNROLL for (size_t v = 0; v < GROUP_VECTORS; v++) {
                floats sum = taps[0][v] * inputs[token][v];
                UNROLL for (size_t tap = 1; tap < NB_DELTA_TAPS; tap++) {
                    sum = multiply_add(taps[tap][v], inputs[token + tap][v], sum);
                }
                store_floats(output + token * padded + first + v * LANES, sum * sigmoid(sum));
            }
        }
    }
    for (size_t token = 0; head->length != 0 && token < tokens; token++)
        scale_to_length(output + token * padded, padded, head->length);
}

/* Sums over a strip's rows. */
typedef floats column_sums[ROWS_TOGETHER][GROUP_VECTORS];

NB_INLINE floats column_total(column_sums sums, size_t v) {
    return ROWS_TOGETHER == 1 ? sums[0][v] : sums[0][v] + sums[ROWS_TOGETHER - 1][v];
}

/* One pass, in which a token `writes` and the one after it `recalls`. A run's first and last passes do only
 * one of those, and each asks for half of the next strip: in decoding, they are all the passes. */
NB_INLINE void pass_over_strip(const nb_strip_run *run, size_t token, bool writes, bool recalls,
                               const floats *write, floats *found, floats *recalled) {
    size_t size = run->key_size;
    const float *query = run->queries + token * size, *key = run->keys + token * size;
    const float *next_key = writes ? key + size : key;
    float *strip = run->strip;
    const float *upcoming = strip + size * NB_GROUP + (writes ? size * NB_GROUP / 2 : 0);
    column_sums finding = {0}, recalling = {0};
    for (size_t first = 0; first < size; first += ROWS_TOGETHER) {
        UNROLL for (size_t r = 0; r < ROWS_TOGETHER; r++) {
            size_t i = first + r;
            if (writes != recalls)
                __builtin_prefetch(upcoming + i * NB_GROUP / 2, 0, 2);
            floats keys = splat(key[i]), queries = splat(query[i]),
                   next_keys = splat(recalls ? next_key[i] : 0);
            UNROLL for (size_t v = 0; v < GROUP_VECTORS; v++) {
                float *place = strip + i * NB_GROUP + v * LANES;
                floats entries = load_floats(place);
                if (writes) {
                    entries = multiply_add(keys, write[v], entries);
                    store_floats(place, entries);
                    finding[r][v] = multiply_add(queries, entries, finding[r][v]);
                }
                if (recalls)
                    recalling[r][v] = multiply_add(next_keys, entries, recalling[r][v]);
            }
        }
    }
    UNROLL for (size_t v = 0; v < GROUP_VECTORS; v++) {
        found[v] = column_total(finding, v);
        recalled[v] = column_total(recalling, v);
    }
}

static void apply_delta_rule(const nb_strip_run *run) {
    floats write[GROUP_VECTORS], found[GROUP_VECTORS], recalled[GROUP_VECTORS];
    float scale = *run->scale;
    pass_over_strip(run, 0, false, true, NULL, found, recalled);
    for (size_t token = 0; token < run->tokens; token++) {
        float *values = run->values + token * run->value_stride;
        __builtin_prefetch(values + TOKENS_AHEAD * run->value_stride, 1);
        __builtin_prefetch(values + TOKENS_AHEAD * run->value_stride + NB_GROUP / 2, 1);
        float decayed = scale * run->factors[token].decay;
        scale = decayed < MIN_STRIP_SCALE ? 1 : decayed;
        if (decayed < MIN_STRIP_SCALE)
            for (float *at = run->strip, *end = at + run->key_size * NB_GROUP; at < end; at += LANES)
                store_floats(at, load_floats(at) * decayed);

        float strength = run->factors[token].strength / scale;
        UNROLL for (size_t v = 0; v < GROUP_VECTORS; v++) {
            write[v] = multiply_add(recalled[v], splat(-decayed), load_floats(values + v * LANES)) * strength;
        }
        if (token + 1 < run->tokens)
            pass_over_strip(run, token, true, true, write, found, recalled);
        else
            pass_over_strip(run, token, true, false, write, found, recalled);
        UNROLL for (size_t v = 0; v < GROUP_VECTORS; v++) {
            store_floats(values + v * LANES, found[v] * scale);
        }
    }
    *run->scale = scale;
}
