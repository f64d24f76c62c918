/* A matrix with activation order needs its input's columns moved, at each step. An MLP's down matrix can do
 * without that, if the gate and the up matrix make their outputs in its order. */
#ifndef NB_MODEL_LOAD_FOLD_ORDERS_H
#define NB_MODEL_LOAD_FOLD_ORDERS_H

#include "format/store.h"

/* The model then gives the same results, but is no longer fit for an adapter or for quantizing. */
nb_status nb_fold_orders(nb_store *store);

#endif
