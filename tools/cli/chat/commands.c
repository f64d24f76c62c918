#include "commands.h"

#include "files.h"

#include <ctype.h>
#include <stdlib.h>
#include <unistd.h>

#define SPACES " \t\n"

typedef struct chat_command {
    const char *name;
    const char *argument; /* as the help shows it; empty if it takes none */
    const char *help;
    void (*run)(char *argument, conversation *talk); /* NULL ends the chat */
} chat_command;

static const char *plural(size_t count) {
    return count == 1 ? "" : "s";
}

/* A file that is dragged onto a terminal comes in quotes, or with a backslash before each space. */
static char *path_of(char *argument) {
    size_t length = strlen(argument);
    bool is_quoted = length > 1 && strchr("'\"", *argument) && argument[length - 1] == *argument;
    if (is_quoted)
        return format_text("%.*s", (int)(length - 2), argument + 1);
    for (char *escape; (escape = strstr(argument, "\\ "));)
        memmove(escape, escape + 1, strlen(escape));
    const char *home = getenv("HOME");
    bool is_at_home = home && strncmp(argument, "~/", 2) == 0;
    return format_text("%s%s", is_at_home ? home : "", argument + is_at_home);
}

static void clear(char *argument, conversation *talk) {
    (void)argument;
    keep_messages(talk, 0);
    buffer_cut(&talk->attached, 0);
    tell("The conversation is cleared.%s", talk->system.length ? " The system message stays." : "");
}

static void set_system(char *argument, conversation *talk) {
    if (!*argument) {
        print_safely(stderr,
                     talk->system.length ? text_in(&talk->system) : text_of("There is no system message."));
        fputc('\n', stderr);
        return;
    }
    text_buffer before = talk->system;
    talk->system = (text_buffer){0};
    buffer_append(&talk->system, text_of(strcmp(argument, "\"\"") == 0 ? "" : argument));
    if (check_can_go_on(talk, "the system message")) {
        free(before.data);
        tell("The system message is %s.", talk->system.length ? "set" : "removed");
    } else {
        free(talk->system.data);
        talk->system = before;
    }
}

static void attach(char *argument, conversation *talk) {
    char *path = path_of(argument);
    size_t before = talk->attached.length;
    if (attach_file(path, &talk->attached) && check_can_go_on(talk, path))
        tell("%s goes with your next message.", path);
    else
        buffer_cut(&talk->attached, before);
    free(path);
}

static bool take_force(char **argument) {
    static const char flag[] = "--force";
    size_t length = strlen(*argument), flag_length = strlen(flag);
    if (length < flag_length)
        return false;
    if (strcspn(*argument, SPACES) == flag_length && strncmp(*argument, flag, flag_length) == 0) {
        *argument += flag_length + strspn(*argument + flag_length, SPACES);
        return true;
    }
    char *last = *argument + length - flag_length;
    bool is_last = length > flag_length && last[-1] == ' ' && strcmp(last, flag) == 0;
    if (is_last)
        last[-1] = '\0';
    return is_last;
}

static void save(char *argument, conversation *talk) {
    bool force = take_force(&argument);
    char *path = path_of(argument);
    size_t count = talk->count + (talk->system.length > 0);
    if (!*path)
        fail("/save needs a FILE");
    else if (save_conversation(path, force, talk))
        tell("Saved %zu message%s to %s.", count, plural(count), path);
    free(path);
}

static void load(char *argument, conversation *talk) {
    char *path = path_of(argument);
    conversation loaded = {.settings = talk->settings};
    if (load_conversation(path, &loaded) && check_can_go_on(&loaded, "its system message")) {
        size_t count = loaded.count + (loaded.system.length > 0);
        tell("Loaded %zu message%s from %s.", count, plural(count), path);
        free_conversation(talk);
        *talk = loaded;
    } else {
        free_conversation(&loaded);
    }
    free(path);
}

static void help(char *argument, conversation *talk);

static const chat_command commands[] = {
    {"/clear", "", "forget the conversation, but for the system message", clear},
    {"/system", "[TEXT]", "show or set the system message; \"\" removes it", set_system},
    {"/read", "FILE", "add a text file to your next message", attach},
    {"/save", "FILE", "write the conversation as JSON; --force replaces a file", save},
    {"/load", "FILE", "go on from a saved conversation", load},
    {"/help", "", "show this", help},
    {"/bye", "", "leave, as Ctrl-D does", NULL},
    {0},
};

static void help(char *argument, conversation *talk) {
    (void)argument, (void)talk;
    for (const chat_command *each = commands; each->name; each++) {
        int width = 14 - (int)strlen(each->name);
        tell("  %s %-*s %s", each->name, width, each->argument, each->help);
    }
    tell("Put \"\"\" before and after a message of several lines. A paste needs none.");
    tell("Ctrl-C clears the line, or stops an answer. Up and Ctrl-R find earlier lines.");
}

/* ---- Finding the command ---- */

static char *first_word(const char *text) {
    return allocated(strndup(text, strcspn(text, SPACES)));
}

static const chat_command *find_command(const char *word) {
    static const synonym aliases[] = {{"/?", "/help"}, {"/exit", "/bye"}, {"/quit", "/bye"}, {0}};
    const char *name = find_synonym(aliases, word);
    for (const chat_command *each = commands; each->name; each++)
        if (strcmp(each->name, name ? name : word) == 0)
            return each;
    return NULL;
}

static bool could_be_mistyped(const char *word) {
    for (const char *at = word + 1; *at; at++)
        if (!isalnum((unsigned char)*at))
            return false;
    return !word[1] || access(word, F_OK) != 0;
}

bool is_command(const char *text) {
    if (*text != '/')
        return false;
    char *word = first_word(text);
    const chat_command *known = find_command(word);
    bool is_one_line = !strchr(text, '\n');
    bool is = known ? is_one_line || known->run == set_system : is_one_line && could_be_mistyped(word);
    free(word);
    return is;
}

static void refuse(const char *word) {
    static const synonym synonyms[] = {{"/set", "/system"},
                                       {"/show", "/system"},
                                       {"/reset", "/clear"},
                                       {"/new", "/clear"},
                                       {"/file", "/read"},
                                       {"/q", "/bye"},
                                       {0}};
    nearest_word nearest = {0};
    for (const chat_command *each = commands; each->name; each++)
        consider_word(&nearest, word, text_of(each->name));
    const char *meant = find_synonym(synonyms, word);
    if (meant || nearest.word.data)
        fail("unknown command %s; did you mean %s? See /help", word, meant ? meant : nearest.word.data);
    else
        fail("unknown command %s; see /help, or put \"\"\" around the line to send it", word);
}

bool obey(const char *text, conversation *talk) {
    char *word = first_word(text);
    const char *rest = text + strlen(word);
    char *argument = format_text("%s", rest + strspn(rest, SPACES));
    for (size_t length = strlen(argument); length && strchr(SPACES, argument[length - 1]);)
        argument[--length] = '\0';

    const chat_command *chosen = find_command(word);
    bool goes_on = true;
    if (!chosen)
        refuse(word);
    else if (*argument && !*chosen->argument && chosen->run != help)
        fail("%s takes nothing after it; put \"\"\" around the line to send it", word);
    else if (!*argument && strcmp(chosen->argument, "FILE") == 0)
        fail("%s needs a FILE", word);
    else if (chosen->run)
        chosen->run(argument, talk);
    else
        goes_on = false;
    free(argument);
    free(word);
    return goes_on;
}
