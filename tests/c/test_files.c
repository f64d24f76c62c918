/* Cut and changed copies of small model files are refused or read within bounds, and quantizing can be
 * cancelled. The sanitizers see what the assertions cannot. */
#include "format/gguf.h"
#include "model/load/source.h"
#include "json/read.h"

#include <setjmp.h>
#include <stdarg.h>

#include <cmocka.h>
#include <ftw.h>
#include <glob.h>
#include <stdlib.h>
#include <unistd.h>

enum { WIDTH = 8, MUTATIONS = 1500 };

static char folder[] = "/tmp/nibble-test-XXXXXX";

static void write_file(const char *path, const void *data, size_t bytes) {
    unlink(path); /* rewriting a file makes some file systems flush it */
    FILE *file = fopen(path, "wb");
    assert_non_null(file);
    assert_int_equal(fwrite(data, 1, bytes, file), bytes);
    assert_int_equal(fclose(file), 0);
}

static nb_buffer read_file(const char *path) {
    nb_mapping file;
    nb_buffer content = {0};
    assert_int_equal(nb_mapping_open(path, &file), NB_OK);
    assert_int_equal(nb_buffer_append(&content, file.data, file.bytes), NB_OK);
    nb_mapping_close(&file);
    return content;
}

static int write_checkpoint(void **state) {
    (void)state;
    assert_non_null(mkdtemp(folder));
    assert_int_equal(chdir(folder), 0);
    static const char config[] =
        "{\"model_type\": \"llama\", \"hidden_size\": 8, \"intermediate_size\": 8, \"vocab_size\": 8,"
        " \"num_hidden_layers\": 1, \"num_attention_heads\": 2,"
        " \"tie_word_embeddings\": true, \"rope_scaling\": {\"rope_type\": \"llama3\", \"factor\": 8,"
        " \"low_freq_factor\": 1, \"high_freq_factor\": 4}}";
    write_file("config.json", config, strlen(config));
    static const char *const names[] = {"norm",
                                        "layers.0.input_layernorm",
                                        "layers.0.post_attention_layernorm",
                                        "embed_tokens",
                                        "layers.0.self_attn.q_proj",
                                        "layers.0.self_attn.k_proj",
                                        "layers.0.self_attn.v_proj",
                                        "layers.0.self_attn.o_proj",
                                        "layers.0.mlp.gate_proj",
                                        "layers.0.mlp.up_proj",
                                        "layers.0.mlp.down_proj"};
    yyjson_mut_doc *json = yyjson_mut_doc_new(NULL);
    yyjson_mut_val *header = yyjson_mut_obj(json);
    int bytes = 0;
    for (size_t i = 0; i < NB_COUNT(names); i++) {
        char name[80];
        snprintf(name, sizeof name, "model.%s.weight", names[i]);
        bool vector = strstr(name, "norm");
        int end = bytes + 2 * WIDTH * (vector ? 1 : WIDTH);
        yyjson_mut_val *entry = yyjson_mut_obj(json);
        yyjson_mut_obj_add(header, yyjson_mut_strcpy(json, name), entry);
        yyjson_mut_obj_add_str(json, entry, "dtype", "BF16");
        int32_t shape[] = {WIDTH, WIDTH}, offsets[] = {bytes, end};
        yyjson_mut_obj_add_val(json, entry, "shape", yyjson_mut_arr_with_sint32(json, shape, vector ? 1 : 2));
        yyjson_mut_obj_add_val(json, entry, "data_offsets", yyjson_mut_arr_with_sint32(json, offsets, 2));
        bytes = end;
    }
    char file[4096];
    memset(file, 0x3c, sizeof file);
    size_t length = 0;
    char *text = yyjson_mut_val_write(header, 0, &length);
    memcpy(file, &(uint64_t){length}, 8);
    memcpy(file + 8, text, length);
    write_file("model.safetensors", file, 8 + length + (size_t)bytes);
    free(text);
    yyjson_mut_doc_free(json);
    return setenv("NIBBLE_CACHE", "cache", 1);
}

static int remove_one(const char *path, const struct stat *facts, int kind, struct FTW *place) {
    (void)facts, (void)kind, (void)place;
    return remove(path);
}

static int remove_folder(void **state) {
    (void)state;
    return nftw(folder, remove_one, 8, FTW_DEPTH | FTW_PHYS);
}

/* Whether the model opens. If it does, every row of it is read. */
static bool opens(const char *path) {
    nb_store store = {0};
    bool opened = nb_source_read(path, &store) == NB_OK;
    if (!opened)
        assert_true(*nb_error_message() && !strchr(nb_error_message(), '\n'));
    for (size_t i = 0; opened && i < nb_store_count(&store); i++) {
        const nb_tensor *tensor = nb_store_at(&store, i);
        assert_ptr_equal(nb_store_find(&store, tensor->name), tensor);
        if (!tensor->supported || !tensor->bytes)
            continue;
        uint64_t rows = (uint64_t)tensor->rows.rows * tensor->rows.experts;
        assert_int_equal(rows * nb_trimmed_row_bytes(tensor->rows.type, tensor->rows.columns), tensor->bytes);
        float *values = test_calloc(tensor->rows.columns, sizeof *values);
        for (uint64_t row = 0; row < rows; row++)
            nb_decode_row(&tensor->rows, row, values);
        test_free(values);
    }
    nb_store_close(&store);
    char *json = NULL;
    assert_true(nb_inspect(path, &json) == NB_OK || !opened);
    nb_free(json);
    return opened;
}

static uint32_t next_random(uint64_t *seed) {
    *seed = *seed * 6364136223846793005U + 1442695040888963407U;
    return (uint32_t)(*seed >> 33);
}

/* `padding` bytes at the end of the file hold nothing. */
static void damage(const char *file, const char *model, size_t padding) {
    nb_buffer whole = read_file(file);
    assert_true(opens(model));
    for (size_t length = 0; length < whole.length - padding; length++) {
        write_file(file, whole.data, length);
        assert_false(opens(model));
    }
    static const char telling[] = {0, 1, 2, 8, 9, 0x7f, (char)0x80, (char)0xff, '0', '9', '-', '"'};
    uint64_t seed = 1;
    int refused = 0;
    for (int i = 0; i < MUTATIONS; i++) {
        nb_buffer changed = {0};
        assert_int_equal(nb_buffer_append(&changed, whole.data, whole.length), NB_OK);
        for (int change = 0; change <= i % 3; change++) {
            size_t place = next_random(&seed) % NB_MIN(whole.length, 1800);
            uint32_t value = next_random(&seed);
            changed.data[place] = i % 2 ? (char)value : telling[value % sizeof telling];
        }
        write_file(file, changed.data, changed.length);
        refused += !opens(model);
        nb_buffer_free(&changed);
    }
    assert_in_range(refused, 1, MUTATIONS - 1);
    write_file(file, whole.data, whole.length);
    nb_buffer_free(&whole);
}

static void test_damaged_checkpoints(void **state) {
    (void)state;
    damage("config.json", ".", 0);
    damage("model.safetensors", ".", 0);
}

typedef struct watcher {
    int calls_left;
    uint64_t done;
    uint64_t total;
} watcher;

static bool watch(void *user, const char *stage, uint64_t done, uint64_t total) {
    watcher *seen = user;
    assert_string_equal(stage, "quantizing");
    assert_in_range(done, seen->done, total);
    seen->done = done;
    seen->total = total;
    return seen->calls_left-- > 0;
}

static void test_cancelled_and_damaged_compact_files(void **state) {
    (void)state;
    glob_t found;
    watcher seen;
    for (int calls = 0;; calls++) {
        seen = (watcher){.calls_left = calls};
        nb_store store = {0};
        nb_status status = nb_source_open(
            ".", &(nb_model_options){.threads = 2, .type = "compact", .progress = {watch, &seen}}, false,
            &store, &(const char *){NULL});
        nb_store_close(&store);
        if (status == NB_OK)
            break;
        assert_int_equal(status, NB_ERROR_CANCELLED);
        assert_int_equal(glob("cache/*", 0, NULL, &found), GLOB_NOMATCH);
        globfree(&found);
    }
    assert_true(seen.total > 0 && seen.done == seen.total);
    assert_int_equal(glob("cache/*", 0, NULL, &found), 0);
    assert_int_equal(found.gl_pathc, 1);
    damage(found.gl_pathv[0], found.gl_pathv[0], NB_GGUF_ALIGNMENT);
    globfree(&found);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(test_damaged_checkpoints),
        cmocka_unit_test(test_cancelled_and_damaged_compact_files),
    };
    return cmocka_run_group_tests(tests, write_checkpoint, remove_folder);
}
