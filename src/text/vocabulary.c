#include "text/vocabulary.h"

#include "base/error.h"
#include "base/numbers.h"
#include "text/unicode.h"

enum { MAX_TOKEN_BYTES = 4096, MAX_VOCABULARY_MIB = 256 };

static uint32_t *index_slot(const nb_vocabulary *vocabulary, nb_text text) {
    uint32_t slot = nb_hash_slot(nb_hash_text(text, vocabulary), vocabulary->index, vocabulary->index_slots);
    for (; vocabulary->index[slot]; slot = slot + 1 == vocabulary->index_slots ? 0 : slot + 1) {
        nb_text held = nb_vocabulary_text(vocabulary, (int32_t)vocabulary->index[slot] - 1);
        if (held.length == text.length && memcmp(held.data, text.data, text.length) == 0)
            break;
    }
    return &vocabulary->index[slot];
}

int32_t nb_vocabulary_find(const nb_vocabulary *vocabulary, nb_text text) {
    return text.length > vocabulary->max_token_bytes ? -1 : (int32_t)*index_slot(vocabulary, text) - 1;
}

int nb_byte_token_value(nb_text name) {
    static const char digits[] = "0123456789ABCDEF";
    if (name.length != 6 || memcmp(name.data, "<0x", 3) != 0 || name.data[5] != '>')
        return -1;
    const char *high = strchr(digits, name.data[3]);
    const char *low = strchr(digits, name.data[4]);
    if (!high || !*high || !low || !*low)
        return -1;
    return (int)((high - digits) * 16 + (low - digits));
}

/* Byte-level files write printable Latin-1 as itself and the other 68 bytes, in order, from U+0100. */
static int byte_of_letter(uint32_t code) {
    bool is_printable = (code > ' ' && code < 0x7f) || (code > 0xa0 && code != 0xad);
    if (code < 0x100)
        return is_printable ? (int)code : -1;
    int place = (int)code - 0x100;
    if (place <= ' ')
        return place;
    if (place < 67)
        return place - 33 + 0x7f;
    return place == 67 ? 0xad : -1;
}

/* Writes the bytes that a name stands for, which are no more than the name's own.
 * False if no text is spelled this way. */
static bool unspell(bool byte_level, nb_text name, char *bytes, size_t *length) {
    bool regular = true;
    *length = 0;
    for (size_t at = 0, step; at < name.length; at += step) {
        uint32_t code;
        step = nb_utf8_read(name, at, &code);
        int byte = -1;
        if (step && byte_level)
            byte = byte_of_letter(code);
        else if (step && code == 0x2581)
            byte = ' ';
        step = NB_MAX(step, 1);
        if (byte >= 0) {
            bytes[(*length)++] = (char)byte;
            continue;
        }
        regular = regular && !byte_level && code != ' ';
        memcpy(bytes + *length, name.data + at, step);
        *length += step;
    }
    return regular;
}

/* An added token such as "é" takes over the id of the byte that is spelled so, and must still stand for it.
 */
static bool spells_missing_byte(const nb_vocabulary *vocabulary, nb_text name) {
    uint32_t code;
    bool is_one_letter = name.length == 2 && nb_utf8_read(name, 0, &code) == name.length;
    int byte = is_one_letter ? byte_of_letter(code) : -1;
    return byte >= 0 && vocabulary->byte_tokens[byte] < 0;
}

/* The token's offset and type are set. */
static nb_status store_token(nb_vocabulary *vocabulary, uint32_t id, nb_text name) {
    nb_token *token = &vocabulary->tokens[id];
    char *bytes = vocabulary->bytes + token->offset;
    size_t length = name.length;
    bool mergeable = false;
    if (token->type == NB_TOKEN_BYTE) {
        int byte = nb_byte_token_value(name);
        if (byte < 0)
            return NB_FAIL(NB_ERROR_FORMAT, "byte token %u is not of the form <0x0A>", id);
        vocabulary->byte_tokens[byte] = (int32_t)id;
        bytes[0] = (char)byte;
        length = 1;
    } else if (token->type == NB_TOKEN_NORMAL ||
               (token->type == NB_TOKEN_USER_DEFINED &&
                (!vocabulary->byte_level || spells_missing_byte(vocabulary, name)))) {
        mergeable = unspell(vocabulary->byte_level, name, bytes, &length);
    } else if (length) {
        memcpy(bytes, name.data, length);
    }
    token->length = (uint16_t)length;
    vocabulary->max_token_bytes = NB_MAX(vocabulary->max_token_bytes, length);
    if (mergeable && length)
        *index_slot(vocabulary, (nb_text){bytes, length}) = id + 1;
    if (mergeable && length == 1 && vocabulary->byte_level)
        vocabulary->byte_tokens[(uint8_t)bytes[0]] = (int32_t)id;
    return NB_OK;
}

/* An optional array with a number for each token. */
static nb_status get_column(const nb_metadata *metadata, const char *key, uint32_t size,
                            const nb_value **column) {
    *column = nb_metadata_find(metadata, key);
    if (*column && ((*column)->type == NB_VALUE_STRING || (*column)->count != size))
        return NB_FAIL(NB_ERROR_FORMAT, "%s does not have a number for each of the %u tokens", key, size);
    return NB_OK;
}

static nb_status allocate_tokens(nb_vocabulary *vocabulary, const nb_value *names, nb_arena *arena) {
    if (!names || !names->count)
        return NB_FAIL(NB_ERROR_FORMAT, NB_KEY_TOKENS " is missing or empty");
    if (names->count > NB_MAX_TOKENS)
        return NB_FAIL(NB_ERROR_LIMIT, "the vocabulary has more than %d tokens", NB_MAX_TOKENS);
    vocabulary->size = (uint32_t)names->count;
    uint64_t bytes = 0;
    for (uint32_t id = 0; id < vocabulary->size; id++) {
        size_t length = ((const nb_text *)names->items)[id].length;
        if (length > MAX_TOKEN_BYTES)
            return NB_FAIL(NB_ERROR_LIMIT, "token %u is longer than %d bytes", id, MAX_TOKEN_BYTES);
        bytes += length;
    }
    if (bytes > MAX_VOCABULARY_MIB << 20)
        return NB_FAIL(NB_ERROR_LIMIT, "the vocabulary is larger than %d MiB", MAX_VOCABULARY_MIB);
    vocabulary->index_slots = 2 * vocabulary->size;
    vocabulary->tokens = nb_arena_array(arena, vocabulary->size, sizeof *vocabulary->tokens);
    vocabulary->index = nb_arena_array(arena, vocabulary->index_slots, sizeof *vocabulary->index);
    vocabulary->bytes = nb_arena_array(arena, bytes + 1, 1);
    return vocabulary->tokens && vocabulary->index && vocabulary->bytes ? NB_OK : NB_ERROR_MEMORY;
}

/* Some files call "<|im_start|>" and the like user-defined, which would let a message forge a turn. */
static bool looks_like_control(nb_text name) {
    if (name.length <= 2 || name.data[0] != '<')
        return false;
    bool starts_with_bar = name.data[1] == '|';
    bool ends_with_bar = memcmp(name.data + name.length - 2, "|>", 2) == 0;
    bool starts_with_wide_bar = name.length > 4 && memcmp(name.data, "<\uFF5C", 4) == 0;
    return starts_with_bar || ends_with_bar || starts_with_wide_bar;
}

static bool is_one_of(nb_text name, const char *const *names) {
    while (*names && !nb_text_is(name, *names))
        names++;
    return *names != NULL;
}

/* Some converters call these ordinary tokens, and a template's markers would then be read as text. */
static bool marks_turns(nb_text name) {
    static const char *const markers[] = {
        "<start_of_turn>", "<end_of_turn>",       "<|im_start|>",      "<|im_end|>",
        "<|eot_id|>",      "<|start_header_id|>", "<|end_header_id|>", NULL};
    return name.length && name.data[0] == '<' && is_one_of(name, markers);
}

/* For a file that gives no types. */
static nb_token_type type_by_name(const nb_vocabulary *vocabulary, nb_text name) {
    static const char *const controls[] = {"<unk>", "<s>", "</s>", "<bos>", "<eos>", "<pad>", NULL};
    if (!vocabulary->byte_level && nb_byte_token_value(name) >= 0)
        return NB_TOKEN_BYTE;
    bool is_tag = name.length > 3 && name.data[name.length - 1] == '>';
    return is_tag && (looks_like_control(name) || is_one_of(name, controls)) ? NB_TOKEN_CONTROL
                                                                             : NB_TOKEN_NORMAL;
}

/* Ollama calls byte tokens ordinary where it read them from tokenizer.json. It does the same to the HTML tags
 * that Gemma lists before its bytes, which are to be found by name. */
static nb_token_type mend_ordinary(const nb_vocabulary *vocabulary, nb_text name) {
    if (marks_turns(name))
        return NB_TOKEN_CONTROL;
    if (!vocabulary->byte_level && nb_byte_token_value(name) >= 0)
        return NB_TOKEN_BYTE;
    bool is_tag = name.length > 2 && name.data[0] == '<' && name.data[name.length - 1] == '>';
    bool before_bytes = vocabulary->lineage == NB_LINEAGE_GEMMA && vocabulary->byte_tokens[0] < 0;
    return is_tag && before_bytes ? NB_TOKEN_USER_DEFINED : NB_TOKEN_NORMAL;
}

static nb_status read_tokens(nb_vocabulary *vocabulary, const nb_metadata *metadata, nb_arena *arena) {
    const nb_value *names = NULL;
    const nb_value *types;
    const nb_value *flags;
    NB_TRY(nb_metadata_get_array(metadata, NB_KEY_TOKENS, NB_VALUE_STRING, &names));
    NB_TRY(allocate_tokens(vocabulary, names, arena));
    NB_TRY(get_column(metadata, NB_KEY_TOKEN_TYPES, vocabulary->size, &types));
    NB_TRY(get_column(metadata, NB_KEY_TOKEN_FLAGS, vocabulary->size, &flags));
    memset(vocabulary->byte_tokens, -1, sizeof vocabulary->byte_tokens);
    for (uint32_t id = 0, offset = 0; id < vocabulary->size; id++) {
        nb_text name = ((const nb_text *)names->items)[id];
        double type = types ? nb_value_number(types, id) : type_by_name(vocabulary, name);
        bool from_checkpoint = flags != NULL;
        if (type == NB_TOKEN_NORMAL && !from_checkpoint)
            type = mend_ordinary(vocabulary, name);
        if (type == NB_TOKEN_USER_DEFINED && (marks_turns(name) || looks_like_control(name)))
            type = NB_TOKEN_CONTROL;
        /* A model may pad with "!", and then has no other token for that character of a message. */
        if (type == NB_TOKEN_CONTROL && name.length == 1 && name.data[0] > ' ' && name.data[0] <= '~')
            type = NB_TOKEN_USER_DEFINED;
        double bits = flags ? nb_value_number(flags, id) : 0;
        if (!(type >= 0 && type <= NB_TOKEN_BYTE && bits >= 0 && bits <= NB_ALL_TOKEN_FLAGS))
            return NB_FAIL(NB_ERROR_FORMAT, "token %u has an unknown type", id);
        vocabulary->tokens[id] = (nb_token){
            .offset = offset, .type = type >= 1 ? (uint8_t)type : NB_TOKEN_UNUSED, .flags = (uint8_t)bits};
        NB_TRY(store_token(vocabulary, id, name));
        offset += vocabulary->tokens[id].length;
    }
    return NB_OK;
}

static nb_status read_added(nb_vocabulary *vocabulary, const nb_metadata *metadata) {
    const nb_value *ids = NULL;
    NB_TRY(nb_metadata_get_array(metadata, NB_KEY_ADDED, NB_VALUE_I32, &ids));
    for (size_t i = 0; ids && i < ids->count; i++) {
        uint32_t id = (uint32_t)(int32_t)nb_value_number(ids, i);
        if (id < vocabulary->size && vocabulary->tokens[id].type == NB_TOKEN_NORMAL)
            vocabulary->tokens[id].type = NB_TOKEN_USER_DEFINED;
    }
    return NB_OK;
}

static nb_status read_scores(nb_vocabulary *vocabulary, const nb_metadata *metadata, nb_arena *arena) {
    const nb_value *column;
    NB_TRY(get_column(metadata, NB_KEY_SCORES, vocabulary->size, &column));
    float *scores = nb_arena_array(arena, vocabulary->size, sizeof *scores);
    if (!scores)
        return NB_ERROR_MEMORY;
    /* SentencePiece lists its tokens from the best score down. */
    for (uint32_t id = 0; id < vocabulary->size; id++)
        scores[id] = column ? (float)nb_value_number(column, id) : -(float)id;
    vocabulary->scores = scores;
    return NB_OK;
}

/* A merge is two names with a space between. One that text can never reach is left out. */
static bool add_merge(nb_vocabulary *vocabulary, nb_text merge) {
    const char *space = merge.length > 1 ? memchr(merge.data + 1, ' ', merge.length - 1) : NULL;
    char bytes[MAX_TOKEN_BYTES];
    if (!space || merge.length > sizeof bytes)
        return false;
    size_t split = (size_t)(space - merge.data);
    size_t left_bytes;
    size_t right_bytes;
    if (!unspell(vocabulary->byte_level, nb_text_part(merge, 0, split), bytes, &left_bytes) ||
        !unspell(vocabulary->byte_level, nb_text_part(merge, split + 1, merge.length), bytes + left_bytes,
                 &right_bytes))
        return true;
    int32_t left = nb_vocabulary_find(vocabulary, (nb_text){bytes, left_bytes});
    int32_t right = nb_vocabulary_find(vocabulary, (nb_text){bytes + left_bytes, right_bytes});
    int32_t merged = nb_vocabulary_find(vocabulary, (nb_text){bytes, left_bytes + right_bytes});
    if (left >= 0 && right >= 0 && merged >= 0)
        nb_pair_map_add(&vocabulary->merges, (uint32_t)left, (uint32_t)right)->token = merged;
    return true;
}

static nb_status read_merges(nb_vocabulary *vocabulary, const nb_metadata *metadata, nb_arena *arena) {
    const nb_value *merges = NULL;
    NB_TRY(nb_metadata_get_array(metadata, NB_KEY_MERGES, NB_VALUE_STRING, &merges));
    if (!merges)
        return NB_FAIL(NB_ERROR_FORMAT, NB_KEY_MERGES " is missing");
    NB_TRY(nb_pair_map_create(&vocabulary->merges, arena, (uint32_t)merges->count));
    for (size_t i = 0; i < merges->count; i++)
        if (!add_merge(vocabulary, ((const nb_text *)merges->items)[i]))
            return NB_FAIL(NB_ERROR_FORMAT, "merge %zu is not two tokens with a space between", i);
    return NB_OK;
}

nb_status nb_vocabulary_read(nb_vocabulary *vocabulary, const nb_metadata *metadata, nb_arena *arena) {
    nb_text kind = nb_text_of("none");
    NB_TRY(nb_metadata_get_text(metadata, NB_KEY_KIND, &kind));
    if (nb_text_is(kind, "none") || nb_text_is(kind, "no_vocab"))
        return NB_FAIL(NB_ERROR_UNSUPPORTED, "the model has no tokenizer");
    vocabulary->byte_level = nb_text_is(kind, "gpt2");
    vocabulary->gemma4 = nb_text_is(kind, "gemma4");
    if (!vocabulary->byte_level && !vocabulary->gemma4 && !nb_text_is(kind, "llama"))
        return NB_FAIL(NB_ERROR_UNSUPPORTED, "the tokenizer kind '%.*s' is not supported", NB_QUOTED(kind));
    NB_TRY(nb_lineage_read(metadata, &vocabulary->lineage));
    nb_text pre_tokenizer = {0};
    NB_TRY(nb_metadata_get_text(metadata, NB_KEY_PRE_TOKENIZER, &pre_tokenizer));
    vocabulary->like_gemma4 =
        vocabulary->byte_level &&
        nb_text_is_word_of(pre_tokenizer, " gemma4 granite-embed-multi-311m sarvam-moe ");
    vocabulary->byte_level = vocabulary->byte_level && !vocabulary->like_gemma4;
    bool has_merges = nb_metadata_find(metadata, NB_KEY_MERGES) != NULL;
    /* Ollama gives Gemma 4 the kind "llama". */
    if (vocabulary->lineage == NB_LINEAGE_GEMMA4 && !vocabulary->byte_level && has_merges)
        vocabulary->gemma4 = true;
    bool ranked = vocabulary->gemma4 || vocabulary->like_gemma4 ||
                  (has_merges && !nb_metadata_find(metadata, NB_KEY_SCORES));
    NB_TRY(nb_metadata_get_bool(metadata, NB_KEY_RANKED, &ranked));
    NB_TRY(read_tokens(vocabulary, metadata, arena));
    NB_TRY(read_added(vocabulary, metadata));
    return ranked || vocabulary->byte_level ? read_merges(vocabulary, metadata, arena)
                                            : read_scores(vocabulary, metadata, arena);
}
