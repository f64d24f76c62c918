/* libedit edits one line at a time, and knows nothing of pastes. It gets its keys from `next_key`, which
 * does.
 *
 * A terminal that brackets a paste says where it starts and ends. In any other, a newline belongs to a paste
 * if more text comes at once. Either way the line is finished and shown, and the entry goes on in the next.
 */
#include "editor.h"

#include "history.h"
#include "terminal.h"

#include <histedit.h>
#include <langinfo.h>
#include <locale.h>
#include <stdlib.h>
#include <utf8proc.h>

/* How long the rest of something may take to arrive, in milliseconds. */
enum { AFTER_NEWLINE = 25, WITHIN_PASTE = 250, WITHIN_KEY = 100 };
enum { INSERT_KEY = 0x1D /* Ctrl-] */, MAX_INSERTED = 1 << 16, REPLACEMENT_CHARACTER = 0xFFFD };

static const char paste_start[] = "\033[200~", paste_end[] = "\033[201~";

static EditLine *editor;
static History *entries;
static FILE *screen;
static char *prompt_text;

static bool in_brackets;
static bool in_paste;      /* one without brackets, as the last newline showed */
static bool line_goes_on;  /* the newline that ended this line was part of a paste */
static bool is_cancelled;  /* by Ctrl-C */
static bool needs_drawing; /* the whole line does */
static wchar_t inserted[MAX_INSERTED + 1];

/* ---- Bytes to characters ---- */

static bool comes_next(const char *sequence) {
    size_t length = strlen(sequence);
    for (;;) {
        nb_text typed = typed_bytes();
        if (typed.length >= length)
            return memcmp(typed.data, sequence, length) == 0;
        bool has_begun = typed.length && memcmp(typed.data, sequence, typed.length) == 0;
        if (!has_begun || !await_bytes(in_brackets ? UNTIL_A_SIGNAL : WITHIN_KEY))
            return false;
    }
}

static bool skip(const char *sequence) {
    bool is_next = comes_next(sequence);
    if (is_next)
        take_bytes(strlen(sequence));
    return is_next;
}

/* At least one byte must be waiting. */
static wchar_t take_character(void) {
    size_t wanted = (size_t)utf8proc_utf8class[(uint8_t)*typed_bytes().data];
    while (typed_bytes().length < wanted && await_bytes(WITHIN_PASTE))
        continue;
    nb_text typed = typed_bytes();
    utf8proc_int32_t code;
    utf8proc_ssize_t bytes = utf8proc_iterate((const uint8_t *)typed.data, (ssize_t)typed.length, &code);
    take_bytes(bytes > 0 ? (size_t)bytes : 1);
    return bytes > 0 ? (wchar_t)code : REPLACEMENT_CHARACTER;
}

static bool is_newline(char byte) {
    return byte == '\r' || byte == '\n';
}

static bool is_text(char byte) {
    return is_newline(byte) || byte == '\t' || ((uint8_t)byte >= ' ' && byte != '\177');
}

static bool awaits(int milliseconds) {
    return typed_bytes().length || await_bytes(milliseconds);
}

/* ---- Characters to keys ---- */

static wchar_t insert_key(size_t count) {
    inserted[count] = L'\0';
    return INSERT_KEY;
}

/* What libedit runs for that key. */
static unsigned char insert_pasted(EditLine *line, wint_t key) {
    (void)key;
    if (*inserted)
        el_winsertstr(line, inserted);
    *inserted = L'\0';
    unsigned char result = needs_drawing ? CC_REDISPLAY : CC_REFRESH;
    needs_drawing = false;
    return result;
}

static wchar_t take_newline(void) {
    int patience = in_paste || in_brackets ? WITHIN_PASTE : AFTER_NEWLINE;
    bool is_return = take_character() == L'\r';
    if (awaits(patience) && is_return && skip("\n"))
        awaits(patience);
    bool is_pasted = in_brackets || is_text(*typed_bytes().data);
    in_paste = is_pasted && !in_brackets;
    const LineInfoW *line = el_wline(editor);
    if (is_pasted && line->cursor < line->lastchar) { /* what follows the cursor must follow the paste */
        inserted[0] = L'\n';
        return insert_key(1);
    }
    line_goes_on = is_pasted;
    return L'\n';
}

/* In brackets nothing is a key, but for Ctrl-C, so that a paste without an end is no trap. */
static wchar_t take_bracketed_text(void) {
    size_t count = 0;
    while (count < MAX_INSERTED && typed_bytes().length) {
        char next = *typed_bytes().data;
        if (is_newline(next) || next == interrupt_key() || comes_next(paste_end))
            break;
        wchar_t character = take_character();
        inserted[count++] = character ? character : REPLACEMENT_CHARACTER;
    }
    return insert_key(count);
}

/* A Ctrl-C that was pasted has the paste's end after it. One that was pressed has nothing. */
static bool take_interrupt(void) {
    if (*typed_bytes().data != interrupt_key() || !typed_bytes().length)
        return false;
    take_bytes(1);
    return !in_brackets || !awaits(WITHIN_PASTE);
}

static int next_key(EditLine *line, wchar_t *key) {
    for (;;) {
        is_cancelled = is_cancelled || interrupted() || take_interrupt();
        if (is_cancelled) {
            *key = L'\n'; /* until the line ends, with the cursor below it */
        } else if (was_resumed()) {
            needs_drawing = true;
            *key = insert_key(0);
        } else if (!typed_bytes().length) {
            if (terminal_is_gone())
                return 0;
            await_bytes(UNTIL_A_SIGNAL);
            el_resize(line);
            continue;
        } else if (skip(in_brackets ? paste_end : paste_start)) {
            in_brackets = !in_brackets;
            continue;
        } else if (is_newline(*typed_bytes().data)) {
            *key = take_newline();
        } else {
            *key = in_brackets ? take_bracketed_text() : take_character();
        }
        return 1;
    }
}

/* ---- The editor ---- */

static char *current_prompt(EditLine *line) {
    (void)line;
    return prompt_text;
}

/* Models read and write UTF-8, and a container seldom sets a locale. libedit would drop all but ASCII. */
static void use_utf8(void) {
    setlocale(LC_CTYPE, "");
    if (strcmp(nl_langinfo(CODESET), "UTF-8") != 0)
        setlocale(LC_CTYPE, "C.UTF-8");
}

static void bind_keys(void) {
    static const char *const usual[][2] = {{"^R", "em-inc-search-prev"},      {"^W", "ed-delete-prev-word"},
                                           {"\\e[3~", "ed-delete-next-char"}, {"\\e[1~", "ed-move-to-beg"},
                                           {"\\e[4~", "ed-move-to-end"},      {"\\e[1;5C", "em-next-word"},
                                           {"\\e[1;5D", "ed-prev-word"}};
    el_set(editor, EL_EDITOR, "emacs");
    for (size_t i = 0; i < sizeof usual / sizeof *usual; i++)
        el_set(editor, EL_BIND, usual[i][0], usual[i][1], NULL);
    el_source(editor, NULL); /* ~/.editrc may change those, but not the rest */
    el_set(editor, EL_EDITMODE, 1);
    el_wset(editor, EL_ADDFN, L"insert-pasted", L"Insert pasted text", insert_pasted);
    el_set(editor, EL_BIND, "^]", "insert-pasted", NULL);
    el_set(editor, EL_BIND, "-a", "^]", "insert-pasted", NULL);
    el_set(editor, EL_BIND, "^I", "ed-insert", NULL);
}

/* -d is the mode for editing, where Ctrl-C is a key. -x is the one in between, where it is a signal. A
 * canonical mode there would cut a pasted line at 4,095 bytes. */
static void choose_modes(void) {
    el_set(editor, EL_SETTY, "-d", "-icrnl", "-inlcr", "intr=", NULL);
    el_set(editor, EL_SETTY, "-x", "-icrnl", "-icanon", "-echo", NULL);
}

bool open_editor(void) {
    use_utf8();
    if (!(screen = open_terminal()))
        return false;
    editor = allocated(el_init("nibble", stdin, screen, stderr));
    entries = allocated(history_init());
    HistEvent event;
    history(entries, &event, H_SETSIZE, MAX_HISTORY_ENTRIES);
    history(entries, &event, H_SETUNIQUE, 1);
    el_set(editor, EL_HIST, history, entries);
    el_set(editor, EL_PROMPT, current_prompt);
    el_wset(editor, EL_GETCFN, next_key);
    bind_keys();
    choose_modes();
    return true;
}

void close_editor(void) {
    el_end(editor);
    history_end(entries);
    close_terminal();
}

void remember_entry(const char *text) {
    HistEvent event;
    history(entries, &event, H_ENTER, text);
}

static void append_line(text_buffer *text, const wchar_t *line, size_t count) {
    for (size_t i = 0; i < count; i++) {
        uint8_t bytes[4];
        size_t length = (size_t)utf8proc_encode_char(line[i], bytes);
        buffer_append(text, (nb_text){(const char *)bytes, length});
    }
}

entry read_entry(bool is_continuation, text_buffer *text) {
    static char first[] = "> ", further[] = "... ";
    size_t start = text->length;
    in_paste = is_cancelled = false;
    do {
        prompt_text = is_continuation || text->length > start ? further : first;
        line_goes_on = false;
        int count;
        const wchar_t *line = el_wgets(editor, &count);
        if (!line || count <= 0) {
            fputc('\n', screen);
            return ENTRY_END;
        }
        bool drops_newline = !line_goes_on && line[count - 1] == L'\n';
        append_line(text, line, (size_t)count - drops_newline);
    } while (line_goes_on && !is_cancelled);
    if (!is_cancelled)
        return ENTRY_TEXT;
    forget_interrupt();
    in_brackets = false;
    return is_continuation || text->length > start ? ENTRY_CLEARED : ENTRY_INTERRUPT;
}
