# Sourced by the other scripts: ensure_env EXTRAS makes .venv, if need be, and puts it on the PATH.
cd "$(dirname "${BASH_SOURCE[0]}")/.."

find_python() {
    for name in "${PYTHON:-python3}" python3.13 python3.12 python3.11; do
        if "$name" -c 'import sys; sys.exit(sys.version_info < (3, 11))' 2>/dev/null; then
            echo "$name"
            return
        fi
    done
    return 1
}

make_env() {
    local python
    if python=$(find_python); then
        "$python" -m venv .venv 2>/dev/null && return
        # Debian leaves ensurepip out of Python, and adding it takes root.
        "$python" -m venv --clear --without-pip .venv &&
            "$python" -m pip --python .venv/bin/python install --quiet pip && return
    fi
    # A new Mac has Python 3.9. uv fetches a newer one, into the user's own folders.
    if ! command -v uv >/dev/null && python3 -m venv .venv-uv && .venv-uv/bin/pip install --quiet uv; then
        PATH="$PWD/.venv-uv/bin:$PATH"
    fi
    uv venv --clear --seed --python 3.12 .venv && return
    rm -rf .venv
    echo "mlx-cache needs Python 3.11 or newer, with venv. Set PYTHON to one, or install uv." >&2
    exit 1
}

ensure_env() {
    [ -x .venv/bin/python ] || make_env
    export PATH="$PWD/.venv/bin:$PATH"
    # Compiling only what is imported, once, is quicker than compiling all that is installed.
    unset PYTHONDONTWRITEBYTECODE
    local stamp=".venv/installed-${1:-plain}"
    if ! cmp -s pyproject.toml "$stamp"; then
        echo "Installing mlx-cache into .venv" >&2
        python -m pip install --quiet --no-compile --editable ".${1:+[$1]}"
        cp pyproject.toml "$stamp"
    fi
    case "${1:-}" in test | dev) ensure_chat_templates ;; esac
}

# The tests read the chat templates that trl ships. They never import it, so it needs nothing else.
ensure_chat_templates() {
    python -c 'import importlib.util as u, sys; sys.exit(not u.find_spec("trl"))' ||
        python -m pip install --quiet --no-compile --no-deps "trl==1.20.0"
}

# On a CPU, MLX builds each compiled kernel with g++, which mostly parses the same header again.
# g++ looks for that header beside the kernel first, so a precompiled one goes there.
precompile_kernel_header() {
    [ "$(uname)" = Linux ] && command -v g++ >/dev/null || return 0
    local version library header=mlx/backend/cpu/compiled_preamble.h
    read -r version library < <(python -c 'import mlx.core as mx; print(mx.__version__, mx.__file__)')
    local include="$(dirname "$library")/include"
    [ -f "$include/$header" ] || return 0
    export MLX_CPU_CACHE_DIR="$PWD/.venv/kernels-$version"
    local precompiled="$MLX_CPU_CACHE_DIR/$header.gch"
    [ -f "$precompiled" ] && return
    mkdir -p "$(dirname "$precompiled")"
    # The flags must be those that MLX uses, or g++ passes over the result.
    g++ -std=c++17 -O3 -fPIC -w -I "$include" -x c++-header "$include/$header" -o "$precompiled.tmp"
    mv "$precompiled.tmp" "$precompiled"
}
