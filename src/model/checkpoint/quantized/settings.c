/* Which quantized format a checkpoint's settings name, and whether Nibble runs it. */
#include "model/checkpoint/quantized/quantized.h"

#include "format/identify.h"
#include "format/json.h"

#include <strings.h>

#define WAY_OUT "; use the original checkpoint or a GGUF file"

static nb_status refuse(const char *name, const char *value) {
    return NB_FAIL(NB_ERROR_UNSUPPORTED, "quantization with %s \"%.64s\" is not supported" WAY_OUT, name,
                   value);
}

static bool is(const char *text, const char *wanted) {
    return strcasecmp(text, wanted) == 0;
}

/* Fails unless a text is absent or `wanted`. */
static nb_status allow_only(yyjson_val *settings, const char *name, const char *wanted) {
    const char *value = wanted;
    NB_TRY(nb_config_text(settings, name, &value));
    return is(value, wanted) ? NB_OK : refuse(name, value);
}

/* Fails unless a setting is absent, null, false or empty. */
static nb_status allow_none(yyjson_val *settings, const char *name) {
    if (nb_config_refuse(settings, name) == NB_OK)
        return NB_OK;
    return NB_FAIL(NB_ERROR_UNSUPPORTED, "quantization with %s is not supported" WAY_OUT, name);
}

/* `allowed` lists the numbers of bits as digits. */
static nb_status check_bits(yyjson_val *settings, const char *name, const char *allowed) {
    uint32_t bits = 4;
    NB_TRY(nb_config_count(settings, name, &bits));
    if (bits < 10 && strchr(allowed, (int)('0' + bits)))
        return NB_OK;
    return NB_FAIL(NB_ERROR_UNSUPPORTED, "quantization with %s %u is not supported in this format" WAY_OUT,
                   name, bits);
}

/* -1 means a whole row. */
static nb_status read_group_size(yyjson_val *settings, const char *name, nb_quantization *quantization) {
    if (yyjson_get_num(nb_config_find(settings, name)) == -1)
        return NB_OK;
    return nb_config_amount(settings, name, &quantization->group_size);
}

static nb_status read_block(yyjson_val *settings, const char *name, nb_quantization *quantization) {
    yyjson_val *block = nb_config_find(settings, name);
    if (!block)
        return NB_OK;
    uint64_t rows = yyjson_get_uint(yyjson_arr_get(block, 0));
    uint64_t columns = yyjson_get_uint(yyjson_arr_get(block, 1));
    if (yyjson_arr_size(block) != 2 || !rows || !columns || (rows | columns) > INT32_MAX)
        return NB_FAIL(NB_ERROR_FORMAT, "%s in config.json is not two positive whole numbers", name);
    quantization->block_rows = (uint32_t)rows;
    quantization->block_columns = (uint32_t)columns;
    return NB_OK;
}

/* ---- AWQ and GPTQ, as AutoAWQ, AutoGPTQ, GPTQModel and AutoRound name their settings ---- */

static nb_status read_integers(yyjson_val *settings, const char *allowed_bits,
                               nb_quantization *quantization) {
    NB_TRY(check_bits(settings, "bits", allowed_bits));
    NB_TRY(check_bits(settings, "w_bit", allowed_bits));
    NB_TRY(read_group_size(settings, "q_group_size", quantization));
    NB_TRY(read_group_size(settings, "group_size", quantization));
    NB_TRY(allow_only(settings, "pack_dtype", "int32"));
    NB_TRY(allow_only(settings, "data_type", "int"));
    uint32_t activation_bits = 16;
    NB_TRY(nb_config_count(settings, "act_bits", &activation_bits));
    if (activation_bits < 16)
        NB_TRY(allow_none(settings, "act_bits"));
    static const char *const refused[] = {
        "rotation",         "rotation_config", "hadamard_config",       "adapter",
        "is_marlin_format", "static_kv_dtype", "static_attention_dtype"};
    for (size_t i = 0; i < NB_COUNT(refused); i++)
        NB_TRY(allow_none(settings, refused[i]));
    return NB_OK;
}

static nb_status read_awq(yyjson_val *settings, nb_quantization *quantization) {
    quantization->method = NB_AWQ;
    NB_TRY(allow_only(settings, "version", "gemm"));
    NB_TRY(allow_only(settings, "format", "gemm"));
    NB_TRY(allow_only(settings, "checkpoint_format", "gemm"));
    if (yyjson_equals_str(nb_config_find(settings, "backend"), "llm-awq"))
        return refuse("backend", "llm-awq");
    return read_integers(settings, "4", quantization);
}

static bool is_from_gptqmodel(yyjson_val *settings) {
    yyjson_val *quantizers = nb_json_get(nb_json_get(settings, "meta"), "quantizer");
    bool found = strstr(nb_json_string(quantizers).data, "gptqmodel");
    yyjson_arr_iter each = yyjson_arr_iter_with(quantizers);
    for (yyjson_val *quantizer; (quantizer = yyjson_arr_iter_next(&each));)
        found = found || strstr(nb_json_string(quantizer).data, "gptqmodel");
    return found;
}

/* The format may be named only in `own_file`, which GPTQModel reads first. */
static nb_status read_gptq(yyjson_val *settings, yyjson_val *own_file, nb_quantization *quantization) {
    quantization->method = NB_GPTQ;
    const char *format = "gptq";
    yyjson_val *const places[] = {settings, own_file};
    for (size_t i = 0; i < NB_COUNT(places); i++) {
        NB_TRY(nb_config_text(places[i], "format", &format));
        NB_TRY(nb_config_text(places[i], "checkpoint_format", &format));
        NB_TRY(read_integers(places[i], "2348", quantization));
    }
    if (!is(format, "gptq") && !is(format, "gptq_v2"))
        return refuse("checkpoint_format", format);
    quantization->orders_experts = yyjson_is_true(nb_json_get(settings, "desc_act")) &&
                                   quantization->group_size &&
                                   !yyjson_is_true(nb_json_get(settings, "static_groups")) &&
                                   !yyjson_obj_size(nb_json_get(settings, "dynamic"));
    bool borrows = is_from_gptqmodel(settings) || is_from_gptqmodel(own_file);
    if (is(format, "gptq"))
        quantization->zero_rule = borrows ? NB_ZERO_LESS_ONE_WORD : NB_ZERO_LESS_ONE;
    return NB_OK;
}

static nb_status read_auto_round(yyjson_val *settings, nb_quantization *quantization) {
    static const struct {
        const char *name;
        nb_method method;
        nb_zero_rule zero_rule;
    } formats[] = {
        {"auto_round:auto_gptq", NB_GPTQ, NB_ZERO_LESS_ONE}, {"auto_round:gptq", NB_GPTQ, NB_ZERO_LESS_ONE},
        {"auto_round:gptqmodel", NB_GPTQ, NB_ZERO_AS_IS},    {"auto_round", NB_GPTQ, NB_ZERO_AS_IS},
        {"auto_round:auto_awq", NB_AWQ, NB_ZERO_AS_IS},      {"auto_round:awq", NB_AWQ, NB_ZERO_AS_IS},
    };
    const char *format = "unnamed";
    NB_TRY(nb_config_text(settings, "backend", &format)); /* its older name */
    NB_TRY(nb_config_text(settings, "packing_format", &format));
    for (size_t i = 0; i < NB_COUNT(formats); i++) {
        if (!is(format, formats[i].name))
            continue;
        quantization->method = formats[i].method;
        quantization->zero_rule = formats[i].zero_rule;
        return read_integers(settings, formats[i].method == NB_AWQ ? "4" : "2348", quantization);
    }
    return refuse("AutoRound's packing_format", format);
}

/* ---- compressed-tensors ---- */

static nb_status check_format(yyjson_val *settings) {
    static const char *const known[] = {"pack-quantized", "float-quantized", "naive-quantized",
                                        "mixed-precision"};
    const char *format = known[0];
    NB_TRY(nb_config_text(settings, "format", &format));
    for (size_t i = 0; i < NB_COUNT(known); i++)
        if (is(format, known[i]))
            return NB_OK;
    return refuse(strstr(format, "nvfp4") ? "NVFP4, in the format" : "format", format);
}

static nb_status read_scheme(yyjson_val *scheme, nb_quantization *quantization) {
    yyjson_val *weights;
    NB_TRY(check_format(scheme));
    NB_TRY(allow_none(scheme, "output_activations"));
    NB_TRY(nb_config_object(scheme, "weights", &weights));
    if (!weights)
        return allow_none(scheme, "input_activations");
    const char *type = "int", *strategy = "group";
    bool symmetric = true;
    NB_TRY(nb_config_text(weights, "type", &type));
    NB_TRY(nb_config_text(weights, "strategy", &strategy));
    NB_TRY(nb_config_flag(weights, "symmetric", &symmetric));
    quantization->needs_zeros = quantization->needs_zeros && !symmetric;
    if (is(strategy, "tensor_group"))
        return refuse("NVFP4's strategy", strategy);
    if (is(type, "float")) {
        NB_TRY(nb_config_find(weights, "num_bits") ? check_bits(weights, "num_bits", "8") : NB_OK);
        return read_block(weights, "block_structure", quantization);
    }
    NB_TRY(allow_only(weights, "type", "int"));
    NB_TRY(allow_none(scheme, "input_activations"));
    NB_TRY(check_bits(weights, "num_bits", "248"));
    if (!is(strategy, "group") && !is(strategy, "channel"))
        return refuse("strategy", strategy);
    return read_group_size(weights, "group_size", quantization);
}

static bool orders_experts(yyjson_val *scheme, yyjson_val *settings) {
    yyjson_arr_iter each = yyjson_arr_iter_with(nb_json_get(settings, "ignore"));
    for (yyjson_val *ignored; (ignored = yyjson_arr_iter_next(&each));)
        if (strstr(nb_json_string(ignored).data, "experts"))
            return false;
    return yyjson_equals_str(nb_json_get(nb_json_get(scheme, "weights"), "actorder"), "group") &&
           yyjson_equals_str(yyjson_arr_get_first(nb_json_get(scheme, "targets")), "Linear");
}

static nb_status read_compressed_tensors(yyjson_val *settings, nb_quantization *quantization) {
    quantization->method = NB_COMPRESSED_TENSORS;
    NB_TRY(check_format(settings));
    NB_TRY(allow_none(settings, "transform_config"));
    NB_TRY(allow_none(settings, "moe_sparsity_config"));
    NB_TRY(allow_only(nb_config_find(settings, "sparsity_config"), "format", "dense"));
    yyjson_val *schemes;
    NB_TRY(nb_config_object(settings, "config_groups", &schemes));
    quantization->needs_zeros = yyjson_obj_size(schemes) > 0;
    yyjson_obj_iter each = yyjson_obj_iter_with(schemes);
    for (yyjson_val *name; (name = yyjson_obj_iter_next(&each));) {
        yyjson_val *scheme = yyjson_obj_iter_get_val(name);
        if (!yyjson_is_obj(scheme))
            return refuse("the preset scheme", yyjson_get_str(name));
        NB_TRY(read_scheme(scheme, quantization));
        quantization->orders_experts = yyjson_obj_size(schemes) == 1 && orders_experts(scheme, settings);
    }
    return NB_OK;
}

/* ---- MLX and FP8 ---- */

static nb_status check_mlx_module(yyjson_val *settings) {
    const char *mode = "affine";
    NB_TRY(nb_config_text(settings, "mode", &mode));
    if (!is(mode, "affine") && !is(mode, "mxfp4"))
        return refuse(is(mode, "nvfp4") ? "NVFP4, as MLX's mode" : "MLX's mode", mode);
    return check_bits(settings, "bits", "234568");
}

static nb_status read_mlx(yyjson_val *config, yyjson_val *settings, nb_quantization *quantization) {
    *quantization = (nb_quantization){.method = NB_MLX, .mlx = settings};
    NB_TRY(allow_none(config, "quantize_activations"));
    NB_TRY(check_mlx_module(settings));
    size_t index, count;
    yyjson_val *name, *module;
    yyjson_obj_foreach (settings, index, count, name, module) {
        NB_TRY(check_mlx_module(module));
    }
    return NB_OK;
}

static nb_status read_fp8(yyjson_val *settings, nb_quantization *quantization) {
    quantization->method = NB_FP8;
    NB_TRY(allow_only(settings, "fmt", "e4m3"));
    NB_TRY(allow_only(settings, "expert_dtype", "fp8"));
    return read_block(settings, "weight_block_size", quantization);
}

/* ---- Finding the settings ---- */

static nb_status refuse_modelopt(yyjson_val *settings) {
    const char *algorithm = "unnamed";
    NB_TRY(nb_config_text(nb_config_find(settings, "quantization"), "quant_algo", &algorithm));
    NB_TRY(nb_config_text(settings, "quant_algo", &algorithm));
    return refuse("modelopt's quant_algo", algorithm);
}

static nb_status read_method(yyjson_val *settings, const char *method, yyjson_val *gptq_file,
                             nb_quantization *quantization) {
    if (nb_config_find(settings, "load_in_4bit") || nb_config_find(settings, "load_in_8bit"))
        method = "bitsandbytes"; /* its early checkpoints name no method */
    NB_TRY(nb_config_text(settings, "method", &method));
    NB_TRY(nb_config_text(settings, "quant_method", &method));
    if (strstr(method, "modelopt"))
        return refuse_modelopt(settings);
    NB_TRY(allow_none(settings, "kv_cache_scheme"));
    if (is(method, "awq"))
        return read_awq(settings, quantization);
    if (is(method, "gptq"))
        return read_gptq(settings, gptq_file, quantization);
    if (is(method, "auto-round") || is(method, "intel/auto-round"))
        return read_auto_round(settings, quantization);
    if (is(method, "compressed-tensors"))
        return read_compressed_tensors(settings, quantization);
    if (is(method, "fp8") || is(method, "fbgemm_fp8"))
        return read_fp8(settings, quantization);
    return NB_FAIL(
        NB_ERROR_UNSUPPORTED,
        "quantization_config (method %.64s) is not supported; use the original checkpoint, one in AWQ, "
        "GPTQ, compressed-tensors, MLX or FP8, or a GGUF file",
        method);
}

static const struct {
    const char *name;
    const char *method;
} own_files[] = {
    {NB_GPTQ_CONFIG_FILE, "gptq"}, {NB_AWQ_CONFIG_FILE, "awq"}, {NB_MODELOPT_CONFIG_FILE, "modelopt"}};

static nb_status read_settings(yyjson_val *config, const nb_checkpoint *checkpoint, yyjson_doc *const *files,
                               nb_quantization *quantization) {
    yyjson_val *settings;
    NB_TRY(nb_config_object(config, "quantization", &settings));
    if (settings)
        return read_mlx(config, settings, quantization);
    NB_TRY(nb_config_object(config, "quantization_config", &settings));
    if (!settings)
        NB_TRY(nb_config_object(checkpoint->config, "quantization_config", &settings));
    if (!settings)
        NB_TRY(nb_config_object(config, "compression_config", &settings));
    const char *familys_own = checkpoint->family->quant_method;
    if (familys_own && yyjson_equals_str(nb_json_get(settings, "quant_method"), familys_own))
        return NB_OK;
    if (settings)
        return read_method(settings, "unnamed", yyjson_doc_get_root(files[0]), quantization);
    for (size_t i = 0; i < NB_COUNT(own_files); i++)
        if (files[i])
            return nb_in_file(own_files[i].name, read_method(yyjson_doc_get_root(files[i]),
                                                             own_files[i].method, NULL, quantization));
    return NB_OK;
}

nb_status nb_refuse_ordered_experts(void) {
    return NB_FAIL(NB_ERROR_UNSUPPORTED,
                   "activation order (desc_act, or actorder \"group\") is not supported "
                   "for experts; use a checkpoint without it or a GGUF file");
}

/* The tensors would show this too, but only after they are downloaded. */
static nb_status check_experts(const nb_checkpoint *checkpoint, const nb_quantization *quantization) {
    nb_name key = nb_name_of("%s.expert_count", checkpoint->family->architecture);
    uint32_t experts = 0;
    NB_TRY(nb_metadata_get_u32(&checkpoint->store->metadata, key.text, &experts));
    return experts && quantization->orders_experts ? nb_refuse_ordered_experts() : NB_OK;
}

nb_status nb_quantization_read(const char *folder, yyjson_val *config, const nb_checkpoint *checkpoint,
                               nb_quantization *quantization) {
    *quantization = (nb_quantization){.method = NB_UNQUANTIZED};
    yyjson_doc *files[NB_COUNT(own_files)] = {0};
    nb_status status = NB_OK;
    for (size_t i = 0; status == NB_OK && i < NB_COUNT(files); i++)
        status = nb_json_read(folder, own_files[i].name, false, &files[i]);
    if (status == NB_OK)
        status = nb_in_file(folder, read_settings(config, checkpoint, files, quantization));
    if (status == NB_OK)
        status = nb_in_file(folder, check_experts(checkpoint, quantization));
    for (size_t i = 0; i < NB_COUNT(files); i++)
        yyjson_doc_free(files[i]);
    return status;
}
