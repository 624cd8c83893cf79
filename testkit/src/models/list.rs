//! Two lists over shared links, against two vectors.
//!
//! A list reads a link between reading its head and swapping it. The model runs further operations
//! at that moment, as another thread could, so one thread reaches the ABA schedules. The tags start
//! just short of wrapping.

use std::cell::{Cell, RefCell};

use cupool::arena::{Link, Links, List, NIL};

use crate::input::Input;

const ELEMENTS: usize = 6;
const MAX_DEPTH: usize = 2;

struct Model<'a> {
    input: RefCell<Input<'a>>,
    links: [Link; ELEMENTS],
    lists: [List; 2],
    /// Each list's elements, with its first at the end.
    stacks: [RefCell<Vec<u32>>; 2],
    flags: [Cell<bool>; 2],
    /// The elements on no list and in no operation.
    held: RefCell<Vec<u32>>,
}

/// The links as one operation sees them, which interrupts it at each.
struct Interrupter<'a> {
    model: &'a Model<'a>,
    depth: usize,
    /// For a pop, the link as it was before the interruption.
    stale: Option<Link>,
}

impl Links for Interrupter<'_> {
    fn link(&self, index: u32) -> &Link {
        let link = self.model.links.link(index);
        if let Some(stale) = &self.stale {
            stale.set(link.get());
        }
        if self.depth < MAX_DEPTH && self.model.input.borrow_mut().one_in(3) {
            (0..=self.model.below(4)).for_each(|_| self.model.step(self.depth + 1));
        }
        self.stale.as_ref().unwrap_or(link)
    }
}

/// Runs a program, and panics if a list and its vector differ.
pub fn run(bytes: &[u8]) {
    let mut input = Input(bytes);
    let lists = [(); 2].map(|()| List::with_tag(u32::MAX - input.below(16) as u32));
    let model = Model {
        input: RefCell::new(input),
        links: Default::default(),
        lists,
        stacks: Default::default(),
        flags: Default::default(),
        held: RefCell::new((0..ELEMENTS as u32).collect()),
    };
    while !model.input.borrow().is_spent() {
        model.step(0);
    }
    (0..2).for_each(|list| model.detach(list, false));
    let mut held = model.held.take();
    held.sort_unstable();
    assert!(held.into_iter().eq(0..ELEMENTS as u32), "an element was lost or doubled");
}

impl<'a> Model<'a> {
    fn below(&self, limit: usize) -> usize {
        self.input.borrow_mut().below(limit)
    }

    fn step(&'a self, depth: usize) {
        let list = self.below(4) / 3;
        match self.below(8) {
            0..4 => self.push(list, depth),
            4..7 => self.pop(list, depth),
            _ => self.detach(list, self.below(2) == 1),
        }
        assert_eq!(self.lists[list].is_empty(), self.stacks[list].borrow().is_empty());
    }

    fn push(&'a self, list: usize, depth: usize) {
        let take = |_| self.input.borrow_mut().take(&mut self.held.borrow_mut());
        let chain: Vec<u32> = (0..=self.below(2)).filter_map(take).collect();
        chain.windows(2).for_each(|pair| self.links.link(pair[0]).set(pair[1]));
        let links = Interrupter { model: self, depth, stale: None };
        let flag = match chain[..] {
            [] => return,
            [only] => self.lists[list].push(&links, only),
            [first, .., last] => self.lists[list].push_chain(&links, first, last),
        };
        assert_eq!(flag, self.flags[list].get());
        self.stacks[list].borrow_mut().extend(chain.iter().rev());
    }

    fn pop(&'a self, list: usize, depth: usize) {
        let count = self.input.borrow_mut().pick(&[1, 1, 1, 2, 3, 0]);
        let links = Interrupter { model: self, depth, stale: Some(Link::new()) };
        let first = match count {
            1 => self.lists[list].pop(&links),
            _ => self.lists[list].pop_chain(&links, count as u32),
        };
        let available = self.stacks[list].borrow().len();
        assert_eq!(first.is_some(), (1..=available).contains(&count));
        if let Some(first) = first {
            self.hold(list, first, count);
        }
    }

    fn detach(&self, list: usize, flag: bool) {
        let count = self.stacks[list].borrow().len();
        assert_eq!(self.hold(list, self.lists[list].detach(flag), count), NIL);
        self.flags[list].set(flag);
    }

    /// Checks a chain against the top of the stack, and returns the link of its last element.
    fn hold(&self, list: usize, first: u32, count: usize) -> u32 {
        (0..count).fold(first, |index, _| {
            assert_eq!(Some(index), self.stacks[list].borrow_mut().pop());
            self.held.borrow_mut().push(index);
            self.links.link(index).get()
        })
    }
}
