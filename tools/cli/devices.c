/* `devices`: finds out what there is by opening it. */
#include "common/common.h"

#include <stdlib.h>
#include <string.h>

enum { MAX_GPUS = 1024 };

typedef struct survey {
    yyjson_mut_doc *json;
    yyjson_mut_val *found;   /* descriptions */
    yyjson_mut_val *memory;  /* of each that was found */
    yyjson_mut_val *missing; /* reasons */
    const char *chosen;
} survey;

static void print_device(const char *description, nb_free_memory memory, bool is_chosen) {
    printf("%s", description);
    if (memory.bytes != UINT64_MAX)
        printf("  %s free%s", format_size(memory.bytes).text, memory.is_hosts ? " on the host" : "");
    printf("%s\n", is_chosen ? "  <- auto" : "");
}

static bool add_device(const survey *devices, const char *name) {
    nb_device *device;
    if (nb_device_open(name, 0, &device) != NB_OK)
        return false;
    const char *description = nb_device_description(device);
    nb_free_memory memory;
    if (nb_device_free_memory(device, &memory) != NB_OK)
        memory.bytes = UINT64_MAX;
    yyjson_mut_doc *json = devices->json;
    yyjson_mut_arr_add_strcpy(json, devices->found, description);
    yyjson_mut_val *entry = yyjson_mut_arr_add_obj(json, devices->memory);
    yyjson_mut_obj_add_val(json, entry, "free_bytes",
                           memory.bytes == UINT64_MAX ? yyjson_mut_null(json)
                                                      : yyjson_mut_uint(json, memory.bytes));
    yyjson_mut_obj_add_bool(json, entry, "is_hosts", memory.is_hosts);
    if (!common.json)
        print_device(description, memory, strcmp(description, devices->chosen) == 0);
    nb_device_close(device);
    return true;
}

static void add_failure(const survey *devices) {
    yyjson_mut_arr_add_strcpy(devices->json, devices->missing, nb_error_message());
}

static bool add_gpu(const survey *devices, const char *kind, unsigned number) {
    char *name = format_text("%s:%u", kind, number);
    bool opened = add_device(devices, name);
    free(name);
    return opened;
}

/* A card that fails may come before one that works. The list ends where the failure is that of no card. */
static void add_gpus(const survey *devices, const char *kind) {
    add_gpu(devices, kind, MAX_GPUS);
    char *past_the_last = format_text("%s", nb_error_message());
    bool ended = false;
    for (unsigned number = 0; number < MAX_GPUS && !ended; number++) {
        if (add_gpu(devices, kind, number))
            continue;
        ended = strcmp(nb_error_message(), past_the_last) == 0;
        if (!ended || number == 0)
            add_failure(devices);
    }
    free(past_the_last);
}

static void print_missing(const survey *devices) {
    fflush(stdout);
    yyjson_mut_arr_iter missing = yyjson_mut_arr_iter_with(devices->missing);
    for (const char *reason; (reason = yyjson_mut_get_str(yyjson_mut_arr_iter_next(&missing)));)
        fprintf(stderr, "%s\n", reason);
}

static outcome list_devices(char **arguments, size_t count) {
    (void)arguments, (void)count;
    nb_device *automatic;
    if (!check(nb_device_open("auto", 0, &automatic)))
        return FAILED;
    survey devices = {.json = new_json(), .chosen = nb_device_description(automatic)};
    yyjson_mut_val *root = yyjson_mut_doc_get_root(devices.json);
    devices.found = yyjson_mut_obj_add_arr(devices.json, root, "devices");
    devices.memory = yyjson_mut_obj_add_arr(devices.json, root, "memory");
    devices.missing = yyjson_mut_obj_add_arr(devices.json, root, "missing");
    add_gpus(&devices, "cuda");
    add_gpus(&devices, "webgpu");
    if (!add_device(&devices, "cpu"))
        add_failure(&devices);
    if (!add_device(&devices, "reference"))
        add_failure(&devices);
    bool done = true;
    if (common.json) {
        yyjson_mut_obj_add_str(devices.json, root, "auto", devices.chosen);
        done = print_json(devices.json);
    } else {
        print_missing(&devices);
        yyjson_mut_doc_free(devices.json);
    }
    nb_device_close(automatic);
    return done ? DONE : FAILED;
}

const command devices_command = {
    .name = "devices",
    .arguments = "",
    .summary =
        "List the devices that --device can name, with their free memory, and say why a kind is missing",
    .example = "nibble devices",
    .run = list_devices,
};
