#include "common.h"

#include <math.h>

static void print_note(void *user, const char *note) {
    (void)user;
    clear_progress();
    fprintf(stderr, "%s\n", note);
}

static bool download(const char *name, nb_purpose purpose, bool force, char **path) {
    nb_download_options options = {sizeof options, purpose, force, progress_bar, print_note};
    catch_interrupt(true); /* so that temporary files are removed */
    catch_termination(true);
    nb_status status = nb_download(name, &options, path);
    catch_termination(false);
    catch_interrupt(false);
    clear_progress();
    return check(interrupted() ? NB_ERROR_CANCELLED : status);
}

bool resolve_model(const char *name, nb_purpose purpose, bool force, char **path) {
    static char *lora_path;
    *path = NULL;
    if (common.lora && !lora_path) { /* first, so that a slip in its name does not cost a long download */
        if (!download(common.lora, NB_FOR_LORA, false, &lora_path))
            return false;
        common.lora = lora_path;
    }
    if (download(name, purpose, force, path))
        return true;
    nb_free(*path);
    *path = NULL;
    return false;
}

static void tell_type(const nb_model_info *info) {
    bool automatic = !common.type || strcmp(common.type, "auto") == 0;
    if (!automatic || !info->type)
        return;
    if (strcmp(info->type, "keep") == 0)
        fputs(
            "type: keep (as stored), for a model under 3 billion parameters; --type q8_0 and --type compact "
            "are faster and less exact\n",
            stderr);
    else if (strcmp(info->type, "compact") == 0)
        fputs("type: compact (4 bits), for a model of 3 billion parameters or more; --type q8_0 and --type "
              "keep "
              "are more exact and slower\n",
              stderr);
}

bool load_model(const char *path, nb_model **model) {
    nb_model_options options = {.size = sizeof options,
                                .device = common.device,
                                .threads = common.threads,
                                .type = common.type,
                                .progress = progress_bar,
                                .pooling = common.pooling,
                                .lora = common.lora};
    catch_interrupt(true); /* so that an interrupted quantizer removes its file */
    bool opened = check(nb_model_open(path, &options, model));
    catch_interrupt(false);
    clear_progress();
    if (opened)
        tell_type(nb_model_get_info(*model));
    return opened;
}

bool open_model(const char *name, nb_model **model) {
    char *path;
    if (!resolve_model(name, NB_FOR_TEXT, false, &path))
        return false;
    bool opened = load_model(path, model);
    nb_free(path);
    return opened;
}

nb_session_options session_options(void) {
    return (nb_session_options){.size = sizeof(nb_session_options),
                                .context = common.context,
                                .batch = common.batch,
                                .progress = progress_bar,
                                .snapshot_bytes = (uint64_t)ceil(common.snapshot_memory * 1e9)};
}

uint32_t context_length(const nb_model *model) {
    return common.context ? common.context : nb_model_get_info(model)->default_context;
}
