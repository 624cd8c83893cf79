//! What a run did and how long it took, and the checks on that.

use std::collections::HashSet;
use std::time::Instant;

use anyhow::{Result, bail, ensure};

/// How often each feature came into play.
#[derive(Default)]
pub struct Counts {
    pub steps: usize,
    /// Steps that had yet to finish when the host had read the tokens of the one before.
    pub overlapped_steps: usize,
    /// Tokens of prompts that came from the prefix cache.
    pub reused_tokens: usize,
    /// Shared blocks that were copied so that a request could write them.
    pub copied_blocks: usize,
    /// Blocks that went to the host and came back.
    pub swapped_blocks: usize,
}

impl Counts {
    fn features(&self) -> [(&str, usize); 4] {
        [
            ("steps overlapped", self.overlapped_steps),
            ("prompt tokens reused", self.reused_tokens),
            ("blocks copied on write", self.copied_blocks),
            ("blocks swapped", self.swapped_blocks),
        ]
    }
}

#[derive(Default)]
pub struct Run {
    pub replies: Vec<Vec<u32>>,
    pub counts: Counts,
    /// For each turn.
    serving_ms: Vec<f64>,
    /// The phases of a change of model, with each turn's time.
    phases_ms: Vec<(&'static str, Vec<f64>)>,
}

fn timed<T>(times_ms: &mut Vec<f64>, work: impl FnOnce() -> T) -> T {
    let start = Instant::now();
    let result = work();
    times_ms.push(start.elapsed().as_secs_f64() * 1e3);
    result
}

impl Run {
    /// Times one phase of a change of model.
    pub fn time<T>(&mut self, phase: &'static str, work: impl FnOnce() -> T) -> T {
        let index = self.phases_ms.iter().take_while(|(name, _)| *name != phase).count();
        if index == self.phases_ms.len() {
            self.phases_ms.push((phase, Vec::new()));
        }
        timed(&mut self.phases_ms[index].1, work)
    }

    /// Times one turn's serving, and keeps its replies.
    pub fn serve(&mut self, work: impl FnOnce(&mut Counts) -> Result<Vec<Vec<u32>>>) -> Result<()> {
        self.replies.extend(timed(&mut self.serving_ms, || work(&mut self.counts))?);
        Ok(())
    }

    pub fn check_tokens(&self, control: &Self) -> Result<()> {
        let equal = self.replies.iter().zip(&control.replies).filter(|(a, b)| a == b).count();
        let all = control.replies.len();
        ensure!(self.replies == control.replies, "only {equal} of {all} replies match the control");
        Ok(())
    }

    /// Fails unless this run used every feature and the control used none.
    pub fn check_features(&self, control: &Self) -> Result<()> {
        for (own, plain) in self.counts.features().into_iter().zip(control.counts.features()) {
            match (own, plain) {
                ((name, 0), _) => bail!("the run had no {name}: give it more requests"),
                (_, (name, 1..)) => bail!("the control had {name}"),
                _ => {}
            }
        }
        Ok(())
    }

    pub fn print(&self, title: &str) {
        let line = |name: &str, value: String| println!("  {name:<24}{value}");
        let tokens = self.replies.concat();
        let distinct = tokens.iter().collect::<HashSet<_>>().len();
        println!("\n{title}");
        line("tokens", format!("{} ({distinct} distinct)", tokens.len()));
        line("steps", self.counts.steps.to_string());
        self.counts.features().iter().for_each(|(name, count)| line(name, count.to_string()));
        line("serving a turn, ms", spread(self.serving_ms.clone()));
        let total = |turn: usize| self.phases_ms.iter().map(|(_, times)| times[turn]).sum();
        line("changing models, ms", spread((0..self.serving_ms.len()).map(total).collect()));
        for (name, times) in &self.phases_ms {
            line(&format!("  {name}"), spread(times.clone()));
        }
    }
}

/// The median, then the lowest and the highest.
fn spread(mut values: Vec<f64>) -> String {
    values.sort_by(f64::total_cmp);
    let last = values.len() - 1;
    let median = values[last / 2].midpoint(values[last.div_ceil(2)]);
    format!("{median:.1} ({:.1} to {:.1})", values[0], values[last])
}
