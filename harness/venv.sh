#!/bin/sh
# Makes .venv with the given Python version, such as 3.14, unless it is there already. PYTHON names an interpreter.
set -eu
version=$1

has_version() {
    "$1" -c "import sys; sys.exit('%d.%d' % sys.version_info[:2] != '$version')" 2> /dev/null
}

if [ -x .venv/bin/pip ] && has_version .venv/bin/python; then
    exit
fi

python=${PYTHON:-python$version}
if ! has_version "$python"; then
    if [ -n "${PYTHON:-}" ]; then
        echo "PYTHON=$PYTHON is not Python $version. Name one that is, or leave PYTHON out." >&2
        exit 1
    fi
    echo "There is no $python on the PATH, so uv will find or download it..."
    tools=$PWD/.build/uv
    # From outside the checkout, where a version manager would refuse to start a Python that it lacks.
    (cd / && python3 -m venv --clear "$tools")
    "$tools/bin/pip" install --quiet uv
    export UV_PYTHON_INSTALL_DIR="$PWD/.build/python"
    python=$("$tools/bin/uv" python find --system "$version" 2> /dev/null) || {
        "$tools/bin/uv" python install --no-bin "$version" || {
            echo "Install Python $version, or run make with PYTHON=/path/to/python$version." >&2
            exit 1
        }
        python=$("$tools/bin/uv" python find --system "$version")
    }
fi
"$python" -m venv --clear .venv
