/* Into the layout of tile.cuh, and back out of it for embeddings. */
#include "backend/cuda/tile.cuh"

constexpr uint32_t PACK_THREADS = TILE_ROWS * NB_GROUPS_PER_SUPER_BLOCK, ROW_THREADS = 256;
constexpr uint32_t LARGEST_TILE_WORDS = TILE_ROWS * NB_GROUPS_PER_SUPER_BLOCK * sizeof(nb_block_q8_0) / 4;

/* The value that a code has in one place of a tile. */
static __device__ float value_in(nb_type type, const uint8_t *tile, uint32_t row, uint32_t column,
                                 uint32_t code) {
    nb_type_facts facts = nb_facts(type);
    uint8_t header[NB_MAX_HEADER_BYTES];
#pragma unroll
    for (uint32_t i = 0; i < sizeof header; i++)
        header[i] =
            i < facts.header_bytes ? tile[header_place(type, row, column / facts.block_values, i)] : 0;
    return nb_code_value(type, header, column % facts.block_values, code);
}

/* A block for each tile, and a thread for each group of a row. */
static __global__ void pack_tiles(nb_rows source, nb_packed matrix) {
    __shared__ uint32_t tile[LARGEST_TILE_WORDS];
    nb_type type = matrix.type;
    uint32_t words = tile_bytes(type) / 4;
    for (uint32_t i = threadIdx.x; i < words; i += PACK_THREADS)
        tile[i] = 0;
    __syncthreads();

    uint32_t row_tile = blockIdx.x / column_tiles(matrix.columns), row_in_tile = threadIdx.x / 8;
    uint32_t row = row_tile % row_tiles(matrix.rows) * TILE_ROWS + row_in_tile;
    uint32_t first_in_tile = threadIdx.x % 8 * NB_GROUP;
    uint32_t first = blockIdx.x % column_tiles(matrix.columns) * TILE_COLUMNS + first_in_tile;
    if (row < matrix.rows && first < matrix.columns) {
        uint64_t source_row = (uint64_t)(row_tile / row_tiles(matrix.rows)) * matrix.rows + row;
        uint8_t codes[NB_GROUP];
        nb_group_codes(&source, source_row, first / NB_GROUP, codes);
        for (uint32_t j = 0; j < NB_GROUP; j++) {
            for (uint32_t high = 0; high < 2; high++) {
                code_field place = place_of(type, row_in_tile, first_in_tile + j, high);
                if (place.bits)
                    atomicOr(&tile[place.word], (codes[j] >> place.from & ((1U << place.bits) - 1))
                                                    << place.shift);
            }
        }
        nb_type_facts facts = nb_facts(type);
        const uint8_t *header = nb_block_header(&source, source_row, first / facts.block_values);
        for (uint32_t i = 0; first % facts.block_values == 0 && i < facts.header_bytes; i++)
            ((uint8_t *)tile)[header_place(type, row_in_tile, first_in_tile / facts.block_values, i)] =
                header[i];
    }
    __syncthreads();
    for (uint32_t i = threadIdx.x; i < words; i += PACK_THREADS)
        ((uint32_t *)matrix.data)[(uint64_t)blockIdx.x * words + i] = tile[i];

    float bound = 0; /* from the lowest and the highest code, in both halves of the group */
    for (uint32_t i = 0; i < 4; i++)
        bound =
            fmaxf(bound, fabsf(value_in(type, (const uint8_t *)tile, row_in_tile, first_in_tile + i / 2 * 16,
                                        i % 2 * ((1U << nb_facts(type).code_bits) - 1))));
    bound = max_lanes<NB_GROUPS_PER_SUPER_BLOCK>(bound);
    if (first_in_tile == 0)
        atomicMax((int *)row_bounds(matrix) + row_tile * TILE_ROWS + row_in_tile, __float_as_int(bound));
}

/* A block for each row. Only BF16 needs bounds. */
static __global__ void pack_floats(nb_rows source, nb_packed matrix) {
    uint32_t value_bytes = nb_facts(matrix.type).block_bytes;
    uint32_t expert = blockIdx.x / matrix.rows, row = blockIdx.x % matrix.rows;
    const uint8_t *from = nb_row_data(&source, blockIdx.x);
    uint8_t *to = float_row(matrix, expert, row);
    uint32_t bound = 0;
    for (uint64_t column = threadIdx.x; column < matrix.columns; column += ROW_THREADS) {
        uint32_t bits = 0;
        for (uint32_t i = 0; i < value_bytes; i++)
            bits |= from[column * source.column_stride + i] << 8 * i;
        uint8_t *place = to + float_offset(matrix.type, column);
        if (matrix.type == NB_F32)
            *(uint32_t *)place = bits;
        else
            *(uint16_t *)place = bits;
        bound = max(bound, (bits & 0x7fff) << 16);
    }
    if (matrix.type != NB_BF16)
        return;
    bound = __reduce_max_sync(ALL_LANES, bound);
    if (threadIdx.x % WARP == 0)
        atomicMax((uint32_t *)row_bounds(matrix) + (uint64_t)expert * row_tiles(matrix.rows) * TILE_ROWS +
                      row,
                  bound);
}

uint64_t nb_cuda_packed_bytes(const nb_packed *matrix) {
    if (matrix->type == NB_F32)
        return (uint64_t)matrix->experts * matrix->rows *
               nb_row_bytes(matrix->type, padded_float_columns(matrix->columns));
    return nb_size_mul((uint64_t)matrix->experts * row_tiles(matrix->rows),
                       (uint64_t)tiles_across(*matrix) * tile_bytes(matrix->type) +
                           TILE_ROWS * sizeof(float));
}

void nb_cuda_pack(nb_cuda *cuda, const nb_rows *source, const nb_packed *matrix) {
    cuda->overlap_next = false;
    if (nb_is_float(matrix->type))
        launch(cuda, pack_floats, matrix->experts * matrix->rows, ROW_THREADS, *source, *matrix);
    else
        launch(cuda, pack_tiles, matrix->experts * row_tiles(matrix->rows) * column_tiles(matrix->columns),
               PACK_THREADS, *source, *matrix);
    cuda->overlap_next = false;
}

static __device__ float weight_at(const nb_packed &matrix, uint32_t row, uint32_t column) {
    nb_type type = matrix.type;
    if (nb_is_float(type))
        return nb_load_float(type, float_row(matrix, 0, row) + float_offset(type, column), 0);
    const uint8_t *tile =
        first_tile(matrix, row / TILE_ROWS) + (uint64_t)(column / TILE_COLUMNS) * tile_bytes(type);
    row %= TILE_ROWS;
    column %= TILE_COLUMNS;
    uint32_t code = 0;
    for (uint32_t high = 0; high < 2; high++) {
        code_field place = place_of(type, row, column, high);
        code |= (((const uint32_t *)tile)[place.word] >> place.shift & ((1U << place.bits) - 1))
                << place.from;
    }
    return value_in(type, tile, row, column, code);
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
