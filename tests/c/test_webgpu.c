/* What is particular to WebGPU: missing features, the limits of bindings and dispatches, copies that are not
 * whole words, and failures inside wgpu. */
#include "backend/matrix.h"
#include "backend/webgpu/gpu.h"
#include "devices.h"
#include "harness.h"

#include <dlfcn.h>
#include <stdio.h>
#include <sys/resource.h>
#include <unistd.h>

/* Some tests put functions of their own in nb_wgpu. */
static nb_wgpu_functions real;

static int restore_functions(void **state) {
    (void)state;
    if (real.GetVersion)
        nb_wgpu = real;
    return 0;
}

static void assert_kernels_match(nb_device *device) {
    static const kernel_case cases[] = {
        {PRODUCT, NB_Q4_K, 211, 576, .count = 3, .input_type = NB_F16, .output_type = NB_F16,
         .trimmed = true},
        {PRODUCT, NB_Q4_K, 211, 96, .count = 70, .unpacked = true, .row_slack = 7},
        {PRODUCT, NB_IQ2_S, 411, 512, .count = 3}, /* each piece has its own grid */
        {ROUTED, NB_MXFP4, 77, 288, 5, 19, 3, .scales_apart = true, .weighted = true, .input_per_slot = true},
        {EXPAND, NB_MXFP4, 131, 288, 2, .output_type = NB_F16, .scales_apart = true},
        {GATHER, .rows = 901, 101, .count = 99, .output_type = NB_F16, .scale_block = 7, .first_column = 34},
        {GATHER, .rows = 901, 1073, .count = 99, .output_type = NB_F16, .scale_block = 7, .first_column = 33},
        {GATHER, .rows = 901, 96, .count = 99},
        {SELECT, NB_F16, 500, 320, .count = 2, .picks = 37, .unpacked = true, .softcap = 30},
        {SELECT, NB_Q4_K, 500, 300, .count = 2, .picks = 37, .softcap = 30},
        {SELECT, NB_F16, 500, 301, .count = 2, .picks = 37, .unpacked = true},
        {SELECT, NB_F16, 500, 301, .count = 2, .picks = 37, .unpacked = true, .transposed = true},
    };
    for (size_t i = 0; i < 2 * NB_COUNT(cases); i++) {
        case_result result;
        assert_ok(check_case(&cases[i / 2], device, i % 2, &result));
        if (!(result.error <= result.allowed))
            fail_msg("error %g in case %zu", result.error, i / 2);
    }
}

static void each_kernel_matches(void **state) {
    nb_device *device = open_or_skip(state);
    if (strstr(*state, "no-")) /* the description lists the features in use */
        assert_null(strstr(nb_device_description(device), strstr(*state, "no-") + strlen("no-")));
    assert_kernels_match(device);
    nb_device_close(device);
}

/* Each finite f16 is the scale of a 1, and so must come back as it went. */
static void assert_every_half_survives(nb_device *device) {
    enum { FINITE = 0x7c00, COUNT = 2 * FINITE };
    static uint16_t halves[COUNT], output[COUNT];
    static uint8_t ones[COUNT / 2];
    memset(ones, 0x11, sizeof ones);
    for (uint32_t i = 0; i < COUNT; i++)
        halves[i] = (uint16_t)(i % FINITE | i / FINITE << 15);
    uint32_t id = 0;
    nb_int4_table table = {sizeof table,
                           .rows = 1,
                           .width = COUNT,
                           .data = nb_host(ones, sizeof ones),
                           .scales = nb_host(halves, sizeof halves),
                           .scale_type = NB_F16,
                           .scale_block = 1};
    nb_gather gather = {sizeof gather,    .ids = nb_host(&id, sizeof id),           .count = 1,
                        .columns = COUNT, .output = nb_host(output, sizeof output), .output_type = NB_F16};
    assert_ok(nb_int4_gather(device, &table, &gather));
    assert_memory_equal(output, halves, sizeof halves);
}

static void every_half_survives(void **state) {
    nb_device *device = open_or_skip(state);
    if (strstr(*state, "slow-unpack"))
        assert_non_null(strstr(nb_device_description(device), "slow-unpack"));
    assert_every_half_survives(device);
    nb_device_close(device);
}

/* A shader's own function hides the built-in one of the same name. */
static WGPUShaderModule create_flushing_shader(WGPUDevice device, const WGPUShaderModuleDescriptor *given) {
    WGPUShaderSourceWGSL source = *(const WGPUShaderSourceWGSL *)given->nextInChain;
    static char text[1 << 16];
    snprintf(text, sizeof text,
             "%.*s fn unpack2x16float(word: u32) -> vec2f {"
             "  let h = vec2u(word, word >> 16u);"
             "  let normal = bitcast<vec2f>(((h & vec2u(0x7fffu)) << vec2u(13u)) + (112u << 23u));"
             "  let flushed = select(normal, vec2f(), (h & vec2u(0x7c00u)) == vec2u());"
             "  return select(-flushed, flushed, (h & vec2u(0x8000u)) == vec2u()); }",
             (int)source.code.length, source.code.data);
    source.code = (WGPUStringView){text, WGPU_STRLEN};
    return real.DeviceCreateShaderModule(device, &(WGPUShaderModuleDescriptor){.nextInChain = &source.chain});
}

static void an_adapter_that_flushes_subnormals(void **state) {
    nb_device *device = open_or_skip(state);
    if (strstr(nb_device_description(device), "llvmpipe")) /* which is known to keep them */
        assert_null(strstr(nb_device_description(device), "slow-unpack"));
    nb_device_close(device);
    real = nb_wgpu;
    nb_wgpu.DeviceCreateShaderModule = create_flushing_shader;
    device = open_or_skip(state);
    assert_non_null(strstr(nb_device_description(device), "slow-unpack"));
    assert_null(strstr(nb_device_description(device), "f16"));
    assert_kernels_match(device);
    assert_every_half_survives(device);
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
    static _Alignas(16) float row[2048];
    nb_matrix *matrix;
    nb_weights weights = {sizeof weights, NB_F32, 1, NB_COUNT(row), .data = nb_host(row, sizeof row)};
    assert_fails(nb_matrix_create(device, &weights, &matrix), NB_ERROR_LIMIT, "for a binding");
    weights.columns = 32;
    weights.data.on_device = true;
    assert_fails(nb_matrix_create(device, &weights, &matrix), NB_ERROR_ARGUMENT,
                 "did not come from this device");
    weights.type = NB_F16; /* which selected logits read in place */
    uint32_t id = 0;
    float logit;
    nb_selection selection = {sizeof selection,  nb_host(row, sizeof row),
                              .hidden_count = 1, .ids = nb_host(&id, sizeof id),
                              .id_count = 1,     .output = nb_host(&logit, sizeof logit)};
    assert_fails(nb_selected_logits(device, &weights, &selection), NB_ERROR_ARGUMENT, "this device");
    weights.data.on_device = false;
    assert_ok(nb_matrix_create(device, &weights, &matrix));
    assert_fails(nb_device_open("webgpu:fast", 0, &other), NB_ERROR_ARGUMENT, "\"fast\"");
    assert_fails(nb_device_open("webgpu:99", 0, &other), NB_ERROR_DEVICE, "the last adapter");
    nb_memory memory;
    assert_fails(nb_device_allocate(device, ((nb_webgpu *)device->state)->buffer_limit + 1, &memory),
                 NB_ERROR_MEMORY, "for a buffer");
    assert_ok(nb_device_wait(device));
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

static void assert_stays_failed(nb_device *device, nb_memory memory, nb_status status, const char *cause) {
    uint64_t value = 0;
    nb_memory start = nb_on_device(memory.data, sizeof value);
    assert_fails(nb_device_copy(device, nb_host(&value, sizeof value), start), status, cause);
    assert_fails(nb_device_copy(device, start, nb_host(&value, sizeof value)), status, cause);
    assert_fails(nb_device_wait(device), status, cause);
    nb_device_deallocate(device, memory);
    assert_fails(nb_device_allocate(device, 8, &memory), status, cause);
    nb_device_close(device);
}

static void a_shader_that_does_not_compile(void **state) {
    nb_device *device = open_or_skip(state);
    nb_memory memory = start_work(device);
    nb_webgpu_launch launch = {
        {"fn run(group: u32) { nonsense(); }"}, .workgroups = 1, .arrays = {{.name = "data"}}};
    assert_fails(nb_webgpu_dispatch(device->state, &launch), NB_ERROR_DEVICE, "nonsense");
    assert_stays_failed(device, memory, NB_ERROR_DEVICE, "nonsense");
}

static void a_command_that_is_not_valid(void **state) {
    nb_device *device = open_or_skip(state);
    nb_memory memory = start_work(device);
    nb_webgpu *gpu = device->state;
    WGPUCommandEncoder encoder = nb_wgpu.DeviceCreateCommandEncoder(gpu->device, NULL);
    nb_wgpu.CommandEncoderCopyBufferToBuffer(encoder, gpu->lent.buffer, 0, gpu->lent.buffer, 0, 4);
    assert_fails(nb_webgpu_submit(gpu, nb_webgpu_finish(encoder)), NB_ERROR_DEVICE, "Validation");
    assert_stays_failed(device, memory, NB_ERROR_DEVICE, "Validation");
}

static WGPUDevice doomed;
static int moments_left; /* negative once it is lost */

static void pass_a_moment(void) {
    if (moments_left-- != 0)
        return;
    Dl_info found;
    assert_true(dladdr((void *)real.DeviceRelease, &found));
    ((WGPUProcDeviceDestroy)dlsym(dlopen(found.dli_fname, RTLD_NOW), "wgpuDeviceDestroy"))(doomed);
}

static WGPUCommandBuffer finish_and_pass(WGPUCommandEncoder encoder,
                                         const WGPUCommandBufferDescriptor *given) {
    WGPUCommandBuffer commands = real.CommandEncoderFinish(encoder, given);
    pass_a_moment();
    return commands;
}

static void submit_and_pass(WGPUQueue queue, size_t count, const WGPUCommandBuffer *commands) {
    real.QueueSubmit(queue, count, commands);
    pass_a_moment();
}

static WGPUFuture map_and_pass(WGPUBuffer buffer, WGPUMapMode mode, size_t offset, size_t size,
                               WGPUBufferMapCallbackInfo callback) {
    WGPUFuture future = real.BufferMapAsync(buffer, mode, offset, size, callback);
    pass_a_moment();
    return future;
}

/* A destroyed device can still be polled and released, but with one that its driver has lost both abort. */
static WGPUBool poll_and_pass(WGPUDevice device, WGPUBool wait, const WGPUSubmissionIndex *index) {
    assert_true(moments_left >= 0);
    WGPUBool idle = real.DevicePoll(device, wait, index);
    pass_a_moment();
    return idle;
}

static void release_unless_lost(WGPUDevice device) {
    assert_true(moments_left >= 0);
    real.DeviceRelease(device);
}

static void a_device_lost_at_each_moment_of_a_read(void **state) {
    enum { MOMENTS = 6 };
    for (int moment = 0; moment <= MOMENTS; moment++) {
        nb_device *device = open_or_skip(state);
        nb_memory memory = start_work(device);
        real = nb_wgpu;
        nb_wgpu.CommandEncoderFinish = finish_and_pass;
        nb_wgpu.QueueSubmit = submit_and_pass;
        nb_wgpu.BufferMapAsync = map_and_pass;
        nb_wgpu.DevicePoll = poll_and_pass;
        nb_wgpu.DeviceRelease = release_unless_lost;
        doomed = ((nb_webgpu *)device->state)->device;
        moments_left = moment;
        pass_a_moment();
        uint64_t value;
        nb_status status = nb_device_copy(device, nb_host(&value, sizeof value), memory);
        if (moment < MOMENTS) {
            assert_fails(status, NB_ERROR_DEVICE, "was lost");
            assert_stays_failed(device, memory, NB_ERROR_DEVICE, "was lost");
        } else { /* after the read, so that closing is the first to know */
            assert_ok(status);
            pass_a_moment();
            nb_device_close(device);
        }
        nb_wgpu = real;
        nb_wgpu.DeviceRelease(doomed);
    }
}

/* Returns the limit that it replaces. */
static struct rlimit leave_little_address_space(void) {
    char pages[32] = "";
    FILE *file = fopen("/proc/self/statm", "r");
    assert_true(file && fgets(pages, sizeof pages, file) && fclose(file) == 0);
    struct rlimit old;
    assert_int_equal(getrlimit(RLIMIT_AS, &old), 0);
    rlim_t used = strtoull(pages, NULL, 10) * (rlim_t)getpagesize();
    assert_int_equal(setrlimit(RLIMIT_AS, &(struct rlimit){used + (16 << 20), old.rlim_max}), 0);
    return old;
}

/* A software adapter's memory is the process's own. */
static void memory_that_really_runs_out(void **state) {
    enum { BYTES = 512 << 20 };
#ifdef __SANITIZE_ADDRESS__
    skip(); /* its malloc aborts when it fails */
#endif
    nb_device *device = open_or_skip(state);
    if (!((nb_webgpu *)device->state)->is_software) {
        nb_device_close(device);
        skip();
    }
    nb_memory memory, host = nb_host(calloc(1, BYTES), BYTES);
    struct rlimit old = leave_little_address_space();
    nb_status status = nb_device_allocate(device, BYTES, &memory);
    setrlimit(RLIMIT_AS, &old);
    assert_fails(status, NB_ERROR_MEMORY, "no room for 536870912 more bytes");
    assert_every_half_survives(device);

    assert_ok(nb_device_allocate(device, BYTES, &memory));
    leave_little_address_space();
    status = nb_device_copy(device, memory, host); /* which has nowhere to stage them */
    setrlimit(RLIMIT_AS, &old);
    free(host.data);
    assert_fails(status, NB_ERROR_MEMORY, "ran out of memory");
    assert_stays_failed(device, memory, NB_ERROR_MEMORY, "ran out of memory");
}

static void packed_weights_are_little_larger(void **state) {
#define TYPE(name, ...) NB_##name,
    static const nb_type types[] = {NB_FOR_QUANTIZED_TYPES(TYPE)};
#undef TYPE
    enum { SIDE = 1024 };
    static uint8_t zeros[SIDE * SIDE * 2];
    nb_device *device = open_or_skip(state);
    for (size_t i = 0; i < NB_COUNT(types); i++) {
        uint64_t stored = SIDE * nb_row_bytes(types[i], SIDE);
        nb_weights weights = {sizeof weights, types[i], SIDE, SIDE, .data = nb_host(zeros, stored)};
        nb_matrix *matrix;
        assert_ok(nb_matrix_create(device, &weights, &matrix));
        uint64_t packed = nb_webgpu_next_piece(device->state, matrix->packed.data, NULL)->bytes;
        assert_in_range(packed, stored, stored * (nb_has_grid(matrix->packed.layout) ? 12 : 11) / 10);
        nb_matrix_free(matrix);
    }
    nb_device_close(device);
}

#define WITH_OTHER_FUNCTIONS(test)                                                                           \
    { #test, test, NULL, restore_functions, "webgpu" }

int main(void) {
    const struct CMUnitTest tests[] = {
        ON_DEVICE(each_kernel_matches, "webgpu:no-f16"),
        ON_DEVICE(each_kernel_matches, "webgpu:no-subgroups"),
        ON_DEVICE(each_kernel_matches, "webgpu:binding=16384,groups=37"),
        ON_DEVICE(packed_weights_are_little_larger, "webgpu"),
        ON_DEVICE(every_half_survives, "webgpu"),
        ON_DEVICE(every_half_survives, "webgpu:slow-unpack"),
        WITH_OTHER_FUNCTIONS(an_adapter_that_flushes_subnormals),
        ON_DEVICE(a_real_output_layer, "webgpu:binding=134217728,groups=65535"),
        ON_DEVICE(copies_of_any_bytes, "webgpu:binding=4096"),
        ON_DEVICE(refusals_leave_the_device_usable, "webgpu:binding=16384"),
        ON_DEVICE(a_shader_that_does_not_compile, "webgpu"),
        ON_DEVICE(a_command_that_is_not_valid, "webgpu"),
        WITH_OTHER_FUNCTIONS(a_device_lost_at_each_moment_of_a_read),
        ON_DEVICE(memory_that_really_runs_out, "webgpu"),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
