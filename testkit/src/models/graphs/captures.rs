//! Capturing graphs, and launching them.

use std::sync::Arc;

use cupool::sim::{Sim, SimStream};
use cupool::{Error, Graph, Lane};

use super::items::{Item, launch_copy};
use super::{LANES, PINNED, World, pick_size};
use crate::input::Input;

/// What a graph does, over the cells of the program's buffers and then of its own.
#[derive(Clone, Copy)]
enum Effect {
    Fill(usize, u8),
    Copy { to: usize, from: usize },
}

pub struct Owned {
    graph: Graph<Sim>,
    effects: Vec<Effect>,
}

impl Owned {
    pub fn uses(&self, cell: usize) -> bool {
        self.effects.iter().any(|effect| match *effect {
            Effect::Fill(filled, _) => filled == cell,
            Effect::Copy { to, from } => to == cell || from == cell,
        })
    }
}

impl World {
    pub(super) fn launch(&mut self, index: usize, stream: &SimStream) -> Result<(), Error> {
        let (Owned { graph, effects }, waits) =
            (&self.graphs[index], self.sim.calls("synchronize_device"));
        let launched = graph.launch(stream);
        assert!(
            self.has_faults || self.sim.calls("synchronize_device") == waits,
            "a launch blocked"
        );
        for effect in effects.iter().filter(|_| launched != Err(Error::Asleep)) {
            let (cell, value) = match *effect {
                Effect::Fill(cell, value) => (cell, Some(value)),
                Effect::Copy { to, from } => (to, self.values[from]),
            };
            // A launch that fails may have reached the device, or not.
            self.values[cell] = value.filter(|_| launched.is_ok());
        }
        launched
    }

    pub(super) fn capture(&mut self, input: &mut Input) -> Result<(), Error> {
        let (pool, origin, group) = (input.below(PINNED), input.below(LANES), input.below(4));
        let script: Vec<u8> = (0..4 * (1 + input.below(12))).map(|_| input.byte()).collect();
        let mut lane = match input.one_in(2) {
            true => self.lanes[pool][origin].clone(),
            false => self.pool(pool).lane(&self.streams[origin])?,
        };
        let group = self.groups.get(group).copied();
        let body = |_: &mut Lane<Sim>| self.record(&mut Input(&script), origin);
        let (graph, (effects, outputs, cells)) = match group {
            Some(group) => lane.capture_in(group, body)?,
            None => lane.capture(body)?,
        };
        self.values.resize(cells, None);
        self.items.extend(outputs);
        self.graphs.push(Owned { graph, effects });
        Ok(())
    }

    /// A capture's body. Returns its effects, the buffers that outlive it and the number of cells.
    fn record(
        &mut self,
        script: &mut Input,
        origin: usize,
    ) -> Result<(Vec<Effect>, Vec<Item>, usize), Error> {
        let (first_own, origin) = (self.items.len(), self.streams[origin].clone());
        let (mut effects, mut cells, mut forks) = (Vec::new(), self.values.len(), Vec::new());
        let mut queue_all = || {
            while !script.is_spent() {
                let branch = script.below(2 * (LANES + 1));
                let stream = self.streams[..=LANES].get(branch).unwrap_or(&origin).clone();
                if !Arc::ptr_eq(&stream, &origin) && !forks.contains(&branch) {
                    stream.wait_for(&origin);
                    forks.push(branch);
                }
                let lane_in = |lanes: &[Lane<Sim>]| {
                    lanes.iter().find(|it| Arc::ptr_eq(it.stream(), &stream)).cloned()
                };
                match (script.below(8), script.index(&self.items), script.index(&self.items)) {
                    (0..3, ..) => {
                        let pool = script.pick(&[0, 0, 1, PINNED]);
                        let Some(lane) = lane_in(&self.lanes[pool]) else { continue };
                        let mut item = Item::new(lane.alloc(pick_size(script))?, pool, cells);
                        // One that the graph does not fill is an input, if it lasts.
                        if !script.one_in(4) {
                            item.fill(&stream, cells as u8)?;
                            effects.push(Effect::Fill(cells, cells as u8));
                        }
                        self.items.push(item);
                        cells += 1;
                    }
                    (3 | 4, ..) if self.items.len() > first_own => {
                        drop(self.items.remove(first_own))
                    }
                    (5, Some(index), _) => {
                        let (item, value) = (&mut self.items[index], script.byte());
                        item.fill(&stream, value)?;
                        effects.push(Effect::Fill(item.cell, value));
                    }
                    (choice, Some(to), Some(from)) if to != from => {
                        let [to, from] = self.items.get_disjoint_mut([to, from]).unwrap();
                        match lane_in(&self.lanes[0]).filter(|_| choice == 7) {
                            Some(lane) => launch_copy(&lane, to, from)?,
                            None if choice == 6 => to.copy_first(&stream, from)?,
                            None => to.copy_by_address(&stream, from)?,
                        }
                        effects.push(Effect::Copy { to: to.cell, from: from.cell });
                    }
                    _ => {}
                }
            }
            Ok(())
        };
        let queued = queue_all();
        forks.iter().for_each(|&fork| origin.wait_for(&self.streams[fork]));
        let outputs = self.items.split_off(first_own);
        queued.map(|()| (effects, outputs, cells))
    }
}
