//! PyTorch can send a tensor to another process only if all its pages have one size.

use cupool::sim::Sim;
use cupool_capi::ffi::{CUPOOL_CANNOT_GROW, Config, Status};
use cupool_testkit::frameworks::rig::{MIB, Outside, Rig};
use cupool_testkit::input::{Input, for_seeds};

const CARD_BYTES: u64 = 48 << 30;

/// The size of the pages under a block.
fn page_bytes(rig: &Rig, address: u64, bytes: u64) -> u64 {
    let pages = rig.pool.pages(address).unwrap();
    let sizes: Vec<_> = pages.iter().map(|page| page.end - page.start).collect();
    assert_eq!(sizes.len(), rig.sim.physical(address, bytes).len());
    assert!(sizes.iter().all(|&it| it == sizes[0]), "{sizes:?}");
    sizes[0]
}

#[test]
fn huge_tensors_and_those_of_a_huge_load_get_large_pages() {
    let rig = Rig::new(&Sim::new(CARD_BYTES), Config::default());
    for (bytes, expected) in [
        (1000, 2),
        (100 * MIB, 2),
        (8 << 30, 32),
        (100 * MIB, 20),
        (8 * MIB, 8),
        (3 * MIB, 2),
        (112 * MIB, 28),
    ] {
        assert_eq!(page_bytes(&rig, rig.alloc(&rig.main, bytes).unwrap(), bytes), expected * MIB);
    }
}

#[test]
fn small_survivors_among_large_temporaries_keep_few_pages() {
    for small_bytes in [512, 512 << 10, MIB, 4 * MIB] {
        let rig = Rig::new(&Sim::new(CARD_BYTES), Config::default());
        let pair = |_| [100 * MIB, small_bytes].map(|it| rig.alloc(&rig.main, it).unwrap());
        Vec::from_iter((0..100).map(pair)).iter().for_each(|pair| rig.free(pair[0]));
        rig.pool.trim(0).unwrap();
        let reserved_bytes = rig.pool.stats().unwrap().reserved_bytes;
        assert!(reserved_bytes <= 100 * (small_bytes + 4 * MIB), "{small_bytes}: {reserved_bytes}");
    }
}

#[test]
fn a_thinned_burst_leaves_the_card_usable() {
    let rig = Rig::new(&Sim::new(CARD_BYTES), Config::default());
    let size = |number: u64| 10 * MIB + number * 7_654_321 % (22 * MIB);
    let burst = Vec::from_iter((0..2000).map(|it| rig.alloc(&rig.main, size(it)).unwrap()));
    burst.iter().step_by(2).for_each(|&address| rig.free(address));
    while rig.alloc(&rig.main, 256 * MIB).is_ok() {}
    let live_bytes = rig.pool.stats().unwrap().requested_bytes;
    assert!(live_bytes >= CARD_BYTES / 100 * 94, "{live_bytes}");
}

#[test]
fn a_shortage_beside_a_hole_on_busy_large_pages_ends() {
    let rig = Rig::new(&Sim::new(12 << 30), Config::default());
    rig.alloc(&rig.side, 3 << 30).unwrap();
    rig.free(rig.alloc(&rig.main, 8 << 30).unwrap());
    rig.alloc(&rig.main, 5 << 30).unwrap();
    page_bytes(&rig, rig.alloc(&rig.main, 3584 * MIB).unwrap(), 3584 * MIB);
    assert!(rig.sim.calls("create_page") < 4000, "{}", rig.sim.calls("create_page"));
}

#[test]
fn a_fixed_pool_of_any_size_serves_one_tensor_of_that_size() {
    for bytes in [2, 50, 94, 1000].map(|mib| mib * MIB) {
        let config =
            Config { budget_bytes: bytes as _, flags: CUPOOL_CANNOT_GROW, ..Config::default() };
        let rig = Rig::new(&Sim::new(CARD_BYTES), config);
        assert!(bytes.is_multiple_of(page_bytes(
            &rig,
            rig.alloc(&rig.main, bytes).unwrap(),
            bytes
        )));
    }
}

/// A rival takes most of the card, so the pool is soon under pressure. At the larger scale it has large pages too.
#[test]
fn every_block_lies_on_pages_of_one_size_and_only_a_lack_of_pages_fails() {
    for_seeds(60, 1200, |bytes| {
        let (mut input, sim) = (Input(bytes), Sim::new(CARD_BYTES));
        let scale = input.pick(&[1, 1, 1, 32]);
        let room_bytes = (300 + 2 * u64::from(input.byte())) * MIB * scale;
        let _rival = Outside::new(&sim, cupool::Backing::Plain, CARD_BYTES - room_bytes);
        let initial_bytes = input.pick(&[0, 0, 70]) * MIB as usize;
        let rig = Rig::new(&sim, Config { initial_bytes, ..Config::default() });
        let mut live: Vec<(u64, u64)> = Vec::new();
        while !input.is_spent() {
            let stream = input.pick(&[&rig.main, &rig.main, &rig.side]);
            let bytes =
                input.pick(&[3000, 50_000, 700_000]) * (1 + u64::from(input.byte())) * scale;
            match input.below(16) {
                0 => rig.pool.trim(0).unwrap(),
                1..8 => input.take(&mut live).into_iter().for_each(|it| rig.free(it.0)),
                _ => match rig.alloc(stream, bytes) {
                    Ok(address) => {
                        page_bytes(&rig, address, bytes);
                        stream.write(address, bytes, 1);
                        live.push((address, bytes));
                    }
                    Err(error) => {
                        assert_eq!(error.status(), Status::CupoolErrorOutOfMemory, "{error}");
                        rig.pool.trim(0).unwrap();
                        let reserved_bytes = rig.pool.stats().unwrap().reserved_bytes;
                        assert!(reserved_bytes + bytes > room_bytes, "{error}");
                    }
                },
            }
            rig.pool.audit();
        }
        drop(rig);
        sim.assert_clean();
    });
}
