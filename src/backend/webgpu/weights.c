/* Packs matrices into the tiles of shaders/packed.wgsl, and runs what reads them. Each piece of a matrix
 * takes a dispatch; where ids choose the rows, a workgroup whose row is in another piece does nothing. */
#include "backend/webgpu/gpu.h"

#include "quant/grid_points.h"

enum {
    TILE_ROWS = 16,
    PLANE_BYTES = TILE_ROWS * 4,
    PANEL = 64,       /* the rows and the inputs of a workgroup of multiply_many.wgsl */
    MANY_INPUTS = 24, /* from here on, that is faster though it pads them */
    MAX_THREADS = 256,
};

typedef struct tile_plan {
    uint32_t groups, scale_plane, block_plane, planes;
} tile_plan;

#define PLAN_VALUES(plan)                                                                                    \
    nb_wgsl_uint("groups", (plan).groups), nb_wgsl_uint("scale_plane", (plan).scale_plane),                  \
        nb_wgsl_uint("block_plane", (plan).block_plane), nb_wgsl_uint("planes", (plan).planes)
#define PIECE_VALUES(piece)                                                                                  \
    nb_wgsl_uint("first_tile", (piece)->first_tile), nb_wgsl_uint("tiles", (piece)->tiles)

/* What packed.wgsl decodes. */
bool nb_webgpu_supports(nb_layout layout) {
    if (!nb_is_within(layout, NB_SCALE_ODD, NB_GRID_4_512))
        return false;
    uint32_t bits = nb_code_bits(layout);
    bool is_placed = (bits >= 2 && bits <= 6) || bits == 8;
    return nb_layout_exists(layout) && (nb_holds_floats(layout) || is_placed);
}

static tile_plan plan_of(const nb_packed *matrix) {
    nb_layout layout = matrix->layout;
    uint32_t groups = (uint32_t)nb_ceil_div(matrix->columns, NB_GROUP);
    uint32_t scale_plane = groups * nb_webgpu_bits(layout);
    uint32_t block_plane =
        scale_plane + (uint32_t)nb_ceil_div((uint64_t)groups * nb_webgpu_scale_bits(layout), 32);
    bool has_block_words = nb_has_super_blocks(layout) || nb_has_minimums(layout);
    uint32_t blocks = (uint32_t)nb_ceil_div(matrix->columns, nb_block_values(layout));
    return (tile_plan){groups, scale_plane, block_plane, block_plane + (has_block_words ? blocks : 0)};
}

static nb_status pack_piece(nb_webgpu *gpu, const nb_rows *source, tile_plan plan,
                            const nb_webgpu_piece *piece) {
    bool transposed =
        source->column_stride > source->row_stride && source->columns > 1 && nb_is_float(source->type);
    uint64_t stride =
        transposed ? 2 * source->column_stride : source->row_stride; /* a word holds two columns */
    uint64_t expert_tiles = nb_ceil_div(source->rows, TILE_ROWS), last = piece->first_tile + piece->tiles - 1;
    uint64_t first =
        piece->first_tile / expert_tiles * source->rows + piece->first_tile % expert_tiles * TILE_ROWS;
    uint64_t end =
        last / expert_tiles * source->rows + NB_MIN((last % expert_tiles + 1) * TILE_ROWS, source->rows);
    if (transposed) {
        first = 0;
        end = nb_ceil_div(source->columns, 2);
    } else if (source->order) { /* which may name any row that the buffers hold */
        first = 0;
        end = NB_MIN(nb_webgpu_items_from(gpu, source->data, stride),
                     source->scales ? nb_webgpu_items_from(gpu, source->scales, plan.groups) : UINT64_MAX);
        NB_REQUIRE(end, "the weights' memory did not come from this device");
    }
    uint32_t window;
    NB_TRY(nb_webgpu_window(gpu, stride, &window));
    for (; first < end; first += window) {
        bool more = first + window < end; /* the last window of columns takes the padding too */
        nb_webgpu_launch launch = {
            {nb_wgsl_pack, nb_wgsl_stored},
            nb_facts(source->type).layout,
            source->type,
            .workgroups = piece->tiles * nb_ceil_div(plan.planes, NB_WEBGPU_THREADS / TILE_ROWS),
            .arrays = {{"data", NB_WGSL_BYTES, source->data + first * stride},
                       {"scales", NB_WGSL_BYTES,
                        source->scales ? source->scales + first * plan.groups : NULL},
                       {"order", NB_WGSL_U32, source->order},
                       {"packed", NB_WGSL_U32, piece->data}},
            .values = {PLAN_VALUES(plan), nb_wgsl_uint("first_tile", piece->first_tile),
                       nb_wgsl_uint("expert_tiles", expert_tiles), nb_wgsl_uint("rows", source->rows),
                       nb_wgsl_uint("columns", source->columns),
                       nb_wgsl_uint("row_stride", source->row_stride),
                       nb_wgsl_uint("column_stride", source->column_stride),
                       nb_wgsl_uint("first_row", transposed ? 0 : first),
                       nb_wgsl_uint("window_rows", transposed ? UINT32_MAX : window),
                       nb_wgsl_uint("first_column", transposed ? 2 * first : 0),
                       nb_wgsl_uint("window_columns", transposed && more ? 2 * window : INT32_MAX)}};
        NB_TRY(nb_webgpu_dispatch(gpu, &launch));
    }
    return NB_OK;
}

/* How a matrix is cut into pieces, each of `window` tiles but the last, and each with a copy of the grid. */
typedef struct piece_plan {
    uint64_t tiles, tile_bytes, grid_bytes;
    uint32_t window;
} piece_plan;

static nb_status plan_pieces(const nb_webgpu *gpu, const nb_packed *matrix, piece_plan *cut) {
    cut->tiles = matrix->experts * nb_ceil_div(matrix->rows, TILE_ROWS);
    cut->tile_bytes = (uint64_t)plan_of(matrix).planes * PLANE_BYTES;
    cut->grid_bytes = nb_grid_size(matrix->layout) * sizeof *nb_grid_points;
    return nb_webgpu_strided_window(gpu, cut->tile_bytes + cut->grid_bytes, cut->tile_bytes, &cut->window);
}

static nb_webgpu_piece piece_from(const nb_packed *matrix, piece_plan cut, uint64_t first_tile) {
    uint32_t tiles = (uint32_t)NB_MIN(cut.window, cut.tiles - first_tile);
    return (nb_webgpu_piece){matrix->data, (uint32_t)first_tile, tiles,
                             .bytes =
                                 nb_round_up(tiles * cut.tile_bytes + cut.grid_bytes, NB_WEBGPU_SLOT_BYTES)};
}

uint64_t nb_webgpu_piece_bytes(const void *state, const nb_packed *matrix) {
    piece_plan cut;
    if (plan_pieces(state, matrix, &cut) != NB_OK) /* packing will say why */
        return cut.tiles * cut.tile_bytes;
    uint64_t bytes = 0;
    for (uint64_t first = 0; first < cut.tiles; first += cut.window)
        bytes += piece_from(matrix, cut, first).bytes;
    return bytes;
}

nb_status nb_webgpu_reserve(void *state, const nb_packed *matrix, uint64_t left) {
    piece_plan cut;
    NB_TRY(plan_pieces(state, matrix, &cut));
    for (uint64_t first = 0; first < cut.tiles; first += cut.window) {
        nb_webgpu_piece piece = piece_from(matrix, cut, first);
        NB_TRY(nb_webgpu_add_piece(state, piece, left));
        left -= piece.bytes;
    }
    return NB_OK;
}

nb_status nb_webgpu_pack(void *state, const nb_rows *source, const nb_packed *matrix) {
    uint32_t window;
    NB_TRY(nb_webgpu_window(state, TILE_ROWS * nb_trimmed_row_bytes(source->type, matrix->columns), &window));
    tile_plan plan = plan_of(matrix); /* which cannot overflow, now that a tile is known to be small */
    piece_plan cut;
    NB_TRY(plan_pieces(state, matrix, &cut));
    if (!nb_webgpu_next_piece(state, matrix->data, NULL))
        NB_TRY(nb_webgpu_reserve(state, matrix, nb_webgpu_piece_bytes(state, matrix)));
    for (const nb_webgpu_piece *piece = NULL; (piece = nb_webgpu_next_piece(state, matrix->data, piece));) {
        if (cut.grid_bytes)
            NB_TRY(nb_webgpu_copy(state, (char *)piece->data + piece->tiles * cut.tile_bytes,
                                  nb_grid_points + nb_first_point(matrix->layout), cut.grid_bytes, false));
        NB_TRY(pack_piece(state, source, plan, piece));
    }
    return NB_OK;
}

nb_status nb_webgpu_embed(const nb_webgpu_job *job) {
    const nb_embed_op *op = &job->op->embed;
    tile_plan plan = plan_of(&op->table);
    for (const nb_webgpu_piece *piece = NULL;
         (piece = nb_webgpu_next_piece(job->gpu, op->table.data, piece));) {
        nb_webgpu_launch launch = {
            {nb_wgsl_embed, nb_wgsl_packed},
            op->table.layout,
            .workgroups = job->rows,
            .arrays = {{"weights", NB_WGSL_WEIGHTS, piece->data},
                       {"tokens", NB_WGSL_VEC4U, job->step->tokens + job->first},
                       {"output", NB_WGSL_F32, op->output + job->first * op->table.columns}},
            .values = {PLAN_VALUES(plan), PIECE_VALUES(piece), nb_wgsl_uint("columns", op->table.columns),
                       nb_wgsl_float("scale", op->scale)}};
        NB_TRY(nb_webgpu_dispatch(job->gpu, &launch));
    }
    return NB_OK;
}

/* A plain product is one with a single slot and no experts. */
static nb_experts_op as_experts(const nb_op *op) {
    return op->kind == NB_OP_EXPERTS ? op->experts : (nb_experts_op){op->product, .slots = 1};
}

static uint32_t inputs_per_row(const nb_experts_op *op) {
    return op->input_per_slot ? op->slots : 1;
}

static uint64_t prepared_row_bytes(const nb_experts_op *op) {
    return inputs_per_row(op) * nb_round_up(op->product.projections[0].matrix.columns, NB_GROUP) *
           sizeof(float);
}

uint64_t nb_webgpu_product_row_bytes(const nb_op *op, uint32_t selected) {
    nb_experts_op whole = as_experts(op);
    uint64_t widest = whole.product.glu.up_stride;
    for (uint32_t i = 0; i < whole.product.projection_count; i++)
        widest = NB_MAX(widest, selected ? selected : whole.product.projections[i].matrix.rows);
    return NB_MAX(prepared_row_bytes(&whole), widest * whole.slots * sizeof(float));
}

/* The prepared inputs, then the results that wait to be combined. */
uint64_t nb_webgpu_product_workspace(const nb_op *op, uint32_t rows) {
    nb_experts_op whole = as_experts(op);
    return rows * prepared_row_bytes(&whole) + nb_route_result_bytes(&whole, rows);
}

/* The products read aligned f32 in whole groups. */
static nb_status prepare_input(const nb_webgpu_job *job, const nb_experts_op *op, const void **input) {
    const nb_operand *given = &op->product.input;
    uint32_t columns = op->product.projections[0].matrix.columns;
    *input = nb_webgpu_rows(job, given->data, inputs_per_row(op) * nb_row_bytes(given->type, columns));
    if (!given->norm && given->type == NB_F32 && columns % NB_GROUP == 0 && (uintptr_t)*input % 16 == 0)
        return NB_OK;
    nb_norm_op norm = {*input, given->norm, given->epsilon, columns, .scale = 1, .output = job->workspace};
    *input = job->workspace;
    return nb_webgpu_normalize(job->gpu, &norm, given->type, (uint64_t)job->rows * inputs_per_row(op),
                               (uint32_t)nb_round_up(columns, NB_GROUP));
}

/* A workgroup's start and end weigh least when its threads are few, so they are added only to fill a large
 * GPU. The choice, and with it the order of a sum, depends on the matrix alone. */
static uint32_t tile_threads(const nb_packed *matrix, uint32_t slots) {
    enum { FEWEST = 32, ENOUGH_IN_ALL = 100000 };
    uint64_t tiles = slots * nb_ceil_div(matrix->rows, TILE_ROWS);
    uint32_t threads = FEWEST;
    while (threads < MAX_THREADS && tiles * threads < ENOUGH_IN_ALL &&
           threads / 2 <= matrix->columns / NB_GROUP)
        threads *= 2;
    return threads;
}

static nb_status project(const nb_webgpu_job *job, const nb_experts_op *op, uint32_t index, const void *input,
                         float *results) {
    static const float linear[] = {
        [NB_SILU] = 1, [NB_GELU] = NB_GELU_LINEAR, [NB_CLAMPED] = NB_CLAMPED_SLOPE};
    const nb_product_op *product = &op->product;
    const nb_glu *glu = &product->glu;
    const nb_packed *matrix = &product->projections[index].matrix;
    tile_plan plan = plan_of(matrix);
    uint32_t selected = nb_op_selected(job->op, &job->step->shape);
    uint64_t width = selected ? selected : matrix->rows, routes = (uint64_t)job->rows * op->slots;
    bool is_up = glu->activation && index == 1;
    /* Not for logits: full ones must have the bits of selected ones. */
    bool many = job->op->kind == NB_OP_LINEAR && routes >= MANY_INPUTS;
    void *output = nb_webgpu_rows(job, product->projections[is_up ? 0 : index].output,
                                  op->slots * nb_row_bytes(product->output_type, width));

    for (const nb_webgpu_piece *piece = NULL;
         (piece = nb_webgpu_next_piece(job->gpu, matrix->data, piece));) {
        uint64_t places = selected      ? selected
                          : op->experts ? nb_ceil_div(matrix->rows, TILE_ROWS)
                                        : piece->tiles;
        nb_webgpu_launch launch = {
            {many ? nb_wgsl_multiply_many : nb_wgsl_multiply_one, nb_wgsl_packed, nb_wgsl_finish},
            matrix->layout,
            .threads = many ? 0 : tile_threads(matrix, op->slots),
            .workgroups =
                many ? nb_ceil_div(routes, PANEL) * nb_ceil_div(places, PANEL / TILE_ROWS) : routes * places,
            .arrays = {{"weights", NB_WGSL_WEIGHTS, piece->data},
                       {"input", NB_WGSL_VEC4F, input},
                       {"previous", NB_WGSL_F32, is_up || (product->accumulate && !results) ? output : NULL},
                       {"bias", NB_WGSL_F32, product->projections[index].bias},
                       {"ups", NB_WGSL_F32, nb_webgpu_rows(job, glu->ups, glu->up_stride * sizeof(float))},
                       {"experts", NB_WGSL_U32,
                        nb_webgpu_rows(job, op->experts, op->slots * sizeof(uint32_t))},
                       {"selected", NB_WGSL_U32, selected ? job->step->selected : NULL}},
            .values = {PLAN_VALUES(plan), PIECE_VALUES(piece), nb_wgsl_uint("rows", matrix->rows),
                       nb_wgsl_uint("width", width), nb_wgsl_uint("routes", routes),
                       nb_wgsl_uint("routes_per_input", op->slots / inputs_per_row(op)),
                       nb_wgsl_float("alpha", product->alpha), nb_wgsl_float("softcap", product->softcap),

                       nb_wgsl_uint("is_up", is_up), nb_wgsl_uint("up_stride", glu->up_stride),
                       nb_wgsl_uint("clamps", glu->activation == NB_CLAMPED),
                       nb_wgsl_float("limit", glu->limit), nb_wgsl_float("linear", linear[glu->activation]),
                       nb_wgsl_float("cubic", glu->activation == NB_GELU ? NB_GELU_CUBIC : 0)}};
        nb_webgpu_add_output(job->gpu, &launch, results ? NB_F32 : product->output_type,
                             results ? results : output);
        NB_TRY(nb_webgpu_dispatch(job->gpu, &launch));
    }
    return NB_OK;
}

static nb_status combine(const nb_webgpu_job *job, const nb_experts_op *op, const float *results) {
    const nb_product_op *product = &op->product;
    uint64_t width = product->projections[0].matrix.rows;
    void *output =
        nb_webgpu_rows(job, product->projections[0].output, nb_row_bytes(product->output_type, width));
    nb_webgpu_launch launch = {
        {nb_wgsl_combine},
        .workgroups = job->rows * nb_ceil_div(width, NB_WEBGPU_THREADS),
        .arrays = {{"results", NB_WGSL_F32, results},
                   {"shares", NB_WGSL_F32, nb_webgpu_rows(job, op->weights, op->slots * sizeof(float))},
                   {"previous", NB_WGSL_F32, product->accumulate ? output : NULL}},
        .values = {nb_wgsl_uint("width", width), nb_wgsl_uint("slots", op->slots)}};
    nb_webgpu_add_output(job->gpu, &launch, product->output_type, output);
    return nb_webgpu_dispatch(job->gpu, &launch);
}

static nb_status select_in_place(const nb_webgpu_job *job, const void *input) {
    const nb_product_op *op = &job->op->product;
    const nb_packed *matrix = &op->projections[0].matrix;
    uint64_t row_bytes = nb_row_bytes(NB_F16, matrix->columns), width = job->step->shape.selected;
    nb_webgpu_place place;
    NB_TRY(nb_webgpu_locate(job->gpu, matrix->data, matrix->rows * row_bytes, &place));
    uint32_t window;
    NB_TRY(nb_webgpu_window(job->gpu, row_bytes, &window));
    for (uint64_t first = 0; first < matrix->rows; first += window) {
        nb_webgpu_launch launch = {
            {nb_wgsl_select},
            .threads = MAX_THREADS,
            .workgroups = job->rows * width,
            .arrays = {{"data", NB_WGSL_VEC4U, (const char *)matrix->data + first * row_bytes},
                       {"input", NB_WGSL_VEC4F, input},
                       {"selected", NB_WGSL_U32, job->step->selected},
                       {"output", NB_WGSL_F32,
                        nb_webgpu_rows(job, op->projections[0].output, width * sizeof(float))}},
            .values = {nb_wgsl_uint("first_row", first), nb_wgsl_uint("window_rows", window),
                       nb_wgsl_uint("eights", matrix->columns / 8), nb_wgsl_uint("width", width),
                       nb_wgsl_float("softcap", op->softcap)}};
        NB_TRY(nb_webgpu_dispatch(job->gpu, &launch));
    }
    return NB_OK;
}

nb_status nb_webgpu_product(const nb_webgpu_job *job) {
    nb_experts_op op = as_experts(job->op);
    float *results =
        op.weights ? (float *)((char *)job->workspace + job->rows * prepared_row_bytes(&op)) : NULL;
    const void *input;
    NB_TRY(prepare_input(job, &op, &input));
    if (op.product.in_place)
        return select_in_place(job, input);
    for (uint32_t i = 0; i < op.product.projection_count; i++)
        NB_TRY(project(job, &op, i, input, results));
    return results ? combine(job, &op, results) : NB_OK;
}
