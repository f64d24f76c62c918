#include "history.h"

#include <errno.h>
#include <fcntl.h>
#include <stdlib.h>
#include <sys/file.h>
#include <sys/stat.h>
#include <unistd.h>

/* A longer entry is a pasted document, which nobody would fetch with an arrow key. */
enum { MAX_ENTRY_BYTES = 16 << 10, MAX_FILE_BYTES = 1 << 20 };

/* The XDG specification says to ignore a relative path. NULL if there is no home. */
static char *history_path(void) {
    const char *state = getenv("XDG_STATE_HOME"), *home = getenv("HOME");
    if (state && *state == '/')
        return format_text("%s/nibble/history", state);
    return home && *home ? format_text("%s/.local/state/nibble/history", home) : NULL;
}

/* What fails here shows when the file is opened. */
static void make_private_folder(char *path) {
    for (char *slash = path; (slash = strchr(slash + 1, '/'));) {
        *slash = '\0';
        bool is_ours = !strchr(slash + 1, '/');
        if (mkdir(path, S_IRWXU) != 0 && is_ours)
            chmod(path, S_IRWXU);
        *slash = '/';
    }
}

static FILE *open_private_file(const char *path) {
    int file = open(path, O_RDWR | O_APPEND | O_CREAT | O_CLOEXEC | O_NOCTTY, S_IRUSR | S_IWUSR);
    struct stat status;
    bool is_open = file >= 0 && fstat(file, &status) == 0;
    if (is_open && S_ISREG(status.st_mode) && fchmod(file, S_IRUSR | S_IWUSR) == 0)
        return allocated(fdopen(file, "a+"));
    if (!is_open || S_ISREG(status.st_mode)) /* a link to /dev/null is a way to ask for no history */
        tell("The history is not kept: cannot open %s: %s", path, strerror(errno));
    if (file >= 0)
        close(file);
    return NULL;
}

/* Reads the file's last lines. If it has grown large, they become all of it. */
static void read_latest(FILE *file, text_buffer *lines) {
    fseeko(file, 0, SEEK_END);
    off_t size = ftello(file);
    bool is_large = size > MAX_FILE_BYTES;
    fseeko(file, is_large ? size - MAX_FILE_BYTES / 2 : 0, SEEK_SET);
    for (int byte = 0; is_large && byte != '\n' && byte != EOF;)
        byte = getc(file);
    char block[BUFSIZ];
    while (!feof(file) && !ferror(file))
        buffer_append(lines, (nb_text){block, fread(block, 1, sizeof block, file)});
    fseeko(file, 0, SEEK_END);
    if (is_large && ftruncate(fileno(file), 0) == 0)
        fwrite(text_in(lines).data, 1, lines->length, file);
    fflush(file);
}

FILE *open_history(void (*remember)(const char *entry)) {
    char *path = history_path();
    if (!path)
        return NULL;
    make_private_folder(path);
    FILE *file = open_private_file(path);
    free(path);
    if (!file)
        return NULL;
    text_buffer lines = {0};
    flock(fileno(file), LOCK_EX);
    read_latest(file, &lines);
    flock(fileno(file), LOCK_UN);
    for (char *rest = lines.data, *line; (line = strsep(&rest, "\n"));) {
        yyjson_doc *json = *line == '"' ? yyjson_read(line, strlen(line), 0) : NULL;
        if (json)
            remember(yyjson_get_str(yyjson_doc_get_root(json)));
        yyjson_doc_free(json);
    }
    free(lines.data);
    return file;
}

void add_to_history(FILE *file, nb_text entry) {
    if (!file || entry.length > MAX_ENTRY_BYTES)
        return;
    yyjson_mut_doc *json = new_json();
    yyjson_mut_doc_set_root(json, yyjson_mut_strn(json, entry.data, entry.length));
    flock(fileno(file), LOCK_EX);
    yyjson_mut_write_fp(file, json, YYJSON_WRITE_NEWLINE_AT_END, NULL, NULL);
    fflush(file);
    flock(fileno(file), LOCK_UN);
    yyjson_mut_doc_free(json);
}
