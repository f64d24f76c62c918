#include "harness.h"

#include <math.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

/* Written out again here so that the harness does not share the library's idea of the formats. */
typedef struct layout {
    nb_type type;
    uint32_t values, bytes;
    uint32_t scale_at;
    uint16_t scale, second_scale; /* halves that give weights of mean 0 and deviation near 0.02 */
} layout;

static layout layout_of(nb_type type) {
    static const layout layouts[] = {
        {NB_F32, 1, 4, 0, 0, 0},
        {NB_F16, 1, 2, 0, 0, 0},
        {NB_BF16, 1, 2, 0, 0, 0},
        {NB_Q4_0, 32, 18, 0, 0x1c00, 0},
        {NB_Q4_1, 32, 20, 0, 0x1c00, 0xa780},
        {NB_Q5_0, 32, 22, 0, 0x1800, 0},
        {NB_Q5_1, 32, 24, 0, 0x1800, 0xa7c0},
        {NB_Q8_0, 32, 34, 0, 0x0c00, 0},
        {NB_Q3_K, 256, 110, 108, 0x1000, 0},
        {NB_Q4_K, 256, 144, 0, 0x0400, 0x0f80},
        {NB_Q5_K, 256, 176, 0, 0x0200, 0x0fc0},
        {NB_Q6_K, 256, 210, 208, 0x0100, 0},
        {NB_IQ4_NL, 32, 18, 0, 0x0c00, 0},
        {NB_IQ4_XS, 256, 136, 0, 0x0100, 0},
        {NB_Q2_K, 256, 84, 80, 0x1400, 0x1600},
        {NB_IQ2_XXS, 256, 66, 0, 0x1000, 0},
        {NB_IQ2_XS, 256, 74, 0, 0x1000, 0},
        {NB_IQ2_S, 256, 82, 0, 0x1000, 0},
        {NB_IQ3_XXS, 256, 98, 0, 0x0800, 0},
        {NB_IQ3_S, 256, 110, 0, 0x0800, 0},
        {NB_Q4_Z32, 32, 20, 0, 0x1c00, 0x4700},
        {NB_Q4_Z128, 128, 68, 0, 0x1c00, 0x4700},
        {NB_MXFP4, 32, 17, 0, 0, 0},
    };
    size_t i = 0;
    while (layouts[i].type != type)
        i++;
    return layouts[i];
}

static uint64_t blocks_of(uint64_t values, uint64_t block) {
    return (values + block - 1) / block;
}

static uint64_t next_random(uint64_t *state) {
    uint64_t mixed = *state += 0x9e3779b97f4a7c15U;
    mixed = (mixed ^ mixed >> 32) * 0xd6e8feb86659fd93U;
    mixed = (mixed ^ mixed >> 32) * 0xd6e8feb86659fd93U;
    return mixed ^ mixed >> 32;
}

static void fill_noise(nb_memory memory, uint64_t *random) {
    for (uint64_t at = 0; at < memory.bytes; at += 8) {
        uint64_t bits = next_random(random);
        memcpy((char *)memory.data + at, &bits, memory.bytes - at < 8 ? memory.bytes - at : 8);
    }
}

/* Either sign, with magnitudes from 1/8 to 2. */
static void fill_floats(nb_type type, void *values, uint64_t count, uint64_t *random) {
    for (uint64_t i = 0; i < count; i++) {
        uint32_t noise = (uint32_t)next_random(random), bits = (noise & 0x81ffffff) | 0x3e000000;
        uint16_t narrow = (uint16_t)(type == NB_BF16 ? bits >> 16 : (noise & 0x8fff) | 0x3000);
        if (type == NB_F32)
            memcpy((char *)values + 4 * i, &bits, 4);
        else
            memcpy((char *)values + 2 * i, &narrow, 2);
    }
}

double output_value(nb_type type, const void *values, uint64_t index) {
    if (type == NB_F32)
        return ((const float *)values)[index];
    int bits = ((const uint16_t *)values)[index], digits = type == NB_F16 ? 10 : 7, top = 0x7fff >> digits;
    int exponent = (bits & 0x7fff) >> digits, fraction = bits & ((1 << digits) - 1);
    double magnitude = exponent == top ? (fraction ? NAN : INFINITY)
                                       : ldexp(fraction + (exponent ? 1 << digits : 0),
                                               exponent + !exponent - top / 2 - digits);
    return bits >> 15 ? -magnitude : magnitude;
}

static uint64_t row_bytes(const kernel_case *shape) {
    layout format = layout_of(shape->type);
    if (shape->kernel == GATHER)
        return blocks_of(shape->columns, 2);
    if (shape->trimmed)
        return blocks_of(shape->columns, 256) * 16 + blocks_of(shape->columns, 64) * 32;
    return blocks_of(shape->columns, format.values) * (format.bytes - shape->scales_apart);
}

static uint64_t output_bytes(const kernel_case *shape) {
    uint64_t values[] = {[PRODUCT] = shape->count * shape->rows,
                         [ROUTED] = shape->count * shape->rows * (shape->weighted ? 1 : shape->picks),
                         [EXPAND] = shape->rows * shape->columns,
                         [GATHER] =
                             shape->count * (shape->columns - shape->first_column - shape->skipped_columns),
                         [SELECT] = shape->count * shape->picks};
    return values[shape->kernel] * layout_of(shape->output_type).bytes;
}

uint64_t case_traffic(const kernel_case *shape) {
    uint64_t rows[] = {[PRODUCT] = shape->rows,
                       [ROUTED] = shape->rows * shape->picks,
                       [EXPAND] = shape->rows,
                       [GATHER] = shape->count,
                       [SELECT] = shape->picks};
    return rows[shape->kernel] * (row_bytes(shape) + (shape->scales_apart ? shape->columns / 32 : 0)) +
           output_bytes(shape);
}

static uint64_t mapped_bytes(uint64_t bytes, uint64_t page) {
    return (blocks_of(bytes, page) + 1) * page;
}

static bool allocate_at_page_edge(uint64_t bytes, nb_memory *memory) {
    uint64_t page = (uint64_t)sysconf(_SC_PAGESIZE), mapped = mapped_bytes(bytes, page);
    char *start = mmap(NULL, mapped, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    if (start == MAP_FAILED)
        return false;
    *memory = nb_host(start + mapped - page - bytes, bytes);
    return mprotect(start + mapped - page, page, PROT_NONE) == 0;
}

void free_case_data(case_data *data) {
    uint64_t page = (uint64_t)sysconf(_SC_PAGESIZE);
    for (nb_memory *memory = data->buffers; memory < data->buffers + BUFFER_ROLES; memory++) {
        uint64_t mapped = mapped_bytes(memory->bytes, page);
        if (memory->data)
            munmap((char *)memory->data + memory->bytes + page - mapped, mapped);
    }
}

/* Expansion sees every scale; products see those whose results are finite, and the two that mean zero. */
static uint8_t random_exponent(const kernel_case *shape, uint64_t *random) {
    uint64_t bits = next_random(random);
    return shape->kernel == EXPAND ? (uint8_t)bits
           : bits % 32 == 0        ? (uint8_t)(bits >> 8 & 1 ? 255 : 0)
                                   : 119 + bits % 3;
}

static void fill_row(const case_data *data, uint64_t row, uint64_t *random) {
    const kernel_case *shape = &data->shape;
    layout format = layout_of(shape->type);
    uint8_t *block = (uint8_t *)data->buffers[WEIGHTS].data + row * data->row_stride;
    uint64_t blocks = blocks_of(shape->columns, format.values);
    if (format.values == 1) {
        fill_floats(shape->type, block, blocks, random);
        return;
    }
    for (uint64_t i = 0; i < blocks; i++, block += format.bytes) {
        if (shape->type == NB_MXFP4) {
            *(shape->scales_apart ? (uint8_t *)data->buffers[SCALES].data + row * blocks + i : block) =
                random_exponent(shape, random);
            continue;
        }
        uint16_t jitter = next_random(random) % 256;
        uint16_t halves[] = {format.scale + jitter, format.second_scale + jitter};
        memcpy(block + format.scale_at, halves, format.second_scale ? 4 : 2);
    }
}

static void fill(const case_data *data) {
    const kernel_case *shape = &data->shape;
    const nb_memory *buffers = data->buffers;
    uint64_t random = shape->seed;
    fill_noise(buffers[WEIGHTS], &random);
    for (uint64_t row = 0; shape->kernel != GATHER && row < shape->rows * shape->experts; row++)
        fill_row(data, row, &random);
    nb_memory floats = buffers[shape->kernel == GATHER ? SCALES : INPUT];
    fill_floats(shape->input_type, floats.data, floats.bytes / layout_of(shape->input_type).bytes, &random);
    fill_floats(NB_F32, buffers[SLOT_WEIGHTS].data, buffers[SLOT_WEIGHTS].bytes / 4, &random);
    uint32_t *ids = buffers[IDS].data;
    for (uint64_t i = 0; i < buffers[IDS].bytes / 4; i++) {
        if (shape->kernel == ROUTED) /* a row's experts differ, as a router's do */
            ids[i] = (uint32_t)((i % shape->picks ? ids[i - 1] + 1 : next_random(&random)) % shape->experts);
        else /* a gather also gets one id past the table */
            ids[i] = (uint32_t)(next_random(&random) % (shape->rows + (shape->kernel == GATHER)));
    }
}

bool make_case_data(const kernel_case *given, uint64_t turns, case_data *data) {
    *data = (case_data){.shape = *given, .row_stride = row_bytes(given) + given->row_slack, .turns = turns};
    kernel_case *shape = &data->shape;
    shape->experts += !shape->experts;
    uint64_t rows = shape->rows * shape->experts, value_bytes = layout_of(shape->input_type).bytes;
    uint64_t bytes[BUFFER_ROLES] = {
        [WEIGHTS] = rows * data->row_stride - shape->row_slack, [OUTPUT] = output_bytes(shape)};
    if (shape->scales_apart)
        bytes[SCALES] = rows * blocks_of(shape->columns, 32);
    if (shape->kernel == GATHER) {
        bytes[SCALES] =
            (shape->scale_block ? rows * blocks_of(shape->columns, shape->scale_block) : 1) * value_bytes;
        bytes[IDS] = shape->count * turns * 4;
    } else {
        bytes[INPUT] =
            shape->count * (shape->input_per_slot ? shape->picks : 1) * shape->columns * value_bytes;
        bytes[IDS] = shape->picks * (shape->kernel == ROUTED ? shape->count : 1) * 4;
        bytes[SLOT_WEIGHTS] = shape->weighted ? bytes[IDS] : 0;
    }
    for (int role = 0; role < BUFFER_ROLES; role++)
        if (bytes[role] && !allocate_at_page_edge(bytes[role], &data->buffers[role]))
            return false;
    fill(data);
    return true;
}
