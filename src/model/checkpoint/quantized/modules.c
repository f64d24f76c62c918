/* Finds the tensors of each quantized module, as its format names them, and checks their shapes. */
#include "model/checkpoint/quantized/quantized.h"

#include "format/identify.h"
#include "format/json.h"
#include "model/name_parts.h"

#include <stdlib.h>

enum { WORD_BITS = 32, WORD_BYTES = 4, MAX_PARTS = 5 };

/* The module being read. Its tensors' names are the stem and a suffix. */
typedef struct module {
    const nb_quantization *settings;
    nb_checkpoint *checkpoint;
    nb_arena *arena;                    /* the store's */
    const nb_json_member *mlx_settings; /* sorted */
    size_t mlx_setting_count;
    nb_name stem;
    nb_tensor parts[MAX_PARTS]; /* that the weight is computed from */
    size_t part_count;
    nb_tensor weight;
    uint32_t bits;
} module;

static const nb_tensor *find(const module *self, const char *suffix) {
    return nb_store_find(&self->checkpoint->stored, nb_name_of("%s%s", self->stem.text, suffix).text);
}

static void mark_taken(const module *self, const nb_tensor *tensor) {
    if (tensor)
        self->checkpoint->taken[tensor - nb_store_at(&self->checkpoint->stored, 0)] = true;
}

/* A NULL `type` stands for floats. */
static nb_status need(module *self, const char *suffix, const char *type, const nb_tensor **result) {
    const nb_tensor *tensor = *result = find(self, suffix);
    if (!tensor || !tensor->bytes)
        return NB_FAIL(NB_ERROR_FORMAT, "tensor %s%s is %s", self->stem.text, suffix,
                       tensor ? "empty" : "missing");
    if (type ? strcmp(tensor->type_name, type) != 0 : !tensor->supported)
        return NB_FAIL(NB_ERROR_UNSUPPORTED, "tensor %s has type %s; it must be %s", tensor->name,
                       tensor->type_name, type ? type : "F32, F16 or BF16");
    if (tensor->shape[0] > INT32_MAX / WORD_BITS || nb_tensor_row_count(tensor) > INT32_MAX)
        return NB_FAIL(NB_ERROR_LIMIT, "tensor %s has too many rows or columns", tensor->name);
    mark_taken(self, tensor);
    self->parts[self->part_count++] = *tensor;
    return NB_OK;
}

static nb_status refuse_shape(const nb_tensor *tensor) {
    return NB_FAIL(NB_ERROR_FORMAT,
                   "the shape of tensor %s does not fit its module's other tensors and settings",
                   tensor->name);
}

static nb_status expect_shape(const nb_tensor *tensor, uint64_t rows, uint64_t columns) {
    return tensor->shape[0] == columns && nb_tensor_row_count(tensor) == rows ? NB_OK : refuse_shape(tensor);
}

static bool is_all(const nb_tensor *tensor, uint8_t byte) {
    for (uint64_t i = 0; i < tensor->bytes; i++)
        if (tensor->data[i] != byte)
            return false;
    return true;
}

static void skip_if_zero(const module *self, const char *suffix) {
    const nb_tensor *tensor = find(self, suffix);
    if (tensor && is_all(tensor, 0))
        mark_taken(self, tensor);
}

/* ---- Groups ---- */

static nb_status find_group_size(const module *self, const nb_tensor *scales, nb_coded_matrix *matrix) {
    uint64_t columns = self->weight.shape[0];
    uint32_t groups = matrix->scales.columns;
    uint32_t usual = self->settings->group_size;
    bool is_usual = usual && nb_ceil_div(columns, usual) == groups;
    matrix->group_size = is_usual ? usual : (uint32_t)(columns / groups);
    return is_usual || columns % groups == 0 ? NB_OK : refuse_shape(scales);
}

static uint32_t group_of(const nb_tensor *indices, uint64_t column) {
    uint32_t group;
    memcpy(&group, indices->data + column * sizeof group, sizeof group);
    return group;
}

/* With activation order a group's columns lie anywhere in the row. Sorting them makes it a run again. */
static nb_status sort_columns(module *self, const nb_tensor *indices, const nb_coded_matrix *matrix) {
    uint32_t columns = (uint32_t)self->weight.shape[0];
    NB_TRY(expect_shape(indices, 1, columns));
    uint32_t in_place = 0;
    while (in_place < columns && group_of(indices, in_place) == in_place / matrix->group_size)
        in_place++;
    if (in_place == columns)
        return NB_OK;
    uint32_t *order = nb_arena_array(self->arena, columns, sizeof *order);
    uint32_t *filled = nb_arena_array(self->arena, matrix->scales.columns, sizeof *filled);
    if (!order || !filled)
        return NB_ERROR_MEMORY;
    for (uint32_t column = 0; column < columns; column++) {
        uint64_t group = group_of(indices, column);
        bool has_room = group < matrix->scales.columns && filled[group] < matrix->group_size &&
                        group * matrix->group_size + filled[group] < columns;
        if (!has_room)
            return NB_FAIL(NB_ERROR_FORMAT, "tensor %s does not put %u columns in each group", indices->name,
                           matrix->group_size);
        order[group * matrix->group_size + filled[group]++] = column;
    }
    self->weight.input_order = order;
    return NB_OK;
}

/* Early compressed-tensors saved indices of -1 for a matrix without an order. */
static nb_status repack(module *self, const nb_tensor *scales, const char *order_suffix,
                        nb_coded_matrix matrix) {
    NB_TRY(find_group_size(self, scales, &matrix));
    const nb_tensor *indices = find(self, order_suffix);
    if (indices) {
        NB_TRY(need(self, order_suffix, "I32", &indices));
        NB_TRY(is_all(indices, 0xff) ? NB_OK : sort_columns(self, indices, &matrix));
    }
    self->bits = matrix.bits;
    return nb_repack(matrix, &self->weight, self->arena);
}

/* ---- The formats ---- */

/* AWQ and GPTQ. Scales and zero points are [group][row]. */
static nb_status join_qweight(module *self) {
    const nb_tensor *codes, *scales, *zeros;
    NB_TRY(need(self, ".qweight", "I32", &codes));
    NB_TRY(need(self, ".scales", NULL, &scales));
    NB_TRY(need(self, ".qzeros", "I32", &zeros));
    uint64_t rows = scales->shape[0];
    uint64_t groups = nb_tensor_row_count(scales);
    uint64_t bits = zeros->shape[0] * WORD_BITS / rows;
    bool is_awq = self->settings->method == NB_AWQ;
    bool has_known_bits = bits == 4 || (!is_awq && (bits == 2 || bits == 3 || bits == 8));
    if (!has_known_bits || rows * bits % WORD_BITS)
        return refuse_shape(zeros);
    NB_TRY(expect_shape(zeros, groups, rows * bits / WORD_BITS));
    uint64_t lines = nb_tensor_row_count(codes);
    uint64_t columns = is_awq ? lines : lines * WORD_BITS / bits;
    if (codes->shape[0] != (is_awq ? zeros->shape[0] : rows) || columns * bits % WORD_BITS ||
        columns > INT32_MAX)
        return refuse_shape(codes);
    self->weight = (nb_tensor){.name = codes->name, .rank = 2, .shape = {columns, rows}};
    nb_coded_matrix matrix = {
        .code_order = is_awq ? NB_CODES_AWQ : NB_CODES_GPTQ,
        .codes = codes->data,
        .bits = (uint32_t)bits,
        .scales = nb_plain_rows(scales->rows.type, (uint32_t)rows, (uint32_t)groups, scales->data,
                                scales->rows.column_stride),
        .zeros = {zeros->data, WORD_BYTES, zeros->shape[0] * WORD_BYTES, self->settings->zero_rule}};
    matrix.scales.column_stride = scales->rows.row_stride;
    skip_if_zero(self, ".bias"); /* AutoGPTQ gives every module one */
    return repack(self, scales, ".g_idx", matrix);
}

/* compressed-tensors. Its signed codes and zero points are stored with the middle code added. */
static nb_status join_packed(module *self) {
    const nb_tensor *codes, *scales, *shape = find(self, ".weight_shape");
    bool is_narrow = shape && strcmp(shape->type_name, "I32") == 0;
    NB_TRY(need(self, ".weight_packed", "I32", &codes));
    NB_TRY(need(self, ".weight_scale", NULL, &scales));
    NB_TRY(need(self, ".weight_shape", is_narrow ? "I32" : "I64", &shape));
    NB_TRY(expect_shape(shape, 1, 2));
    uint64_t rows = 0, columns = 0;
    memcpy(&rows, shape->data, shape->bytes / 2);
    memcpy(&columns, shape->data + shape->bytes / 2, shape->bytes / 2);
    uint64_t bits = columns ? codes->shape[0] * WORD_BITS / columns : 0;
    if (bits != 2 && bits != 4 && bits != 8)
        return refuse_shape(codes);
    NB_TRY(expect_shape(codes, rows, nb_ceil_div(columns * bits, WORD_BITS)));
    uint64_t groups = scales->shape[0];
    NB_TRY(scales->rank == 2 ? expect_shape(scales, rows, groups) : refuse_shape(scales));
    self->weight = (nb_tensor){.name = codes->name, .rank = 2, .shape = {columns, rows}};
    nb_coded_matrix matrix = {.codes = codes->data, .bits = (uint32_t)bits, .scales = scales->rows};

    const nb_tensor *zeros = find(self, ".weight_zero_point");
    if (zeros && strcmp(zeros->type_name, "I8") == 0 && is_all(zeros, 0)) { /* early versions kept these */
        mark_taken(self, zeros);
    } else if (zeros || self->settings->needs_zeros) {
        NB_TRY(need(self, ".weight_zero_point", "I32", &zeros));
        NB_TRY(expect_shape(zeros, nb_ceil_div(rows * bits, WORD_BITS), groups));
        matrix.zeros = (nb_zero_points){zeros->data, groups * WORD_BYTES, WORD_BYTES, NB_ZERO_AS_IS};
    }
    return repack(self, scales, ".weight_g_idx", matrix);
}

static int compare_key(const void *key, const void *member) {
    return strcmp(key, ((const nb_json_member *)member)->key.data);
}

/* A module's own settings replace the model's whole, as the arguments of to_quantized. */
static nb_status read_mlx_settings(const module *self, nb_coded_matrix *matrix, bool *is_mxfp4) {
    const nb_json_member *own =
        bsearch(self->stem.text, self->mlx_settings, self->mlx_setting_count, sizeof *own, compare_key);
    yyjson_val *settings = own && yyjson_is_obj(own->value) ? own->value : self->settings->mlx;
    *is_mxfp4 = yyjson_equals_str(nb_json_get(settings, "mode"), "mxfp4");
    matrix->bits = 4;
    matrix->group_size = *is_mxfp4 ? NB_GROUP : 64;
    NB_TRY(nb_config_count(settings, "bits", &matrix->bits));
    return nb_config_count(settings, "group_size", &matrix->group_size);
}

static nb_status join_mlx(module *self) {
    nb_coded_matrix matrix = {0};
    bool is_mxfp4;
    NB_TRY(read_mlx_settings(self, &matrix, &is_mxfp4));
    const nb_tensor *codes, *scales, *biases;
    NB_TRY(need(self, ".weight", "U32", &codes));
    NB_TRY(need(self, ".scales", is_mxfp4 ? "U8" : NULL, &scales));
    uint64_t rows = nb_tensor_row_count(codes);
    uint64_t groups = scales->shape[0];
    uint64_t columns = groups * matrix.group_size;
    NB_TRY(expect_shape(scales, rows, groups));
    if (codes->rank < 2 || columns * matrix.bits != codes->shape[0] * WORD_BITS ||
        (is_mxfp4 && (matrix.bits != 4 || matrix.group_size != NB_GROUP)))
        return refuse_shape(codes);
    matrix.codes = codes->data;
    if (is_mxfp4) {
        matrix.exponents = scales->data;
    } else {
        NB_TRY(need(self, ".biases", NULL, &biases));
        NB_TRY(expect_shape(biases, rows, groups));
        matrix.scales = scales->rows;
        matrix.scales.rows = (uint32_t)rows; /* through all experts */
        matrix.biases = biases->rows;
    }
    self->weight = *codes;
    self->weight.shape[0] = columns;
    self->bits = matrix.bits;
    return nb_repack(matrix, &self->weight, self->arena);
}

/* The stem is the weight's whole name, as fused experts have no ".weight". */
static nb_status join_fp8(module *self) {
    const nb_tensor *values, *scales;
    NB_TRY(need(self, "", "F8_E4M3", &values));
    NB_TRY(need(self, find(self, "_scale_inv") ? "_scale_inv" : "_scale", NULL, &scales));
    skip_if_zero(self, "_zero_point");
    self->weight = *values;
    self->bits = 8;
    return values->rank < 2 ? refuse_shape(values)
                            : nb_scale_fp8(self->settings, scales, &self->weight, self->arena);
}

/* ---- All modules ---- */

static const struct {
    nb_method method;
    const char *name; /* for messages */
    const char *type; /* of the tensor that marks a module */
    const char *suffix;
    nb_status (*join)(module *self);
} formats[] = {
    {NB_AWQ, "AWQ", "I32", ".qweight", join_qweight},
    {NB_GPTQ, "GPTQ", "I32", ".qweight", join_qweight},
    {NB_COMPRESSED_TENSORS, "compressed-tensors", "I32", ".weight_packed", join_packed},
    {NB_COMPRESSED_TENSORS, "FP8", "F8_E4M3", "", join_fp8},
    {NB_FP8, "FP8", "F8_E4M3", "", join_fp8},
    {NB_MLX, "MLX", "U32", ".weight", join_mlx},
};

/* FP8 kernels round their inputs with these, and Nibble's inputs are rounded as for any checkpoint. Zero
 * points of zero have the type of the weights, and must not be taken for some. */
static bool is_unused_by_fp8(const nb_tensor *tensor) {
    static const char *const endings[] = {".input_scale", ".input_zero_point", ".input_scale_ub",
                                          "activation_scale"};
    for (size_t i = 0; i < NB_COUNT(endings); i++)
        if (nb_ends_with(tensor->name, endings[i]))
            return true;
    return nb_ends_with(tensor->name, "_zero_point") && strcmp(tensor->type_name, "F8_E4M3") == 0 &&
           is_all(tensor, 0);
}

static nb_status add_weight(module *self, const char *suffix, nb_buffer *weights) {
    nb_tensor *weight = &self->weight;
    if (weight->input_order && strstr(self->stem.text, "expert"))
        return nb_in_file(self->stem.text, nb_refuse_ordered_experts());
    NB_TRY(nb_tensor_add_sources(weight, self->parts, self->part_count, self->arena));
    nb_store_release(&self->checkpoint->stored, weight);
    weight->name = nb_arena_format(self->arena, "%s%s", self->stem.text, *suffix ? ".weight" : "");
    return weight->name ? nb_buffer_append(weights, weight, sizeof *weight) : NB_ERROR_MEMORY;
}

static nb_status join_module(module *self, const nb_tensor *tensor, nb_buffer *weights) {
    size_t length = strlen(tensor->name);
    bool is_skipped = nb_is_vision_or_audio(tensor->name) || nb_predicts_ahead(tensor->name);
    if (length > NB_NAME_BYTES - sizeof ".weight_zero_point" || is_skipped)
        return NB_OK;
    for (size_t i = 0; i < NB_COUNT(formats); i++) {
        if (formats[i].method != self->settings->method)
            continue;
        if (formats[i].join == join_fp8 && is_unused_by_fp8(tensor)) {
            mark_taken(self, tensor);
            break;
        }
        if (strcmp(tensor->type_name, formats[i].type) != 0 || !nb_ends_with(tensor->name, formats[i].suffix))
            continue;
        self->stem = nb_name_of("%.*s", (int)(length - strlen(formats[i].suffix)), tensor->name);
        self->part_count = 0;
        NB_TRY(formats[i].join(self));
        if (self->bits < 8 || self->weight.rows.type == NB_Q8_0)
            self->checkpoint->store->packing = formats[i].name;
        return add_weight(self, formats[i].suffix, weights);
    }
    return NB_OK;
}

/* A weight that has the name of its codes takes their place. */
static nb_status store_weights(nb_checkpoint *checkpoint, const nb_tensor *weights, size_t count) {
    nb_store *stored = &checkpoint->stored;
    nb_buffer added = {0};
    nb_status status = NB_OK;
    for (size_t i = 0; status == NB_OK && i < count; i++) {
        const nb_tensor *codes = nb_store_find(stored, weights[i].name);
        bool *taken = codes ? &checkpoint->taken[codes - nb_store_at(stored, 0)] : NULL;
        if (taken && *taken) {
            *nb_store_change(stored, codes) = weights[i];
            *taken = false;
        } else {
            status = nb_buffer_append(&added, &weights[i], sizeof *weights);
        }
    }
    for (size_t i = 0; status == NB_OK && i < added.length / sizeof *weights; i++)
        status = nb_store_add(stored, ((const nb_tensor *)added.data)[i]);
    nb_buffer_free(&added);
    return status == NB_OK ? nb_store_index(stored) : status;
}

nb_status nb_quantization_join(const nb_quantization *quantization, nb_checkpoint *checkpoint) {
    nb_store *stored = &checkpoint->stored;
    size_t count = nb_store_count(stored);
    checkpoint->taken =
        nb_arena_array(&stored->metadata.arena, 2 * count, sizeof(bool)); /* and for the added */
    if (!checkpoint->taken)
        return NB_ERROR_MEMORY;
    if (quantization->method == NB_UNQUANTIZED)
        return NB_OK;
    module self = {
        .settings = quantization, .checkpoint = checkpoint, .arena = &checkpoint->store->metadata.arena};
    nb_json_member *mlx_settings;
    NB_TRY(
        nb_json_members(quantization->mlx, &stored->metadata.arena, &mlx_settings, &self.mlx_setting_count));
    self.mlx_settings = mlx_settings;
    nb_buffer weights = {0};
    nb_status status = NB_OK;
    for (size_t i = 0; status == NB_OK && i < count; i++)
        status = join_module(&self, nb_store_at(stored, i), &weights);
    if (status == NB_OK)
        status =
            store_weights(checkpoint, (const nb_tensor *)weights.data, weights.length / sizeof(nb_tensor));
    nb_buffer_free(&weights);
    return status;
}
