//! Checking mode's guard zones and poison.

use crate::block::{ALIGN, Blocks, Flags, OwnedBlock};
use crate::driver::{Driver, Scope, StreamRef};
use crate::error::{Error, Name};

/// How a pool looks for its users' bugs. docs/inspecting.md has the details.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Checking {
    /// It does not, and that costs nothing.
    #[default]
    Off,
    /// Each buffer has a guard zone at either end, which is checked when its block is reclaimed.
    /// The block is then filled with [`Checking::POISON`].
    Guards,
    /// Each buffer is a driver allocation of its own, whose bounds compute-sanitizer knows.
    PassThrough,
}

impl Checking {
    /// The byte that fills a reclaimed block. Read as any floating-point type, it is a NaN.
    pub const POISON: u8 = 0xFF;
    /// The byte that fills guard zones.
    pub const GUARD: u8 = 0xA5;
}

/// The least size of a guard zone.
const GUARD_BYTES: u64 = ALIGN;

/// Where a buffer lies in its block.
pub(crate) struct Layout {
    front_bytes: u64,
    buffer_bytes: u64,
}

impl Layout {
    pub(crate) fn new(checking: Checking, buffer_bytes: u64, align: u64) -> Self {
        Self { front_bytes: if checking == Checking::Guards { align } else { 0 }, buffer_bytes }
    }

    pub(crate) fn block_bytes(&self) -> u64 {
        self.front_bytes
            + self.buffer_bytes.next_multiple_of(ALIGN)
            + self.front_bytes.min(GUARD_BYTES)
    }
}

/// The address and size of the zones before and after a buffer.
fn zones(address: u64, bytes: u64) -> [(u64, u64); 2] {
    [
        (address - GUARD_BYTES, GUARD_BYTES),
        (address + bytes, bytes.next_multiple_of(ALIGN) - bytes + GUARD_BYTES),
    ]
}

/// The pool's own stream, in its context.
type Queue<'a, D> = (&'a Scope<'a, D>, StreamRef<'a>);

#[derive(Default)]
pub(crate) struct Guards {
    /// Whether fills are queued that are not known to have finished.
    is_filling: bool,
    /// What has been found, and not yet reported.
    overrun: Option<Error>,
}

impl Guards {
    /// Writes a new block's guard zones, if it has any, and returns its buffer's address.
    pub(crate) fn write(
        &mut self,
        queue: Queue<impl Driver>,
        blocks: &Blocks,
        block: &OwnedBlock,
        layout: &Layout,
    ) -> Result<u64, Error> {
        let record = blocks.record(block.id());
        let address = record.range().start + layout.front_bytes;
        if layout.front_bytes > 0 {
            assert_eq!(record.bytes(), layout.block_bytes());
            self.fill(queue, &zones(address, layout.buffer_bytes), Checking::GUARD)?;
            blocks.uses(block.id()).set_address(address);
            blocks.uses(block.id()).insert(Flags::NEEDS_LOCK);
            record.set_tracked(true);
        }
        Ok(address)
    }

    /// Writes every block's guard zones again, after a sleep that has discarded them.
    pub(crate) fn rewrite(
        &mut self,
        queue: Queue<impl Driver>,
        blocks: &Blocks,
    ) -> Result<(), Error> {
        let has_zones = |&block: &_| {
            let uses = blocks.uses(block);
            uses.has(Flags::NEEDS_LOCK)
                && !uses.has(Flags::DEDICATED | Flags::GROWABLE)
                && uses.address() != 0
        };
        let of_block =
            |block| zones(blocks.uses(block).address(), blocks.record(block).requested_bytes());
        let all: Vec<_> = blocks.ids().filter(has_zones).flat_map(of_block).collect();
        self.fill(queue, &all, Checking::GUARD)
    }

    /// Checks the guard zones of a block whose uses are over, and poisons it.
    pub(crate) fn check(
        &mut self,
        queue @ (scope, stream): Queue<impl Driver>,
        blocks: &Blocks,
        block: &OwnedBlock,
        name_of: impl Fn(u64) -> Name,
    ) -> Result<(), Error> {
        let (record, uses) = (blocks.record(block.id()), blocks.uses(block.id()));
        let (address, bytes) = (uses.address(), record.requested_bytes());
        // An address of zero says that the zones were checked, and that poisoning them then failed.
        for (start, zone_bytes) in
            (address != 0).then(|| zones(address, bytes)).into_iter().flatten()
        {
            let mut zone = [Checking::GUARD; 2 * GUARD_BYTES as usize];
            // SAFETY: the zone is in the block and no longer than the array, and the stream is alive.
            unsafe { scope.driver().download(zone.as_mut_ptr(), start, zone_bytes, stream.raw())? };
            if let Some(position) = zone.iter().position(|&byte| byte != Checking::GUARD) {
                let offset = (start + position as u64).wrapping_sub(address).cast_signed();
                let label = name_of(record.label());
                self.overrun.get_or_insert(Error::Overrun { address, bytes, offset, label });
            }
        }
        uses.set_address(0);
        self.fill(queue, &[(record.range().start, record.bytes())], Checking::POISON)
    }

    fn fill(
        &mut self,
        queue: Queue<impl Driver>,
        ranges: &[(u64, u64)],
        value: u8,
    ) -> Result<(), Error> {
        self.is_filling = true;
        let filled = ranges.iter().try_for_each(|&(address, bytes)| {
            // SAFETY: the range is in a block that the caller owns and no buffer has, and the stream is alive.
            unsafe { queue.0.driver().fill(address, bytes, value, queue.1.raw()) }
        });
        let finished = self.finish(queue).or_else(|_| self.finish(queue));
        filled.map_err(Error::from).and(finished)
    }

    /// Waits for the pool's own fills. Until that succeeds, no memory may change hands or be released.
    pub(crate) fn finish(&mut self, (scope, stream): Queue<impl Driver>) -> Result<(), Error> {
        if self.is_filling {
            scope.synchronize_stream(stream)?;
            self.is_filling = false;
        }
        Ok(())
    }

    /// Reports an overrun, once.
    pub(crate) fn take_overrun(&mut self) -> Result<(), Error> {
        self.overrun.take().map_or(Ok(()), Err)
    }
}
