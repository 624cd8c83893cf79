//! What a pool shares with its children, and how long it keeps the caller's handlers.

use std::sync::{Arc, Mutex};

use cupool::sim::Sim;
use cupool::{Buffer, Event, MIB, Recorder};

use crate::{Bench, mib};

#[test]
fn handlers_that_own_buffers_do_not_keep_their_pool() {
    for is_in_child in [false, true] {
        let cache = Arc::new(Mutex::new(Vec::<Buffer<u8, Sim>>::new()));
        let (evicted, watched) = (cache.clone(), cache.clone());
        let Bench { sim, pool, stream, lane } = Bench::new(|builder| {
            builder
                .budget(8 * MIB)
                .on_out_of_memory(move |_| evicted.lock().unwrap().pop().is_some())
                .on_event(move |_| assert!(watched.try_lock().is_ok()))
        });
        let child = is_in_child.then(|| pool.child("child", 8 * MIB).build().unwrap());
        let lane = child.map_or(lane, |child| child.lane(&stream).unwrap());
        drop(pool);
        for _ in 0..3 {
            let buffer = lane.alloc(mib(6)).unwrap();
            cache.lock().unwrap().push(buffer);
        }
        drop((cache, lane));
        assert_eq!(sim.used_bytes(), 0);
    }
}

#[test]
fn a_family_shares_its_labels_and_strangers_do_not_confuse_theirs() {
    let (bench, stranger) = (Bench::new(|builder| builder), Bench::new(|builder| builder));
    let child = bench.pool.child("child", 8 * MIB).build().unwrap();
    let labels = [(&child, "own"), (&bench.pool, "parent's"), (&stranger.pool, "stranger's")];
    let mut lane = child.lane(&bench.stream).unwrap();
    let _buffers = labels.map(|(pool, name)| {
        lane.set_label(pool.label(name).unwrap());
        lane.alloc::<u8>(1000 - name.len()).unwrap()
    });
    let holders = child.dump().unwrap().live_by_label();
    let names: Vec<_> = holders.iter().map(|holder| holder.label.as_deref()).collect();
    assert_eq!(names, [Some("own"), Some("parent's"), None]);
}

#[test]
fn a_child_has_its_parents_recorder_and_handlers_unless_it_is_given_others() {
    let (recorder, calls) = (Arc::new(Recorder::new(16)), Arc::new(Mutex::new(Vec::new())));
    let note = |who: &'static str| {
        let calls = calls.clone();
        move |what: String| calls.lock().unwrap().push(format!("{who}: {what}"))
    };
    let (on_shortage, on_event, on_own) = (note("parent"), note("parent"), note("child"));
    let bench = Bench::new(|builder| {
        let builder = builder.on_out_of_memory(move |figures| {
            on_shortage(figures.pool.to_string());
            false
        });
        builder.recorder(recorder.clone()).on_event(move |event| on_event(format!("{event:?}")))
    });
    let heir = bench.pool.child("heir", 4 * MIB).build().unwrap();
    let rebel = heir.child("rebel", 2 * MIB).on_event(move |event| on_own(format!("{event:?}")));
    for pool in [rebel.build().unwrap(), heir.clone()] {
        let lane = pool.lane(&bench.stream).unwrap();
        lane.alloc::<u8>(mib(2)).unwrap();
        lane.alloc::<u8>(mib(8)).unwrap_err();
    }
    let grew = format!("{:?}", Event::Grew { bytes: 2 * MIB });
    let expected =
        [&format!("child: {grew}"), "parent: rebel", &format!("parent: {grew}"), "parent: heir"];
    assert_eq!(*calls.lock().unwrap(), expected);
    let mut log = Vec::new();
    recorder.drain_csv(&mut log).unwrap();
    assert_eq!(String::from_utf8(log).unwrap().lines().count(), 6);
}
