#include "common/common.h"

#include <stdlib.h>
#include <string.h>

enum { NAME_COLUMNS = 48, VALUE_COLUMNS = 70, SHAPE_COLUMNS = 20 };

static const char *text_at(yyjson_val *object, const char *key) {
    return yyjson_get_str(nb_json_get(object, key));
}

static double number_at(yyjson_val *object, const char *key) {
    return yyjson_get_num(nb_json_get(object, key));
}

/* Prints at most `limit` columns and returns how many. JSON's escapes keep a file's text from steering
 * the terminal. */
static int print_value(yyjson_val *value, bool quoted, int limit) {
    char *text = allocated(yyjson_val_write(value, YYJSON_WRITE_ESCAPE_UNICODE, NULL));
    size_t quote = !quoted && yyjson_is_str(value);
    size_t length = strlen(text) - 2 * quote;
    int columns = length > (size_t)limit ? printf("%.*s...", limit - 3, text + quote)
                                         : printf("%.*s", (int)length, text + quote);
    free(text);
    return columns;
}

static void print_column(yyjson_val *value, int columns) {
    int used = print_value(value, false, 4 * columns);
    printf("%*s", used < columns ? columns - used : 1, "");
}

static void print_metadata(yyjson_val *metadata) {
    yyjson_obj_iter keys = yyjson_obj_iter_with(metadata);
    for (yyjson_val *key; (key = yyjson_obj_iter_next(&keys));) {
        print_column(key, NAME_COLUMNS);
        yyjson_val *value = yyjson_obj_iter_get_val(key);
        yyjson_val *first = nb_json_get(value, "first");
        int used = first ? printf("%.10g items: ", number_at(value, "count")) : 0;
        print_value(first ? first : value, true, VALUE_COLUMNS - used);
        putchar('\n');
    }
}

static void print_sections(yyjson_val *list) {
    size_t count = 0;
    yyjson_arr_iter sections = yyjson_arr_iter_with(list);
    for (yyjson_val *section; (section = yyjson_arr_iter_next(&sections)); count++)
        printf("section%-5zu%-24s%12.0f bytes at %.0f\n", count, text_at(section, "type"),
               number_at(section, "bytes"), number_at(section, "offset"));
    if (count)
        putchar('\n');
}

/* Only the tensors of LiteRT files have a "quantization", which may be null. */
static void print_remarks(yyjson_val *tensor) {
    yyjson_val *quantization = nb_json_get(tensor, "quantization");
    const char *per = text_at(quantization, "per");
    const char *refusal = text_at(tensor, "refusal");
    double block = number_at(quantization, "block");
    if (per && strcmp(per, "other") != 0) {
        printf("  %s scale per %s", text_at(quantization, "scale_type"), per);
        if (block > 0)
            printf(" of %.0f", block);
    }
    if (refusal)
        printf("  (no gather: %s)", refusal);
    else if (yyjson_is_true(nb_json_get(quantization, "offset_binary")))
        printf(", offset-binary");
    else if (!quantization && !yyjson_is_true(nb_json_get(tensor, "supported")))
        printf("  (type not supported)");
}

static void print_shape(yyjson_val *shape) {
    int used = printf("[");
    for (size_t i = 0; i < yyjson_arr_size(shape); i++)
        used += printf("%s%.0f", i ? ", " : "", yyjson_get_num(yyjson_arr_get(shape, i)));
    printf("%-*s", used + 1 < SHAPE_COLUMNS ? SHAPE_COLUMNS - used : 2, "]");
}

static void print_tensors(yyjson_val *list) {
    yyjson_arr_iter tensors = yyjson_arr_iter_with(list);
    for (yyjson_val *tensor; (tensor = yyjson_arr_iter_next(&tensors));) {
        print_column(nb_json_get(tensor, "name"), NAME_COLUMNS);
        print_column(nb_json_get(tensor, "type"), 9);
        print_shape(nb_json_get(tensor, "shape"));
        printf("%12.0f bytes", number_at(tensor, "bytes"));
        print_remarks(tensor);
        putchar('\n');
    }
}

/* The library wrote the text, so only memory can fail. */
static void print_table(const char *text) {
    yyjson_doc *description = allocated(yyjson_read(text, strlen(text), 0));
    yyjson_val *file = yyjson_doc_get_root(description);
    yyjson_val *tensors = nb_json_get(file, "tensors");
    double parameters = number_at(file, "parameters");
    double bytes = number_at(file, "bytes");
    print_metadata(nb_json_get(file, "metadata"));
    putchar('\n');
    print_sections(nb_json_get(file, "sections"));
    print_tensors(tensors);
    printf("\n%s: %zu tensors, %.0f parameters, %.1f MB, %.2f bits a parameter\n", text_at(file, "format"),
           yyjson_arr_size(tensors), parameters, bytes / 1e6, parameters > 0 ? 8 * bytes / parameters : 0);
    yyjson_doc_free(description);
}

static outcome inspect(char **arguments, size_t count) {
    (void)count;
    char *path = NULL;
    char *text = NULL;
    bool done = resolve_model(arguments[0], NB_FOR_MODEL, true, &path) && check(nb_inspect(path, &text));
    if (done && common.json)
        puts(text);
    else if (done)
        print_table(text);
    nb_free(text);
    nb_free(path);
    return done ? DONE : FAILED;
}

const command inspect_command = {
    .name = "inspect",
    .arguments = "FILE",
    .min_arguments = 1,
    .max_arguments = 1,
    .summary = "List the metadata and tensors of a GGUF, safetensors or LiteRT file, or a checkpoint",
    .example = "nibble inspect model-Q4_K_M.gguf",
    .run = inspect,
};
