#include "terminal.h"

#include <errno.h>
#include <fcntl.h>
#include <poll.h>
#include <signal.h>
#include <stdlib.h>
#include <termios.h>
#include <unistd.h>

enum { READ_BYTES = 4096, BURST_BYTES = 1024, BURST_GAP_MILLISECONDS = 20, MAX_WAITING_BYTES = 64 << 20 };

static struct termios found;
static FILE *screen;
static int screen_file;
static bool brackets_pastes;
static volatile sig_atomic_t is_open, resumed;

static text_buffer arrived;
static size_t taken; /* of those */
static bool gone;

/* ---- Modes ---- */

/* Signal handlers call this. */
static void set_modes(const struct termios *modes, bool bracketed) {
    static const char on[] = "\033[?2004h", off[] = "\033[?2004l";
    if (brackets_pastes && write(screen_file, bracketed ? on : off, sizeof on - 1) < 0)
        brackets_pastes = false;
    tcsetattr(STDIN_FILENO, TCSANOW, modes);
}

static void restore_modes(void) {
    if (is_open)
        set_modes(&found, false);
}

static void guard(int number);

/* The signal has its default action again by now. Only one that stops the process comes back from it. */
static void restore_and_raise(int number) {
    int error = errno;
    struct termios ours;
    bool has_ours = tcgetattr(STDIN_FILENO, &ours) == 0;
    restore_modes();
    raise(number);
    guard(number);
    if (is_open && has_ours)
        set_modes(&ours, true);
    resumed = true;
    errno = error;
}

static void guard(int number) {
    struct sigaction before;
    struct sigaction action = {.sa_handler = restore_and_raise,
                               .sa_flags = SA_RESETHAND | SA_NODEFER | SA_RESTART};
    if (sigaction(number, NULL, &before) == 0 && before.sa_handler == SIG_DFL)
        sigaction(number, &action, NULL);
}

static FILE *open_screen(void) {
    if (isatty(STDERR_FILENO))
        return stderr;
    const char *name = ttyname(STDIN_FILENO);
    int file = name ? open(name, O_WRONLY | O_NOCTTY | O_CLOEXEC) : -1;
    return fdopen(file < 0 ? dup(STDIN_FILENO) : file, "w");
}

/* Until the modes change, Ctrl-D reads as the end of a file, and afterwards that one would be lost. */
static void read_typed_ahead(void) {
    while (await_bytes(0))
        continue;
}

FILE *open_terminal(void) {
    if (tcgetattr(STDIN_FILENO, &found) != 0 || !(screen = open_screen())) {
        fail("cannot use the terminal: %s", strerror(errno));
        return NULL;
    }
    read_typed_ahead();
    const char *kind = getenv("TERM");
    brackets_pastes = !kind || strcmp(kind, "dumb") != 0;
    screen_file = fileno(screen);
    is_open = true;
    static const int endings[] = {SIGHUP,  SIGQUIT, SIGTERM, SIGPIPE, SIGALRM, SIGUSR1, SIGUSR2,
                                  SIGXCPU, SIGABRT, SIGBUS,  SIGSEGV, SIGILL,  SIGFPE,  SIGTSTP};
    for (size_t i = 0; i < sizeof endings / sizeof *endings; i++)
        guard(endings[i]);
    atexit(restore_modes);
    set_modes(&found, true);
    return screen;
}

void close_terminal(void) {
    fflush(screen);
    restore_modes();
    is_open = false;
    if (screen != stderr)
        fclose(screen);
    free(arrived.data);
    arrived = (text_buffer){0};
}

char interrupt_key(void) {
    return found.c_cc[VINTR] == _POSIX_VDISABLE ? '\003' : (char)found.c_cc[VINTR];
}

bool was_resumed(void) {
    bool was = resumed;
    resumed = false;
    return was;
}

/* ---- Input ---- */

nb_text typed_bytes(void) {
    nb_text all = text_in(&arrived);
    return (nb_text){all.data + taken, all.length - taken};
}

void take_bytes(size_t count) {
    taken += count;
    if (count && taken == arrived.length) {
        taken = 0;
        buffer_cut(&arrived, 0);
    }
}

static size_t read_once(int milliseconds) {
    struct pollfd input = {.fd = STDIN_FILENO, .events = POLLIN};
    if (gone || poll(&input, 1, milliseconds) <= 0)
        return 0;
    char bytes[READ_BYTES];
    ssize_t count = read(STDIN_FILENO, bytes, sizeof bytes);
    if (count > 0) {
        buffer_append(&arrived, (nb_text){bytes, (size_t)count});
        return (size_t)count;
    }
    gone = count == 0 || (errno != EINTR && errno != EAGAIN);
    return 0;
}

/* A long paste is read whole before any is shown, since its sender may not read until it has sent all. */
bool await_bytes(int milliseconds) {
    size_t first = read_once(milliseconds);
    for (size_t last = first; last >= BURST_BYTES && arrived.length < MAX_WAITING_BYTES;)
        last = read_once(BURST_GAP_MILLISECONDS) ? BURST_BYTES : 0;
    return first > 0;
}

bool terminal_is_gone(void) {
    return gone;
}
