/* Writes and multiplies the codes of a q8 or q4 cache (backend/cache_codes.h). A head's part of a page is
 *
 *   key codes     [word][32 tokens]              a lane is a token, and holds some of its codes
 *   value codes   [2 * LANES columns][4 tokens]  a lane is a column, and holds a byte from each token
 *   factors       f16 [3][32 tokens]             keys' scales, keys' shares, values' scales
 *
 * Queries and softmax weights are rounded to 15 bits. Masking a word leaves two neighbouring codes in its two
 * shorts, so one instruction does twice the multiply-adds that it would on floats:
 *
 *   8 bits   bytes 0 and 2 are a pair, and then bytes 1 and 3
 *   5 bits   a short holds three codes; the top bits of five words make a group's sixteenth pair
 *   4 bits   as for 8 bits, with a second column in the high nibbles, so no two tokens share a byte */
#include "backend/cache_codes.h"

enum { GROUP_PAIRS = NB_GROUP / 2, PAGE_QUADS = NB_PAGE_TOKENS / 4 };

/* 32 factors, as shorts. */
typedef uint32_t pair_run[GROUP_PAIRS];

typedef struct coded_page {
    uint32_t *keys;
    uint32_t *values;
    uint16_t *key_scales;
    uint16_t *shares;
    uint16_t *value_scales;
} coded_page;

NB_INLINE coded_page coded_page_at(nb_cache_type type, size_t padded, const uint16_t *head) {
    coded_page page = {.keys = (uint32_t *)head};
    page.values = page.keys + padded * nb_key_bits(type);
    page.key_scales = (uint16_t *)(page.values + padded * nb_value_bits(type));
    page.shares = page.key_scales + NB_PAGE_TOKENS;
    page.value_scales = page.shares + NB_PAGE_TOKENS;
    return page;
}

/* ---- The transform ---- */

/* One round of the transform. Every round pairs neighbours, which vectorises where growing gaps would not. */
NB_INLINE void butterflies(const float *restrict from, float *restrict sums, float *restrict differences,
                           size_t pairs) {
    for (size_t first = 0; first < pairs; first += GROUP_PAIRS) {
        for (size_t i = first; i < first + GROUP_PAIRS; i++) {
            sums[i] = from[2 * i] + from[2 * i + 1];
            differences[i] = from[2 * i] - from[2 * i + 1];
        }
    }
}

static void hadamard(float *values, size_t count) {
    float spare[NB_MAX_HEAD_SIZE], *from = values, *to = spare;
    for (size_t done = 1; done < count; done *= 2) {
        butterflies(from, to, to + count / 2, count / 2);
        float *written = to;
        to = from;
        from = written;
    }
    if (from != values)
        memcpy(values, from, count * sizeof *values);
}

static void to_cache_basis(const float *restrict head, uint32_t size, float factor, float *restrict to) {
    uint32_t padded = nb_padded_head_size(size);
    for (uint32_t i = 0; i < size; i++)
        to[i] = head[i] * factor * nb_cache_sign(i);
    memset(to + size, 0, (padded - size) * sizeof *to);
    hadamard(to, padded);
}

static void from_cache_basis(float *values, uint32_t padded) {
    hadamard(values, padded);
    for (uint32_t i = 0; i < padded; i++)
        values[i] *= nb_cache_sign(i);
}

/* ---- Rounding ---- */

/* At least 2^-100, so that it can be divided by. NaN if any value is. */
NB_INLINE float largest_magnitude(const float *values, size_t count) {
    ints largest = (ints)splat(0x1p-100F);
    for (size_t i = 0; i < count; i += LANES)
        largest = larger_ints(largest, (ints)(load_words(values + i) & 0x7fffffff));
    return nb_float_from_bits((uint32_t)largest_lane(largest));
}

/* A power of two that leaves every value within 2^14 steps of 0. A head's 512 products then fit 32 bits. */
NB_INLINE float short_step(const float *values, size_t count) {
    return nb_float_from_bits(nb_float_bits(largest_magnitude(values, count)) & 0x7f800000) * 0x1p-13F;
}

/* Rounds 32 values to such steps. The lanes of the result add up to the shorts' sum. */
NB_INLINE floats round_to_shorts(const float *values, float step, pair_run pairs) {
    floats inverse = splat(nb_float_from_bits(nb_float_bits(0x1p127F) - nb_float_bits(step)));
    floats sum = splat(0);
    UNROLL for (size_t i = 0; i < NB_GROUP; i += (size_t)2 * LANES) {
        floats low = multiply_add(load_floats(values + i), inverse, splat(ROUNDER));
        floats high = multiply_add(load_floats(values + i + LANES), inverse, splat(ROUNDER));
        store_floats(pairs + i / 2, (floats)pack_shorts((words)low & 0xffff, (words)high & 0xffff));
        sum += (low - ROUNDER) + (high - ROUNDER);
    }
    return sum;
}

/* Returns the scale. */
static uint16_t quantize_head(const float *spread, size_t padded, uint32_t bits, uint8_t *codes) {
    float half = (float)nb_cache_half(bits);
    float largest = largest_magnitude(spread, padded);
    floats squares = splat(0), overlap = splat(0);
    for (size_t i = 0; i < padded; i += LANES) {
        floats steps = load_floats(spread + i) / largest * half;
        floats nearest = steps + ROUNDER - ROUNDER;
        floats below = choose(nearest > steps, nearest - 1, nearest);
        below = choose(below < half, below, splat(half - 1));
        store_bytes(codes + i, (words)(below + (half + ROUNDER)) & 255);
        squares = multiply_add(steps, steps, squares);
        overlap = multiply_add(steps, below + 0.5F, overlap);
    }
    return nb_float_to_half(largest / 2 * sum_lanes(squares) / (sum_lanes(overlap) + FLT_MIN));
}

/* ---- Writing ---- */

NB_INLINE uint32_t code_pair(const uint8_t *codes, size_t pair) {
    return codes[2 * pair] | (uint32_t)codes[2 * pair + 1] << 16;
}

static void store_key_codes(uint32_t bits, const uint8_t *codes, size_t padded, uint32_t *column) {
    for (const uint8_t *group = codes; group < codes + padded; group += NB_GROUP) {
        for (size_t word = 0; word < bits; word++, column += NB_PAGE_TOKENS) {
            if (bits == 8) {
                *column = code_pair(group, 2 * word) | code_pair(group, 2 * word + 1) << 8;
                continue;
            }
            uint32_t top_bits = code_pair(group, GROUP_PAIRS - 1) >> (4 - word) & 0x10001;
            *column = code_pair(group, 3 * word) | code_pair(group, 3 * word + 1) << 5 |
                      code_pair(group, 3 * word + 2) << 10 | top_bits << 15;
        }
    }
}

NB_INLINE void split_pair(uint32_t both, size_t pair, uint8_t *codes) {
    codes[2 * pair] = (uint8_t)both;
    codes[2 * pair + 1] = (uint8_t)(both >> 16);
}

static void load_key_codes(uint32_t bits, const uint32_t *column, size_t padded, uint8_t *codes) {
    for (uint8_t *group = codes; group < codes + padded; group += NB_GROUP) {
        uint32_t last_pair = 0;
        for (size_t word = 0; word < bits; word++, column += NB_PAGE_TOKENS) {
            if (bits == 8) {
                split_pair(*column, 2 * word, group);
                split_pair(*column >> 8, 2 * word + 1, group);
                continue;
            }
            for (size_t field = 0; field < 3; field++)
                split_pair(*column >> 5 * field & 0x1f001f, 3 * word + field, group);
            last_pair = last_pair << 1 | (*column >> 15 & 0x10001);
        }
        if (bits == 5)
            split_pair(last_pair, GROUP_PAIRS - 1, group);
    }
}

/* Takes a key's share of its page's anchor away from it, and returns that share. */
static uint16_t take_share(coded_page page, size_t padded, uint32_t bits, float *spread) {
    uint8_t codes[NB_MAX_HEAD_SIZE];
    load_key_codes(bits, page.keys, padded, codes);
    float anchor[NB_MAX_HEAD_SIZE], step = nb_half_to_float(page.key_scales[0]) * nb_cache_unit(bits);
    floats products = splat(0), squares = splat(0);
    for (size_t i = 0; i < padded; i += LANES) {
        floats part = (to_floats((ints)load_bytes(codes + i)) - nb_cache_centre(bits)) * step;
        store_floats(anchor + i, part);
        products = multiply_add(part, load_floats(spread + i), products);
        squares = multiply_add(part, part, squares);
    }
    float best = sum_lanes(products) / (sum_lanes(squares) + FLT_MIN);
    uint16_t share = nb_float_to_half(NB_MAX(NB_MIN(best, NB_MAX_SHARE), -NB_MAX_SHARE));
    floats taken = splat(-nb_half_to_float(share));
    for (size_t i = 0; i < padded; i += LANES)
        store_floats(spread + i, multiply_add(load_floats(anchor + i), taken, load_floats(spread + i)));
    return share;
}

static void store_value_codes(uint32_t bits, const uint8_t *codes, size_t padded, size_t slot,
                              uint32_t *values) {
    size_t quad_words = LANES * bits / 4, byte = slot % 2 * 2 + slot / 2 % 2;
    for (size_t column = 0; column < padded; column += (size_t)2 * LANES) {
        uint8_t *to = (uint8_t *)(values + column * bits + slot / 4 * quad_words) + byte;
        const uint8_t *own = codes + column;
        for (size_t i = 0; i < quad_words; i++)
            to[4 * i] = bits == 8 ? own[i] : (uint8_t)(own[i] | own[i + LANES] << 4);
    }
}

/* Transforms `head` times `factor`, and reports it if f16 could not have held it. */
static void spread_head(const nb_attention_op *op, const float *head, float factor, float *spread) {
    int outside = 0;
    for (size_t i = 0; i < op->head_size; i++)
        outside |= fabsf(head[i] * factor) > NB_HALF_MAX;
    if (outside)
        __atomic_store_n(op->overflow, 1, __ATOMIC_RELAXED);
    to_cache_basis(head, op->head_size, factor / (float)nb_padded_head_size(op->head_size), spread);
}

static void store_codes(const nb_attention_op *op, uint16_t *head, size_t slot, const float *key,
                        const float *value, float value_factor) {
    size_t padded = nb_padded_head_size(op->head_size);
    uint32_t key_bits = nb_key_bits(op->cache_type), value_bits = nb_value_bits(op->cache_type);
    coded_page page = coded_page_at(op->cache_type, padded, head);
    uint8_t codes[NB_MAX_HEAD_SIZE];
    float spread[NB_MAX_HEAD_SIZE];
    spread_head(op, key, 1, spread);
    page.shares[slot] = slot ? take_share(page, padded, key_bits, spread) : 0;
    page.key_scales[slot] = quantize_head(spread, padded, key_bits, codes);
    store_key_codes(key_bits, codes, padded, page.keys + slot);
    spread_head(op, value, value_factor, spread);
    page.value_scales[slot] = quantize_head(spread, padded, value_bits, codes);
    store_value_codes(value_bits, codes, padded, slot, page.values);
}

/* ---- Products: sums[q][c] += sum over k of factors[q][k] * codes[k][c], for 2 * LANES columns ---- */

NB_INLINE void clear_sums(size_t team, ints (*sums)[2]) {
    UNROLL for (size_t q = 0; q < team; q++) {
        sums[q][0] = sums[q][1] = (ints){0};
    }
}

NB_INLINE void add_pair(size_t team, ints (*sums)[2], pair_run *factors, size_t pair, shorts left,
                        shorts right) {
    UNROLL for (size_t q = 0; q < team; q++) {
        words both = splat_word(&factors[q][pair]);
        sums[q][0] = add_short_dots(sums[q][0], left, both);
        sums[q][1] = add_short_dots(sums[q][1], right, both);
        KEEP_ORDER(sums[q][0]);
        KEEP_ORDER(sums[q][1]);
    }
}

/* `ahead` is the distance in words to the same place in the next page. */
NB_INLINE void fetch_ahead(const uint32_t *codes, ptrdiff_t ahead, size_t vectors) {
    UNROLL for (size_t at = 0; at < vectors * VECTOR_BYTES; at += NB_LINE_BYTES) {
        __builtin_prefetch((const uint8_t *)(codes + ahead) + at, 0, 2);
    }
}

NB_INLINE void add_byte_products(size_t team, ints (*sums)[2], pair_run *factors, const uint32_t *codes,
                                 size_t stride, ptrdiff_t ahead) {
    _Pragma("GCC unroll 2") for (size_t word = 0; word < GROUP_PAIRS / 2; word++, codes += stride) {
        fetch_ahead(codes, ahead, 2);
        shorts left = (shorts)load_words(codes), right = (shorts)load_words(codes + LANES);
        add_pair(team, sums, factors, 2 * word, left & 255, right & 255);
        add_pair(team, sums, factors, 2 * word + 1, left >> 8, right >> 8);
    }
}

NB_INLINE void add_five_bit_products(size_t team, ints (*sums)[2], pair_run *factors, const uint32_t *codes,
                                     ptrdiff_t ahead) {
    shorts last_left = {0}, last_right = {0};
    UNROLL for (size_t word = 0; word < 5; word++) {
        const uint32_t *row = codes + word * NB_PAGE_TOKENS;
        fetch_ahead(row, ahead, 2);
        shorts left = (shorts)load_words(row), right = (shorts)load_words(row + LANES);
        last_left += last_left + (left >> 15);
        last_right += last_right + (right >> 15);
        KEEP_ORDER(last_left);
        KEEP_ORDER(last_right);
        UNROLL for (size_t field = 0; field < 3; field++) {
            add_pair(team, sums, factors, 3 * word + field, left & 31, right & 31);
            left >>= 5;
            right >>= 5;
        }
    }
    add_pair(team, sums, factors, GROUP_PAIRS - 1, last_left, last_right);
}

NB_INLINE void add_nibble_products(size_t team, ints (*sums)[2], pair_run *factors, const uint32_t *codes,
                                   ptrdiff_t ahead) {
    _Pragma("GCC unroll 2") for (size_t quad = 0; quad < PAGE_QUADS; quad++, codes += LANES) {
        fetch_ahead(codes, ahead, 1);
        shorts nibbles = (shorts)load_words(codes);
        add_pair(team, sums, factors, 2 * quad, nibbles & 15, nibbles >> 4 & 15);
        add_pair(team, sums, factors, 2 * quad + 1, nibbles >> 8 & 15, nibbles >> 12);
    }
}
