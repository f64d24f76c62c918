#include "common/prompt.h"
#include "tables/job.h"

#include <stdlib.h>
#include <string.h>

static const char *template_text;
static text_list label_lists, single_labels;
static prompt_flags flags;
static bool exact;
static float min_mass = 0.001F;

static const option options[] = {
    {"-p, --prompt TEXT", OPTION_TEXT, &template_text, "each {column} becomes the row's cell; {{ is a brace"},
    {"--labels A,B", OPTION_TEXTS, &label_lists, "the answers to choose from; may be repeated"},
    {"--label TEXT", OPTION_TEXTS, &single_labels, "one more, which may hold commas; may be repeated"},
    OUTPUT_OPTIONS,
    INPUT_OPTIONS,
    TEMPLATE_OPTIONS(flags),
    {"--exact", OPTION_SWITCH, &exact, "add the column mass: the labels' share of the model's probability"},
    {"--min-mass X", OPTION_FRACTION, &min_mass,
     "stop if that share is less on the first rows (default 0.001; 0: never)"},
    {0},
};

static nb_placeholders *columns;
static row answers, labels; /* as the model gives them, and as they are written */
static nb_task task = {.size = sizeof task};
static nb_choices choices = {.size = sizeof choices};

/* ---- Reading the options ---- */

static outcome split_template(void) {
    nb_status status = nb_split_placeholders(text_of(template_text), &columns);
    if (status == NB_ERROR_ARGUMENT)
        return wrong_usage("%s", nb_error_message());
    return check(status) ? DONE : FAILED;
}

static nb_text *texts_of(const row *list) {
    nb_text *texts = allocated(calloc(list->count, sizeof *texts));
    for (size_t i = 0; i < list->count; i++)
        texts[i] = list->cells[i].text;
    return texts;
}

/* In raw text the space before an answer is part of it. */
static void add_label(nb_text text) {
    add_cell(&answers, 0, flags.raw ? text : trimmed(text), false);
    add_cell(&labels, 0, trimmed(text), false);
}

static outcome split_labels(void) {
    row given = {0};
    for (size_t i = 0; i < label_lists.count; i++)
        add_list(&given, label_lists.items[i]);
    for (size_t i = 0; i < single_labels.count; i++)
        add_name(&given, single_labels.items[i]);
    for (size_t i = 0; i < given.count; i++)
        add_label(without_bom(given.cells[i].text));
    clear_row(&given);
    if (labels.count < 2)
        return wrong_usage("classify needs two or more labels, as in --labels yes,no");
    nb_text *texts = texts_of(&labels);
    outcome usage = check_choices("label", texts, labels.count);
    free(texts);
    return usage;
}

static outcome read_options(void) {
    if (!template_text)
        return wrong_usage("classify needs a prompt, as in --prompt 'Is this spam? {text}'");
    if (!is_utf8(template_text))
        return wrong_usage("--prompt is not UTF-8");
    template_text = without_bom(text_of(template_text)).data;
    flags.system = flags.system ? without_bom(text_of(flags.system)).data : NULL;
    if (check_prompt_flags(&flags) != DONE || check_input_flags() != DONE || check_output_flags() != DONE)
        return WRONG_USAGE;
    outcome usage = split_template();
    return usage == DONE ? split_labels() : usage;
}

/* ---- Scoring ---- */

static nb_status score(job *work, const nb_table *cells) {
    /* The labels are judged once a job, by its first rows, and not again where it goes on. */
    task.min_mass = min_mass > 0 && !has_results(work) ? min_mass : -1;
    return nb_classify(work->session, &task, &choices, cells, &work->results);
}

static void write_scores(const job *work, table_writer *writer, const nb_row_result *result) {
    size_t best = 0;
    for (size_t i = 1; i < labels.count; i++)
        if (result->values[i] > result->values[best])
            best = i;
    work->tallies[FIRST_LABEL + best]++;
    write_text(writer, labels.cells[best].text.data);
    for (size_t i = 0; i < labels.count; i++)
        write_real(writer, result->values[i]);
    if (exact)
        write_real(writer, result->mass);
}

static void name_columns(job *work) {
    work->input.wanted = (text_list){allocated(calloc(columns->count, sizeof(char *))), columns->count};
    for (size_t i = 0; i < columns->count; i++)
        work->input.wanted.items[i] = columns->names[i].data;
    add_name(&work->added, "label");
    for (size_t i = 0; i < labels.count; i++) {
        char *name = format_text("p_%s", labels.cells[i].text.data);
        add_name(&work->added, name);
        free(name);
    }
    if (exact)
        add_name(&work->added, "mass");
}

static outcome classify(char **arguments, size_t count) {
    (void)count;
    outcome usage = read_options();
    if (usage != DONE)
        return usage;
    task.parts = columns->parts;
    task.system = flags.system ? text_of(flags.system) : (nb_text){0};
    task.raw = flags.raw;
    choices = (nb_choices){
        .size = sizeof choices, .exact = exact, .texts = texts_of(&answers), .count = answers.count};

    uint64_t form = flags.raw ? 1 : flags.system ? 2 : 0; /* an empty system message is not the lack of one */
    job_output output = {.fingerprint = {[OF_OPTIONS] = exact}};
    output.fingerprint[OF_PROMPT] = hash_text(hash_text(form, text_of(template_text)), task.system);
    for (size_t i = 0; i < choices.count; i++)
        output.fingerprint[OF_LABELS] = hash_text(output.fingerprint[OF_LABELS], choices.texts[i]);

    job work = {.score = score, .write = write_scores, .labels = &labels};
    name_columns(&work);
    bool done = open_job(&work, arguments[0], arguments[1]) && stream_rows(&work, &output, work.input.format);
    close_job(&work);
    free(work.input.wanted.items);
    return done ? DONE : FAILED;
}

const command classify_command = {
    .name = "classify",
    .arguments = "MODEL FILE",
    .min_arguments = 2,
    .max_arguments = 2,
    .summary = "Label each row of a CSV, TSV or JSON file, with a probability for each label",
    .example = "nibble classify HuggingFaceTB/SmolLM2-135M-Instruct reviews.csv -o labelled.csv \\\n"
               "      --labels positive,negative --raw --prompt 'Review: I loved it.\n"
               "Sentiment: positive\n\n"
               "Review: It was awful.\n"
               "Sentiment: negative\n\n"
               "Review: {review}\n"
               "Sentiment: '",
    .options = options,
    .runs_model = true,
    .run = classify,
};
