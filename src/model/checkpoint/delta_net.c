/* A checkpoint's gated delta nets, with their value heads put in GGUF's order: see value_heads.h. */
#include "model/checkpoint/checkpoint.h"

#include "backend/ops.h"
#include "format/computed.h"
#include "model/value_heads.h"

#include <math.h>

/* ---- Settings ---- */

static nb_status read_size(const nb_checkpoint *checkpoint, const char *name, uint32_t max, uint32_t *value) {
    NB_TRY(nb_config_count(checkpoint->config, name, value));
    if (*value > max)
        return NB_FAIL(NB_ERROR_LIMIT, "%s is %u, past the limit of %u", name, *value, max);
    return NB_OK;
}

static nb_status check_gate(const nb_checkpoint *checkpoint) {
    const char *gate = "silu";
    NB_TRY(nb_config_text(checkpoint->config, "output_gate_type", &gate));
    if (strcmp(gate, "silu") != 0 && strcmp(gate, "swish") != 0)
        return NB_FAIL(NB_ERROR_UNSUPPORTED, "output_gate_type \"%s\" is not supported, only silu", gate);
    return NB_OK;
}

nb_status nb_checkpoint_add_delta_net(nb_checkpoint *checkpoint, nb_delta_config net) {
    NB_TRY(check_gate(checkpoint));
    NB_TRY(read_size(checkpoint, "linear_num_key_heads", NB_MAX_HEADS, &net.key_heads));
    NB_TRY(read_size(checkpoint, "linear_num_value_heads", NB_MAX_HEADS, &net.value_heads));
    NB_TRY(read_size(checkpoint, "linear_key_head_dim", NB_MAX_DELTA_HEAD_SIZE, &net.key_size));
    NB_TRY(read_size(checkpoint, "linear_value_head_dim", NB_MAX_DELTA_HEAD_SIZE, &net.value_size));
    NB_TRY(read_size(checkpoint, "linear_conv_kernel_dim", NB_DELTA_TAPS, &net.taps));
    if (net.value_heads % net.key_heads)
        return NB_FAIL(NB_ERROR_FORMAT,
                       "linear_num_value_heads in config.json is not a multiple of linear_num_key_heads");
    checkpoint->plan.delta = net;

    NB_TRY(nb_checkpoint_add_count(checkpoint, "ssm.group_count", net.key_heads));
    NB_TRY(nb_checkpoint_add_count(checkpoint, "ssm.time_step_rank", net.value_heads));
    NB_TRY(nb_checkpoint_add_count(checkpoint, "ssm.state_size", net.key_size));
    NB_TRY(nb_checkpoint_add_count(checkpoint, "ssm.inner_size", net.value_heads * net.value_size));
    return nb_checkpoint_add_count(checkpoint, "ssm.conv_kernel", net.taps);
}

/* ---- Matrices ---- */

static uint32_t place_count(nb_value_heads heads) {
    return heads.first + heads.key_heads * heads.per_key_head * heads.size;
}

static bool orders_differ(nb_value_heads heads) {
    return heads.key_heads > 1 && heads.per_key_head > 1;
}

static nb_status need_matrix(nb_checkpoint *checkpoint, int layer, const char *stored_name, uint32_t rows,
                             uint32_t columns, nb_tensor *matrix) {
    const nb_tensor *stored;
    NB_TRY(nb_checkpoint_need(checkpoint, layer, stored_name, false, &stored));
    if (stored->rank != 2 || stored->rows.rows != rows || stored->rows.columns != columns)
        return NB_FAIL(NB_ERROR_FORMAT, "tensor %s is not %u x %u, as the model's settings need",
                       stored->name, rows, columns);
    *matrix = *stored;
    return NB_OK;
}

static nb_status reorder_rows(nb_tensor *matrix, nb_value_heads heads, nb_arena *arena) {
    uint32_t count = matrix->rows.rows;
    uint32_t *rows = nb_arena_array(arena, count, sizeof *rows);
    if (!rows)
        return NB_ERROR_MEMORY;
    for (uint32_t i = 0; i < count; i++)
        rows[i] = nb_checkpoint_place(heads, i);
    return nb_tensor_select_rows(matrix, rows, count, arena);
}

static nb_status take_projection(nb_checkpoint *checkpoint, int layer, const char *stored_name,
                                 const char *name, nb_value_heads heads) {
    nb_tensor matrix;
    NB_TRY(
        need_matrix(checkpoint, layer, stored_name, place_count(heads), checkpoint->decoder.width, &matrix));
    if (orders_differ(heads))
        NB_TRY(reorder_rows(&matrix, heads, &checkpoint->store->metadata.arena));
    return nb_checkpoint_add(checkpoint, layer, name, matrix);
}

typedef struct column_move {
    nb_recipe recipe;
    nb_tensor source;
    nb_value_heads heads;
} column_move;

static nb_status move_heads(const nb_recipe *recipe, uint64_t first, uint32_t count, uint8_t *out) {
    const column_move *self = (const column_move *)recipe;
    nb_type type = self->source.rows.type;
    uint64_t head_bytes = nb_row_bytes(type, self->heads.size);
    nb_reader reader = {0};
    nb_rows rows;
    nb_status status = nb_tensor_read(&self->source, first, count, &reader, &rows);
    for (uint32_t row = 0; status == NB_OK && row < count; row++) {
        for (uint32_t column = 0; column < rows.columns; column += self->heads.size) {
            uint64_t offset = nb_row_bytes(type, nb_checkpoint_place(self->heads, column));
            memcpy(out, nb_row_data(&rows, row) + offset, head_bytes);
            out += head_bytes;
        }
    }
    nb_buffer_free(&reader.room);
    return status;
}

static nb_status reorder_inputs(nb_tensor *matrix, nb_value_heads heads, nb_arena *arena) {
    uint32_t *order = nb_arena_array(arena, matrix->rows.columns, sizeof *order);
    if (!order)
        return NB_ERROR_MEMORY;
    for (uint32_t j = 0; j < matrix->rows.columns; j++)
        order[j] = nb_gguf_place(heads, matrix->input_order ? matrix->input_order[j] : j);
    matrix->input_order = order;
    return NB_OK;
}

/* Only whole blocks can move without a second rounding. Where one spans heads, the inputs move instead. */
static nb_status reorder_columns(nb_tensor *matrix, nb_value_heads heads, nb_arena *arena) {
    if (matrix->input_order || heads.size % nb_facts(matrix->rows.type).block_values)
        return reorder_inputs(matrix, heads, arena);
    column_move *self = nb_arena_array(arena, 1, sizeof *self);
    if (!self)
        return NB_ERROR_MEMORY;
    *self = (column_move){{.compute = move_heads}, *matrix, heads};
    NB_TRY(nb_tensor_set_recipe(matrix, matrix->rows.type, &self->recipe));
    return nb_tensor_add_sources(matrix, &self->source, 1, arena);
}

static nb_status take_output(nb_checkpoint *checkpoint, int layer, nb_value_heads heads) {
    nb_tensor matrix;
    NB_TRY(need_matrix(checkpoint, layer, "linear_attn.out_proj.weight", checkpoint->decoder.width,
                       place_count(heads), &matrix));
    if (orders_differ(heads))
        NB_TRY(reorder_columns(&matrix, heads, &checkpoint->store->metadata.arena));
    return nb_checkpoint_add(checkpoint, layer, "ssm_out.weight", matrix);
}

/* ---- Small tensors, which are copied ---- */

/* Gives `*values` the `per_place` floats that the tensor has for each place. */
static nb_status take_floats(nb_checkpoint *checkpoint, int layer, const char *stored_name, const char *name,
                             nb_value_heads heads, uint32_t per_place, float **values) {
    const nb_tensor *stored;
    NB_TRY(nb_checkpoint_need(checkpoint, layer, stored_name, false, &stored));
    uint32_t places = place_count(heads);
    uint64_t count = stored->shape[0] * nb_tensor_row_count(stored);
    if (stored->recipe || !stored->rank || stored->shape[stored->rank - 1] != places ||
        count != (uint64_t)places * per_place)
        return NB_FAIL(NB_ERROR_FORMAT, "tensor %s is not %u x %u floats, as the model's settings need",
                       stored->name, places, per_place);
    bool is_vector = stored->rank == 1;
    NB_TRY(is_vector ? nb_checkpoint_add_vector(checkpoint, layer, name, places, values)
                     : nb_checkpoint_add_matrix(checkpoint, layer, name, places, per_place, values));
    for (uint32_t place = 0; place < places; place++) {
        uint64_t first = (uint64_t)nb_checkpoint_place(heads, place) * per_place;
        for (uint32_t i = 0; i < per_place; i++)
            (*values)[place * per_place + i] = nb_load_float(stored->rows.type, stored->data, first + i);
    }
    nb_store_release(&checkpoint->stored, stored);
    return NB_OK;
}

static nb_status take_decays(nb_checkpoint *checkpoint, int layer, nb_value_heads heads) {
    float *biases, *rates;
    NB_TRY(take_floats(checkpoint, layer, "linear_attn.dt_bias", "ssm_dt.bias", heads, 1, &biases));
    NB_TRY(take_floats(checkpoint, layer, "linear_attn.A_log", "ssm_a", heads, 1, &rates));
    for (uint32_t head = 0; head < place_count(heads); head++)
        rates[head] = -expf(rates[head]);
    return NB_OK;
}

nb_status nb_checkpoint_take_delta_net(nb_checkpoint *checkpoint, int layer) {
    const nb_delta_config *net = &checkpoint->plan.delta;
    nb_value_heads heads = {net->key_heads, net->value_heads / net->key_heads, .size = 1};
    nb_value_heads values = heads;
    values.size = net->value_size;
    nb_value_heads channels = values;
    channels.first = 2 * net->key_heads * net->key_size;

    NB_TRY(nb_checkpoint_take_weight(checkpoint, layer, "input_layernorm", "attn_norm"));
    NB_TRY(take_projection(checkpoint, layer, "linear_attn.in_proj_qkv.weight", "attn_qkv.weight", channels));
    NB_TRY(take_projection(checkpoint, layer, "linear_attn.in_proj_z.weight", "attn_gate.weight", values));
    NB_TRY(take_projection(checkpoint, layer, "linear_attn.in_proj_a.weight", "ssm_alpha.weight", heads));
    NB_TRY(take_projection(checkpoint, layer, "linear_attn.in_proj_b.weight", "ssm_beta.weight", heads));
    float *taps;
    NB_TRY(take_floats(checkpoint, layer, "linear_attn.conv1d.weight", "ssm_conv1d.weight", channels,
                       net->taps, &taps));
    NB_TRY(take_decays(checkpoint, layer, heads));
    NB_TRY(nb_checkpoint_take(checkpoint, layer,
                              (nb_module){"linear_attn.norm", "ssm_norm", .norm_from_one = true}));
    return take_output(checkpoint, layer, values);
}
