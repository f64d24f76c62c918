#include "engine/score/prompt_template.h"

#include "base/error.h"
#include "base/numbers.h"
#include "text/unicode.h"

#include <string.h>

/* Stands for the cells. A template that escapes, recases or reflows its messages will not keep it. */
#define MARK "\x01 the \"Cells\" <&>\r\n\n\n  \x01"
#define PADDING " \n\t\n "

/* The cells and the parts between them. */
static nb_status write_middle(const nb_prompt_template *prompt_template, const nb_text *cells,
                              nb_marked_text *to) {
    for (size_t i = 0; i < prompt_template->columns; i++) {
        if (i > 0)
            NB_TRY(nb_marked_text_append(to, prompt_template->task.parts[i], !prompt_template->task.raw));
        NB_TRY(nb_marked_text_append(to, cells[i], NB_MARK_MESSAGE));
    }
    return NB_OK;
}

static nb_status render(const nb_prompt_template *prompt_template, nb_text middle, nb_marked_text *to) {
    const nb_text pieces[] = {nb_without_bom(prompt_template->task.parts[0]), middle,
                              prompt_template->task.parts[prompt_template->columns]};
    nb_buffer content = {0};
    nb_status status = NB_OK;
    for (size_t i = 0; i < NB_COUNT(pieces) && status == NB_OK; i++)
        status = nb_buffer_append(&content, pieces[i].data, pieces[i].length);
    nb_message messages[] = {{.role = "system", .content = nb_without_bom(prompt_template->task.system)},
                             {.role = "user", .content = nb_buffer_text(&content)}};
    size_t first = !prompt_template->task.system.data;
    nb_prompt chat = {.messages = messages + first, .message_count = 2 - first};
    nb_marked_text_cut(to, 0);
    if (status == NB_OK)
        status = nb_render_chat(prompt_template->start.tokenizer, &chat, to);
    nb_buffer_free(&content);
    return status;
}

/* Where `text` is, if it is there just once; otherwise SIZE_MAX. */
static size_t find_once(const nb_marked_text *marked, nb_text text) {
    nb_text all = nb_buffer_text(&marked->text);
    const char *found = memmem(all.data, all.length, text.data, text.length), *end = all.data + all.length;
    bool once = found && !memmem(found + 1, (size_t)(end - found) - 1, text.data, text.length);
    return once ? (size_t)(found - all.data) : SIZE_MAX;
}

static nb_status study_template(nb_prompt_template *prompt_template) {
    nb_marked_text *chat = &prompt_template->message;
    nb_text mark = nb_text_of(MARK), padded = nb_text_of(PADDING MARK PADDING);
    NB_TRY(render(prompt_template, mark, chat));
    size_t at = find_once(chat, mark), length = chat->text.length;
    prompt_template->rendered = NB_RENDER_ALL;
    if (at == SIZE_MAX)
        return NB_OK; /* the start stays empty, and is not used */
    NB_TRY(nb_marked_text_copy(&prompt_template->start.marked, chat, 0, at));
    NB_TRY(nb_marked_text_copy(&prompt_template->end, chat, at + mark.length, length));
    NB_TRY(nb_prompt_encode(&prompt_template->start)); /* first, as it may well be too long */
    NB_TRY(render(prompt_template, padded, chat));
    bool trims = find_once(chat, padded) != at || chat->text.length - padded.length != length - mark.length;
    prompt_template->rendered = trims ? NB_RENDER_PADDED : NB_RENDER_NONE;
    return NB_OK;
}

static nb_status surround(nb_prompt_template *prompt_template, const char *opening, const char *closing) {
    NB_TRY(nb_marked_text_append(&prompt_template->start.marked, nb_text_of(opening), NB_MARK_NONE));
    NB_TRY(nb_marked_text_append(&prompt_template->start.marked,
                                 nb_without_bom(prompt_template->task.parts[0]), !prompt_template->task.raw));
    NB_TRY(nb_prompt_encode(&prompt_template->start));
    NB_TRY(nb_marked_text_append(&prompt_template->end, prompt_template->task.parts[prompt_template->columns],
                                 !prompt_template->task.raw));
    return nb_marked_text_append(&prompt_template->end, nb_text_of(closing), NB_MARK_NONE);
}

nb_status nb_prompt_template_create(nb_prompt_template *prompt_template, const nb_tokenizer *tokenizer,
                                    const nb_task *task, size_t columns, const char *opening,
                                    const char *closing) {
    NB_REQUIRE(!task->raw || !task->system.data, "a raw prompt has no system message");
    for (size_t i = 0; i <= columns; i++) {
        NB_REQUIRE(task->parts[i].data || !task->parts[i].length, "part %zu of the prompt is NULL", i);
        if (nb_utf8_check(task->parts[i]) != NB_OK) {
            nb_prefix_error("the prompt");
            return NB_ERROR_ARGUMENT;
        }
    }
    bool chat = !task->raw && !opening;
    prompt_template->task = *task;
    prompt_template->columns = columns;
    prompt_template->start.tokenizer = tokenizer;
    prompt_template->start.form = chat ? NB_PROMPT_CHAT : NB_PROMPT_RAW;
    prompt_template->suffixes.prompt = &prompt_template->start;
    return chat ? study_template(prompt_template)
                : surround(prompt_template, opening ? opening : "", closing ? closing : "");
}

void nb_prompt_template_free(nb_prompt_template *prompt_template) {
    nb_prompt_text_free(&prompt_template->start);
    nb_marked_text_free(&prompt_template->end);
    nb_suffix_encoder_free(&prompt_template->suffixes);
    nb_marked_text_free(&prompt_template->message);
}

/* Jinja trims four control characters too. */
static bool is_padded(nb_text text) {
    return !text.length || (uint8_t)text.data[0] < ' ' || (uint8_t)text.data[text.length - 1] < ' ' ||
           nb_trim_end(nb_trim_start(text)).length < text.length;
}

nb_status nb_prompt_template_write(nb_prompt_template *prompt_template, const nb_text *cells,
                                   nb_prompt_text *prompt) {
    prompt->tokenizer = prompt_template->start.tokenizer;
    prompt->form = prompt_template->start.form;
    nb_marked_text *message = &prompt_template->message, *text = &prompt->marked;
    nb_marked_text_cut(message, 0);
    NB_TRY(write_middle(prompt_template, cells, message));
    nb_text middle = nb_buffer_text(&message->text);
    if (prompt_template->rendered == NB_RENDER_ALL ||
        (prompt_template->rendered == NB_RENDER_PADDED && is_padded(middle)))
        return render(prompt_template, middle, text);
    nb_marked_text_cut(text, 0);
    NB_TRY(nb_marked_text_copy(text, &prompt_template->start.marked, 0,
                               prompt_template->start.marked.text.length));
    NB_TRY(nb_marked_text_copy(text, message, 0, middle.length));
    return nb_marked_text_copy(text, &prompt_template->end, 0, prompt_template->end.text.length);
}

static bool starts_with(const nb_buffer *buffer, const nb_buffer *start) {
    return start->length && buffer->length >= start->length &&
           memcmp(buffer->data, start->data, start->length) == 0;
}

nb_status nb_prompt_template_encode(nb_prompt_template *prompt_template, nb_prompt_text *prompt) {
    const nb_prompt_text *start = &prompt_template->start;
    if (!starts_with(&prompt->marked.text, &start->marked.text) ||
        !starts_with(&prompt->marked.is_literal, &start->marked.is_literal))
        return nb_prompt_encode(prompt);
    size_t changed;
    nb_tokens added;
    NB_TRY(nb_suffix_encode(&prompt_template->suffixes, &prompt->marked, start->marked.text.length, &changed,
                            &added));
    prompt->ids.length = 0;
    NB_TRY(nb_buffer_append(&prompt->ids, start->ids.data, start->ids.length - changed * sizeof(int32_t)));
    return nb_buffer_append(&prompt->ids, added.ids, added.count * sizeof(int32_t));
}
