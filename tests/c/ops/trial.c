#include "trial.h"

#include "../devices.h"
#include "backend/matrix.h"
#include "harness.h"

#include <stdio.h>

/* Something that a trial holds on its device: a matrix, or an array. */
typedef struct resource {
    struct resource *older; /* the next in the trial's list */
    nb_matrix *matrix;
    nb_memory memory;
    output judged; /* has no name unless the array is an output */
    float *values; /* an output's copy on the host, once the case has run */
} resource;

static bool is_sound(const trial *run) {
    return !run->failure[0];
}

#define ATTEMPT(run, call)                                                                                   \
    do {                                                                                                     \
        if (is_sound(run) && (call) != NB_OK)                                                                \
            snprintf((run)->failure, sizeof(run)->failure, "failed: %s", nb_error_message());                \
    } while (0)

void describe(trial *run, const char *format, ...) {
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(run->description, sizeof run->description, format, arguments);
    va_end(arguments);
}

bool is_on_reference(const trial *run) {
    return run->device->backend == &nb_reference_backend;
}

/* ---- Host memory ---- */

static uint32_t random_bits(trial *run) {
    uint64_t mixed = run->random += 0x9e3779b97f4a7c15U;
    mixed = (mixed ^ mixed >> 32) * 0xd6e8feb86659fd93U;
    mixed = (mixed ^ mixed >> 32) * 0xd6e8feb86659fd93U;
    return (uint32_t)(mixed >> 32);
}

uint32_t random_below(trial *run, uint32_t limit) {
    return random_bits(run) % limit;
}

void *host_array(trial *run, uint64_t count, size_t item_bytes) {
    void *array = nb_arena_array(&run->arena, count, item_bytes);
    if (!array)
        abort();
    return array;
}

float *host_floats(trial *run, uint64_t count, double min, double max) {
    float *values = host_array(run, count, sizeof *values);
    for (uint64_t i = 0; i < count; i++)
        values[i] = (float)(min + (max - min) * random_bits(run) * 0x1p-32);
    return values;
}

/* ---- Device memory ---- */

static resource *add_resource(trial *run) {
    resource *added = host_array(run, 1, sizeof *added);
    added->older = run->resources;
    run->resources = added;
    return added;
}

void *upload(trial *run, const void *host, uint64_t bytes) {
    resource *array = add_resource(run);
    ATTEMPT(run, nb_device_allocate(run->device, bytes, &array->memory));
    ATTEMPT(run, nb_device_copy(run->device, array->memory, nb_host(host, bytes)));
    return array->memory.data;
}

float *random_floats(trial *run, uint64_t count, double min, double max) {
    return upload(run, host_floats(run, count, min, max), count * sizeof(float));
}

uint16_t *random_halves(trial *run, uint64_t count) {
    const float *values = host_floats(run, count, -1, 1);
    uint16_t *halves = host_array(run, count, sizeof *halves);
    for (uint64_t i = 0; i < count; i++)
        halves[i] = nb_float_to_half(values[i]);
    return upload(run, halves, count * sizeof *halves);
}

/* The kernels' harness knows how to make sound blocks of each type. */
nb_packed random_matrix(trial *run, nb_type type, nb_packed shape) {
    kernel_case stored = {.kernel = PRODUCT,
                          .type = type,
                          .rows = shape.rows,
                          .columns = shape.columns,
                          .experts = shape.experts,
                          .seed = random_bits(run)};
    case_data data;
    assert_true(make_case_data(&stored, 1, &data));
    nb_weights weights = {.size = sizeof weights,
                          .type = type,
                          .rows = shape.rows,
                          .columns = shape.columns,
                          .experts = shape.experts,
                          .data = data.buffers[WEIGHTS]};
    resource *packed = add_resource(run);
    ATTEMPT(run, nb_matrix_create(run->device, &weights, &packed->matrix));
    free_case_data(&data);
    return packed->matrix ? packed->matrix->packed : shape;
}

double weight_deviation(nb_type type) {
    return nb_is_float(type) ? 0.9 : 0.02;
}

void *new_output(trial *run, output wanted) {
    uint64_t count = (wanted.rows + 1) * wanted.width;
    void *array = wanted.starts_as_zeros ? random_floats(run, count, 0, 0) : random_floats(run, count, -1, 1);
    run->resources->judged = wanted;
    return array;
}

void run_ops(trial *run, const nb_op *ops, size_t count, const nb_step *step) {
    nb_program program = {.ops = ops, .count = count};
    uint64_t bytes = nb_program_workspace_bytes(run->device, &program, step->shape.tokens);
    nb_memory workspace = {0};
    ATTEMPT(run, nb_device_allocate(run->device, bytes, &workspace));
    program.workspace = workspace.data;
    ATTEMPT(run, nb_device_run(run->device, &program, step));
    ATTEMPT(run, nb_device_wait(run->device));
    nb_device_deallocate(run->device, workspace);
}

/* ---- Weight types ---- */

#define TYPE(name, ...) NB_##name,
static const nb_type weight_types[] = {NB_F32, NB_F16, NB_BF16, NB_FOR_QUANTIZED_TYPES(TYPE)};
#undef TYPE

size_t weight_type_count(void) {
    return NB_COUNT(weight_types);
}

nb_type weight_type(size_t index) {
    return weight_types[index % NB_COUNT(weight_types)];
}

/* ---- Running and judging ---- */

/* Leaves the outputs on the host, and nothing on the device. Free the trial's arena. */
static trial run_trial(nb_device *device, case_function *run_case, size_t index) {
    trial run = {.device = device, .random = index};
    run_case(&run, index);
    for (resource *each = run.resources; each; each = each->older) {
        if (each->judged.name) {
            each->values = host_array(&run, each->memory.bytes, 1);
            ATTEMPT(&run, nb_device_copy(device, nb_host(each->values, each->memory.bytes), each->memory));
        }
        nb_matrix_free(each->matrix);
        nb_device_deallocate(device, each->memory);
    }
    return run;
}

/* The norm of a row of `values`, less the same row of `others` if those are given. */
static double row_norm(const output *shape, uint64_t row, const float *values, const float *others) {
    double squares = 0;
    for (uint64_t i = row * shape->width; i < (row + 1) * shape->width; i++) {
        double value = others ? (double)values[i] - others[i] : values[i];
        squares += value * value;
    }
    return sqrt(squares);
}

static double mean_row_norm(const output *shape, const float *values) {
    double sum = 0;
    for (uint64_t row = shape->ignored_rows; row < shape->rows; row++)
        sum += row_norm(shape, row, values, NULL);
    return sum / (double)NB_MAX(shape->rows - shape->ignored_rows, 1);
}

static bool is_same_row(const output *shape, uint64_t row, const float *values, const float *others) {
    uint64_t first = row * shape->width;
    return memcmp((const char *)&values[first], (const char *)&others[first], shape->width * sizeof(float)) ==
           0;
}

/* A row that is small by chance has the rounding errors of a usual one, so it is judged by the mean norm. */
static bool output_matches(const trial *run, const output *shape, const float *got, const float *expected) {
    if (!is_same_row(shape, shape->rows, got, expected)) {
        print_error("%s: %s was written past its end\n", run->description, shape->name);
        return false;
    }
    double mean_norm = mean_row_norm(shape, expected);
    uint64_t wrong_rows = 0;
    for (uint64_t row = shape->ignored_rows; row < shape->rows; row++) {
        double norm = fmax(row_norm(shape, row, expected, NULL), mean_norm);
        double error = row_norm(shape, row, got, expected) / norm;
        bool is_close = shape->tolerance ? error <= shape->tolerance : is_same_row(shape, row, got, expected);
        if (!is_close && wrong_rows++ == 0)
            print_error("%s: row %zu of %s has error %.2g, and %.2g is allowed\n", run->description,
                        (size_t)row, shape->name, error, shape->tolerance);
    }
    if (wrong_rows > 1)
        print_error("    %zu more of its %zu rows are wrong\n", (size_t)wrong_rows - 1, (size_t)shape->rows);
    return wrong_rows == 0;
}

static const resource *next_output(const resource *from) {
    while (from && !from->judged.name)
        from = from->older;
    return from;
}

static bool trials_match(const trial *tested, const trial *expected, bool exactly) {
    if (!is_sound(tested) || !is_sound(expected)) {
        print_error("%s: %s\n", tested->description, is_sound(tested) ? expected->failure : tested->failure);
        return false;
    }
    const resource *got = next_output(tested->resources);
    const resource *wanted = next_output(expected->resources);
    assert_true(got && wanted); /* a case with no output could not fail */
    bool matches = true;
    while (got && wanted) {
        output shape = got->judged; /* a tolerance may depend on the device */
        if (exactly)
            shape.tolerance = 0;
        matches &= output_matches(tested, &shape, got->values, wanted->values);
        got = next_output(got->older);
        wanted = next_output(wanted->older);
    }
    return matches;
}

bool have_same_bits(nb_device *first_device, case_function *first_case, nb_device *second_device,
                    case_function *second_case, size_t index) {
    trial first = run_trial(first_device, first_case, index);
    trial second = run_trial(second_device, second_case, index);
    bool same = trials_match(&first, &second, true);
    nb_arena_free(&first.arena);
    nb_arena_free(&second.arena);
    return same;
}

static bool matches_reference(nb_device *device, nb_device *reference, case_function *run_case,
                              size_t index) {
    trial expected = run_trial(reference, run_case, index);
    trial tested = run_trial(device, run_case, index);
    bool matches = trials_match(&tested, &expected, false);
    nb_arena_free(&expected.arena);
    nb_arena_free(&tested.arena);
    return matches;
}

static void compare_cases(void **state, case_function *run_case, size_t count, bool draws_again) {
    nb_device *device = open_or_skip(state);
    nb_device *reference;
    assert_ok(nb_device_open("reference", 1, &reference));
    size_t failures = 0;
    for (size_t index = 0; index < count; index++) {
        if (matches_reference(device, reference, run_case, index))
            continue;
        failures += !draws_again || !matches_reference(device, reference, run_case, index + count) ||
                    !matches_reference(device, reference, run_case, index + 2 * count);
    }
    nb_device_close(reference);
    nb_device_close(device);
    if (failures)
        fail_msg("%zu of %zu cases differ from the reference", failures, count);
}

void compare_with_reference(void **state, case_function *run_case, size_t count) {
    compare_cases(state, run_case, count, false);
}

void compare_draws_with_reference(void **state, case_function *run_case, size_t count) {
    compare_cases(state, run_case, count, true);
}

void compare_with_one_thread(void **state, case_function *threaded_case, case_function *single_case,
                             size_t count) {
    nb_device *device = open_or_skip(state);
    nb_device *one_thread;
    assert_ok(nb_device_open(*state, 1, &one_thread));
    bool all_same = true;
    for (size_t index = 0; index < count; index++)
        all_same &= have_same_bits(device, threaded_case, one_thread, single_case, index);
    nb_device_close(one_thread);
    nb_device_close(device);
    assert_true(all_same);
}
