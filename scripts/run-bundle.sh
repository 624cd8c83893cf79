#!/usr/bin/env bash
# Runs a bundle made by scripts/bundle.sh. Every program has a time limit, and the run goes on
# after a failure. The exit status is 1 if anything failed.
#
# Usage: run [--results DIR] [--limit SECONDS] [--filter TEXT] [SECTION...]
#   --results  where the logs and summary.txt go (default: results)
#   --limit    the time limit of each program (default: 60); soak and decode get 90 more
#   --filter   only the tests and examples whose names contain TEXT
# Sections, by default all but quick:
#   tests     the GPU tests
#   examples  the short examples
#   decode    the decode server, beside its control
#   replay    `cupool replay --verify` on each trace, at 1.03 times its peak live bytes
#   soak      the long GPU tests
#   bench     cupool beside its peers
#   serving   swapping a slab's blocks, and sleep and wake, beside the driver's calls
#   switch    pinning, and two models that take turns, beside one plain copy
#   family    memory passing between children, and a slab that resizes
#   quick     cupool alone: warm passes, tails, footprints, budgets, threads and the slab
set -uo pipefail
shopt -s nullglob
bundle=$(dirname "$(realpath "$0")")
bench=$bundle/bin/cupool-bench
results=results limit=60 filter='' sections=() failures=0

usage() {
    sed -n '2,/^set/s/^# \?//p' "$0" >&2
    exit 2
}
while (($#)); do
    case $1 in
    --results | --limit | --filter)
        (($# >= 2)) || usage
        declare "${1#--}=$2"
        shift
        ;;
    tests | examples | decode | replay | soak | bench | serving | switch | family | quick) sections+=("$1") ;;
    *) usage ;;
    esac
    shift
done
[[ $limit =~ ^[1-9][0-9]*$ ]] || usage
((${#sections[@]})) || sections=(tests examples decode replay soak bench serving switch family)
mkdir -p "$results" || exit 2
rows=$results/rows.tsv summary=$results/summary.txt
: >"$rows"
: >"$summary"
scratch=$(mktemp -d) || exit 2
trap 'rm -rf "$scratch"' EXIT
output=$scratch/output

# step NAME COMMAND...: runs a program within the limit, logs it, and adds its fate to the summary.
# Its standard output is appended to $stdout, if that is set.
step() {
    local name=$1 start=${EPOCHREALTIME/[.,]/} status=0 verdict=ok
    shift
    : >"$output"
    timeout --kill-after 5 "$limit" "$@" </dev/null >>"${stdout:-$output}" 2>>"$output" || status=$?
    ((status == 0)) || verdict="FAILED ($status)" failures=$((failures + 1))
    ((status != 124)) || verdict="TIMED OUT"
    { echo "=== $name: $verdict"; cat "$output"; } >>"$log"
    local tenths=$(((${EPOCHREALTIME/[.,]/} - start) / 100000))
    {
        echo "$verdict $name $((tenths / 10)).$((tenths % 10))s" \
            "$(grep -aoE '[0-9]+ passed; [0-9]+ failed' "$output" | tail -1)"
        if ((status != 0)); then
            { grep -aE -A1 'panicked at|^[Ee]rror' "$output" || tail -2 "$output"; } | grep -vx -- -- | head -4 | cut -c1-200
        fi
    } >>"$summary"
}

# run_tests SELECT: runs the ignored tests that match the filter and that `grep SELECT` keeps. Each
# module gets a process, since one illegal address fails every later CUDA call of a process.
run_tests() {
    local program all module names
    for program in "$bundle"/tests/*; do
        all=$("$program" --list --ignored "$filter" | sed -n 's/: test$//p' | grep "$@") || continue
        # Put each test's module before its name. The suite's inner `gpu` modules count as their parents.
        all=$(sed -E 's/^(.+)::[^:]+$/\1 &/; s/::gpu / /; / /!s/^/. /' <<<"$all")
        for module in $(cut -d' ' -f1 <<<"$all" | sort -u); do
            mapfile -t names < <(awk -v module="$module" '$1 == module { print $2 }' <<<"$all")
            step "$section $(basename "${program%-*}") ${module#.}" \
                "$program" --ignored --test-threads=1 --nocapture --exact "${names[@]}"
        done
    done
}

section_tests() { run_tests -v gpu_soak; }

section_soak() { limit=$((limit + 90)) run_tests gpu_soak; }

section_examples() {
    local program
    for program in "$bundle"/examples/*"$filter"*; do
        [[ $program == */decode_server ]] || step "example ${program##*/}" "$program"
    done
}

section_decode() { limit=$((limit + 90)) stdout=$summary step decode "$bundle/examples/decode_server"; }

section_replay() {
    local trace peak
    for trace in "$bundle"/traces/*.csv.gz; do
        peak=$("$bundle/bin/cupool" replay "$trace" --memory simulated --json |
            sed -n 's/.*"peak_live_bytes": *\([0-9]*\).*/\1/p')
        step "replay $(basename "$trace" .csv.gz)" "$bundle/bin/cupool" replay "$trace" \
            --memory device --budget $((${peak:-0} * 103 / 100)) --verify --json
    done
}

section_quick() { stdout=$rows step "quick" "$bench" cupool "$bundle/traces" traces footprint budget threads ceilings costs slab; }

section_serving() { stdout=$rows step serving "$bench" serving; }

section_switch() {
    stdout=$rows step pinning "$bench" pinning
    limit=$((limit + 60)) stdout=$rows step switch "$bench" switch
}

section_family() { stdout=$rows step family "$bench" family; }

build_torch() {
    local site cuda=${CUDA_HOME:-/usr/local/cuda}
    site=$(python3 -c 'import importlib.util as u; print(u.find_spec("torch").submodule_search_locations[0])') &&
        timeout 120 "$bundle/peers/build.sh" torch "${site%/*}" "$cuda" "$bundle"
}

# compete NAME MEASURES COMMAND...: runs a contestant, with a process for each measure.
# An argument of @ stands for the folder of its input.
compete() {
    local name=$1 measure
    local -a measures
    read -ra measures <<<"$2"
    shift 2
    for measure in "${measures[@]}"; do
        case $measure in
        fresh*) input=fresh ;;
        loads) input=loads ;;
        *) input=repeated ;;
        esac
        step "bench $name $measure" "${@/#@/$scratch/events/$input}" "$measure"
    done
}

# everyone MEASURES [EXTRA]: runs each contestant in turn. With EXTRA, each also runs the measures that are its own.
everyone() {
    compete cupool "$1 ${2:+legacy ceilings costs stalls slab foreign budget fresh-budget}" "$bench" cupool "$bundle/traces"
    compete rmm "$1 ${2:+legacy}" "$bundle/bin/peer-rmm" rmm @
    compete cupool-c "$1 ${2:+legacy}" "$bundle/bin/peer-capi" cupool-c @
    compete torch "$1" env PYTORCH_CUDA_ALLOC_CONF=expandable_segments:False "$bundle/bin/peer-torch" torch @
    compete torch-expandable "$1 ${2:+budget fresh-budget}" env PYTORCH_CUDA_ALLOC_CONF=expandable_segments:True \
        "$bundle/bin/peer-torch" torch-expandable @
    compete driver "$1" "$bench" driver "$bundle/traces"
}

section_bench() {
    local stdout input round
    # Nothing is timed while the compiler runs.
    wait
    [[ -x $bundle/bin/peer-torch ]] || tail -20 "$scratch/torch.log" >>"$log"
    "$bench" prepare "$bundle/traces" "$scratch/events" 2>>"$log"
    stdout=$rows
    everyone 'traces threads footprint fresh loads' extra
    # A machine's speed drifts, so the warm figures are medians of short rounds in which the contestants take turns.
    for ((round = 0; round < 4; round++)); do everyone warm; done
}

if [[ " ${sections[*]} " == *" bench "* && ! -x $bundle/bin/peer-torch ]]; then
    build_torch >"$scratch/torch.log" 2>&1 &
fi
{
    nvidia-smi --query-gpu=name,driver_version --format=csv,noheader
    LC_ALL=C lscpu | grep -E '^(CPU\(s\)|Model name|Model|Thread\(s\) per core):' | tr -s ' ' | paste -sd,
    uname -sr
} >>"$summary" 2>&1
for section in "${sections[@]}"; do
    log=$results/$section.log
    : >"$log"
    echo "running $section"
    "section_$section"
done
"$bench" report "$rows" >>"$summary" 2>&1 || failures=$((failures + 1))
echo "$failures failed, in ${SECONDS}s. The logs are in $results." >>"$summary"
cat "$summary"
((failures == 0))
