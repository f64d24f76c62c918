#include "files.h"

#include <errno.h>
#include <fcntl.h>
#include <stdlib.h>
#include <sys/stat.h>
#include <unistd.h>

enum { MAX_FILE_MIB = 16, MAX_MESSAGES = 10000 };

/* A pipe or a device might never end, or never start. The caller frees `*text` whatever happens. */
static bool read_file(const char *path, char **text, size_t *length) {
    *text = NULL;
    int descriptor = open(path, O_RDONLY | O_NONBLOCK | O_NOCTTY | O_CLOEXEC);
    if (descriptor < 0) {
        fail("cannot open %s: %s", path, strerror(errno));
        return false;
    }
    FILE *file = allocated(fdopen(descriptor, "r"));
    struct stat status;
    bool is_plain = fstat(descriptor, &status) == 0 && S_ISREG(status.st_mode);
    if (!is_plain)
        fail("%s is a folder, a pipe or a device; name a file", path);
    bool fine = is_plain && read_stream(file, path, MAX_FILE_MIB, text, length);
    fclose(file);
    return fine && (!is_blank_text((nb_text){*text, *length}) || fail("%s is empty", path));
}

bool attach_file(const char *path, text_buffer *attached) {
    char *text;
    size_t length = 0;
    bool fine = read_file(path, &text, &length);
    if (fine && (strlen(text) != length || !is_utf8(text)))
        fine = fail("%s is not UTF-8 text; convert it first", path);
    if (fine) {
        const char *slash = strrchr(path, '/');
        char *headed =
            format_text("%s:\n%s%s\n", slash ? slash + 1 : path, text, text[length - 1] == '\n' ? "" : "\n");
        buffer_append(attached, text_of(headed));
        free(headed);
    }
    free(text);
    return fine;
}

/* ---- Saving ---- */

/* Closes the file, and removes it after a failure, which leaves errno set. */
static bool write_messages(int descriptor, const char *path, const conversation *talk) {
    if (descriptor < 0)
        return false;
    yyjson_mut_doc *json = new_json();
    yyjson_mut_val *list = yyjson_mut_arr(json);
    yyjson_mut_doc_set_root(json, list);
    nb_prompt all = conversation_prompt(talk, 0);
    for (size_t i = 0; i < all.message_count; i++) {
        nb_message message = all.messages[i];
        yyjson_mut_val *object = yyjson_mut_arr_add_obj(json, list);
        yyjson_mut_obj_add_str(json, object, "role", message.role);
        yyjson_mut_obj_add_strn(json, object, "content", message.content.data, message.content.length);
    }
    FILE *file = allocated(fdopen(descriptor, "w"));
    yyjson_write_flag style = YYJSON_WRITE_PRETTY_TWO_SPACES | YYJSON_WRITE_NEWLINE_AT_END;
    bool written =
        yyjson_mut_write_fp(file, json, style, NULL, NULL) && fflush(file) == 0 && fsync(descriptor) == 0;
    written = fclose(file) == 0 && written;
    int error = errno;
    if (!written)
        unlink(path);
    free((void *)all.messages);
    yyjson_mut_doc_free(json);
    errno = error;
    return written;
}

/* A link stays, and what it leads to is replaced. */
static bool replace_file(const char *path, const conversation *talk) {
    char *target = realpath(path, NULL);
    struct stat status;
    if (!target || stat(target, &status) != 0 || !S_ISREG(status.st_mode)) {
        free(target);
        return fail("%s is not a plain file, so it is not replaced; give another name", path);
    }
    char *draft = format_text("%s.XXXXXX", target);
    bool written = write_messages(mkstemp(draft), draft, talk);
    bool replaced =
        (written && rename(draft, target) == 0) || fail("cannot write %s: %s", path, strerror(errno));
    if (written && !replaced)
        unlink(draft);
    free(draft);
    free(target);
    return replaced;
}

bool save_conversation(const char *path, bool force, const conversation *talk) {
    int descriptor = open(path, O_WRONLY | O_CREAT | O_EXCL | O_CLOEXEC, S_IRUSR | S_IWUSR);
    if (descriptor >= 0 || errno != EEXIST)
        return write_messages(descriptor, path, talk) || fail("cannot write %s: %s", path, strerror(errno));
    return force ? replace_file(path, talk)
                 : fail("%s exists; give another name, or replace it with /save --force %s", path, path);
}

/* ---- Loading ---- */

/* A string, or a list of parts that are all text. */
static bool read_content(yyjson_val *content, text_buffer *text) {
    buffer_append(text, nb_json_string(content));
    size_t index, count;
    yyjson_val *part;
    yyjson_arr_foreach (content, index, count, part) {
        yyjson_val *words = nb_json_get(part, "text");
        if (!yyjson_is_str(words))
            return false;
        buffer_append(text, text_of(index ? "\n" : ""));
        buffer_append(text, nb_json_string(words));
    }
    return yyjson_is_str(content) || yyjson_is_arr(content);
}

static const char *known_role(yyjson_val *given) {
    static const char *const roles[] = {"system", "developer", "user", "assistant"};
    for (size_t i = 0; i < sizeof roles / sizeof *roles; i++)
        if (yyjson_equals_str(given, roles[i]))
            return roles[i];
    return NULL;
}

/* A key that says something which the model would not get. Names, ids and reasoning may go. */
static const char *lost_key(yyjson_val *message) {
    static const char *const keys[] = {"tool_calls", "function_call", "images", "audio"};
    for (size_t i = 0; i < sizeof keys / sizeof *keys; i++)
        if (yyjson_get_len(nb_json_get(message, keys[i])))
            return keys[i];
    return NULL;
}

static bool load_message(const char *path, size_t number, yyjson_val *message, conversation *talk) {
    const char *role = known_role(nb_json_get(message, "role")), *lost = lost_key(message);
    if (!role)
        return fail("%s: message %zu needs a \"role\" of system, developer, user or assistant", path, number);
    if (lost)
        return fail("%s: message %zu has \"%s\", and this chat takes only text", path, number, lost);
    text_buffer text = {0};
    bool is_text = read_content(nb_json_get(message, "content"), &text);
    bool is_instruction = strcmp(role, "system") == 0 || strcmp(role, "developer") == 0;
    if (is_instruction && !talk->count) { /* so that a full context does not drop it */
        buffer_append(&talk->system, text_of(talk->system.length ? "\n\n" : ""));
        buffer_append(&talk->system, text_in(&text));
    } else {
        add_message(talk, role, text_in(&text));
    }
    free(text.data);
    return is_text || fail("%s: message %zu needs a \"content\" that is text", path, number);
}

static bool load_messages(const char *path, yyjson_val *root, conversation *talk) {
    yyjson_val *list = yyjson_is_obj(root) ? nb_json_get(root, "messages") : root;
    if (!yyjson_is_arr(list))
        return fail("%s is no saved chat: that is a JSON list of {\"role\", \"content\"}", path);
    if (yyjson_arr_size(list) > MAX_MESSAGES)
        return fail("%s has more than %d messages", path, MAX_MESSAGES);
    yyjson_val *system = nb_json_get(root, "system"); /* where Anthropic's requests have it */
    if (system && !yyjson_is_null(system) && !read_content(system, &talk->system))
        return fail("%s: \"system\" must be text", path);
    size_t index, count;
    yyjson_val *message;
    yyjson_arr_foreach (list, index, count, message) {
        if (!load_message(path, index + 1, message, talk))
            return false;
    }
    return true;
}

bool load_conversation(const char *path, conversation *talk) {
    char *text;
    size_t length = 0;
    yyjson_doc *json = NULL;
    bool fine = read_file(path, &text, &length) && read_json_text((nb_text){text, length}, path, &json) &&
                load_messages(path, yyjson_doc_get_root(json), talk);
    yyjson_doc_free(json);
    free(text);
    return fine;
}
