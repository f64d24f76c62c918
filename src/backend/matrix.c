#include "backend/matrix.h"

#include "base/error.h"

#include <inttypes.h>
#include <stdlib.h>

nb_status nb_check_range(uint64_t value, uint64_t min, uint64_t max, const char *name) {
    if (value >= min && value <= max)
        return NB_OK;
    return NB_FAIL(value > max ? NB_ERROR_LIMIT : NB_ERROR_ARGUMENT,
                   "%s is %" PRIu64 "; it must be from %" PRIu64 " to %" PRIu64, name, value, min, max);
}

nb_status nb_check_extent(uint64_t value, uint64_t min, const char *name) {
    return nb_check_range(value, min, NB_MAX_EXTENT, name);
}

static nb_status check_transposed(const nb_weights *weights, nb_rows *rows) {
    NB_REQUIRE(nb_is_float(weights->type) && !weights->row_stride && rows->experts == 1,
               "transposed weights must be one F32, F16 or BF16 matrix with no row_stride");
    rows->row_stride = nb_float_bytes(weights->type);
    rows->column_stride = rows->row_stride * rows->rows;
    return nb_check_memory(weights->data, rows->column_stride * rows->columns, 1, "weights.data");
}

static nb_status check_row_major(const nb_weights *weights, nb_rows *rows) {
    uint64_t count = (uint64_t)rows->experts * rows->rows;
    uint64_t scale_bytes = rows->scales ? nb_ceil_div(rows->columns, NB_GROUP) : 0;
    uint64_t used = nb_trimmed_row_bytes(rows->type, rows->columns) - scale_bytes;
    if (!rows->row_stride)
        rows->row_stride = nb_row_bytes(rows->type, rows->columns) - scale_bytes;
    NB_REQUIRE(rows->row_stride >= used,
               "a %s row of %u values needs %" PRIu64 " bytes, but rows have %" PRIu64,
               nb_facts(rows->type).name, rows->columns, used, rows->row_stride);
    NB_TRY(nb_check_memory(weights->scales, nb_size_mul(count, scale_bytes), 1, "weights.scales"));
    return nb_check_memory(weights->data, nb_size_add(nb_size_mul(count - 1, rows->row_stride), used), 1,
                           "weights.data");
}

nb_status nb_check_weights(const nb_weights *given, nb_checked_weights *checked) {
    nb_weights weights;
    NB_TRY(NB_READ_SIZED(weights, given));
    if (!nb_facts(weights.type).name)
        return NB_FAIL(NB_ERROR_UNSUPPORTED, "weight type %d is not supported", (int)weights.type);
    NB_TRY(nb_check_extent(weights.rows, 1, "weights.rows"));
    NB_TRY(nb_check_extent(weights.columns, 1, "weights.columns"));
    NB_TRY(nb_check_extent(nb_size_mul(NB_MAX(weights.experts, 1), weights.rows), 1, "experts times rows"));
    if (weights.scales.data) {
        NB_REQUIRE(weights.type == NB_MXFP4, "only MXFP4 weights have separate scales");
        NB_REQUIRE(weights.scales.on_device == weights.data.on_device,
                   "weights.data and weights.scales must both be on the host or both on the device");
    }
    checked->on_device = weights.data.on_device;
    checked->rows = nb_plain_rows(weights.type, (uint32_t)weights.rows, (uint32_t)weights.columns,
                                  weights.data.data, weights.row_stride);
    checked->rows.experts = (uint32_t)NB_MAX(weights.experts, 1);
    checked->rows.scales = weights.scales.data;
    return weights.transposed ? check_transposed(&weights, &checked->rows)
                              : check_row_major(&weights, &checked->rows);
}

/* An order is always given in host memory. */
static nb_status pack(nb_call *call, nb_checked_weights weights, const nb_packed *packed) {
    nb_rows *rows = &weights.rows;
    uint64_t order_bytes = rows->rows * sizeof *rows->order;
    NB_TRY(weights.on_device ? nb_call_input(call, nb_host(rows->order, order_bytes), order_bytes,
                                             (const void **)&rows->order)
                             : nb_call_upload_rows(call, rows));
    return call->device->backend->pack(call->device->state, rows, packed);
}

nb_status nb_call_pack(nb_call *call, nb_checked_weights weights, nb_packed *packed) {
    NB_TRY(nb_device_check_type(call->device, weights.rows.type));
    *packed = nb_packed_shape(&weights.rows);
    NB_TRY(nb_call_scratch(call, call->device->backend->packed_bytes(packed), &packed->data));
    return pack(call, weights, packed);
}

static nb_status fill(nb_call *call, nb_checked_weights weights, nb_matrix *matrix) {
    const nb_backend *backend = call->device->backend;
    NB_TRY(nb_device_check_type(call->device, weights.rows.type));
    NB_TRY(nb_call_allocate(call, backend->packed_bytes(&matrix->packed), &matrix->memory));
    matrix->packed.data = matrix->memory.data;
    NB_TRY(pack(call, weights, &matrix->packed));
    return backend->wait(call->device->state); /* the caller may now free the source */
}

nb_status nb_matrix_create(nb_device *device, const nb_weights *weights, nb_matrix **result) {
    NB_REQUIRE(device && result, "device or matrix is NULL");
    *result = NULL;
    nb_checked_weights checked;
    NB_TRY(nb_check_weights(weights, &checked));
    nb_matrix *matrix = malloc(sizeof *matrix);
    if (!matrix)
        return NB_FAIL_MEMORY();
    *matrix = (nb_matrix){.device = device, .packed = nb_packed_shape(&checked.rows)};
    nb_call call = nb_call_begin(device);
    nb_status status = nb_call_end(&call, fill(&call, checked, matrix));
    if (status == NB_OK)
        *result = matrix;
    else
        nb_matrix_free(matrix);
    return status;
}

void nb_matrix_free(nb_matrix *matrix) {
    if (matrix)
        nb_device_deallocate(matrix->device, matrix->memory);
    free(matrix);
}
