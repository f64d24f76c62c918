/* The families, and the parts that their files are made of. Those files hold names and per-layer data, and
 * no arithmetic. */
#ifndef NB_MODEL_FAMILIES_FAMILY_H
#define NB_MODEL_FAMILIES_FAMILY_H

#include "model/load/loader.h"

enum { NB_MAX_WIDTH = 1 << 20 };

typedef struct nb_rope_scaling {
    const char *type; /* NULL for none */
    float factor;
    uint32_t original_context;
} nb_rope_scaling;

/* A default is what a missing key stands for. One is given only where the family's published models agree on
 * it, or else its converters and other readers do. With 0, the key is required. */
typedef struct nb_family {
    const char *architecture;
    /* Runs once the common settings are read, and may change them. */
    void (*describe_model)(nb_loader *loader, nb_transformer *model);
    /* Runs once the layer's mixer has its kind and, if that is attention, its sizes. */
    void (*describe_layer)(nb_loader *loader, const nb_transformer *model, int index, nb_layer *layer);
    uint32_t window_period; /* unless the file says: the last of this many layers sees the whole context */
    float window_rope_base; /* the default for sliding layers, which then get no scaling; 0 if they are not
                               special */
    float rope_base;
    float epsilon;
    uint32_t window;          /* here 0 is no window */
    float attention_softcap;  /* here 0 is a family that has none */
    bool delta_nets;          /* a layer that has the tensors of one mixes with it */
    bool partial_rotation;    /* rope.dimension_count may be less than the head size */
    bool exact_yarn_ramp;     /* the default: its limits are not rounded */
    bool yarn_log_multiplier; /* that key is read; its meaning differs between families */
    /* The scaling of a file that states none. May be NULL. */
    nb_rope_scaling (*usual_scaling)(const nb_transformer *model);
    bool states_scaled_context; /* context_length takes linear scaling into account */
} nb_family;

extern const nb_family nb_llama, nb_mistral3, nb_smollm3, nb_granite, nb_granite_moe, nb_phi3, nb_qwen2,
    nb_qwen2_moe, nb_qwen2_vl, nb_qwen3, nb_qwen3_moe, nb_qwen3_vl, nb_qwen3_vl_moe, nb_qwen35, nb_qwen35_moe,
    nb_gpt_oss, nb_gemma, nb_gemma2, nb_gemma3, nb_gemma4;

/* Fills `model`, whose layers come from calloc. */
void nb_describe(nb_loader *loader, const nb_family *family, nb_transformer *model);
/* Fills in the rotation of the attention's pool, and extends the trained context as far as its scaling does.
 */
void nb_want_rotation(nb_loader *loader, const nb_family *family, nb_transformer *model,
                      const nb_attention *attention);

/* The numbers of `count` rows, for nb_want_rows. NULL after a failure. */
uint32_t *nb_row_range(nb_loader *loader, uint32_t first, uint32_t count);

/* Llama's, for the families that differ from it in little. */
void nb_describe_llama(nb_loader *loader, nb_transformer *model);
void nb_describe_llama_layer(nb_loader *loader, const nb_transformer *model, int index, nb_layer *layer);

/* ---- Attention. Q, K and V may be tensors of their own, or one after the other in "attn_qkv". ---- */

/* The norm, the queries and the output. */
void nb_want_queries(nb_loader *loader, const nb_transformer *model, int index, nb_mixer *mixer);
void nb_want_keys(nb_loader *loader, const nb_transformer *model, int index, nb_attention *attention);
void nb_want_values(nb_loader *loader, const nb_transformer *model, int index, nb_attention *attention);
/* All of those. */
void nb_want_attention(nb_loader *loader, const nb_transformer *model, int index, nb_mixer *mixer);
/* The same, where each head's queries are followed by the gates of its result. */
void nb_want_gated_attention(nb_loader *loader, const nb_transformer *model, int index, nb_mixer *mixer);
void nb_want_head_norms(nb_loader *loader, int index, nb_attention *attention);

/* ---- Gated delta nets ---- */

bool nb_has_delta_net(const nb_loader *loader, int index);
/* Its sizes, and all the mixer's tensors. */
void nb_want_delta_net(nb_loader *loader, const nb_transformer *model, int index, nb_mixer *mixer);

/* ---- Feed-forward branches. A layer takes up to NB_MAX_BRANCHES, and sums them in the order given. ---- */

/* Gives the layer one more branch, which has only its norm so far. */
nb_ffn_branch *nb_want_branch(nb_loader *loader, const nb_transformer *model, int index, nb_branch_kind kind,
                              const char *norm, nb_feed_forward *feed_forward);
/* "ffn_gate", "ffn_up" and "ffn_down", each followed by `suffix`. Gate and up may be one after the other in
 * "ffn_gate_up" or in "ffn_up". */
void nb_want_glu(nb_loader *loader, const nb_transformer *model, int index, const char *suffix,
                 uint32_t experts, uint32_t hidden, nb_ffn_branch *branch);
/* These two add a whole branch, under GGUF's usual names. The file may choose the other softmax gating. */
void nb_want_dense_branch(nb_loader *loader, const nb_transformer *model, int index, const char *norm,
                          nb_feed_forward *feed_forward);
void nb_want_routed_branch(nb_loader *loader, const nb_transformer *model, int index, const char *norm,
                           nb_gating usual_gating, nb_feed_forward *feed_forward);

#endif
