#!/usr/bin/env bash
# Builds the GPU tests, the examples, the cupool command, the benchmarks and their peers into a
# folder that runs on an x86-64 Linux machine with a GPU and no Rust: DIR/run [SECTION...].
#
# Usage: scripts/bundle.sh [--bench-only] DIR
#   --bench-only  leave out the tests and the examples
#   TORCH_SITE    a site-packages folder with PyTorch for CUDA 13, to build its contestant here.
#                 Otherwise DIR/run builds it against the PyTorch of the machine with the GPU.
# Needs cargo, g++ 12, binutils, jq and pip.
set -euo pipefail

bench_only=false
if [[ ${1:-} == --bench-only ]]; then
    bench_only=true
    shift
fi
if (($# != 1)) || [[ $1 == -* ]]; then
    sed -n '2,/^set/s/^# \?//p' "$0" >&2
    exit 2
fi
bundle=$(realpath -m "$1")
if [[ -n $(ls -A "$bundle" 2>/dev/null) && ! -f $bundle/peers/replay.hpp ]]; then
    echo "bundle.sh: $bundle holds something other than a bundle" >&2
    exit 2
fi
cd "$(dirname "$0")/.."
metadata=$(cargo metadata --format-version 1 --no-deps)
target=$(jq -r .target_directory <<<"$metadata")
site=$target/peer-packages
cuda=$site/nvidia/cu13

# Prints cargo's options for the test programs that have ignored tests, to spare compiling the rest.
gpu_test_options() {
    local kind name source module sources
    jq -r '.packages[] | select(.name != "cupool-candle") | .targets[] | select(.test)
        | [.kind[0], .name, .src_path] | @tsv' <<<"$metadata" |
        while IFS=$'\t' read -r kind name source; do
            sources=("$source")
            while read -r module; do
                sources+=("${source%/*}/$module"{,.rs})
            done < <(sed -n 's/^\(pub \)\?mod \(.*\);$/\2/p' "$source")
            grep -rqs '^ *#\[ignore' "${sources[@]}" || continue
            if [[ $kind == test ]]; then echo "--test=$name"; else echo --tests; fi
        done
}

# cupool-candle's tests need a linked driver, and candle/check builds those.
targets=(--lib --bins)
$bench_only || mapfile -t -O 2 targets < <(echo --examples && gpu_test_options | sort -u)
artifacts=$(cargo build --release --workspace --exclude cupool-candle --exclude cuda-stand-in \
    "${targets[@]}" --message-format json-render-diagnostics |
    jq -r 'select(.executable) | [
        if .profile.test then "tests" elif .target.kind == ["example"] then "examples" else "bin" end,
        .executable] | @tsv')

if [[ ! -f $site/complete ]]; then
    python3 -m pip install --quiet --no-deps --upgrade --target "$site" \
        'librmm-cu13==26.10.*' 'rapids-logger==0.3.*' 'nvidia-cuda-runtime==13.0.*' 'nvidia-cuda-crt==13.0.*'
    touch "$site/complete"
fi

rm -rf "${bundle:?}"/{bin,lib,tests,examples,peers,traces}
mkdir -p "$bundle"/{bin,lib,tests,examples,traces}
cp -R benches/peers "$bundle"
cp benches/traces/*.csv.gz "$bundle/traces"
cp scripts/run-bundle.sh "$bundle/run"
while IFS=$'\t' read -r folder program; do
    if [[ $folder != tests || $("$program" --list --ignored) == *": test"* ]]; then
        strip -o "$bundle/$folder/${program##*/}" "$program"
    fi
done <<<"$artifacts"

# The bundle is usable without a contestant, so one that fails does not stop the others.
status=0
benches/peers/build.sh rmm "$site" "$cuda" "$bundle" || status=1
benches/peers/build.sh capi "$target/release" "$cuda" "$bundle" || status=1
if [[ -n ${TORCH_SITE:-} ]]; then
    benches/peers/build.sh torch "$TORCH_SITE" "$cuda" "$bundle" || status=1
fi
du -sh "$bundle"
exit $status
