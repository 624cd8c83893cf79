//! Marks and readiness: a wait must cover a use up to its end, and need cover no more.

use cupool::Error;
use cupool::sim::SimStream;

use super::items::{Storage, launch_copy};
use super::{LANES, PINNED, World};
use crate::input::Input;

impl World {
    pub(super) fn mark(&mut self, input: &mut Input, stream: &SimStream) -> Result<(), Error> {
        input.index(&self.items).map_or(Ok(()), |it| self.items[it].view_mut().mark(stream))
    }

    pub(super) fn poll(&self, input: &mut Input) -> Result<(), Error> {
        input.index(&self.items).map_or(Ok(()), |index| self.is_ready(index).map(drop))
    }

    /// A buffer that is said to be ready is read with no wait, which the device judges.
    fn is_ready(&self, index: usize) -> Result<bool, Error> {
        let item = &self.items[index];
        let is_ready = item.view().is_ready()?;
        if let Some((address, value)) = item.address.zip(self.values[item.cell])
            && is_ready
            && !self.pool(item.pool).is_asleep()
        {
            self.probe.check(address, 1, value);
            self.probe.synchronize();
        }
        Ok(is_ready)
    }

    /// Writes a buffer, marks that, and holds the stream. What reads it next must finish all the same.
    pub(super) fn overlap(&mut self, input: &mut Input) -> Result<(), Error> {
        let (Some(chosen), Some(source)) = (input.index(&self.items), input.index(&self.items))
        else {
            return Ok(());
        };
        let graph = input.index(&self.graphs).filter(|_| input.one_in(2));
        let in_graph =
            |graph: usize| self.items.iter().position(|it| self.graphs[graph].uses(it.cell));
        let (index, first) = (graph.and_then(in_graph).unwrap_or(chosen), input.below(LANES));
        // Shared storage keeps its earlier users, and only so many of those have an end.
        if index == source || matches!(self.items[index].storage, Storage::Shared(_)) {
            return Ok(());
        }
        let (lane, second) =
            (self.lanes[0][first].clone(), self.streams[(first + 1) % LANES].clone());
        self.gates.clear();
        // A graph's first launch waits for whole streams, as does one after a use by address.
        graph.map_or(Ok(()), |graph| self.launch(graph, &second))?;
        let [to, from] = self.items.get_disjoint_mut([index, source]).unwrap();
        let (cells, marks_itself) =
            ((to.cell, from.cell), to.pool == PINNED || from.pool == PINNED);
        if marks_itself {
            let result = to.copy_first(lane.stream(), from);
            self.note_copy(cells, lane.stream(), result)?;
        } else {
            if graph.is_none() && input.one_in(2) {
                self.fill(index, lane.stream(), input.byte())?;
            } else {
                let result = launch_copy(&lane, to, from);
                self.note_copy(cells, lane.stream(), result)?;
            }
            // Each pool has its own events, and the graph may write the source.
            for marked in [index, source] {
                self.items[marked].view_mut().mark(lane.stream())?;
            }
        }
        self.gates.push(lane.stream().hold());
        match graph {
            Some(graph) => self.launch(graph, &second)?,
            None if input.one_in(2) => self.read(index, &second)?,
            None => {
                self.sim.run_unheld();
                assert!(self.is_ready(index)?, "readiness has waited past a mark");
            }
        }
        assert!(second.try_synchronize(), "a stream has waited past a mark");
        Ok(())
    }
}
