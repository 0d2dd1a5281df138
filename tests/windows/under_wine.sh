#!/usr/bin/env bash
# Installs a win_amd64 wheel in a Windows Python under Wine, and runs this folder's tests there.
# Usage: under_wine.sh WHEEL FOLDER [PYTEST OPTIONS]. The folder keeps Python and Wine's files.
# WINDOWS_LLAMA may name what build_llama.sh has built.
set -euo pipefail
wheel=$1 work=$2 here=$(dirname "$0")
shift 2
for tool in wine micromamba; do
    command -v $tool >/dev/null || { echo "This needs $tool on PATH." >&2; exit 1; }
done

# Wine's own C runtime lacks functions that NumPy calls.
export WINEPREFIX=$work/wine WINEDEBUG=-all WINEDLLOVERRIDES='ucrtbase=n,b;mscoree,mshtml,winedbg.exe='
unset PYTHONDONTWRITEBYTECODE  # the tests start Python many times
scratch=$(mktemp -d)
trap 'wineserver -k || true; rm -rf "$scratch"' EXIT

if [ ! -e "$work/ready" ]; then
    rm -rf "$work/python" "$WINEPREFIX"
    micromamba create --quiet --yes --platform win-64 --channel conda-forge --prefix "$work/python" python=3.12.14
    rm -rf "$work/python/lib" "$work/python/DLLs/_wmi.pyd"  # a twin of Lib, and a module that Wine cannot serve
    wine winecfg -v win10 </dev/null >/dev/null 2>&1
    wineserver -w
    touch "$work/ready"
fi
mkdir -p "$WINEPREFIX"
wineserver -p  # or each program would start Wine's services, which then hold its output open
wine wineboot </dev/null >/dev/null 2>&1

# Python there takes pipes for its streams, but not files.
windows_python() { wine "$work/python/python.exe" -P "$@" </dev/null 2>&1 | cat; }

# pip here chooses by this system's markers, so what Windows alone needs is named. Wine is known to run this NumPy.
packages=("${wheel}[cpu]" colorama numpy==2.4.6 pytest libggml-python==0.20.2.post1 diskcache jinja2)
if [ pyproject.toml -nt "$work/installed" ] || [ "$0" -nt "$work/installed" ]; then
    .venv/bin/python -m pip install --quiet --disable-pip-version-check --no-compile --upgrade \
        --platform win_amd64 --python-version 3.12 --only-binary :all: \
        --target "$work/python/Lib/site-packages" "${packages[@]}"
    touch "$work/installed"
fi
pip=$(cd "$work/python" && echo Lib/ensurepip/_bundled/pip-*.whl)
windows_python "Z:$work/python/$pip/pip" install --quiet --no-index --no-deps --force-reinstall \
    --no-warn-script-location --disable-pip-version-check "$wheel"

for device in cpu htp; do
    GGML_NPU_DEVICE=$device GGML_NPU_BUNDLING=simulator GGML_NPU_CACHE=$scratch/$device \
        .venv/bin/python "$here/host.py" >/dev/null
done
if [ -n "${WINDOWS_LLAMA:-}" ]; then
    PYTHONPATH=$here/.. .venv/bin/python -c "from support.models import Tiny; Tiny(layers=1).write('$scratch/tiny.gguf')"
    export WINDOWS_LLAMA=Z:$WINDOWS_LLAMA TINY_MODEL=Z:$scratch/tiny.gguf
fi
# With the wheel's options, and outside the checkout, zig does not build its C library a second time.
cp "$here/start_device.c" "$scratch"
env -C "$scratch" "$PWD/.venv/bin/python" -m ziglang cc -target x86_64-windows-gnu -O3 -DNDEBUG -s -shared \
    -DFASTRPC start_device.c -o libcdsprpc.dll
STANDIN_DRIVER=Z:$scratch LINUX_BUNDLES=Z:$scratch windows_python -m pytest "$here" "$@"
