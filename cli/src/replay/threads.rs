//! Playing several copies of a trace at once.

use std::sync::RwLock;
use std::thread;

use super::{Failure, Memory, Player};

/// Gives each player a thread, the first this one, and starts them together. A finding of corruption
/// outranks other failures.
pub(super) fn each_thread<'t, D: Memory, R: Send>(
    memory: &D,
    players: &mut [Player<'t, D>],
    work: impl Fn(usize, &mut Player<'t, D>) -> Result<R, Failure> + Sync,
) -> Result<Vec<R>, Failure> {
    let gate = RwLock::new(());
    let run = &|number, player: &mut Player<'t, D>| {
        memory.bind_thread()?;
        drop(gate.read());
        work(number, player)
    };
    let (first, others) = players.split_first_mut().expect("a replay has a thread");
    let mut outcomes: Vec<_> = thread::scope(|scope| {
        let closed = gate.write();
        let spawn = |(number, player)| {
            thread::Builder::new().spawn_scoped(scope, move || run(number, player))
        };
        let threads: Vec<_> = (1..).zip(others).map(spawn).collect();
        drop(closed);
        let joined = threads.into_iter().map(|spawned| {
            let thread = spawned.map_err(|cause| Failure::Thread(cause.to_string()))?;
            thread.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic))
        });
        [run(0, first)].into_iter().chain(joined).collect()
    });
    outcomes.sort_by_key(|outcome| !matches!(outcome, Err(Failure::Corrupt(_))));
    outcomes.into_iter().collect()
}
