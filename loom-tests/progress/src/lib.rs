//! Pauses one thread before a chosen step, and runs another meanwhile. A step is a use of an atomic,
//! a lock or a heap's node.
//!
//! Nothing here is timed. A thread counts as held up when it has taken far more steps than its work
//! needs, and the paused one is then let go.

#[cfg(not(all(loom, stepped)))]
compile_error!("run cargo in loom-tests/progress/ with RUSTFLAGS unset, so that it sets its cfgs");

use std::cell::{Cell, RefCell};
use std::panic::{AssertUnwindSafe, catch_unwind, resume_unwind};
use std::rc::Rc;
use std::sync::mpsc::channel;
use std::thread;

/// The steps after which a thread counts as held up.
const PATIENCE: u64 = 5_000;

struct Alarm {
    steps_left: u64,
    ring: Box<dyn FnOnce()>,
}

thread_local! {
    static ALARM: RefCell<Option<Alarm>> = const { RefCell::new(None) };
}

#[unsafe(no_mangle)]
fn cupool_step() {
    let due = ALARM.with_borrow_mut(|alarm| {
        alarm.take_if(|alarm| {
            alarm.steps_left = alarm.steps_left.wrapping_sub(1);
            alarm.steps_left == u64::MAX
        })
    });
    if let Some(alarm) = due {
        (alarm.ring)();
    }
}

/// Runs `work`, and `ring` before its step number `step`. If it ends first, returns its steps.
fn with_alarm(step: u64, ring: impl FnOnce() + 'static, work: impl FnOnce()) -> Option<u64> {
    ALARM.set(Some(Alarm { steps_left: step, ring: Box::new(ring) }));
    // A panic must drop the alarm too, or the other thread would wait for ever.
    let result = catch_unwind(AssertUnwindSafe(work));
    let steps = ALARM.take().map(|alarm| step - alarm.steps_left);
    result.map_or_else(|panic| resume_unwind(panic), |()| steps)
}

/// The steps that `work` takes alone.
pub fn count_steps(work: impl FnOnce()) -> u64 {
    with_alarm(u64::MAX - 1, || (), work).expect("no work is that long")
}

/// The most steps in a row that `work` takes while `is_held` says yes. Its own steps do not count.
pub fn longest_hold(mut is_held: impl FnMut() -> bool + 'static, work: impl FnOnce()) -> u64 {
    fn before_each_step(mut look: Box<dyn FnMut()>) {
        let ring = move || {
            look();
            before_each_step(look);
        };
        ALARM.set(Some(Alarm { steps_left: 0, ring: Box::new(ring) }));
    }
    let (longest, mut steps) = (Rc::new(Cell::new(0)), 0);
    let record = Rc::clone(&longest);
    before_each_step(Box::new(move || {
        steps = if is_held() { steps + 1 } else { 0 };
        record.set(record.get().max(steps));
    }));
    work();
    drop(ALARM.take());
    longest.get()
}

/// Which part runs on the calling thread, which a lane takes for its owner if it allocated last.
#[derive(Clone, Copy, PartialEq)]
pub enum Here {
    Paused,
    Other,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Outcome {
    /// The first part ended before that step.
    NeverPaused,
    OtherFinished,
    OtherHeldUp,
}

/// Runs `paused` up to its step number `step`, then `other`, and then the rest of both.
pub fn race(
    step: u64,
    here: Here,
    paused: impl FnOnce() + Send,
    other: impl FnOnce() + Send,
) -> Outcome {
    // Each side is woken by the drop of the other's sender, which an alarm owns.
    let ((has_stopped, stop), (may_go_on, go_on)) = (channel::<()>(), channel::<()>());
    let pause = move || {
        drop(has_stopped);
        _ = go_on.recv();
    };
    let (mut was_paused, mut has_finished) = (false, false);
    let first = || was_paused = with_alarm(step, pause, paused).is_none();
    let finished = &mut has_finished;
    let second = move || {
        _ = stop.recv();
        *finished = with_alarm(PATIENCE, move || drop(may_go_on), other).is_some();
    };
    thread::scope(|scope| match here {
        Here::Paused => (scope.spawn(second), first()).1,
        Here::Other => (scope.spawn(first), second()).1,
    });
    match (was_paused, has_finished) {
        (false, _) => Outcome::NeverPaused,
        (true, true) => Outcome::OtherFinished,
        (true, false) => Outcome::OtherHeldUp,
    }
}
