#include "model/compact.h"

#include "base/error.h"
#include "format/gguf.h"
#include "format/gguf_writer.h"
#include "quant/quantize.h"

#include <math.h>

enum { SLICE_VALUES = 2 << 20 };

typedef struct writer {
    const nb_store *source;
    nb_progress progress;
    FILE *file;
    const char *path;
    nb_pool *pool;
    nb_type *types;
    nb_buffer bytes;
    uint64_t done; /* of the source's bytes */
    uint64_t total;
} writer;

/* The output layer's error reaches the logits undamped, so it gets more bits: Q6_K, unless the padding of
 * its last block makes that no smaller than Q8_0. */
static nb_type choose_type(const nb_store *source, const nb_tensor *tensor) {
    if (tensor->rank < 2)
        return NB_F32;
    const nb_tensor *output = nb_store_find(source, "output.weight");
    if (tensor != (output ? output : nb_store_find(source, "token_embd.weight")))
        return NB_Q4_K;
    return nb_row_bytes(NB_Q6_K, tensor->shape[0]) < nb_row_bytes(NB_Q8_0, tensor->shape[0]) ? NB_Q6_K
                                                                                             : NB_Q8_0;
}

static nb_status put(const writer *out, const void *data, size_t bytes) {
    return fwrite(data, 1, bytes, out->file) == bytes ? NB_OK : NB_FAIL_SYSTEM("cannot write %s", out->path);
}

nb_status nb_report_quantizing(nb_progress progress, uint64_t done, uint64_t total) {
    if (progress.report && !progress.report(progress.user, "quantizing", done, total))
        return NB_FAIL(NB_ERROR_CANCELLED, "quantizing was cancelled");
    return NB_OK;
}

static nb_status expand_vector(const nb_rows *rows, float *values) {
    nb_decode_row(rows, 0, values);
    for (uint32_t i = 0; i < rows->columns; i++)
        if (!isfinite(values[i]))
            return NB_FAIL(NB_ERROR_FORMAT, "a weight is NaN or infinite");
    return NB_OK;
}

static nb_status put_tensor(writer *out, const nb_tensor *tensor, nb_type type) {
    const nb_rows *rows = &tensor->rows;
    uint64_t row_count = nb_tensor_row_count(tensor);
    uint64_t row_bytes = nb_trimmed_row_bytes(type, rows->columns);
    uint64_t slice_rows = nb_ceil_div(SLICE_VALUES, rows->columns);
    for (uint64_t first = 0; first < row_count; first += slice_rows) {
        size_t count = NB_MIN(slice_rows, row_count - first);
        NB_TRY(nb_buffer_reserve(&out->bytes, count * row_bytes));
        void *slice = out->bytes.data;
        nb_status status = type == NB_F32 ? expand_vector(rows, slice)
                                          : nb_quantize_rows(out->pool, rows, first, count, type, slice);
        if (status != NB_OK) {
            nb_prefix_error("cannot quantize tensor %s", tensor->name);
            return status;
        }
        NB_TRY(put(out, slice, count * row_bytes));
        nb_store_release(out->source, tensor);
        out->done += count * rows->row_stride;
        NB_TRY(nb_report_quantizing(out->progress, out->done, out->total));
    }
    static const char zeros[NB_GGUF_ALIGNMENT];
    return put(out, zeros, -(row_count * row_bytes) % NB_GGUF_ALIGNMENT);
}

static nb_status put_model(writer *out) {
    size_t count = nb_store_count(out->source);
    for (size_t i = 0; i < count; i++) {
        out->types[i] = choose_type(out->source, nb_store_at(out->source, i));
        out->total += nb_store_at(out->source, i)->bytes;
    }
    NB_TRY(nb_report_quantizing(out->progress, 0, out->total));
    NB_TRY(nb_gguf_header(out->source, out->types, &out->bytes));
    NB_TRY(put(out, out->bytes.data, out->bytes.length));
    nb_buffer_free(&out->bytes);
    for (size_t i = 0; i < count; i++)
        NB_TRY(put_tensor(out, nb_store_at(out->source, i), out->types[i]));
    return NB_OK;
}

nb_status nb_compact_write(nb_store *source, const nb_model_options *options, FILE *file, const char *path) {
    NB_TRY(nb_metadata_add_u32(&source->metadata, NB_KEY_COMPACT_VERSION, NB_COMPACT_VERSION));
    writer out = {.source = source, .progress = options->progress, .file = file, .path = path};
    out.types = nb_arena_array(&source->metadata.arena, nb_store_count(source), sizeof *out.types);
    if (!out.types)
        return NB_ERROR_MEMORY;
    NB_TRY(nb_pool_create(options->threads, &out.pool));
    nb_status status = put_model(&out);
    nb_pool_free(out.pool);
    nb_buffer_free(&out.bytes);
    return status;
}
