/* `devices`: finds out what there is by opening it. */
#include "cli.h"

#include <stdlib.h>
#include <string.h>

static bool add_device(json_t *found, const char *name) {
    nb_device *device;
    if (nb_device_open(name, 0, &device) != NB_OK)
        return false;
    add_item(found, json_string(nb_device_description(device)));
    nb_device_close(device);
    return true;
}

static void add_gpus(json_t *found, json_t *missing, const char *kind) {
    bool opened = true;
    for (unsigned number = 0; opened; number++) {
        char *name = format_text("%s:%u", kind, number);
        opened = add_device(found, name);
        if (!opened && number == 0)
            add_item(missing, json_string(nb_error_message()));
        free(name);
    }
}

static outcome list_devices(char **arguments, size_t count) {
    (void)arguments, (void)count;
    nb_device *automatic;
    if (!check(nb_device_open("auto", 0, &automatic)))
        return FAILED;
    json_t *found = allocated(json_array()), *missing = allocated(json_array()), *entry;
    add_gpus(found, missing, "cuda");
    add_gpus(found, missing, "webgpu");
    if (!add_device(found, "cpu"))
        add_item(missing, json_string(nb_error_message()));
    const char *chosen = nb_device_description(automatic);
    bool done = true;
    if (common.json) {
        done = print_jansson(json_pack("{sO sO ss}", "devices", found, "missing", missing, "auto", chosen));
    } else {
        size_t i;
        json_array_foreach (found, i, entry)
            printf("%s%s\n", json_string_value(entry),
                   strcmp(json_string_value(entry), chosen) == 0 ? "  <- auto" : "");
        json_array_foreach (missing, i, entry)
            fprintf(stderr, "%s\n", json_string_value(entry));
    }
    json_decref(found);
    json_decref(missing);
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
