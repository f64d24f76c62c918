#include "cli.h"
#include "hub.h"

#include <stdlib.h>

bool load_model(const char *path, nb_model **model) {
    nb_model_options options = {sizeof options, common.device, common.threads,
                                common.type,    progress_bar,  common.pooling};
    catch_interrupt(true); /* so that an interrupted quantizer removes its file */
    bool opened = check(nb_model_open(path, &options, model));
    catch_interrupt(false);
    clear_progress();
    return opened;
}

bool open_model(const char *name, nb_model **model) {
    char *path;
    if (!resolve_model(name, false, &path))
        return false;
    bool opened = load_model(path, model);
    free(path);
    return opened;
}

nb_session_options session_options(void) {
    return (nb_session_options){.size = sizeof(nb_session_options),
                                .context = common.context,
                                .batch = common.batch,
                                .progress = progress_bar};
}

bool is_gpu(const nb_device *device) {
    const char *description = nb_device_description(device);
    return strncmp(description, "cpu", 3) != 0 && strcmp(description, "reference") != 0;
}
