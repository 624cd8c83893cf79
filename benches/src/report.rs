//! Result rows, and the tables made from them.

use std::fmt::Write;

use crate::Result;

/// Prints one result, as a line that [`Results::parse`] reads.
pub fn row(measure: &str, contestant: &str, column: &str, value: f64) {
    println!("{measure}\t{contestant}\t{column}\t{value}");
}

/// Each table's measure, title, and factor from the rows' unit to the title's.
const TRACE_TABLES: [(&str, &str, f64); 19] = [
    ("warm", "warm, ns/op", 1.0),
    ("legacy", "legacy stream, ns/op", 1.0),
    ("warm-p999", "warm p99.9, ns", 1.0),
    ("warm-max", "warm max, us", 1e-3),
    ("busy-p999", "GPU busy p99.9, ns", 1.0),
    ("busy-max", "GPU busy max, us", 1e-3),
    ("foreign-p999", "foreign drop p99.9, ns", 1.0),
    ("foreign-max", "foreign drop max, us", 1e-3),
    ("cold-p999", "cold p99.9, us", 1e-3),
    ("cold-max", "cold max, ms", 1e-6),
    ("footprint", "reserved / live", 1.0),
    ("footprint-busy", "the same, GPU late", 1.0),
    ("fresh-footprint", "the same, fresh", 1.0),
    ("fresh", "fresh, ns/op", 1.0),
    ("fresh-budget", "fresh in budget, ns/op", 1.0),
    ("budget-torch", "PyTorch's budget, ms", 1.0),
    ("budget-torch-warm", "the same, warm, ns/op", 1.0),
    ("budget-tight", "1.03x budget, ms", 1.0),
    ("budget-tight-warm", "the same, warm, ns/op", 1.0),
];

/// The tables whose columns are not traces, and have no mean.
const OTHER_TABLES: [(&str, &str); 19] = [
    ("load-cold", "loads, cold pass, ms"),
    ("load-max", "loads, worst call, ms"),
    ("load-warm", "loads, warm, ns/op"),
    ("load-footprint", "loads, reserved / live"),
    ("threads", "threads, Mop/s"),
    ("slab", "slab threads, Mop/s"),
    ("cost", "cost, ns"),
    ("stall", "miss beside growth, us"),
    ("swap", "swap, GB/s"),
    ("sleep", "8 GiB, ms"),
    ("handover", "1 GiB to a sibling, us"),
    ("resize", "a slab by 1 GiB, ms"),
    ("bystander", "another thread, p99 in us"),
    ("children", "children"),
    ("pin", "pinning 4 GiB, GB/s"),
    ("pin-stall", "its stall, ms per GiB"),
    ("pin-fork", "a fork, ms"),
    ("first-sleep", "8 GiB with nothing pinned, ms"),
    ("switch", "a switch and a pass, ms"),
];

/// A measure, a contestant, a peer, and the least ratio of the peer's time to the contestant's.
const SPEED_TARGETS: [(&str, &str, &str, f64); 5] = [
    ("warm", "cupool", "rmm", 10.0),
    ("warm", "cupool", "torch-expandable", 7.0),
    ("warm", "cupool", "driver", 20.0),
    ("warm", "cupool-c", "rmm", 6.0),
    ("budget-torch", "cupool", "torch-expandable", 0.67),
];

struct Row<'a> {
    measure: &'a str,
    contestant: &'a str,
    column: &'a str,
    value: f64,
}

/// The rows of one run.
pub struct Results<'a>(Vec<Row<'a>>);

fn distinct<'a>(names: impl Iterator<Item = &'a str>) -> Vec<&'a str> {
    names.fold(Vec::new(), |mut seen, name| {
        if !seen.contains(&name) {
            seen.push(name);
        }
        seen
    })
}

/// Three significant digits or more, or a dash for a figure that is missing.
fn figure(value: Option<f64>) -> String {
    match value {
        None => "-".into(),
        Some(value) if value < 10.0 => format!("{value:.2}"),
        Some(value) if value < 100.0 => format!("{value:.1}"),
        Some(value) => format!("{value:.0}"),
    }
}

impl<'a> Results<'a> {
    /// Reads lines written by [`row`].
    pub fn parse(text: &'a str) -> Result<Self> {
        let parse = |line: &'a str| {
            let [measure, contestant, column, value] = *line.split('\t').collect::<Vec<_>>() else {
                return None;
            };
            Some(Row { measure, contestant, column, value: value.parse().ok()? })
        };
        let rows = text.lines().enumerate().map(|(index, line)| {
            parse(line).ok_or_else(|| format!("line {}: not a result: {line}", index + 1).into())
        });
        rows.collect::<Result<_>>().map(Self)
    }

    /// The median, if the figure was taken in several rounds.
    fn get(&self, measure: &str, contestant: &str, column: &str) -> Option<f64> {
        let key = (measure, contestant, column);
        let rows = self.0.iter().filter(|r| (r.measure, r.contestant, r.column) == key);
        let mut values: Vec<_> = rows.map(|r| r.value).collect();
        values.sort_by(f64::total_cmp);
        values.get(values.len() / 2).copied()
    }

    fn of(&self, measure: &'a str) -> impl Iterator<Item = &Row<'a>> {
        self.0.iter().filter(move |row| row.measure == measure)
    }

    /// The geometric mean, unless a trace is missing: a mean of the rest would flatter.
    fn mean(&self, measure: &str, contestant: &str, traces: &[&str]) -> Option<f64> {
        let logs = traces.iter().map(|trace| self.get(measure, contestant, trace).map(f64::ln));
        Some((logs.sum::<Option<f64>>()? / traces.len() as f64).exp())
    }

    /// All tables that have rows, then the targets that those rows decide.
    pub fn tables(&self, traces: &[&str]) -> String {
        let mut out = String::new();
        let mut headings: Vec<_> = traces.iter().map(|name| &name[..name.len().min(7)]).collect();
        headings.push("geomean");
        for (measure, title, factor) in TRACE_TABLES {
            self.table(&mut out, measure, title, &headings, |contestant| {
                let cells = traces.iter().map(|trace| self.get(measure, contestant, trace));
                let cells = cells.chain([self.mean(measure, contestant, traces)]);
                cells.map(|cell| cell.map(|value| value * factor)).collect()
            });
        }
        for (measure, title) in OTHER_TABLES {
            let columns = distinct(self.of(measure).map(|row| row.column));
            self.table(&mut out, measure, title, &columns, |contestant| {
                columns.iter().map(|column| self.get(measure, contestant, column)).collect()
            });
        }
        self.targets(&mut out, traces);
        out
    }

    fn table(
        &self,
        out: &mut String,
        measure: &'a str,
        title: &str,
        headings: &[&str],
        cells: impl Fn(&str) -> Vec<Option<f64>>,
    ) {
        let line = |label: &str, cells: Vec<String>| {
            cells.iter().fold(format!("{label:22}"), |line, cell| format!("{line} {cell:>7}"))
                + "\n"
        };
        let contestants = distinct(self.of(measure).map(|row| row.contestant));
        if !contestants.is_empty() {
            *out += &line(title, headings.iter().map(|&heading| heading.into()).collect());
        }
        for name in contestants {
            *out += &line(&format!(" {name}"), cells(name).into_iter().map(figure).collect());
        }
    }

    fn targets(&self, out: &mut String, traces: &[&str]) {
        let mut judge = |what: &str, value: Option<f64>, at_least: bool, target: f64| {
            let Some(value) = value else { return };
            let met = if at_least { value >= target } else { value <= target };
            let verdict = if met { "met   " } else { "MISSED" };
            let sign = if at_least { ">=" } else { "<=" };
            let _ = writeln!(out, "{verdict} {what}: {value:.2} (target {sign} {target})");
        };
        let ratio = |above: Option<f64>, below: Option<f64>| Some(above? / below?);
        for (measure, ours, peer, target) in SPEED_TARGETS {
            let times = ratio(self.mean(measure, peer, traces), self.mean(measure, ours, traces));
            judge(&format!("{measure}, {peer} / {ours}"), times, true, target);
        }
        let tail = |contestant| self.mean("warm-p999", contestant, traces);
        let best = ["rmm", "torch-expandable", "driver"]
            .into_iter()
            .try_fold(f64::INFINITY, |best, peer| Some(best.min(tail(peer)?)));
        judge("warm p99.9, best peer / cupool", ratio(best, tail("cupool")), true, 3.0);
        let threads = |count| self.get("threads", "cupool", count);
        judge("16 threads / 1 thread", ratio(threads("16"), threads("1")), true, 10.0);
        judge("footprint", self.mean("footprint", "cupool", traces), false, 1.15);
        for &four in traces.iter().filter(|trace| trace.starts_with("four")) {
            judge("footprint, four streams", self.get("footprint", "cupool", four), false, 1.35);
            let busy = |contestant| self.get("busy-p999", contestant, four);
            let busy_ratio = ratio(busy("rmm"), busy("cupool"));
            judge("busy p99.9 on four streams, rmm / cupool", busy_ratio, true, 1.0);
            let tail = |contestant| self.get("warm-p999", contestant, four);
            judge(
                "warm p99.9 on four streams, driver / cupool",
                ratio(tail("driver"), tail("cupool")),
                true,
                1.0,
            );
        }
        let warm = |contestant, trace| self.get("budget-torch-warm", contestant, trace);
        // Where PyTorch runs out after its first pass, its time with no budget stands in.
        let theirs =
            |trace| warm("torch-expandable", trace).or(self.get("warm", "torch-expandable", trace));
        let ratios = traces.iter().filter_map(|trace| ratio(theirs(trace), warm("cupool", trace)));
        judge(
            "warm in PyTorch's budget, torch-expandable / cupool, least",
            ratios.reduce(f64::min),
            true,
            1.0,
        );
        judge(
            "buffer on two streams, ns",
            self.get("cost", "buffer on two streams", "each"),
            false,
            600.0,
        );
        judge("miss beside growth, p99, us", self.get("stall", "cupool", "p99"), false, 100.0);
        judge("slab, ns/op", ratio(Some(1e3), self.get("slab", "slab", "1")), false, 20.0);
        let cost = |name| self.get("cost", name, "each");
        judge(
            "a lane's clones in turn / a lane",
            ratio(cost("buffer from a clone"), cost("buffer on one stream")),
            false,
            1.5,
        );
        for side in ["out", "in", "out, busy", "in, busy"] {
            let share =
                ratio(self.get("swap", "cupool", side), self.get("swap", "(one copy)", side));
            judge(&format!("swap {side} / one copy"), share, true, 0.8);
        }
        for pool in ["fixed", "growing"] {
            let bare = format!("({pool}, bare)");
            let ratios = ["sleep", "wake", "discard", "zero"]
                .into_iter()
                .filter_map(|it| ratio(self.get("sleep", pool, it), self.get("sleep", &bare, it)));
            judge(
                &format!("sleep and wake of a {pool} pool / bare calls, most"),
                ratios.reduce(f64::max),
                false,
                1.25,
            );
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const TRACES: [&str; 2] = ["one", "four"];
    const ROWS: &str = "warm\tcupool\tone\t10\nwarm\tcupool\tfour\t40\n\
                        warm\trmm\tone\t100\nwarm\trmm\tfour\t100\nwarm\tdriver\tone\t900\n";

    #[test]
    fn a_target_is_judged_on_geometric_means() {
        let tables = Results::parse(ROWS).unwrap().tables(&TRACES);
        assert!(tables.contains("MISSED warm, rmm / cupool: 5.00 (target >= 10)"), "{tables}");
    }

    #[test]
    fn a_contestant_that_missed_a_trace_has_no_mean_and_no_verdict() {
        let tables = Results::parse(ROWS).unwrap().tables(&TRACES);
        let driver: Vec<_> = tables.lines().filter(|line| line.contains("driver")).collect();
        assert_eq!(driver.len(), 1, "{tables}");
        assert_eq!(driver[0].split_whitespace().collect::<Vec<_>>(), ["driver", "900", "-", "-"]);
    }

    #[test]
    fn a_figure_from_several_rounds_is_their_median() {
        let rows = format!("{ROWS}warm\trmm\tone\t400\nwarm\trmm\tone\t9000\n");
        assert_eq!(Results::parse(&rows).unwrap().get("warm", "rmm", "one"), Some(400.0));
    }

    #[test]
    fn a_broken_row_is_named() {
        let error = Results::parse("warm\tcupool\tone\t10\nwarm\tcupool").err().unwrap();
        assert!(error.to_string().starts_with("line 2"), "{error}");
    }
}
