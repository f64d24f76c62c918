#include "engine/score/frame.h"

#include "base/error.h"
#include "base/numbers.h"
#include "text/unicode.h"

#include <string.h>

/* Stands for the cells. A template that escapes, recases or reflows its messages will not keep it. */
#define MARK "\x01 the \"Cells\" <&>\r\n\n\n  \x01"
#define PADDING " \n\t\n "

/* The cells and the parts between them. */
static nb_status write_middle(const nb_frame *frame, const nb_text *cells, nb_marked_text *to) {
    for (size_t i = 0; i < frame->columns; i++) {
        if (i > 0)
            NB_TRY(nb_marked_text_append(to, frame->task.parts[i], !frame->task.raw));
        NB_TRY(nb_marked_text_append(to, cells[i], true));
    }
    return NB_OK;
}

static nb_status render(const nb_frame *frame, nb_text middle, nb_marked_text *to) {
    const nb_text pieces[] = {nb_without_bom(frame->task.parts[0]), middle,
                              frame->task.parts[frame->columns]};
    nb_buffer content = {0};
    nb_status status = NB_OK;
    for (size_t i = 0; i < NB_COUNT(pieces) && status == NB_OK; i++)
        status = nb_buffer_append(&content, pieces[i].data, pieces[i].length);
    nb_message messages[] = {{"system", nb_without_bom(frame->task.system)},
                             {"user", nb_buffer_text(&content)}};
    size_t first = !frame->task.system.data;
    nb_marked_text_cut(to, 0);
    if (status == NB_OK)
        status = nb_render_chat(frame->start.tokenizer, messages + first, 2 - first, NB_THINKING_DEFAULT, to);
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

static nb_status study_template(nb_frame *frame) {
    nb_marked_text *chat = &frame->message;
    nb_text mark = nb_text_of(MARK), padded = nb_text_of(PADDING MARK PADDING);
    NB_TRY(render(frame, mark, chat));
    size_t at = find_once(chat, mark), length = chat->text.length;
    frame->rendered = NB_RENDER_ALL;
    if (at == SIZE_MAX)
        return NB_OK; /* the start stays empty, and is not used */
    NB_TRY(nb_marked_text_copy(&frame->start.marked, chat, 0, at));
    NB_TRY(nb_marked_text_copy(&frame->end, chat, at + mark.length, length));
    NB_TRY(nb_prompt_encode(&frame->start)); /* first, as it may well be too long */
    NB_TRY(render(frame, padded, chat));
    bool trims = find_once(chat, padded) != at || chat->text.length - padded.length != length - mark.length;
    frame->rendered = trims ? NB_RENDER_PADDED : NB_RENDER_NONE;
    return NB_OK;
}

static nb_status surround(nb_frame *frame, const char *opening, const char *closing) {
    NB_TRY(nb_marked_text_append(&frame->start.marked, nb_text_of(opening), false));
    NB_TRY(
        nb_marked_text_append(&frame->start.marked, nb_without_bom(frame->task.parts[0]), !frame->task.raw));
    NB_TRY(nb_prompt_encode(&frame->start));
    NB_TRY(nb_marked_text_append(&frame->end, frame->task.parts[frame->columns], !frame->task.raw));
    return nb_marked_text_append(&frame->end, nb_text_of(closing), false);
}

nb_status nb_frame_create(nb_frame *frame, const nb_tokenizer *tokenizer, const nb_task *task, size_t columns,
                          const char *opening, const char *closing) {
    NB_REQUIRE(!task->raw || !task->system.data, "a raw prompt has no system message");
    for (size_t i = 0; i <= columns; i++) {
        NB_REQUIRE(task->parts[i].data || !task->parts[i].length, "part %zu of the prompt is NULL", i);
        if (nb_utf8_check(task->parts[i]) != NB_OK) {
            nb_prefix_error("the prompt");
            return NB_ERROR_ARGUMENT;
        }
    }
    bool chat = !task->raw && !opening;
    frame->task = *task;
    frame->columns = columns;
    frame->start.tokenizer = tokenizer;
    frame->start.form = chat ? NB_PROMPT_CHAT : NB_PROMPT_RAW;
    frame->tail.prompt = &frame->start;
    return chat ? study_template(frame) : surround(frame, opening ? opening : "", closing ? closing : "");
}

void nb_frame_free(nb_frame *frame) {
    nb_prompt_text_free(&frame->start);
    nb_marked_text_free(&frame->end);
    nb_tail_free(&frame->tail);
    nb_marked_text_free(&frame->message);
}

/* Jinja trims four control characters too. */
static bool is_padded(nb_text text) {
    return !text.length || (uint8_t)text.data[0] < ' ' || (uint8_t)text.data[text.length - 1] < ' ' ||
           nb_trim_end(nb_trim_start(text)).length < text.length;
}

nb_status nb_frame_write(nb_frame *frame, const nb_text *cells, nb_prompt_text *prompt) {
    prompt->tokenizer = frame->start.tokenizer;
    prompt->form = frame->start.form;
    nb_marked_text *message = &frame->message, *text = &prompt->marked;
    nb_marked_text_cut(message, 0);
    NB_TRY(write_middle(frame, cells, message));
    nb_text middle = nb_buffer_text(&message->text);
    if (frame->rendered == NB_RENDER_ALL || (frame->rendered == NB_RENDER_PADDED && is_padded(middle)))
        return render(frame, middle, text);
    nb_marked_text_cut(text, 0);
    NB_TRY(nb_marked_text_copy(text, &frame->start.marked, 0, frame->start.marked.text.length));
    NB_TRY(nb_marked_text_copy(text, message, 0, middle.length));
    return nb_marked_text_copy(text, &frame->end, 0, frame->end.text.length);
}

static bool starts_with(const nb_buffer *buffer, const nb_buffer *start) {
    return start->length && buffer->length >= start->length &&
           memcmp(buffer->data, start->data, start->length) == 0;
}

nb_status nb_frame_encode(nb_frame *frame, nb_prompt_text *prompt) {
    const nb_prompt_text *start = &frame->start;
    if (!starts_with(&prompt->marked.text, &start->marked.text) ||
        !starts_with(&prompt->marked.is_literal, &start->marked.is_literal))
        return nb_prompt_encode(prompt);
    size_t changed;
    nb_tokens added;
    NB_TRY(nb_tail_join(&frame->tail, &prompt->marked, start->marked.text.length, &changed, &added));
    prompt->ids.length = 0;
    NB_TRY(nb_buffer_append(&prompt->ids, start->ids.data, start->ids.length - changed * sizeof(int32_t)));
    return nb_buffer_append(&prompt->ids, added.ids, added.count * sizeof(int32_t));
}
