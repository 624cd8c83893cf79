//! The list, the heap and the arena against simple models, on seeded inputs.

use std::cell::Cell;

use cupool::arena::{Arena, Heap, Joins, Node, Nodes, Shortage};
use cupool_testkit::input;
use cupool_testkit::models::{arena, heap, list};

#[test]
fn list_matches_its_model_through_interruptions_and_tag_wrap() {
    input::for_seeds(500, 600, list::run);
}

#[test]
fn heap_matches_its_model() {
    input::for_seeds(500, 1500, heap::run);
}

#[test]
fn arena_matches_its_model_and_ends_in_one_piece() {
    input::for_seeds(500, 1000, arena::run);
}

#[test]
fn a_spare_node_is_neither_free_nor_used() {
    assert!(!Node::new().is_free() && !Node::new().is_used());
}

#[test]
fn arena_refuses_an_empty_range_and_too_few_nodes() {
    let mut nodes = [const { Node::new() }; 4];
    assert_eq!(Arena::new(&mut nodes, 9..9).unwrap_err(), Shortage::Bytes);
    assert_eq!(Arena::new(&mut nodes[..2], 0..9).unwrap_err(), Shortage::Nodes);
}

#[test]
fn arena_hands_back_another_arenas_block() {
    let [mut ours, mut theirs] = [const { [const { Node::new() }; 8] }; 2];
    let mut ours = Arena::new(&mut ours, 0..100).unwrap();
    let mut theirs = Arena::new(&mut theirs, 0..100).unwrap();
    let (kept, foreign) = (ours.allocate(60, 1).unwrap(), theirs.allocate(60, 1).unwrap());
    theirs.free(ours.free(foreign).unwrap_err()).unwrap();
    assert_eq!(ours.largest_free_bytes(), 40);
    ours.free(kept).unwrap();
}

#[test]
fn arena_hands_back_a_block_of_an_earlier_arena_over_its_nodes() {
    let mut nodes = [const { Node::new() }; 8];
    let stale = Arena::new(&mut nodes, 0..100).unwrap().allocate(60, 1).unwrap();
    let mut arena = Arena::new(&mut nodes, 0..100).unwrap();
    let stale = arena.free(stale).unwrap_err();
    let _live = arena.allocate(10, 1).unwrap();
    assert!(arena.free(stale).is_err());
    assert_eq!(arena.largest_free_bytes(), 90);
}

/// Nodes that count how often they are read.
struct Counted(Vec<Node>, Cell<usize>);

impl Nodes for Counted {
    fn node(&self, index: u32) -> &Node {
        self.1.set(self.1.get() + 1);
        &self.0[index as usize]
    }
}

#[test]
fn giving_up_a_block_does_not_walk_the_gaps() {
    let (nodes, mut heap) =
        (Counted((0..2010).map(|_| Node::new()).collect(), 0.into()), Heap::new());
    (0..2010).for_each(|index| heap.give_spare(&nodes, index));
    heap.add(&nodes, 0..4000, Joins::BOTH).unwrap();
    let blocks: Vec<_> = (0..2000).map(|_| heap.allocate(&nodes, 1).unwrap()).collect();
    for (start, &block) in (0..).zip(&blocks).step_by(2) {
        nodes.1.set(0);
        heap.remove(&nodes, block, start..start + 1).unwrap();
        assert!(nodes.1.get() < 50);
    }
}
