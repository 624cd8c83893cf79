//! The program's buffers, and eager work on them.

use cupool::cudarc::driver::LaunchConfig;
use cupool::sim::{Sim, SimKernel, SimStream};
use cupool::{Buffer, Error, Lane, SharedBuffer, View, ViewMut};

use super::{LANES, POOLS, World};
use crate::input::Input;

pub enum Storage {
    Own(Buffer<u8, Sim>),
    /// Its owners, which all start at its first byte. The last is the one that is used.
    Shared(Vec<SharedBuffer<u8, Sim>>),
}

pub struct Item {
    pub storage: Storage,
    pub pool: usize,
    /// Its place in `World::values`, which graphs go on using after the buffer's drop.
    pub cell: usize,
    /// Known from its first fill on.
    pub address: Option<u64>,
}

impl Item {
    pub fn new(buffer: Buffer<u8, Sim>, pool: usize, cell: usize) -> Self {
        Self { storage: Storage::Own(buffer), pool, cell, address: None }
    }

    pub fn view(&self) -> View<'_, u8, Sim> {
        match &self.storage {
            Storage::Own(buffer) => buffer.as_view(),
            Storage::Shared(owners) => owners.last().unwrap().as_view(),
        }
    }

    pub fn view_mut(&mut self) -> ViewMut<'_, u8, Sim> {
        match &mut self.storage {
            Storage::Own(buffer) => buffer.as_view_mut(),
            Storage::Shared(owners) => owners.last_mut().unwrap().as_view_mut(),
        }
    }

    pub fn fill(&mut self, stream: &SimStream, value: u8) -> Result<(), Error> {
        let address = self.view_mut().address_mut(stream)?;
        stream.write(*self.address.insert(address), self.view().bytes(), value);
        Ok(())
    }

    /// Reads all of `from`, and takes its first byte.
    pub fn copy_by_address(&mut self, stream: &SimStream, from: &Self) -> Result<(), Error> {
        let (source, target) = (from.view().address(stream)?, self.view_mut().address_mut(stream)?);
        stream.read(source, from.view().bytes());
        stream.copy(target, source, 1);
        Ok(())
    }

    /// Takes the first byte of `from`, by the pool's own copy.
    pub fn copy_first(&mut self, stream: &SimStream, from: &Self) -> Result<(), Error> {
        self.view_mut().narrow(..1)?.copy_from(stream, from.view().slice(..1)?)
    }
}

/// As [`Item::copy_by_address`], by a `Launch` on a lane of any pool.
pub fn launch_copy(lane: &Lane<Sim>, to: &mut Item, from: &Item) -> Result<(), Error> {
    let kernel = SimKernel::new(|stream, arguments| {
        let [target, source] = [0, 1].map(|it| arguments[it].memory().unwrap());
        stream.read(source.start, source.end - source.start);
        stream.copy(target.start, source.start, arguments[2].value().unwrap());
    });
    let mut launch = lane.launch_builder(&kernel);
    launch.arg(to.view_mut()).arg(from.view()).arg(&1_u64);
    // SAFETY: the kernel writes its first argument, and reads as much of its second as the third says.
    unsafe { launch.launch(LaunchConfig::for_num_elems(1)) }
}

impl World {
    pub(super) fn fill(
        &mut self,
        index: usize,
        stream: &SimStream,
        value: u8,
    ) -> Result<(), Error> {
        self.items[index].fill(stream, value)?;
        self.values[self.items[index].cell] = Some(value);
        Ok(())
    }

    pub(super) fn read(&self, index: usize, stream: &SimStream) -> Result<(), Error> {
        let item = &self.items[index];
        let address = item.view().address(stream)?;
        stream.read(address, item.view().bytes());
        self.values[item.cell].inspect(|&value| stream.check(address, 1, value));
        Ok(())
    }

    /// Notes a copy between two cells. One that the driver has failed may have been queued, or not.
    pub(super) fn note_copy(
        &mut self,
        (to, from): (usize, usize),
        stream: &SimStream,
        result: Result<(), Error>,
    ) -> Result<(), Error> {
        // Where the driver refuses to wait for an unknown stream, only the caller can.
        if matches!(result, Err(Error::Driver(error)) if error.call == "synchronize_stream") {
            stream.synchronize();
        }
        if result != Err(Error::Asleep) {
            self.values[to] = self.values[from].filter(|_| result.is_ok());
        }
        result
    }

    /// A copy on `stream`, or a launch on a lane's.
    pub(super) fn copy(&mut self, input: &mut Input, stream: &SimStream) -> Result<(), Error> {
        let indices = input.index(&self.items).zip(input.index(&self.items));
        let Some(Ok([to, from])) = indices.map(|it| self.items.get_disjoint_mut(it.into())) else {
            return Ok(());
        };
        let cells = (to.cell, from.cell);
        if input.one_in(2) {
            let lane = self.lanes[input.below(POOLS)][input.below(LANES)].clone();
            let result = launch_copy(&lane, to, from);
            return self.note_copy(cells, lane.stream(), result);
        }
        // The host waits for a stream of the pools' context that they do not know.
        if stream.raw() == self.streams[LANES].raw() {
            self.gates.clear();
        }
        let result = to.copy_first(stream, from);
        self.note_copy(cells, stream, result)
    }

    /// A copy or a launch to or from a pool abroad, on either side's stream. It must not block, and
    /// would fail at a gate if it did.
    pub(super) fn copy_abroad(&mut self, input: &mut Input) -> Result<(), Error> {
        let Some(index) = input.index(&self.items) else { return Ok(()) };
        let (far_lane, far) = &mut self.abroad[input.below(2)];
        let lane = input.pick(&[&*far_lane, &self.lanes[0][0], &self.lanes[0][1]]).clone();
        // The host does wait if a pool cannot have its relay stream.
        if self.has_faults {
            self.gates.clear();
        } else if input.one_in(4) {
            self.gates.push(lane.stream().hold());
        }
        let near = &mut self.items[index];
        let (to, from) = if input.one_in(2) { (near, far) } else { (far, near) };
        let result = match input.one_in(2) {
            true => launch_copy(&lane, to, from),
            false => to.copy_first(lane.stream(), from),
        };
        let cells = (to.cell, from.cell);
        self.note_copy(cells, lane.stream(), result)
    }

    /// Makes a buffer shared storage, or changes its owners.
    pub(super) fn share(&mut self, input: &mut Input) {
        let Some(mut item) = input.take(&mut self.items) else { return };
        let mut owners = match item.storage {
            Storage::Own(buffer) => vec![buffer.share()],
            Storage::Shared(owners) => owners,
        };
        let first = owners[0].clone();
        match input.below(4) {
            0 => owners.truncate(1),
            1 => owners.push(first.narrow(..first.len().div_ceil(2)).unwrap()),
            2 => owners.push(first.cast::<i8>().and_then(|it| it.cast()).unwrap()),
            _ => owners.push(first),
        }
        item.storage = Storage::Shared(owners);
        self.items.push(item);
    }
}
