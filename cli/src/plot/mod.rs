//! One self-contained web page that shows where a trace's memory went.

mod blocks;
mod curves;
mod moments;
mod time;

use serde_json::json;

use self::blocks::Blocks;
use self::curves::Curves;
use self::moments::Moments;
use self::time::slots;
use crate::progress::Progress;
use crate::replay::{Failure, Placement, Settings, simulated};
use crate::trace::Trace;

/// The page's data stays under this, by leaving the smallest blocks off the map.
const MAX_DATA_BYTES: usize = 4_800_000;
const MAX_BLOCKS: usize = 200_000;
const SCRIPT: &str = concat!(
    include_str!("page/data.js"),
    include_str!("page/charts.js"),
    include_str!("page/controls.js"),
    include_str!("page/tables.js"),
    include_str!("page/start.js"),
);

/// Replays a trace that was read from `file` on the simulated device, and returns its page.
pub fn page(
    file: &str,
    trace: &Trace,
    budget_bytes: Option<u64>,
    progress: &Progress,
) -> Result<String, Failure> {
    // With no history, the page shows nothing of the replay.
    let settings = Settings::with_budget(budget_bytes.filter(|_| trace.has_history));
    let builder = settings.builder(&simulated(trace, settings), trace);
    let moments = Moments::of(trace);
    progress.stage("replaying");
    let placement = Placement::of(trace, builder, &moments.stops(), progress)?;
    let (mut blocks, curves) = (Blocks::of(trace, &placement), Curves::of(trace));
    let (peak, refusals, frames) = moments.describe(&blocks, &placement);
    let mut data = json!({
        "file": file,
        "hasHistory": trace.has_history,
        "events": trace.rows,
        "firstSlot": u8::from(trace.prelude == 0),
        "slots": slots(trace),
        "inherited": trace.inherited,
        "failures": trace.failures,
        "budget": budget_bytes,
        "streams": trace.streams.iter().map(|handle| format!("{handle:#x}")).collect::<Vec<_>>(),
        "curves": curves.describe(&placement),
        "peak": peak,
        "refusals": refusals,
        "frames": frames,
        "allocator": trace.allocator,
        "allBlocks": blocks.len(),
    });
    let mut limit = MAX_BLOCKS;
    loop {
        blocks.keep_largest(limit);
        data["blocks"] = blocks.columns();
        // With no `<` in it, nothing in the data can end its element.
        let text = data.to_string().replace('<', "\\u003c");
        if text.len() <= MAX_DATA_BYTES || blocks.len() == 0 {
            return Ok(include_str!("page/index.html")
                .replacen("/* style */", include_str!("page/style.css"), 1)
                .replacen("/* script */", SCRIPT, 1)
                .replacen("/* data */", &text, 1));
        }
        limit = (blocks.len() as f64 * 0.97 * MAX_DATA_BYTES as f64 / text.len() as f64) as usize;
    }
}
