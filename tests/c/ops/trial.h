/* The harness for operations. A case is a function that makes arrays from a seed, and runs operations on
 * them. It is run twice, on the reference and on the device under test, and the outputs are compared.
 *
 * Nothing here stops at a failure, so one run reports every case that fails. */
#ifndef NIBBLE_TESTS_OPS_TRIAL_H
#define NIBBLE_TESTS_OPS_TRIAL_H

#include "backend/device.h"
#include "base/arena.h"

/* The relative error that is allowed where all arithmetic is f32. */
#define F32_TOLERANCE 1e-5

/* An array that operations write, and how it is judged. */
typedef struct output {
    const char *name;      /* for reports */
    uint64_t rows;         /* each is judged by itself */
    uint64_t width;        /* floats in a row; with no tolerance, any 32-bit values */
    uint64_t ignored_rows; /* at its start */
    double tolerance;      /* for a row's error, relative to its norm; 0 asks for the same bits */
    bool starts_as_zeros;  /* and not as noise, which shows a value that was never written */
} output;

/* One run of one case on one device. After its first failure, calls on it do nothing to the device. */
typedef struct trial {
    nb_device *device;
    uint64_t random;            /* the generator's state */
    nb_arena arena;             /* host memory that lasts as long as the trial */
    struct resource *resources; /* what it holds on the device, the newest first */
    char description[200];      /* which case this is */
    char failure[300];          /* the message of the first call that failed, or empty */
} trial;

typedef void case_function(trial *run, size_t index);

/* A cmocka test's body: runs cases 0 to count - 1 on the device that `state` names, and on the reference. */
void compare_with_reference(void **state, case_function *run_case, size_t count);
/* The same for cases that round to a few bits, where a value on a boundary may go either way, and move the
 * output far more than a fault would. That is rare, so a case that differs passes if two more draws of it,
 * with `count` and twice that added to its index, both match. */
void compare_draws_with_reference(void **state, case_function *run_case, size_t count);
/* Another: runs each case in one way on that device, and in another on one thread of it, for the same bits.
 */
void compare_with_one_thread(void **state, case_function *threaded_case, case_function *single_case,
                             size_t count);
/* Runs a case in two ways, whose outputs must have the same bits. False, after a report, if they have not. */
bool have_same_bits(nb_device *first_device, case_function *first_case, nb_device *second_device,
                    case_function *second_case, size_t index);

void describe(trial *run, const char *format, ...) __attribute__((format(printf, 2, 3)));
bool is_on_reference(const trial *run);

/* ---- Host memory ---- */

uint32_t random_below(trial *run, uint32_t limit);
/* Zeroed. */
void *host_array(trial *run, uint64_t count, size_t item_bytes);
/* Uniform from `min` to `max`. */
float *host_floats(trial *run, uint64_t count, double min, double max);

/* ---- Device memory, which lasts as long as the trial ---- */

void *upload(trial *run, const void *host, uint64_t bytes);
float *random_floats(trial *run, uint64_t count, double min, double max);
/* Uniform from -1 to 1. */
uint16_t *random_halves(trial *run, uint64_t count);
/* `shape` has no data yet. */
nb_packed random_matrix(trial *run, nb_type type, nb_packed shape);
/* About how large the weights of such a matrix are. */
double weight_deviation(nb_type type);
/* A spare row follows it, which no operation may change. */
void *new_output(trial *run, output wanted);

void run_ops(trial *run, const nb_op *ops, size_t count, const nb_step *step);

/* ---- Weight types: all that the library has, so that a new one is tested without being listed ---- */

size_t weight_type_count(void);
nb_type weight_type(size_t index);

#endif
