/* MXFP4 expansion and the INT4 gather. Both are bound by their stores, so a block takes a row, each thread
 * makes 16 bytes of it at a time, and a thread loads for several stores before it makes the first. */
#include "backend/cuda/cuda.cuh"

constexpr uint32_t DECODE_THREADS = 128, RUNS_IN_FLIGHT = 4;

template <nb_type TYPE> constexpr uint32_t RUN = TYPE == NB_F32 ? 4 : 8;

template <nb_type TYPE>
DEVICE_INLINE void store_run(void *output, uint64_t at, const float (&values)[RUN<TYPE>], bool aligned) {
    uint32_t words[4];
#pragma unroll
    for (uint32_t i = 0; i < 4; i++) {
        if constexpr (TYPE == NB_F32)
            words[i] = __float_as_uint(values[i]);
        else if constexpr (TYPE == NB_F16)
            words[i] = pack_halves(values[2 * i], values[2 * i + 1]);
        else /* an MXFP4 value has two significant bits, so cutting it is exact */
            words[i] =
                __byte_perm(__float_as_uint(values[2 * i]), __float_as_uint(values[2 * i + 1]), 0x7632);
    }
    uint16_t *to = (uint16_t *)output + at * (8 / RUN<TYPE>);
    if (aligned) {
        __stcs((uint4 *)to, make_uint4(words[0], words[1], words[2], words[3]));
        return;
    }
#pragma unroll
    for (uint32_t i = 0; i < 8; i++)
        to[i] = (uint16_t)(words[i / 2] >> i % 2 * 16);
}

/* The codes of a run, one to a nibble. */
template <uint32_t COUNT>
DEVICE_INLINE uint32_t load_codes(const uint8_t *row, uint32_t column, bool paired) {
    uint32_t codes = 0;
    if (paired) {
#pragma unroll
        for (uint32_t i = 0; i < COUNT / 2; i++)
            codes |= (uint32_t)row[column / 2 + i] << 8 * i;
        return codes;
    }
    const uint8_t *bytes = ((const nb_block_mxfp4 *)row)[column / NB_GROUP].codes + column % 16;
#pragma unroll
    for (uint32_t i = 0; i < COUNT; i++)
        codes |= (bytes[i] >> (column & 16) / 4 & 15U) << 4 * i;
    return codes;
}

template <nb_type TYPE> static __global__ void expand(nb_expand_op op) {
    let_next_kernel_start();
    await_inputs();
    constexpr uint32_t STRIDE = DECODE_THREADS * RUN<TYPE>;
    op.source.type = NB_MXFP4;
    bool paired = op.source.scales, aligned = (uintptr_t)op.output % 16 == 0;
    const uint8_t *row = nb_row_data(&op.source, blockIdx.x),
                  *exponents = nb_block_header(&op.source, blockIdx.x, 0);
    uint32_t columns = op.source.columns, exponent_stride = paired ? 1 : sizeof(nb_block_mxfp4);
    for (uint32_t first = threadIdx.x * RUN<TYPE>; first < columns; first += RUNS_IN_FLIGHT * STRIDE) {
        uint32_t codes[RUNS_IN_FLIGHT], exponent[RUNS_IN_FLIGHT];
#pragma unroll
        for (uint32_t i = 0; i < RUNS_IN_FLIGHT; i++) {
            uint32_t column = min(first + i * STRIDE, columns - RUN<TYPE>);
            codes[i] = load_codes<RUN<TYPE>>(row, column, paired);
            exponent[i] = exponents[column / NB_GROUP * exponent_stride];
        }
#pragma unroll
        for (uint32_t i = 0; i < RUNS_IN_FLIGHT; i++) {
            if (first + i * STRIDE >= columns)
                break;
            float scale = nb_mxfp4_scale(exponent[i], op.ocp_scales), values[RUN<TYPE>];
#pragma unroll
            for (uint32_t j = 0; j < RUN<TYPE>;
                 j++) { /* a code's bits, put in a float's, are its value over 2^126 */
                uint32_t code = codes[i] >> 4 * j;
                values[j] = __uint_as_float((code & 7) << 22 | (code & 8) << 28) * 0x1p126F * scale;
            }
            store_run<TYPE>(op.output, (uint64_t)blockIdx.x * columns + first + i * STRIDE, values, aligned);
        }
    }
}

void nb_cuda_expand(const nb_cuda_job &job) {
    nb_type type = job.op->expand.output_type;
    launch(job.cuda,
           type == NB_F32   ? expand<NB_F32>
           : type == NB_F16 ? expand<NB_F16>
                            : expand<NB_BF16>,
           job.rows, DECODE_THREADS, job.op->expand);
}

/* For tables and ranges in which every run is aligned and has one scale. */
template <nb_type TYPE> static __global__ void gather_runs(nb_gather_op op) {
    let_next_kernel_start();
    await_inputs();
    constexpr uint32_t STRIDE = DECODE_THREADS * RUN<TYPE>;
    uint32_t id = op.ids[blockIdx.x];
    bool present = id < op.rows;
    id = present ? id : 0;
    const uint8_t *row = op.table + (uint64_t)id * (op.width / 2);
    for (uint32_t first = threadIdx.x * RUN<TYPE>; first < op.columns; first += RUNS_IN_FLIGHT * STRIDE) {
        uint32_t codes[RUNS_IN_FLIGHT];
        float scales[RUNS_IN_FLIGHT];
#pragma unroll
        for (uint32_t i = 0; i < RUNS_IN_FLIGHT; i++) {
            uint32_t column = op.first_column + min(first + i * STRIDE, op.columns - RUN<TYPE>);
            codes[i] = TYPE == NB_F32 ? *(const uint16_t *)(row + column / 2)
                                      : *(const uint32_t *)(row + column / 2);
            scales[i] = nb_gather_scale(&op, id, column);
        }
#pragma unroll
        for (uint32_t i = 0; i < RUNS_IN_FLIGHT; i++) {
            if (first + i * STRIDE >= op.columns)
                break;
            uint32_t flipped = codes[i] ^ op.flip * 0x11111111;
            float values[RUN<TYPE>];
#pragma unroll
            for (uint32_t j = 0; j < RUN<TYPE>; j++)
                values[j] =
                    present
                        ? (__uint_as_float((flipped >> 4 * j & 15) | 0x4b000000) - (0x1p23F + 8)) * scales[i]
                        : 0;
            store_run<TYPE>(op.output, (uint64_t)blockIdx.x * op.columns + first + i * STRIDE, values, true);
        }
    }
}

static __global__ void gather_values(nb_gather_op op) {
    let_next_kernel_start();
    await_inputs();
    uint32_t id = op.ids[blockIdx.x];
    for (uint32_t column = threadIdx.x; column < op.columns; column += DECODE_THREADS)
        nb_store_float(op.output_type, op.output, (uint64_t)blockIdx.x * op.columns + column,
                       id < op.rows ? nb_gather_value(&op, id, op.first_column + column) : 0);
}

void nb_cuda_gather(const nb_cuda_job &job) {
    const nb_gather_op &op = job.op->gather;
    bool in_runs = (op.width | op.first_column | op.columns | op.scale_block) % 8 == 0 &&
                   (uintptr_t)op.table % 4 == 0 && (uintptr_t)op.output % 16 == 0;
    launch(job.cuda,
           !in_runs                   ? gather_values
           : op.output_type == NB_F32 ? gather_runs<NB_F32>
                                      : gather_runs<NB_F16>,
           job.rows, DECODE_THREADS, op);
}
