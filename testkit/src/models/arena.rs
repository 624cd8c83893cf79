//! The checked arena against a list of live ranges, with as few nodes as its documentation asks.

use cupool::arena::{Arena, Block, MAX_BYTES, Node, Shortage};

use crate::input::Input;

/// Runs a program, frees what is left, and allocates the whole capacity in one block.
pub fn run(bytes: &[u8]) {
    let mut input = Input(bytes);
    let capacity = input.pick(&[1, 1000, 1 << 16, MAX_BYTES]);
    let base = input.pick(&[0, 7, u64::MAX - capacity]);
    let promised_blocks = 1 + input.below(32);
    let mut nodes: Vec<Node> = (0..4 + 2 * promised_blocks).map(|_| Node::new()).collect();
    let mut arena = Arena::new(&mut nodes, base..base + capacity).unwrap();
    let mut live: Vec<Block> = Vec::new();
    while !input.is_spent() {
        if input.below(5) < 2 {
            input.take(&mut live).into_iter().for_each(|block| arena.free(block).unwrap());
            continue;
        }
        let share = (1 + u64::from(input.byte())) * capacity.div_ceil(4096);
        let bytes = input.pick(&[share, share, share, 1, capacity, 0, MAX_BYTES + 1, u64::MAX]);
        let align = input.pick(&[1, 1, 1, 2, 16, 256, 1 << 40, 1 << 63, 0, 3]);
        let valid = (1..=MAX_BYTES).contains(&bytes) && u64::is_power_of_two(align);
        match arena.allocate(bytes, align) {
            Ok(block) => {
                let new = block.range();
                assert!(valid && new.end - new.start == bytes && new.start % align == 0);
                assert!(base <= new.start && new.end <= base + capacity);
                let mut others = live.iter().map(Block::range);
                assert!(others.all(|other| other.end <= new.start || new.end <= other.start));
                live.push(block);
            }
            Err(Shortage::Nodes) => assert!(live.len() >= promised_blocks),
            Err(Shortage::Bytes) if valid => {
                let padded = bytes + (align - 1);
                assert!(arena.largest_free_bytes() <= padded + padded / 32);
            }
            Err(Shortage::Bytes) => {}
        }
    }
    live.into_iter().for_each(|block| arena.free(block).unwrap());
    assert_eq!(arena.largest_free_bytes(), capacity);
    assert_eq!(arena.allocate(capacity, 1).unwrap().range(), base..base + capacity);
}
