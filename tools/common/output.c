#include "common.h"

#include <ctype.h>
#include <errno.h>
#include <stdarg.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>
#include <utf8proc.h>

/* The C0 and C1 controls and DEL. Returns its bytes, or 0 if the text does not start with one. */
static size_t control_bytes(const uint8_t *text, size_t length) {
    if (*text == '\t' || *text == '\n')
        return 0;
    if (*text < 0x20 || *text == 0x7F)
        return 1;
    return *text == 0xC2 && length > 1 && text[1] >= 0x80 && text[1] <= 0x9F ? 2 : 0;
}

void print_safely(FILE *to, nb_text text) {
    if (!text.length)
        return;
    const uint8_t *bytes = (const uint8_t *)text.data;
    size_t written = 0;
    for (size_t at = isatty(fileno(to)) ? 0 : text.length; at < text.length; at++) {
        size_t control = control_bytes(bytes + at, text.length - at);
        if (!control)
            continue;
        fwrite(bytes + written, 1, at - written, to);
        at += control - 1;
        written = at + 1;
        if (bytes[at] != '\r') /* as a rule it is half of a newline */
            fprintf(to, "\\u%04x", bytes[at]);
    }
    fwrite(bytes + written, 1, text.length - written, to);
}

__attribute__((format(printf, 2, 0))) static void write_line(const char *start, const char *format,
                                                             va_list arguments) {
    char line[2048] = "";
    size_t used = (size_t)snprintf(line, sizeof line, "%s", start);
    vsnprintf(line + used, sizeof line - used, format, arguments);
    for (char *c = line; *c; c++)
        if (iscntrl((unsigned char)*c))
            *c = ' ';
    size_t length = strlen(line);
    line[length] = '\n';
    clear_progress();
    print_safely(stderr, (nb_text){line, length + 1});
}

void tell(const char *format, ...) {
    va_list arguments;
    va_start(arguments, format);
    write_line("", format, arguments);
    va_end(arguments);
}

bool fail(const char *format, ...) {
    va_list arguments;
    va_start(arguments, format);
    write_line("nibble: ", format, arguments);
    va_end(arguments);
    return false;
}

outcome wrong_usage(const char *format, ...) {
    va_list arguments;
    va_start(arguments, format);
    write_line("nibble: ", format, arguments);
    va_end(arguments);
    return WRONG_USAGE;
}

bool check(nb_status status) {
    return status == NB_OK || fail("%s", status == NB_ERROR_CANCELLED ? "interrupted" : nb_error_message());
}

void *allocated(void *allocation) {
    if (!allocation) {
        fail("out of memory");
        exit(FAILED);
    }
    return allocation;
}

char *format_text(const char *format, ...) {
    va_list arguments;
    va_start(arguments, format);
    char *text;
    int length = vasprintf(&text, format, arguments);
    va_end(arguments);
    return allocated(length < 0 ? NULL : text);
}

size_text format_size(uint64_t bytes) {
    static const char *const units[] = {"B", "kB", "MB", "GB", "TB", "PB", "EB"};
    double number = (double)bytes;
    size_t unit = 0;
    for (; number >= 999.95; unit++)
        number /= 1000;
    size_text size;
    snprintf(size.text, sizeof size.text, "%.*f %s", unit ? 1 : 0, number, units[unit]);
    return size;
}

FILE *temporary_file(void) {
    const char *folder = getenv("TMPDIR");
    folder = folder && *folder ? folder : P_tmpdir;
    char *path = format_text("%s/nibble-XXXXXX", folder);
    int file = mkstemp(path);
    if (file < 0)
        fail("cannot create a temporary file in %s: %s", folder, strerror(errno));
    else
        unlink(path);
    free(path);
    return file < 0 ? NULL : allocated(fdopen(file, "w+"));
}

bool is_utf8(const char *string) {
    return utf8proc_decompose((const uint8_t *)string, 0, NULL, 0, UTF8PROC_NULLTERM) >= 0;
}

bool flush_output(void) {
    return (fflush(stdout) == 0 && !ferror(stdout)) || fail("cannot write the output: %s", strerror(errno));
}

static void *allocate_json(void *context, size_t bytes) {
    (void)context;
    return allocated(malloc(bytes));
}

static void *reallocate_json(void *context, void *memory, size_t old_bytes, size_t bytes) {
    (void)context, (void)old_bytes;
    return allocated(realloc(memory, bytes));
}

static void free_json(void *context, void *memory) {
    (void)context;
    free(memory);
}

yyjson_mut_doc *new_json(void) {
    yyjson_mut_doc *json = yyjson_mut_doc_new(&(yyjson_alc){allocate_json, reallocate_json, free_json, NULL});
    yyjson_mut_doc_set_root(json, yyjson_mut_obj(json));
    return json;
}

bool print_json(yyjson_mut_doc *json) {
    yyjson_write_err error;
    char *text = yyjson_mut_write_opts(json, YYJSON_WRITE_INF_AND_NAN_AS_NULL, NULL, NULL, &error);
    yyjson_mut_doc_free(json);
    if (!text)
        return fail("cannot write the result as JSON: %s", error.msg);
    print_safely(stdout, text_of(text));
    putchar('\n');
    free(text);
    return flush_output();
}
