#include "routes.h"

const route routes[] = {
    {"POST", "/v1/chat/completions", chat_route, CHAT, &openai_errors},
    {"POST", "/v1/completions", completions_route, TEXT, &openai_errors},
    {"POST", "/v1/responses", responses_route, RESPONSES, &openai_errors},
    {"POST", "/v1/responses/input_tokens", response_tokens_route, RESPONSES, &openai_errors},
    {"POST", "/v1/messages", messages_route, MESSAGES, &anthropic_errors},
    {"POST", "/v1/messages/count_tokens", message_tokens_route, MESSAGES, &anthropic_errors},
    {"POST", "/v1/embeddings", embeddings_route, EMBED, &openai_errors},
    {"POST", "/v1/rerank", rerank_route, RERANK, &openai_errors},
    {"POST", "/v1/choose", choose_route, CHOOSE, &openai_errors},
    {"POST", "/tokenize", tokenize_route, TOKENIZE, &openai_errors},
    {"POST", "/detokenize", detokenize_route, DETOKENIZE, &openai_errors},
    {"GET", "/v1/models", models_route, 0, &openai_errors},
    {"GET", "/v1/models/", model_route, 0, &openai_errors}, /* and the model's name */
    {"GET", "/health", health_route, 0, &openai_errors},
    {"GET", "/metrics", metrics_route, 0, &openai_errors},
    {0},
};
