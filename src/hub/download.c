/* From a name to a path: looks in the cache, asks the hub what is current, and falls back on the cache. */
#include "hub/checkpoint.h"
#include "hub/choose.h"
#include "hub/list.h"
#include "names/checkpoint.h"

#include <errno.h>
#include <stdlib.h>
#include <unistd.h>

/* A model in a snapshot. */
typedef struct found_model {
    const char *path;  /* NULL if there is none */
    hub_choice choice; /* with no file for a checkpoint */
} found_model;

static bool wants_checkpoint(const hub_repository *repository, const hub_names *files) {
    return !*repository->name.selector && hub_has_checkpoint(repository->call, files);
}

/* A tokenizer is all in the first shard. */
static nb_status needed_shards(hub_call *call, const char *file, hub_names *shards) {
    NB_TRY(hub_shard_names(call, file, shards));
    if (call->options.purpose == NB_FOR_TOKENIZER)
        shards->count = 1;
    return NB_OK;
}

/* ---- In the cache ---- */

static found_model find_cached(const hub_repository *repository) {
    hub_call *call = repository->call;
    hub_names files = hub_cached_files(repository), shards;
    found_model found = {0};
    if (wants_checkpoint(repository, &files)) {
        found.path = hub_is_checkpoint_usable(repository, &files) ? hub_snapshot_path(repository, "") : NULL;
        return found;
    }
    bool whole = hub_choose_gguf(call, &repository->name, &files, &found.choice) == NB_OK &&
                 needed_shards(call, found.choice.file, &shards) == NB_OK;
    for (size_t i = 0; whole && i < shards.count; i++)
        whole = hub_has_name(&files, shards.names[i]);
    found.path = whole ? hub_snapshot_path(repository, found.choice.file) : NULL;
    return found;
}

/* Whether asking the hub could change nothing. */
static bool is_final(const hub_repository *repository, const found_model *cached) {
    if (!cached->path)
        return false;
    if (access(hub_repository_path(repository, ""), W_OK) != 0)
        return true;
    return hub_is_commit(repository->name.revision) &&
           (cached->choice.file ? cached->choice.is_exact : hub_has_all_settings(repository));
}

/* ---- On the hub ---- */

/* When a branch has moved, the models' files that it has not changed move along. They would otherwise be out
 * of reach with no network. */
static void bring_along(hub_remote *remote, const hub_repository *before) {
    const hub_repository *now = &remote->repository;
    if (strcmp(before->commit, now->commit) == 0)
        return;
    hub_names files = hub_cached_files(before);
    for (size_t i = 0; i < files.count; i++) {
        bool is_of_model = hub_is_gguf(files.names[i]) || nb_is_checkpoint_file(files.names[i]);
        if (!is_of_model || hub_is_cached(now, files.names[i]))
            continue;
        hub_file file;
        remote->link.in_a_hurry = true;
        nb_status status = hub_describe(remote, files.names[i], &file);
        if (status == NB_OK && hub_has_blob(now, &file))
            status = hub_store(remote, &file);
        if (status != NB_OK && status != NB_ERROR_ARGUMENT)
            return;
    }
}

/* Sets the commit, and gives at least the files that the name may mean. A file's own name needs no list,
 * which a mirror may not serve. */
static nb_status find_files(hub_remote *remote, hub_names *files) {
    hub_call *call = remote->link.call;
    const char *selector = remote->repository.name.selector;
    if (hub_is_gguf(selector)) {
        hub_names shards;
        NB_TRY(hub_shard_names(call, selector, &shards));
        nb_status status = hub_describe(remote, shards.names[0], &(hub_file){0});
        if (status == NB_OK)
            *files = shards;
        if (status != NB_ERROR_ARGUMENT)
            return status;
    }
    return hub_list_files(remote, files);
}

static void tell_choice(const hub_repository *repository, const hub_choice *choice, const char *kind) {
    const hub_name *name = &repository->name;
    hub_call *call = repository->call;
    if (*name->selector)
        hub_note(call, hub_text(call, "took %s for %s:%s", choice->file, name->id, name->selector));
    else
        hub_note(call, hub_text(call, "took %s, of %zu %s of %s; name another as %s:TAG", choice->file,
                                choice->candidates, kind, name->id, name->id));
}

static nb_status fetch_current(hub_remote *remote, const found_model *cached, found_model *current) {
    const hub_repository *repository = &remote->repository;
    hub_call *call = repository->call;
    hub_names files = {0}, shards;
    NB_TRY(find_files(remote, &files));
    bool is_checkpoint = wants_checkpoint(repository, &files);
    if (!is_checkpoint && !*repository->name.selector && !hub_has_gguf_model(&repository->name, &files))
        return hub_refuse_files(repository, &files);
    if (!is_checkpoint)
        NB_TRY(hub_choose_gguf(call, &repository->name, &files, &current->choice));
    const char *entry = is_checkpoint ? "" : current->choice.file;
    current->path = hub_snapshot_path(repository, entry);

    bool is_new = !cached->path || strcmp(cached->path, current->path) != 0;
    bool will_run = call->options.purpose == NB_FOR_MODEL || call->options.purpose == NB_FOR_TEXT;
    bool check = is_new && will_run && !call->options.force;
    if (is_checkpoint)
        return hub_fetch_checkpoint(remote, &files, check);
    if (!current->choice.is_exact && (*repository->name.selector || current->choice.candidates > 1))
        tell_choice(repository, &current->choice, "GGUF models");
    NB_TRY(needed_shards(call, entry, &shards));
    return hub_fetch_weights(remote, &shards, check ? entry : NULL);
}

/* Moves `repository` to the current commit. That and its ref come last, so a failure leaves the cached model
 * as it was. */
static nb_status update(hub_repository *repository, const found_model *cached, found_model *current) {
    hub_call *call = repository->call;
    hub_remote remote = {.repository = *repository};
    remote.repository.commit[0] = '\0';
    NB_TRY(hub_open_link(call, &remote.link));
    remote.link.in_a_hurry = cached->path != NULL;
    nb_status status = fetch_current(&remote, cached, current);
    if (status == NB_OK) {
        bring_along(&remote, repository);
        status = hub_save_commit(&remote.repository);
    }
    if (status == NB_OK)
        *repository = remote.repository;
    if (status == NB_OK && remote.link.token_refused)
        hub_note(call, "the hub did not accept the token, which may have expired, but this model needs none");
    hub_close_link(&remote.link);
    return status;
}

/* ---- Either ---- */

static const char *offline_variable(hub_call *call) {
    const char *variable = hub_setting(call, "HF_HUB_OFFLINE") ? "HF_HUB_OFFLINE" : "TRANSFORMERS_OFFLINE";
    return hub_is_on(call, variable) ? variable : NULL;
}

static nb_status find_model(hub_repository *repository, const char *text, found_model *found) {
    hub_call *call = repository->call;
    found_model cached = find_cached(repository);
    const char *offline = offline_variable(call);
    if (offline && !cached.path)
        return NB_FAIL(NB_ERROR_IO, "%s is not in the cache at %s, and %s is set", text, repository->cache,
                       offline);
    if (!offline && !is_final(repository, &cached)) {
        nb_status status = update(repository, &cached, found);
        if (status != NB_ERROR_IO || !cached.path)
            return status;
        hub_note(call, hub_text(call, "%s runs from the cached files, which may be out of date: %s",
                                repository->name.id, nb_error_message()));
    }
    if (cached.choice.file && !cached.choice.is_exact)
        tell_choice(repository, &cached.choice, "cached");
    *found = cached;
    return NB_OK;
}

static nb_status resolve(hub_repository before, const char *text, const char **path) {
    hub_repository now = before;
    found_model found = {.path = ""};
    NB_TRY(find_model(&now, text, &found));
    *path = found.path;
    if (found.choice.file || hub_commits(&now).count < 2)
        return NB_OK;
    hub_copies copies = {0};
    if (hub_find_copies(now.call, NULL, &copies) == NB_ERROR_MEMORY) /* else the model does without them */
        return NB_ERROR_MEMORY;
    if (*before.commit && strcmp(before.commit, now.commit) != 0)
        hub_delete_outdated_copies(&now, copies);
    *path = hub_copied_snapshot(&now, copies);
    nb_free(copies.items);
    return NB_OK;
}

static nb_status locate(hub_call *call, const char *text, const char **path) {
    *path = text;
    if (hub_exists(text))
        return NB_OK;
    int reason = errno;
    hub_name name;
    NB_TRY(hub_parse_name(call, text, &name));
    if (!*name.id) {
        const char *advice = hub_advise_on_name(call, text);
        errno = reason;
        nb_status status = NB_FAIL_SYSTEM("cannot open %s", text);
        return advice ? NB_FAIL(status, "%s. %s", nb_error_message(), advice) : status;
    }
    hub_repository repository;
    NB_TRY(hub_open_repository(call, name, &repository));
    return resolve(repository, text, path);
}

nb_status nb_download(const char *name, const nb_download_options *options, char **path) {
    NB_REQUIRE(name && path, "name or path is NULL");
    *path = NULL;
    NB_REQUIRE(!options || options->size == sizeof *options,
               "options.size is not the struct's sizeof; set it, and compile with Nibble %s's headers",
               nb_version());
    hub_call call = {.options = options ? *options : (nb_download_options){0}};
    NB_REQUIRE((unsigned)call.options.purpose <= NB_FOR_LORA, "unknown purpose %d",
               (int)call.options.purpose);
    const char *found;
    nb_status status = locate(&call, name, &found);
    if (status == NB_OK && !call.out_of_memory) {
        *path = strdup(found);
        call.out_of_memory = !*path;
    }
    return hub_end_call(&call, status);
}
