/* Opening a model is reading it, planning for it and then loading it. */
#include "engine/plan/planner.h"

#include <stdlib.h>

enum { MIN_SCANNED_BYTES = 1 << 20 };

static nb_status read_and_plan(nb_model *model, const char *path, const nb_model_options *options,
                               bool sizes_only, nb_decision *decision) {
    NB_TRY(nb_model_read(model, path, options, sizes_only));
    NB_TRY(nb_choose_placement(model, options, decision));
    nb_report_plan(model, decision);
    return NB_OK;
}

/* The reference has no speed to speak of. */
static nb_status estimate_rate(nb_model *model, const nb_decision *decision) {
    if (model->device->backend == &nb_reference_backend)
        return NB_OK;
    double rates[NB_SIDES] = {0};
    for (nb_side side = 0; side < nb_side_count(model); side++) {
        uint64_t spare = (side == NB_HOST ? decision->budget.host : decision->budget.main) / 2;
        NB_TRY(
            nb_device_read_rate(nb_side_device(model, side), NB_MAX(spare, MIN_SCANNED_BYTES), &rates[side]));
    }
    model->plan.decode_rate = 1 / nb_decode_seconds(model, &decision->footprint, rates);
    return NB_OK;
}

static nb_status create(const char *path, const nb_model_options *given, bool sizes_only, nb_model **result) {
    nb_model_options options = {.size = sizeof options};
    if (given)
        NB_TRY(NB_READ_SIZED(options, given));
    nb_model *model = calloc(1, sizeof *model);
    if (!model)
        return NB_FAIL_MEMORY();
    nb_decision decision;
    nb_status status = read_and_plan(model, path, &options, sizes_only, &decision);
    if (status == NB_OK)
        status = sizes_only ? estimate_rate(model, &decision) : nb_model_load(model, options.progress);
    status = nb_store_check(&model->store, status);
    if (status != NB_OK) {
        nb_model_close(model);
        return status;
    }
    nb_model_drop_files(model);
    *result = model;
    return NB_OK;
}

nb_status nb_model_open(const char *path, const nb_model_options *options, nb_model **model) {
    NB_REQUIRE(path && model, "path or model is NULL");
    *model = NULL;
    return create(path, options, false, model);
}

nb_status nb_plan_model(const char *path, const nb_model_options *options, nb_plan *plan) {
    NB_REQUIRE(path && plan, "path or plan is NULL");
    nb_plan checked;
    NB_TRY(nb_read_sized(&checked, sizeof checked, plan, "plan"));
    nb_model *model;
    NB_TRY(create(path, options, true, &model));
    *plan = model->plan;
    nb_model_close(model);
    return NB_OK;
}
