#include "hub/name.h"

#include <ctype.h>
#include <fnmatch.h>
#include <stdlib.h>
#include <strings.h>

#define ID_CHARACTERS "abcdefghijklmnopqrstuvwxyzABCDEFGHIJKLMNOPQRSTUVWXYZ0123456789._-"

const char *hub_endpoint_with_login(hub_call *call) {
    const char *url = hub_setting(call, "HF_ENDPOINT");
    size_t length = url ? strlen(url) : 0;
    while (length && url[length - 1] == '/')
        length--;
    return length ? hub_text(call, "%.*s", (int)length, url) : "https://huggingface.co";
}

const char *hub_endpoint(hub_call *call) {
    const char *url = hub_endpoint_with_login(call);
    const char *scheme_end = strstr(url, "://");
    const char *start = scheme_end ? scheme_end + strlen("://") : url;
    const char *at = memrchr(start, '@', strcspn(start, "/"));
    return at ? hub_text(call, "%.*s%s", (int)(start - url), url, at + 1) : url;
}

bool hub_is_safe_path(const char *path) {
    for (const char *c = path; *c; c++)
        if (iscntrl((unsigned char)*c))
            return false;
    for (const char *part = path;; part += strcspn(part, "/") + 1) {
        size_t length = strcspn(part, "/");
        if (length <= 2 && strspn(part, ".") == length) /* empty, "." or ".." */
            return false;
        if (!part[length])
            return true;
    }
}

bool hub_is_gguf(const char *name) {
    const char *extension = strrchr(name, '.');
    return extension && strcasecmp(extension, ".gguf") == 0;
}

/* The length of the owner/name that `text` starts with, or 0. */
static size_t id_length(const char *text) {
    size_t owner = strspn(text, ID_CHARACTERS);
    if (!owner || text[owner] != '/' || strchr(".-", text[0]) || strchr(".-", text[owner + 1]))
        return 0;
    size_t name = strspn(text + owner + 1, ID_CHARACTERS);
    size_t length = owner + 1 + name;
    return !name || memmem(text, length, "--", 2) || memmem(text, length, "..", 2) ? 0 : length;
}

/* What follows the hub's address, or NULL. Whichever is named, requests go to the endpoint alone. */
static const char *after_address(hub_call *call, const char *text) {
    const char *own = hub_text(call, "%s/", hub_endpoint(call));
    if (hub_starts_with(text, own))
        return text + strlen(own);
    static const char *const optional[] = {"https://", "http://", "www."};
    for (size_t i = 0; i < NB_COUNT(optional); i++)
        if (strncasecmp(text, optional[i], strlen(optional[i])) == 0)
            text += strlen(optional[i]);
    static const char *const hosts[] = {"huggingface.co/", "hf.co/", "hf://", "hf:"};
    for (size_t i = 0; i < NB_COUNT(hosts); i++)
        if (strncasecmp(text, hosts[i], strlen(hosts[i])) == 0)
            return text + strlen(hosts[i]);
    return NULL;
}

/* Undoes a URL's escapes, but for that of NUL. */
static char *unescaped(hub_call *call, const char *text, size_t length) {
    char *result = hub_text(call, "%.*s", (int)length, text);
    char *to = result;
    for (const char *from = result; *from; to++) {
        bool is_escape = *from == '%' && isxdigit((unsigned char)from[1]) && isxdigit((unsigned char)from[2]);
        long byte = is_escape ? strtol((char[]){from[1], from[2], '\0'}, NULL, 16) : 0;
        *to = byte ? (char)byte : *from;
        from += byte ? 3 : 1;
    }
    if (*to)
        *to = '\0';
    return result;
}

/* @revision and :selector, in either order. A revision holds no colon, but a file's name may hold an @. */
static nb_status read_suffixes(hub_call *call, const char *text, hub_name *name) {
    const char *colon = strchr(text, ':');
    const char *at = *text == '@' ? text : hub_is_gguf(text) ? NULL : strrchr(text, '@');
    const char *end = text + strlen(text);
    if (at)
        name->revision = hub_text(call, "%.*s", (int)((colon && colon > at ? colon : end) - at - 1), at + 1);
    if (colon)
        name->selector = hub_text(call, "%.*s", (int)((at && at > colon ? at : end) - colon - 1), colon + 1);
    NB_REQUIRE(!at || *name->revision, "no revision follows the @ of %s", name->id);
    NB_REQUIRE(!colon || *name->selector, "no tag or file follows the colon of %s", name->id);
    name->is_latest = strcasecmp(name->selector, "latest") == 0;
    if (name->is_latest)
        name->selector = "";
    return NB_OK;
}

static bool is_page(const char *path) {
    return fnmatch("/@(tree|blob|resolve|raw|commit)/?*", path, FNM_EXTMATCH) == 0;
}

/* /tree/REVISION/FOLDER, /blob/REVISION/FILE and so on. Only a pull request's revision has bare slashes. */
static nb_status read_page(hub_call *call, const char *page, hub_name *name) {
    NB_REQUIRE(is_page(page), "%s%s is not the address of a model, or of its folder or file", name->id, page);
    const char *revision = strchr(page + 1, '/') + 1;
    size_t length = hub_starts_with(revision, "refs/pr/") ? strlen("refs/pr/") : 0;
    length += strcspn(revision + length, "/");
    NB_REQUIRE(length, "the address of %s has an empty revision", name->id);
    name->revision = unescaped(call, revision, length);
    const char *rest = revision + length + (revision[length] == '/');
    const char *path = unescaped(call, rest, strlen(rest));
    if (hub_is_gguf(path))
        name->selector = path;
    else if (hub_starts_with(page, "/tree/"))
        name->folder = *path ? hub_text(call, "%s/", path) : "";
    else /* any file of a checkpoint stands for it */
        name->folder = hub_text(call, "%.*s", (int)(hub_last_part(path) - path), path);
    return NB_OK;
}

/* What follows owner/name in an address. */
static nb_status read_address(hub_call *call, const char *text, hub_name *name) {
    static const char shown_file[] = "show_file_info="; /* where a model page's buttons for tags lead */
    size_t length = strcspn(text, "?#");
    const char *file = strstr(text + length, shown_file);
    while (length && text[length - 1] == '/')
        length--;
    const char *path = hub_text(call, "%.*s", (int)length, text);
    /* huggingface_hub's own form is hf://owner/name@REVISION/FILE, where the revision may be left out. */
    bool names_file = hub_is_gguf(path) && !strchr(path, ':') && strchr(path, '/') && !is_page(path);
    if (names_file && *path == '@')
        path = hub_text(call, "/blob/%s", path + 1);
    else if (names_file)
        path = hub_text(call, ":%s", unescaped(call, path + 1, strlen(path + 1)));
    NB_TRY(*path == '/' ? read_page(call, path, name) : read_suffixes(call, path, name));
    file = file ? file + strlen(shown_file) : "";
    file = unescaped(call, file, strcspn(file, "&#"));
    if (hub_is_gguf(file)) {
        name->folder = "";
        name->selector = file;
    }
    return NB_OK;
}

static nb_status check_parts(hub_call *call, const hub_name *name) {
    const char *parts[] = {name->id, name->revision, name->folder, name->selector};
    for (size_t i = 0; i < NB_COUNT(parts); i++)
        if (strlen(parts[i]) > HUB_MAX_NAME_BYTES)
            return NB_FAIL(NB_ERROR_LIMIT, "a part of the name is longer than %d bytes", HUB_MAX_NAME_BYTES);
    NB_REQUIRE(!*name->revision || hub_is_safe_path(name->revision),
               "'%s' is not a branch, a tag or a commit", name->revision);
    NB_REQUIRE(hub_is_safe_path(hub_text(call, "%sfile", name->folder)), "'%s' is not a folder of %s",
               name->folder, name->id);
    NB_REQUIRE(!*name->selector || hub_is_safe_path(name->selector),
               "'%s' is not the name of a GGUF file, or a tag such as Q4_K_M", name->selector);
    return NB_OK;
}

bool hub_is_file_name(const char *text) {
    const char *extension = strrchr(text, '.');
    return extension && !strpbrk(text, ":@") &&
           fnmatch(".@(gguf|safetensors|tflite|litertlm)", extension, FNM_EXTMATCH) == 0;
}

/* Spaces and line ends come along when a name is pasted. */
static const char *trimmed(hub_call *call, const char *text) {
    static const char spaces[] = " \t\r\n";
    text += strspn(text, spaces);
    size_t length = strlen(text);
    while (length && strchr(spaces, text[length - 1]))
        length--;
    return hub_text(call, "%.*s", (int)length, text);
}

nb_status hub_parse_name(hub_call *call, const char *text, hub_name *name) {
    *name = (hub_name){"", "", "", "", false};
    if (strlen(text) > 4 * (size_t)HUB_MAX_NAME_BYTES)
        return NB_FAIL(NB_ERROR_LIMIT, "the name is longer than %d bytes", 4 * HUB_MAX_NAME_BYTES);
    text = trimmed(call, text);
    const char *address = after_address(call, text);
    NB_REQUIRE(address || !strstr(text, "://"),
               "%s is not at %s; download the file and name its path, or set HF_ENDPOINT to a mirror", text,
               hub_endpoint(call));
    const char *start = address ? address : text;
    size_t length = id_length(start);
    if (address) {
        bool is_other_kind = hub_starts_with(start, "datasets/") || hub_starts_with(start, "spaces/");
        NB_REQUIRE(length && strchr("/:@?#", start[length]) && !is_other_kind,
                   "%s is not the address of a model, which has the form hf.co/owner/name", text);
    } else if (!length || !strchr(":@", start[length]) || hub_is_file_name(text)) {
        return NB_OK;
    }
    name->id = hub_text(call, "%.*s", (int)length, start);
    if (fnmatch("*.git", name->id, 0) == 0) /* as git clones it; the hub allows no such name */
        name->id = hub_text(call, "%.*s", (int)(length - strlen(".git")), start);
    NB_TRY((address ? read_address : read_suffixes)(call, start + length, name));
    return check_parts(call, name);
}
