/* The cmocka tests that test_ops.c lists. Each takes the name of a device as its state. */
#ifndef NIBBLE_TESTS_OPS_CASES_H
#define NIBBLE_TESTS_OPS_CASES_H

/* rowwise.c */
void embeddings(void **state);
void angles(void **state);
void norms(void **state);
void routes(void **state);
void picked_rows(void **state);

/* products.c */
void linear_products(void **state);
void logits(void **state);
void expert_products(void **state);
void large_products(void **state);

/* attention.c */
void attention_options(void **state);
void attention_sizes(void **state);
void long_contexts(void **state);
void long_prompts_on_a_gpu(void **state);
void long_contexts_repeat_their_bits(void **state);
void decoding_has_the_bits_of_prefill(void **state);
void coded_cache_options(void **state);
void coded_cache_sizes(void **state);
void coded_caches_in_brief(void **state);
void coded_decoding_has_the_bits_of_prefill(void **state);

/* delta.c */
void delta_steps(void **state);
void delta_sizes(void **state);
void long_delta_sequences(void **state);
void delta_has_the_same_bits_in_any_steps(void **state);

#endif
