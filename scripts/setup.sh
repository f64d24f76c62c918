# Sourced by the other scripts: moves to the root of the checkout, and installs what a build needs.
# shellcheck shell=bash
cd "$(dirname "${BASH_SOURCE[0]}")/.." || exit 1

# Installs those of the Debian packages named that are missing.
need_packages() {
    local package missing=() as_root=()
    if ! command -v apt-get >/dev/null; then
        echo "No apt-get here; going on as if these were installed: $*" >&2
        return
    fi
    for package in "$@"; do
        dpkg-query -W -f '${db:Status-Status}\n' "$package" 2>/dev/null | grep -qx installed || missing+=("$package")
    done
    [ ${#missing[@]} -gt 0 ] || return 0
    echo "Installing ${missing[*]}" >&2
    if [ "$(id -u)" != 0 ]; then
        command -v sudo >/dev/null || { echo "That needs root or sudo." >&2; return 1; }
        as_root=(sudo)
    fi
    # One broken source fails the update, though the packages may still be had.
    "${as_root[@]}" apt-get update -qq >&2 || true
    "${as_root[@]}" env DEBIAN_FRONTEND=noninteractive apt-get install -y -qq --no-install-recommends \
        -o DPkg::Lock::Timeout=300 "${missing[@]}" >&2
}

# Builds a CMake preset; further arguments go to CMake.
build() {
    local folder=$1 preset=$2
    shift 2
    cmake --preset "$preset" --log-level=WARNING "$@" >/dev/null
    cmake --build "$folder" >&2
}

# Activates .venv, or the environment that NIBBLE_VENV names.
use_python() {
    local venv=${NIBBLE_VENV:-.venv}
    [ -x "$venv/bin/pip" ] || python3 -m venv "$venv"
    PATH=$(cd "$venv/bin" && pwd):$PATH
}

# The same, with a requirements file installed.
need_python() {
    use_python
    python -m pip install --quiet -r "$1"
}

# Runs the Python tests, a file at a time on each of up to four cores. Arguments go to pytest.
run_pytest() {
    OMP_NUM_THREADS=1 python -m pytest -q -n logical --maxprocesses 4 --dist loadfile "$@"
}

# Makes the folder $scratch, which goes when the script ends.
make_scratch() {
    scratch=$(mktemp -d)
    trap 'rm -rf "$scratch"' EXIT
}

need_packages ca-certificates gcc g++ libc6-dev cmake ninja-build pkg-config libpcre2-dev \
    libutf8proc-dev libedit-dev libcsv-dev libmicrohttpd-dev libgnutls28-dev
need_packages python3 python3-venv # for get-wgpu.sh and need_python
scripts/get-wgpu.sh || echo "Going on without WebGPU." >&2
pkg-config --exists libcurl || need_packages libcurl4-openssl-dev # any of its three flavours will do
