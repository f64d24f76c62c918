/* Appends operations to a forward pass, on one side at a time. */
#ifndef NB_MODEL_FORWARD_WRITER_H
#define NB_MODEL_FORWARD_WRITER_H

#include "model/forward/forward.h"

/* A norm, then an ordered input and a launch for each projection. */
enum { NB_MAX_LINEAR_OPS = 1 + 2 * NB_MAX_PROJECTIONS };

typedef struct nb_writer {
    /* Its activations are those in use, which change when the outputs' rows are picked. */
    nb_forward_setup setup;
    nb_forward *forward;
    bool outputs_only; /* for each operation from now on */
    bool has_angles[NB_SIDES];
    nb_side residual_side;

    /* Where operations now go, and that side's entries of the setup. */
    nb_side side;
    const nb_transformer *model;
    nb_activations *state;
} nb_writer;

nb_op *nb_write_op(nb_writer *list, nb_op_kind kind);
/* Later operations go to that side. */
void nb_enter_side(nb_writer *list, nb_side side);
/* Copies rows from the other side, once the operations so far have run. */
void nb_hand_over(nb_writer *list, nb_side to_side, const float *from, float *to, uint32_t width);

/* A product, and the order in which each of its matrices reads the input. */
typedef struct nb_linear_draft {
    nb_product_op op;
    const uint32_t *orders[NB_MAX_PROJECTIONS];
} nb_linear_draft;

/* output = linear(norm(input)). `norm` may be NULL. */
nb_linear_draft nb_product_of(const nb_writer *list, const float *input, const float *norm,
                              const nb_linear *linear, float *output);
/* Does nothing for a matrix that is absent. */
void nb_add_projection(nb_linear_draft *to, const nb_linear *linear, float *output);
void nb_write_linear(nb_writer *list, nb_linear_draft whole);

/* output = (output * kept + norm(input)) * scale, over the model's width. */
void nb_write_norm(nb_writer *list, const float *input, const float *norm, float kept, float scale,
                   float *output);
/* Copies rows, and returns `output`. */
float *nb_write_pick(nb_writer *list, const float *input, nb_picked picked, uint32_t width, float *output);

#endif
