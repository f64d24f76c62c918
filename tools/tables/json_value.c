#include "json_parts.h"

#include <stdlib.h>

/* ---- Parsing ---- */

nb_status parse_json(nb_text text, nb_json_bounds bounds, yyjson_doc **parsed, nb_json_fault *fault) {
    yyjson_read_flag flags = NB_JSON_AS_PYTHON | YYJSON_READ_NUMBER_AS_RAW;
    nb_status status = nb_json_read_text(text, flags, bounds, parsed, fault);
    bool may_mend = status == NB_ERROR_FORMAT && text.length;
    char *mended = may_mend ? memcpy(allocated(malloc(text.length)), text.data, text.length) : NULL;
    if (mended && nb_json_mend_surrogates(mended, text.length))
        status = nb_json_read_text((nb_text){mended, text.length}, flags, bounds, parsed, fault);
    free(mended);
    if (status == NB_ERROR_MEMORY)
        allocated(NULL);
    return status;
}

/* ---- Cells ---- */

void add_json_cell(row *to, size_t column, yyjson_val *value) {
    if (yyjson_is_str(value)) {
        add_cell(to, column, nb_json_string(value), false);
        return;
    }
    size_t length;
    char *written = allocated(yyjson_val_write(value, 0, &length));
    add_cell(to, column, (nb_text){written, length}, true);
    free(written);
}

size_t column_of_key(table *input, nb_text key) {
    const size_t *known = look_up_name(&input->column_of_key, key);
    if (known)
        return *known;
    index_name(&input->column_of_key, key, input->header.count);
    add_cell(&input->header, input->header.count, key, false);
    return input->header.count - 1;
}

static void add_items(const table *input, yyjson_val *list, row *next) {
    size_t count = yyjson_arr_size(list), names = input->given_names.count;
    if (!names)
        next->error = format_text("the row is not a JSON object; --columns names the items of a list");
    else if (count != names)
        next->error = format_text("the row has %zu item%s, but there are %zu columns", count,
                                  count == 1 ? "" : "s", names);
    yyjson_arr_iter items = yyjson_arr_iter_with(list);
    for (size_t i = 0; i < count && !next->error; i++)
        add_json_cell(next, i, yyjson_arr_iter_next(&items));
}

void add_json_cells(table *input, yyjson_val *value, row *next) {
    yyjson_obj_iter keys = yyjson_obj_iter_with(value);
    for (yyjson_val *key; input->header.count <= MAX_COLUMNS && (key = yyjson_obj_iter_next(&keys));)
        add_json_cell(next, column_of_key(input, nb_json_string(key)), yyjson_obj_iter_get_val(key));
    if (yyjson_is_arr(value))
        add_items(input, value, next);
    else if (yyjson_is_str(value))
        add_json_cell(next, column_of_key(input, text_of(input->wanted.items[0])), value);
    else if (!yyjson_is_obj(value))
        next->error = format_text("the row is not a JSON object");
}
