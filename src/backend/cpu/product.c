/* The one loop nest around the tiers' multiply: inputs are prepared once, in tiles that fit the L2 cache,
 * and threads take panels. */
#include "backend/cpu/cpu.h"

#include <math.h>

enum { TILE_ROWS = 64, WORTHWHILE_WEIGHTS = 1 << 16, WORTHWHILE_INPUTS = 4096 };
/* Below the promised 1e-2 by a margin for chance. Normal values lose 5e-3. */
static const double MOST_8_BIT_ERROR = 7e-3;

/* A product over `rows` input rows. For one expert's share, `routes` lists them. */
typedef struct product_job {
    const nb_cpu_job *job;
    const nb_product_op *op;
    uint32_t rows;
    uint32_t groups;
    uint32_t parts;  /* int8 groups for each input row */
    uint64_t panels; /* work items for each tile */
    nb_int8_group *int8s;
    nb_float_group *floats;
    const uint32_t *routes;
    uint32_t routes_per_input;
    uint64_t expert;
} product_job;

/* Bytes for each group of each row, in the form that float or quantized weights take. */
static uint64_t form_bytes(const nb_product_op *op, bool as_floats) {
    for (size_t i = 0; i < op->projection_count; i++)
        if (nb_is_float(op->projections[i].matrix.type) == as_floats)
            return as_floats ? sizeof(nb_float_group)
                             : (op->input.precision == NB_8_BIT ? 1 : 2) * sizeof(nb_int8_group);
    return 0;
}

uint64_t nb_cpu_product_workspace(const nb_product_op *op, uint64_t rows) {
    return rows * nb_group_count(op->projections[0].matrix.columns) *
           (form_bytes(op, true) + form_bytes(op, false));
}

static uint32_t tile_rows(const product_job *work, uint64_t first_row) {
    return (uint32_t)NB_MIN(work->rows - first_row, TILE_ROWS);
}

/* Where a row's first group lies. The others follow tile_rows() apart. */
static uint64_t row_place(const product_job *work, uint64_t row) {
    return row / TILE_ROWS * TILE_ROWS * work->groups + row % TILE_ROWS;
}

static void prepare_rows(const void *context, uint64_t first, uint64_t end) {
    const product_job *work = context;
    for (uint64_t row = first; row < end; row++) {
        uint64_t at = row_place(work, row);
        work->job->cpu->tier->prepare(
            &work->op->input, work->routes ? work->routes[row] / work->routes_per_input : row,
            work->op->projections[0].matrix.columns, tile_rows(work, row - row % TILE_ROWS), work->parts,
            work->int8s ? work->int8s + at * work->parts : NULL, work->floats ? work->floats + at : NULL);
    }
}

static nb_int8_group *int8_group(const product_job *work, uint64_t row, uint64_t group) {
    return work->int8s +
           (row_place(work, row) + group * tile_rows(work, row - row % TILE_ROWS)) * work->parts;
}

/* Rounding adds a twelfth of a step squared to each value. An outlier makes its whole group's steps large. */
static bool rounds_closely(const product_job *work, uint64_t row) {
    double noise = 0, signal = 0;
    for (uint64_t i = 0; i < work->groups; i++) {
        const nb_int8_group *group = int8_group(work, row, i);
        int32_t squares = 0;
        for (size_t j = 0; j < NB_GROUP; j++)
            squares += group->codes[j] * group->codes[j];
        signal += (double)group->scale * group->scale * squares;
        noise += (double)group->scale * group->scale * NB_GROUP / 12;
    }
    return noise <= signal * MOST_8_BIT_ERROR * MOST_8_BIT_ERROR;
}

static void prepare_inputs(product_job *work) {
    uint64_t least = WORTHWHILE_INPUTS / work->op->projections[0].matrix.columns, row = 0;
    nb_cpu_split(work->job->cpu, work->rows, least, prepare_rows, work);
    if (work->op->input.precision != NB_8_BIT_IF_CLOSE || !work->int8s)
        return;
    while (row < work->rows && rounds_closely(work, row))
        row++;
    if (row == work->rows)
        return;
    work->parts = 2;
    nb_cpu_split(work->job->cpu, work->rows, least, prepare_rows, work);
    for (row = 0; row < work->rows; row++) /* the other rows keep the result that they would have alone */
        for (uint64_t group = rounds_closely(work, row) ? 0 : work->groups; group < work->groups; group++)
            int8_group(work, row, group)[1] = (nb_int8_group){0};
}

/* Leaves alpha * product + bias in the first tile_rows() of `sums`. */
static void project(const product_job *work, const nb_projection *projection, uint64_t panel,
                    uint64_t first_row, nb_panel_sums *sums) {
    const nb_packed *matrix = &projection->matrix;
    bool as_floats = nb_is_float(matrix->type);
    size_t rows = tile_rows(work, first_row), parts = as_floats ? 1 : work->parts;
    uint64_t at = first_row * work->groups * parts;
    const void *inputs = as_floats ? (const void *)(work->floats + at) : (const void *)(work->int8s + at);
    work->job->cpu->tier->multiply(matrix->type,
                                   nb_panel(matrix, work->expert * nb_panel_count(matrix->rows) + panel),
                                   work->groups, inputs, (uint32_t)(rows * parts), sums);
    for (size_t row = 0; parts == 2 && row < rows; row++)
        for (size_t i = 0; i < NB_PANEL_ROWS; i++)
            sums[row][i] = sums[2 * row][i] + sums[2 * row + 1][i];
    if (work->op->alpha == 1 && !projection->bias)
        return;
    nb_panel_sums bias = {0};
    if (projection->bias)
        memcpy(bias, projection->bias + work->expert * matrix->rows + panel * NB_PANEL_ROWS,
               NB_MIN(matrix->rows - panel * NB_PANEL_ROWS, NB_PANEL_ROWS) * sizeof(float));
    for (size_t row = 0; row < rows; row++)
        for (size_t i = 0; i < NB_PANEL_ROWS; i++)
            sums[row][i] = sums[row][i] * work->op->alpha + bias[i];
}

static void store(const nb_product_op *op, void *output, uint64_t index, const float *restrict values,
                  size_t count) {
    if (count == NB_PANEL_ROWS && op->output_type == NB_F32 && op->softcap <= 0) {
        float *restrict to = (float *)output + index;
        if (!op->accumulate)
            memcpy(to, values, sizeof(nb_panel_sums));
        for (size_t i = 0; op->accumulate && i < NB_PANEL_ROWS; i++)
            to[i] += values[i];
        return;
    }
    for (size_t i = 0; i < count; i++) {
        float value = op->softcap > 0 ? op->softcap * tanhf(values[i] / op->softcap) : values[i];
        nb_store_float(op->output_type, output, index + i,
                       op->accumulate ? value + ((float *)output)[index + i] : value);
    }
}

static void read_ups(const product_job *work, uint64_t first_row, uint64_t column, size_t count,
                     nb_panel_sums *ups) {
    const nb_glu *glu = &work->op->glu;
    memset(ups, 0, tile_rows(work, first_row) * sizeof *ups);
    for (size_t i = 0; i < tile_rows(work, first_row); i++)
        memcpy(ups[i], glu->ups + (first_row + i) * glu->up_stride + column, count * sizeof(float));
}

static uint32_t selected_count(const nb_cpu_job *job) {
    return job->op->kind == NB_OP_LOGITS ? job->step->shape.selected : 0;
}

static void multiply_panels(const void *context, uint64_t first, uint64_t end) {
    const product_job *work = context;
    const nb_cpu_job *job = work->job;
    _Alignas(NB_LINE_BYTES) nb_panel_sums sums[2 * TILE_ROWS], ups[2 * TILE_ROWS];
    for (uint64_t item = first; item < end; item++) {
        uint64_t first_row = item / work->panels * TILE_ROWS, panel = item % work->panels;
        const nb_projection *projection = work->op->projections;
        uint64_t width = selected_count(job), column = panel, lane = 0, lanes = 1;
        if (width) { /* the whole panel is computed, so a selected logit has the bits of the full one */
            panel = job->step->selected[column] / NB_PANEL_ROWS;
            lane = job->step->selected[column] % NB_PANEL_ROWS;
        } else {
            for (; panel >= nb_panel_count(projection->matrix.rows); projection++)
                panel -= nb_panel_count(projection->matrix.rows);
            width = projection->matrix.rows;
            column = panel * NB_PANEL_ROWS;
            lanes = NB_MIN(width - column, NB_PANEL_ROWS);
        }
        project(work, projection, panel, first_row, sums);
        if (work->op->glu.activation) {
            if (work->op->projection_count > 1)
                project(work, projection + 1, panel, first_row, ups);
            else
                read_ups(work, first_row, column, lanes, ups);
            job->cpu->tier->activate(&work->op->glu, sums, ups, tile_rows(work, first_row));
        }
        for (size_t i = 0; i < tile_rows(work, first_row); i++) {
            uint64_t row = work->routes ? work->routes[first_row + i] : first_row + i;
            store(work->op, projection->output, row * width + column, sums[i] + lane, lanes);
        }
    }
}

static void run_product(product_job work) {
    const nb_cpu_job *job = work.job;
    const nb_product_op *op = work.op;
    uint32_t columns = op->projections[0].matrix.columns;
    work.groups = nb_group_count(columns);
    work.parts = op->input.precision == NB_16_BIT ? 2 : 1;
    uint64_t float_bytes = (uint64_t)work.rows * work.groups * form_bytes(op, true);
    work.floats = float_bytes ? job->workspace : NULL;
    work.int8s = form_bytes(op, false) ? (nb_int8_group *)((uint8_t *)job->workspace + float_bytes) : NULL;
    work.panels = selected_count(job);
    for (size_t i = 0; !selected_count(job) && i < (op->glu.activation ? 1 : op->projection_count); i++)
        work.panels += nb_panel_count(op->projections[i].matrix.rows);

    prepare_inputs(&work);
    nb_cpu_split(job->cpu, nb_ceil_div(work.rows, TILE_ROWS) * work.panels,
                 nb_ceil_div(WORTHWHILE_WEIGHTS / NB_PANEL_ROWS / columns, NB_MAX(tile_rows(&work, 0), 1)),
                 multiply_panels, &work);
}

void nb_cpu_product(const nb_cpu_job *job) {
    run_product((product_job){.job = job, .op = &job->op->product, .rows = job->rows});
}

/* The workspace holds the prepared inputs, then each route's result if they are to be summed, then the
 * routes sorted by expert, then where each expert's routes end. */
static uint64_t route_result_bytes(const nb_experts_op *op, uint64_t routes) {
    return op->weights ? routes * op->product.projections[0].matrix.rows * sizeof(float) : 0;
}

uint64_t nb_cpu_experts_workspace(const nb_experts_op *op, uint64_t rows) {
    uint64_t routes = rows * op->slots;
    return nb_cpu_product_workspace(&op->product, routes) + route_result_bytes(op, routes) +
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
    uint32_t *sorted = (uint32_t *)((uint8_t *)route_results(job) + route_result_bytes(op, routes));
    uint32_t *ends = memset(sorted + routes, 0, (matrix->experts + 1) * sizeof *ends);
    for (uint32_t route = 0; route < routes; route++)
        ends[op->experts[route] + 1]++;
    for (uint32_t expert = 1; expert < matrix->experts; expert++)
        ends[expert] += ends[expert - 1];
    for (uint32_t route = 0; route < routes; route++)
        sorted[ends[op->experts[route]]++] = route;

    nb_product_op product = nb_route_product(op, route_results(job));
    for (uint32_t expert = 0, first = 0; expert < matrix->experts; first = ends[expert++])
        if (ends[expert] > first)
            run_product((product_job){.job = job,
                                      .op = &product,
                                      .rows = ends[expert] - first,
                                      .routes = sorted + first,
                                      .routes_per_input = op->input_per_slot ? 1 : op->slots,
                                      .expert = expert});
    if (op->weights)
        nb_cpu_split(job->cpu, job->rows, 1, sum_slots, job);
}
