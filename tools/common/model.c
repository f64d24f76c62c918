#include "common.h"

#include <math.h>

static void print_note(void *user, const char *note) {
    (void)user;
    tell("%s", note);
}

static nb_status download(const char *name, nb_download_options options, char **path) {
    options.size = sizeof options;
    options.progress = progress_bar;
    options.on_note = print_note;
    catch_interrupt(true); /* so that temporary files are removed */
    catch_termination(true);
    nb_status status = nb_download(name, &options, path);
    catch_termination(false);
    catch_interrupt(false);
    clear_progress();
    return interrupted() ? NB_ERROR_CANCELLED : status;
}

nb_status fetch_model(const char *name, nb_download_options options, char **path) {
    static char *lora_path;
    *path = NULL;
    if (common.lora && !lora_path) { /* first, so that a slip in its name does not cost a long download */
        nb_status status = download(common.lora, (nb_download_options){.purpose = NB_FOR_LORA}, &lora_path);
        if (status != NB_OK)
            return status;
        common.lora = lora_path;
    }
    nb_status status = download(name, options, path);
    if (status != NB_OK) {
        nb_free(*path);
        *path = NULL;
    }
    return status;
}

bool resolve_model(const char *name, nb_purpose purpose, bool force, char **path) {
    return check(fetch_model(name, (nb_download_options){.purpose = purpose, .force = force}, path));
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

static void tell_plan(const nb_plan *plan, bool with_context) {
    fprintf(stderr, "device: %s", plan->summary);
    if (with_context)
        fprintf(stderr, "; context %u", plan->session.context);
    fputc('\n', stderr);
}

/* A size too large to count in bytes is as good as no limit. */
static uint64_t in_bytes(float gigabytes) {
    return (uint64_t)fmin(ceil(gigabytes * 1e9), 0x1p62);
}

nb_session_options session_options(void) {
    return (nb_session_options){.size = sizeof(nb_session_options),
                                .context = common.context,
                                .batch = common.batch,
                                .progress = progress_bar,
                                .snapshot_bytes = in_bytes(common.snapshot_memory),
                                .cache_type = common.cache_type};
}

static int32_t gpu_layers(void) {
    if (common.gpu_layers == 0 || (was_given(&common.gpu_memory) && common.gpu_memory == 0))
        return NB_NO_GPU_LAYERS;
    return common.gpu_layers < 0 ? 0 : (int32_t)fmin((double)common.gpu_layers, INT32_MAX);
}

nb_model_options model_options(const nb_session_options *session, nb_use use) {
    return (nb_model_options){.size = sizeof(nb_model_options),
                              .device = common.device,
                              .threads = common.threads,
                              .type = common.type,
                              .progress = progress_bar,
                              .pooling = common.pooling,
                              .session = session,
                              .use = use,
                              .longest_context = true,
                              .gpu_bytes = in_bytes(common.gpu_memory),
                              .host_bytes = in_bytes(common.host_memory),
                              .gpu_layers = gpu_layers(),
                              .cpu_moe_layers = common.cpu_moe_layers};
}

bool load_model(const char *path, nb_model_options options, nb_model **model) {
    options.lora = common.lora; /* which is a path by now */
    catch_interrupt(true);      /* so that an interrupted quantizer removes its file */
    bool opened = check(nb_model_open(path, &options, model));
    catch_interrupt(false);
    clear_progress();
    if (!opened)
        return false;
    tell_type(nb_model_get_info(*model));
    tell_plan(nb_model_get_plan(*model), options.longest_context);
    return true;
}

bool open_model(const char *name, nb_model_options options, nb_model **model) {
    char *path;
    if (!resolve_model(name, NB_FOR_TEXT, false, &path))
        return false;
    bool opened = load_model(path, options, model);
    nb_free(path);
    return opened;
}
