/* What the loader makes of a tensor's stored type. */
#include "devices.h"
#include "model/load/place.h"

enum { ROWS = 2, COLUMNS = 512, Q3_K_ROW_BYTES = 220 };

typedef struct one_matrix {
    nb_store store;
    nb_loader loader;
    nb_packed matrix;
} one_matrix;

static void want_q3_k(one_matrix *model) {
    static const uint8_t blocks[ROWS * Q3_K_ROW_BYTES];
    *model = (one_matrix){.loader.store = &model->store};
    nb_tensor tensor = {"blk.0.ffn_up.weight", .rank = 2, .shape = {COLUMNS, ROWS, 1, 1}, .data = blocks,
                        .bytes = sizeof blocks};
    assert_ok(nb_tensor_set_rows(&tensor, NB_Q3_K, Q3_K_ROW_BYTES));
    assert_ok(nb_store_add(&model->store, tensor));
    assert_ok(nb_store_index(&model->store));
    nb_want_matrix(&model->loader, 0, "ffn_up", nb_shape(ROWS, COLUMNS), &model->matrix);
    assert_ok(nb_loader_check(&model->loader));
}

static void free_model(one_matrix *model) {
    nb_loader_free(&model->loader);
    nb_store_close(&model->store);
}

/* Q3_K's layout takes 114 bytes for a block that is stored in 110. */
static void sizes_are_those_of_the_file(void **state) {
    (void)state;
    one_matrix model;
    want_q3_k(&model);
    assert_int_equal(nb_stored_row_bytes(&model.loader, &model.matrix), Q3_K_ROW_BYTES);
    free_model(&model);
}

static void a_missing_layout_is_refused_by_name(void **state) {
    nb_device *device = open_or_skip(state);
    nb_backend floats_only = *device->backend;
    floats_only.supports = nb_holds_floats;
    device->backend = &floats_only;
    one_matrix model;
    want_q3_k(&model);
    assert_int_equal(nb_check_layouts(&model.loader, device), NB_ERROR_UNSUPPORTED);
    assert_string_equal(
        nb_error_message(),
        "tensor blk.0.ffn_up.weight: the cpu device lacks the layout 3_I8, which Q3_K weights need");
    free_model(&model);
    nb_device_close(device);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(sizes_are_those_of_the_file),
        ON_DEVICE(a_missing_layout_is_refused_by_name, "cpu"),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
