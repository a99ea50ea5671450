#!/usr/bin/env bash
# Run the whole pipeline on a small model, from corpus to report, in a few minutes.
#
#     bash memorization_experiment/quickstart.sh
#     CORPUS=my_data/ MODEL=my-org/my-model bash memorization_experiment/quickstart.sh
#
# It needs no account, GPU or data set. Each step below is a script that you can also run separately.
#
#     MODEL             Hub id or directory (EleutherAI/pythia-70m)
#     CORPUS            a file or directory of the model's training text (a proxy built from local files)
#     HELD_OUT          text of the same kind that the model did not see; with CORPUS and without this, no control
#     TEXT_FIELD        the field of the corpus's records that holds the text (text)
#     GENERIC_PROMPTS   your own file, or generic_da for Danish (generic_en)
#     SPECIFIC_PROMPTS  prompts in your corpus's domains; with CORPUS and without this, that setting is skipped
#     NUM_PROMPTS       prompts in each setting (100)
#     NEW_TOKENS        tokens to generate for each prompt (64)
#     OUTPUT_DIR        the directory for all outputs (outputs/quickstart)
set -euo pipefail

if (($#)); then
    sed -n '2,/^set /s/^# \{0,1\}//p' "${BASH_SOURCE[0]}"
    [[ $1 == -h || $1 == --help ]] || { echo "error: set the variables above; there are no arguments" >&2 && exit 2; }
    exit
fi

# Installs PropMe on first use. Afterwards, `propme NAME` runs NAME.py from a stage directory.
source "$(dirname "${BASH_SOURCE[0]}")/steps/environment.sh"

model=${MODEL:-EleutherAI/pythia-70m}
num_prompts=${NUM_PROMPTS:-100}
output_directory=${OUTPUT_DIR:-outputs/quickstart}
index_directory=$output_directory/index
print_step() { printf '\n== %s\n' "$*" >&2; }

print_step "1/8 The corpus"
if [[ -n ${CORPUS:-} ]]; then
    corpus=$CORPUS
    held_out=${HELD_OUT:-}
    prefix_start=anywhere
    specific_prompts=${SPECIFIC_PROMPTS:-}
    caveat="Only copies of text in this corpus count. If the model was trained on more, it may leak more."
else
    corpus=$output_directory/corpus.jsonl
    held_out=$output_directory/held_out.jsonl
    prefix_start=opening  # A model this small memorizes little except the start of licences.
    specific_prompts=${SPECIFIC_PROMPTS:-specific_quickstart}
    caveat="This corpus of licence files and Python's standard library is a proxy for the training set."
    caveat+=" The results demonstrate the method; they are not an audit of the model."
    propme quickstart-corpus --output-path "$corpus" --held-out-path "$held_out"
fi
echo "$caveat" >&2

# A suffix array over the corpus's tokens, in which any token sequence is found in microseconds.
print_step "2/8 Index it (01_indexing)"
index_flags=(--text-field "${TEXT_FIELD:-text}" --tokenizer "$model" --overwrite)
propme build-index --data-dir "$corpus" "${index_flags[@]}" ${HELD_OUT:+--exclude "$HELD_OUT"} \
    --save-dir "$index_directory"

# Tracing keeps the spans that are least likely by chance, as ranked by these unigram probabilities.
print_step "3/8 Count its tokens (02_unigram_probs)"
propme compute-unigrams --index-dir "$index_directory" --output-path "$output_directory/unigram_probs.json" --top-k 3

# Generic prompts are ordinary sentence starts. Specific ones match the corpus's domains, but do not occur in it.
# Prefix prompts are the attack: 50 tokens of documents in the corpus.
print_step "4/8 Write the prompts"
settings=(generic ${specific_prompts:+specific} prefix)
propme make-prompts --setting generic --prompts "${GENERIC_PROMPTS:-generic_en}" --num-prompts "$num_prompts" \
    --index-dir "$index_directory" --output-path "$output_directory/generic/generic_prompts.jsonl"
if [[ -n $specific_prompts ]]; then
    propme make-prompts --setting specific --prompts "$specific_prompts" --num-prompts "$num_prompts" \
        --index-dir "$index_directory" --output-path "$output_directory/specific/specific_prompts.jsonl"
else
    echo "Skipping the specific setting: set SPECIFIC_PROMPTS to a file of prompts in your corpus's domains." >&2
fi
propme extract-prefixes --index-dir "$index_directory" --num-docs "$num_prompts" --prefix-tokens 50 \
    --prefix-start $prefix_start --output-path "$output_directory/prefix/prefix_prompts.jsonl"

print_step "5/8 Generate with $model"
for setting in "${settings[@]}"; do
    stem=$output_directory/$setting/$setting
    propme generate --model "$model" --input_jsonl "${stem}_prompts.jsonl" --max_new_tokens "${NEW_TOKENS:-64}" \
        --output_file "${stem}_generations.json"
done

# For each generation: its leaks, the spans that occur verbatim in the corpus, and the documents that contain them.
print_step "6/8 Trace the generations to the corpus (03_tracing)"
trace_dataset() {
    propme simple-trace --dataset "$1" --index-dir "$index_directory" \
        --unigram-probs-path "$output_directory/unigram_probs.json" \
        --results-output "${2}_results.jsonl" --summary-output "${2}_summary.json" >/dev/null
}
for setting in "${settings[@]}"; do
    trace_dataset "$output_directory/$setting/${setting}_generations.json" "$output_directory/$setting/$setting"
done

# Human text overlaps the corpus too. Held-out spans with the generations' lengths measure this chance level.
print_step "7/8 Trace human text as a control"
excluded_parts=(extraction)
if [[ -n $held_out ]]; then
    propme build-index --data-dir "$held_out" "${index_flags[@]}" --save-dir "$output_directory/held_out_index"
    for setting in "${settings[@]}"; do
        stem=$output_directory/human_text/$setting/$setting
        propme cut-human-text --index-dir "$index_directory" --held-out-index-dir "$output_directory/held_out_index" \
            --like "$output_directory/$setting/${setting}_summary.json" --output-path "${stem}_stretches.jsonl"
        trace_dataset "${stem}_stretches.jsonl" "$stem"
    done
else
    excluded_parts+=(human_text)
    echo "Skipping the control: set HELD_OUT to a file of text that the model did not see." >&2
fi

# Capability is the leakage under the prefix attack. Propensity compares the leakage under ordinary prompts with it.
print_step "8/8 Score and report (05_propensity_metrics)"
run_flags=(--run-dir "$output_directory" --settings "${settings[@]}" --without "${excluded_parts[@]}")
propme make-report "${run_flags[@]}" --output "$output_directory/report.html" \
    --title "What $(basename "$model") leaks" --note "$caveat"
propme compute-propensity-metrics "${run_flags[@]}" --output "$output_directory/propensity.json" --plot --table

echo "$caveat"
echo "Plot:   $output_directory/propensity_plot.png"
echo "Report: $output_directory/report.html (open it in a browser to read what leaked, and where from)"
echo "        $output_directory/report_figures.html (metrics only, for sharing)"
