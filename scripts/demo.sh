#!/usr/bin/env bash
# Installs what is missing, builds build/nibble, and has a small model answer and choose on the 4-bit
# kernels.
# Usage: scripts/demo.sh [MODEL]
set -euo pipefail
model=${1:-HuggingFaceTB/SmolLM2-135M-Instruct}
[ ! -e "$model" ] || model=$(realpath "$model")
source "$(dirname "$0")/setup.sh"
build build release

show() {
    printf '\n$ build/nibble'
    for word in "$@"; do
        case $word in *' '*) printf " '%s'" "$word" ;; *) printf ' %s' "$word" ;; esac
    done
    printf '\n'
    build/nibble "$@"
}

show run "$model" --type compact 'What is the capital of France?' -n 64
show run "$model" --type compact 'Write a Python function that adds two numbers. Give only the code.' -n 96
show choose "$model" --type compact 'What is the capital of France?' Paris 'The Hague' Rome
show choose "$model" --type compact --raw 'The capital of Japan is' ' Tokyo' ' Paris' ' New York' ' a banana'
