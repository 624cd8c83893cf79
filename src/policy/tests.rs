//! Tables of cases, and bounds that hold whatever the constants are.

use super::*;
use crate::MIB;
use crate::backing::{Budget, Page, PageTable, Supply};
use crate::block::BlockId;
use crate::lane::{Class, LaneId};

const PAGE: u64 = 2 * MIB;
const BASE: u64 = 1 << 40;
const SIZES: Sizes = Sizes { step_bytes: PAGE, page_bytes: PAGE, adapts_pages: true };

/// A pool, drawn with one character for each page: `o` is free in the recipient's heap, `u` is
/// unowned, `x` is free in another lane, `b` is free and busy, and `#` is live.
struct Scene {
    picture: String,
    budget: Budget,
    pages: PageTable,
    supply: Supply,
    can_wait: bool,
    most_needed_bytes: Option<u64>,
}

fn at(page: u64) -> u64 {
    BASE + page * PAGE
}

fn hole(pages: u64) -> Request {
    Request::hole(pages * PAGE, crate::block::ALIGN, SIZES)
}

impl Scene {
    fn new(picture: &str, room_pages: u64, supply: Supply) -> Self {
        let (count, mut pages) = (picture.len() as u64, PageTable::new(picture.len()).unwrap());
        if supply != Supply::Segments {
            pages.set_addresses(at(0)..at(4096), 4096 * PAGE);
        }
        (0..count).for_each(|page| pages.insert(&[Page::at(at(page)..at(page + 1))]));
        let mut budget = Budget::new((count + room_pages) * PAGE, PAGE);
        budget.grow(count * PAGE);
        budget.set_frozen(supply == Supply::Nothing);
        Self {
            picture: picture.into(),
            budget,
            pages,
            supply,
            can_wait: true,
            most_needed_bytes: None,
        }
    }

    fn map(&self, reach: Reach) -> FreeMap {
        let (mut map, block) = (FreeMap::new(64, 64).unwrap(), BlockId::EMPTY);
        let other =
            Source::Heap { lane: LaneId(1), class: Class::Large, block, is_same_lane: false };
        for (page, kind) in (0..).zip(self.picture.chars()) {
            let (source, first) = match kind {
                'o' => (Source::Own(block), map.pieces().len()),
                'u' => (Source::Unowned, map.pieces().len()),
                'x' | 'b' if reach != Reach::Near => (other, map.pieces().len()),
                _ => continue,
            };
            map.add(at(page)..at(page + 1), source);
            if kind == 'b' && reach != Reach::Busy {
                map.withdraw_from(first);
            }
        }
        map.finish(|address| self.pages.joins(address));
        map
    }

    /// Follows a search as far as its first plan that would change something.
    fn decide(&self, mut request: Request) -> (Plan, Request, FreeMap) {
        let Self { budget, pages, supply, can_wait, most_needed_bytes, .. } = self;
        let (supply, can_wait, most_needed_bytes) = (*supply, *can_wait, *most_needed_bytes);
        let terms = Terms {
            sizes: SIZES,
            budget,
            pages,
            supply,
            new_page_bytes: PAGE,
            can_wait,
            most_needed_bytes,
        };
        for _ in 0..8 {
            let map = self.map(request.reach);
            match plan(&request, &map, &terms) {
                Plan::Look(next) => request = next,
                plan => return (plan, request, map),
            }
        }
        panic!("the search of {} goes round in circles", self.picture);
    }

    /// The plan in words, with pages for its units.
    fn verdict(&self, request: Request) -> String {
        let ((plan, last, map), page) = (self.decide(request), |address| (address - BASE) / PAGE);
        match plan {
            Plan::Take(range) if range.is_empty() => "go ahead".into(),
            Plan::Take(range) if last.reach == Reach::Busy => {
                format!("wait for {}", page(range.start))
            }
            Plan::Take(range) => format!("take {}", page(range.start)),
            Plan::Map { anchor, moved_bytes, fresh_bytes } => {
                let site = if anchor.is_empty() {
                    "apart".into()
                } else {
                    format!("after {}", page(anchor.start))
                };
                format!("move {} and create {} {site}", moved_bytes / PAGE, fresh_bytes / PAGE)
            }
            Plan::Segment { least_bytes, .. } => format!("allocate {}", least_bytes / PAGE),
            Plan::Release { level_bytes } => format!("release down to {}", level_bytes / PAGE),
            Plan::Refuse => format!("{:?}", cause(request.bytes, &map, &self.budget, self.supply)),
            other => format!("{other:?}"),
        }
    }
}

#[track_caller]
fn check(supply: Supply, request: fn(u64) -> Request, cases: &[(&str, u64, u64, &str)]) {
    for &(picture, room_pages, wanted_pages, verdict) in cases {
        let scene = Scene::new(picture, room_pages, supply);
        assert_eq!(
            scene.verdict(request(wanted_pages)),
            verdict,
            "{picture}, room {room_pages}, for {wanted_pages}"
        );
    }
}

#[rustfmt::skip]
#[test]
fn a_hole_comes_from_the_cheapest_source() {
    check(Supply::Pages, hole, &[
        // The memory, the room and the request, and what to do.
        ("xx#uu#",      9, 2, "take 3"),
        ("xx#u#",       9, 2, "take 0"),
        ("bb#u#",       9, 2, "move 0 and create 2 apart"),
        ("bb#u#u#",     0, 2, "wait for 0"),
        ("b#u#u#",      0, 2, "move 2 and create 0 apart"),
        ("b#u#u#",      1, 2, "move 1 and create 1 apart"),
        ("b#u#",        0, 3, "NoRoom"),
    ]);
}

#[rustfmt::skip]
#[test]
fn the_best_span_extends_the_heap_or_is_the_smallest() {
    check(Supply::Pages, hole, &[
        ("uuuu#uu#uuu#", 9, 2, "take 5"),
        ("uu#ouuu#",     9, 2, "take 3"),
        // A load that moves comes from the lane with most to spare.
        ("xx#xxxx#xxx#", 9, 2, "take 3"),
        // A hole that the heap has passed over is used only when there is no room.
        ("oo#",          9, 2, "move 0 and create 2 apart"),
        ("oo#",          0, 2, "take 0"),
    ]);
}

#[rustfmt::skip]
#[test]
fn mapping_lengthens_the_span_at_the_end_and_moves_none_of_its_pages() {
    check(Supply::Pages, hole, &[
        ("#oo",     9, 5, "move 0 and create 3 after 1"),
        ("#xx",     9, 5, "move 0 and create 3 after 1"),
        ("u#uu#oo", 0, 5, "move 3 and create 0 after 5"),
        ("u#u#oo",  0, 5, "NoRoom"),
    ]);
}

#[rustfmt::skip]
#[test]
fn a_groups_scratch_stays_in_one_run_while_it_can() {
    let grouped = |pages| Request { is_scratch: true, is_contiguous: true, ..hole(pages) };
    check(Supply::Pages, grouped, &[
        ("uuu#o",   9, 2, "move 0 and create 1 after 4"),
        ("xxx#",    9, 2, "move 0 and create 2 apart"),
        ("o#uu#",   0, 2, "move 2 and create 0 apart"),
        // A graph has the addresses of its scratch, so those pages stay.
        ("o#o#u#",  0, 2, "NoRoom"),
    ]);
}

#[rustfmt::skip]
#[test]
fn segments_are_released_to_make_room_for_one() {
    check(Supply::Segments, hole, &[
        ("u#",    3, 1, "take 0"),
        ("uu#",   3, 2, "allocate 2"),
        ("uu#",   1, 2, "release down to 2"),
        ("##",    1, 2, "NoRoom"),
        ("bb#",   0, 2, "Unfinished(4194304)"),
    ]);
}

#[rustfmt::skip]
#[test]
fn a_fixed_pool_has_only_its_holes() {
    check(Supply::Nothing, hole, &[
        ("x#xx#", 0, 2, "take 2"),
        ("x#bb#", 0, 2, "wait for 2"),
        ("x#x#u", 0, 2, "NoRoom"),
    ]);
    check(Supply::Nothing, |pages| Request::new(Goal::Run, pages * PAGE), &[
        ("xxxx#uuu#", 0, 2, "take 6"),
        ("bb#u#",     0, 2, "Unfinished(4194304)"),
    ]);
}

#[rustfmt::skip]
#[test]
fn budget_and_growable_pages_come_from_free_memory_only_when_there_is_no_room() {
    check(Supply::Pages, |pages| Request::new(Goal::Budget, pages * PAGE), &[
        ("uu#", 2, 2, "go ahead"),
        ("uu#", 1, 2, "release down to 2"),
        ("bb#", 1, 2, "Unfinished(4194304)"),
    ]);
    check(Supply::Pages, |pages| Request::new(Goal::Pages { at: at(9000) }, pages * PAGE), &[
        ("uu#", 2, 2, "move 0 and create 2 apart"),
        ("xb#", 1, 3, "move 2 and create 1 apart"),
        ("xb#", 0, 3, "NoRoom"),
    ]);
}

#[rustfmt::skip]
#[test]
fn an_optional_request_costs_other_lanes_nothing() {
    check(Supply::Pages, |pages| hole(pages).optional(), &[
        ("xx#", 9, 2, "move 0 and create 2 apart"),
        ("xx#", 1, 2, "NoRoom"),
    ]);
}

#[test]
fn a_stream_that_may_not_wait_is_told_that_memory_is_unfinished() {
    let scene = Scene { can_wait: false, ..Scene::new("bb#", 0, Supply::Pages) };
    assert_eq!(scene.verdict(hole(2)), "Unfinished(4194304)");
    assert_eq!(scene.verdict(hole(3)), "NoRoom");
}

#[test]
fn a_refusal_by_the_driver_is_blamed_on_the_device_once_all_that_is_free_has_gone() {
    for (picture, verdict) in [("uu#", "release down to 0"), ("###", "Device")] {
        let mut scene = Scene::new(picture, 9, Supply::Segments);
        scene.budget.set_obtainable(0);
        assert_eq!(scene.verdict(hole(2)), verdict);
    }
}

#[test]
fn with_no_budget_surplus_is_gathered_only_in_a_pool_that_is_far_too_large() {
    let verdict = |most_needed_pages: u64| {
        let scene = Scene::new("x#x#x#x#", 999, Supply::Pages);
        Scene { most_needed_bytes: Some(most_needed_pages * PAGE), ..scene }.verdict(hole(2))
    };
    assert_eq!(verdict(3), "move 2 and create 0 apart");
    assert_eq!(verdict(10), "move 0 and create 2 apart");
}

/// Every picture of six pages, with every room and every request.
#[test]
fn a_request_is_served_exactly_if_the_free_pages_and_the_room_hold_it() {
    for number in 0..5usize.pow(6) {
        let picture: String =
            (0..6).map(|place| b"ouxb#"[number / 5usize.pow(place) % 5] as char).collect();
        let free_pages = picture.matches(|kind| kind != '#').count() as u64;
        for (room_pages, wanted_pages) in [(0, 2), (0, 4), (1, 3), (1, 6), (3, 3)] {
            let scene = Scene::new(&picture, room_pages, Supply::Pages);
            let (plan, request, mut map) = scene.decide(hole(wanted_pages));
            assert_eq!(
                plan != Plan::Refuse,
                wanted_pages <= free_pages + room_pages,
                "{picture} {plan:?}"
            );
            let is_free = |range: std::ops::Range<u64>| {
                !picture
                    [((range.start - BASE) / PAGE) as usize..((range.end - BASE) / PAGE) as usize]
                    .contains('#')
            };
            match plan {
                Plan::Take(range) => {
                    assert!(range.end - range.start >= request.bytes && is_free(range))
                }
                Plan::Map { anchor, moved_bytes, fresh_bytes } => {
                    choose_donors(&request, &mut map, &scene.pages, &anchor, moved_bytes);
                    assert_eq!(map.donors().len() as u64 * PAGE, moved_bytes);
                    assert!(
                        map.donors()
                            .iter()
                            .all(|it| is_free(it.range()) && !anchor.contains(&it.range().start))
                    );
                    assert_eq!(
                        anchor.end - anchor.start + moved_bytes + fresh_bytes,
                        request.bytes
                    );
                    assert!(
                        fresh_bytes <= room_pages * PAGE
                            && (room_pages < wanted_pages || moved_bytes == 0)
                    );
                }
                other => assert_eq!(other, Plan::Refuse),
            }
        }
    }
}

#[test]
fn a_map_covers_only_what_is_free() {
    let map = Scene::new("#ux#u", 0, Supply::Pages).map(Reach::Finished);
    let covered = [1..3, 4..5, 3..3, 0..2, 2..4, 2..5, 4..6]
        .map(|it| map.covers(&(at(it.start)..at(it.end))));
    assert_eq!(covered, [true, true, true, false, false, false, false]);
}

#[test]
fn a_trim_ends_on_the_side_of_its_level_that_was_asked_for() {
    let pages = [0, 4, 8].map(|page| Page::at(at(page)..at(page + 4)));
    for (level_pages, at_least, at_most) in
        [(20, 0, 0), (19, 0, 1), (16, 1, 1), (13, 1, 2), (0, 3, 3)]
    {
        let count = |aim| to_release(&pages, 20 * PAGE, level_pages * PAGE, aim).len();
        assert_eq!([Aim::AtLeast, Aim::AtMost].map(count), [at_least, at_most], "{level_pages}");
    }
}

/// The steals that a lane makes, with this many allocations between two, before it grows by `pages`.
fn steals_before_growth(pages: u64, allocations: u64, is_contended: bool) -> Option<u64> {
    let (mut history, budget) =
        (History::default(), Scene::new(&"#".repeat(32), 99, Supply::Pages).budget);
    (0..10_000).find(|steal| {
        let grows = history.pays_for_growth(steal * allocations, pages * PAGE, &budget);
        history.note_loss();
        history.note_steal(0, &budget, is_contended);
        grows
    })
}

#[test]
fn growth_takes_more_steals_the_larger_it_is_and_rare_steals_never_add_up() {
    let [small, large] = [1, 32].map(|pages| steals_before_growth(pages, 1, false).unwrap());
    assert!(1 < small && small < large && large < 1000);
    assert!(steals_before_growth(32, 1, true).is_some_and(|contended| contended < large));
    assert_eq!(steals_before_growth(1, 1 << 20, false), None);
}

#[test]
fn a_heap_is_lengthened_only_for_a_long_run_of_short_batches_of_small_blocks() {
    let first_hole = |batch: fn(u64) -> (u64, u64)| {
        let mut history = History::default();
        (0..1000).find_map(|miss| {
            let (blocks, bytes) = batch(miss);
            Some((miss, history.note_batch(Batch { blocks, bytes }, SIZES)?.bytes))
        })
    };
    assert!(
        first_hole(|_| (2, PAGE))
            .is_some_and(|(miss, bytes)| miss > 2 && (PAGE + 1..64 * PAGE).contains(&bytes))
    );
    assert_eq!(first_hole(|_| (1000, PAGE)), None);
    assert_eq!(first_hole(|_| (1, 100 * PAGE)), None);
    assert_eq!(first_hole(|miss| (miss % 3, miss % 3 * PAGE)), None);
}
