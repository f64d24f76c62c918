#include "clock.h"
#include "harness.h"

#include <math.h>
#include <stdlib.h>
#include <string.h>

#define TRY(call)                                                                                            \
    do {                                                                                                     \
        nb_status tried = (call);                                                                            \
        if (tried != NB_OK)                                                                                  \
            return tried;                                                                                    \
    } while (0)

enum { ROTATION_BYTES = 1 << 30, MAX_COPIES = 128, ROUNDS = 9, CHECKED_ROWS = 4096 };
static const float ALPHA = 0.75F;
static const double ROUND_SECONDS = 0.1;

/* A case's buffers where a device will use them. */
typedef struct placement {
    nb_memory buffers[BUFFER_ROLES];
    bool owned[BUFFER_ROLES];
    nb_matrix *matrix;
} placement;

static nb_weights weights_of(const case_data *data, const nb_memory *buffers) {
    const kernel_case *shape = &data->shape;
    return (nb_weights){.size = sizeof(nb_weights),
                        .type = shape->type,
                        .rows = shape->rows,
                        .columns = shape->columns,
                        .data = buffers[WEIGHTS],
                        .row_stride = shape->transposed ? 0 : data->row_stride,
                        .experts = shape->experts,
                        .scales = buffers[SCALES],
                        .transposed = shape->transposed};
}

static nb_status call_gather(const kernel_case *shape, nb_device *device, const nb_memory *buffers,
                             uint64_t turn) {
    nb_int4_table table = {sizeof table,         shape->rows,     shape->columns,    buffers[WEIGHTS],
                           shape->offset_binary, buffers[SCALES], shape->input_type, shape->scale_block};
    nb_gather gather = {sizeof gather,       buffers[IDS],
                        turn * shape->count, shape->count,
                        shape->first_column, shape->columns - shape->first_column - shape->skipped_columns,
                        shape->output_type,  buffers[OUTPUT]};
    return nb_int4_gather(device, &table, &gather);
}

static nb_status call(const case_data *data, nb_device *device, const placement *place, uint64_t turn) {
    const kernel_case *shape = &data->shape;
    const nb_memory *buffers = place->buffers;
    nb_weights weights = weights_of(data, buffers);
    nb_product product = {sizeof product,   shape->count,       buffers[INPUT], shape->input_type,
                          shape->eight_bit, shape->output_type, buffers[OUTPUT]};
    nb_routing routing = {sizeof routing, shape->picks, shape->input_per_slot, buffers[IDS],
                          buffers[SLOT_WEIGHTS]};
    nb_expansion expansion = {sizeof expansion, shape->experts - 1, shape->ocp_scales, shape->output_type,
                              buffers[OUTPUT]};
    nb_selection selection = {sizeof selection, buffers[INPUT], 0, shape->count, buffers[IDS], shape->picks,
                              shape->softcap,   buffers[OUTPUT]};
    switch (shape->kernel) {
    case PRODUCT:
        return place->matrix ? nb_matmul(place->matrix, ALPHA, &product)
                             : nb_q4k_matmul(device, &weights, ALPHA, &product);
    case ROUTED: return nb_routed_matmul(place->matrix, &routing, &product);
    case EXPAND: return nb_mxfp4_expert(device, &weights, &expansion);
    case GATHER: return call_gather(shape, device, buffers, turn);
    default:
        return place->matrix ? nb_matrix_selected_logits(place->matrix, &selection)
                             : nb_selected_logits(device, &weights, &selection);
    }
}

static void drop_buffer(nb_device *device, placement *place, int role) {
    if (place->owned[role])
        nb_device_deallocate(device, place->buffers[role]);
    place->owned[role] = false;
}

/* The library checks ids and takes a single scale on the host. On a GPU, fetching them would be a wait. */
static bool read_by_host(const kernel_case *shape, int role) {
    return shape->kernel == GATHER ? role == SCALES && !shape->scale_block : role == IDS;
}

/* `first` is an earlier placement whose table this one shares. */
static nb_status place_case(const case_data *data, nb_device *device, bool on_device, bool timed,
                            const placement *first, placement *place) {
    const kernel_case *shape = &data->shape;
    memcpy(place->buffers, data->buffers, sizeof place->buffers);
    memset(data->buffers[OUTPUT].data, 0x7b, data->buffers[OUTPUT].bytes); /* large in every type */
    for (int role = 0; on_device && role < BUFFER_ROLES; role++) {
        if (first && shape->kernel == GATHER && role != OUTPUT) {
            place->buffers[role] = first->buffers[role];
        } else if (data->buffers[role].bytes && !(timed && read_by_host(shape, role))) {
            TRY(nb_device_allocate(device, data->buffers[role].bytes, &place->buffers[role]));
            place->owned[role] = true;
            TRY(nb_device_copy(device, place->buffers[role], data->buffers[role]));
        }
    }
    if (shape->unpacked || shape->kernel == EXPAND || shape->kernel == GATHER)
        return NB_OK;
    nb_weights weights = weights_of(data, place->buffers);
    TRY(nb_matrix_create(device, &weights, &place->matrix));
    drop_buffer(device, place, WEIGHTS);
    return NB_OK;
}

static void free_placement(nb_device *device, placement *place) {
    nb_matrix_free(place->matrix);
    for (int role = 0; role < BUFFER_ROLES; role++)
        drop_buffer(device, place, role);
}

/* Leaves the result in the case's own output buffer. */
static nb_status run_once(const case_data *data, nb_device *device, bool on_device) {
    placement place = {0};
    nb_status status = place_case(data, device, on_device, false, NULL, &place);
    if (status == NB_OK)
        status = call(data, device, &place, data->turns - 1);
    if (status == NB_OK && on_device)
        status = nb_device_copy(device, data->buffers[OUTPUT], place.buffers[OUTPUT]);
    free_placement(device, &place);
    return status;
}

static double allowed_error(const kernel_case *shape) {
    if (shape->kernel == EXPAND || shape->kernel == GATHER)
        return 0;
    if (shape->type == NB_F32 || shape->type == NB_F16 || shape->type == NB_BF16)
        return shape->output_type == NB_F32 ? 1e-5 : 1e-3;
    return shape->eight_bit ? 1e-2 : 1e-3;
}

static double relative_error(nb_type type, const void *result, const void *expected, uint64_t count) {
    double difference = 0, norm = 0;
    for (uint64_t i = 0; i < count; i++) {
        double got = output_value(type, result, i), want = output_value(type, expected, i);
        if (isfinite(got) && isfinite(want)) {
            difference += (got - want) * (got - want);
            norm += want * want;
        } else if (got != want && !(isnan(got) && isnan(want))) {
            return INFINITY;
        }
    }
    return difference == 0 ? 0 : sqrt(difference / norm);
}

static nb_status compare(const case_data *data, nb_device *device, bool on_device, case_result *result) {
    nb_memory output = data->buffers[OUTPUT];
    uint64_t values = output.bytes / (data->shape.output_type == NB_F32 ? 4 : 2);
    case_data expected = *data;
    if (data->shape.kernel == PRODUCT && data->shape.count == 1 && values > CHECKED_ROWS)
        expected.shape.rows = values = CHECKED_ROWS; /* the reference would take gigabytes */
    expected.buffers[OUTPUT].data = malloc(output.bytes);
    nb_device *reference = NULL;
    nb_status status =
        expected.buffers[OUTPUT].data ? nb_device_open("reference", 1, &reference) : NB_ERROR_MEMORY;
    if (status == NB_OK)
        status = run_once(&expected, reference, false);
    if (status == NB_OK)
        status = run_once(data, device, on_device);
    if (status == NB_OK)
        *result = (case_result){
            relative_error(data->shape.output_type, output.data, expected.buffers[OUTPUT].data, values),
            allowed_error(&data->shape), 0};
    nb_device_close(reference);
    free(expected.buffers[OUTPUT].data);
    return status;
}

nb_status check_case(const kernel_case *shape, nb_device *device, bool on_device, case_result *result) {
    case_data data;
    nb_status status =
        make_case_data(shape, 2, &data) ? compare(&data, device, on_device, result) : NB_ERROR_MEMORY;
    free_case_data(&data);
    return status;
}

static int by_value(const void *a, const void *b) {
    return (*(const double *)a > *(const double *)b) - (*(const double *)a < *(const double *)b);
}

static nb_status time_rounds(const case_data *data, nb_device *device, placement *places, double *median) {
    for (uint64_t turn = 0; turn < data->turns; turn++)
        TRY(place_case(data, device, true, true, turn ? places : NULL, &places[turn]));
    double times[1 + ROUNDS];
    uint64_t passes = 1;
    for (int round = 0; round <= ROUNDS; round++) { /* the first warms up */
        TRY(nb_device_wait(device));
        double start = seconds();
        for (uint64_t i = 0; i < passes * data->turns; i++)
            TRY(call(data, device, &places[i % data->turns], i % data->turns));
        TRY(nb_device_wait(device));
        times[round] = (seconds() - start) / (double)(passes * data->turns);
        /* Rounds keep growing: in a short one, the wait would outweigh a quick kernel. */
        uint64_t filling = (uint64_t)(ROUND_SECONDS / (times[round] * (double)data->turns));
        passes = filling > passes ? filling : passes;
    }
    qsort(times + 1, ROUNDS, sizeof *times, by_value);
    *median = times[1 + ROUNDS / 2];
    return NB_OK;
}

nb_status time_case(const kernel_case *shape, nb_device *device, case_result *result) {
    /* Selected logits touch so little that no rotation would leave the caches. */
    uint64_t copies = shape->kernel == SELECT ? 1 : ROTATION_BYTES / case_traffic(shape) + 1;
    copies = copies < MAX_COPIES ? copies : MAX_COPIES;
    placement places[MAX_COPIES] = {0};
    case_data data;
    nb_status status =
        make_case_data(shape, copies, &data) ? compare(&data, device, true, result) : NB_ERROR_MEMORY;
    if (status == NB_OK)
        status = time_rounds(&data, device, places, &result->seconds);
    for (uint64_t i = 0; i < copies; i++)
        free_placement(device, &places[i]);
    free_case_data(&data);
    return status;
}
