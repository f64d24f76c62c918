/* A table. The first byte picks its extension and the options that it is read with. */
#include "support.h"
#include "tables/writer.h"

#include <stdlib.h>
#include <unistd.h>

static void expect_json(const table *input, const row *source) {
    row added = {0};
    add_name(&added, "error");
    char *text = NULL;
    size_t length = 0;
    table_writer writer;
    open_writer(&writer, FORMAT_JSON, &input->header, &added);
    writer.to = open_memstream(&text, &length);
    begin_row(&writer, source);
    write_text(&writer, source->error);
    fclose(writer.to);
    yyjson_doc *parsed = yyjson_read(text, length, NB_JSON_AS_PYTHON);
    expect(parsed != NULL, "that a row is written as JSON");
    yyjson_doc_free(parsed);
    free(text);
    close_writer(&writer);
    clear_row(&added);
}

static void read_rows(table *input) {
    row next = {0};
    uint64_t place = 0;
    for (uint64_t i = 0; i < input->rows; i++) {
        expect(read_row(input, &next), "as many rows as were counted");
        expect(next.place > place, "each row once, and in order");
        expect(next.error || wanted_text(input, &next, 0).length, "a text or an error");
        expect_json(input, &next);
        place = next.place;
    }
    while (read_row(input, &next))
        expect(!filled_width(&next), "that only empty rows are left");
    clear_row(&next);
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size) {
    static const char *const names[] = {"table", "table.csv", "table.tsv", "table.json"};
    static const char *wanted = "text";
    if (!size)
        return 0;
    unpack(data, 0); /* makes the folder */
    const char *path = in_folder(names[data[0] & 3]);
    FILE *file = fopen(path, "wb");
    expect(file && fwrite(data + 1, 1, size - 1, file) == size - 1 && fclose(file) == 0, "a scratch file");
    table input = {.wanted = {&wanted, 1},
                   .quoting = (quoting)(data[0] >> 2 & 3),
                   .plain_lines = data[0] & 16,
                   .encoding = data[0] & 32 ? "UTF-16" : NULL};
    if (data[0] & 64)
        add_list(&input.given_names, data[0] & 128 ? "text" : "id,text");
    if (open_table(&input, path))
        read_rows(&input);
    close_table(&input);
    unlink(path);
    return 0;
}
