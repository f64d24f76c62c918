/* What a device tells of the machine, and why "auto" took no better one. */
#include "backend/choice.h"
#include "backend/gpu_signs.h"
#include "devices.h"
#include "tree.h"

enum { MIB = 1 << 20 };

static const tree_entry machines[] = {
    {"driver/dev/nvidia3", ""},
    {"wsl/usr/lib/wsl/lib/libcuda.so.1", ""},
    {"fresh/sys/bus/pci/devices/0000:00:1e.0/vendor", "0x10de\n"},
    {"fresh/sys/bus/pci/devices/0000:00:1e.0/class", "0x030200\n"},
    {"radeon/dev/dri/renderD128", ""},
    {"radeon/sys/class/drm/renderD128/device/vendor", "0x1002\n"},
    {"laptop/dev/dri/renderD128", ""},
    {"laptop/dev/dri/renderD129", ""},
    {"laptop/sys/class/drm/renderD128/device/vendor", "0x8086\n"},
    {"laptop/sys/class/drm/renderD129/device/vendor", "0x10de\n"},
    /* It was given none of its host's cards, and has a virtual display and one of NVIDIA's bridges. */
    {"container/dev/nvidiactl", ""},
    {"container/dev/dri/renderD128", ""},
    {"container/sys/class/drm/renderD128/device/vendor", "0x1af4\n"},
    {"container/sys/class/drm/renderD129/device/vendor", "0x1002\n"},
    {"container/sys/bus/pci/devices/0000:01:00.0/vendor", "0x10de\n"},
    {"container/sys/bus/pci/devices/0000:01:00.0/class", "0x030000\n"},
    {"container/sys/bus/pci/devices/0000:01:00.0/driver", ""},
    {"container/sys/bus/pci/devices/0000:02:00.0/vendor", "0x10de\n"},
    {"container/sys/bus/pci/devices/0000:02:00.0/class", "0x068000\n"},
};

static void signs_of_gpus(void **state) {
    (void)state;
    char *root = enter_tree(machines, NB_COUNT(machines));
    unsetenv("CUDA_VISIBLE_DEVICES");
    assert_int_equal(nb_gpu_signs("driver"), NB_SIGN_OF_NVIDIA);
    assert_int_equal(nb_gpu_signs("wsl"), NB_SIGN_OF_NVIDIA);
    assert_int_equal(nb_gpu_signs("fresh"), NB_SIGN_OF_NVIDIA);
    assert_int_equal(nb_gpu_signs("radeon"), NB_SIGN_OF_OTHER_GPU);
    assert_int_equal(nb_gpu_signs("laptop"), NB_SIGN_OF_NVIDIA | NB_SIGN_OF_OTHER_GPU);
    assert_int_equal(nb_gpu_signs("container"), 0);
    setenv("CUDA_VISIBLE_DEVICES", "", 1);
    assert_int_equal(nb_gpu_signs("driver"), 0);
    setenv("CUDA_VISIBLE_DEVICES", "-1", 1);
    assert_int_equal(nb_gpu_signs("laptop"), NB_SIGN_OF_OTHER_GPU);
    unsetenv("CUDA_VISIBLE_DEVICES");
    leave_tree(root);
}

static void assert_passes_over(const char *name, const char *machine, bool cuda, bool webgpu) {
    nb_device device = {0};
    assert_ok(nb_open_backend(&device, name, 1, machine));
    const char *reason = nb_device_passed_over(&device);
    assert_int_equal(strstr(reason, "device cuda is not available: ") != NULL, cuda);
    assert_int_equal(strstr(reason, "device webgpu is not available: ") != NULL, webgpu);
    assert_int_equal(*reason != '\0', cuda || webgpu);
    device.backend->close(device.state);
}

static void auto_explains_only_for_gpus_that_are_there(void **state) {
    *state = "auto";
    nb_device *best = open_or_skip(state);
    bool has_gpu = nb_device_is_gpu(best);
    nb_device_close(best);
    if (has_gpu)
        skip();
    char *root = enter_tree(machines, NB_COUNT(machines));
    assert_passes_over("auto", "driver", true, true);
    assert_passes_over("auto", "radeon", false, true);
    assert_passes_over("auto", "container", false, false);
    assert_passes_over("cpu", "driver", false, false);
    leave_tree(root);
}

static void free_memory_can_be_had(void **state) {
    nb_device *device = open_or_skip(state);
    nb_free_memory memory;
    assert_ok(nb_device_free_memory(device, &memory));
    assert_in_range(memory.bytes, 64 * MIB, (uint64_t)1 << 46);
    if (!nb_device_is_gpu(device) || strstr(nb_device_description(device), ", software"))
        assert_true(memory.is_hosts);
    if (memory.is_hosts)
        assert_true(memory.bytes / (uint64_t)sysconf(_SC_PAGESIZE) <= (uint64_t)sysconf(_SC_PHYS_PAGES));
    uint64_t largest = nb_device_max_allocation(device);
    nb_memory refused;
    if (largest < UINT64_MAX)
        assert_int_equal(nb_device_allocate(device, largest + 1, &refused), NB_ERROR_MEMORY);
    nb_device_close(device);
}

static nb_backend counted;
static const nb_backend *real;
static uint64_t allocated;

static nb_status count_allocation(void *state, uint64_t bytes, void **memory) {
    allocated += bytes;
    return real->allocate(state, bytes, memory);
}

static void the_read_rate_keeps_to_its_memory(void **state) {
    nb_device *device = open_or_skip(state);
    real = device->backend;
    counted = *real;
    counted.allocate = count_allocation;
    device->backend = &counted;
    allocated = 0;
    double rate = 0;
    assert_ok(nb_device_read_rate(device, 3 * (uint64_t)MIB, &rate));
    assert_true(rate > 0 && rate < 1e14);
    assert_int_equal(allocated, 2 * MIB);
    assert_int_equal(nb_device_read_rate(device, MIB - 1, &rate), NB_ERROR_ARGUMENT);
    nb_device_close(device);
}

#define ON_EACH_KIND(test) ON_DEVICE(test, "cpu"), ON_DEVICE(test, "cuda"), ON_DEVICE(test, "webgpu")

int main(void) {
    /* Those that change CUDA_VISIBLE_DEVICES come last, once the driver has read it. */
    const struct CMUnitTest tests[] = {
        ON_EACH_KIND(free_memory_can_be_had),
        ON_DEVICE(free_memory_can_be_had, "reference"),
        ON_EACH_KIND(the_read_rate_keeps_to_its_memory),
        cmocka_unit_test(signs_of_gpus),
        cmocka_unit_test(auto_explains_only_for_gpus_that_are_there),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
