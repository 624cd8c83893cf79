//! The suite can fail: without the pool's waits its scenarios are caught.

use cupool::GIB;
use cupool::sim::{Rule, Sim};

use crate::graphs::{held, owned, replays};
use crate::memory::{budgets, lanes, views};
use crate::ordering::{marks, slabs, streams};
use crate::rig::simulated::{self, SEEDS, Simulated};
use crate::rig::{MIB, Rig, gpu};

#[test]
fn dropping_the_pools_waits_fails_each_scenario_that_needs_one() {
    let scenarios: [fn(&Simulated); 33] = [
        streams::side_stream_read_by_a_kernel,
        streams::side_stream_read_by_raw_address,
        streams::a_first_use_elsewhere_follows_the_blocks_last_owner,
        streams::conflicting_uses_are_ordered,
        streams::split_views_go_to_two_streams,
        streams::a_buffer_is_read_on_more_than_64_streams,
        streams::a_reader_may_leave_before_the_buffer_drops,
        streams::recycled_handle_of_an_owned_stream,
        streams::recycled_handle_of_a_borrowed_stream,
        lanes::stranded_memory_of_a_busy_lane,
        budgets::pages_move_under_another_streams_queued_work,
        views::a_view_that_another_stream_reads_keeps_its_pages,
        held::a_graphs_output_outlives_its_capture,
        held::forked_streams_allocate_and_share_buffers,
        replays::a_replay_follows_the_last_owner_of_a_block_from_another_lane,
        replays::a_later_use_follows_a_replay_whose_fork_wrote_the_buffer,
        replays::a_fork_with_no_lane_is_ordered_with_the_other_branches,
        owned::launches_and_other_streams_are_ordered_both_ways,
        owned::a_launch_follows_the_last_owner_of_each_block,
        owned::graphs_that_share_a_written_buffer_are_ordered,
        owned::a_group_is_ordered_on_any_streams,
        owned::a_fork_with_no_lane_is_ordered,
        owned::a_buffer_is_used_elsewhere_during_the_capture_without_blocking,
        owned::a_slabs_loan_follows_a_launch,
        marks::a_layer_runs_while_later_ones_upload,
        marks::a_marked_read_lets_the_next_write_go_ahead,
        marks::a_use_after_a_mark_is_waited_for,
        marks::a_graph_waits_only_for_its_own_upload,
        marks::shared_storage_is_written_in_place_on_any_stream,
        marks::a_mark_on_shared_storage_leaves_another_owners_address_open,
        marks::a_copy_in_another_context_does_not_block_the_host,
        slabs::blocks_are_copied_on_any_kind_of_stream_but_a_capturing_one,
        slabs::blocks_are_swapped_out_and_in_beside_decoding,
    ];
    for (index, scenario) in scenarios.iter().enumerate() {
        for seed in 0..SEEDS {
            let rig = Simulated::new(Sim::new(GIB).with_seed(seed).ignoring_waits());
            scenario(&rig);
            let raced = rig.sim.violations().iter().any(|violation| violation.rule == Rule::Race);
            assert!(raced, "scenario {index} passes without waits, with seed {seed}");
        }
    }
}

/// The side-stream read of a raw-address caller who does not declare it.
fn hide_a_read_from_the_pool<R: Rig>(rig: &R) {
    let ((lane, a), b) = (rig.lane(&rig.pool(2 * MIB)), rig.stream());
    let x = rig.filled(&lane, MIB, 1);
    rig.finish(&a);
    let gate = rig.hold(&b);
    rig.check_raw(&b, x.address(&a).unwrap(), MIB, 1);
    drop(x);
    rig.filled(&lane, MIB, 2);
    rig.open(gate);
    rig.finish(&b);
}

#[test]
fn an_undeclared_read_is_caught() {
    simulated::run(|rig| {
        hide_a_read_from_the_pool(rig);
        let rules: Vec<_> = rig.sim.take_violations().iter().map(|found| found.rule).collect();
        assert_eq!(rules, [Rule::Race, Rule::WrongBytes]);
    });
}

#[test]
#[ignore = "needs a GPU"]
fn gpu_an_undeclared_read_is_caught() {
    gpu::run(|rig| {
        hide_a_read_from_the_pool(rig);
        assert_eq!(rig.take_flags(), (0x01_01_02, false), "expected 1, and read 2");
    });
}

/// A caller keeps a view's address after its drop, while another buffer has the same page.
fn use_two_mappings_of_one_page<R: Rig>(rig: &R) {
    let (lane, stream) = rig.lane(&rig.pool(6 * MIB));
    let [first, _live, last] = [(); 3].map(|()| rig.filled(&lane, 2 * MIB, 1));
    drop((first, last));
    let view = rig.filled(&lane, 4 * MIB, 2).address(&stream).unwrap();
    let page = rig.filled(&lane, 2 * MIB, 3);
    rig.check_raw(&stream, view, 4 * MIB, 2);
    rig.finish(&stream);
    assert!(!(view..view + 4 * MIB as u64).contains(&page.address(&stream).unwrap()));
}

#[test]
fn two_mappings_of_one_page_are_caught() {
    simulated::run(|rig| {
        use_two_mappings_of_one_page(rig);
        let rules: Vec<_> = rig.sim.take_violations().iter().map(|found| found.rule).collect();
        assert_eq!(rules, [Rule::WrongBytes]);
    });
}

#[test]
#[ignore = "needs a GPU"]
fn gpu_two_mappings_of_one_page_are_caught() {
    gpu::run(|rig| {
        use_two_mappings_of_one_page(rig);
        assert_eq!(rig.take_flags(), (0x01_02_03, false), "expected 2, and read 3");
    });
}
