//! What the command prints: each figure once, as a row of a table or as a field of one object.

use cupool::{Bytes, MIB};
use cupool_cli::fit::{Budget, Capacities, DriverWork, Fit, PASSES};
use cupool_cli::replay::{Report, Settings};
use cupool_cli::trace::Trace;
use serde_json::{Map, Value};

pub struct Output {
    table: String,
    object: Map<String, Value>,
    /// What the footprints are compared with, and its name.
    peak: (u64, &'static str),
    /// What the program has that a replay does not reproduce.
    unlike_replay: Option<&'static str>,
    is_pytorch: bool,
    settings: Settings,
}

/// Text with its control characters escaped, so that a file's name cannot steer the terminal.
pub fn printable(text: &str) -> String {
    let escape = |c: char| if c.is_control() { c.escape_default().to_string() } else { c.into() };
    text.chars().map(escape).collect()
}

impl Output {
    /// Starts with what the recording itself says.
    pub fn new(file: &str, trace: &Trace) -> Self {
        let Trace { peak_live_bytes, peak_needed_bytes, has_history, .. } = *trace;
        let has_graphs = trace.has_graphs();
        let live = if has_history { "peak live" } else { "live" };
        let peak = (peak_needed_bytes, if has_graphs { "peak with graphs" } else { live });
        let (is_pytorch, settings) = (trace.allocator == "PyTorch", Settings::with_budget(None));
        let busy_streams = (trace.streams.len() > 1).then_some("busy streams");
        let unlike_replay = has_graphs.then_some("captures").or(busy_streams);
        let mut output = Self {
            table: String::new(),
            object: Map::new(),
            peak,
            unlike_replay,
            is_pytorch,
            settings,
        };
        output.both("trace", "file", file, printable(file));
        let remark = if has_history { "" } else { ", no history" };
        output.both("events", "events", trace.rows, format!("{}{remark}", trace.rows));
        output.field("has_history", has_history);
        output.both("streams", "streams", trace.streams.len(), trace.streams.len());
        output.field("max_live_blocks", trace.max_live_blocks);
        output.remark(
            "earlier blocks",
            "inherited_blocks",
            trace.inherited as u64,
            "live from the start",
        );
        output.remark("recorded failures", "recorded_failures", trace.failures, "not replayed");
        if let Some(bytes) = trace.needed_for_refusals_bytes().filter(|&it| it > peak_needed_bytes)
        {
            let shown = format!("at least {} in all, which no figure below includes", Bytes(bytes));
            output.both("  they would need", "needed_for_failures_bytes", bytes, shown);
        }
        output.both(live, "peak_live_bytes", peak_live_bytes, Bytes(peak_live_bytes));
        output.field("peak_with_graphs_bytes", peak_needed_bytes);
        if has_graphs {
            let shown = format!("{}, live or held for graphs", Bytes(peak_needed_bytes));
            output.row("peak with graphs", shown);
        }
        if let Some(bytes) = trace.peak_recorded_reserved_bytes() {
            let title = format!("{} reserved", trace.allocator);
            output.footprint(&title, "pytorch_reserved_bytes", bytes, "");
        }
        output
    }

    pub fn settings(&mut self, memory: &str, remark: &str, settings: Settings) {
        let Settings { budget_bytes, threads, passes } = settings;
        self.settings = settings;
        let shown = if remark.is_empty() { memory.into() } else { format!("{memory} ({remark})") };
        self.both("memory", "memory", memory, shown);
        let budget = budget_bytes.map_or("none".into(), |bytes| Bytes(bytes).to_string());
        self.both("budget", "budget_bytes", budget_bytes, budget);
        self.both("threads", "threads", threads, threads);
        self.both("passes", "passes", passes, passes);
    }

    pub fn report(&mut self, report: &Report) {
        let Report { stats, before_last, warm, .. } = *report;
        let tenths = |nanos: f64| (nanos * 10.0).round() / 10.0;
        let (mean, cold) = (tenths(report.ns_per_op), tenths(report.cold_ns_per_op));
        let (p999, timing) = (report.p999.as_nanos() as u64, if warm { "warm" } else { "cold" });
        let copies = if self.settings.threads > 1 { " of all threads" } else { "" };
        self.footprint("peak reserved", "peak_reserved_bytes", stats.peak_reserved_bytes, copies);
        self.both("page moves", "page_moves", stats.page_moves, stats.page_moves);
        self.field("growths", stats.growths);
        self.field("takes", stats.takes);
        let (moves, growths) =
            (stats.page_moves - before_last.page_moves, stats.growths - before_last.growths);
        self.field("last_pass_page_moves", moves);
        self.field("last_pass_growths", growths);
        if self.settings.passes > 1 {
            self.row("last pass", format!("{moves} page moves, {growths} growths"));
        }
        self.field("timing", timing);
        let first = if warm { format!(", {cold:.1} ns cold") } else { String::new() };
        self.both("per operation", "ns_per_op", mean, format!("{mean:.1} ns {timing}{first}"));
        self.field("cold_ns_per_op", cold);
        let shown = format!("{p999} ns {timing}, with a clock read");
        self.both("99.9th percentile", "p999_ns", p999, shown);
    }

    pub fn verified(&mut self, by_patterns: bool) {
        let method = if by_patterns { "addresses and patterns" } else { "addresses" };
        self.both("verified", "verified", true, format!("no overlap, by {method}"));
        self.field("verified_by", method);
    }

    /// The table needs no row for this, since the message follows it on standard error.
    pub fn failure(&mut self, message: &str) {
        self.field("error", message);
    }

    pub fn fit(&mut self, fit: &Fit) {
        self.both("passes", "passes", PASSES, format!("{PASSES} in a row, within each budget"));
        self.growing("smallest budget", "min_budget", fit.smallest);
        self.growing("with no page moves", "no_move_budget", fit.no_moves);
        self.footprint("for a fixed pool", "fixed_budget_bytes", fit.fixed.bytes, "");
        if let Some(cause) = self.unlike_replay {
            self.row("margin", format!("add 1% or more: {cause} can place blocks in another way"));
        }
        let Capacities { blocks, lanes, pages } = fit.capacities;
        self.field("blocks", blocks);
        self.field("lanes", lanes);
        self.field("pages", pages);
        let [least, no_move, fixed] =
            [fit.smallest, fit.no_moves, fit.fixed].map(|it| it.bytes / MIB);
        let builder = [
            "let pool = cupool::Pool::device(&context)".into(),
            format!("    .budget({no_move} * cupool::MIB) // or {least} with page moves, or {fixed} with .fixed()"),
            format!("    .blocks({blocks})"),
            format!("    .lanes({lanes})"),
            format!("    .pages({pages})"),
            "    .build()?;".into(),
        ]
        .join("\n");
        self.table += &format!("\n{builder}\n");
        self.field("builder", builder);
        if self.is_pytorch {
            let python = format!("cupool.torch.install(budget_bytes={no_move} << 20)");
            self.table += &format!("\n{python}  # in PyTorch\n");
            self.field("python", python);
        }
    }

    /// A growing pool's budget, and the driver's work within it.
    fn growing(&mut self, title: &str, name: &str, budget: Budget) {
        let Budget { bytes, cold, warm, last_busy_pass } = budget;
        self.footprint(title, &format!("{name}_bytes"), bytes, "");
        let quiet = format!(", and none after pass {last_busy_pass}");
        let quiet = if warm.calls == 0 { quiet.as_str() } else { "" };
        for (title, prefix, DriverWork { page_moves, calls }, remark) in
            [("  first pass", "", cold, ""), ("  warm pass", "warm_", warm, quiet)]
        {
            self.row(title, format!("{page_moves} page moves, {calls} driver calls{remark}"));
            self.field(&format!("{prefix}page_moves_at_{name}"), page_moves);
            self.field(&format!("{prefix}driver_calls_at_{name}"), calls);
        }
        self.field(&format!("last_busy_pass_at_{name}"), last_busy_pass);
    }

    pub fn render(self, json: bool) -> String {
        if json { format!("{}\n", Value::Object(self.object)) } else { self.table }
    }

    fn field(&mut self, key: &str, value: impl Into<Value>) {
        self.object.insert(key.into(), value.into());
    }

    fn row(&mut self, title: &str, shown: impl std::fmt::Display) {
        self.table += &format!("{title:<20}{shown}\n");
    }

    fn both(
        &mut self,
        title: &str,
        key: &str,
        value: impl Into<Value>,
        shown: impl std::fmt::Display,
    ) {
        self.row(title, shown);
        self.field(key, value);
    }

    /// A count that earns a row only if it is not zero.
    fn remark(&mut self, title: &str, key: &str, count: u64, remark: &str) {
        match count {
            0 => self.field(key, count),
            _ => self.both(title, key, count, format!("{count}, {remark}")),
        }
    }

    /// A size, with its ratio to the least that any pool would need.
    fn footprint(&mut self, title: &str, key: &str, bytes: u64, suffix: &str) {
        let (peak_bytes, peak) = self.peak;
        let ratio = bytes as f64 / peak_bytes as f64 / self.settings.threads as f64;
        let ratio = if ratio.is_finite() { format!(", {ratio:.3}x {peak}") } else { String::new() };
        self.both(title, key, bytes, format!("{}{ratio}{suffix}", Bytes(bytes)));
    }
}
