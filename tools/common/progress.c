#include "common.h"

#include <signal.h>
#include <unistd.h>

enum { BAR_CELLS = 30 };

static double next_drawing; /* 0 while no work is under way */
static bool drawn;
static volatile sig_atomic_t interrupt_seen;

void clear_progress(void) {
    if (drawn)
        fputs("\r\033[K", stderr);
    drawn = false;
    next_drawing = 0;
}

void show_progress(const char *label, uint64_t done, uint64_t total) {
    if (done >= total) {
        clear_progress();
        return;
    }
    double now = seconds();
    if (next_drawing == 0)
        next_drawing = now + 0.2;
    if (now < next_drawing || !isatty(STDERR_FILENO))
        return;
    double share = (double)done / (double)total;
    char bar[BAR_CELLS + 1] = "";
    for (int i = 0; i < BAR_CELLS; i++)
        bar[i] = i < (int)(share * BAR_CELLS) ? '#' : '-';
    fprintf(stderr, "\r%.40s [%s] %2d%%\033[K", label, bar, (int)(share * 100));
    drawn = true;
    next_drawing = now + 0.1;
}

static void note_interrupt(int number) {
    (void)number;
    interrupt_seen = 1;
}

void catch_interrupt(bool caught) {
    struct sigaction action = {.sa_handler = caught ? note_interrupt : SIG_DFL,
                               .sa_flags = SA_RESETHAND | SA_RESTART};
    sigaction(SIGINT, &action, NULL);
}

bool interrupted(void) {
    return interrupt_seen;
}

void forget_interrupt(void) {
    interrupt_seen = 0;
}

static bool report(void *user, const char *stage, uint64_t done, uint64_t total) {
    (void)user;
    show_progress(stage, done, total);
    return !interrupted();
}

const nb_progress progress_bar = {report, NULL};
