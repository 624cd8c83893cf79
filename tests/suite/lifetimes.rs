//! Dropping things: on other threads, in any order, at exit and after a fork.

use std::any::Any;

use cupool::{Backing, Error};

use crate::rig::{MIB, Rig};

scenarios!(
    foreign_thread,
    teardown_order,
    teardown_when_only_the_pool_keeps_its_context,
    teardown_waits_for_the_pools_work_and_no_other,
    forked_child,
);

fn foreign_thread<R: Rig>(rig: &R) {
    let other = rig.other_context();
    for (bound, backing) in
        [(false, Backing::Virtual), (true, Backing::Virtual), (true, Backing::Plain)]
    {
        let free_bytes = rig.memory().0;
        let pool = rig.builder(256 * MIB).backing(backing).build().unwrap();
        let (lane, _) = rig.lane(&pool);
        let x = rig.filled(&lane, 256 * MIB, 1);
        other.on_new_thread(bound, || drop(x));
        other.on_new_thread(bound, || drop(lane.alloc::<u8>(256 * MIB).unwrap()));
        let y = rig.filled(&lane, 256 * MIB, 2);
        other.on_new_thread(bound, || drop((y, lane, pool)));
        rig.assert_free_again(free_bytes);
    }
}

type Parts = Vec<Box<dyn Any>>;

/// A pool, a lane, its stream, their context and a buffer with work queued.
fn parts<R: Rig>(rig: &R) -> Parts {
    let pool = rig.pool(4 * MIB);
    let (lane, stream) = rig.lane(&pool);
    let buffer = rig.filled(&lane, 4 * MIB, 1);
    rig.check(&stream, buffer.as_view(), 1);
    vec![Box::new(pool), Box::new(lane), Box::new(stream), Box::new(rig.driver()), Box::new(buffer)]
}

fn teardown_order<R: Rig>(rig: &R) {
    let free_bytes = rig.memory().0;
    for mut order in 0..5 * 4 * 3 * 2 {
        let mut parts = parts(rig);
        for left in (1..=parts.len()).rev() {
            parts.remove(order % left);
            order /= left;
        }
    }
    rig.assert_free_again(free_bytes);
}

fn teardown_when_only_the_pool_keeps_its_context<R: Rig>(rig: &R) {
    let free_bytes = rig.memory().0;
    for last in [0, 4] {
        let other = rig.other_context();
        let mut parts = parts(&other);
        other.let_run();
        let last = parts.remove(last);
        drop((other, parts));
        drop(last);
    }
    rig.assert_free_again(free_bytes);
}

fn teardown_waits_for_the_pools_work_and_no_other<R: Rig>(rig: &R) {
    let (pool, unrelated) = (rig.pool(4 * MIB), rig.stream());
    let ((lane, _), (side, b)) = (rig.lane(&pool), rig.lane(&pool));
    let x = rig.filled(&lane, 4 * MIB, 1);
    let (_shut, gate) = (rig.hold(&unrelated), rig.hold(&b));
    rig.check(&b, x.as_view(), 1);
    drop((x, lane, side));
    rig.open_soon(gate);
    pool.close().unwrap();
}

fn forked_child<R: Rig>(rig: &R) {
    let pool = rig.pool(16 * MIB);
    let (lane, stream) = rig.lane(&pool);
    let x = rig.filled(&lane, 4 * MIB, 1);
    let address = x.address(&stream).unwrap();
    let mut everything = Some((pool, lane, x));
    rig.in_forked_child(|| {
        let (pool, lane, mut x) = everything.take().unwrap();
        let errors = [
            lane.alloc::<u8>(8 * MIB).unwrap_err(),
            x.fill(&stream, 2).unwrap_err(),
            x.to_vec(&stream).unwrap_err(),
            pool.trim().unwrap_err(),
            pool.lane(&stream).unwrap_err(),
        ];
        assert_eq!(errors, [Error::Forked; 5]);
        assert!(errors[0].to_string().contains("fork"));
    });
    rig.check_raw(&stream, address, 4 * MIB, 1);
    rig.finish(&stream);
}

/// Runs itself again, as a process that drops a pool from each of two exit handlers. The first is
/// registered before the driver is loaded, and so runs after the driver has shut down.
#[cfg(unix)]
#[test]
#[ignore = "needs a GPU"]
fn gpu_teardown_from_an_exit_handler() {
    use std::cell::RefCell;
    use std::mem::ManuallyDrop;
    use std::process::Command;

    const CHILD: &str = "CUPOOL_SUITE_EXITING";
    thread_local! {
        static LEFT: RefCell<ManuallyDrop<Vec<Parts>>> = RefCell::default();
    }
    extern "C" fn drop_a_pool() {
        drop(LEFT.with_borrow_mut(|left| left.pop()).expect("a pool is left"));
        eprintln!("dropped a pool");
    }

    if std::env::var_os(CHILD).is_some() {
        // SAFETY: the handler is a plain function.
        let register = || assert_eq!(unsafe { libc::atexit(drop_a_pool) }, 0);
        register();
        crate::rig::gpu::run(|gpu| {
            LEFT.with_borrow_mut(|left| left.extend([parts(gpu), parts(gpu)]))
        });
        register();
        std::process::exit(0);
    }
    let mut child = Command::new(std::env::current_exe().unwrap());
    child.args(["--ignored", "--nocapture", "gpu_teardown_from_an_exit_handler"]).env(CHILD, "1");
    let output = child.output().unwrap();
    let log = String::from_utf8_lossy(&output.stderr);
    assert!(output.status.success(), "{}: {log}", output.status);
    assert_eq!(log.matches("dropped a pool").count(), 2, "{log}");
}
