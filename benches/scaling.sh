#!/usr/bin/env bash
# Counts the instructions of a warm allocation or free. It fails if they are over 130 on a trace of one
# stream or 155 on that of four, or if 1,000,000 live blocks take over 1.2 times as many as 1,000.
# Needs valgrind.
#
# Usage: benches/scaling.sh [path of a release build of cupool-bench]
set -euo pipefail
traces=$(cd "$(dirname "$0")" && pwd)/traces
if (($# == 0)); then
    cd "$(dirname "$0")/.."
    cargo build --release -p cupool-bench
fi
bench=${1:-${CARGO_TARGET_DIR:-target}/release/cupool-bench}
profile=$(mktemp)
trap 'rm -f "$profile"' EXIT

# Prints the instructions for each of the operations that a command says it has done.
count() {
    local operations
    operations=$(valgrind -q --tool=callgrind --callgrind-out-file="$profile" \
        --toggle-collect='cupool_bench::scaling::counted*' "$bench" "$@") || return
    awk -v operations="$operations" '$1 == "totals:" {
        if ($2 < operations) { print "callgrind counted nothing" >"/dev/stderr"; exit 1 }
        printf "%.1f\n", $2 / operations
    }' "$profile"
}

status=0
for trace in "$traces"/*.csv.gz; do
    each=$(count counted "$trace")
    echo "instructions per operation: $each on $(basename "$trace" .csv.gz)"
    # Streams that take turns miss at each turn, to hand their memory on.
    [[ $trace == *four-streams* ]] && most=155 || most=130
    awk "BEGIN { exit $each > $most }" || status=1
done
few=$(count scaling 1000 200000)
many=$(count scaling 1000000 200000)
echo "instructions per operation: $few with 1,000 live blocks, $many with 1,000,000"
awk "BEGIN { exit $many > 1.2 * $few }" || status=1
exit $status
