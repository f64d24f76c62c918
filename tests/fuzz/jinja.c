/* A template, with the variables that seeds.py wrote. */
#include "text/jinja/jinja.h"
#include "format/json.h"
#include "support.h"
#include "text/unicode.h"

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size) {
    static yyjson_mut_doc *variables;
    if (!variables) {
        yyjson_doc *file;
        expect(nb_json_read(".", "variables.json", true, &file) == NB_OK, "the variables");
        variables = yyjson_doc_mut_copy(file, NULL);
        yyjson_doc_free(file);
    }
    nb_jinja_input input = {.variables = yyjson_mut_doc_get_root(variables)};
    nb_marked_text marked = {0};
    if (succeeded(nb_jinja_render((nb_text){(const char *)data, size}, input, &marked)))
        expect(nb_utf8_check(nb_buffer_text(&marked.text)) == NB_OK &&
                   marked.is_literal.length == marked.text.length,
               "UTF-8 with a mark for each byte");
    nb_marked_text_free(&marked);
    return 0;
}
