/* The one scheduler. It decides which runs have a sequence, and how many tokens of each are in a step. */
#ifndef NB_ENGINE_SCHEDULE_SCHEDULER_H
#define NB_ENGINE_SCHEDULE_SCHEDULER_H

#include "engine/schedule/job.h"

/* Answers use the session's first `answers` sequences, and scoring the `scorers` after those. It leaves any
 * others alone. */
nb_status nb_scheduler_create(nb_session *session, uint32_t answers, uint32_t scorers, nb_scheduler **made);
/* A step in flight is undone. Unfinished jobs are given to `free_job`, unless that is NULL. */
void nb_scheduler_free(nb_scheduler *scheduler, void (*free_job)(nb_job *job));

/* Queues a job with its first run. Any thread may call this. */
void nb_scheduler_add(nb_scheduler *scheduler, nb_run *run);
/* Runs a step, and tells the jobs. Returns how many runs were in it: 0 if there are none. */
size_t nb_scheduler_step(nb_scheduler *scheduler);
/* Steps until the run's present tokens have been read, or its job has failed, and returns the job's status.
 * If that takes several steps, the session's progress hears of each as "reading". */
nb_status nb_scheduler_read(nb_scheduler *scheduler, nb_run *run);

/* Keeps a job's first failure, with the thread's last error. Its runs end before the next step. */
void nb_job_fail(nb_job *job, nb_status status);
/* Makes a failure's message the thread's last error again. */
nb_status nb_job_status(const nb_job *job);

#endif
