/* What the files of the WebGPU back end share. */
#ifndef NB_BACKEND_WEBGPU_GPU_H
#define NB_BACKEND_WEBGPU_GPU_H

#include "backend/backend.h"
#include "backend/webgpu/library.h"
#include "backend/webgpu/vulkan.h"
#include "base/buffer.h"
#include "base/error.h"
#include "wgsl.h"

enum {
    NB_WEBGPU_THREADS = 128, /* in a workgroup, unless its launch says otherwise */
    NB_WEBGPU_ARRAYS = 8,    /* the most that WebGPU promises a shader */
    NB_WEBGPU_VALUES = 24,
    NB_WEBGPU_SLOT_BYTES = 256, /* the coarsest alignment that an adapter may ask of a binding */
    NB_WEBGPU_RING_SLOTS = 8192,
    NB_WEBGPU_MESSAGE_BYTES = 400,
};

/* Small pieces of data that go to the device together, just before the commands that read them. */
typedef struct nb_webgpu_ring {
    WGPUBuffer buffer;
    uint32_t sent, used;
    uint8_t slots[NB_WEBGPU_RING_SLOTS][NB_WEBGPU_SLOT_BYTES];
} nb_webgpu_ring;

typedef struct nb_webgpu {
    WGPUDevice device;
    WGPUQueue queue;
    uint32_t number;
    nb_vulkan_name card;
    bool is_software, is_integrated, has_f16, has_subgroups;
    bool slow_unpack; /* unpack2x16float is not trusted with subnormals */
    uint64_t buffer_limit, binding_limit;
    uint32_t group_limit;

    nb_status failure; /* the first that wgpu reported; only a failure to create a buffer is ever cleared */
    bool lost;
    char message[NB_WEBGPU_MESSAGE_BYTES];

    nb_buffer allocations, pipelines;
    nb_buffer bind_groups[256]; /* a hash table */
    void *placeholder;          /* bound in place of an array that is absent */
    void *lent_memory;
    void *spare_slab;
    WGPUBuffer readback;
    uint64_t readback_bytes;
    bool unsent_writes;
    uint64_t staged_bytes; /* written since the last wait, and so perhaps still held twice */

    nb_buffer pending, previous;     /* dispatches not yet submitted, and the last that were */
    WGPUCommandBuffer encoded_ahead; /* `previous` once more, or NULL */
    uint32_t doublings;              /* of the length of a list that is worth submitting */
    nb_webgpu_ring parameters, lent;
} nb_webgpu;

/* ---- adapter.c ---- */

nb_status nb_webgpu_connect(nb_webgpu *gpu, const char *options);
nb_status nb_webgpu_free_memory(void *state, nb_free_memory *memory);
uint64_t nb_webgpu_max_allocation(const void *state);

/* ---- failure.c ---- */

void nb_webgpu_record_failure(nb_webgpu *gpu, const char *what, WGPUStringView text);
void nb_webgpu_report_failures(nb_webgpu *gpu, WGPUDeviceDescriptor *descriptor);
nb_status nb_webgpu_status(const nb_webgpu *gpu);
/* The status, after asking wgpu whether it has given the device up. */
nb_status nb_webgpu_check(nb_webgpu *gpu);

/* ---- memory.c ---- */

/* Some whole tiles of a packed matrix, few enough for one binding. */
typedef struct nb_webgpu_piece {
    const void *matrix;
    uint32_t first_tile, tiles;
    void *data;
    uint64_t bytes; /* whole slots */
} nb_webgpu_piece;

typedef struct nb_webgpu_place {
    WGPUBuffer buffer;
    uint64_t offset;
    uint64_t buffer_bytes; /* as asked for; the buffer is rounded up to whole slots */
} nb_webgpu_place;

/* A packed matrix takes this much of its owner's memory, for an address to be known by. Its pieces lie in
 * slabs: buffers that hold only the pieces of that owner. So a model may be larger than any one buffer. */
enum { NB_WEBGPU_MATRIX_BYTES = 1 };

nb_status nb_webgpu_create_buffer(nb_webgpu *gpu, WGPUBufferUsage usage, uint64_t bytes, WGPUBuffer *buffer);
nb_status nb_webgpu_allocate(void *state, uint64_t bytes, void **memory);
void nb_webgpu_free(void *state, void *memory, uint64_t bytes);
void nb_webgpu_free_all(nb_webgpu *gpu);
/* What a buffer of this size takes of the GPU's memory. */
uint64_t nb_webgpu_buffer_cost(uint64_t bytes);
uint64_t nb_webgpu_allocated_bytes(const nb_webgpu *gpu);
/* Fails unless `bytes` from the address on are this device's. */
nb_status nb_webgpu_locate(nb_webgpu *gpu, const void *address, uint64_t bytes, nb_webgpu_place *place);
bool nb_webgpu_is_address(const void *pointer);
/* How many items start between the address and the end of its allocation. */
uint64_t nb_webgpu_items_from(const nb_webgpu *gpu, const void *address, uint64_t item_bytes);
/* Gives the piece memory, not zeroed, that is freed with the matrix. `left` is the bytes of this piece and of
 * those that its owner is still to get. */
nb_status nb_webgpu_add_piece(nb_webgpu *gpu, nb_webgpu_piece piece, uint64_t left);
/* The piece after `previous`, or the first; NULL at the end. */
const nb_webgpu_piece *nb_webgpu_next_piece(const nb_webgpu *gpu, const void *matrix,
                                            const nb_webgpu_piece *previous);
/* How many items one binding holds, wherever they start. */
nb_status nb_webgpu_window(const nb_webgpu *gpu, uint64_t item_bytes, uint32_t *items);
/* The same for items that lie `stride` bytes apart, which may itself be past the limit. */
nb_status nb_webgpu_strided_window(const nb_webgpu *gpu, uint64_t item_bytes, uint64_t stride,
                                   uint32_t *items);

/* ---- transfer.c ---- */

nb_status nb_webgpu_copy(void *state, void *to, const void *from, uint64_t bytes, bool to_host);
nb_status nb_webgpu_scan(void *state, const void *memory, uint64_t bytes);
/* With `chosen`, row i comes from row chosen[i] of the input's `input_rows`. */
nb_status nb_webgpu_copy_rows(nb_webgpu *gpu, const nb_pick_op *op, uint32_t rows, const uint32_t *chosen,
                              uint32_t input_rows);

/* ---- pipeline.c and queue.c ---- */

/* An array's WGSL type, and the unit in which the shader is told where its data begins. */
typedef enum nb_wgsl_element {
    NB_WGSL_F32,
    NB_WGSL_U32,
    NB_WGSL_ATOMIC_U32,
    NB_WGSL_VEC4F,
    NB_WGSL_VEC4U,
    NB_WGSL_WEIGHTS, /* vec4u, read only */
    NB_WGSL_F16,
    NB_WGSL_BYTES, /* these three are u32 */
    NB_WGSL_HALVES,
    NB_WGSL_ATOMIC_HALVES,
} nb_wgsl_element;

typedef struct nb_wgsl_array {
    const char *name;
    nb_wgsl_element element;
    const void *address; /* may be NULL */
} nb_wgsl_array;

typedef struct nb_wgsl_value {
    const char *name;
    uint32_t bits;
    bool is_float;
} nb_wgsl_value;

/* One dispatch. The shader's declarations are written from these names, so the two sides cannot disagree. The
 * first six fields choose the pipeline, and lists end at the first NULL. */
typedef struct nb_webgpu_launch {
    const char *sources[4];
    nb_layout layout; /* of the weights or the floats that it reads */
    nb_type stored;   /* whose row of the table of types stored.wgsl reads blocks by */
    nb_cache_type cache_type;
    nb_wgsl_value constant;
    uint32_t threads;
    uint64_t workgroups;
    nb_wgsl_array arrays[NB_WEBGPU_ARRAYS];
    nb_wgsl_value values[NB_WEBGPU_VALUES];
} nb_webgpu_launch;

typedef struct nb_webgpu_pipeline {
    WGPUComputePipeline pipeline;
    WGPUBindGroupLayout layout;
} nb_webgpu_pipeline;

static inline nb_wgsl_value nb_wgsl_uint(const char *name, uint64_t value) {
    return (nb_wgsl_value){name, (uint32_t)value, false};
}

static inline nb_wgsl_value nb_wgsl_float(const char *name, float value) {
    return (nb_wgsl_value){name, nb_float_bits(value), true};
}

/* Of a code or a float. */
static inline uint32_t nb_webgpu_bits(nb_layout layout) {
    return nb_holds_floats(layout) ? nb_block_bytes(layout) * 8 : nb_code_bits(layout);
}

/* The bits that each group has in a tile's planes of scales. */
static inline uint32_t nb_webgpu_scale_bits(nb_layout layout) {
    switch (nb_scale_format_of(layout)) {
    case NB_SCALE_NONE:
    case NB_SCALE_ZERO: return 0;
    case NB_SCALE_F16: return nb_has_minimums(layout) ? 0 : 16;
    case NB_SCALE_E8M0: return 8;
    case NB_SCALE_U6: return 16;
    default: return nb_byte_scales(layout);
    }
}

uint32_t nb_wgsl_unit(nb_wgsl_element element);
/* Gives the shader an `output` of F32, F16 or BF16, and the `store` that writes to it. */
void nb_webgpu_add_output(const nb_webgpu *gpu, nb_webgpu_launch *launch, nb_type type, void *output);
/* The same with `store_eight`, for rows of `columns` F32 or F16 values. */
void nb_webgpu_add_output_in_eights(const nb_webgpu *gpu, nb_webgpu_launch *launch, nb_type type,
                                    void *output, uint32_t columns);
nb_status nb_webgpu_find_pipeline(nb_webgpu *gpu, const nb_webgpu_launch *launch,
                                  nb_webgpu_pipeline *pipeline);
void nb_webgpu_free_pipelines(nb_webgpu *gpu);

/* Work is gathered, and submitted when the host needs a result or a long list has built up. */
nb_status nb_webgpu_dispatch(nb_webgpu *gpu, const nb_webgpu_launch *launch);
/* Releases the encoder. */
WGPUCommandBuffer nb_webgpu_finish(WGPUCommandEncoder encoder);
/* Takes over `last`, which may be NULL, and runs it after the dispatches. */
nb_status nb_webgpu_submit(nb_webgpu *gpu, WGPUCommandBuffer last);
nb_status nb_webgpu_wait(void *state);
nb_status nb_webgpu_lend(void *state, const void *from, uint64_t bytes, const void **address);
void nb_webgpu_drop_bind_groups(nb_webgpu *gpu, WGPUBuffer buffer);

/* ---- Operations: weights.c, attention.c, delta.c and rowwise.c ---- */

/* Some rows of an operation, few enough that each array of rows fits one binding. */
typedef struct nb_webgpu_job {
    nb_webgpu *gpu;
    const nb_op *op;
    const nb_step *step;
    void *workspace;
    uint64_t first;
    uint32_t rows;
} nb_webgpu_job;

/* The job's first row in an array that may be NULL. */
static inline void *nb_webgpu_rows(const nb_webgpu_job *job, const void *array, uint64_t row_bytes) {
    return array ? (char *)array + job->first * row_bytes : NULL;
}

bool nb_webgpu_supports(nb_layout layout);
nb_status nb_webgpu_pack(void *state, const nb_rows *source, const nb_packed *matrix);
uint64_t nb_webgpu_piece_bytes(const void *state, const nb_packed *matrix);
nb_status nb_webgpu_reserve(void *state, const nb_packed *matrix, uint64_t left);
nb_status nb_webgpu_embed(const nb_webgpu_job *job);
nb_status nb_webgpu_product(const nb_webgpu_job *job);
uint64_t nb_webgpu_product_row_bytes(const nb_op *op, uint32_t selected);
uint64_t nb_webgpu_product_workspace(const nb_op *op, uint32_t rows);

nb_status nb_webgpu_angles(const nb_webgpu_job *job);
nb_status nb_webgpu_rope_store(const nb_webgpu_job *job);
nb_status nb_webgpu_attention(const nb_webgpu_job *job);
uint64_t nb_webgpu_attention_row_bytes(const nb_attention_op *op);
uint64_t nb_webgpu_attention_workspace(const nb_attention_op *op, uint32_t rows);

nb_status nb_webgpu_delta(const nb_webgpu_job *job);
uint64_t nb_webgpu_delta_row_bytes(const nb_delta_op *op);
uint64_t nb_webgpu_delta_workspace(const nb_delta_op *op, uint32_t rows);

/* With no op->weight it only converts. Output rows are `padded_width` long. */
nb_status nb_webgpu_normalize(nb_webgpu *gpu, const nb_norm_op *op, nb_type input_type, uint64_t rows,
                              uint32_t padded_width);
nb_status nb_webgpu_norm(const nb_webgpu_job *job);
nb_status nb_webgpu_pick_rows(const nb_webgpu_job *job);
nb_status nb_webgpu_top_k(const nb_webgpu_job *job);
nb_status nb_webgpu_logprobs(const nb_webgpu_job *job);
nb_status nb_webgpu_sample(const nb_webgpu_job *job);
nb_status nb_webgpu_route(const nb_webgpu_job *job);
nb_status nb_webgpu_expand(const nb_webgpu_job *job);
nb_status nb_webgpu_gather(const nb_webgpu_job *job);

#endif
