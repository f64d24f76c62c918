/* Nibble's four kernels, on the caller's memory and on any device. docs/kernels.md is the reference.
 *
 * In a struct that starts with `size`, set that to its sizeof, and leave unused fields zero. A later release
 * may add fields and enum values, so compile again when you upgrade. See docs/compatibility.md.
 * A call that refuses its arguments writes nothing. Calls that free or close take NULL.
 * Any thread may use a device; calls take turns. */
#ifndef NIBBLE_KERNELS_H
#define NIBBLE_KERNELS_H

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

#define NB_API __attribute__((visibility("default")))

#ifdef __cplusplus
extern "C" {
#endif

typedef enum nb_status {
    NB_OK = 0,
    NB_ERROR_ARGUMENT = 1,    /* a bad shape, a short buffer, a bad index */
    NB_ERROR_MEMORY = 2,      /* the host's or the device's memory is full */
    NB_ERROR_IO = 3,          /* a file could not be read or written */
    NB_ERROR_FORMAT = 4,      /* a file is damaged, or is something else */
    NB_ERROR_UNSUPPORTED = 5, /* valid, but not something that Nibble runs */
    NB_ERROR_DEVICE = 6,      /* the device is missing or has failed */
    NB_ERROR_LIMIT = 7,       /* past a stated limit of size or nesting */
    NB_ERROR_CANCELLED = 8,   /* a progress callback asked to stop */
    NB_ERROR_CONTEXT = 9,     /* more tokens than the session's context holds */
    NB_ERROR_CACHE_FULL = 10, /* the session's KV cache has no room until a sequence is cut */
    NB_ERROR_LOW_MASS = 11,   /* the model would not say a task's labels */
    NB_ERROR_NO_POOLING = 12, /* the model embeds only if nb_model_options gives a pooling */
} nb_status;

/* One line about this thread's latest failure, valid until its next call. */
NB_API const char *nb_error_message(void);
NB_API const char *nb_version(void);

/* The numbers and the block layouts are GGUF's. */
typedef enum nb_type {
    NB_F32 = 0,
    NB_F16 = 1,
    NB_Q4_0 = 2,
    NB_Q4_1 = 3,
    NB_Q5_0 = 6,
    NB_Q5_1 = 7,
    NB_Q8_0 = 8,
    NB_Q2_K = 10,
    NB_Q3_K = 11,
    NB_Q4_K = 12,
    NB_Q5_K = 13,
    NB_Q6_K = 14,
    NB_IQ2_XXS = 16,
    NB_IQ2_XS = 17,
    NB_IQ3_XXS = 18,
    NB_IQ4_NL = 20,
    NB_IQ3_S = 21,
    NB_IQ2_S = 22,
    NB_IQ4_XS = 23,
    NB_BF16 = 30,
    NB_MXFP4 = 39,
    /* Nibble's own, for weights with zero points, such as AWQ's and GPTQ's. */
    NB_Q4_Z32 = 1024,
    NB_Q4_Z128 = 1025,
} nb_type;

/* ---- Devices ---- */

typedef struct nb_device nb_device;

/* `name` is "auto" (or NULL), "cpu", "cuda", "cuda:N", "webgpu", "webgpu:N", one CPU tier ("cpu:portable",
 * "cpu:avx2", "cpu:avx512", "cpu:avx512vnni", "cpu:neon"), or "reference" for plain float64 code. With
 * `threads` 0, the CPU uses the physical cores that the affinity mask and the cgroup quota allow. */
NB_API nb_status nb_device_open(const char *name, uint32_t threads, nb_device **device);
NB_API void nb_device_close(nb_device *device);
/* Such as "cpu:avx2 (8 threads)" or "cuda:0 (NVIDIA H100 80GB HBM3)". */
NB_API const char *nb_device_description(const nb_device *device);
/* Whether it has memory of its own, as CUDA and WebGPU devices do. */
NB_API bool nb_device_is_gpu(const nb_device *device);
/* Why "auto" took no better device, with the way out. "" if it passed over none, or the device was named. */
NB_API const char *nb_device_passed_over(const nb_device *device);

typedef struct nb_free_memory {
    uint64_t bytes; /* UINT64_MAX if it cannot be known */
    bool is_hosts;  /* what the device takes, the host loses */
} nb_free_memory;

/* What the device can still allocate now. Of the host's memory, that is without swapping or being killed. */
NB_API nb_status nb_device_free_memory(nb_device *device, nb_free_memory *memory);

/* A range of bytes. Host memory works on every device; a GPU copies it on each call. Device memory
 * comes from nb_device_allocate or, on CUDA, from any allocator, and is used where it lies. */
typedef struct nb_memory {
    void *data;
    uint64_t bytes;
    bool on_device;
} nb_memory;

static inline nb_memory nb_host(const void *data, uint64_t bytes) {
    nb_memory memory = {(void *)data, bytes, false};
    return memory;
}

/* The memory starts as zeros. */
NB_API nb_status nb_device_allocate(nb_device *device, uint64_t bytes, nb_memory *memory);
NB_API void nb_device_deallocate(nb_device *device, nb_memory memory);
/* Copies all of `from`, in any direction. */
NB_API nb_status nb_device_copy(nb_device *device, nb_memory to, nb_memory from);
/* A call whose output is on a GPU may return early. Later calls run in order; this waits for all. */
NB_API nb_status nb_device_wait(nb_device *device);
/* Measures bytes a second over 1 GiB: a plain read, and a copy counted as bytes read plus written. */
NB_API nb_status nb_device_bandwidth(nb_device *device, double *read, double *copy);

/* ---- Weights ---- */

/* `[experts][rows][columns]` values, as a file stores them. `columns` may end inside a block. */
typedef struct nb_weights {
    size_t size;
    nb_type type;
    uint64_t rows;
    uint64_t columns;
    nb_memory data;
    uint64_t row_stride; /* in bytes; 0 for whole blocks. A Q4_K row may end after its last used chunk */
    bool transposed;     /* stored `[columns][rows]`: F32, F16 and BF16 only, with no row_stride */
    uint64_t experts;    /* 0 means 1 */
    nb_memory scales;    /* MXFP4 as checkpoints store it: `data` has 16 bytes a group, and this has 1 */
} nb_weights;

/* Weights packed into a device's own layout. The source may be freed; the device must outlive it. */
typedef struct nb_matrix nb_matrix;

NB_API nb_status nb_matrix_create(nb_device *device, const nb_weights *weights, nb_matrix **matrix);
NB_API void nb_matrix_free(nb_matrix *matrix);

/* ---- Q4_K product ---- */

/* The inputs and outputs of a product. Types are NB_F32 or NB_F16. */
typedef struct nb_product {
    size_t size;
    uint64_t count; /* input rows */
    nb_memory input;
    nb_type input_type;
    bool eight_bit; /* allow 8-bit activations: faster on the CPU, with error up to 1e-2, not 1e-3 */
    nb_type output_type;
    nb_memory output;
} nb_product;

/* output[m][n] = alpha * sum over k of input[m][k] * matrix[n][k], for a matrix of any type. */
NB_API nb_status nb_matmul(const nb_matrix *matrix, float alpha, const nb_product *product);
/* The same for Q4_K weights that are used once: it packs them on every call. */
NB_API nb_status nb_q4k_matmul(nb_device *device, const nb_weights *weights, float alpha,
                               const nb_product *product);

/* ---- MXFP4 experts ---- */

typedef struct nb_expansion {
    size_t size;
    uint64_t expert;
    bool ocp_scales;     /* scale byte 0 is 2^-127 and 255 is NaN; otherwise both give zeros */
    nb_type output_type; /* NB_F32, NB_F16 or NB_BF16 */
    nb_memory output;    /* [rows][columns] */
} nb_expansion;

NB_API nb_status nb_mxfp4_expert(nb_device *device, const nb_weights *weights, const nb_expansion *expansion);

typedef struct nb_routing {
    size_t size;
    uint64_t slots;      /* experts for each input row */
    bool input_per_slot; /* the input is [count][slots][columns], as for a down projection */
    nb_memory experts;   /* uint32 [count][slots] */
    nb_memory weights;   /* f32 [count][slots], or empty */
} nb_routing;

/* Multiplies each input row by its experts, never expanding them. The output is [count][slots][rows],
 * or with routing weights their weighted sum, [count][rows]. */
NB_API nb_status nb_routed_matmul(const nb_matrix *experts, const nb_routing *routing,
                                  const nb_product *product);

/* ---- INT4 gather ---- */

typedef struct nb_int4_table {
    size_t size;
    uint64_t rows;
    uint64_t width;
    nb_memory data;       /* rows of (width + 1) / 2 bytes, low nibble first */
    bool offset_binary;   /* a value is nibble - 8; otherwise two's complement */
    nb_memory scales;     /* empty for 0.0625 */
    nb_type scale_type;   /* NB_F32 or NB_F16 */
    uint64_t scale_block; /* 0: one scale in all. Otherwise columns a scale; `width` gives one a row */
} nb_int4_table;

typedef struct nb_gather {
    size_t size;
    nb_memory ids; /* uint32; an id outside the table gives a row of zeros */
    uint64_t index_offset;
    uint64_t count; /* ids used, from index_offset on */
    uint64_t first_column;
    uint64_t columns;
    nb_type output_type; /* NB_F32 or NB_F16 */
    nb_memory output;    /* [count][columns] */
} nb_gather;

NB_API nb_status nb_int4_gather(nb_device *device, const nb_int4_table *table, const nb_gather *gather);

/* ---- Selected logits ---- */

typedef struct nb_selection {
    size_t size;
    nb_memory hidden;       /* f32 */
    uint64_t hidden_offset; /* in values */
    uint64_t hidden_count;  /* vectors, one after another */
    nb_memory ids;          /* uint32 rows of the weights */
    uint64_t id_count;
    float softcap;    /* above 0: softcap * tanh(logit / softcap) */
    nb_memory output; /* f32 [hidden_count][id_count] */
} nb_selection;

/* Reads only the chosen rows of `weights`, which may have any type. */
NB_API nb_status nb_selected_logits(nb_device *device, const nb_weights *weights,
                                    const nb_selection *selection);
NB_API nb_status nb_matrix_selected_logits(const nb_matrix *matrix, const nb_selection *selection);

#ifdef __cplusplus
}
#endif
#endif
