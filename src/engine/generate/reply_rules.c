#include "engine/generate/reply_rules.h"

#include "base/error.h"
#include "engine/generate/call_grammar.h"
#include "grammar/schema/schema.h"
#include "text/pair_map.h"
#include "text/unicode.h"

#include <string.h>

typedef struct request {
    const nb_prompt *prompt;
    const nb_prompt_text *text;
    const nb_generate_options *options;
    const nb_tool *tools; /* those that may be called */
    size_t tool_count;
    nb_arena *arena;
} request;

/* ---- Checks ---- */

static bool must_call(const nb_generate_options *options) {
    return options->tool_choice == NB_TOOLS_REQUIRED || options->tool_name;
}

static bool holds_answer(const nb_generate_options *options) {
    return (options->json_schema.data || options->regex.data) && !must_call(options);
}

static const nb_tool *find_tool(const nb_prompt *prompt, nb_text name) {
    for (size_t i = 0; i < prompt->tool_count; i++) {
        nb_text other = prompt->tools[i].name;
        if (other.length == name.length && memcmp(other.data, name.data, name.length) == 0)
            return &prompt->tools[i];
    }
    return NULL;
}

static nb_status check_tool_choice(const nb_prompt *prompt, const nb_generate_options *options) {
    NB_REQUIRE((unsigned)options->tool_choice <= NB_TOOLS_REQUIRED, "tool_choice has the unknown value %d",
               (int)options->tool_choice);
    NB_REQUIRE(prompt->tool_count || !must_call(options),
               "tool_choice asks for a call, but there are no tools");
    if (!options->tool_name)
        return NB_OK;
    nb_text name = nb_text_of(options->tool_name);
    NB_REQUIRE(options->tool_choice != NB_TOOLS_NONE, "tool_choice allows no call, but names the tool '%.*s'",
               NB_QUOTED(name));
    NB_REQUIRE(find_tool(prompt, name), "tool_choice names '%.*s', which is not among the tools",
               NB_QUOTED(name));
    return NB_OK;
}

nb_status nb_reply_rules_check(const nb_prompt *prompt, const nb_generate_options *options,
                               bool *are_needed) {
    NB_REQUIRE(!options->json_schema.data || !options->regex.data, "give a JSON schema or a regex, not both");
    NB_REQUIRE(!holds_answer(options) || !options->stop_count,
               "a stop string could cut an answer short of its JSON schema or regex; leave out the stop "
               "strings, as such an answer ends by itself");
    NB_REQUIRE(prompt->messages || !options->reasoning_budget,
               "reasoning is told from the answer only in a chat, so its budget needs a prompt of messages");
    NB_TRY(check_tool_choice(prompt, options));
    *are_needed = holds_answer(options) || prompt->tool_count || options->reasoning_budget;
    return NB_OK;
}

/* ---- Matchers ---- */

typedef nb_status rule_maker(nb_reply_rules *rules, const request *job, nb_grammar *grammar, nb_rule *rule);

/* Once a grammar names a token, it is no text there. In a prompt these would be spelled with other tokens. */
static void name_markers(const nb_reply_rules *rules, const nb_tokenizer *tokenizer, nb_grammar *grammar) {
    const nb_reply *reply = &rules->form.start;
    for (int32_t token = 0, size = (int32_t)nb_tokenizer_size(tokenizer); token < size; token++)
        if (nb_token_is_marker(tokenizer, token))
            nb_rule_token(grammar, token);
    for (size_t i = 0; i < rules->spec.marker_count; i++)
        nb_rule_token(grammar, rules->spec.markers[i]);
    if (reply->splits && reply->open >= 0)
        nb_rule_token(grammar, reply->open);
    if (reply->splits)
        nb_rule_token(grammar, reply->close);
}

static nb_status make_matcher(nb_reply_rules *rules, const request *job, rule_maker *make_rule,
                              nb_matcher **matcher) {
    nb_grammar *grammar;
    NB_TRY(nb_grammar_create(&grammar));
    name_markers(rules, job->text->tokenizer, grammar);
    nb_rule root = NB_RULE_NOTHING;
    nb_status status = make_rule(rules, job, grammar, &root);
    if (status == NB_OK)
        return nb_matcher_create(grammar, root, job->text->tokenizer, matcher);
    nb_grammar_free(grammar);
    return status;
}

static nb_status answer_rule(nb_reply_rules *rules, const request *job, nb_grammar *grammar, nb_rule *rule) {
    (void)rules;
    if (job->options->regex.data)
        return nb_rule_regex(grammar, job->options->regex, NB_REGEX_WHOLE, NB_SPELL_UTF8, rule);
    return nb_schema_compile(grammar, job->options->json_schema, (nb_schema_options){0}, rule);
}

static nb_status calls_rule(nb_reply_rules *rules, const request *job, nb_grammar *grammar, nb_rule *rule) {
    return nb_rule_calls(grammar, &rules->spec, job->tools, job->options->single_call, job->arena, rule);
}

static nb_rule channel(nb_grammar *grammar, const nb_reply *reply, const char *name, bool is_allowed) {
    nb_rule rule = NB_SEQUENCE(grammar, nb_rule_token(grammar, reply->open), nb_rule_literal(grammar, name),
                               nb_rule_token(grammar, reply->message));
    return is_allowed ? rule : NB_RULE_NOTHING;
}

/* Only the first message may be reasoning, so that a reply comes to its answer. */
static nb_status headers_rule(nb_reply_rules *rules, const request *job, nb_grammar *grammar, nb_rule *rule) {
    const nb_reply *reply = &rules->form.start;
    nb_rule calls = NB_RULE_NOTHING;
    if (job->tool_count)
        NB_TRY(calls_rule(rules, job, grammar, &calls));
    nb_rule header = NB_CHOICE(grammar, calls, channel(grammar, reply, "final", !rules->must_call),
                               channel(grammar, reply, "commentary", reply->has_preambles));
    nb_rule analysis = channel(grammar, reply, "analysis", job->prompt->thinking != NB_THINKING_OFF);
    nb_rule role = nb_rule_literal(grammar, NB_HARMONY_ROLE);
    *rule = NB_CHOICE(grammar, NB_SEQUENCE(grammar, role, NB_CHOICE(grammar, analysis, header)),
                      NB_SEQUENCE(grammar, nb_rule_token(grammar, reply->close),
                                  nb_rule_token(grammar, reply->start), role, header));
    return NB_OK;
}

/* ---- The whole ---- */

/* A raw prompt's reply is all answer, unless the prompt has opened the reasoning that a held answer follows.
 */
static void find_form(nb_reply_rules *rules, const request *job) {
    const nb_prompt_text *text = job->text;
    nb_reply_form *form = &rules->form;
    if (text->form == NB_PROMPT_CHAT) {
        *form = nb_reply_form_after(text->tokenizer, &text->marked, text->continued > 0);
        rules->may_open_reasoning = form->start.part == NB_PART_ANSWER && form->start.open >= 0 &&
                                    !text->continued && job->prompt->thinking != NB_THINKING_OFF &&
                                    nb_may_open_reasoning(text->tokenizer, &text->marked);
    } else if (text->form == NB_PROMPT_RAW) {
        nb_reply start = nb_reply_after(text->tokenizer, &text->marked);
        if (start.part != NB_PART_ANSWER)
            form->start = start;
    }
    form->holds_answer = form->start.keeps_breaks = holds_answer(job->options);
    if (form->holds_answer && form->start.part == NB_PART_ANSWER)
        form->start.breaks = 0;
}

/* Ids differ between turns, as prompts do, and between choices, as seeds do. */
static uint64_t id_seed(const request *job) {
    return nb_hash_text(nb_buffer_text(&job->text->ids), NULL) ^ nb_hash_mix(job->options->seed);
}

/* A reply that may not call still has a spec, which says what to keep it from. */
static nb_status find_tools(nb_reply_rules *rules, request *job) {
    const nb_generate_options *options = job->options;
    const nb_prompt *prompt = job->prompt;
    bool may_call = options->tool_choice != NB_TOOLS_NONE;
    bool grammar_bars_calls = rules->form.holds_answer || rules->form.start.format == NB_REPLY_HARMONY;
    if (!prompt->tool_count || (!may_call && grammar_bars_calls))
        return NB_OK;
    job->tools = options->tool_name ? find_tool(prompt, nb_text_of(options->tool_name)) : prompt->tools;
    size_t count = options->tool_name ? 1 : prompt->tool_count;
    nb_call_place place = rules->form.holds_answer ? NB_CALLS_OR_ANSWER : NB_CALLS_AFTER_TEXT;
    NB_TRY(nb_call_spec_init(&rules->spec, job->text->tokenizer, job->tools, count,
                             rules->must_call ? NB_CALLS_ONLY : place, job->arena));
    rules->spec.id_seed = id_seed(job);
    rules->spec.is_barred = !may_call;
    rules->form.calls = &rules->spec;
    rules->form.start.has_preambles = rules->spec.place == NB_CALLS_AFTER_TEXT;
    job->tool_count = may_call ? count : 0;
    return NB_OK;
}

/* A continued message that is the start of an answer is completed. After any other, a whole answer follows.
 */
static nb_status start_answer(nb_reply_rules *rules, const request *job) {
    nb_text prompt = nb_buffer_text(&job->text->marked.text);
    nb_text written = nb_text_part(prompt, prompt.length - job->text->continued, prompt.length);
    NB_TRY(nb_matcher_restart(rules->answer, rules->form.drops_space));
    nb_status status = written.length ? nb_matcher_take_bytes(rules->answer, written) : NB_OK;
    return status == NB_ERROR_ARGUMENT ? NB_OK : status;
}

nb_status nb_reply_rules_compile(nb_reply_rules *rules, const nb_prompt *prompt, const nb_prompt_text *text,
                                 const nb_generate_options *options, nb_arena *arena) {
    request job = {.prompt = prompt, .text = text, .options = options, .arena = arena};
    rules->must_call = must_call(options);
    rules->reasoning_budget = options->reasoning_budget;
    find_form(rules, &job);
    NB_TRY(find_tools(rules, &job));
    if (rules->form.holds_answer) {
        NB_TRY(make_matcher(rules, &job, answer_rule, &rules->answer));
        NB_TRY(start_answer(rules, &job));
    }
    if (rules->form.start.format == NB_REPLY_HARMONY) {
        if (!rules->form.start.splits || rules->form.start.start < 0)
            return NB_FAIL(NB_ERROR_UNSUPPORTED, "the vocabulary lacks Harmony's <|start|> or <|end|>");
        return make_matcher(rules, &job, headers_rule, &rules->calls);
    }
    return job.tool_count ? make_matcher(rules, &job, calls_rule, &rules->calls) : NB_OK;
}

void nb_reply_rules_free(nb_reply_rules *rules) {
    nb_matcher_free(rules->answer);
    nb_matcher_free(rules->calls);
}
