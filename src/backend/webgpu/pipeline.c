/* Puts a launch's shader together from its declarations and its sources, and compiles it the first time. */
#include "backend/webgpu/gpu.h"

#include <stdarg.h>
#include <stdio.h>

typedef struct known_pipeline {
    const char *sources[4];
    nb_layout layout;
    nb_type stored;
    nb_cache_type cache_type;
    uint32_t constant, threads;
    nb_webgpu_pipeline made;
} known_pipeline;

static const struct {
    const char *type;
    uint32_t unit;
} elements[] = {
    [NB_WGSL_F32] = {"f32", 4},
    [NB_WGSL_U32] = {"u32", 4},
    [NB_WGSL_ATOMIC_U32] = {"atomic<u32>", 4},
    [NB_WGSL_VEC4F] = {"vec4f", 16},
    [NB_WGSL_VEC4U] = {"vec4u", 16},
    [NB_WGSL_WEIGHTS] = {"vec4u", 16},
    [NB_WGSL_F16] = {"f16", 2},
    [NB_WGSL_BYTES] = {"u32", 1},
    [NB_WGSL_HALVES] = {"u32", 2},
    [NB_WGSL_ATOMIC_HALVES] = {"atomic<u32>", 2},
};

uint32_t nb_wgsl_unit(nb_wgsl_element element) {
    return elements[element].unit;
}

static void add_source(nb_webgpu_launch *launch, const char *text) {
    const char **next = launch->sources;
    while (*next)
        next++;
    *next = text;
}

static void add_store(nb_webgpu_launch *launch, const char *store, nb_wgsl_element element, nb_type type,
                      void *output) {
    nb_wgsl_array *array = launch->arrays;
    while (array->name)
        array++;
    *array = (nb_wgsl_array){"output", element, output};
    add_source(launch, store);
    launch->constant = nb_wgsl_uint("OUTPUT_TYPE", type);
}

void nb_webgpu_add_output(const nb_webgpu *gpu, nb_webgpu_launch *launch, nb_type type, void *output) {
    if (type == NB_F32)
        add_store(launch, nb_wgsl_store_f32, NB_WGSL_U32, type, output);
    else if (type == NB_F16 && gpu->has_f16)
        add_store(launch, nb_wgsl_store_f16, NB_WGSL_F16, type, output);
    else
        add_store(launch, nb_wgsl_store_half_word, NB_WGSL_ATOMIC_HALVES, type, output);
}

void nb_webgpu_add_output_in_eights(const nb_webgpu *gpu, nb_webgpu_launch *launch, nb_type type,
                                    void *output, uint32_t columns) {
    if (columns % 8 == 0 && (uintptr_t)output % nb_wgsl_unit(NB_WGSL_VEC4U) == 0) {
        add_store(launch, nb_wgsl_store_vectors, NB_WGSL_VEC4U, type, output);
    } else {
        add_source(launch, nb_wgsl_store_eight);
        nb_webgpu_add_output(gpu, launch, type, output);
    }
}

typedef struct source {
    nb_buffer text;
    nb_status status;
} source;

static void append(source *code, const char *text) {
    if (text && code->status == NB_OK)
        code->status = nb_buffer_append(&code->text, text, strlen(text));
}

__attribute__((format(printf, 2, 3))) static void declare(source *code, const char *format, ...) {
    char line[256];
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(line, sizeof line, format, arguments);
    va_end(arguments);
    append(code, line);
}

static void declare_uint(source *code, const char *name, uint32_t value) {
    declare(code, "const %s = %uu;\n", name, value);
}

static void declare_bool(source *code, const char *name, bool value) {
    declare(code, "const %s = %s;\n", name, value ? "true" : "false");
}

static void declare_layout(source *code, nb_layout layout) {
    nb_scale_format format = nb_scale_format_of(layout);
    declare_uint(code, "BITS", nb_webgpu_bits(layout));
    declare_uint(code, "BLOCK_VALUES", nb_block_values(layout));
    declare_uint(code, "ZERO_CODE", nb_zero_code(layout));
    declare_bool(code, "HOLDS_F16", layout == NB_LAYOUT_F16);
    declare_bool(code, "HAS_MINIMUMS", nb_has_minimums(layout));
    declare_bool(code, "HAS_HALF_SCALES", nb_has_half_scales(layout));
    declare_bool(code, "SCALE_F16", format == NB_SCALE_F16);
    declare_bool(code, "SCALE_E8M0", format == NB_SCALE_E8M0);
    declare_bool(code, "SCALE_U6", format == NB_SCALE_U6);
    declare_bool(code, "SCALE_I8", format == NB_SCALE_I8);
    declare_bool(code, "SCALE_ZERO", format == NB_SCALE_ZERO);
    declare_bool(code, "SCALE_U4", format == NB_SCALE_U4);
    declare_uint(code, "SCALE_BITS", nb_webgpu_scale_bits(layout));
    declare_bool(code, "CODEBOOK_E2M1", nb_codebook_of(layout) == NB_CODEBOOK_E2M1);
    declare_bool(code, "CODEBOOK_NONLINEAR", nb_codebook_of(layout) == NB_CODEBOOK_NONLINEAR);
}

static void declare_grid(source *code, nb_layout layout) {
    uint64_t magnitudes = nb_grid_magnitudes(layout);
    bool has_grid = nb_has_grid(layout);
    declare_bool(code, "HAS_GRID", has_grid);
    declare_uint(code, "HIGH_INDEX_BITS", has_grid ? nb_high_index_bits(layout) : 0);
    declare_uint(code, "GRID_DIVISOR", (uint32_t)(1 / nb_grid_unit(layout)));
    declare(code, "const MAGNITUDES = vec2u(%uu, %uu);\n", (uint32_t)magnitudes,
            (uint32_t)(magnitudes >> 32));
}

/* A byte for each entry, which is 128 more than its value. */
static void declare_nonlinear_codebook(source *code) {
    uint32_t words[4] = {0};
    for (uint32_t i = 0; i < 16; i++)
        words[i / 4] |= (uint32_t)(nb_nonlinear_value(i) + 128) << i % 4 * 8;
    declare(code, "const NONLINEAR_BYTES = vec4u(%uu, %uu, %uu, %uu);\n", words[0], words[1], words[2],
            words[3]);
}

static void declare_field(source *code, const char *name, nb_bit_field field) {
    declare(code, "const %s = vec3u(%uu, %uu, %uu);\n", name, field.offset, field.bits, field.run);
}

static void declare_group_field(source *code, const char *name, nb_group_field field) {
    declare(code, "const %s = vec4u(%uu, %uu, %uu, %uu);\n", name, field.offset, field.group_stride,
            field.stride, field.bits);
}

static void declare_stored(source *code, nb_type_facts facts) {
    declare_uint(code, "BLOCK_BYTES", facts.block_bytes);
    declare_uint(code, "HEADER_OFFSET", facts.header_offset);
    declare_field(code, "LOW_CODES", facts.codes.low);
    declare_field(code, "HIGH_CODES", facts.codes.high);
    declare_field(code, "LOW_SCALES", facts.scales.low);
    declare_field(code, "HIGH_SCALES", facts.scales.high);
    declare_group_field(code, "LOW_INDICES", facts.grid.low_indices);
    declare_group_field(code, "HIGH_INDICES", facts.grid.high_indices);
    declare_group_field(code, "GRID_SIGNS", facts.grid.signs);
    declare_group_field(code, "GRID_SCALES", facts.grid.scales);
}

static void declare_span(source *code) {
    const uint32_t word = sizeof(uint32_t);
    declare_uint(code, "SPAN_WORDS", sizeof(nb_span) / word);
    declare_uint(code, "SPAN_FIRST_TOKEN", offsetof(nb_span, first_token) / word);
    declare_uint(code, "SPAN_TOKENS", offsetof(nb_span, tokens) / word);
    declare_uint(code, "SPAN_FIRST_POSITION", offsetof(nb_span, first_position) / word);
    declare_uint(code, "SPAN_PAGE_TABLES", offsetof(nb_span, page_tables) / word);
    declare_uint(code, "SPAN_STATE", offsetof(nb_span, state) / word);
}

static void declare_constants(source *code, const nb_webgpu_launch *launch) {
    declare_uint(code, "F16", NB_F16);
    declare_uint(code, "BF16", NB_BF16);
    declare_uint(code, "TAPS", NB_DELTA_TAPS);
    declare_span(code);
    declare_bool(code, "HAS_CODES", launch->cache_type != NB_CACHE_F16);
    declare_uint(code, "KEY_BITS", nb_key_bits(launch->cache_type));
    declare_uint(code, "VALUE_BITS", nb_value_bits(launch->cache_type));
    declare_layout(code, launch->layout);
    declare_grid(code, launch->layout);
    declare_nonlinear_codebook(code);
    declare_stored(code, nb_facts(launch->stored));
    declare_uint(code, "THREADS", launch->threads ? launch->threads : NB_WEBGPU_THREADS);
    if (launch->constant.name)
        declare_uint(code, launch->constant.name, launch->constant.bits);
}

/* `at` and `p` are the two slots that queue.c fills for a dispatch. */
static void declare_bindings(source *code, const nb_webgpu_launch *launch, size_t arrays) {
    append(code, "struct Starts {");
    for (size_t i = 0; i < arrays; i++)
        declare(code, " %s: u32,", launch->arrays[i].name);
    append(code, " }\nstruct Parameters { workgroups: u32,");
    for (size_t i = 0; i < NB_WEBGPU_VALUES && launch->values[i].name; i++)
        declare(code, " %s: %s,", launch->values[i].name, launch->values[i].is_float ? "f32" : "u32");
    append(code, " }\n@group(0) @binding(0) var<uniform> at: Starts;\n"
                 "@group(0) @binding(1) var<uniform> p: Parameters;\n");
    for (size_t i = 0; i < arrays; i++)
        declare(code, "@group(0) @binding(%zu) var<storage, %s> %s: array<%s>;\n", i + 2,
                launch->arrays[i].element == NB_WGSL_WEIGHTS ? "read" : "read_write", launch->arrays[i].name,
                elements[launch->arrays[i].element].type);
}

/* WebGPU will not have one buffer both read-only and writable in a dispatch, and any two arrays may share
 * one. So all are writable but packed weights, whose buffers hold nothing else. */
static WGPUBindGroupLayout create_layout(nb_webgpu *gpu, const nb_webgpu_launch *launch, size_t arrays) {
    WGPUBindGroupLayoutEntry entries[2 + NB_WEBGPU_ARRAYS];
    for (uint32_t i = 0; i < 2 + arrays; i++) {
        WGPUBufferBindingType type = i < 2 ? WGPUBufferBindingType_Uniform
                                     : launch->arrays[i - 2].element == NB_WGSL_WEIGHTS
                                         ? WGPUBufferBindingType_ReadOnlyStorage
                                         : WGPUBufferBindingType_Storage;
        entries[i] = (WGPUBindGroupLayoutEntry){.binding = i,
                                                .visibility = WGPUShaderStage_Compute,
                                                .buffer = {.type = type, .hasDynamicOffset = i < 2}};
    }
    return nb_wgpu.DeviceCreateBindGroupLayout(
        gpu->device, &(WGPUBindGroupLayoutDescriptor){.entryCount = 2 + arrays, .entries = entries});
}

static void compile(nb_webgpu *gpu, const nb_buffer *text, nb_webgpu_pipeline *made) {
    WGPUShaderSourceWGSL wgsl = {{NULL, WGPUSType_ShaderSourceWGSL}, {text->data, text->length}};
    WGPUShaderModule module = nb_wgpu.DeviceCreateShaderModule(
        gpu->device, &(WGPUShaderModuleDescriptor){.nextInChain = &wgsl.chain});
    WGPUPipelineLayout layout = nb_wgpu.DeviceCreatePipelineLayout(
        gpu->device,
        &(WGPUPipelineLayoutDescriptor){.bindGroupLayoutCount = 1, .bindGroupLayouts = &made->layout});
    WGPUComputePipelineDescriptor descriptor = {
        .layout = layout, .compute = {.module = module, .entryPoint = {"main", WGPU_STRLEN}}};
    made->pipeline = nb_wgpu.DeviceCreateComputePipeline(gpu->device, &descriptor);
    nb_wgpu.PipelineLayoutRelease(layout);
    nb_wgpu.ShaderModuleRelease(module);
}

static nb_status create_pipeline(nb_webgpu *gpu, const nb_webgpu_launch *launch, nb_webgpu_pipeline *made) {
    size_t arrays = 0;
    while (arrays < NB_WEBGPU_ARRAYS && launch->arrays[arrays].name)
        arrays++;
    source code = {0};
    append(&code, gpu->has_f16 ? "enable f16;\n" : NULL);
    declare_bool(&code, "SLOW_UNPACK", gpu->slow_unpack);
    declare_constants(&code, launch);
    declare_bindings(&code, launch, arrays);
    append(&code, nb_wgsl_common);
    append(&code, gpu->has_subgroups ? nb_wgsl_subgroups : nb_wgsl_no_subgroups);
    for (size_t i = 0; i < NB_COUNT(launch->sources); i++)
        append(&code, launch->sources[i]);
    if (code.status == NB_OK) {
        made->layout = create_layout(gpu, launch, arrays);
        compile(gpu, &code.text, made);
    }
    nb_buffer_free(&code.text);
    return code.status;
}

nb_status nb_webgpu_find_pipeline(nb_webgpu *gpu, const nb_webgpu_launch *launch,
                                  nb_webgpu_pipeline *pipeline) {
    for (size_t at = 0; at < gpu->pipelines.length; at += sizeof(known_pipeline)) {
        const known_pipeline *known = (const known_pipeline *)(gpu->pipelines.data + at);
        if (known->layout == launch->layout && known->stored == launch->stored &&
            known->cache_type == launch->cache_type && known->constant == launch->constant.bits &&
            known->threads == launch->threads &&
            memcmp(known->sources, launch->sources, sizeof known->sources) == 0) {
            *pipeline = known->made;
            return NB_OK;
        }
    }
    known_pipeline added = {.layout = launch->layout,
                            .stored = launch->stored,
                            .cache_type = launch->cache_type,
                            .constant = launch->constant.bits,
                            .threads = launch->threads};
    memcpy(added.sources, launch->sources, sizeof added.sources);
    NB_TRY(nb_buffer_reserve(&gpu->pipelines, sizeof added));
    NB_TRY(create_pipeline(gpu, launch, &added.made));
    NB_TRY(nb_buffer_append(&gpu->pipelines, &added, sizeof added));
    *pipeline = added.made;
    return nb_webgpu_status(gpu);
}

void nb_webgpu_free_pipelines(nb_webgpu *gpu) {
    for (size_t at = 0; at < gpu->pipelines.length; at += sizeof(known_pipeline)) {
        const known_pipeline *known = (const known_pipeline *)(gpu->pipelines.data + at);
        nb_wgpu.ComputePipelineRelease(known->made.pipeline);
        nb_wgpu.BindGroupLayoutRelease(known->made.layout);
    }
    nb_buffer_free(&gpu->pipelines);
}
