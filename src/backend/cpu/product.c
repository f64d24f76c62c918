/* The one loop nest around the tiers' multiply: inputs are prepared once, in tiles that fit the L2 cache,
 * and threads take pairs of panels. Routed inputs are sorted by expert, and a tile belongs to one. */
#include "backend/cpu/cpu.h"

#include <math.h>

enum {
    MAX_TILE_INPUTS = 128,
    MIN_TILE_ROWS = 16,
    TILE_BYTES = 512 << 10,
    TILE_ROUNDING = 4, /* what the kernels take together */
    WORTHWHILE_WEIGHTS = 1 << 16,
    WORTHWHILE_INPUTS = 4096,
};
/* Below the promised 1e-2 by a margin for chance. Normal values lose 5e-3. */
static const double MAX_8_BIT_ERROR = 7e-3;

/* Its prepared inputs start at group first_row * groups, and lie [group][rows]. */
typedef struct input_tile {
    uint32_t first_row;
    uint32_t rows;
    uint32_t expert;
} input_tile;

/* A product over `rows` input rows. Through experts, `routes` says which each of them is. */
typedef struct product_job {
    const nb_cpu_job *job;
    const nb_product_op *op;
    uint32_t rows;
    uint32_t groups;
    uint32_t parts; /* int8 groups for each input row */
    uint64_t pairs; /* work items for each tile */
    nb_int8_group *int8s;
    nb_float_group *floats;
    input_tile *tiles;
    uint32_t tile_count;
    const uint32_t *routes;
    uint32_t routes_per_input;
} product_job;

/* A panel, and where the wanted rows of it go. */
typedef struct panel_place {
    uint64_t panel;
    uint64_t column;
    size_t lane;
    size_t lanes;
} panel_place;

/* Bytes for each group of each row, in the form that float or quantized weights take. */
static uint64_t form_bytes(const nb_product_op *op, bool as_floats) {
    for (size_t i = 0; i < op->projection_count; i++)
        if (nb_holds_floats(op->projections[i].matrix.layout) == as_floats)
            return as_floats ? sizeof(nb_float_group)
                             : (op->input.precision == NB_8_BIT ? 1 : 2) * sizeof(nb_int8_group);
    return 0;
}

static uint64_t prepared_row_bytes(const nb_product_op *op) {
    return nb_group_count(op->projections[0].matrix.columns) * (form_bytes(op, true) + form_bytes(op, false));
}

/* The prepared inputs, then the list of tiles. */
uint64_t nb_cpu_product_workspace(const nb_product_op *op, uint64_t rows) {
    uint64_t tiles = rows / MIN_TILE_ROWS + op->projections[0].matrix.experts;
    return rows * prepared_row_bytes(op) + tiles * sizeof(input_tile);
}

static product_job begin_product(const nb_cpu_job *job, const nb_product_op *op, uint32_t rows) {
    product_job work = {.job = job, .op = op, .rows = rows};
    uint8_t *workspace = job->workspace;
    work.groups = nb_group_count(op->projections[0].matrix.columns);
    work.parts = op->input.precision == NB_16_BIT ? 2 : 1;
    uint64_t float_bytes = (uint64_t)rows * work.groups * form_bytes(op, true);
    work.floats = float_bytes ? job->workspace : NULL;
    work.int8s = form_bytes(op, false) ? (nb_int8_group *)(workspace + float_bytes) : NULL;
    work.tiles = (input_tile *)(workspace + rows * prepared_row_bytes(op));
    return work;
}

/* Cuts one expert's rows into tiles of about equal size. */
static void add_tiles(product_job *work, uint32_t first, uint32_t end, uint32_t expert) {
    uint64_t max_inputs = MAX_TILE_INPUTS / (work->op->input.precision == NB_8_BIT ? 1 : 2);
    uint64_t fitting = TILE_BYTES / NB_MAX(prepared_row_bytes(work->op), 1) / TILE_ROUNDING * TILE_ROUNDING;
    max_inputs = NB_MIN(max_inputs, NB_MAX(fitting, MIN_TILE_ROWS));
    for (uint64_t tiles = nb_ceil_div(end - first, max_inputs); tiles; tiles--) {
        uint32_t rows = NB_MIN(nb_round_up(nb_ceil_div(end - first, tiles), TILE_ROUNDING), end - first);
        work->tiles[work->tile_count++] = (input_tile){first, rows, expert};
        first += rows;
    }
}

/* Where a row's first group lies. */
static uint64_t row_place(const product_job *work, const input_tile *tile, uint64_t row) {
    return (uint64_t)tile->first_row * work->groups + row - tile->first_row;
}

static const input_tile *tile_of(const input_tile *from, uint64_t row) {
    while (row >= from->first_row + from->rows)
        from++;
    return from;
}

static bool needs_small_pairs(const nb_product_op *op) {
    for (size_t i = 0; i < op->projection_count; i++)
        if (nb_needs_small_pairs(op->projections[i].matrix.layout))
            return true;
    return false;
}

static void prepare_rows(const void *context, uint64_t first, uint64_t end) {
    const product_job *work = context;
    const input_tile *tile = work->tiles;
    for (uint64_t row = first; row < end; row++) {
        tile = tile_of(tile, row);
        uint64_t at = row_place(work, tile, row);
        nb_prepared_row to = {
            .stride = tile->rows,
            .parts = work->parts,
            .small_pairs = needs_small_pairs(work->op),
            .int8s = work->int8s ? work->int8s + at * work->parts : NULL,
            .floats = work->floats ? work->floats + at : NULL,
        };
        uint64_t input_row = work->routes ? work->routes[row] / work->routes_per_input : row;
        work->job->cpu->tier->prepare(&work->op->input, input_row, work->op->projections[0].matrix.columns,
                                      to);
    }
}

static nb_int8_group *int8_group(const product_job *work, const input_tile *tile, uint64_t row,
                                 uint64_t group) {
    return work->int8s + (row_place(work, tile, row) + group * tile->rows) * work->parts;
}

/* Rounding adds a twelfth of a step squared to each value. An outlier makes its whole group's steps large. */
static bool rounds_closely(const product_job *work, const input_tile *tile, uint64_t row) {
    double noise = 0, signal = 0;
    for (uint64_t i = 0; i < work->groups; i++) {
        const nb_int8_group *group = int8_group(work, tile, row, i);
        int32_t squares = 0;
        for (size_t j = 0; j < NB_GROUP; j++)
            squares += group->codes[j] * group->codes[j];
        signal += (double)group->scale * group->scale * squares;
        noise += (double)group->scale * group->scale * NB_GROUP / 12;
    }
    return noise <= signal * MAX_8_BIT_ERROR * MAX_8_BIT_ERROR;
}

static void prepare_inputs(product_job *work) {
    uint64_t min_piece = WORTHWHILE_INPUTS / work->op->projections[0].matrix.columns, row = 0;
    nb_cpu_split(work->job->cpu, work->rows, min_piece, prepare_rows, work);
    if (work->op->input.precision != NB_8_BIT_IF_CLOSE || !work->int8s)
        return;
    const input_tile *tile = work->tiles;
    while (row < work->rows && rounds_closely(work, tile = tile_of(tile, row), row))
        row++;
    if (row == work->rows)
        return;
    work->parts = 2;
    nb_cpu_split(work->job->cpu, work->rows, min_piece, prepare_rows, work);
    for (row = 0, tile = work->tiles; row < work->rows; row++) {
        tile = tile_of(tile, row);
        if (rounds_closely(work, tile, row)) /* it keeps the result that it would have alone */
            for (uint64_t group = 0; group < work->groups; group++)
                int8_group(work, tile, row, group)[1] = (nb_int8_group){0};
    }
}

/* Leaves alpha * product + bias in the first tile->rows of `sums`. */
static void project(const product_job *work, const nb_projection *projection, const panel_place *places,
                    const input_tile *tile, nb_pair_sums *sums) {
    const nb_packed *matrix = &projection->matrix;
    bool as_floats = nb_holds_floats(matrix->layout);
    uint32_t parts = as_floats ? 1 : work->parts;
    uint64_t at = (uint64_t)tile->first_row * work->groups * parts;
    uint64_t first_panel = (uint64_t)tile->expert * nb_panel_count(matrix->rows);
    const void *inputs = as_floats ? (const void *)(work->floats + at) : (const void *)(work->int8s + at);
    work->job->cpu->tier->multiply(matrix->layout, nb_panel(matrix, first_panel + places[0].panel),
                                   nb_panel(matrix, first_panel + places[1].panel), work->groups, inputs,
                                   tile->rows * parts, sums);
    for (size_t row = 0; parts == 2 && row < tile->rows; row++)
        for (size_t i = 0; i < NB_PAIR_ROWS; i++)
            sums[row][i] = sums[2 * row][i] + sums[2 * row + 1][i];
    float alpha = work->op->alpha;
    if (alpha == 1 && !projection->bias)
        return;
    nb_pair_sums bias = {0};
    for (size_t side = 0; projection->bias && side < 2; side++) {
        uint64_t first = places[side].panel * NB_PANEL_ROWS;
        memcpy(bias + side * NB_PANEL_ROWS, projection->bias + (uint64_t)tile->expert * matrix->rows + first,
               NB_MIN(matrix->rows - first, NB_PANEL_ROWS) * sizeof(float));
    }
    for (size_t row = 0; row < tile->rows; row++)
        for (size_t i = 0; i < NB_PAIR_ROWS; i++)
            sums[row][i] = sums[row][i] * alpha + bias[i];
}

NB_INLINE uint64_t output_row(const product_job *work, const input_tile *tile, size_t row) {
    return work->routes ? work->routes[tile->first_row + row] : tile->first_row + row;
}

/* Each row's results go to another page, where no hardware prefetcher would look. */
static void request_outputs(const product_job *work, const input_tile *tile, const float *first,
                            uint64_t width) {
    for (size_t i = 0; i < tile->rows; i++)
        __builtin_prefetch(first + output_row(work, tile, i) * width, 1, 2);
}

/* Through a copy, or the compiler fears an overlap and adds one value at a time. */
NB_INLINE void store_panel(float *to, const float *values, bool accumulate) {
    float results[NB_PANEL_ROWS];
    memcpy(results, values, sizeof results);
    if (accumulate)
        for (size_t i = 0; i < NB_PANEL_ROWS; i++)
            results[i] += to[i];
    memcpy(to, results, sizeof results);
}

static void store(const product_job *work, const input_tile *tile, void *output, uint64_t width,
                  panel_place place, const float *values) {
    const nb_product_op *op = work->op;
    bool plain = place.lanes == NB_PANEL_ROWS && op->output_type == NB_F32 && op->softcap <= 0;
    if (plain)
        request_outputs(work, tile, (float *)output + place.column, width);
    for (size_t row = 0; row < tile->rows; row++, values += NB_PAIR_ROWS) {
        uint64_t index = output_row(work, tile, row) * width + place.column;
        if (plain)
            store_panel((float *)output + index, values, op->accumulate);
        for (size_t i = 0; !plain && i < place.lanes; i++) {
            float value = op->softcap > 0 ? op->softcap * tanhf(values[i] / op->softcap) : values[i];
            nb_store_float(op->output_type, output, index + i,
                           op->accumulate ? value + ((float *)output)[index + i] : value);
        }
    }
}

static void read_ups(const nb_glu *glu, const panel_place *places, const input_tile *tile,
                     nb_pair_sums *ups) {
    memset(ups, 0, tile->rows * sizeof *ups);
    for (size_t i = 0; i < tile->rows; i++)
        for (size_t side = 0; side < 2; side++)
            memcpy(ups[i] + side * NB_PANEL_ROWS,
                   glu->ups + (tile->first_row + i) * glu->up_stride + places[side].column,
                   places[side].lanes * sizeof(float));
}

static uint32_t selected_count(const nb_cpu_job *job) {
    return nb_op_selected(job->op, &job->step->shape);
}

/* A selected logit takes its whole panel, which it shares every line with, and so has the full one's bits. */
static uint64_t panels_to_run(const nb_cpu_job *job, const nb_projection *projection) {
    return selected_count(job) ? selected_count(job) : nb_panel_count(projection->matrix.rows);
}

/* A pair has a panel from each half of the matrix, so that a run of pairs reads two unbroken streams. */
static const nb_projection *find_pair(const product_job *work, uint64_t pair, panel_place *places) {
    const nb_cpu_job *job = work->job;
    const nb_projection *projection = work->op->projections;
    for (; 2 * pair >= panels_to_run(job, projection); projection++)
        pair -= nb_ceil_div(panels_to_run(job, projection), 2);
    uint64_t panels = panels_to_run(job, projection);
    for (size_t side = 0; side < 2; side++) {
        uint64_t index = pair + side * nb_ceil_div(panels, 2), column = index * NB_PANEL_ROWS;
        if (index >= panels)
            places[side] = (panel_place){0};
        else if (selected_count(job))
            places[side] = (panel_place){job->step->selected[index] / NB_PANEL_ROWS, index,
                                         job->step->selected[index] % NB_PANEL_ROWS, 1};
        else
            places[side] =
                (panel_place){index, column, 0, NB_MIN(projection->matrix.rows - column, NB_PANEL_ROWS)};
    }
    return projection;
}

static void multiply_pairs(const void *context, uint64_t first, uint64_t end) {
    const product_job *work = context;
    const nb_product_op *op = work->op;
    _Alignas(NB_LINE_BYTES) nb_pair_sums sums[MAX_TILE_INPUTS], ups[MAX_TILE_INPUTS];
    for (uint64_t item = first; item < end; item++) {
        const input_tile *tile = &work->tiles[item / work->pairs];
        panel_place places[2];
        const nb_projection *projection = find_pair(work, item % work->pairs, places);
        project(work, projection, places, tile, sums);
        if (op->glu.activation) {
            if (op->projection_count > 1)
                project(work, projection + 1, places, tile, ups);
            else
                read_ups(&op->glu, places, tile, ups);
            work->job->cpu->tier->activate(&op->glu, sums, ups, tile->rows);
        }
        uint64_t width = selected_count(work->job) ? selected_count(work->job) : projection->matrix.rows;
        for (size_t side = 0; side < 2; side++)
            store(work, tile, projection->output, width, places[side],
                  (float *)sums + side * NB_PANEL_ROWS + places[side].lane);
    }
}

static void run_product(product_job *work) {
    const nb_product_op *op = work->op;
    for (size_t i = 0; i < (op->glu.activation ? 1 : op->projection_count); i++)
        work->pairs += nb_ceil_div(panels_to_run(work->job, &op->projections[i]), 2);
    prepare_inputs(work);
    uint64_t item_weights = (uint64_t)NB_PAIR_ROWS * op->projections[0].matrix.columns * work->tiles->rows;
    nb_cpu_split(work->job->cpu, work->tile_count * work->pairs, WORTHWHILE_WEIGHTS / item_weights,
                 multiply_pairs, work);
}

void nb_cpu_product(const nb_cpu_job *job) {
    product_job work = begin_product(job, &job->op->product, job->rows);
    add_tiles(&work, 0, job->rows, 0);
    run_product(&work);
}

/* The workspace holds the product's, then each route's result if they are to be summed, then the
 * routes sorted by expert, then where each expert's routes end. */
uint64_t nb_cpu_experts_workspace(const nb_experts_op *op, uint64_t rows) {
    uint64_t routes = rows * op->slots;
    return nb_cpu_product_workspace(&op->product, routes) + nb_route_result_bytes(op, rows) +
           (routes + op->product.projections[0].matrix.experts + 1) * sizeof(uint32_t);
}

static float *route_results(const nb_cpu_job *job) {
    const nb_experts_op *op = &job->op->experts;
    return (float *)((uint8_t *)job->workspace +
                     nb_cpu_product_workspace(&op->product, (uint64_t)job->rows * op->slots));
}

static void sum_slots(const void *context, uint64_t first, uint64_t end) {
    const nb_cpu_job *job = context;
    const nb_experts_op *op = &job->op->experts;
    const float *results = route_results(job);
    uint64_t width = op->product.projections[0].matrix.rows;
    for (uint64_t row = first; row < end; row++)
        for (uint64_t column = 0; column < width; column++)
            nb_sum_slots(op, results, row, column);
}

void nb_cpu_experts(const nb_cpu_job *job) {
    const nb_experts_op *op = &job->op->experts;
    const nb_packed *matrix = &op->product.projections[0].matrix;
    uint32_t routes = job->rows * op->slots;
    uint32_t *sorted = (uint32_t *)((uint8_t *)route_results(job) + nb_route_result_bytes(op, job->rows));
    uint32_t *ends = memset(sorted + routes, 0, (matrix->experts + 1) * sizeof *ends);
    for (uint32_t route = 0; route < routes; route++)
        ends[op->experts[route] + 1]++;
    for (uint32_t expert = 1; expert < matrix->experts; expert++)
        ends[expert] += ends[expert - 1];
    for (uint32_t route = 0; route < routes; route++)
        sorted[ends[op->experts[route]]++] = route;

    nb_product_op product = nb_route_product(op, route_results(job));
    product_job work = begin_product(job, &product, routes);
    work.routes = sorted;
    work.routes_per_input = op->input_per_slot ? 1 : op->slots;
    for (uint32_t expert = 0; expert < matrix->experts; expert++)
        add_tiles(&work, expert ? ends[expert - 1] : 0, ends[expert], expert);
    run_product(&work);
    if (op->weights)
        nb_cpu_split(job->cpu, job->rows, 1, sum_slots, job);
}
