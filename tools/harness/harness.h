/* The kernel harness: makes random inputs for a case, runs it on a device through the public interface,
 * compares the result with the reference device's, and times it. The tests and `bench --kernels` share it.
 * Host buffers end at a page that cannot be touched, and unused parts of blocks hold noise. */
#ifndef NIBBLE_HARNESS_H
#define NIBBLE_HARNESS_H

#include "nibble/kernels.h"

typedef enum kernel { PRODUCT, ROUTED, EXPAND, GATHER, SELECT } kernel;

typedef struct kernel_case {
    kernel kernel;
    nb_type type;
    uint64_t rows, columns, experts;
    uint64_t count; /* input rows, hidden vectors, or ids to gather */
    uint64_t picks; /* routed slots, or selected ids */
    nb_type input_type, output_type;
    bool unpacked; /* the call that takes weights, not a matrix */
    bool eight_bit;
    bool trimmed;       /* Q4_K rows end after their last chunk */
    uint64_t row_slack; /* bytes between rows */
    bool scales_apart, ocp_scales;
    bool transposed;
    bool weighted, input_per_slot;
    bool offset_binary;
    uint64_t scale_block, first_column, skipped_columns;
    float softcap;
    uint64_t seed;
} kernel_case;

typedef enum buffer_role { WEIGHTS, SCALES, INPUT, IDS, SLOT_WEIGHTS, OUTPUT, BUFFER_ROLES } buffer_role;

typedef struct case_data {
    kernel_case shape;
    uint64_t row_stride;
    uint64_t turns; /* sets of ids, for timing */
    nb_memory buffers[BUFFER_ROLES];
} case_data;

/* data.c */
bool make_case_data(const kernel_case *shape, uint64_t turns, case_data *data);
void free_case_data(case_data *data);
/* The bytes that one call cannot avoid reading and writing. */
uint64_t case_traffic(const kernel_case *shape);
double output_value(nb_type type, const void *values, uint64_t index);

/* run.c */
typedef struct case_result {
    double error; /* norm(result - reference) / norm(reference); infinite if a value is wrongly not finite */
    double allowed; /* what docs/kernels.md promises */
    double seconds; /* for one call: the median over rounds that pass through 1 GB */
} case_result;

nb_status check_case(const kernel_case *shape, nb_device *device, bool on_device, case_result *result);
/* Checks the case too, with its data on the device. */
nb_status time_case(const kernel_case *shape, nb_device *device, case_result *result);

#endif
