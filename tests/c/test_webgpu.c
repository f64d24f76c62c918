/* What is particular to WebGPU: missing features, the limits of bindings and dispatches, copies that are not
 * whole words, and failures inside wgpu. */
#include "backend/device.h"
#include "backend/webgpu/gpu.h"
#include "devices.h"
#include "harness.h"

#include <dlfcn.h>

static void each_kernel_matches(void **state) {
    static const kernel_case cases[] = {
        {PRODUCT, NB_Q4_K, 211, 576, .count = 3, .input_type = NB_F16, .output_type = NB_F16,
         .trimmed = true},
        {PRODUCT, NB_Q4_K, 211, 96, .count = 70, .unpacked = true, .row_slack = 7},
        {ROUTED, NB_MXFP4, 77, 288, 5, 19, 3, .scales_apart = true, .weighted = true, .input_per_slot = true},
        {EXPAND, NB_MXFP4, 131, 288, 2, .output_type = NB_F16, .scales_apart = true},
        {GATHER, .rows = 901, 101, .count = 99, .output_type = NB_F16, .scale_block = 7, .first_column = 34},
        {SELECT, NB_Q4_K, 500, 300, .count = 2, .picks = 37, .softcap = 30},
        {SELECT, NB_F16, 500, 301, .count = 2, .picks = 37, .unpacked = true},
        {SELECT, NB_F16, 500, 301, .count = 2, .picks = 37, .unpacked = true, .transposed = true},
    };
    nb_device *device = open_or_skip(state);
    if (strstr(*state, "no-")) /* the description lists the features in use */
        assert_null(strstr(nb_device_description(device), strstr(*state, "no-") + strlen("no-")));
    for (size_t i = 0; i < 2 * NB_COUNT(cases); i++) {
        case_result result;
        assert_ok(check_case(&cases[i / 2], device, i % 2, &result));
        if (!(result.error <= result.allowed))
            fail_msg("error %g in case %zu", result.error, i / 2);
    }
    nb_device_close(device);
}

/* Qwen3 0.6B's, in Q8_0: 165 MB, and packing it takes over 300,000 workgroups. Each row's codes spell its
 * number, so that the logits are known. */
static void a_real_output_layer(void **state) {
    enum { ROWS = 151936, GROUPS = 32, DIGITS = 3, BASE = 64 };
    nb_device *device = open_or_skip(state);
    nb_block_q8_0(*blocks)[GROUPS] = calloc(ROWS, sizeof *blocks);
    static float hidden[GROUPS * NB_GROUP], logits[ROWS];
    assert_non_null(blocks);
    for (size_t digit = 0, worth = 1; digit < DIGITS; digit++, worth *= BASE) {
        size_t group = digit * (GROUPS - 1) / (DIGITS - 1);
        hidden[group * NB_GROUP + group] = (float)worth;
        for (size_t row = 0; row < ROWS; row++) {
            blocks[row][group].scale[1] = 0x3c; /* 1 */
            blocks[row][group].codes[group] = (int8_t)(row / worth % BASE);
        }
    }
    nb_matrix *matrix;
    nb_weights weights = {sizeof weights, NB_Q8_0, ROWS, NB_COUNT(hidden),
                          .data = nb_host(blocks, ROWS * sizeof *blocks)};
    assert_ok(nb_matrix_create(device, &weights, &matrix));
    free(blocks);
    nb_product product = {sizeof product, 1, nb_host(hidden, sizeof hidden),
                          .output = nb_host(logits, sizeof logits)};
    assert_ok(nb_matmul(matrix, 1, &product));
    for (size_t row = 0; row < ROWS; row++)
        assert_true(logits[row] == (float)row);
    uint32_t ids[] = {ROWS - 1, 0, 123361, 140000};
    nb_selection selection = {sizeof selection,         product.input, 0, 1,
                              nb_host(ids, sizeof ids), NB_COUNT(ids), 0, product.output};
    assert_ok(nb_matrix_selected_logits(matrix, &selection));
    for (size_t i = 0; i < NB_COUNT(ids); i++)
        assert_true(logits[i] == (float)ids[i]);
    nb_matrix_free(matrix);
    nb_device_close(device);
}

static void copies_of_any_bytes(void **state) {
    enum { HALF = 5003 };
    nb_device *device = open_or_skip(state);
    uint8_t expected[2 * HALF] = {0}, host[2 * HALF];
    unsigned short seed[3] = {1};
    nb_memory memory;
    assert_ok(nb_device_allocate(device, sizeof expected, &memory));
    for (int turn = 0; turn < 90; turn++) {
        size_t grain = turn % 3 ? 1 : 4, bytes = nrand48(seed) % (turn % 5 ? HALF - 8 : 7) / grain * grain;
        size_t from = nrand48(seed) % (HALF - bytes) / grain * grain;
        size_t to = (HALF + 1 + nrand48(seed) % (HALF - bytes)) / grain * grain;
        for (size_t i = 0; i < bytes; i++)
            expected[from + i] = expected[to + i] = host[i] = (uint8_t)nrand48(seed);
        nb_memory source = nb_on_device((char *)memory.data + from, bytes);
        assert_ok(nb_device_copy(device, source, nb_host(host, bytes)));
        assert_ok(nb_device_copy(device, nb_on_device((char *)memory.data + to, bytes), source));
        size_t skipped = turn % 4;
        assert_ok(nb_device_copy(device, nb_host(host, sizeof host),
                                 nb_on_device((char *)memory.data + skipped, sizeof host - skipped)));
        assert_memory_equal(host, expected + skipped, sizeof host - skipped);
    }
    nb_device_deallocate(device, memory);
    nb_device_close(device);
}

static void assert_fails(nb_status status, nb_status expected, const char *cause) {
    assert_int_equal(status, expected);
    if (!strstr(nb_error_message(), cause) || strchr(nb_error_message(), '\n'))
        fail_msg("\"%s\" is not one line that says \"%s\"", nb_error_message(), cause);
}

static void refusals_leave_the_device_usable(void **state) {
    nb_device *device = open_or_skip(state), *other;
    static float row[2048];
    nb_matrix *matrix;
    nb_weights weights = {sizeof weights, NB_F32, 1, NB_COUNT(row), .data = nb_host(row, sizeof row)};
    assert_fails(nb_matrix_create(device, &weights, &matrix), NB_ERROR_LIMIT, "for a binding");
    weights.columns = 32;
    weights.data.on_device = true;
    assert_fails(nb_matrix_create(device, &weights, &matrix), NB_ERROR_ARGUMENT,
                 "did not come from this device");
    weights.data.on_device = false;
    assert_ok(nb_matrix_create(device, &weights, &matrix));
    assert_fails(nb_device_open("webgpu:fast", 0, &other), NB_ERROR_ARGUMENT, "\"fast\"");
    assert_fails(nb_device_open("webgpu:99", 0, &other), NB_ERROR_DEVICE, "the last adapter");
    nb_matrix_free(matrix);
    nb_device_close(device);
}

/* Leaves a copy waiting to be submitted. */
static nb_memory start_work(nb_device *device) {
    nb_memory memory;
    assert_ok(nb_device_allocate(device, 8, &memory));
    assert_ok(nb_device_copy(device, nb_on_device((char *)memory.data + 4, 4), nb_on_device(memory.data, 4)));
    return memory;
}

static void assert_stays_failed(nb_device *device, nb_memory memory, const char *cause) {
    uint64_t value = 0;
    assert_fails(nb_device_copy(device, nb_host(&value, sizeof value), memory), NB_ERROR_DEVICE, cause);
    assert_fails(nb_device_copy(device, memory, nb_host(&value, sizeof value)), NB_ERROR_DEVICE, cause);
    assert_fails(nb_device_wait(device), NB_ERROR_DEVICE, cause);
    nb_device_deallocate(device, memory);
    assert_fails(nb_device_allocate(device, 8, &memory), NB_ERROR_DEVICE, cause);
    nb_device_close(device);
}

static void a_shader_that_does_not_compile(void **state) {
    nb_device *device = open_or_skip(state);
    nb_memory memory = start_work(device);
    nb_webgpu_launch launch = {{"fn run(group: u32) { nonsense(); }"}, .workgroups = 1, .arrays = {{"data"}}};
    assert_fails(nb_webgpu_dispatch(device->state, &launch), NB_ERROR_DEVICE, "nonsense");
    assert_stays_failed(device, memory, "nonsense");
}

static void a_command_that_is_not_valid(void **state) {
    nb_device *device = open_or_skip(state);
    nb_memory memory = start_work(device);
    nb_webgpu *gpu = device->state;
    WGPUCommandEncoder encoder = nb_wgpu.DeviceCreateCommandEncoder(gpu->device, NULL);
    nb_wgpu.CommandEncoderCopyBufferToBuffer(encoder, gpu->lent.buffer, 0, gpu->lent.buffer, 0, 4);
    assert_fails(nb_webgpu_submit(gpu, nb_webgpu_finish(encoder)), NB_ERROR_DEVICE, "Validation");
    assert_stays_failed(device, memory, "Validation");
}

static void a_lost_device(void **state) {
    nb_device *device = open_or_skip(state);
    nb_memory memory = start_work(device);
    Dl_info library;
    assert_true(dladdr((void *)nb_wgpu.DeviceRelease, &library));
    WGPUProcDeviceDestroy destroy =
        (WGPUProcDeviceDestroy)dlsym(dlopen(library.dli_fname, RTLD_NOW), "wgpuDeviceDestroy");
    destroy(((nb_webgpu *)device->state)->device);
    assert_stays_failed(device, memory, "lost");
}

int main(void) {
    const struct CMUnitTest tests[] = {
        ON_DEVICE(each_kernel_matches, "webgpu:no-f16"),
        ON_DEVICE(each_kernel_matches, "webgpu:no-subgroups"),
        ON_DEVICE(each_kernel_matches, "webgpu:binding=16384,groups=37"),
        ON_DEVICE(a_real_output_layer, "webgpu:binding=134217728,groups=65535"),
        ON_DEVICE(copies_of_any_bytes, "webgpu:binding=4096"),
        ON_DEVICE(refusals_leave_the_device_usable, "webgpu:binding=16384"),
        ON_DEVICE(a_shader_that_does_not_compile, "webgpu"),
        ON_DEVICE(a_command_that_is_not_valid, "webgpu"),
        ON_DEVICE(a_lost_device, "webgpu"),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
