/* Decides which tensors of a LiteRT file the gather can read, and gives each a name of its own. */
#include "base/numbers.h"
#include "format/identify.h"
#include "format/litert.h"

#include <stdlib.h>

enum { OFFSET_BINARY_ZERO = 8, MAX_EXTENT = 1 << 30 };

/* Whether every value is `wanted`, which is 0 or 8. False too if they cannot be read. */
static bool all_equal(const nb_litert_array *array, uint8_t wanted) {
    size_t bits;
    switch (array->type) {
    case NB_LITERT_INT4:
    case NB_LITERT_UINT4: bits = 4; break;
    case NB_LITERT_INT8:
    case NB_LITERT_UINT8: bits = 8; break;
    case NB_LITERT_INT16: bits = 16; break;
    case NB_LITERT_INT32: bits = 32; break;
    case NB_LITERT_INT64: bits = 64; break;
    default: return false;
    }
    uint64_t nibbles = nb_size_mul(array->count, bits / 4);
    if (nb_ceil_div(nibbles, 2) != array->data.bytes || (array->type == NB_LITERT_INT4 && wanted))
        return false;
    for (uint64_t i = 0; i < nibbles; i++) {
        unsigned nibble = array->data.data[i / 2] >> i % 2 * 4 & 15;
        bool is_lowest_of_value = i % (bits / 4) == 0;
        if (nibble != (is_lowest_of_value ? wanted : 0))
            return false;
    }
    return true;
}

/* These fill in part of a table, or return why the gather cannot read it. */

static const char *take_values(const nb_litert_tensor *tensor, nb_int4_table *table) {
    const nb_litert_array *values = &tensor->values;
    if (values->type == NB_LITERT_INT2)
        return "it is INT2";
    if (tensor->external)
        return "its values are in an external buffer";
    if (tensor->sparse)
        return "it is sparse";
    if (values->rank < 2)
        return "it has fewer than two dimensions";
    table->rows = values->shape[0];
    table->width = table->rows ? values->count / table->rows : 0;
    if (table->width % 2 && table->rows > 1)
        return "its width is odd, so every other row starts inside a byte";
    if (nb_ceil_div(values->count, 2) != values->data.bytes)
        return "its buffer does not match its shape";
    if (table->rows > MAX_EXTENT || table->width > MAX_EXTENT)
        return "it has more than 2^30 rows or columns";
    table->data = nb_host(values->data.data, values->data.bytes);
    return NULL;
}

static const char *take_scales(const nb_litert_tensor *tensor, nb_int4_table *table) {
    const nb_litert_array *scales = &tensor->scales;
    switch (tensor->scaling) {
    case NB_SCALING_NONE: return "it has no scales";
    case NB_SCALING_COLUMN: return "its scales run along columns";
    case NB_SCALING_OTHER: return "its quantization is custom, or has scales along several axes";
    case NB_SCALING_TENSOR: break;
    case NB_SCALING_ROW: table->scale_block = table->width; break;
    case NB_SCALING_BLOCK:
        if (!tensor->block || tensor->values.shape[tensor->values.rank - 1] % tensor->block)
            return "its rows are not whole blocks";
        table->scale_block = tensor->block;
    }
    if (scales->type != NB_LITERT_FLOAT32 && scales->type != NB_LITERT_FLOAT16)
        return "its scales are neither FLOAT32 nor FLOAT16";
    if (!scales->data.bytes)
        return "its scales are not stored in the model";
    table->scale_type = scales->type == NB_LITERT_FLOAT32 ? NB_F32 : NB_F16;
    uint64_t count = table->scale_block ? tensor->values.count / table->scale_block : 1;
    /* Blocks down the columns would need as many scales, in another shape. */
    bool by_rows = count == 1 || scales->rank < 2 || scales->shape[0] == table->rows;
    if (!by_rows || scales->count != count ||
        scales->data.bytes != count * nb_facts(table->scale_type).block_bytes)
        return "its scales do not match its shape";
    table->scales = nb_host(scales->data.data, scales->data.bytes);
    return NULL;
}

static const char *take_zero_points(const nb_litert_tensor *tensor, nb_int4_table *table) {
    const nb_litert_array *points = &tensor->zero_points;
    /* MediaPipe's converter adds zero points when it makes the nibbles unsigned, but keeps the type. */
    table->offset_binary = tensor->values.type == NB_LITERT_UINT4 ||
                           (tensor->from_mediapipe && points->count && !all_equal(points, 0));
    if (table->offset_binary)
        return points->count && all_equal(points, OFFSET_BINARY_ZERO)
                   ? NULL
                   : "it is unsigned, and its zero points are not all 8";
    return !points->count || all_equal(points, 0) ? NULL : "its zero points are not all 0";
}

static int compare_numbers(uint32_t a, uint32_t b) {
    return (a > b) - (a < b);
}

static int by_name_and_graph(const void *left, const void *right) {
    const nb_litert_tensor *a = *(nb_litert_tensor *const *)left, *b = *(nb_litert_tensor *const *)right;
    int order = strcmp(a->name, b->name);
    order = order ? order : compare_numbers(a->section, b->section);
    return order ? order : compare_numbers(a->subgraph, b->subgraph);
}

/* Ties keep the file's order, so that names do not depend on the C library. */
static int by_name_and_place(const void *left, const void *right) {
    const nb_litert_tensor *a = *(nb_litert_tensor *const *)left, *b = *(nb_litert_tensor *const *)right;
    int order = by_name_and_graph(left, right);
    return order ? order : (a > b) - (a < b);
}

static int by_table_name(const void *left, const void *right) {
    return strcmp((*(nb_litert_tensor *const *)left)->table_name,
                  (*(nb_litert_tensor *const *)right)->table_name);
}

/* Copies the values of the tensor that has `suffix` after this one's name, if its graph has one. */
static nb_status take_companion(const nb_litert *file, const nb_litert_tensor *tensor, const char *suffix,
                                nb_litert_array *values) {
    char *name = malloc(strlen(tensor->name) + strlen(suffix) + 1);
    if (!name)
        return NB_FAIL_MEMORY();
    stpcpy(stpcpy(name, tensor->name), suffix);
    nb_litert_tensor *wanted =
        &(nb_litert_tensor){.name = name, .section = tensor->section, .subgraph = tensor->subgraph};
    nb_litert_tensor **found = bsearch(&wanted, file->tables, nb_litert_tensor_count(file),
                                       sizeof(nb_litert_tensor *), by_name_and_graph);
    if (found)
        *values = (*found)->values;
    free(name);
    return NB_OK;
}

static nb_status make_table(nb_litert *file, nb_litert_tensor *tensor) {
    if (tensor->scaling == NB_SCALING_NONE) {
        NB_TRY(take_companion(file, tensor, "_quantized_scale", &tensor->scales));
        NB_TRY(take_companion(file, tensor, "_quantized_zp", &tensor->zero_points));
        tensor->from_mediapipe = tensor->scales.count > 0;
        if (tensor->from_mediapipe)
            tensor->scaling = tensor->scales.count == 1 ? NB_SCALING_TENSOR : NB_SCALING_ROW;
    }
    NB_TRY(nb_litert_spend(file, tensor->zero_points.data.bytes));
    tensor->table_name = tensor->name;
    tensor->table.size = sizeof tensor->table;
    tensor->refusal = take_values(tensor, &tensor->table);
    if (!tensor->refusal)
        tensor->refusal = take_scales(tensor, &tensor->table);
    if (!tensor->refusal)
        tensor->refusal = take_zero_points(tensor, &tensor->table);
    return NB_OK;
}

/* Graphs that share a buffer each have their own copy of its scales. */
static nb_status compare_tables(nb_litert *file, const nb_litert_tensor *first,
                                const nb_litert_tensor *second, bool *same) {
    const nb_int4_table *a = &first->table, *b = &second->table;
    *same = first->refusal == second->refusal && a->data.data == b->data.data && a->rows == b->rows &&
            a->width == b->width && a->offset_binary == b->offset_binary && a->scale_type == b->scale_type &&
            a->scale_block == b->scale_block && a->scales.bytes == b->scales.bytes;
    if (*same && a->scales.data != b->scales.data) {
        NB_TRY(nb_litert_spend(file, a->scales.bytes));
        *same = memcmp(a->scales.data, b->scales.data, a->scales.bytes) == 0;
    }
    return NB_OK;
}

/* Keeps the tables among the sorted tensors. Of those with one name, a repeat is dropped, and any other
 * after the first gets "#2", "#3" and so on. A name that has a '#' already always gets a number, so that
 * none can clash. */
static nb_status name_tables(nb_litert *file) {
    nb_litert_tensor *previous = NULL;
    size_t number = 0;
    for (size_t i = 0; i < nb_litert_tensor_count(file); i++) {
        nb_litert_tensor *tensor = file->tables[i];
        if (!tensor->table_name)
            continue;
        bool same = previous && strcmp(previous->name, tensor->name) == 0;
        number = same ? number : 0;
        if (same)
            NB_TRY(compare_tables(file, previous, tensor, &same));
        if (same) {
            tensor->table_name = previous->table_name;
            continue;
        }
        if (++number > 1 || strchr(tensor->name, '#'))
            tensor->table_name = nb_arena_format(&file->metadata.arena, "%s#%zu", tensor->name, number);
        if (!tensor->table_name)
            return NB_ERROR_MEMORY;
        file->tables[file->table_count++] = previous = tensor;
    }
    qsort(file->tables, file->table_count, sizeof(nb_litert_tensor *), by_table_name);
    return NB_OK;
}

nb_status nb_litert_find_tables(nb_litert *file) {
    nb_litert_tensor *tensors = (nb_litert_tensor *)file->tensors.data;
    size_t count = nb_litert_tensor_count(file);
    file->tables = nb_arena_array(&file->metadata.arena, count, sizeof(nb_litert_tensor *));
    if (!file->tables)
        return NB_ERROR_MEMORY;
    for (size_t i = 0; i < count; i++)
        file->tables[i] = &tensors[i];
    qsort(file->tables, count, sizeof(nb_litert_tensor *), by_name_and_place);
    for (size_t i = 0; i < count; i++) {
        uint8_t type = tensors[i].values.type;
        if (type == NB_LITERT_INT4 || type == NB_LITERT_UINT4 || type == NB_LITERT_INT2)
            NB_TRY(make_table(file, &tensors[i]));
    }
    return name_tables(file);
}

static nb_status load(const char *path, nb_litert *file) {
    NB_TRY(nb_mapping_open(path, &file->mapping));
    if (nb_identify(file->mapping) != NB_FILE_LITERTLM)
        NB_TRY(nb_expect_kind(file->mapping, path, NB_FILE_TFLITE));
    NB_TRY(nb_in_file(path, nb_litert_read(file)));
    NB_TRY(nb_in_file(path, nb_litert_find_tables(file)));
    return nb_mapping_check(file->mapping.data);
}

nb_status nb_litert_open(const char *path, nb_litert **result) {
    NB_REQUIRE(path && result, "path or file is NULL");
    *result = NULL;
    nb_litert *file = calloc(1, sizeof *file);
    if (!file)
        return NB_FAIL_MEMORY();
    nb_status status = load(path, file);
    if (status == NB_OK)
        *result = file;
    else
        nb_litert_close(file);
    return status;
}

void nb_litert_close(nb_litert *file) {
    if (!file)
        return;
    nb_buffer_free(&file->sections);
    nb_buffer_free(&file->tensors);
    nb_metadata_free(&file->metadata);
    nb_mapping_close(&file->mapping);
    free(file);
}

const char *nb_litert_table_name(const nb_litert *file, size_t index) {
    return file && index < file->table_count ? file->tables[index]->table_name : NULL;
}

nb_status nb_litert_get_table(const nb_litert *file, const char *name, const nb_int4_table **table) {
    NB_REQUIRE(file && name && table, "file, name or table is NULL");
    *table = NULL;
    nb_litert_tensor *wanted = &(nb_litert_tensor){.table_name = name};
    nb_litert_tensor **found =
        bsearch(&wanted, file->tables, file->table_count, sizeof(nb_litert_tensor *), by_table_name);
    NB_REQUIRE(found, "there is no INT4 table named \"%.400s\"", name);
    if ((*found)->refusal)
        return NB_FAIL(NB_ERROR_UNSUPPORTED, "table \"%.400s\" cannot be gathered: %s", name,
                       (*found)->refusal);
    *table = &(*found)->table;
    return NB_OK;
}
