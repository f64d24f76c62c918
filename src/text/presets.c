/* The patterns are those of the models' own tokenizers. llama.cpp approximates some, for want of the
 * syntax. */
#include "text/presets.h"

#include "base/numbers.h"

#include <string.h>

#define ENDING "(?i:'s|'t|'re|'ve|'m|'ll|'d)"
#define LEAD "[^\\r\\n\\p{L}\\p{N}]?"
#define SYMBOLS " ?[^\\s\\p{L}\\p{N}]+"
#define LAST_SPACES "\\s+(?!\\S)|\\s+"
#define SPACES "\\s*[\\r\\n]+|" LAST_SPACES
#define THREE_DIGITS "\\p{N}{1,3}"

/* GPT-4's shape, which Llama 3 and Qwen took up. */
#define GPT4_WORDS(digits) ENDING "|" LEAD "\\p{L}+|" digits "|" SYMBOLS "[\\r\\n]*|"
#define GPT4(digits) GPT4_WORDS(digits) SPACES

/* GPT-4o's, in which a capital starts a word. */
#define UPPER "[\\p{Lu}\\p{Lt}\\p{Lm}\\p{Lo}\\p{M}]"
#define LOWER "[\\p{Ll}\\p{Lm}\\p{Lo}\\p{M}]"
#define CASED_WORDS(upper, lower, ending)                                                                    \
    LEAD upper "*" lower "+" ending "|" LEAD upper "+" lower "*" ending "|"
#define GPT4O(ending, digits) CASED_WORDS(UPPER, LOWER, ending) digits "|" SYMBOLS "[\\r\\n/]*|" SPACES
#define TEKKEN GPT4O("", NB_PATTERN_DIGIT)

/* Kimi's classes are those less Han. PCRE2 cannot subtract, so these list all that is left out. */
#define NO_LETTER_OR_HAN "\\p{N}\\p{P}\\p{S}\\p{Z}\\p{C}\\p{sc=Han}]"
#define KIMI_WORDS CASED_WORDS("[^\\p{Ll}" NO_LETTER_OR_HAN, "[^\\p{Lu}\\p{Lt}" NO_LETTER_OR_HAN, ENDING "?")

#define ASCII_PUNCTUATION "!-/:-@\\[-`{-~"
#define PUNCTUATION "[\\p{P}$+<=>^`|~]"
#define HAN_AND_KANA "[\\x{4E00}-\\x{9FA5}\\x{3040}-\\x{30FF}]+"
#define BLOOM " ?[^(\\s|.,!?\\x{2026}\\x{3002}\\x{FF0C}\\x{3001}\\x{964}\\x{6D4}\\x{60C})]+"
#define DEEPSEEK_ASIAN "[\\x{800}-\\x{9FA5}\\x{AC00}-\\x{D7FF}]+"
#define DEEPSEEK3                                                                                            \
    "[" ASCII_PUNCTUATION                                                                                    \
    "][A-Za-z]+|[^\\r\\n\\p{L}\\p{P}\\p{S}]?[\\p{L}\\p{M}]+| ?[\\p{P}\\p{S}]+[\\r\\n]*|" SPACES
#define DEEPSEEK_SIGNS "[!-/:-~\\x{FF01}-\\x{FF0F}\\x{FF1A}-\\x{FF5E}\\x{2018}-\\x{201F}\\x{3000}-\\x{3002}]"
/* The letters that have a case, less some ranges. */
#define DEEPSEEK_LETTERS                                                                                     \
    "[^\\P{L&}\\x{560}-\\x{588}\\x{10C7}-\\x{10FF}\\x{1C80}-\\x{1C8F}\\x{2D00}-\\x{2D2F}\\x{A790}-\\x{AB6F}" \
    "\\x{10500}-\\x{10C7F}\\x{10D00}-\\x{1189F}\\x{11900}-\\x{1E8FF}]"

#define YOUTU_ASIAN                                                                                          \
    "[\\x{AC00}-\\x{D7A3}\\x{3131}-\\x{318E}]+|[\\x{2014}\\x{2018}\\x{2019}\\x{201C}\\x{201D}\\x{2026}"      \
    "\\x{3001}-\\x{303F}\\x{FE30}-\\x{FE4F}\\x{FF01}\\x{FF0C}\\x{FF1A}\\x{FF1B}]+|"                          \
    "[\\x{3105}-\\x{312F}]+|" HAN_AND_KANA
#define AFMOE_ASIAN                                                                                          \
    "[\\x{E40}-\\x{EFF}\\x{1000}-\\x{109F}\\x{1100}-\\x{11FF}\\x{1780}-\\x{17FF}\\x{2F00}-\\x{2FDF}"         \
    "\\x{3040}-\\x{30FF}\\x{3400}-\\x{4DBF}\\x{4E00}-\\x{FAFF}\\x{FF65}-\\x{FF9F}]+"
#define THREES_FROM_THE_RIGHT "\\A\\p{N}{1,2}(?=(?:\\p{N}{3})*+\\z)|\\p{N}{3}"

#define EXACTLY(count) "\\s{" #count "}(?!\\S)|"
#define JAIS2_SPACES                                                                                         \
    "\\s*[\\r\\n]+|" EXACTLY(512) EXACTLY(256) EXACTLY(128) EXACTLY(64) EXACTLY(32) EXACTLY(16) EXACTLY(8)   \
        EXACTLY(4) "\\s{1,2}(?!\\S)|\\s"

enum { WHOLE = NB_PRESET_WHOLE_WORDS, BOS = NB_PRESET_ADDS_BOS, BACKTRACKS = NB_PRESET_BACKTRACKS };

/* Of rows with the same patterns, the first names them in the files that we write. */
/* clang-format off */
static const nb_preset presets[] = {
    {" gpt-2 phi-2 mpt olmo jais trillion gigachat a.x-4.0 mellum exaone4 granite-docling modern-bert "
     "roberta-bpe jina-es jina-de jina-v1-en jina-v2-es jina-v2-de jina-v2-code ", 0, {NB_PATTERN_GPT2}},
    {" smollm starcoder refact command-r codeshell exaone minerva-7b mellum2 ", 0,
     {NB_PATTERN_DIGIT, NB_PATTERN_GPT2}},
    {" default ", 0, {"[\\p{P}$+<=>^~|]+", NB_PATTERN_GPT2, NB_PATTERN_NUMBER, "[0-9][0-9][0-9]"}},
    {" falcon ", 0, {PUNCTUATION "+", NB_PATTERN_GPT2, "[0-9]+", "[0-9][0-9][0-9]"}},
    {" chameleon ", BOS, {"<sentinel:[0-9]+>", "IMGIMG[A-I]{1,4}Z", "[\\t\\n]|    |  ", NB_PATTERN_DIGIT,
                          PUNCTUATION, NB_PATTERN_GPT2}},

    {" llama-bpe llama3 llama-v3 falcon3 falcon-h1 pixtral midm-2.0 lfm2 jina-v5-nano ", WHOLE | BOS,
     {GPT4(THREE_DIGITS)}},
    {" smaug-bpe ", WHOLE, {GPT4(THREE_DIGITS)}}, /* Llama 3's vocabulary with no BOS, as in SmolLM3 */
    {" dbrx glm4 chatglm-bpe ", 0, {GPT4(THREE_DIGITS)}},
    {" qwen2 deepseek-r1-qwen stablelm2 kormo f2llmv2 megrez hunyuan solar-open grok-2 ", 0,
     {GPT4(NB_PATTERN_DIGIT)}},
    {" qwen35 ", 0, {ENDING "|" LEAD "[\\p{L}\\p{M}]+|\\p{N}| ?[^\\s\\p{L}\\p{M}\\p{N}]+[\\r\\n]*|" SPACES}},
    {" laguna ", 0, {"\\n+", GPT4(NB_PATTERN_DIGIT)}},
    {" minicpm5 ", WHOLE, {THREE_DIGITS, GPT4(NB_PATTERN_NUMBER)}},
    {" jais-2 ", BACKTRACKS, {GPT4_WORDS(THREE_DIGITS) JAIS2_SPACES}},
    {" seed-coder ", 0, {ENDING "|" LEAD "\\p{L}+|\\p{N}|" SYMBOLS "|" SPACES}},
    {" bailingmoe bailingmoe2 llada-moe ", 0, {GPT4_WORDS(NB_PATTERN_DIGIT) "\\s*[\\r\\n]|" LAST_SPACES}},
    {" exaone-moe ", 0, {ENDING "|" LEAD "\\p{L}[\\p{L}\\p{M}]*+(?: \\p{L}[\\p{L}\\p{M}]*+)*+|\\p{N}|"
                         SYMBOLS "[\\r\\n/]?|\\s*[\\r\\n]|" LAST_SPACES}},

    {" gpt-4o kanana2 talkie minimax-m2 ", 0, {GPT4O(ENDING "?", THREE_DIGITS)}},
    {" llama4 granite-embed-multi-97m ", WHOLE, {GPT4O(ENDING "?", THREE_DIGITS)}},
    {" tekken ", WHOLE | BOS, {TEKKEN}},
    {" tiny_aya cohere2moe ", BACKTRACKS, {"\\d{1,3}(?=(?:\\d{3})*\\b)", GPT4O(ENDING "?", THREE_DIGITS)}},
    {" youtu ", WHOLE, {YOUTU_ASIAN, GPT4O(ENDING "?", NB_PATTERN_DIGIT)}},
    {" kimi-k2 ", 0, {"\\p{sc=Han}+|" KIMI_WORDS THREE_DIGITS "|" SYMBOLS "[\\r\\n]*|" SPACES}},

    {" deepseek-llm ", 0, {"[\\r\\n]", "\\s?" DEEPSEEK_LETTERS "+", "\\s?" DEEPSEEK_SIGNS "+", "(?<!\\s)\\s++$",
                           DEEPSEEK_ASIAN, NB_PATTERN_NUMBER}},
    {" deepseek-coder ", 0, {"[\\r\\n]", "\\s?\\p{L}+", "\\s?\\p{P}+", DEEPSEEK_ASIAN, NB_PATTERN_DIGIT}},
    {" deepseek-v3 hunyuan-dense joyai-llm ", 0, {THREE_DIGITS, HAN_AND_KANA, DEEPSEEK3}},
    {" afmoe ", 0, {NB_PATTERN_NUMBER, THREES_FROM_THE_RIGHT, AFMOE_ASIAN, DEEPSEEK3}},

    {" bloom poro-chat gpt3-finnish ", 0, {BLOOM}},
    {" viking ", 0, {BLOOM, NB_PATTERN_DIGIT}},
    {" superbpe ", BACKTRACKS, {NB_PATTERN_NUMBER, "(?=(?:\\d{3})+(?!\\d))"}},
};
/* clang-format on */

const nb_preset *nb_preset_named(nb_text name) {
    for (const nb_preset *known = presets; known < presets + NB_COUNT(presets); known++)
        if (nb_text_is_word_of(name, known->names))
            return known;
    return NULL;
}

const nb_preset *nb_preset_with(const nb_text *patterns, size_t count) {
    for (const nb_preset *known = presets; known < presets + NB_COUNT(presets); known++) {
        size_t same = 0;
        while (same < count && known->patterns[same] && nb_text_is(patterns[same], known->patterns[same]))
            same++;
        if (same == count && !known->patterns[same])
            return known;
    }
    return NULL;
}

nb_text nb_preset_name(const nb_preset *preset) {
    return (nb_text){preset->names + 1, strcspn(preset->names + 1, " ")};
}

nb_text nb_tekken_pattern(void) {
    return nb_text_of(TEKKEN);
}

bool nb_pattern_matches_all(nb_text pattern) {
    return nb_preset_with(&pattern, 1) && !nb_text_is(pattern, BLOOM);
}
