//! The host's uses of pinned buffers. The device judges each one, as it does a stream's.

use cupool::sim::Sim;
use cupool::{Error, HostBuffer};

use super::items::{Item, Storage};
use super::{PINNED, World};
use crate::input::Input;

impl World {
    pub(super) fn use_on_host(&mut self, input: &mut Input) -> Result<(), Error> {
        let is_pinned =
            |item: &Item| item.pool == PINNED && matches!(item.storage, Storage::Own(_));
        let pinned: Vec<_> =
            (0..self.items.len()).filter(|&it| is_pinned(&self.items[it])).collect();
        let Some(index) = input.index(&pinned) else { return Ok(()) };
        let mut item = self.items.swap_remove(pinned[index]);
        let Storage::Own(buffer) = item.storage else { unreachable!("it has one owner") };
        let mut host = buffer.into_host().unwrap();
        let result = self.access(&mut host, item.cell, input);
        item.storage = Storage::Own(host.into_buffer());
        self.items.push(item);
        result
    }

    fn access(
        &mut self,
        host: &mut HostBuffer<u8, Sim>,
        cell: usize,
        input: &mut Input,
    ) -> Result<(), Error> {
        let (manner, new) = (input.below(8), input.byte());
        let may_block = manner < 4;
        let is_settled = may_block || input.one_in(4);
        if is_settled {
            self.gates.clear();
        }
        if is_settled && !may_block {
            self.sim.run_unheld();
        }
        let old = self.values[cell];
        let read = |bytes: &[u8]| {
            assert!(old.is_none_or(|value| value == bytes[0]));
            bytes[0]
        };
        let write = |bytes: &mut [u8]| {
            read(bytes);
            bytes[0] = new;
            new
        };
        let result = match manner {
            0 => host.read_with(read),
            1 => host.write_with(write),
            2 => host.read().map(read),
            3 => host.write().map(write),
            4 | 5 => host.try_read().map(read),
            _ => host.try_write().map(write),
        };
        match result {
            Ok(value) => self.values[cell] = Some(value),
            Err(Error::WouldBlock) if !is_settled => {}
            // No slice is lent of a buffer that a launch could change, or read.
            Err(Error::Invalid(_)) if manner >= 2 && self.graphs.iter().any(|it| it.uses(cell)) => {
            }
            Err(error) => return Err(error),
        }
        Ok(())
    }
}
