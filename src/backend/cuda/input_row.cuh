/* Reads a product's input four values at a time, whatever its type, alignment and length. */
#ifndef NB_BACKEND_CUDA_INPUT_ROW_CUH
#define NB_BACKEND_CUDA_INPUT_ROW_CUH

#include "backend/cuda/cuda.cuh"

constexpr uint32_t INPUT_RUN = 4;

struct value_row {
    const void *data;
    uint32_t columns;
    bool is_f32, in_runs;

    __device__ __forceinline__ value_row(const void *array, nb_type type, uint64_t row, uint32_t columns)
        : columns(columns), is_f32(type == NB_F32) {
        data = (const half *)array + (row * columns << is_f32);
        in_runs = columns % INPUT_RUN == 0 && ((uintptr_t)data & (is_f32 ? 15 : 7)) == 0;
    }

    /* The runs at `first + offset(i)`, with zeros past the end. All their loads are in flight together. */
    template <uint32_t COUNT, typename Offset>
    __device__ __forceinline__ void load(float4 (&runs)[COUNT], uint32_t first, Offset offset) const {
        int32_t left = columns - first;
        if (__builtin_expect(in_runs && is_f32, true)) {
#pragma unroll
            for (uint32_t i = 0; i < COUNT; i++)
                runs[i] = (int32_t)offset(i) < left
                              ? *(const float4 *)((const float *)data + first + offset(i))
                              : float4{};
        } else if (in_runs) {
            uint2 halves[COUNT];
#pragma unroll
            for (uint32_t i = 0; i < COUNT; i++)
                halves[i] = (int32_t)offset(i) < left
                                ? *(const uint2 *)((const half *)data + first + offset(i))
                                : uint2{};
#pragma unroll
            for (uint32_t i = 0; i < COUNT; i++) {
                float2 low = unpack_halves(halves[i].x), high = unpack_halves(halves[i].y);
                runs[i] = {low.x, low.y, high.x, high.y};
            }
        } else {
#pragma unroll
            for (uint32_t i = 0; i < COUNT; i++)
                runs[i] = load_ragged(first + offset(i));
        }
    }

    template <uint32_t COUNT>
    __device__ __forceinline__ void load(float4 (&runs)[COUNT], uint32_t first) const {
        load(runs, first, [](uint32_t i) { return i * INPUT_RUN; });
    }

    __device__ __forceinline__ float4 load_ragged(uint32_t first) const {
        float4 run = {};
#pragma unroll 1
        for (uint32_t at = min(first + INPUT_RUN, columns); at-- > first;)
            run = {is_f32 ? ((const float *)data)[at] : __half2float(((const half *)data)[at]), run.x, run.y,
                   run.z};
        return run;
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

/* What the RMS norm multiplies a row by, beside its weights. */
DEVICE_INLINE float norm_factor(const nb_operand &input, float squares, uint32_t columns) {
    return input.norm ? rsqrtf(__fdividef(squares, columns) + input.epsilon) : 1;
}

#endif
