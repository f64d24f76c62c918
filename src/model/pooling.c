#include "model/pooling.h"

#include "text/keys.h"

nb_status nb_pooling_check_name(const char *name) {
    if (name && (strcmp(name, "mean") == 0 || strcmp(name, "cls") == 0))
        return NB_FAIL(NB_ERROR_UNSUPPORTED, "%s pooling is not supported, only last", name);
    NB_REQUIRE(!name || strcmp(name, "last") == 0, "unknown pooling \"%s\"; use last", name);
    return NB_OK;
}

static nb_status check_type(uint32_t type) {
    if (type == NB_POOLING_LAST)
        return NB_OK;
    if (type == NB_POOLING_MEAN || type == NB_POOLING_CLS)
        return NB_FAIL(NB_ERROR_UNSUPPORTED, "the model's pooling_type is %s, which is not supported",
                       type == NB_POOLING_MEAN ? "mean" : "cls");
    return NB_FAIL(NB_ERROR_NO_POOLING,
                   "this is %s, and its vectors would mean little; use an embedding model, or choose the "
                   "pooling \"last\" if you know that it suits this one",
                   type == NB_POOLING_RANK ? "a reranker, whose pooling_type is rank"
                                           : "no embedding model: its files give no pooling");
}

/* A model with no word on the matter ends a text as Qwen3-Embedding does. */
static nb_status read_end_token(const nb_metadata *metadata, int32_t *token) {
    static const char adds_eos[] = "tokenizer.ggml.add_eos_token";
    bool from_checkpoint = nb_metadata_find(metadata, NB_KEY_POOLING_ADDS_END), adds = true;
    NB_TRY(nb_metadata_get_bool(metadata, from_checkpoint ? NB_KEY_POOLING_ADDS_END : adds_eos, &adds));
    uint32_t eos = UINT32_MAX;
    if (!from_checkpoint && nb_metadata_find(metadata, adds_eos))
        NB_TRY(nb_metadata_get_u32(metadata, NB_KEY_EOS, &eos));
    *token = !adds ? NB_NO_END_TOKEN : eos <= INT32_MAX ? (int32_t)eos : NB_END_OF_TEXT_TOKEN;
    return NB_OK;
}

static nb_status read_pooling(const nb_loader *loader, bool last, nb_arena *arena, nb_pooling *pooling) {
    const nb_metadata *metadata = &loader->store->metadata;
    NB_TRY(nb_metadata_copy_text(metadata, NB_KEY_POOLING_REFUSAL, arena, &pooling->refusal));
    if (pooling->refusal)
        return NB_OK;
    uint32_t type = NB_POOLING_NONE;
    NB_TRY(nb_metadata_get_u32(metadata, nb_name_of("%s.pooling_type", loader->architecture).text, &type));
    NB_TRY(check_type(last ? NB_POOLING_LAST : type));
    NB_TRY(nb_metadata_get_bool(metadata, NB_KEY_POOLING_NORMALIZES, &pooling->normalizes));
    NB_TRY(nb_metadata_copy_text(metadata, NB_KEY_POOLING_PROMPT, arena, &pooling->prompt));
    NB_TRY(nb_metadata_get_u32(metadata, NB_KEY_POOLING_MAX_TOKENS, &pooling->max_tokens));
    return type == NB_POOLING_NONE ? NB_OK : read_end_token(metadata, &pooling->end_token);
}

nb_status nb_pooling_read(const nb_loader *loader, bool last, nb_arena *arena, nb_pooling *pooling) {
    *pooling = (nb_pooling){.normalizes = true, .prompt = "", .end_token = NB_END_OF_TEXT_TOKEN};
    nb_status status = read_pooling(loader, last, arena, pooling);
    if (status == NB_OK || status == NB_ERROR_MEMORY)
        return status;
    pooling->is_missing = status == NB_ERROR_NO_POOLING;
    pooling->refusal = nb_arena_format(arena, "%s", nb_error_message());
    return pooling->refusal ? NB_OK : NB_ERROR_MEMORY;
}
