/* A checkpoint's files about generating and pooling, through to an answer and a vector. */
#include "../c/uses.h"
#include "support.h"

static void use_embedding(nb_session *session) {
    nb_table table = {.size = sizeof table, .truncate = true, .cells = &texts[2], .rows = 1, .columns = 1};
    nb_row_result *results;
    if (succeeded(nb_embed(session, &table, &results)))
        nb_free(results);
}

static void use_published_settings(nb_session *session) {
    const nb_prompt prompt = {.size = sizeof prompt, .text = texts[2]};
    nb_generation *generation;
    const nb_piece *piece;
    if (!succeeded(nb_generation_create(session, &prompt, NULL, &generation)))
        return;
    while (succeeded(nb_generation_next(generation, &piece)) && !piece->finish)
        continue;
    nb_generation_free(generation);
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size) {
    unpack(data, size);
    nb_model_options options = {.size = sizeof options, .device = "cpu", .threads = 1, .type = "keep"};
    nb_model *model;
    nb_session *session;
    if (!succeeded(nb_model_open(in_folder("."), &options, &model)))
        return 0;
    if (succeeded(nb_session_create(model, &small_session, &session))) {
        use_published_settings(session);
        use_embedding(session);
        nb_session_free(session);
    }
    nb_model_close(model);
    return 0;
}
