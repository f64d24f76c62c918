/* The tables of types and layouts, and what happens when a back end lacks a layout. */
#include "backend/device.h"
#include "devices.h"

#define TYPE(name, ...) NB_##name,
static const nb_type types[] = {NB_FOR_QUANTIZED_TYPES(TYPE)};

/* Counts a use of each stored bit that a field has for `count` numbers. */
static void claim_field(nb_bit_field field, uint32_t count, uint8_t *uses) {
    assert_true(field.run != 2 && (field.run & (field.run - 1)) == 0);
    assert_true(field.bits <= 8 && (field.bits & (field.bits - 1)) == 0);
    assert_int_equal(count * field.bits % (8 * field.run), 0);
    for (size_t bit = 0; bit < (size_t)count * field.bits; bit++)
        uses[(size_t)field.offset * 8 + bit]++;
}

/* The same for a field of which each of a block's groups has `count` numbers. */
static void claim_group_field(nb_group_field field, uint32_t count, uint8_t *uses) {
    for (size_t group = 0; group < NB_GROUPS_PER_SUPER_BLOCK; group++)
        for (size_t i = 0; i < (field.stride ? count : 1); i++)
            for (size_t bit = 0; bit < field.bits; bit++)
                uses[field.offset + group * field.group_stride + i * field.stride + bit]++;
}

static void claim_codes_and_scales(nb_type_facts facts, uint8_t *uses) {
    if (nb_has_grid(facts.layout)) {
        assert_int_equal(256 << facts.grid.high_indices.bits, nb_grid_size(facts.layout));
        claim_group_field(facts.grid.low_indices, nb_grid_indices(facts.layout), uses);
        claim_group_field(facts.grid.high_indices, nb_grid_indices(facts.layout), uses);
        claim_group_field(facts.grid.signs, NB_GROUP_OCTETS, uses);
        claim_group_field(facts.grid.scales, 2, uses);
        return;
    }
    assert_int_equal(facts.codes.low.bits + facts.codes.high.bits, nb_code_bits(facts.layout));
    claim_field(facts.codes.low, facts.block_values, uses);
    claim_field(facts.codes.high, facts.block_values, uses);
    claim_field(facts.scales.low, nb_byte_scales(facts.layout), uses);
    claim_field(facts.scales.high, nb_byte_scales(facts.layout), uses);
}

static void a_type_reads_each_stored_bit_once(void **state) {
    (void)state;
    for (size_t i = 0; i < NB_COUNT(types); i++) {
        nb_type_facts facts = nb_facts(types[i]);
        assert_true(nb_layout_exists(facts.layout));
        assert_true(nb_header_bytes(facts.layout) <= NB_MAX_HEADER_BYTES);
        uint8_t uses[2 * 8 * NB_SUPER_BLOCK] = {0};
        claim_codes_and_scales(facts, uses);
        claim_field((nb_bit_field){facts.header_offset, 8, 1},
                    nb_header_bytes(facts.layout) - nb_byte_scales(facts.layout), uses);
        for (size_t bit = 0; bit < sizeof uses; bit++)
            if (uses[bit] != (bit / 8 < facts.block_bytes))
                fail_msg("%s reads byte %zu %d times", facts.name, bit / 8, uses[bit]);
    }
}

/* People choose a type to save memory. */
static void a_layout_is_little_larger_than_its_type(void **state) {
    (void)state;
    for (size_t i = 0; i < NB_COUNT(types); i++) {
        nb_type_facts facts = nb_facts(types[i]);
        assert_true(nb_block_bytes(facts.layout) <=
                    (nb_has_grid(facts.layout) ? 1.13 : 1.04) * facts.block_bytes);
    }
}

/* WebGPU keeps matrices in buffers of their own: see test_webgpu.c. */
static void packed_weights_are_little_larger(void **state) {
    nb_device *device = open_or_skip(state);
    enum { SIDE = 1024 };
    for (size_t i = 0; i < NB_COUNT(types); i++) {
        nb_packed matrix = {nb_facts(types[i]).layout, SIDE, SIDE, .experts = 1};
        double ratio =
            (double)device->backend->packed_bytes(&matrix) / (double)(SIDE * nb_row_bytes(types[i], SIDE));
        assert_true(ratio >= 1 && ratio <= (nb_has_grid(matrix.layout) ? 1.2 : 1.1));
    }
    nb_device_close(device);
}

static void supports_the_layouts_that_exist(void **state) {
    nb_device *device = open_or_skip(state);
    for (size_t i = 0; i < NB_COUNT(types); i++)
        assert_ok(nb_device_check_type(device, types[i]));
    nb_layout seven_bits = (nb_layout)NB_LAYOUT_OF(7, NB_GROUP, NB_SCALE_F16, false, NB_CODEBOOK_NONE);
    assert_false(device->backend->supports(seven_bits));
    nb_device_close(device);
}

static bool lacks_six_bits(nb_layout layout) {
    return nb_code_bits(layout) != 6;
}

static void assert_refused(nb_status status) {
    assert_int_equal(status, NB_ERROR_UNSUPPORTED);
    assert_string_equal(nb_error_message(), "the cpu device lacks the layout 6_I8, which Q6_K weights need");
}

static void a_missing_layout_is_refused_by_name(void **state) {
    nb_device *device = open_or_skip(state);
    nb_backend lacking = *device->backend;
    lacking.supports = lacks_six_bits;
    device->backend = &lacking;
    static const uint8_t block[sizeof(nb_block_q6_k)];
    nb_weights weights = {sizeof weights, NB_Q6_K, 1, NB_SUPER_BLOCK, .data = nb_host(block, sizeof block)};
    nb_matrix *matrix;
    assert_refused(nb_matrix_create(device, &weights, &matrix));
    assert_null(matrix);

    float hidden[NB_SUPER_BLOCK] = {0}, logit = 7;
    uint32_t id = 0;
    nb_selection selection = {sizeof selection,  .hidden = nb_host(hidden, sizeof hidden),
                              .hidden_count = 1, .ids = nb_host(&id, sizeof id),
                              .id_count = 1,     .output = nb_host(&logit, sizeof logit)};
    assert_refused(nb_selected_logits(device, &weights, &selection));
    assert_true(logit == 7);
    weights.type = NB_Q4_K;
    assert_ok(nb_selected_logits(device, &weights, &selection));
    assert_true(logit == 0);
    nb_device_close(device);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(a_type_reads_each_stored_bit_once),
        cmocka_unit_test(a_layout_is_little_larger_than_its_type),
        ON_DEVICE(packed_weights_are_little_larger, "cpu"),
        ON_DEVICE(packed_weights_are_little_larger, "cuda"),
        ON_EVERY_DEVICE(supports_the_layouts_that_exist),
        ON_DEVICE(a_missing_layout_is_refused_by_name, "cpu"),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
