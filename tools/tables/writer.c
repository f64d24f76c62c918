#include "writer.h"

#include <csv.h>
#include <inttypes.h>
#include <stdlib.h>
#include <string.h>

/* ---- Names ---- */

void open_writer(table_writer *writer, table_format format, const row *header, const row *added) {
    *writer = (table_writer){.format = format,
                             .input_columns = header->count,
                             .by_column = allocated(calloc(header->count, sizeof(cell *)))};
    name_index ours = {0}, taken = {0};
    for (size_t i = 0; i < added->count; i++)
        index_name(&ours, added->cells[i].text, 0);
    for (size_t i = 0; i < header->count; i++) {
        nb_text given = header->cells[i].text;
        bool collides = look_up_name(&ours, given) != NULL;
        /* CSV may repeat a name, but not by our doing. */
        if (!collides && (format != FORMAT_JSON || !look_up_name(&taken, given))) {
            index_name(&taken, given, 0);
            add_cell(&writer->names, i, given, false);
            continue;
        }
        char *name = format_text("%s%s", collides ? "input_" : "", given.data);
        while (look_up_name(&ours, text_of(name)) || look_up_name(&taken, text_of(name))) {
            char *repeated = name;
            name = format_text("%s_%zu", repeated, i + 1);
            free(repeated);
        }
        if (collides)
            fprintf(stderr, "Note: the input's column '%s' is written as '%s'.\n", given.data, name);
        index_name(&ours, text_of(name), 0);
        add_name(&writer->names, name);
        free(name);
    }
    for (size_t i = 0; i < added->count; i++)
        add_name(&writer->names, added->cells[i].text.data);
    clear_index(&ours);
    clear_index(&taken);
}

void close_writer(table_writer *writer) {
    clear_row(&writer->names);
    free(writer->by_column);
}

/* ---- Cells ---- */

/* Such as -3, +1.5e-7, -1.234,50 and -12%. */
static bool is_signed_number(nb_text text) {
    const char *at = text.data + 1;
    size_t digits = strspn(at, "0123456789.,");
    if (!strchr("+-", text.data[0]) || strspn(at, ".,") == digits)
        return false;
    at += digits;
    if (*at == 'e' || *at == 'E') {
        const char *exponent = at + 1 + (at[1] == '+' || at[1] == '-');
        size_t length = strspn(exponent, "0123456789");
        at = length ? exponent + length : at;
    }
    return at + (*at == '%') == text.data + text.length;
}

static bool could_run_as_formula(nb_text text) {
    static const char *const signs[] = {"=", "+", "-", "@", u8"\uff1d", u8"\uff0b", u8"\uff0d", u8"\uff20"};
    if (text.data[0] == '\t' || text.data[0] == '\r')
        return true;
    while (text.length && (unsigned char)text.data[0] <= ' ') /* spreadsheets skip these */
        text = (nb_text){text.data + 1, text.length - 1};
    for (size_t i = 0; i < sizeof signs / sizeof *signs; i++)
        if (strncmp(text.data, signs[i], strlen(signs[i])) == 0)
            return !is_signed_number(trimmed(text));
    return false;
}

/* `text` is followed by a NUL. */
static void put_csv(FILE *to, nb_text text) {
    char *guarded = NULL;
    if (could_run_as_formula(text)) {
        guarded = allocated(malloc(text.length + 2));
        guarded[0] = '\'';
        memcpy(guarded + 1, text.data, text.length + 1);
        text = (nb_text){guarded, text.length + 1};
    }
    if (strcspn(text.data, "\",;\t\r\n") < text.length || trimmed(text).length < text.length)
        csv_fwrite(to, text.data, text.length);
    else
        fwrite(text.data, 1, text.length, to);
    free(guarded);
}

static void put_json_string(FILE *to, nb_text text) {
    yyjson_mut_val string = {0};
    yyjson_mut_set_strn(&string, text.data, text.length);
    /* The library may have cut a message inside a character, and that must not fail the job. */
    size_t length;
    char *written = allocated(yyjson_mut_val_write(&string, YYJSON_WRITE_ALLOW_INVALID_UNICODE, &length));
    fwrite(written, 1, length, to);
    free(written);
}

static void begin_cell(table_writer *writer, size_t column) {
    if (writer->format == FORMAT_JSON) {
        fputs(writer->row_begun ? ", " : "{", writer->to);
        put_json_string(writer->to, writer->names.cells[column].text);
        fputs(": ", writer->to);
    } else if (writer->row_begun) {
        fputc(writer->format == FORMAT_TSV ? '\t' : ',', writer->to);
    }
    writer->row_begun = true;
}

static void end_added_cell(table_writer *writer) {
    if (++writer->next_added == writer->names.count && writer->format == FORMAT_JSON)
        fputc('}', writer->to);
}

/* ---- Rows ---- */

void write_header(table_writer *writer) {
    if (writer->format == FORMAT_JSON)
        return;
    for (size_t i = 0; i < writer->names.count; i++) {
        begin_cell(writer, i);
        put_csv(writer->to, writer->names.cells[i].text);
    }
    fputc('\n', writer->to);
}

void begin_row(table_writer *writer, const row *source) {
    writer->row_begun = false;
    writer->next_added = writer->input_columns;
    for (size_t i = 0; i < source->count; i++) {
        const cell *entry = &source->cells[i];
        if (entry->column >= writer->input_columns)
            continue;
        if (writer->format != FORMAT_JSON) {
            writer->by_column[entry->column] = entry;
            continue;
        }
        begin_cell(writer, entry->column);
        if (entry->is_json)
            fputs(entry->text.data, writer->to);
        else
            put_json_string(writer->to, entry->text);
    }
    for (size_t i = 0; writer->format != FORMAT_JSON && i < writer->input_columns; i++) {
        const cell *entry = writer->by_column[i];
        begin_cell(writer, i);
        if (entry && !is_null(entry))
            put_csv(writer->to, entry->text);
        writer->by_column[i] = NULL;
    }
}

void write_text(table_writer *writer, const char *text) {
    begin_cell(writer, writer->next_added);
    if (writer->format != FORMAT_JSON)
        put_csv(writer->to, text_of(text ? text : ""));
    else if (text)
        put_json_string(writer->to, text_of(text));
    else
        fputs("null", writer->to);
    end_added_cell(writer);
}

void write_count(table_writer *writer, uint64_t count) {
    begin_cell(writer, writer->next_added);
    fprintf(writer->to, "%" PRIu64, count);
    end_added_cell(writer);
}

void write_real(table_writer *writer, double value) {
    begin_cell(writer, writer->next_added);
    fprintf(writer->to, "%.7g", value);
    end_added_cell(writer);
}

void write_vector(table_writer *writer, const float *values, size_t count) {
    const char *quote = writer->format == FORMAT_JSON ? "" : "\"";
    begin_cell(writer, writer->next_added);
    fprintf(writer->to, "%s[", quote);
    for (size_t i = 0; i < count; i++)
        fprintf(writer->to, i ? ", %.7g" : "%.7g", (double)values[i]);
    fprintf(writer->to, "]%s", quote);
    end_added_cell(writer);
}
