//! Using buffers on streams and on the host. The pool alone orders these uses, but for replays.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use cupool::cudarc::driver::LaunchConfig;
use cupool::sim::{SimKernel, SimStream};
use cupool::{Access, Error};

use super::buffers::{Item, Memory};
use super::{OTHER_CONTEXT, OTHER_DEVICE, PER_THREAD, World, note};
use crate::input::Input;

/// The most that is copied to the host at a time.
const SAMPLE_BYTES: u64 = 64;

impl World {
    /// An item and a stream that can take work. The item is often the newest.
    pub(super) fn pick_use(&self, input: &mut Input) -> Option<(usize, usize)> {
        let (choice, stream) = (usize::from(input.byte()), self.pick_stream(input));
        let newest = self.items.len().checked_sub(1)?;
        let index = if choice < 64 { newest } else { choice % self.items.len() };
        Some((index, stream)).filter(|_| self.takes_work(stream) && self.may_use(index, stream))
    }

    /// The pools that must be awake for a use of these items. An empty one has no memory.
    fn owners(&self, indices: &[usize]) -> Vec<usize> {
        let items = indices.iter().map(|&index| &self.items[index]);
        items.filter(|item| item.bytes() > 0).map(|item| item.member).collect()
    }

    /// Makes one use of an item: `work` gets its address from the pool and queues on the stream.
    fn with_use(
        &mut self,
        index: usize,
        stream: usize,
        access: Access,
        work: impl FnOnce(&mut Self, &SimStream) -> Result<(), Error>,
    ) -> bool {
        let (member, history) = (self.items[index].member, Arc::clone(&self.items[index].history));
        note!(self, "{access:?} tag {} on stream {stream}", history.tag);
        self.before_use(&history, stream);
        let result = work(self, &self.queue(stream));
        let is_foreseen = |error| match error {
            Error::UnknownStream => !self.has_lane(member, stream),
            Error::Invalid(reason) => access == Access::Write && reason.contains("scratch"),
            _ => false,
        };
        let is_done = self.expect_awake(&self.owners(&[index]), result, is_foreseen).is_some();
        self.after_use(&history, stream);
        if access == Access::Write && !is_done && !self.is_eager(stream) {
            // The pool may now take it that the graph writes the buffer.
            history.is_fleeting.store(true, Relaxed);
        }
        is_done
    }

    pub(super) fn write(&mut self, index: usize, stream: usize) {
        if self.takes_work(stream) && self.may_use(index, stream) {
            self.write_through(index, stream, false);
        }
    }

    fn write_through(&mut self, index: usize, stream: usize, is_alias: bool) {
        let is_done = self.with_use(index, stream, Access::Write, |world, queue| {
            let alias = is_alias.then(|| world.sim.borrow_stream(queue.raw()));
            let address =
                world.items[index].view_mut().address_mut(alias.as_deref().unwrap_or(queue))?;
            world.note_address(index, address);
            queue.write(address, world.items[index].bytes(), world.items[index].history.tag);
            Ok(())
        });
        if is_done {
            self.note_written(index, stream);
        }
    }

    /// Checks as much of an item as is known to hold its tag, and reads all of it.
    fn queue_read(&self, index: usize, stream: usize, address: u64) {
        let (item, queue) = (&self.items[index], self.queue(stream));
        queue.read(address, item.bytes());
        queue.check(address, self.written_bytes(index, stream), item.history.tag);
    }

    fn read(&mut self, index: usize, stream: usize) -> bool {
        self.with_use(index, stream, Access::Read, |world, queue| {
            let address = world.items[index].view().address(queue)?;
            world.note_address(index, address);
            world.queue_read(index, stream, address);
            Ok(())
        })
    }

    pub(super) fn launch_kernel(&mut self, input: &mut Input) {
        let Some((index, stream)) = self.pick_use(input) else { return };
        match input.below(32) {
            0..18 => _ = self.read(index, stream),
            manner => self.write_through(index, stream, manner == 31),
        }
    }

    /// Writes through the newest other owner of shared storage, as wider elements if they fit.
    pub(super) fn write_part(&mut self, input: &mut Input) {
        let has_parts =
            |item: &Item| matches!(&item.memory, Memory::Shared { parts, .. } if !parts.is_empty());
        let (index, stream) = (self.items.iter().rposition(has_parts), self.pick_stream(input));
        let Some(index) = index.filter(|&it| self.takes_work(stream) && self.may_use(it, stream))
        else {
            return;
        };
        self.with_use(index, stream, Access::Write, |world, queue| {
            let Item { memory: Memory::Shared { whole, parts, .. }, history, address, .. } =
                &mut world.items[index]
            else {
                unreachable!("it has parts")
            };
            let part = parts.last_mut().unwrap();
            let start = match part.cast::<u16>() {
                Ok(mut wide) => wide.address_mut(queue)?,
                Err(_) => part.address_mut(queue)?,
            };
            assert!(address.is_none_or(|it| it + whole.bytes() == start + part.bytes()));
            queue.write(start, part.bytes(), history.tag);
            Ok(())
        });
    }

    /// A `Launch` that reads one item and writes another, on the stream of any pool's lane.
    pub(super) fn launch_pair(&mut self, input: &mut Input) {
        let (Some(lane), Some(from), Some(to)) =
            (input.index(&self.lanes), input.index(&self.items), input.index(&self.items))
        else {
            return;
        };
        let (stream, both) = (self.lanes[lane].stream, [from, to]);
        if from == to
            || !self.takes_work(stream)
            || both.iter().any(|&it| !self.may_use(it, stream))
        {
            return;
        }
        let [source, target] = both.map(|it| Arc::clone(&self.items[it].history));
        note!(self, "launch from tag {} to tag {} on stream {stream}", source.tag, target.tag);
        if both.iter().any(|&it| !self.has_lane(self.items[it].member, stream)) {
            self.gates.clear();
        }
        [&source, &target].into_iter().for_each(|it| self.before_use(it, stream));
        let (known_bytes, tags) = (self.written_bytes(from, stream), (source.tag, target.tag));
        let kernel = SimKernel::new(move |queue, arguments| {
            let [read, written] = [0, 1].map(|it| arguments[it].memory().unwrap());
            queue.read(read.start, read.end - read.start);
            queue.check(read.start, known_bytes, tags.0);
            queue.write(written.start, written.end - written.start, tags.1);
        });
        let [read, written] = self.items.get_disjoint_mut(both).unwrap();
        let mut launch = self.lanes[lane].lane.launch_builder(&kernel);
        launch.arg(read.view()).arg(written.view_mut());
        // SAFETY: the kernel reads its first argument and writes its second.
        let result = unsafe { launch.launch(LaunchConfig::for_num_elems(1)) };
        drop(launch);
        self.wait_if_refused(&result, stream);
        // A launch may refuse even an empty buffer of a sleeping pool.
        let is_any_asleep = both.iter().any(|&it| self.is_asleep(self.items[it].member));
        let is_foreseen = |error| {
            matches!(error, Error::Invalid(why) if why.contains("scratch"))
                || (is_any_asleep && error == Error::Asleep)
        };
        let is_done = self.expect_awake(&self.owners(&both), result, is_foreseen).is_some();
        [&source, &target].into_iter().for_each(|it| self.after_use(it, stream));
        if is_done {
            self.note_written(to, stream);
        } else if !self.is_eager(stream) {
            target.is_fleeting.store(true, Relaxed);
        }
    }

    /// Where the driver refuses to wait for an unknown stream, only the caller can.
    pub(super) fn wait_if_refused(&self, result: &Result<(), Error>, stream: usize) {
        if matches!(result, Err(Error::Driver(error)) if error.call == "synchronize_stream") {
            self.streams[stream].synchronize();
        }
    }

    /// A fill on a stream of another context or device, for which the host must not wait.
    pub(super) fn use_abroad(&mut self, input: &mut Input) {
        let Some(index) = input.index(&self.items) else { return };
        let (stream, is_held) = (input.pick(&[OTHER_CONTEXT, OTHER_DEVICE]), input.one_in(2));
        let pool = &self.members[self.items[index].member].pool;
        if stream == OTHER_DEVICE && self.expect(pool.enable_peer(&self.peer), |_| false).is_none()
        {
            return;
        }
        // The host does wait if the pool cannot have its relay stream.
        if self.may_meet_faults() || self.settings.is_tight("lanes") {
            self.gates.clear();
        } else if is_held {
            self.gates.push(self.streams[stream].hold());
        }
        let is_done = self.with_use(index, stream, Access::Write, |world, queue| {
            let tag = world.items[index].history.tag;
            let result = world.items[index].view_mut().fill(queue, tag);
            world.wait_if_refused(&result, stream);
            result
        });
        if is_done {
            self.note_written(index, stream);
        }
    }

    /// Takes both halves' addresses before either's work is queued.
    pub(super) fn write_halves(&mut self, input: &mut Input) {
        let (Some((index, low_stream)), high_stream) = (self.pick_use(input), input.below(2))
        else {
            return;
        };
        if !self.is_eager(low_stream) || !self.is_eager(high_stream) {
            return;
        }
        let (member, history) = (self.items[index].member, Arc::clone(&self.items[index].history));
        if !self.has_lane(member, high_stream) {
            return;
        }
        self.before_use(&history, high_stream);
        let is_done = self.with_use(index, low_stream, Access::Write, |world, low_queue| {
            note!(world, "    with its upper half on stream {high_stream}");
            let high_queue = world.queue(high_stream);
            let mut view = world.items[index].view_mut();
            let (mut low, mut high) = view.split_at_mut(view.len() / 2)?;
            let addresses = (low.address_mut(low_queue)?, high.address_mut(&high_queue)?);
            low_queue.write(addresses.0, low.bytes(), history.tag);
            high_queue.write(addresses.1, high.bytes(), history.tag);
            Ok(())
        });
        self.after_use(&history, high_stream);
        if is_done {
            self.note_written(index, low_stream);
        }
    }

    /// Reads on a second stream, which the caller orders and the pool is only told of.
    pub(super) fn declare(&mut self, input: &mut Input) {
        let (Some((index, first)), second) = (self.pick_use(input), self.pick_stream(input)) else {
            return;
        };
        if self.is_eager(first) && self.is_eager(second) && self.read(index, first) {
            self.with_use(index, second, Access::Read, |world, queue| {
                note!(world, "    as a declared use");
                world.items[index].view().declare(queue)?;
                queue.wait_for(&world.queue(first));
                world.queue_read(index, second, world.items[index].address.unwrap());
                Ok(())
            });
        }
    }

    /// The thread is gone, and its stream with it, before the work has run.
    pub(super) fn write_on_another_thread(&mut self, input: &mut Input) {
        let Some(index) = input.index(&self.items) else { return };
        let (queue, is_held) = (self.queue(PER_THREAD), input.one_in(2));
        let item = &mut self.items[index];
        note!(self, "write tag {} on another thread, held {is_held}", item.history.tag);
        let write = || {
            queue.wait_for(&item.history.edges.replays);
            let address = item.view_mut().address_mut(&queue)?;
            let gate = is_held.then(|| queue.hold());
            queue.write(address, item.bytes(), item.history.tag);
            item.history.edges.uses.wait_for(&queue);
            item.history.is_used.store(true, Relaxed);
            Ok(gate)
        };
        let result = std::thread::scope(|scope| scope.spawn(write).join().unwrap());
        let is_foreseen = |error| matches!(error, Error::Invalid(_));
        if let Some(gate) = self.expect_awake(&self.owners(&[index]), result, is_foreseen) {
            self.gates.extend(gate);
        }
    }

    /// The pool's own fill and download, which take streams that it does not know.
    pub(super) fn copy(&mut self, input: &mut Input) {
        let Some((index, stream)) = self.pick_use(input).filter(|&(_, at)| self.is_eager(at))
        else {
            return;
        };
        let (tag, is_fill) = (self.items[index].history.tag, input.one_in(2));
        // A download of no bytes needs no memory, and so succeeds in a sleeping pool.
        if !is_fill
            && self.is_asleep(self.items[index].member)
            && self.written_bytes(index, stream) == 0
        {
            return;
        }
        if !is_fill || !self.has_lane(self.items[index].member, stream) {
            self.gates.clear();
        }
        let access = if is_fill { Access::Write } else { Access::Read };
        let is_done = self.with_use(index, stream, access, |world, queue| {
            note!(world, "    by a checked call");
            let len = world.written_bytes(index, stream).min(SAMPLE_BYTES) as usize;
            let result = match is_fill {
                true => world.items[index].view_mut().fill(queue, tag),
                false => (world.items[index].view().slice(..len)?.to_vec(queue))
                    .map(|bytes| assert_eq!(bytes, vec![tag; len])),
            };
            world.wait_if_refused(&result, stream);
            result
        });
        if is_done && is_fill {
            self.note_written(index, stream);
        }
    }

    pub(super) fn use_on_host(&mut self, input: &mut Input) {
        let Some(item) = input.take(&mut self.items) else { return };
        if !self.settings.is_host_visible() || item.bytes() == 0 || item.is_shared() {
            return self.items.push(item);
        }
        let (history, writes) = (Arc::clone(&item.history), input.one_in(2));
        note!(self, "use tag {} on the host, writing {writes}", history.tag);
        // A buffer that no stream has used must be ready at once, whatever is held.
        if history.is_used.load(Relaxed) {
            self.gates.clear();
            history.edges.replays.synchronize();
        }
        let (buffer, rebuild) = item.into_buffer();
        let mut host = buffer.into_host().unwrap();
        let result = if writes { host.host_address_mut() } else { host.host_address() };
        match self.expect(result, |_| false) {
            Some(address) if writes => self.sim.host_write(address, &[history.tag]),
            Some(address) if history.written_bytes.load(Relaxed) > 0 => {
                assert_eq!(self.sim.host_read(address, 1), [history.tag]);
            }
            _ => {}
        }
        self.items.push(rebuild(Memory::Buffer(host.into_buffer())));
    }
}
