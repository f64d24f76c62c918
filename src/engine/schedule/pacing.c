#include "engine/schedule/pacing.h"

#include "base/clock.h"

/* In seconds. What a mask takes beyond the allowance is its run's debt, which quick masks pay off. */
static const double MASK_ALLOWANCE = 1e-3, SLOW_DEBT = 20e-3, MAX_DEBT = 100e-3;

enum { REST_FOR_EACH_SECOND = 9 };

static bool is_slow(const nb_run *run) {
    return run->mask_debt > SLOW_DEBT;
}

void nb_pacing_count(nb_pacing *pacing, nb_run *run) {
    double seconds = run->constraint_seconds;
    run->constraint_seconds = 0;
    run->mask_debt = fmin(fmax(run->mask_debt + seconds - MASK_ALLOWANCE, 0), MAX_DEBT);
    if (!is_slow(run))
        return;
    run->last_mask_time = nb_seconds();
    pacing->resume_time = run->last_mask_time + REST_FOR_EACH_SECOND * seconds;
}

void nb_pacing_choose(nb_pacing *pacing, const nb_run_list *running) {
    pacing->has_others = false;
    pacing->chosen = NULL;
    for (const nb_run *run = TAILQ_FIRST(running); run; run = TAILQ_NEXT(run, link)) {
        if (!is_slow(run))
            pacing->has_others = true;
        else if (!pacing->chosen || run->last_mask_time < pacing->chosen->last_mask_time)
            pacing->chosen = run;
    }
    if (pacing->chosen && nb_seconds() < pacing->resume_time)
        pacing->chosen = NULL;
}

bool nb_pacing_holds(const nb_pacing *pacing, const nb_run *run) {
    return pacing->has_others && is_slow(run) && run != pacing->chosen;
}
