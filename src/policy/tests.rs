//! Tables of cases, and bounds that hold whatever the constants are.

use super::turns::Weight;
use super::*;
use crate::MIB;
use crate::backing::{Budget, Growth, Page, PageTable, Supply, Views};
use crate::block::{BlockId, GraphId};
use crate::graph::ScratchOwner;
use crate::lane::{Batch, Class};

const PAGE: u64 = 2 * MIB;
const BASE: u64 = 1 << 40;
const TUNING: Tuning = Tuning {
    step_bytes: PAGE,
    page_bytes: PAGE,
    has_large_pages: false,
    huge_bytes: 2048 * PAGE,
    most_segment_bytes: u64::MAX,
    heuristics: Heuristics::ALL,
};

/// A pool, drawn with one character for each page: `o` is free in the recipient's heap, `u` is
/// unowned, `x` is another lane's surplus, `b` is free and busy, and `#` is live.
struct Scene {
    picture: String,
    budget: Budget,
    pages: PageTable,
    supply: Supply,
    can_wait: bool,
    views: Views,
    demand: Demand,
    may_take_over: bool,
    has_more_surplus: bool,
}

fn at(page: u64) -> u64 {
    BASE + page * PAGE
}

fn hole(pages: u64) -> Request {
    Request::hole(pages * PAGE, crate::block::ALIGN, TUNING)
}

fn demand_of(pages: u64) -> Demand {
    let mut demand = Demand::default();
    demand.note_needed(pages * PAGE);
    demand
}

impl Scene {
    fn new(picture: &str, room_pages: u64, supply: Supply) -> Self {
        let (count, mut pages) = (
            picture.len() as u64,
            PageTable::new(picture.len(), (supply != Supply::Segments).then_some(PAGE), false)
                .unwrap(),
        );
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
            views: Views::new(0).unwrap(),
            demand: demand_of(1_000_000),
            may_take_over: false,
            has_more_surplus: false,
        }
    }

    fn map(&self, reach: Reach) -> FreeMap {
        let mut map = FreeMap::new(64).unwrap();
        for (page, kind) in (0..).zip(self.picture.chars()) {
            let source = match kind {
                'o' => Source::Own(BlockId::EMPTY),
                'u' => Source::Unowned { is_foreign: false },
                'x' | 'b' if reach != Reach::Near => Source::Unowned { is_foreign: true },
                _ => continue,
            };
            if kind == 'b' && reach != Reach::Busy {
                map.count_unfinished(PAGE);
            } else {
                map.add(at(page)..at(page + 1), source);
                map.count_free(PAGE);
            }
        }
        map.finish(|address| self.pages.joins(address));
        map
    }

    /// Follows a search as far as its first plan that would change something.
    fn decide(&self, mut request: Request) -> (Plan, Request, FreeMap) {
        let terms = Terms {
            tuning: TUNING,
            budget: &self.budget,
            pages: &self.pages,
            views: &self.views,
            supply: self.supply,
            busy_retired_views: 0,
            may_map: self.supply == Supply::Pages,
            can_wait: self.can_wait,
            demand: &self.demand,
            has_ceiling: true,
            may_take_over: self.may_take_over,
            has_other_lanes: true,
            has_more_surplus: self.has_more_surplus,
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
            Plan::Extend { anchor, growth: Growth { bytes, .. } } if anchor.is_empty() => {
                format!("create {} apart", bytes / PAGE)
            }
            Plan::Extend { anchor, growth: Growth { bytes, .. } } => {
                format!("create {} after {}", bytes / PAGE, page(anchor.start))
            }
            Plan::Grow(Growth { bytes, .. }) => format!("create {} for a view", bytes / PAGE),
            Plan::Map { .. } | Plan::Lengthen { .. } if last.reach == Reach::Busy => {
                "wait for a view".into()
            }
            Plan::Map { .. } | Plan::Lengthen { .. } => "view".into(),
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
        ("bb#u#",       9, 2, "create 2 apart"),
        ("bb#u#u#",     0, 2, "view"),
        ("bb#u#",       0, 2, "wait for 0"),
        ("b#u#",        0, 2, "wait for a view"),
        ("b#u#u#",      1, 2, "create 1 for a view"),
        ("b#u#",        0, 3, "NoRoom"),
    ]);
}

#[rustfmt::skip]
#[test]
fn the_best_span_extends_the_heap_or_is_the_smallest() {
    check(Supply::Pages, hole, &[
        ("uuuu#uu#uuu#", 9, 2, "take 5"),
        ("uu#ouuu#",     9, 2, "take 3"),
        ("xxx#xx#xxxx#", 9, 2, "take 4"),
        // A hole that the heap has passed over is used only when there is no room.
        ("oo#",          9, 2, "create 2 apart"),
        ("oo#",          0, 2, "take 0"),
    ]);
}

#[rustfmt::skip]
#[test]
fn growth_lengthens_the_span_at_the_end() {
    check(Supply::Pages, hole, &[
        ("#oo",     9, 5, "create 3 after 1"),
        ("#xx",     9, 5, "create 3 after 1"),
        ("u#uu#oo", 0, 5, "view"),
        ("u#u#oo",  0, 5, "NoRoom"),
    ]);
}

#[rustfmt::skip]
#[test]
fn a_groups_scratch_stays_in_one_run_while_it_can() {
    let grouped = |pages| Request { scratch: Some(ScratchOwner::Graph(GraphId(1))), is_contiguous: true, steals_first: false, ..hole(pages) };
    check(Supply::Pages, grouped, &[
        ("uuu#o",   9, 2, "create 1 after 4"),
        ("xxx#",    9, 2, "create 2 apart"),
        ("o#uu#",   0, 2, "take 2"),
        ("o#o#u#",  0, 2, "view"),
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
    check(Supply::Nothing, |pages| Request::new(Goal::Lease(super::Cut::Bytes), pages * PAGE), &[
        ("xxxx#uuu#", 0, 2, "take 6"),
        ("bb#u#",     0, 2, "Unfinished(4194304)"),
    ]);
}

#[rustfmt::skip]
#[test]
fn budget_comes_from_free_memory_last_and_growable_pages_first() {
    check(Supply::Pages, |pages| Request::new(Goal::Budget, pages * PAGE), &[
        ("uu#", 2, 2, "go ahead"),
        ("uu#", 1, 2, "release down to 2"),
        ("bb#", 1, 2, "Unfinished(4194304)"),
    ]);
    check(Supply::Pages, |pages| Request::new(Goal::Pages { at: at(9000) }, pages * PAGE), &[
        ("uu#", 2, 2, "view"),
        ("u##", 2, 2, "create 1 for a view"),
        ("xb#", 0, 2, "wait for a view"),
        ("xb#", 0, 3, "NoRoom"),
    ]);
}

#[rustfmt::skip]
#[test]
fn an_optional_request_costs_other_lanes_nothing() {
    check(Supply::Pages, |pages| hole(pages).optional(), &[
        ("xx#", 9, 2, "create 2 apart"),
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
fn past_the_ceiling_a_view_takes_the_place_of_growth() {
    // A demand of 30 pages gives a ceiling of 49.
    let verdict = |picture: &str, pages: usize, spares_growth| {
        let scene = Scene::new(&format!("{picture:#<pages$}"), 999, Supply::Pages);
        Scene { demand: demand_of(30), ..scene }.verdict(Request { spares_growth, ..hole(4) })
    };
    assert_eq!(verdict("x#x#x#x#", 45, true), "create 4 apart");
    assert_eq!(verdict("x#x#x#x#", 46, true), "view");
    assert_eq!(verdict("x#x#x#x#", 46, false), "create 4 apart");
    assert_eq!(verdict("x#x#x###", 60, true), "create 1 for a view");
    assert_eq!(verdict("b#b#b#b#", 60, true), "create 4 apart");
}

#[test]
fn past_the_ceiling_idle_segments_go_back_first_if_they_are_worth_a_wait() {
    let verdict = |kind: &str, count: usize, demand_pages| {
        let scene = Scene::new(&format!("{:#<40}", kind.repeat(count)), 999, Supply::Segments);
        Scene { demand: demand_of(demand_pages), ..scene }.verdict(hole(20))
    };
    assert_eq!(verdict("u", 20, 30), "release down to 0");
    for (kind, count, demand_pages) in [("u", 20, 50), ("u", 4, 30), ("b", 20, 30)] {
        assert_eq!(verdict(kind, count, demand_pages), "allocate 20");
    }
}

#[test]
fn a_lane_that_may_take_over_gets_all_that_others_have_left() {
    let verdict = |picture, may_take_over| {
        Scene { may_take_over, ..Scene::new(picture, 9, Supply::Pages) }.verdict(hole(2))
    };
    assert_eq!(verdict("xx#xxx#", true), "TakeOver");
    assert_eq!(verdict("xx#xxx#", false), "take 0");
    assert_eq!(verdict("x#x#", true), "create 2 apart");
}

#[test]
fn a_search_sweeps_as_widely_as_it_must() {
    let reach = |scene: Scene, request| scene.decide(request).1.reach;
    let scene = |picture| Scene::new(picture, 9, Supply::Pages);
    assert_eq!(reach(scene("uu#"), hole(2)), Reach::Near);
    assert_eq!(reach(scene("u#"), hole(2)), Reach::Surplus);
    assert_eq!(reach(Scene { has_more_surplus: true, ..scene("u#") }, hole(2)), Reach::AllSurplus);
    assert_eq!(reach(Scene { has_more_surplus: true, ..scene("xx#") }, hole(2)), Reach::Surplus);

    // A small heap grows without a sweep, up to the ceiling.
    let small = Request::hole(256, 256, TUNING);
    assert_eq!(reach(scene("x#"), small), Reach::Near);
    assert_eq!(
        reach(Scene { demand: demand_of(0), ..scene("x###################") }, small),
        Reach::Surplus
    );
}

#[test]
fn after_a_failed_plan_a_search_stops_sweeping_or_looks_at_everything() {
    let (first, budget) = (hole(2), Request::new(Goal::Budget, PAGE));
    assert_eq!(first.after_failure(Reach::Surplus), Request { steals_first: false, ..first });
    assert_eq!(first.after_failure(Reach::Busy), Request { reach: Reach::Finished, ..first });
    assert_eq!(first.optional().after_failure(Reach::Near), first.optional());
    assert_eq!(budget.after_failure(Reach::Idle), budget);
}

#[test]
fn a_map_lists_many_blocks_and_more_bytes_than_are_asked_for_and_a_deeper_one_more() {
    let cases = [(1, 1000), (200, 4), (200, 20), (100_000, 100_000)];
    let is_enough = |depth| {
        let request = Request { depth, ..hole(4) };
        cases.map(|(blocks, pages)| request.has_listed_enough(blocks, pages * PAGE))
    };
    assert_eq!([1, 64].map(is_enough), [[false, false, true, true], [false, false, false, true]]);
}

#[test]
fn the_ceiling_follows_the_greatest_need_since_the_last_trim() {
    let mut demand = Demand::default();
    let is_just_above = |demand: &Demand, pages: u64| {
        (pages * PAGE..pages * PAGE * 5 / 4).contains(&demand.ceiling_bytes(TUNING))
    };
    [10_000, 3000].into_iter().for_each(|pages| demand.note_needed(pages * PAGE));
    assert!(is_just_above(&demand, 10_000));
    demand.note_trim(1000 * PAGE);
    assert!(is_just_above(&demand, 1000));
}

#[test]
fn no_lane_takes_over_for_a_while_after_a_busy_stream_was_seen() {
    let (mut demand, activity) = (Demand::default(), heavy_lane());
    let mut after = |count, was_idle| {
        (0..count).for_each(|_| demand.note_look(was_idle));
        activity.takes_over(&demand, TUNING)
    };
    assert_eq!(
        [after(1, true), after(1, false), after(2, true), after(10_000, true)],
        [true, false, false, true]
    );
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
                Plan::Extend { anchor, growth: Growth { bytes, .. } } => {
                    assert!(
                        anchor.end - anchor.start + bytes == request.bytes
                            && bytes <= room_pages * PAGE
                    )
                }
                Plan::Grow(Growth { bytes, .. }) => assert_eq!(bytes, room_pages * PAGE),
                Plan::Map { sizes } => {
                    let (mut layout, range) = (Layout::new(8).unwrap(), 0..request.bytes);
                    assert!(layout.make(
                        &range,
                        &mut map,
                        (Some(&scene.views), &scene.pages),
                        &sizes
                    ));
                    let aliases = layout.aliases();
                    assert_eq!(aliases.len() as u64, wanted_pages);
                    assert!(aliases.iter().all(|it| is_free(it.shown(range.end))));
                    assert!(aliases.is_sorted_by(|one, next| one.source < next.source));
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

#[test]
fn a_sweep_leaves_more_when_it_is_early_and_to_light_lanes() {
    let mut demand = Demand::default();
    demand.note_needed(10_000 * PAGE);
    let keeps = |reach, ready_pages: u64, weight, pages: u64| {
        let mut allowance = Allowance::new(reach, &demand, ready_pages * PAGE, TUNING);
        allowance.spend(weight, pages * PAGE).then(|| allowance.would_widen())
    };
    let kept = |weight| {
        let cases = [
            (Reach::Surplus, 0, 2),
            (Reach::Surplus, 0, 100),
            (Reach::Surplus, 9000, 2000),
            (Reach::AllSurplus, 9000, 100),
        ];
        cases.map(|(reach, ready_pages, pages)| keeps(reach, ready_pages, weight, pages))
    };
    assert_eq!(kept(Weight::Heavy), [None, None, Some(true), None]);
    assert_eq!(kept(Weight::Light), [Some(false), Some(true), None, None]);
    assert_eq!(kept(Weight::Small), [Some(false), None, None, None]);
}

fn heavy_lane() -> Activity {
    let mut activity = Activity::default();
    activity.note_miss(100 * PAGE, TUNING);
    activity
}

/// Ends ten turns of a lane, each with so many allocations and so many of its 1,000 pages free.
fn after_turns(allocations: u64, free_pages: u64, lanes: usize) -> Activity {
    let (mut activity, heap_bytes, free_bytes) = (heavy_lane(), 1000 * PAGE, free_pages * PAGE);
    for turn in 1..=10 {
        let end = LaneState {
            allocations: turn * allocations,
            heap_bytes,
            free_bytes,
            lanes,
            is_pool_tight: false,
        };
        activity.end_turn(Class::Large, &end, TUNING);
    }
    activity
}

#[rustfmt::skip]
#[test]
fn a_lane_keeps_its_memory_only_after_short_turns() {
    for (allocations, free_pages, lanes, keeps) in [
        (1000,  100,  4, false),
        (  20,  100,  4, true),
        (  20,  100, 50, true),
        // The lane is empty, after a whole request or after one buffer.
        (  20, 1000,  4, false),
        (   1, 1000,  4, true),
        (   1, 1000, 50, false),
        // A lane that has not allocated has had no turn.
        (   0,  100,  4, false),
    ] {
        let activity = after_turns(allocations, free_pages, lanes);
        let verdict = (activity.is_keeper(), activity.takes_over(&Demand::default(), TUNING));
        assert_eq!(verdict, (keeps, !keeps), "{allocations}, {free_pages}, {lanes}");
    }
}

#[test]
fn a_keeper_stays_one_for_as_long_as_sweeps_show_the_reason() {
    let sweeps = |mut activity: Activity, own: u64, mean_allocations: u64| {
        let traffic = Traffic { mean_allocations, are_others_at_work: mean_allocations > 0 };
        (1..10_000).find(|sweep| {
            let lane = LaneState {
                allocations: sweep * own,
                heap_bytes: PAGE,
                free_bytes: 0,
                lanes: 4,
                is_pool_tight: false,
            };
            activity.note_sweep(&lane, traffic, false);
            !activity.is_keeper()
        })
    };
    let (alternating, mut concurrent) = (after_turns(1, 100, 4), heavy_lane());
    assert_eq!([sweeps(alternating, 5, 5), sweeps(alternating, 0, 1000)], [None, Some(1)]);
    concurrent.note_overlap(256, TUNING);
    assert!(!concurrent.is_keeper());
    concurrent.note_overlap(PAGE, TUNING);
    let [all_idle, idle, busy] =
        [(0, 0), (0, 5), (5, 5)].map(|(own, others)| sweeps(concurrent, own, others).unwrap());
    assert!(2 < all_idle && all_idle < idle && idle == busy);
}

#[test]
fn the_heap_that_is_lengthened_is_the_one_that_the_blocks_come_from() {
    let goal = |bytes| {
        let mut pace = Pace::default();
        (0..1000)
            .find_map(|_| pace.note_batch(Batch { blocks: 2, bytes }, TUNING))
            .map(|it| it.goal)
    };
    assert_eq!(
        [PAGE - 512, PAGE].map(goal),
        [Class::Small, Class::Large].map(|it| Some(Goal::Hole(it)))
    );
}

#[test]
fn a_heap_is_lengthened_only_for_a_long_run_of_short_batches_of_small_blocks() {
    let first_hole = |batch: fn(u64) -> (u64, u64)| {
        let mut pace = Pace::default();
        (0..1000).find_map(|miss| {
            let (blocks, bytes) = batch(miss);
            Some((miss, pace.note_batch(Batch { blocks, bytes }, TUNING)?.bytes))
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
