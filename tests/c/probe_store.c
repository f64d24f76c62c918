/* probe_store PATH TYPE OUT [LORA]: opens a model's store and writes every supported tensor, in order, to OUT
 * as float32. Prints a line for each single number or string ("key NAME VALUE") and for each tensor
 * ("tensor NAME TYPE SUPPORTED BYTES SHAPE..."), with tabs between the fields. */
#include "format/computed.h"
#include "model/load/source.h"

#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>

static void print_value(const nb_value *value) {
    const nb_text *text = value->items;
    if (value->is_array)
        return;
    if (value->type != NB_VALUE_STRING)
        printf("key\t%s\t%.9g\n", value->key, nb_value_number(value, 0));
    else if (!memchr(text->data, '\n', text->length))
        printf("key\t%s\t%.*s\n", value->key, (int)text->length, text->data);
}

static bool dump_tensor(const nb_tensor *tensor, FILE *out) {
    printf("tensor\t%s\t%s\t%d\t%" PRIu64, tensor->name, tensor->type_name, tensor->supported, tensor->bytes);
    for (uint32_t i = tensor->rank; i-- > 0;)
        printf("\t%" PRIu64, tensor->shape[i]);
    printf("\n");
    if (!tensor->supported || !tensor->bytes)
        return true;
    size_t columns = tensor->rows.columns;
    float *values = malloc(2 * columns * sizeof *values);
    nb_reader reader = {0};
    nb_rows rows;
    bool written = values && nb_tensor_read(tensor, 0, nb_tensor_row_count(tensor), &reader, &rows) == NB_OK;
    if (!written)
        fprintf(stderr, "%s\n", nb_error_message());
    for (uint64_t row = 0; written && row < nb_tensor_row_count(tensor); row++) {
        nb_decode_row(&rows, row, values + columns);
        for (size_t j = 0; j < columns; j++)
            values[tensor->input_order ? tensor->input_order[j] : j] = values[columns + j];
        written = fwrite(values, sizeof *values, columns, out) == columns;
    }
    nb_buffer_free(&reader.room);
    free(values);
    return written;
}

int main(int argc, char **argv) {
    FILE *out = argc == 4 || argc == 5 ? fopen(argv[3], "wb") : NULL;
    if (!out)
        return 2;
    nb_store store = {0};
    const char *type;
    bool ok = nb_source_open(argv[1], &(nb_model_options){.type = argv[2], .lora = argv[4]}, false, &store,
                             &type) == NB_OK;
    if (!ok)
        fprintf(stderr, "%s\n", nb_error_message());
    for (size_t i = 0; ok && i < nb_metadata_count(&store.metadata); i++)
        print_value(nb_metadata_at(&store.metadata, i));
    for (size_t i = 0; ok && i < nb_store_count(&store); i++)
        ok = dump_tensor(nb_store_find(&store, nb_store_at(&store, i)->name), out);
    nb_store_close(&store);
    return fclose(out) == 0 && ok ? 0 : 1;
}
