#include "model/load/fold_orders.h"

#include "base/error.h"
#include "format/computed.h"
#include "model/name.h"
#include "model/name_parts.h"

/* `parts` is 2 for a tensor that holds the gate's rows and then the up's. */
static nb_status reorder_rows(nb_store *store, const nb_tensor *matrix, uint32_t parts,
                              const nb_tensor *down) {
    uint32_t hidden = down->rows.columns;
    uint32_t *rows = nb_arena_array(&store->metadata.arena, matrix->rows.rows, sizeof *rows);
    if (!rows)
        return NB_ERROR_MEMORY;
    for (uint32_t part = 0; part < parts; part++)
        for (uint32_t i = 0; i < hidden; i++)
            rows[part * hidden + i] = part * hidden + down->input_order[i];
    return nb_tensor_select_rows(nb_store_change(store, matrix), rows, matrix->rows.rows,
                                 &store->metadata.arena);
}

static const nb_tensor *find(const nb_store *store, int layer, const char *name) {
    return nb_store_find(store, nb_name_of("blk.%d.%s", layer, name).text);
}

static nb_status fold_layer(nb_store *store, int layer, const nb_tensor *down) {
    const nb_tensor *gate = find(store, layer, "ffn_gate.weight");
    const nb_tensor *up = find(store, layer, "ffn_up.weight");
    uint32_t parts = gate ? 1 : 2;
    bool has_bias = find(store, layer, "ffn_gate.bias") || find(store, layer, "ffn_up.bias");
    bool fits = up && up->rows.rows == (uint64_t)parts * down->rows.columns &&
                (!gate || gate->rows.rows == up->rows.rows);
    if (has_bias || !fits)
        return NB_OK;
    if (gate)
        NB_TRY(reorder_rows(store, gate, parts, down));
    NB_TRY(reorder_rows(store, up, parts, down));
    nb_store_change(store, down)->input_order = NULL;
    return NB_OK;
}

nb_status nb_fold_orders(nb_store *store) {
    for (size_t i = 0; i < nb_store_count(store); i++) {
        const nb_tensor *tensor = nb_store_at(store, i);
        const char *name = tensor->name;
        int layer = nb_take_index(&name, "blk.");
        if (tensor->input_order && strcmp(name, "ffn_down.weight") == 0)
            NB_TRY(fold_layer(store, layer, tensor));
    }
    return NB_OK;
}
