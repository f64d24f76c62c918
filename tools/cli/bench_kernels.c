/* `bench --kernels`: the harness on the shapes of real models, with random weights. */
#include "bench.h"
#include "harness.h"

#include <stdio.h>
#include <string.h>

#define Q4K(n, k, m, ...)                                                                                    \
    { PRODUCT, NB_Q4_K, n, k, .count = m, .input_type = NB_F16, .output_type = NB_F16, __VA_ARGS__ }

static const struct {
    const char *name;
    kernel_case shape;
} cases[] = {
    {"q4k 128256x4096, 1 input", Q4K(128256, 4096, 1, .eight_bit = true)},
    {"q4k 128256x4096, 1 input", Q4K(128256, 4096, 1, .eight_bit = false)},
    {"q4k 262144x1536, 1 input", Q4K(262144, 1536, 1, .eight_bit = true)},
    {"q4k 14336x4096, 1 input", Q4K(14336, 4096, 1, .eight_bit = true)},
    {"q4k 14336x4096, 8 inputs", Q4K(14336, 4096, 8, .eight_bit = true)},
    {"q4k 14336x4096, 16 inputs", Q4K(14336, 4096, 16, .eight_bit = true)},
    {"q6k 128256x4096, 1 input", {PRODUCT, NB_Q6_K, 128256, 4096, .count = 1, .eight_bit = true}},
    {"q3k 128256x4096, 1 input", {PRODUCT, NB_Q3_K, 128256, 4096, .count = 1, .eight_bit = true}},
    {"iq4xs 128256x4096, 1 input", {PRODUCT, NB_IQ4_XS, 128256, 4096, .count = 1, .eight_bit = true}},
    {"q2k 128256x4096, 1 input", {PRODUCT, NB_Q2_K, 128256, 4096, .count = 1, .eight_bit = true}},
    {"iq3s 128256x4096, 1 input", {PRODUCT, NB_IQ3_S, 128256, 4096, .count = 1, .eight_bit = true}},
    {"iq2xs 128256x4096, 1 input", {PRODUCT, NB_IQ2_XS, 128256, 4096, .count = 1, .eight_bit = true}},
    {"q4z128 128256x4096, 1 input", {PRODUCT, NB_Q4_Z128, 128256, 4096, .count = 1, .eight_bit = true}},
    {"mxfp4 routed 4x5760x2880, 1 input", {ROUTED, NB_MXFP4, 5760, 2880, 4, 1, 4, .eight_bit = true}},
    {"mxfp4 expand 5760x2880 to f32", {EXPAND, NB_MXFP4, 5760, 2880, .scales_apart = true}},
    {"int4 gather 2048x3840 to f16", {GATHER, .rows = 262144, 3840, .count = 2048, .output_type = NB_F16}},
    {"int4 gather 32768x3840 to f16", {GATHER, .rows = 262144, 3840, .count = 32768, .output_type = NB_F16}},
    {"selected logits 2 of f16 32000x4096",
     {SELECT, NB_F16, 32000, 4096, .count = 1, .picks = 2, .unpacked = true}},
    {"selected logits 2 of packed q4k 32000x4096", {SELECT, NB_Q4_K, 32000, 4096, .count = 1, .picks = 2}},
};

static bool bench_case(nb_device *device, const char *name, const kernel_case *shape, double read,
                       double copy, yyjson_mut_doc *json) {
    case_result result;
    nb_status status = time_case(shape, device, &result);
    if (status == NB_ERROR_MEMORY)
        return fail("%s: out of memory", name);
    if (!check(status))
        return false;
    if (!(result.error <= result.allowed))
        return fail("%s: the result is %.2g from the reference's, and %.2g is allowed", name, result.error,
                    result.allowed);
    bool writes = shape->kernel == EXPAND || shape->kernel == GATHER;
    double rate = (double)case_traffic(shape) / result.seconds, share = rate / (writes ? copy : read);
    if (common.json) {
        yyjson_mut_val *results = yyjson_mut_obj_get(yyjson_mut_doc_get_root(json), "kernels");
        yyjson_mut_val *entry = yyjson_mut_arr_add_obj(json, results);
        yyjson_mut_obj_add_strcpy(json, entry, "name", name);
        yyjson_mut_obj_add_real(json, entry, "microseconds", result.seconds * 1e6);
        yyjson_mut_obj_add_real(json, entry, "gb_per_s", rate / 1e9);
        yyjson_mut_obj_add_real(json, entry, "share", share);
        yyjson_mut_obj_add_str(json, entry, "share_of", writes ? "copy" : "read");
        yyjson_mut_obj_add_real(json, entry, "error", result.error);
        return true;
    }
    printf("%-44s %10.1f %8.1f %5.0f%% of %s %9.1e\n", name, result.seconds * 1e6, rate / 1e9, share * 100,
           writes ? "copy" : "read", result.error);
    return flush_output();
}

static bool bench_cases(nb_device *device, const char *filter, yyjson_mut_doc *json) {
    double read, copy;
    if (!check(nb_device_bandwidth(device, &read, &copy)))
        return false;
    yyjson_mut_val *root = yyjson_mut_doc_get_root(json);
    yyjson_mut_obj_add_strcpy(json, root, "device", nb_device_description(device));
    yyjson_mut_obj_add_real(json, root, "read_gb_per_s", read / 1e9);
    yyjson_mut_obj_add_real(json, root, "copy_gb_per_s", copy / 1e9);
    yyjson_mut_obj_add_arr(json, root, "kernels");
    if (!common.json)
        printf("%s, random weights. Read: %.1f GB/s. Copy: %.1f GB/s.\n%-44s %10s %8s %14s %9s\n",
               nb_device_description(device), read / 1e9, copy / 1e9, "kernel", "us", "GB/s", "share",
               "error");
    size_t matches = 0;
    for (size_t i = 0; i < sizeof cases / sizeof *cases; i++) {
        kernel_case shape = cases[i].shape;
        shape.eight_bit &= !nb_device_is_gpu(device); /* a GPU has one path, so twins would time it twice */
        bool repeats = i > 0 && nb_device_is_gpu(device) && strcmp(cases[i].name, cases[i - 1].name) == 0;
        const char *path = shape.eight_bit ? ", 8-bit" : ", 16-bit";
        char name[64];
        snprintf(name, sizeof name, "%s%s", cases[i].name,
                 shape.kernel == PRODUCT || shape.kernel == ROUTED ? path : "");
        if (repeats || (filter && !strstr(name, filter)))
            continue;
        matches++;
        if (!bench_case(device, name, &shape, read, copy, json))
            return false;
    }
    return matches || fail("no kernel's name holds \"%s\"", filter);
}

bool bench_kernels(const char *filter) {
    nb_device *device;
    if (!check(nb_device_open(common.device, common.threads, &device)))
        return false;
    yyjson_mut_doc *json = new_json();
    bool done = bench_cases(device, filter, json);
    nb_device_close(device);
    if (done && common.json)
        return print_json(json);
    yyjson_mut_doc_free(json);
    return done;
}
