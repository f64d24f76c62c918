/* The inputs of multiply_many, as f16 in the form that tensor cores read from shared memory:
 *
 *   [pass][chunk of 64 columns][input][8 units of 16 bytes]
 *
 * Unit u lies at u ^ input % 8, so that eight inputs' units fall in different banks. Each 16 columns are in
 * the order of a tile's steps: 0 1 4 5 8 9 12 13, then 2 3 6 7 10 11 14 15. Each input is scaled by a power
 * of two to suit f16, so inputs of any size keep their precision. */
#ifndef NB_BACKEND_CUDA_STAGE_CUH
#define NB_BACKEND_CUDA_STAGE_CUH

#include "backend/cuda/product.cuh"

constexpr uint32_t CHUNK_COLUMNS = 64, CHUNK_UNITS = 8, TILE_CHUNKS = TILE_COLUMNS / CHUNK_COLUMNS;

struct staged_inputs {
    uint4 *units;
    float *factors; /* [pass][input]: undoes the scaling, and applies the RMS norm's divisor */
};

void nb_cuda_stage(nb_cuda *cuda, const product_launch &work, const staged_inputs &staged);

#endif
