/* Which runs sit out a step, given what their masks have cost. */
#include "devices.h"
#include "engine/schedule/pacing.h"

enum { QUICK, SLOW, OTHER_SLOW, RUNS };

static void spend(nb_pacing *pacing, nb_run *run, double seconds) {
    run->constraint_seconds = seconds;
    nb_pacing_count(pacing, run);
}

/* A bit for each run that is in the next step. */
static unsigned next_step(nb_pacing *pacing, const nb_run_list *running, const nb_run *runs) {
    nb_pacing_choose(pacing, running);
    unsigned taking_part = 0;
    for (const nb_run *run = TAILQ_FIRST(running); run; run = TAILQ_NEXT(run, link))
        taking_part |= (unsigned)!nb_pacing_holds(pacing, run) << (run - runs);
    return taking_part;
}

static void slow_runs_rest_and_take_turns_only_beside_others(void **state) {
    (void)state;
    nb_pacing pacing = {0};
    nb_run runs[RUNS] = {0};
    nb_run_list running = TAILQ_HEAD_INITIALIZER(running);
    for (size_t i = 0; i < RUNS; i++)
        TAILQ_INSERT_TAIL(&running, &runs[i], link);
    spend(&pacing, &runs[QUICK], 0.01); /* as a first mask may take */
    assert_int_equal(next_step(&pacing, &running, runs), 7);

    spend(&pacing, &runs[SLOW], 3600);
    spend(&pacing, &runs[OTHER_SLOW], 3600);
    assert_int_equal(next_step(&pacing, &running, runs), 1 << QUICK);
    pacing.resume_time = 0;
    runs[OTHER_SLOW].last_mask_time = 0;
    assert_int_equal(next_step(&pacing, &running, runs), 1 << QUICK | 1 << OTHER_SLOW);

    for (int step = 0; step < 100; step++)
        spend(&pacing, &runs[SLOW], 0);
    spend(&pacing, &runs[OTHER_SLOW], 3600);
    assert_int_equal(next_step(&pacing, &running, runs), 1 << QUICK | 1 << SLOW);
    TAILQ_REMOVE(&running, &runs[QUICK], link);
    TAILQ_REMOVE(&running, &runs[SLOW], link);
    assert_int_equal(next_step(&pacing, &running, runs), 1 << OTHER_SLOW);
}

int main(void) {
    const struct CMUnitTest tests[] = {cmocka_unit_test(slow_runs_rest_and_take_turns_only_beside_others)};
    return cmocka_run_group_tests(tests, NULL, NULL);
}
