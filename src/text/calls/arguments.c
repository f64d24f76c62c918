#include "text/calls/arguments.h"

#include "base/numbers.h"
#include "json/types.h"

#include <stdio.h>
#include <yyjson.h>

/* ---- Writing ---- */

static void put_byte(nb_arguments *arguments, char byte) {
    arguments->output->data[arguments->output->length++] = byte;
}

static void put(nb_arguments *arguments, const char *text) {
    while (*text)
        put_byte(arguments, *text++);
}

static void put_escaped(nb_arguments *arguments, char byte) {
    static const char plain[] = "\"\\\b\f\n\r\t", letters[] = "\"\\bfnrt";
    const char *found = byte ? strchr(plain, byte) : NULL;
    char escape[8];
    if (found) {
        put_byte(arguments, '\\');
        put_byte(arguments, letters[found - plain]);
    } else if ((uint8_t)byte < ' ') {
        snprintf(escape, sizeof escape, "\\u%04x", (uint8_t)byte);
        put(arguments, escape);
    } else {
        put_byte(arguments, byte);
    }
}

/* ---- Words ---- */

static void open_string_with_word(nb_arguments *arguments) {
    put_byte(arguments, '"');
    for (size_t i = 0; i < arguments->word_length; i++)
        put_escaped(arguments, arguments->word[i]);
    arguments->word_length = 0;
}

static void add_to_word(nb_arguments *arguments, char byte) {
    if (arguments->word_length == NB_LONGEST_WORD) {
        open_string_with_word(arguments);
        arguments->word_overflowed = true;
    }
    if (arguments->word_overflowed)
        put_escaped(arguments, byte);
    else
        arguments->word[arguments->word_length++] = byte;
}

static bool word_is(const nb_arguments *arguments, nb_text text) {
    return text.length == arguments->word_length && memcmp(arguments->word, text.data, text.length) == 0;
}

/* The word as JSON, if it spells a value of one of these types that is no string. Whatever the template
 * writes, a model that writes null where that is allowed does not mean a string. */
static const char *word_as_value(nb_arguments *arguments, unsigned types) {
    nb_value_words words = arguments->spec->words;
    const struct {
        unsigned type;
        const char *json, *own;
    } constants[] = {{NB_TYPE_TRUE, "true", words.true_word},
                     {NB_TYPE_FALSE, "false", words.false_word},
                     {NB_TYPE_NULL, "null", words.null_word}};
    for (size_t i = 0; i < NB_COUNT(constants); i++)
        if (types & constants[i].type && (word_is(arguments, nb_text_of(constants[i].json)) ||
                                          word_is(arguments, nb_text_of(constants[i].own))))
            return constants[i].json;
    char *end = arguments->word + arguments->word_length;
    *end = '\0';
    yyjson_val number;
    bool is_number =
        yyjson_read_number(arguments->word, &number, YYJSON_READ_NUMBER_AS_RAW, NULL, NULL) == end;
    return types & NB_TYPE_NUMBER && is_number ? arguments->word : NULL;
}

/* Writes the word as one of `types`, or else as a string. */
static void end_word(nb_arguments *arguments, unsigned types) {
    const char *value = word_as_value(arguments, types);
    if (!value && !arguments->word_overflowed)
        open_string_with_word(arguments);
    put(arguments, value ? value : "\"");
    arguments->word_length = 0;
    arguments->word_overflowed = false;
}

/* Returns whether the symbol completes the delimiter, and hands `take` the bytes that are no part of it. A
 * delimiter's first symbol does not recur in it. */
static bool read_until(nb_arguments *arguments, nb_symbols delimiter, nb_symbol symbol,
                       void (*take)(nb_arguments *, char)) {
    if (symbol != delimiter.data[arguments->matched]) {
        for (size_t i = 0; i < NB_MIN(arguments->matched, delimiter.count); i++)
            take(arguments, (char)delimiter.data[i]);
        arguments->matched = 0;
    }
    if (symbol == delimiter.data[arguments->matched])
        arguments->matched++;
    else if (symbol < NB_SYMBOL_TOKEN)
        take(arguments, (char)symbol);
    bool is_whole = arguments->matched == delimiter.count;
    if (is_whole)
        arguments->matched = 0;
    return is_whole;
}

static void count_bracket(nb_arguments *arguments, char byte) {
    if (byte == '{' || byte == '[')
        arguments->depth++;
    else if ((byte == '}' || byte == ']') && arguments->depth)
        arguments->depth--;
}

/* ---- JSON ---- */

static bool push_json(nb_arguments *arguments, char byte) {
    put_byte(arguments, byte);
    if (arguments->state == NB_IN_STRING)
        arguments->state = byte == '"' ? NB_IN_STRUCTURE : byte == '\\' ? NB_IN_ESCAPE : NB_IN_STRING;
    else if (arguments->state == NB_IN_ESCAPE || byte == '"')
        arguments->state = NB_IN_STRING;
    else
        count_bracket(arguments, byte);
    return arguments->depth == 0;
}

/* ---- Gemma ---- */

static void take_gemma(nb_arguments *arguments, char byte) {
    if (arguments->state == NB_IN_STRING) {
        put_escaped(arguments, byte);
    } else if (!byte || !strchr("{}[],:", byte)) {
        add_to_word(arguments, byte);
    } else {
        if (arguments->word_length || arguments->word_overflowed)
            end_word(arguments, byte == ':' ? 0 : NB_TYPE_BOOLEAN | NB_TYPE_NULL | NB_TYPE_NUMBER);
        put_byte(arguments, byte);
        put(arguments, byte == ',' || byte == ':' ? " " : "");
        count_bracket(arguments, byte);
    }
}

static bool push_gemma(nb_arguments *arguments, nb_symbol symbol) {
    if (read_until(arguments, arguments->spec->string_end, symbol, take_gemma)) {
        put_byte(arguments, '"');
        arguments->state = arguments->state == NB_IN_STRING ? NB_IN_STRUCTURE : NB_IN_STRING;
    }
    return arguments->depth == 0;
}

/* ---- XML ---- */

static unsigned types_of_key(const nb_arguments *arguments) {
    unsigned named = 0, other = 0;
    for (const nb_parameter *parameter = arguments->tool->parameters; parameter; parameter = parameter->next)
        if (!parameter->key.data)
            other |= parameter->types;
        else if (word_is(arguments, parameter->key))
            named |= parameter->types;
    return named ? named : other;
}

static bool starts_json(unsigned types, char byte) {
    bool starts_number = byte == '-' || (byte >= '0' && byte <= '9');
    return (byte == '{' && types & NB_TYPE_OBJECT) || (byte == '[' && types & NB_TYPE_ARRAY) ||
           (starts_number && !(types & NB_TYPE_STRING));
}

/* A value is held back only while its type is in doubt. */
static void take_xml_value(nb_arguments *arguments, char byte) {
    if (arguments->state == NB_IN_WORD) {
        bool is_first = !arguments->word_length && !arguments->word_overflowed;
        if (is_first && starts_json(arguments->types, byte)) {
            arguments->state = NB_IN_JSON;
        } else if (!arguments->word_overflowed &&
                   (arguments->types == NB_TYPE_STRING || (uint8_t)byte <= ' ')) {
            open_string_with_word(arguments);
            arguments->state = NB_IN_STRING;
        }
    }
    if (arguments->state == NB_IN_WORD)
        add_to_word(arguments, byte);
    else if (arguments->state == NB_IN_STRING)
        put_escaped(arguments, byte);
    else
        put_byte(arguments, byte);
}

/* Between values, "=" can only end <parameter= and ">" only </function>. */
static bool push_xml_structure(nb_arguments *arguments, nb_symbol symbol) {
    if (symbol == '=') {
        put(arguments, arguments->depth ? ", " : "{");
        arguments->depth = 1;
        arguments->state = NB_IN_KEY;
    }
    bool ends = symbol == '>' || symbol >= NB_SYMBOL_TOKEN;
    if (ends)
        put(arguments, arguments->depth ? "}" : "{}");
    return ends;
}

static bool push_xml(nb_arguments *arguments, nb_symbol symbol) {
    static const nb_symbol key_end[] = {'>', '\n'};
    if (arguments->state == NB_IN_STRUCTURE)
        return push_xml_structure(arguments, symbol);
    if (arguments->state == NB_IN_KEY) {
        if (read_until(arguments, (nb_symbols){key_end, NB_COUNT(key_end)}, symbol, add_to_word)) {
            arguments->types = types_of_key(arguments);
            end_word(arguments, 0);
            put(arguments, ": ");
            arguments->state = NB_IN_WORD;
        }
    } else if (read_until(arguments, arguments->spec->string_end, symbol, take_xml_value)) {
        if (arguments->state == NB_IN_WORD)
            end_word(arguments, arguments->types);
        else if (arguments->state == NB_IN_STRING)
            put_byte(arguments, '"');
        arguments->state = NB_IN_STRUCTURE;
    }
    return false;
}

bool nb_arguments_push(nb_arguments *arguments, nb_symbol symbol) {
    switch (arguments->spec->format->syntax) {
    case NB_ARGUMENTS_XML: return push_xml(arguments, symbol);
    case NB_ARGUMENTS_GEMMA: return push_gemma(arguments, symbol);
    case NB_ARGUMENTS_JSON: break;
    }
    return symbol < NB_SYMBOL_TOKEN && push_json(arguments, (char)symbol);
}
