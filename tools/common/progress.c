#include "common.h"

#include <inttypes.h>
#include <signal.h>
#include <unistd.h>

enum { BAR_CELLS = 30, TRANSFER_BAR_CELLS = 12, SPEED_SECONDS = 5 };

static double next_drawing; /* 0 while no work is under way */
static bool drawn;
static volatile sig_atomic_t caught_signal;

/* ---- Bars ---- */

void clear_progress(void) {
    if (drawn)
        fputs("\r\033[K", stderr);
    drawn = false;
    next_drawing = 0;
}

static bool is_time_to_draw(uint64_t done, uint64_t total) {
    if (done >= total) {
        clear_progress();
        return false;
    }
    double now = seconds();
    if (next_drawing == 0)
        next_drawing = now + 0.2;
    return now >= next_drawing && isatty(STDERR_FILENO);
}

static void draw(const char *label, double share, int cells, const char *figures) {
    char bar[BAR_CELLS + 1] = "";
    for (int i = 0; i < cells; i++)
        bar[i] = i < (int)(share * cells) ? '#' : '-';
    fprintf(stderr, "\r%.40s [%s] %2d%%%s\033[K", label, bar, (int)(share * 100), figures);
    drawn = true;
    next_drawing = seconds() + 0.1;
}

void show_progress(const char *label, uint64_t done, uint64_t total) {
    if (is_time_to_draw(done, total))
        draw(label, (double)done / (double)total, BAR_CELLS, "");
}

/* Bytes a second, over the last SPEED_SECONDS or up to twice that. What an earlier run fetched does not
 * count. */
static double recent_speed(uint64_t done) {
    static struct mark {
        double time;
        uint64_t done;
    } older, newer;
    struct mark now = {seconds(), done};
    if (next_drawing == 0 || done < newer.done)
        older = newer = now;
    if (now.time > newer.time + SPEED_SECONDS) {
        older = newer;
        newer = now;
    }
    return done > older.done ? (double)(done - older.done) / (now.time - older.time) : 0;
}

void show_transfer(const char *label, uint64_t done, uint64_t total) {
    double speed = recent_speed(done);
    if (!is_time_to_draw(done, total))
        return;
    char left[32] = "";
    uint64_t wait = speed >= 1 ? (uint64_t)((double)(total - done) / speed) + 1 : 0;
    if (wait)
        snprintf(left, sizeof left, ", %" PRIu64 ":%02" PRIu64 " left", wait / 60, wait % 60);
    char figures[128];
    snprintf(figures, sizeof figures, " %s of %s, %s/s%s", format_size(done).text, format_size(total).text,
             format_size((uint64_t)speed).text, left);
    draw(label, (double)done / (double)total, TRANSFER_BAR_CELLS, figures);
}

/* ---- Signals ---- */

static void note_signal(int number) {
    caught_signal = number;
}

void catch_interrupt(bool caught) {
    struct sigaction action = {.sa_handler = caught ? note_signal : SIG_DFL,
                               .sa_flags = SA_RESETHAND | SA_RESTART};
    sigaction(SIGINT, &action, NULL);
}

void catch_every_interrupt(void) {
    sigaction(SIGINT, &(struct sigaction){.sa_handler = note_signal, .sa_flags = SA_RESTART}, NULL);
}

/* A second one must not cut the cleaning up short: timeout(1) sends two. */
void catch_termination(bool caught) {
    static const int numbers[] = {SIGTERM, SIGHUP};
    for (size_t i = 0; i < sizeof numbers / sizeof *numbers; i++) {
        struct sigaction before,
            action = {.sa_handler = caught ? note_signal : SIG_DFL, .sa_flags = SA_RESTART};
        if (sigaction(numbers[i], NULL, &before) == 0 && before.sa_handler != SIG_IGN)
            sigaction(numbers[i], &action, NULL);
    }
}

void pass_signal_on(void) {
    if (!caught_signal)
        return;
    signal(caught_signal, SIG_DFL);
    raise(caught_signal);
}

bool interrupted(void) {
    return caught_signal;
}

void forget_interrupt(void) {
    caught_signal = 0;
}

static bool report(void *user, const char *stage, uint64_t done, uint64_t total) {
    (void)user;
    if (strcmp(stage, "downloading") == 0)
        show_transfer(stage, done, total);
    else if (strcmp(stage, "waiting") != 0)
        show_progress(stage, done, total);
    return !interrupted();
}

const nb_progress progress_bar = {report, NULL};
