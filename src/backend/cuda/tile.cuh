/* How the GPU holds weights. A tile is 16 rows by 256 columns, in the order that mma takes its A operand:
 *
 *   | plane 0 | ... a plane for each bit of a code ... | 16 row headers | a second set, for some scales |
 *   plane:  32 lanes x 16 bytes, so a warp reads it with one load
 *
 * Lane 4g + t holds rows g and g + 8 (its two halves), and of those, group t of each 128-column slab. So a
 * lane needs no scales but those of its own groups. A step is the next four values of both rows. The lane's
 * first 16 words hold the low nibbles of its 16 steps, a byte for each column, and the rest the higher bits.
 * One mask then gives four 8-bit operands, or two codes as f16 subnormals.
 * Three-bit codes lie as four-bit ones do, but without plane 3: bit p of each of its nibbles is the spare top
 * bit of the same nibble in plane p. Two-bit codes have two steps in each word. With a grid, plane p has
 * word p of grids.h for each of the lane's four groups. The rows' bounds follow the last tile.
 *
 * A tile of F16 or BF16 is one slab, and its plane 2r + h has values 8r to 8r + 7 of each lane's group in
 * half h. F32 is stored row by row instead. */
#ifndef NB_BACKEND_CUDA_TILE_CUH
#define NB_BACKEND_CUDA_TILE_CUH

#include "backend/cuda/cuda.cuh"

constexpr uint32_t TILE_ROWS = 16, TILE_COLUMNS = 256, SLAB_COLUMNS = 128, SLAB_STEPS = 8, PLANE_BYTES = 512,
                   FLOAT_RUN = 8, FLOAT_TILE_BYTES = TILE_ROWS * SLAB_COLUMNS * sizeof(half);

NB_INLINE uint32_t row_tiles(uint32_t rows) {
    return (rows + TILE_ROWS - 1) / TILE_ROWS;
}

NB_INLINE uint32_t column_tiles(uint32_t columns) {
    return (columns + TILE_COLUMNS - 1) / TILE_COLUMNS;
}

/* The codes that field_of places, with the scales that tile_view reads and the kernels apply. */
NB_CONSTEXPR bool has_kernels(nb_layout layout) {
    uint32_t bits = nb_code_bits(layout);
    bool is_placed = (bits >= 2 && bits <= 6) || bits == 8;
    return is_placed && nb_is_within(layout, NB_SCALE_ODD, NB_GRID_4_512);
}

/* A product kernel is compiled once for each of these. The size of its code shows in a small model's rate,
 * and its registers are those of its hungriest layout, so the layouts that most files are made of have a copy
 * to themselves. Decoding has another, for the mixes just under four bits. */
enum layout_set { USUAL_LAYOUTS, LEAN_LAYOUTS, QUANTIZED_LAYOUTS, FLOAT_LAYOUTS };

NB_CONSTEXPR bool is_in(layout_set set, nb_layout layout) {
    bool is_common = layout == NB_LAYOUT_4_U6_MIN || layout == NB_LAYOUT_6_I8;
    switch (set) {
    case USUAL_LAYOUTS: return is_common || layout == NB_LAYOUT_8_F16 || layout == NB_LAYOUT_E2M1_E8M0;
    case LEAN_LAYOUTS:
        return is_common || layout == NB_LAYOUT_NONLINEAR_I8 || layout == NB_LAYOUT_3_I8 ||
               layout == NB_LAYOUT_5_U6_MIN;
    case QUANTIZED_LAYOUTS: return !nb_holds_floats(layout);
    case FLOAT_LAYOUTS: break;
    }
    return nb_holds_floats(layout);
}

/* In a row of the matrix. Inputs are always padded to column_tiles. */
NB_INLINE uint32_t tiles_across(const nb_packed &matrix) {
    return nb_holds_floats(matrix.layout) ? (matrix.columns + SLAB_COLUMNS - 1) / SLAB_COLUMNS
                                          : column_tiles(matrix.columns);
}

/* Blocks in one row of a tile. Not a division, as some kernels learn the layout only when they run. */
NB_CONSTEXPR uint32_t tile_blocks(nb_layout layout) {
    uint32_t values = nb_block_values(layout);
    return values == NB_GROUP ? NB_GROUPS_PER_SUPER_BLOCK : values == SLAB_COLUMNS ? 2 : 1;
}

/* Of one row of a tile. */
NB_CONSTEXPR uint32_t tile_header_bytes(nb_layout layout) {
    return nb_header_bytes(layout) * tile_blocks(layout);
}

NB_CONSTEXPR uint32_t tile_bytes(nb_layout layout) {
    if (nb_holds_floats(layout))
        return FLOAT_TILE_BYTES;
    return nb_code_bits(layout) * PLANE_BYTES + TILE_ROWS * tile_header_bytes(layout);
}

/* Row tiles are numbered through all experts. */
NB_INLINE uint8_t *first_tile(const nb_packed &matrix, uint64_t row_tile) {
    return (uint8_t *)matrix.data + row_tile * tiles_across(matrix) * tile_bytes(matrix.layout);
}

/* For each row, through all experts and padded as the tiles are: no weight of it is larger than this. */
NB_INLINE float *row_bounds(const nb_packed &matrix) {
    return (float *)first_tile(matrix, (uint64_t)matrix.experts * row_tiles(matrix.rows));
}

NB_INLINE uint32_t padded_float_columns(uint32_t columns) {
    return (columns + FLOAT_RUN - 1) / FLOAT_RUN * FLOAT_RUN;
}

/* A float weight lies at the sum of these two. Each FLOAT_RUN of a row's values lie together. */
NB_INLINE uint8_t *float_row(const nb_packed &matrix, uint64_t expert, uint32_t row) {
    if (matrix.layout == NB_LAYOUT_F32)
        return (uint8_t *)matrix.data +
               (expert * matrix.rows + row) * padded_float_columns(matrix.columns) * sizeof(float);
    return first_tile(matrix, expert * row_tiles(matrix.rows) + row / TILE_ROWS) +
           row % TILE_ROWS * (PLANE_BYTES / 8);
}

NB_INLINE uint64_t float_offset(nb_layout layout, uint64_t column) {
    if (layout == NB_LAYOUT_F32)
        return column * sizeof(float);
    return column / SLAB_COLUMNS * FLOAT_TILE_BYTES + column % NB_GROUP / FLOAT_RUN * 2 * PLANE_BYTES +
           column / NB_GROUP % 4 * sizeof(uint4) + column % FLOAT_RUN * sizeof(half);
}

/* A run of F16 or BF16 values. */
template <nb_layout LAYOUT> DEVICE_INLINE void widen(uint4 words, float4 (&values)[2]) {
    auto pair = [](uint32_t word) {
        return LAYOUT == NB_LAYOUT_F16
                   ? unpack_halves(word)
                   : float2{__uint_as_float(word << 16), __uint_as_float(word & 0xffff0000)};
    };
    float2 a = pair(words.x), b = pair(words.y), c = pair(words.z), d = pair(words.w);
    values[0] = {a.x, a.y, b.x, b.y};
    values[1] = {c.x, c.y, d.x, d.y};
}

/* A run of any floats. */
template <nb_layout LAYOUT> DEVICE_INLINE void load_weights(const uint8_t *from, float4 (&runs)[2]) {
    uint4 first = load_once(from);
    if constexpr (LAYOUT == NB_LAYOUT_F32) {
        uint4 second = load_once(from + sizeof first);
        runs[0] = (float4 &)first;
        runs[1] = (float4 &)second;
    } else {
        widen<LAYOUT>(first, runs);
    }
}

/* Where a tile keeps one of a row's byte scales. */
NB_INLINE uint32_t byte_scale_place(nb_layout layout, uint32_t row, uint32_t index) {
    return nb_code_bits(layout) * PLANE_BYTES + row * nb_byte_scales(layout) + index;
}

/* Where a tile keeps byte `index` of the header of a row's block. The second set has the offsets of
 * NB_SCALE_F16, or what follows byte scales. */
NB_INLINE uint32_t header_place(nb_layout layout, uint32_t row, uint32_t block, uint32_t index) {
    uint32_t first = nb_code_bits(layout) * PLANE_BYTES;
    uint32_t byte_scales = nb_byte_scales(layout);
    switch (nb_scale_format_of(layout)) {
    case NB_SCALE_NONE: break;
    case NB_SCALE_F16: return first + index / 2 * TILE_ROWS * 16 + row * 16 + block * 2 + index % 2;
    case NB_SCALE_E8M0: return first + row * 8 + block;
    case NB_SCALE_U6: return first + row * 16 + index;
    case NB_SCALE_ZERO: return first + (row * tile_blocks(layout) + block) * 4 + index;
    case NB_SCALE_I8:
    case NB_SCALE_U4:
    case NB_SCALE_ODD:
        if (index < byte_scales)
            return byte_scale_place(layout, row, index);
        return first + TILE_ROWS * byte_scales + row * (nb_header_bytes(layout) - byte_scales) + index -
               byte_scales;
    }
    return 0; /* floats have no header */
}

/* Part of a code: `bits` bits from bit `from` on, kept in one of a lane's words at `shift`. */
struct code_field {
    uint32_t from, bits, word, shift;
};

/* The bits of a code that lie outside the planes of nibbles. */
NB_CONSTEXPR uint32_t high_bits(nb_layout layout) {
    return NB_MAX(nb_code_bits(layout), 4) - 4;
}

/* The low (0) or high (1) field of a step's code; for three bits, as if plane 3 were there. Except in the
 * nonlinear codebook, the column two further on is 16 bits further up. */
NB_INLINE code_field field_of(nb_layout layout, uint32_t step, uint32_t half, uint32_t column,
                              uint32_t high) {
    uint32_t extra = high_bits(layout);
    if (nb_code_bits(layout) == 8)
        return code_field{0, high ? 0U : 8U, 2 * step + half, column * 8};
    if (nb_code_bits(layout) == 2)
        return code_field{0, high ? 0U : 2U, step / 2, column * 8 + half * 4 + step % 2 * 2};
    /* A codebook's codes have a row's nibbles side by side, to index a table. */
    if (nb_codebook_of(layout) == NB_CODEBOOK_NONLINEAR)
        return code_field{0, high ? 0U : 4U, step, half * 16 + column * 4};
    if (nb_codebook_of(layout) == NB_CODEBOOK_E2M1) { /* magnitude and sign */
        uint32_t nibble = column / 2 * 4 + half * 2 + column % 2;
        return high ? code_field{3, 1, step, nibble * 4 + 3} : code_field{0, 3, step, nibble * 4};
    }
    if (!high)
        return code_field{0, nb_code_bits(layout) - extra, step, column * 8 + half * 4};
    uint32_t at = (step * 2 + half) * extra;
    return code_field{4, extra, extra ? 16 + at / 8 : 0, column * 8 + (at + 4) % 8};
}

/* How many parts of a code place_of gives. Some may have no bits. */
NB_CONSTEXPR uint32_t code_parts(nb_layout layout) {
    return nb_code_bits(layout) == 3 ? 3 : 2;
}

/* Where a part of one weight's code lies, with `word` counted from the tile's start. */
NB_INLINE code_field place_of(nb_layout layout, uint32_t row, uint32_t column, uint32_t part) {
    uint32_t step = column / SLAB_COLUMNS * SLAB_STEPS + column % NB_GROUP / 4;
    code_field field = field_of(layout, step, row / 8, column % 4, part != 0);
    if (nb_code_bits(layout) == 3 && step / 4 == 3)
        field = code_field{part, 1, part * 4 + step % 4, column % 4 * 8 + row / 8 * 4 + 3};
    uint32_t lane = row % 8 * 4 + column / NB_GROUP % 4;
    field.word = field.word / 4 * (PLANE_BYTES / 4) + lane * 4 + field.word % 4;
    return field;
}

/* Where one of the grid's words for a row's group lies, counted from the tile's start. */
NB_INLINE uint32_t grid_word_place(uint32_t row, uint32_t group, uint32_t word) {
    uint32_t lane = row % 8 * 4 + group % 4;
    return word * (PLANE_BYTES / 4) + lane * 4 + group / 4 * 2 + row / 8;
}

/* An octet of grids.h with its nibbles in the order of their weights, which is how they index a table. Tiles
 * keep the signs so. */
NB_INLINE uint32_t in_weight_order(uint32_t octet) {
    uint32_t ordered = 0;
    NB_UNROLL for (uint32_t j = 0; j < 8; j++) {
        ordered |= (octet >> nb_octet_shift(j) & 15) << 4 * j;
    }
    return ordered;
}

NB_INLINE uint32_t in_octet_order(uint32_t ordered) {
    uint32_t octet = 0;
    NB_UNROLL for (uint32_t j = 0; j < 8; j++) {
        octet |= (ordered >> 4 * j & 15) << nb_octet_shift(j);
    }
    return octet;
}

#endif
