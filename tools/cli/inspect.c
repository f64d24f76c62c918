#include "cli.h"
#include "hub.h"

#include <stdlib.h>
#include <string.h>

enum { NAME_COLUMNS = 48, VALUE_COLUMNS = 70, SHAPE_COLUMNS = 20 };

/* Prints at most `limit` columns and returns how many. JSON's escapes keep a file's text from steering
 * the terminal. */
static int print_value(const json_t *value, bool quoted, int limit) {
    char *text = json_dumps(value, JSON_ENCODE_ANY | JSON_ENSURE_ASCII | JSON_REAL_PRECISION(15));
    if (!text)
        return printf("?");
    size_t quote = !quoted && json_is_string(value);
    size_t length = strlen(text) - 2 * quote;
    int columns = length > (size_t)limit ? printf("%.*s...", limit - 3, text + quote)
                                         : printf("%.*s", (int)length, text + quote);
    free(text);
    return columns;
}

static void print_column(const json_t *value, int columns) {
    int used = print_value(value, false, 4 * columns);
    printf("%*s", used < columns ? columns - used : 1, "");
}

static void print_metadata(json_t *metadata) {
    const char *key;
    json_t *value;
    json_object_foreach (metadata, key, value) {
        json_t *name = json_string(key);
        print_column(name, NAME_COLUMNS);
        json_decref(name);
        const json_t *first = json_object_get(value, "first");
        int used = first ? printf("%.0f items: ", json_number_value(json_object_get(value, "count"))) : 0;
        print_value(first ? first : value, true, VALUE_COLUMNS - used);
        putchar('\n');
    }
}

static void print_sections(const json_t *sections) {
    for (size_t i = 0; i < json_array_size(sections); i++) {
        const json_t *section = json_array_get(sections, i);
        printf("section%-5zu%-24s%12.0f bytes at %.0f\n", i,
               json_string_value(json_object_get(section, "type")),
               json_number_value(json_object_get(section, "bytes")),
               json_number_value(json_object_get(section, "offset")));
    }
    if (json_array_size(sections))
        putchar('\n');
}

/* Only the tensors of LiteRT files have a "quantization", which may be null. */
static void print_remarks(const json_t *tensor) {
    const json_t *quantization = json_object_get(tensor, "quantization");
    const char *per = json_string_value(json_object_get(quantization, "per"));
    const char *refusal = json_string_value(json_object_get(tensor, "refusal"));
    double block = json_number_value(json_object_get(quantization, "block"));
    if (per && strcmp(per, "other") != 0) {
        printf("  %s scale per %s", json_string_value(json_object_get(quantization, "scale_type")), per);
        if (block > 0)
            printf(" of %.0f", block);
    }
    if (refusal)
        printf("  (no gather: %s)", refusal);
    else if (json_is_true(json_object_get(quantization, "offset_binary")))
        printf(", offset-binary");
    else if (!quantization && !json_is_true(json_object_get(tensor, "supported")))
        printf("  (type not supported)");
}

static void print_tensors(const json_t *tensors) {
    for (size_t i = 0; i < json_array_size(tensors); i++) {
        const json_t *tensor = json_array_get(tensors, i);
        print_column(json_object_get(tensor, "name"), NAME_COLUMNS);
        print_column(json_object_get(tensor, "type"), 9);
        print_column(json_object_get(tensor, "shape"), SHAPE_COLUMNS);
        printf("%12.0f bytes", json_number_value(json_object_get(tensor, "bytes")));
        print_remarks(tensor);
        putchar('\n');
    }
}

static bool print_table(const char *text) {
    json_error_t error;
    json_t *file = json_loads(text, JSON_ALLOW_NUL, &error);
    if (!file)
        return fail("cannot show the description (--json prints it): %s", error.text);
    const json_t *tensors = json_object_get(file, "tensors");
    double parameters = json_number_value(json_object_get(file, "parameters"));
    double bytes = json_number_value(json_object_get(file, "bytes"));
    print_metadata(json_object_get(file, "metadata"));
    putchar('\n');
    print_sections(json_object_get(file, "sections"));
    print_tensors(tensors);
    printf("\n%s: %zu tensors, %.0f parameters, %.1f MB, %.2f bits a parameter\n",
           json_string_value(json_object_get(file, "format")), json_array_size(tensors), parameters,
           bytes / 1e6, parameters > 0 ? 8 * bytes / parameters : 0);
    json_decref(file);
    return true;
}

static outcome inspect(char **arguments, size_t count) {
    (void)count;
    char *path = NULL;
    char *text = NULL;
    bool done = resolve_any_model(arguments[0], &path) && check(nb_inspect(path, &text));
    if (done && common.json)
        puts(text);
    else if (done)
        done = print_table(text);
    nb_free(text);
    free(path);
    return done ? DONE : FAILED;
}

const command inspect_command = {
    .name = "inspect",
    .arguments = "FILE",
    .least_arguments = 1,
    .most_arguments = 1,
    .summary = "List the metadata and tensors of a GGUF, safetensors or LiteRT file, or a checkpoint",
    .example = "nibble inspect model-Q4_K_M.gguf",
    .run = inspect,
};
