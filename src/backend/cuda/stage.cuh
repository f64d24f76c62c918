/* The inputs of multiply_many, as f16 in the form that tensor cores read from shared memory:
 *
 *   [pass][chunk of 64 columns][input][8 units of 16 bytes]
 *
 * Unit u lies at u ^ input % 8, so that eight inputs' units fall in different banks. A step of a tile (see
 * tile.cuh) takes two units: columns 0 and 2 of its four groups, and then columns 1 and 3 */
#ifndef NB_BACKEND_CUDA_STAGE_CUH
#define NB_BACKEND_CUDA_STAGE_CUH

#include "backend/cuda/product.cuh"

constexpr uint32_t CHUNK_COLUMNS = 64, CHUNK_UNITS = 8, TILE_CHUNKS = TILE_COLUMNS / CHUNK_COLUMNS;

/* An input is its factor times a row whose values are under 1/2, and that row is staged times this. So inputs
 * of any size keep their precision. */
constexpr float STAGED_GAIN = 512;

struct staged_inputs {
    uint4 *units;
    float *factors; /* [pass][input]: with the RMS norm's divisor */
};

void nb_cuda_stage(nb_cuda *cuda, const product_launch &work, const staged_inputs &staged);

#endif
