/* Heads in the KV cache. In a page, a KV head's keys come token by token, and then its values. Each is its
 * padded size's f16, or else an f16 scale, codes with the low bits first, and for a key an f16 share: see
 * backend/cache_codes.h. */
#include "backend/cache_codes.h"
#include "backend/reference/reference.h"

static uint32_t bits_of(const nb_attention_op *op, nb_cached_head head) {
    return head.is_value ? nb_value_bits(op->cache_type) : nb_key_bits(op->cache_type);
}

/* In uint16_t. */
static size_t length_of(const nb_attention_op *op, bool is_value) {
    size_t padded = nb_padded_head_size(op->head_size);
    if (op->cache_type == NB_CACHE_F16)
        return padded;
    return is_value ? 1 + padded * nb_value_bits(op->cache_type) / 16
                    : 2 + padded * nb_key_bits(op->cache_type) / 16;
}

static uint16_t *address_of(const nb_attention_op *op, nb_cached_head head) {
    uint16_t *keys = nb_page_keys(op, head.page, head.kv_head);
    uint16_t *first = head.is_value ? keys + NB_PAGE_TOKENS * length_of(op, false) : keys;
    return first + head.position % NB_PAGE_TOKENS * length_of(op, head.is_value);
}

/* ---- The transform ---- */

static void apply_signs(double *values, size_t count) {
    for (uint32_t i = 0; i < count; i++)
        values[i] *= nb_cache_sign(i);
}

static void hadamard(double *values, size_t count) {
    for (size_t gap = 1; gap < count; gap *= 2) {
        for (size_t i = 0; i < count; i++) {
            if (i & gap)
                continue;
            double difference = values[i] - values[i + gap];
            values[i] += values[i + gap];
            values[i + gap] = difference;
        }
    }
}

uint32_t nb_reference_cached_size(const nb_attention_op *op) {
    return op->cache_type == NB_CACHE_F16 ? op->head_size : nb_padded_head_size(op->head_size);
}

void nb_reference_to_cache_basis(const nb_attention_op *op, double *head) {
    if (op->cache_type == NB_CACHE_F16)
        return;
    apply_signs(head, nb_reference_cached_size(op));
    hadamard(head, nb_reference_cached_size(op));
}

void nb_reference_from_cache_basis(const nb_attention_op *op, double *head) {
    if (op->cache_type == NB_CACHE_F16)
        return;
    hadamard(head, nb_reference_cached_size(op));
    apply_signs(head, nb_reference_cached_size(op));
}

/* ---- Codes ---- */

static void write_code(uint16_t *codes, uint32_t bits, size_t index, uint32_t code) {
    for (size_t bit = 0; bit < bits; bit++) {
        size_t at = index * bits + bit;
        codes[at / 16] |= (uint16_t)((code >> bit & 1) << at % 16);
    }
}

static uint32_t read_code(const uint16_t *codes, uint32_t bits, size_t index) {
    size_t at = index * bits;
    uint32_t both = codes[at / 16] | (uint32_t)codes[(at + bits - 1) / 16] << 16;
    return both >> at % 16 & ((1U << bits) - 1);
}

static double level_of(uint32_t code, uint32_t bits) {
    return ((double)code - nb_cache_centre(bits)) * nb_cache_unit(bits);
}

/* Returns the scale. A NaN in the head makes that NaN. */
static double quantize(const double *head, size_t count, uint32_t bits, uint16_t *codes) {
    double largest = DBL_MIN;
    for (size_t i = 0; i < count; i++)
        largest = fmax(largest, fabs(head[i]));

    memset(codes, 0, count * bits / 8);
    double half = nb_cache_half(bits);
    double squares = 0;
    double overlap = 0;
    for (size_t i = 0; i < count; i++) {
        uint32_t code = (uint32_t)fmin(floor(head[i] / largest * half) + half, 2 * half - 1);
        write_code(codes, bits, i, code);
        squares += head[i] * head[i];
        overlap += head[i] * level_of(code, bits);
    }
    return squares == 0 ? 0 : squares / overlap;
}

/* Adds `factor` times what a head's codes and scale stand for. */
static void add_levels(const nb_attention_op *op, nb_cached_head head, double factor, double *values) {
    const uint16_t *cached = address_of(op, head);
    uint32_t bits = bits_of(op, head);
    double scale = factor * nb_half_to_float(cached[0]);
    for (size_t i = 0, size = nb_reference_cached_size(op); i < size; i++)
        values[i] += scale * level_of(read_code(cached + 1, bits, i), bits);
}

/* ---- Anchors ---- */

static bool has_anchor(nb_cached_head head) {
    return !head.is_value && head.position % NB_PAGE_TOKENS != 0;
}

static nb_cached_head anchor_of(nb_cached_head key) {
    key.position -= key.position % NB_PAGE_TOKENS;
    return key;
}

static uint16_t *share_of(const nb_attention_op *op, nb_cached_head key) {
    return address_of(op, key) + length_of(op, false) - 1;
}

static void take_share(const nb_attention_op *op, nb_cached_head key, double *values) {
    double anchor[NB_MAX_HEAD_SIZE] = {0};
    add_levels(op, anchor_of(key), 1, anchor);
    double product = 0;
    double squares = DBL_MIN;
    for (size_t i = 0; i < nb_reference_cached_size(op); i++) {
        product += values[i] * anchor[i];
        squares += anchor[i] * anchor[i];
    }
    uint16_t share = nb_float_to_half((float)fmax(-NB_MAX_SHARE, fmin(product / squares, NB_MAX_SHARE)));
    *share_of(op, key) = share;
    add_levels(op, anchor_of(key), -nb_half_to_float(share), values);
}

/* ---- Heads ---- */

void nb_reference_write_head(const nb_attention_op *op, nb_cached_head head, double *values) {
    for (size_t i = 0; i < op->head_size; i++)
        if (fabs(values[i]) > NB_HALF_MAX)
            *op->overflow = 1;

    uint16_t *cached = address_of(op, head);
    if (op->cache_type == NB_CACHE_F16) {
        for (size_t i = 0; i < op->head_size; i++)
            cached[i] = nb_float_to_half((float)values[i]);
        return;
    }
    nb_reference_to_cache_basis(op, values);
    uint32_t size = nb_reference_cached_size(op);
    for (size_t i = 0; i < size; i++)
        values[i] /= size;
    if (has_anchor(head))
        take_share(op, head, values);
    cached[0] = nb_float_to_half((float)quantize(values, size, bits_of(op, head), cached + 1));
}

void nb_reference_read_head(const nb_attention_op *op, nb_cached_head head, double *values) {
    const uint16_t *cached = address_of(op, head);
    if (op->cache_type == NB_CACHE_F16) {
        for (size_t i = 0; i < op->head_size; i++)
            values[i] = nb_half_to_float(cached[i]);
        return;
    }
    memset(values, 0, nb_reference_cached_size(op) * sizeof *values);
    add_levels(op, head, 1, values);
    if (has_anchor(head))
        add_levels(op, anchor_of(head), nb_half_to_float(*share_of(op, head)), values);
}
