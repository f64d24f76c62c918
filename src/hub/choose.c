#include "hub/choose.h"

#include "names/shards.h"

#include <ctype.h>
#include <strings.h>

enum { LISTED_BYTES = 700 }; /* so that a message has room */

/* unsloth's mark on a tag, for its own mix of types. */
static const char dynamic[] = "UD-";

/* ---- Files' names ---- */

const char *hub_shard_name(hub_call *call, const char *file, unsigned index) {
    nb_shard_name shard = nb_parse_shard_name(file);
    return shard.count ? hub_text(call, NB_SHARD_NAME, shard.prefix_length, file, index + 1, shard.count)
                       : file;
}

nb_status hub_shard_names(hub_call *call, const char *file, hub_names *shards) {
    unsigned count = NB_MAX(nb_parse_shard_name(file).count, 1);
    if (count > HUB_MAX_SHARDS)
        return NB_FAIL(NB_ERROR_LIMIT, "%s is one of more than %d files", file, HUB_MAX_SHARDS);
    *shards = (hub_names){0};
    for (unsigned i = 0; i < count; i++)
        hub_add_name(call, shards, hub_shard_name(call, file, i));
    return call->out_of_memory ? NB_ERROR_MEMORY : NB_OK;
}

/* Where a GGUF file's name ends, less its shard's number and its extension. */
static const char *stem_end(const char *file) {
    nb_shard_name shard = nb_parse_shard_name(file);
    return file + (shard.count ? (size_t)shard.prefix_length : strlen(file) - strlen(".gguf"));
}

static bool follows_dynamic(const char *file, const char *place) {
    const size_t length = strlen(dynamic);
    if ((size_t)(place - file) < length)
        return false;
    const char *mark = place - length;
    return strncasecmp(mark, dynamic, length) == 0 && (mark == file || !isalnum((unsigned char)mark[-1]));
}

const char *hub_tag_of(hub_call *call, const char *file) {
    const char *end = stem_end(file);
    const char *start = end;
    while (start > file && !strchr("-./", start[-1]))
        start--;
    if (follows_dynamic(file, start))
        start -= strlen(dynamic);
    return hub_text(call, "%.*s", (int)(end - start), start);
}

/* The next place from `from` on where `word` stands alone: not F16 in BF16, nor Q4_K in Q4_K_M. */
static const char *find_word(const char *text, const char *from, const char *word, const char *endings) {
    for (const char *place = from; (place = strcasestr(place, word)); place++)
        if ((place == text || !isalnum((unsigned char)place[-1])) && strchr(endings, place[strlen(word)]))
            return place;
    return NULL;
}

/* Whether a file only goes with a model: a vision projector, an importance matrix or a draft model. Some
 * repositories have such a word in their name, and then their models have it inside theirs. */
static bool is_companion(const char *id, const char *file) {
    static const char *const words[] = {"imatrix", "draft", "mtp", "eagle3", "dflash", "dspark"};
    if (strcasestr(file, "mmproj"))
        return true;
    for (size_t i = 0; i < NB_COUNT(words); i++) {
        const char *place = find_word(file, file, words[i], "-._/");
        if (!place)
            continue;
        bool is_inside = place > hub_last_part(file) && place + strlen(words[i]) < stem_end(file);
        if (!is_inside || !strcasestr(id, words[i]))
            return true;
    }
    return false;
}

static bool is_first_file(const char *file) {
    nb_shard_name shard = nb_parse_shard_name(file);
    return strlen(file) <= HUB_MAX_NAME_BYTES && hub_is_gguf(file) && hub_is_safe_path(file) &&
           (!shard.count || shard.number == 1);
}

static bool is_model(const hub_name *name, const char *file) {
    return is_first_file(file) && !is_companion(name->id, file);
}

bool hub_has_gguf_model(const hub_name *name, const hub_names *files) {
    for (size_t i = 0; i < files->count; i++)
        if (is_model(name, files->names[i]))
            return true;
    return false;
}

/* ---- Matching ---- */

/* From the best to the worst. */
typedef enum fit { SAME_NAME, AT_END, OTHER_CASE, OTHER_FOLDER, AFTER_DYNAMIC, INSIDE, NO_FIT } fit;

static fit fit_file(const char *file, const char *wanted) {
    if (strcmp(file, wanted) == 0)
        return SAME_NAME;
    if (strcasecmp(file, wanted) == 0)
        return OTHER_CASE;
    return strcasecmp(hub_last_part(file), wanted) == 0 ? OTHER_FOLDER : NO_FIT;
}

static fit fit_tag(const char *file, const char *tag) {
    fit best = NO_FIT;
    const char *end = stem_end(file);
    for (const char *place = file; (place = find_word(file, place, tag, "-./")); place++) {
        if (place + strlen(tag) == end)
            return follows_dynamic(file, place) ? AFTER_DYNAMIC : AT_END;
        if (place + strlen(tag) < end)
            best = INSIDE;
    }
    return best;
}

/* Some repositories hold a model both whole and in shards. */
static bool is_split_twin(hub_call *call, const hub_names *files, const char *file) {
    nb_shard_name shard = nb_parse_shard_name(file);
    return shard.count && hub_has_name(files, hub_text(call, "%.*s.gguf", shard.prefix_length, file));
}

static fit find_best(hub_call *call, const hub_names *files, const char *selector, hub_names *best) {
    fit best_fit = NO_FIT;
    *best = (hub_names){0};
    for (size_t i = 0; i < files->count; i++) {
        const char *file = files->names[i];
        fit found = hub_is_gguf(selector) ? fit_file(file, selector) : fit_tag(file, selector);
        if (found < best_fit) {
            best_fit = found;
            best->count = 0;
        }
        if (found == best_fit && found != NO_FIT)
            hub_add_name(call, best, file);
    }
    return best_fit;
}

/* ---- Choosing ---- */

/* As selectors: tags, if each file has one to itself, and otherwise the files' names. */
static const char *list_choices(hub_call *call, const hub_names *files) {
    hub_names tags = {0};
    bool all_tagged = true;
    for (size_t i = 0; i < files->count; i++) {
        const char *tag = hub_tag_of(call, files->names[i]);
        all_tagged &= isalpha((unsigned char)*tag) && strpbrk(tag, "0123456789");
        hub_add_name(call, &tags, tag);
    }
    hub_sort_names(&tags);
    const hub_names *shown = all_tagged && tags.count == files->count ? &tags : files;
    const char *list = "";
    for (size_t i = 0; i < shown->count; i++) {
        if (strlen(list) + strlen(shown->names[i]) > LISTED_BYTES)
            return hub_text(call, "%s and %zu more", list, shown->count - i);
        list = hub_text(call, "%s%s%s", list, i ? ", " : "", shown->names[i]);
    }
    return list;
}

static nb_status ask_to_pick(hub_call *call, const hub_name *name, const char *problem,
                             const hub_names *files) {
    if (!files->count)
        return NB_FAIL(NB_ERROR_ARGUMENT, "%s has %s, and no GGUF model; a checkpoint is named with no tag",
                       name->id, problem);
    return NB_FAIL(NB_ERROR_ARGUMENT, "%s has %s; pick one, as %s:NAME, from %s", name->id, problem, name->id,
                   list_choices(call, files));
}

/* The first of the usual tags that a file has. An adapter is small, so for one it is the most exact. */
static const char *usual_tag(hub_call *call, const hub_names *models) {
    static const char *const for_models[] = {"Q4_K_M", "Q4_K_XL", "Q4_K_S", "IQ4_XS", "Q4_0",
                                             "MXFP4",  "Q5_K_M",  "Q8_0",   NULL};
    static const char *const for_adapters[] = {"F32", "F16", "BF16", "Q8_0", NULL};
    hub_names best;
    for (const char *const *tag = call->options.purpose == NB_FOR_LORA ? for_adapters : for_models; *tag;
         tag++)
        if (find_best(call, models, *tag, &best) != NO_FIT)
            return *tag;
    return NULL;
}

nb_status hub_choose_gguf(hub_call *call, const hub_name *name, const hub_names *files, hub_choice *choice) {
    hub_names models = {0}, first_files = {0}, best;
    for (size_t i = 0; i < files->count; i++) {
        const char *file = files->names[i];
        if (is_first_file(file))
            hub_add_name(call, &first_files, file);
        if (is_model(name, file) && !is_split_twin(call, files, file))
            hub_add_name(call, &models, file);
    }
    *choice = (hub_choice){.candidates = models.count};
    if (!*name->selector && models.count == 1) {
        choice->file = models.names[0];
        return NB_OK;
    }
    const char *selector =
        *name->selector ? hub_shard_name(call, name->selector, 0) : usual_tag(call, &models);
    if (!selector || !*selector)
        return ask_to_pick(call, name, "several GGUF files", &models);
    bool by_file = hub_is_gguf(selector);
    fit found = find_best(call, by_file ? &first_files : &models, selector, &best);
    if (!best.count)
        return ask_to_pick(call, name, hub_text(call, "no file %s%s", by_file ? "" : "tagged ", selector),
                           &models);
    if (best.count > 1)
        return ask_to_pick(call, name, hub_text(call, "several files for %s", selector), &best);
    choice->file = best.names[0];
    choice->is_exact = *name->selector && found <= AT_END;
    return NB_OK;
}
