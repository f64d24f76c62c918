/* Stops a classification whose labels the model would not say, as their probabilities then mean nothing. */
#ifndef NB_ENGINE_SCORE_LABEL_MASS_H
#define NB_ENGINE_SCORE_LABEL_MASS_H

#include "engine/score/table.h"

/* Applies the `min_mass` of the job's task to the table's first rows. */
nb_status nb_check_label_mass(nb_session *session, const nb_table_job *job, const nb_table *table);

#endif
