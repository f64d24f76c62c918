/* Into the tiles of tile.cuh, and back out of them for embeddings. */
#include "backend/cuda/tile_reader.cuh"

constexpr uint32_t PACK_THREADS = TILE_ROWS * NB_GROUPS_PER_SUPER_BLOCK, ROW_THREADS = 256;
constexpr uint32_t MAX_TILE_WORDS = tile_bytes(NB_LAYOUT_8_F16) / 4;

#define FITS(layout, ...) static_assert(tile_bytes(layout) <= MAX_TILE_WORDS * 4, #layout);
NB_FOR_QUANTIZED_LAYOUTS(FITS)
#undef FITS

/* Of the block that has one place of a tile. */
DEVICE_INLINE void read_header(nb_layout layout, const uint8_t *tile, uint32_t row, uint32_t column,
                               uint8_t (&header)[NB_MAX_HEADER_BYTES]) {
    uint32_t block = column * tile_blocks(layout) / TILE_COLUMNS;
    for (uint32_t i = 0; i < nb_header_bytes(layout); i++)
        header[i] = tile[header_place(layout, row, block, i)];
}

static __device__ void pack_grid_words(const nb_rows &source, uint64_t source_row, uint32_t source_column,
                                       nb_layout layout, uint32_t row, uint32_t *tile) {
    uint32_t words[NB_MAX_GRID_WORDS];
    nb_grid_words(source.type, &source, source_row, source_column / NB_GROUP, words);
    words[0] = in_weight_order(words[0]);
    for (uint32_t i = 0; i < nb_code_bits(layout); i++)
        tile[grid_word_place(row, source_column % TILE_COLUMNS / NB_GROUP, i)] = words[i];
}

static __device__ void pack_codes(const nb_rows &source, uint64_t source_row, uint32_t source_column,
                                  nb_layout layout, uint32_t row, uint32_t *tile) {
    uint8_t codes[NB_GROUP];
    nb_group_codes(source.type, &source, source_row, source_column / NB_GROUP, codes);
    for (uint32_t j = 0; j < NB_GROUP; j++) {
        for (uint32_t part = 0; part < code_parts(layout); part++) {
            code_field place = place_of(layout, row, source_column % TILE_COLUMNS + j, part);
            if (place.bits)
                atomicOr(&tile[place.word], (codes[j] >> place.from & ((1U << place.bits) - 1))
                                                << place.shift);
        }
    }
}

/* Puts a group of one row in the tile, with the header of its block if it starts one. */
static __device__ void pack_group(const nb_rows &source, uint64_t source_row, uint32_t source_column,
                                  nb_layout layout, uint32_t row, uint32_t *tile) {
    if (nb_has_grid(layout))
        pack_grid_words(source, source_row, source_column, layout, row, tile);
    else
        pack_codes(source, source_row, source_column, layout, row, tile);
    uint32_t column = source_column % TILE_COLUMNS;
    uint32_t block_values = nb_block_values(layout);
    if (column % block_values)
        return;
    uint8_t header[NB_MAX_HEADER_BYTES] = {};
    nb_read_header(source.type, &source, source_row, source_column / block_values, header);
    for (uint32_t i = 0; i < nb_header_bytes(layout); i++)
        ((uint8_t *)tile)[header_place(layout, row, column / block_values, i)] = header[i];
}

/* A block for each tile, and a thread for each group of a row. */
static __global__ void pack_tiles(nb_rows source, nb_packed matrix) {
    __shared__ uint32_t tile[MAX_TILE_WORDS];
    nb_layout layout = matrix.layout;
    uint32_t words = tile_bytes(layout) / 4;
    for (uint32_t i = threadIdx.x; i < words; i += PACK_THREADS)
        tile[i] = 0;
    __syncthreads();

    uint32_t row_tile = blockIdx.x / column_tiles(matrix.columns), row_in_tile = threadIdx.x / 8;
    uint32_t row = row_tile % row_tiles(matrix.rows) * TILE_ROWS + row_in_tile;
    uint32_t first_in_tile = threadIdx.x % 8 * NB_GROUP;
    uint32_t first = blockIdx.x % column_tiles(matrix.columns) * TILE_COLUMNS + first_in_tile;
    if (row < matrix.rows && first < matrix.columns) {
        uint64_t source_row = (uint64_t)(row_tile / row_tiles(matrix.rows)) * matrix.rows + row;
        pack_group(source, source_row, first, layout, row_in_tile, tile);
    }
    __syncthreads();
    for (uint32_t i = threadIdx.x; i < words; i += PACK_THREADS)
        ((uint32_t *)matrix.data)[(uint64_t)blockIdx.x * words + i] = tile[i];

    uint8_t header[NB_MAX_HEADER_BYTES];
    read_header(layout, (const uint8_t *)tile, row_in_tile, first_in_tile, header);
    float bound = 0; /* from the lowest and the highest code, in both halves of the group */
    for (uint32_t i = 0; i < 4; i++) {
        uint32_t column = first_in_tile + i / 2 * 16;
        uint32_t code = i % 2 * ((1U << nb_code_bits(layout)) - 1);
        bound = fmaxf(bound, fabsf(nb_code_value(layout, header, column % nb_block_values(layout), code)));
    }
    bound = max_lanes<NB_GROUPS_PER_SUPER_BLOCK>(bound);
    if (first_in_tile == 0)
        atomicMax((int *)row_bounds(matrix) + row_tile * TILE_ROWS + row_in_tile, __float_as_int(bound));
}

/* A block for each row. Only BF16 needs bounds. */
static __global__ void pack_floats(nb_rows source, nb_packed matrix) {
    uint32_t value_bytes = nb_block_bytes(matrix.layout);
    uint32_t expert = blockIdx.x / matrix.rows, row = blockIdx.x % matrix.rows;
    const uint8_t *from = nb_row_data(&source, blockIdx.x);
    uint8_t *to = float_row(matrix, expert, row);
    uint32_t bound = 0;
    for (uint64_t column = threadIdx.x; column < matrix.columns; column += ROW_THREADS) {
        uint32_t bits = 0;
        for (uint32_t i = 0; i < value_bytes; i++)
            bits |= from[column * source.column_stride + i] << 8 * i;
        uint8_t *place = to + float_offset(matrix.layout, column);
        if (matrix.layout == NB_LAYOUT_F32)
            *(uint32_t *)place = bits;
        else
            *(uint16_t *)place = bits;
        bound = max(bound, (bits & 0x7fff) << 16);
    }
    if (matrix.layout != NB_LAYOUT_BF16)
        return;
    bound = __reduce_max_sync(ALL_LANES, bound);
    if (threadIdx.x % WARP == 0)
        atomicMax((uint32_t *)row_bounds(matrix) + (uint64_t)expert * row_tiles(matrix.rows) * TILE_ROWS +
                      row,
                  bound);
}

bool nb_cuda_supports(nb_layout layout) {
    return nb_layout_exists(layout) && (nb_holds_floats(layout) || has_kernels(layout));
}

uint64_t nb_cuda_packed_bytes(const nb_packed *matrix) {
    if (matrix->layout == NB_LAYOUT_F32)
        return (uint64_t)matrix->experts * matrix->rows * padded_float_columns(matrix->columns) *
               sizeof(float);
    return nb_size_mul((uint64_t)matrix->experts * row_tiles(matrix->rows),
                       (uint64_t)tiles_across(*matrix) * tile_bytes(matrix->layout) +
                           TILE_ROWS * sizeof(float));
}

void nb_cuda_pack(nb_cuda *cuda, const nb_rows *source, const nb_packed *matrix) {
    cuda->overlap_next = false;
    if (nb_holds_floats(matrix->layout))
        launch(cuda, pack_floats, matrix->experts * matrix->rows, ROW_THREADS, *source, *matrix);
    else
        launch(cuda, pack_tiles, matrix->experts * row_tiles(matrix->rows) * column_tiles(matrix->columns),
               PACK_THREADS, *source, *matrix);
    cuda->overlap_next = false;
}

DEVICE_INLINE uint32_t code_at(nb_layout layout, const uint32_t *tile, const uint8_t *header, uint32_t row,
                               uint32_t column) {
    if (nb_has_grid(layout)) {
        uint32_t words[NB_MAX_GRID_WORDS] = {};
        for (uint32_t i = 0; i < nb_code_bits(layout); i++)
            words[i] = tile[grid_word_place(row, column / NB_GROUP, i)];
        words[0] = in_octet_order(words[0]);
        return nb_grid_code(layout, nb_grid_points, header, words, column);
    }
    uint32_t code = 0;
    for (uint32_t part = 0; part < code_parts(layout); part++) {
        code_field place = place_of(layout, row, column, part);
        code |= (tile[place.word] >> place.shift & ((1U << place.bits) - 1)) << place.from;
    }
    return code;
}

DEVICE_INLINE float quantized_weight(nb_layout layout, nb_packed matrix, uint32_t row, uint32_t column) {
    matrix.layout = layout; /* which is a constant */
    const uint8_t *tile =
        first_tile(matrix, row / TILE_ROWS) + (uint64_t)(column / TILE_COLUMNS) * tile_bytes(layout);
    row %= TILE_ROWS;
    column %= TILE_COLUMNS;
    uint8_t header[NB_MAX_HEADER_BYTES];
    read_header(layout, tile, row, column, header);
    uint32_t code = code_at(layout, (const uint32_t *)tile, header, row, column);
    return nb_code_value(layout, header, column % nb_block_values(layout), code);
}

static __device__ float weight_at(const nb_packed &matrix, uint32_t row, uint32_t column) {
    if (nb_holds_floats(matrix.layout))
        return nb_load_float(nb_float_type(matrix.layout),
                             float_row(matrix, 0, row) + float_offset(matrix.layout, column), 0);
    float weight;
    with_tile_layout<QUANTIZED_LAYOUTS>(
        matrix.layout, [&](auto layout) { weight = quantized_weight(layout.value, matrix, row, column); });
    return weight;
}

static __global__ void embed(nb_embed_op op, const nb_step_token *tokens) {
    let_next_kernel_start();
    await_inputs();
    uint32_t column = blockIdx.y * ROW_THREADS + threadIdx.x;
    if (column < op.table.columns)
        op.output[(uint64_t)blockIdx.x * op.table.columns + column] =
            weight_at(op.table, tokens[blockIdx.x].id, column) * op.scale;
}

void nb_cuda_embed(const nb_cuda_job &job) {
    dim3 blocks(job.rows, nb_ceil_div(job.op->embed.table.columns, ROW_THREADS));
    launch(job.cuda, embed, blocks, ROW_THREADS, job.op->embed, job.step->tokens);
}
