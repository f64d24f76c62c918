/* The forms in which back ends hold weights. A layout says what a block's numbers mean; where a back end
 * puts their bits is its own affair. Kernels ask for a layout's properties, never for its name, so a new
 * combination of known properties is one more row here.
 *
 *   weight = scale * value + offset
 *   value:   the code's entry in a codebook; or the code less nb_zero_code
 *   offset:  0 without minimums
 *
 * A block is a header, which holds the scales, and an unsigned code for each weight. Where the codebook is a
 * grid, several weights share their bits: see grids.h. */
#ifndef NB_QUANT_LAYOUTS_H
#define NB_QUANT_LAYOUTS_H

#include "nibble/kernels.h"
#include "quant/blocks.h"

#include <math.h>

/* What a block's header holds. Where it has a byte for each scale, a block has 256 weights, and the f16 that
 * multiplies the scales follows the bytes. */
typedef enum nb_scale_format {
    NB_SCALE_NONE, /* floats have no header */
    NB_SCALE_F16,  /* an f16 scale, and with minimums an f16 offset */
    NB_SCALE_E8M0, /* the exponent of a power of two */
    NB_SCALE_U6,   /* for 256 weights: an nb_k_header */
    NB_SCALE_I8,   /* a signed byte for each scale */
    NB_SCALE_ZERO, /* an f16 scale, and as an f16 the code that means 0 */
    NB_SCALE_U4,   /* a byte has a scale, and a minimum above it; a second f16 multiplies the minimums */
    NB_SCALE_ODD,  /* a byte's low four bits s give the scale 2s + 1; the others are a grid's */
} nb_scale_format;

typedef enum nb_codebook {
    NB_CODEBOOK_NONE,
    NB_CODEBOOK_E2M1,      /* 4-bit floats: nb_mxfp4_value */
    NB_CODEBOOK_NONLINEAR, /* signed bytes that lie closer together near 0 */
    /* Grids, by the weights in a point and the number of points. They come last: see nb_has_grid. */
    NB_GRID_8_256,
    NB_GRID_8_512,
    NB_GRID_8_1024,
    NB_GRID_4_256,
    NB_GRID_4_512,
} nb_codebook;

/* clang-format off */
#define NB_NONLINEAR_VALUES(ENTRY)                                                                           \
    ENTRY(-127), ENTRY(-104), ENTRY(-83), ENTRY(-65), ENTRY(-49), ENTRY(-35), ENTRY(-22), ENTRY(-10),        \
    ENTRY(1),    ENTRY(13),   ENTRY(25),  ENTRY(38),  ENTRY(53),  ENTRY(69),  ENTRY(89),  ENTRY(113)

/* The CPU and CUDA compile a copy of their kernels for each row.
 *      name                     code  weights  scale format   minimums  codebook
 *                               bits  a scale                                                           */
#define NB_FOR_QUANTIZED_LAYOUTS(ROW)                                                                        \
    ROW(NB_LAYOUT_4_F16,         4,    32,      NB_SCALE_F16,  false,    NB_CODEBOOK_NONE)                   \
    ROW(NB_LAYOUT_4_F16_MIN,     4,    32,      NB_SCALE_F16,  true,     NB_CODEBOOK_NONE)                   \
    ROW(NB_LAYOUT_5_F16,         5,    32,      NB_SCALE_F16,  false,    NB_CODEBOOK_NONE)                   \
    ROW(NB_LAYOUT_8_F16,         8,    32,      NB_SCALE_F16,  false,    NB_CODEBOOK_NONE)                   \
    ROW(NB_LAYOUT_4_U6_MIN,      4,    32,      NB_SCALE_U6,   true,     NB_CODEBOOK_NONE)                   \
    ROW(NB_LAYOUT_5_U6_MIN,      5,    32,      NB_SCALE_U6,   true,     NB_CODEBOOK_NONE)                   \
    ROW(NB_LAYOUT_6_I8,          6,    16,      NB_SCALE_I8,   false,    NB_CODEBOOK_NONE)                   \
    ROW(NB_LAYOUT_E2M1_E8M0,     4,    32,      NB_SCALE_E8M0, false,    NB_CODEBOOK_E2M1)                   \
    ROW(NB_LAYOUT_3_I8,          3,    16,      NB_SCALE_I8,   false,    NB_CODEBOOK_NONE)                   \
    ROW(NB_LAYOUT_NONLINEAR_I8,  4,    32,      NB_SCALE_I8,   false,    NB_CODEBOOK_NONLINEAR)              \
    ROW(NB_LAYOUT_5_F16_MIN,     5,    32,      NB_SCALE_F16,  true,     NB_CODEBOOK_NONE)                   \
    ROW(NB_LAYOUT_NONLINEAR_F16, 4,    32,      NB_SCALE_F16,  false,    NB_CODEBOOK_NONLINEAR)              \
    ROW(NB_LAYOUT_4_ZERO,        4,    32,      NB_SCALE_ZERO, true,     NB_CODEBOOK_NONE)                   \
    ROW(NB_LAYOUT_4_ZERO_128,    4,    128,     NB_SCALE_ZERO, true,     NB_CODEBOOK_NONE)                   \
    ROW(NB_LAYOUT_2_U4_MIN,      2,    16,      NB_SCALE_U4,   true,     NB_CODEBOOK_NONE)                   \
    ROW(NB_LAYOUT_GRID_8_256,    2,    32,      NB_SCALE_ODD,  false,    NB_GRID_8_256)                      \
    ROW(NB_LAYOUT_GRID_8_512,    2,    16,      NB_SCALE_ODD,  false,    NB_GRID_8_512)                      \
    ROW(NB_LAYOUT_GRID_8_1024,   2,    16,      NB_SCALE_ODD,  false,    NB_GRID_8_1024)                     \
    ROW(NB_LAYOUT_GRID_4_256,    3,    32,      NB_SCALE_ODD,  false,    NB_GRID_4_256)                      \
    ROW(NB_LAYOUT_GRID_4_512,    3,    16,      NB_SCALE_ODD,  false,    NB_GRID_4_512)
/* clang-format on */

/* A layout's number holds its properties, so a kernel that learns it at run time needs no table. */
#define NB_LAYOUT_OF(bits, weights_per_scale, scale_format, minimums, codebook)                              \
    ((bits) << 4 | (scale_format) << 8 | (minimums) << 12 | (codebook) << 16 | (weights_per_scale) << 20)

typedef enum nb_layout {
    NB_LAYOUT_F32,
    NB_LAYOUT_F16,
    NB_LAYOUT_BF16,
#define NB_ENUMERATOR(layout, ...) layout = NB_LAYOUT_OF(__VA_ARGS__),
    NB_FOR_QUANTIZED_LAYOUTS(NB_ENUMERATOR)
#undef NB_ENUMERATOR
} nb_layout;

enum { NB_MAX_HEADER_BYTES = 20 };

/* Such as "4_U6_MIN"; NULL for a combination that is in no row. */
const char *nb_layout_name(nb_layout layout);
/* Whether it has a row, whose properties go together in a way that nb_code_value defines. */
bool nb_layout_exists(nb_layout layout);

NB_CONSTEXPR bool nb_holds_floats(nb_layout layout) {
    return layout <= NB_LAYOUT_BF16;
}

/* For a layout that holds floats. */
NB_CONSTEXPR nb_type nb_float_type(nb_layout layout) {
    return layout == NB_LAYOUT_F32 ? NB_F32 : layout == NB_LAYOUT_F16 ? NB_F16 : NB_BF16;
}

/* This and the next four are 0 for floats. */
NB_CONSTEXPR uint32_t nb_code_bits(nb_layout layout) {
    return (uint32_t)layout >> 4 & 15;
}

NB_CONSTEXPR nb_scale_format nb_scale_format_of(nb_layout layout) {
    return (nb_scale_format)((uint32_t)layout >> 8 & 15);
}

NB_CONSTEXPR bool nb_has_minimums(nb_layout layout) {
    return (uint32_t)layout >> 12 & 1;
}

NB_CONSTEXPR nb_codebook nb_codebook_of(nb_layout layout) {
    return (nb_codebook)((uint32_t)layout >> 16 & 15);
}

NB_CONSTEXPR uint32_t nb_weights_per_scale(nb_layout layout) {
    return (uint32_t)layout >> 20;
}

NB_CONSTEXPR bool nb_has_grid(nb_layout layout) {
    return nb_codebook_of(layout) >= NB_GRID_8_256;
}

/* Whether each half of a group has a scale of its own. */
NB_CONSTEXPR bool nb_has_half_scales(nb_layout layout) {
    return nb_weights_per_scale(layout) == NB_GROUP / 2;
}

/* For a back end to name the newest scale format and codebook that it reads. Both lists grow at their ends.
 */
NB_CONSTEXPR bool nb_is_within(nb_layout layout, nb_scale_format last_format, nb_codebook last_codebook) {
    return nb_scale_format_of(layout) <= last_format && nb_codebook_of(layout) <= last_codebook;
}

/* Without minimums or a codebook, the middle code means 0. */
NB_CONSTEXPR uint32_t nb_zero_code(nb_layout layout) {
    bool is_symmetric = !nb_has_minimums(layout) && nb_codebook_of(layout) == NB_CODEBOOK_NONE;
    return is_symmetric ? 1U << nb_code_bits(layout) >> 1 : 0;
}

/* The bytes, one for each scale, at the start of a header; 0 for a format without them. */
NB_CONSTEXPR uint32_t nb_byte_scales(nb_layout layout) {
    nb_scale_format format = nb_scale_format_of(layout);
    if (format != NB_SCALE_I8 && format != NB_SCALE_U4 && format != NB_SCALE_ODD)
        return 0;
    return NB_GROUPS_PER_SUPER_BLOCK * (nb_has_half_scales(layout) ? 2 : 1);
}

/* Whether a block has several scales, which an f16 multiplies. */
NB_CONSTEXPR bool nb_has_super_blocks(nb_layout layout) {
    return nb_byte_scales(layout) || nb_scale_format_of(layout) == NB_SCALE_U6;
}

NB_CONSTEXPR uint32_t nb_block_values(nb_layout layout) {
    if (nb_holds_floats(layout))
        return 1;
    return nb_has_super_blocks(layout) ? (uint32_t)NB_SUPER_BLOCK : nb_weights_per_scale(layout);
}

NB_CONSTEXPR uint32_t nb_header_bytes(nb_layout layout) {
    switch (nb_scale_format_of(layout)) {
    case NB_SCALE_NONE: break;
    case NB_SCALE_E8M0: return 1;
    case NB_SCALE_U6: return sizeof(nb_k_header);
    case NB_SCALE_F16:
    case NB_SCALE_I8:
    case NB_SCALE_ZERO:
    case NB_SCALE_U4:
    case NB_SCALE_ODD: return nb_byte_scales(layout) + (nb_has_minimums(layout) ? 4 : 2);
    }
    return 0;
}

/* The header and the codes, with no padding; or one float. */
NB_CONSTEXPR uint32_t nb_block_bytes(nb_layout layout) {
    if (nb_holds_floats(layout))
        return layout == NB_LAYOUT_F32 ? 4 : 2;
    return nb_header_bytes(layout) + nb_block_values(layout) / 8 * nb_code_bits(layout);
}

NB_INLINE int nb_nonlinear_value(uint32_t code) {
    const int8_t values[16] = {NB_NONLINEAR_VALUES((int8_t))};
    return values[code];
}

/* The weights in one point of a grid. */
NB_CONSTEXPR uint32_t nb_point_weights(nb_layout layout) {
    return nb_codebook_of(layout) < NB_GRID_4_256 ? 8 : 4;
}

/* A grid's eight magnitudes, a byte each. A point of eight weights uses only the first three. */
NB_CONSTEXPR uint64_t nb_grid_magnitudes(nb_layout layout) {
    if (nb_point_weights(layout) == 8)
        return 0x2b2b2b2b2b2b1908;
    return nb_codebook_of(layout) == NB_GRID_4_256 ? 0x3e342c241c140c04 : 0x0f0d0b0907050301;
}

/* What a magnitude of 1 stands for. */
NB_CONSTEXPR float nb_grid_unit(nb_layout layout) {
    if (nb_point_weights(layout) == 8)
        return 0.125F;
    return nb_codebook_of(layout) == NB_GRID_4_256 ? 0.25F : 1;
}

/* Of a code of nb_grid_code: three bits choose a magnitude, and the fourth is the sign. */
NB_CONSTEXPR int nb_grid_value(nb_layout layout, uint32_t code) {
    int magnitude = (int)(nb_grid_magnitudes(layout) >> (code & 7) * 8 & 255);
    return code & 8 ? -magnitude : magnitude;
}

/* For any codebook but E2M1. */
NB_INLINE int nb_whole_value(nb_layout layout, uint32_t code) {
    if (nb_has_grid(layout))
        return nb_grid_value(layout, code);
    if (nb_codebook_of(layout) == NB_CODEBOOK_NONLINEAR)
        return nb_nonlinear_value(code);
    return (int)code - (int)nb_zero_code(layout);
}

/* The weight that `code` stands for at place `index` of a block with this header. */
NB_INLINE float nb_code_value(nb_layout layout, const uint8_t *header, uint32_t index, uint32_t code) {
    int value = nb_whole_value(layout, code);
    const uint8_t *byte = header + index * nb_byte_scales(layout) / NB_SUPER_BLOCK;
    const uint8_t *factors = header + nb_byte_scales(layout);
    switch (nb_scale_format_of(layout)) {
    case NB_SCALE_NONE: break;
    case NB_SCALE_F16: {
        float scaled = nb_read_half(header) * (float)value;
        return nb_has_minimums(layout) ? scaled + nb_read_half(header + 2) : scaled;
    }
    case NB_SCALE_E8M0: return nb_mxfp4_value(code) * nb_mxfp4_scale(header[0], false);
    case NB_SCALE_U6: {
        const nb_k_header *k = (const nb_k_header *)header;
        int group = (int)(index / NB_GROUP);
        return nb_read_half(k->scale) * (float)(nb_k_group_scale(k, group) * value) -
               nb_read_half(k->min_scale) * (float)nb_k_group_min(k, group);
    }
    case NB_SCALE_I8: return nb_read_half(factors) * (float)((int8_t)*byte * value);
    case NB_SCALE_ZERO: return nb_read_half(header) * ((float)value - nb_read_half(header + 2));
    case NB_SCALE_U4:
        return nb_read_half(factors) * (float)((*byte & 15) * value) -
               nb_read_half(factors + 2) * (float)(*byte >> 4);
    case NB_SCALE_ODD:
        return nb_read_half(factors) * nb_grid_unit(layout) * (float)(((*byte & 15) * 2 + 1) * value);
    }
    return NAN; /* floats have no codes */
}

#endif
