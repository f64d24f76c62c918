/* `devices`: finds out what there is by opening it. */
#include "common/common.h"

#include <stdlib.h>
#include <string.h>

typedef struct survey {
    yyjson_mut_doc *json;
    yyjson_mut_val *found;   /* descriptions */
    yyjson_mut_val *missing; /* reasons */
} survey;

static bool add_device(const survey *devices, const char *name, bool report_absence) {
    nb_device *device;
    if (nb_device_open(name, 0, &device) != NB_OK) {
        if (report_absence)
            yyjson_mut_arr_add_strcpy(devices->json, devices->missing, nb_error_message());
        return false;
    }
    yyjson_mut_arr_add_strcpy(devices->json, devices->found, nb_device_description(device));
    nb_device_close(device);
    return true;
}

static void add_gpus(const survey *devices, const char *kind) {
    bool opened = true;
    for (unsigned number = 0; opened; number++) {
        char *name = format_text("%s:%u", kind, number);
        opened = add_device(devices, name, number == 0);
        free(name);
    }
}

static void print_devices(const survey *devices, const char *chosen) {
    yyjson_mut_arr_iter found = yyjson_mut_arr_iter_with(devices->found);
    for (const char *device; (device = yyjson_mut_get_str(yyjson_mut_arr_iter_next(&found)));)
        printf("%s%s\n", device, strcmp(device, chosen) == 0 ? "  <- auto" : "");
    yyjson_mut_arr_iter missing = yyjson_mut_arr_iter_with(devices->missing);
    for (const char *reason; (reason = yyjson_mut_get_str(yyjson_mut_arr_iter_next(&missing)));)
        fprintf(stderr, "%s\n", reason);
}

static outcome list_devices(char **arguments, size_t count) {
    (void)arguments, (void)count;
    nb_device *automatic;
    if (!check(nb_device_open("auto", 0, &automatic)))
        return FAILED;
    survey devices = {.json = new_json()};
    yyjson_mut_val *root = yyjson_mut_doc_get_root(devices.json);
    devices.found = yyjson_mut_obj_add_arr(devices.json, root, "devices");
    devices.missing = yyjson_mut_obj_add_arr(devices.json, root, "missing");
    add_gpus(&devices, "cuda");
    add_gpus(&devices, "webgpu");
    add_device(&devices, "cpu", true);
    add_device(&devices, "reference", true);
    const char *chosen = nb_device_description(automatic);
    bool done = true;
    if (common.json) {
        yyjson_mut_obj_add_str(devices.json, root, "auto", chosen);
        done = print_json(devices.json);
    } else {
        print_devices(&devices, chosen);
        yyjson_mut_doc_free(devices.json);
    }
    nb_device_close(automatic);
    return done ? DONE : FAILED;
}

const command devices_command = {
    .name = "devices",
    .arguments = "",
    .summary = "List the devices that --device can name, and say why a kind is missing",
    .example = "nibble devices",
    .run = list_devices,
};
