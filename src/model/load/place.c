#include "model/load/place.h"

#include "base/progress.h"
#include "format/computed.h"

nb_status nb_check_layouts(const nb_loader *loader, const nb_device *device) {
    size_t count;
    const nb_wanted *wanted = nb_wanted_list(loader, &count);
    for (size_t i = 0; i < count; i++) {
        nb_status status = wanted[i].matrix ? nb_device_check_type(device, wanted[i].part->rows.type) : NB_OK;
        if (status != NB_OK) {
            nb_prefix_error("tensor %s", wanted[i].tensor->name);
            return status;
        }
    }
    return NB_OK;
}

/* ---- Measuring ---- */

static bool is_absent(nb_share share, const nb_wanted *wanted) {
    return wanted->matrix && nb_matrix_side(share.model, share.split, wanted->matrix) != share.side;
}

static bool is_placed(nb_share share, const nb_wanted *wanted) {
    return wanted->matrix ? !is_absent(share, wanted) : wanted->vector || wanted->input_order;
}

static uint64_t stored_bytes(const nb_wanted *wanted) {
    const nb_packed *matrix = wanted->matrix;
    if (!matrix)
        return 0;
    return (uint64_t)matrix->experts * matrix->rows *
           nb_trimmed_row_bytes(wanted->part->rows.type, matrix->columns);
}

/* Its part of the block. A back end may keep a matrix's weights apart from that. */
static uint64_t block_bytes(const nb_device *device, const nb_wanted *wanted) {
    uint64_t bytes =
        wanted->matrix ? device->backend->packed_bytes(wanted->matrix) : wanted->length * sizeof(float);
    return nb_round_up(bytes, NB_DEVICE_ALIGNMENT);
}

static uint64_t piece_bytes(nb_share share) {
    size_t count;
    const nb_wanted *wanted = nb_wanted_list(share.loader, &count);
    uint64_t bytes = 0;
    for (size_t i = 0; i < count; i++)
        if (wanted[i].matrix && !is_absent(share, &wanted[i]))
            bytes += nb_device_piece_bytes(share.device, wanted[i].matrix);
    return bytes;
}

nb_share_bytes nb_measure_share(nb_share share) {
    size_t count;
    const nb_wanted *all = nb_wanted_list(share.loader, &count);
    double expert_share = nb_used_expert_share(share.model);
    nb_share_bytes bytes = {.placed = nb_device_pieces_cost(share.device, piece_bytes(share))};
    for (const nb_wanted *wanted = all; wanted < all + count; wanted++) {
        const nb_packed *matrix = wanted->matrix;
        if (!matrix) {
            bytes.placed += block_bytes(share.device, wanted);
            continue;
        }
        uint64_t stored = stored_bytes(wanted);
        bool is_looked_up = matrix == &share.model->embedding && share.model->output.rows;
        if (is_absent(share, wanted)) {
            uint64_t packed = nb_round_up(nb_device_matrix_bytes(share.device, matrix), NB_DEVICE_ALIGNMENT);
            if (!is_looked_up) /* a gate and its up are both packed */
                bytes.streamed = NB_MAX(bytes.streamed, 2 * packed + stored);
            continue;
        }
        bytes.placed += block_bytes(share.device, wanted);
        bytes.stored += stored;
        if (nb_device_is_gpu(share.device) || wanted->part->recipe)
            bytes.staged = NB_MAX(bytes.staged, stored);
        if (is_looked_up)
            continue;
        bytes.decoded += matrix->experts > 1 ? (uint64_t)((double)stored * expert_share) : stored;
        bytes.is_computed |= wanted->part->recipe != NULL;
    }
    return bytes;
}

/* ---- Placing ---- */

static nb_status place_matrix(const nb_wanted *wanted, nb_device *device, nb_pool *pool) {
    nb_reader reader = {.pool = pool};
    nb_rows rows;
    nb_status status = nb_tensor_read(wanted->part, 0, nb_tensor_row_count(wanted->part), &reader, &rows);
    if (status == NB_OK)
        status = nb_device_pack(device, &rows, wanted->matrix);
    else
        nb_prefix_error("tensor %s", wanted->tensor->name);
    nb_buffer_free(&reader.room);
    return status;
}

/* Q, K and V are multiplied together only if their orders are one array, and so are gate and up. */
static const uint32_t *find_equal_order(const nb_wanted *wanted, size_t index) {
    enum { NEARBY_REQUESTS = 20 }; /* each of attention's five matrices makes up to four */
    const nb_wanted *own = &wanted[index];
    for (size_t i = index - NB_MIN(index, NEARBY_REQUESTS); i < index; i++)
        if (wanted[i].input_order && wanted[i].length == own->length &&
            memcmp(wanted[i].values, own->values, own->length * sizeof(uint32_t)) == 0)
            return *wanted[i].input_order;
    return NULL;
}

static nb_status place_request(const nb_wanted *wanted, size_t index, nb_device *device, nb_pool *pool,
                               void *place) {
    const nb_wanted *own = &wanted[index];
    if (own->matrix)
        return place_matrix(own, device, pool);
    uint64_t bytes = own->length * sizeof(float);
    if (own->vector) {
        *own->vector = place;
    } else {
        const uint32_t *equal = find_equal_order(wanted, index);
        *own->input_order = equal ? equal : place;
    }
    return nb_device_copy(device, nb_on_device(place, bytes), nb_host(own->values, bytes));
}

/* In place of its weights, an absent matrix points at its own request. */
const nb_tensor *nb_absent_tensor(const nb_loader *loader, const nb_packed *matrix) {
    bool is_request = (uintptr_t)matrix->data - (uintptr_t)loader->requests.data < loader->requests.length;
    return is_request ? ((const nb_wanted *)matrix->data)->part : NULL;
}

/* All have their places before any is packed, so that a back end can size the buffers that they share. */
static nb_status reserve_matrices(nb_share share, char *place) {
    size_t count;
    nb_wanted *all = nb_wanted_list(share.loader, &count);
    uint64_t left = piece_bytes(share);
    for (nb_wanted *wanted = all; wanted < all + count; wanted++) {
        if (is_absent(share, wanted)) {
            wanted->matrix->data = wanted;
            continue;
        }
        if (wanted->matrix) {
            wanted->matrix->data = place;
            NB_TRY(nb_device_reserve(share.device, wanted->matrix, left));
            left -= nb_device_piece_bytes(share.device, wanted->matrix);
        }
        place += is_placed(share, wanted) ? block_bytes(share.device, wanted) : 0;
    }
    return NB_OK;
}

static nb_status fill_block(nb_share share, nb_pool *pool, nb_progress progress, uint64_t *done,
                            char *place) {
    size_t count;
    nb_wanted *wanted = nb_wanted_list(share.loader, &count);
    uint64_t total = 0;
    for (size_t i = 0; i < count; i++)
        total += stored_bytes(&wanted[i]);
    for (size_t i = 0; i < count; i++) {
        if (!is_placed(share, &wanted[i]))
            continue;
        NB_TRY(place_request(wanted, i, share.device, pool, place));
        if (wanted[i].tensor)
            nb_store_release(share.loader->store, wanted[i].tensor);
        place += block_bytes(share.device, &wanted[i]);
        *done += stored_bytes(&wanted[i]);
        NB_TRY(wanted[i].matrix ? nb_report(progress, "loading", *done, total) : NB_OK);
    }
    return nb_device_wait(share.device);
}

nb_status nb_place_share(nb_share share, nb_progress progress, uint64_t *done, nb_memory *memory) {
    size_t count;
    const nb_wanted *wanted = nb_wanted_list(share.loader, &count);
    uint64_t bytes = 0;
    bool computes = false;
    for (size_t i = 0; i < count; i++) {
        bytes += is_absent(share, &wanted[i]) ? 0 : block_bytes(share.device, &wanted[i]);
        computes |= wanted[i].matrix && wanted[i].part->recipe;
    }
    NB_TRY(nb_device_allocate(share.device, bytes, memory));
    NB_TRY(reserve_matrices(share, memory->data));
    nb_pool *pool = NULL;
    if (computes)
        NB_TRY(nb_pool_create(share.loader->store->threads, &pool));
    nb_status status = fill_block(share, pool, progress, done, memory->data);
    nb_pool_free(pool);
    return status;
}
