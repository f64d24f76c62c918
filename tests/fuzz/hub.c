/* The hub's parsers. The first line is a name, and the others are a repository's files. The whole is also
 * the start of a file of weights. */
#include "hub/choose.h"
#include "hub/header.h"
#include "support.h"

static void choose(hub_call *call, const hub_name *name, const hub_names *files) {
    hub_choice choice;
    if (!succeeded(hub_choose_gguf(call, name, files, &choice)))
        return;
    expect(hub_has_name(files, choice.file) && hub_is_safe_path(choice.file),
           "the choice is a safe, listed file");
    expect(strstr(choice.file, hub_tag_of(call, choice.file)), "a tag is part of its file's name");
    succeeded(hub_shard_names(call, choice.file, &(hub_names){0}));
}

static void use_name(hub_call *call, const char *text, const hub_names *files) {
    hub_name name;
    if (!succeeded(hub_parse_name(call, text, &name)))
        return;
    if (!*name.id) {
        hub_advise_on_name(call, text);
        return;
    }
    const char *path = hub_text(call, "%s/%s/%s%s", name.id, *name.revision ? name.revision : "main",
                                name.folder, *name.selector ? name.selector : "file");
    expect(hub_is_safe_path(path), "no part of a name leads out of the cache");
    choose(call, &name, files);
}

static void measure_header(nb_text start) {
    uint64_t bytes = hub_header_bytes(start);
    if (bytes > start.length || bytes < 10)
        return;
    expect(hub_header_bytes((nb_text){start.data, bytes}) == bytes, "what follows a header does not count");
    expect(hub_header_bytes((nb_text){start.data, bytes - 1}) == bytes, "a header's last byte is asked for");
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size) {
    measure_header((nb_text){(const char *)data, size});
    hub_call call = {0};
    char *lines = hub_text(&call, "%.*s", (int)size, size ? (const char *)data : "");
    const char *name = strsep(&lines, "\n");
    hub_names files = {0};
    while (lines)
        hub_add_name(&call, &files, strsep(&lines, "\n"));
    hub_sort_names(&files);
    use_name(&call, name, &files);
    hub_end_call(&call, NB_OK);
    return 0;
}
