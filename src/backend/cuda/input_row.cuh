/* Reads a product's input four values at a time, whatever its type, alignment and length. Loading is apart
 * from using, so that a thread can have many loads in flight. */
#ifndef NB_BACKEND_CUDA_INPUT_ROW_CUH
#define NB_BACKEND_CUDA_INPUT_ROW_CUH

#include "backend/cuda/cuda.cuh"

constexpr uint32_t INPUT_RUN = 4;

DEVICE_INLINE uint4 load_ragged_run(const uint16_t *from, uint32_t halves) {
    uint4 bits = {};
#pragma unroll 1
    while (halves--)
        bits = {bits.x << 16 | from[halves], __funnelshift_l(bits.x, bits.y, 16),
                __funnelshift_l(bits.y, bits.z, 16), __funnelshift_l(bits.z, bits.w, 16)};
    return bits;
}

struct value_row {
    const uint16_t *data;
    uint32_t columns;
    uint32_t whole_columns; /* those in aligned runs */
    bool is_f32;

    __device__ __forceinline__ value_row(const void *array, nb_type type, uint64_t row, uint32_t columns)
        : columns(columns), is_f32(type == NB_F32) {
        data = (const uint16_t *)array + (row * columns << is_f32);
        whole_columns = (uintptr_t)data & (is_f32 ? 15 : 7) ? 0 : columns / INPUT_RUN * INPUT_RUN;
    }

    /* Zeros past the end. */
    __device__ __forceinline__ uint4 load(uint32_t column) const {
        const uint16_t *from = data + ((uint64_t)column << is_f32);
        uint4 bits = {};
        if (column < whole_columns && is_f32)
            bits = *(const uint4 *)from;
        if (column < whole_columns && !is_f32)
            (uint2 &)bits = *(const uint2 *)from;
        if (column >= whole_columns && column < columns)
            bits = load_ragged_run(from, min(columns - column, INPUT_RUN) << is_f32);
        return bits;
    }

    __device__ __forceinline__ float4 values(uint4 bits) const {
        float2 low = unpack_halves(bits.x), high = unpack_halves(bits.y);
        return is_f32 ? (float4 &)bits : make_float4(low.x, low.y, high.x, high.y);
    }
};

DEVICE_INLINE float dot(float4 a, float4 b) {
    return a.x * b.x + a.y * b.y + a.z * b.z + a.w * b.w;
}

DEVICE_INLINE float4 times(float4 a, float4 b) {
    return make_float4(a.x * b.x, a.y * b.y, a.z * b.z, a.w * b.w);
}

DEVICE_INLINE float largest_of(float4 x) {
    return fmaxf(fmaxf(fabsf(x.x), fabsf(x.y)), fmaxf(fabsf(x.z), fabsf(x.w)));
}

DEVICE_INLINE uint2 scaled_halves(float4 x, float scale) {
    return {pack_halves(x.x * scale, x.y * scale), pack_halves(x.z * scale, x.w * scale)};
}

/* What the RMS norm multiplies a row by, beside its weights. */
DEVICE_INLINE float norm_factor(const nb_operand &input, float squares, uint32_t columns) {
    return input.norm ? rsqrtf(__fdividef(squares, columns) + input.epsilon) : 1;
}

#endif
