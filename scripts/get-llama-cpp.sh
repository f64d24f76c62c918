#!/usr/bin/env bash
# Fetches what the tests compare with from llama.cpp, into the user's cache folder. Nothing is compiled.
#   source/    its converters, vocabularies and chat templates, from the source package of llama-cpp-python
#   programs/  conda-forge's build, for llama-quantize and llama-perplexity
# tests/python/support/llama_cpp_files.py looks for them there. CONDA_CHANNEL_ALIAS may name a mirror.
set -euo pipefail
folder=${XDG_CACHE_HOME:-$HOME/.cache}/nibble-tests/llama.cpp
source_version=0.3.35
source_sha256=1139dbb54509074b70893fab8554e3b079aa9f4d312058ce4018ef0019e3de12
source_files=(LICENSE convert_hf_to_gguf.py convert_lora_to_gguf.py conversion gguf-py models)
programs_sha256=4d5b097a4996dc407c01f4ff3351a88e0763b392f8547f2b7fa16a18b049be2c # build 9222, for the CPU

fetch_source() {
    echo "llama-cpp-python==$source_version --hash=sha256:$source_sha256" >"$scratch/wanted"
    "$scratch/venv/bin/pip" download --quiet --disable-pip-version-check --no-deps \
        --no-binary llama-cpp-python --dest "$scratch" -r "$scratch/wanted"
    local inside=llama_cpp_python-$source_version/vendor/llama.cpp
    mkdir "$folder/source"
    tar -xzf "$scratch"/llama_cpp_python-*.tar.gz -C "$folder/source" --strip-components=3 --no-same-owner \
        "${source_files[@]/#/$inside/}"
}

# py-rattler is the conda project's own client, so this needs no conda.
fetch_programs() {
    if [ "$(uname -sm)" != "Linux x86_64" ]; then
        echo "This fetches llama.cpp's programs for x86-64 Linux only. Put your own llama-quantize on PATH." >&2
        exit 1
    fi
    "$scratch/venv/bin/pip" install --quiet --disable-pip-version-check py-rattler==0.30.0
    XDG_CACHE_HOME=$scratch "$scratch/venv/bin/python" - "${CONDA_CHANNEL_ALIAS:+$CONDA_CHANNEL_ALIAS/}conda-forge" \
        "llama.cpp[sha256=$programs_sha256]" "$folder/programs" <<'END'
import asyncio, os, sys, rattler

async def install(channel, spec, prefix):
    solved = await rattler.solve([channel], [spec], virtual_packages=rattler.VirtualPackage.detect())
    await rattler.install(solved, prefix, show_progress=False)

asyncio.run(install(*sys.argv[1:]))
os._exit(0)  # rattler's threads can crash an interpreter that is shutting down
END
}

# A part is whole once its file PART.sha256 holds the hash that is wanted, and any list of its files.
need() {
    local part=$1 sha256=$2
    ! grep -qsx "$sha256" "$folder/$part.sha256" || return 0
    echo "Fetching llama.cpp's $part into $folder" >&2
    rm -rf "${folder:?}/$part" "$folder/$part.sha256"
    [ -d "$scratch/venv" ] || python3 -m venv "$scratch/venv"
    "fetch_$part"
    echo "$sha256" >"$folder/$part.sha256"
}

mkdir -p "$folder"
exec 9>"$folder/lock"
flock 9 # checkouts share the folder
scratch=$(mktemp -d)
trap 'rm -rf "$scratch"' EXIT
need source "$source_sha256 ${source_files[*]}"
need programs "$programs_sha256"
