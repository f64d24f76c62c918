/* What the WebGPU back end learns of its card from Vulkan, and what its buffers cost there. */
#include "backend/device.h"
#include "backend/matrix.h"
#include "backend/webgpu/gpu.h"
#include "base/cgroup.h"
#include "devices.h"

enum { MIB = 1 << 20 };

static void vulkan_knows_the_adapter(void **state) {
    nb_device *device = open_or_skip(state);
    nb_webgpu *gpu = device->state;
    uint8_t uuid[NB_UUID_BYTES];
    assert_true(nb_vulkan_uuid(&gpu->card, uuid));
    if (strstr(gpu->card.name, "llvmpipe"))
        assert_memory_equal(uuid, "mesa", 4);

    gpu->is_software = gpu->is_integrated = false; /* so that the heap counts, as a card's does */
    nb_free_memory memory;
    assert_ok(nb_device_free_memory(device, &memory));
    assert_false(memory.is_hosts);
    assert_in_range(memory.bytes, 64 * MIB, (uint64_t)1 << 46);
    nb_memory taken;
    assert_ok(nb_device_allocate(device, 64 * (uint64_t)MIB, &taken));
    if (strstr(gpu->card.name, "llvmpipe") &&
        nb_vulkan_free_bytes(&gpu->card, UINT64_MAX) == 0) { /* no budget */
        nb_free_memory after;
        assert_ok(nb_device_free_memory(device, &after));
        assert_int_equal(memory.bytes - after.bytes, taken.bytes);
    }
    nb_device_deallocate(device, taken);

    gpu->card.earlier_twins = 1000;
    assert_ok(nb_device_free_memory(device, &memory));
    assert_int_equal(memory.bytes, UINT64_MAX);
    nb_device_close(device);
}

static uint64_t mapped_bytes(void) {
    int64_t kibibytes[2] = {0};
    nb_read_file_numbers("/proc/self", "status", "VmSize:", kibibytes);
    return (uint64_t)kibibytes[0] * 1024;
}

/* A software adapter's memory is the process's, so the kernel can count it. Untouched, it costs nothing. */
static void buffers_cost_what_is_said(void **state) {
    enum { COUNT = 16 };
    nb_device *device = open_or_skip(state);
    static const uint64_t sizes[] = {9 * (uint64_t)MIB, 33 * (uint64_t)MIB};
    for (size_t i = 0; ((nb_webgpu *)device->state)->is_software && i < NB_COUNT(sizes); i++) {
        nb_memory buffers[COUNT];
        uint64_t before = mapped_bytes(), said = COUNT * nb_webgpu_buffer_cost(sizes[i]);
        for (size_t j = 0; j < COUNT; j++)
            assert_ok(nb_device_allocate(device, sizes[i], &buffers[j]));
        assert_in_range(mapped_bytes() - before, said * 9 / 10, said * 11 / 10);
        for (size_t j = 0; j < COUNT; j++)
            nb_device_deallocate(device, buffers[j]);
        assert_ok(nb_device_wait(device));
    }
    nb_device_close(device);
}

static void a_matrix_takes_what_is_said(void **state) {
    enum { ROWS = 411, COLUMNS = 256 };
    static const nb_type types[] = {NB_Q4_K, NB_IQ2_S, NB_F16};
    static const uint16_t zeros[ROWS * COLUMNS];
    nb_device *device = open_or_skip(state);
    nb_matrix *matrices[NB_COUNT(types)];
    for (size_t i = 0; i < NB_COUNT(types); i++) {
        nb_weights weights = {sizeof weights, types[i], ROWS, COLUMNS, .data = nb_host(zeros, sizeof zeros)};
        uint64_t before = nb_webgpu_allocated_bytes(device->state);
        assert_ok(nb_matrix_create(device, &weights, &matrices[i]));
        assert_int_equal(nb_device_matrix_bytes(device, &matrices[i]->packed),
                         nb_webgpu_allocated_bytes(device->state) - before + NB_WEBGPU_MATRIX_BYTES);
    }
    for (size_t i = 0; i < NB_COUNT(types); i++)
        nb_matrix_free(matrices[i]);
    nb_device_close(device);
}

/* The layers of a 1B at 4 bits, none of whose matrices is near a power of two. Returns their pieces' bytes.
 */
static uint64_t reserve_layers(nb_device *device, size_t count, nb_memory *block) {
    static const uint32_t rows[] = {2048, 512, 512, 2048, 8192, 8192, 8192};
    nb_packed matrix = {.layout = nb_facts(NB_Q4_K).layout, .experts = 1, .columns = 2048};
    count *= NB_COUNT(rows);
    uint64_t bytes = 0;
    for (size_t i = 0; i < count; i++) {
        matrix.rows = rows[i % NB_COUNT(rows)];
        bytes += nb_device_piece_bytes(device, &matrix);
    }
    assert_ok(nb_device_allocate(device, count * NB_WEBGPU_MATRIX_BYTES, block));
    for (uint64_t i = 0, left = bytes; i < count; i++) {
        matrix.rows = rows[i % NB_COUNT(rows)];
        matrix.data = (char *)block->data + i * NB_WEBGPU_MATRIX_BYTES;
        assert_ok(nb_device_reserve(device, &matrix, left));
        left -= nb_device_piece_bytes(device, &matrix);
    }
    for (size_t i = 0; i < count; i++) { /* which makes the buffers, as packing would */
        const char *data = (char *)block->data + i * NB_WEBGPU_MATRIX_BYTES;
        const nb_webgpu_piece *piece = nb_webgpu_next_piece(device->state, data, NULL);
        assert_null(nb_webgpu_next_piece(device->state, data, piece));
        assert_ok(nb_webgpu_locate(device->state, piece->data, piece->bytes, &(nb_webgpu_place){0}));
    }
    return bytes;
}

/* The counts give one slab, one that takes in a small remainder, and two. */
static void a_models_matrices_waste_nothing(void **state) {
    static const size_t layer_counts[] = {2, 16, 20};
    nb_device *device = open_or_skip(state);
    nb_webgpu *gpu = device->state;
    for (size_t i = 0; i < NB_COUNT(layer_counts); i++) {
        uint64_t counted = nb_webgpu_allocated_bytes(gpu), mapped = mapped_bytes();
        nb_memory block;
        uint64_t bytes = reserve_layers(device, layer_counts[i], &block);
        assert_int_equal(nb_device_pieces_cost(device, bytes), bytes);
        assert_int_equal(nb_webgpu_allocated_bytes(gpu) - counted,
                         bytes + nb_webgpu_buffer_cost(block.bytes));
        if (gpu->is_software)
            assert_in_range(mapped_bytes() - mapped, bytes * 99 / 100, bytes * 101 / 100);
        nb_device_deallocate(device, block);
        assert_ok(nb_device_wait(device));
        assert_int_equal(nb_webgpu_allocated_bytes(gpu), counted);
    }
    nb_device_close(device);
}

static nb_wgpu_functions real;

static WGPUStatus get_info_as_nvidias(WGPUAdapter adapter, WGPUAdapterInfo *info) {
    WGPUStatus status = real.AdapterGetInfo(adapter, info);
    info->vendorID = NB_NVIDIA_VENDOR;
    return status;
}

static nb_status try_to_open(const char *name) {
    nb_device *device;
    nb_status status = nb_device_open(name, 0, &device);
    nb_device_close(device);
    return status;
}

static void a_hidden_card_is_left_alone(void **state) {
    nb_device_close(open_or_skip(state));
    real = nb_wgpu;
    nb_wgpu.AdapterGetInfo = get_info_as_nvidias;
    unsetenv("CUDA_VISIBLE_DEVICES");
    assert_ok(try_to_open("webgpu:visible"));
    setenv("CUDA_VISIBLE_DEVICES", "", 1);
    assert_int_equal(try_to_open("webgpu:visible"), NB_ERROR_DEVICE);
    assert_non_null(strstr(nb_error_message(), "CUDA_VISIBLE_DEVICES"));
    assert_ok(try_to_open("webgpu"));
    nb_wgpu = real;
}

int main(void) {
    const struct CMUnitTest tests[] = {
        ON_DEVICE(vulkan_knows_the_adapter, "webgpu"),
        ON_DEVICE(buffers_cost_what_is_said, "webgpu"),
        ON_DEVICE(a_matrix_takes_what_is_said, "webgpu"),
        ON_DEVICE(a_matrix_takes_what_is_said, "webgpu:binding=16384"),
        ON_DEVICE(a_models_matrices_waste_nothing, "webgpu"),
        ON_DEVICE(a_models_matrices_waste_nothing, "webgpu:buffer=134217728"),
        ON_DEVICE(a_hidden_card_is_left_alone, "webgpu"),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
