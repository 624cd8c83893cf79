//! Driver calls that fail while a backup is pinned or reused, while a wake's copies run, and during a switch.

use std::cell::Cell;
use std::sync::Arc;

use cupool::sim::{Fault, Live, Sim, SimStream};
use cupool::{Backing, Buffer, Error, Lane, Pool, Recall};

use super::{PAGE, builder, spring, trap};

/// The pages of one model. Each is a buffer of its own, and a step of a switch has one or two.
const PAGES: usize = 4;

#[derive(Clone, Copy, Debug, PartialEq)]
enum Parent {
    None,
    Growing,
    Fixed,
}

/// A parent, and its budget in pages, which is enough for one model or for one and a half.
type Layout = (Parent, usize);

const ROOTS: Layout = (Parent::None, PAGES);
const WHOLE: [Layout; 2] = [(Parent::Growing, PAGES), (Parent::Fixed, PAGES)];
const PARTIAL: [Layout; 2] = [(Parent::Growing, PAGES * 3 / 2), (Parent::Fixed, PAGES * 3 / 2)];

struct Model {
    pool: Pool<Sim>,
    /// Each buffer, its address, and the value of all its bytes.
    layers: Vec<(Buffer<u8, Sim>, u64, Cell<u8>)>,
}

/// Two models, of which `a` is awake and `b` asleep. The card has no more memory than the budget.
struct Rivals {
    sim: Sim,
    stream: Arc<SimStream>,
    parent: Option<Pool<Sim>>,
    pinned: Lane<Sim>,
    a: Model,
    b: Model,
}

impl Rivals {
    fn new((kind, pages): Layout) -> Self {
        // A switch keeps a little of the card free, for which the extra page is.
        let sim = Sim::new(((pages + 1) * PAGE) as u64).counting_is_eager();
        let sized = |pages| builder(&sim).budget((pages * PAGE) as u64).page_size(PAGE as u64);
        let parent = match kind {
            Parent::None => None,
            Parent::Growing => Some(sized(pages).build().unwrap()),
            Parent::Fixed => Some(sized(pages).fixed().build().unwrap()),
        };
        let stream = sim.stream();
        let pinned = sized(16 * PAGES).backing(Backing::Pinned).build().unwrap();
        let pinned = pinned.lane(&stream).unwrap();
        let model = |name, first: u8| {
            let child = parent.as_ref().map(|it| it.child(name, (PAGES * PAGE) as u64));
            let pool = child.unwrap_or_else(|| sized(PAGES)).build().unwrap();
            let layer = |value| {
                let mut buffer = pool.lane(&stream).unwrap().alloc(PAGE).unwrap();
                buffer.fill(&stream, value).unwrap();
                let address = buffer.address(&stream).unwrap();
                (buffer, address, Cell::new(value))
            };
            Model { layers: (first..).take(PAGES).map(layer).collect(), pool }
        };
        let b = model("b", 20);
        b.pool.sleep(Some(&pinned)).unwrap();
        Self { a: model("a", 10), b, sim, stream, parent, pinned }
    }

    /// As `new`, after a switch each way. Both backups then last, and `b` keeps what pages the budget allows.
    fn seasoned(layout: Layout) -> Self {
        let rivals = Self::new(layout);
        rivals
            .switch(&rivals.a, &rivals.b)
            .and_then(|()| rivals.switch(&rivals.b, &rivals.a))
            .unwrap();
        rivals
    }

    /// Changes every other layer of `a`, with no word to the pool.
    fn changed(self) -> Self {
        for (_, address, value) in self.a.layers.iter().step_by(2) {
            value.set(value.get() + 100);
            self.stream.write(*address, PAGE as u64, value.get());
        }
        self
    }

    /// Queues a check of each layer.
    fn read(&self, model: &Model) -> Result<(), Error> {
        model.layers.iter().try_for_each(|(buffer, _, value)| {
            self.stream.check(buffer.address(&self.stream)?, PAGE as u64, value.get());
            Ok(())
        })
    }

    fn switch(&self, from: &Model, to: &Model) -> Result<(), Error> {
        let waking = from.pool.switch_to(&to.pool, Some(&self.pinned))?;
        self.read(to)?;
        waking.finish()
    }

    fn pools(&self) -> impl Iterator<Item = &Pool<Sim>> {
        self.parent.iter().chain([&self.a.pool, &self.b.pool])
    }

    /// Shows that both models still have their contents, beginning with a plain wake of `a` if that can fit.
    fn assert_nothing_is_lost(&self) {
        self.parent.iter().for_each(|it| it.wake().unwrap());
        // No shortage reaches the pages that a dead driver has left with a pool of no family.
        if self.parent.is_none() && self.sim.faults_injected() > 1 && self.b.pool.is_asleep() {
            assert!(matches!(self.b.pool.sleep(None), Ok(_) | Err(Error::Asleep)));
        }
        let [first, second] =
            if self.b.pool.is_asleep() { [&self.a, &self.b] } else { [&self.b, &self.a] };
        first.pool.wake().and_then(|()| self.read(first)).unwrap();
        self.switch(first, second).unwrap();
        self.pools().for_each(Pool::audit);
    }

    /// Drops everything as it is.
    fn abandon(self) {
        let sim = self.sim.clone();
        drop(self);
        sim.assert_clean();
        assert_eq!(sim.live(), Live::default());
    }
}

#[derive(Clone, Copy, Debug)]
enum Sequel {
    TryAgain,
    WakeTheFirst,
    Abandon,
}

/// Fails each driver call of `act` in turn, once and for good, and follows each failure with each sequel.
fn sweep(
    layouts: impl IntoIterator<Item = Layout>,
    prepare: fn(Layout) -> Rivals,
    act: fn(&Rivals) -> Result<(), Error>,
) {
    for layout in layouts {
        let rivals = prepare(layout);
        let before = rivals.sim.total_calls();
        act(&rivals).unwrap();
        let calls = 0..rivals.sim.total_calls() - before;
        for (call, lasting) in calls.flat_map(|call| [(call, false), (call, true)]) {
            for sequel in [Sequel::TryAgain, Sequel::WakeTheFirst, Sequel::Abandon] {
                println!("{layout:?}, call {call}, lasting {lasting}, {sequel:?}");
                let (rivals, fault) = (prepare(layout), Fault::nth(call));
                rivals.sim.inject(if lasting { fault.for_good() } else { fault });
                let result = act(&rivals);
                assert!(result.is_ok() || rivals.sim.faults_injected() > 0);
                rivals.sim.heal();
                rivals.pools().for_each(Pool::audit);
                if let (Sequel::TryAgain, Err(_)) = (sequel, result) {
                    act(&rivals).unwrap();
                }
                if !matches!(sequel, Sequel::Abandon) {
                    rivals.assert_nothing_is_lost();
                }
                rivals.abandon();
                if result.is_ok() {
                    break;
                }
            }
        }
    }
}

fn all_layouts() -> impl Iterator<Item = Layout> {
    WHOLE.into_iter().chain(PARTIAL).chain([ROOTS])
}

/// A sleep that has failed may have taken effect, and the next then finds nothing left to give.
fn sleep_a(rivals: &Rivals) -> Result<(), Error> {
    match rivals.a.pool.sleep(Some(&rivals.pinned)) {
        Ok(_) | Err(Error::Asleep) => Ok(()),
        Err(error) => Err(error),
    }
}

#[test]
fn each_call_of_pinning_a_backup_fails() {
    sweep([ROOTS], Rivals::new, |it| it.a.pool.keep_backup(&it.pinned));
}

#[test]
fn each_call_of_a_sleep_into_a_kept_backup_fails() {
    sweep(
        WHOLE,
        |layout| Rivals::seasoned(layout).changed(),
        |it| sleep_a(it).inspect(|()| assert_eq!(it.sim.used_bytes(), 0, "a page has stayed")),
    );
}

#[test]
fn each_call_of_a_wake_that_returns_early_fails() {
    let prepare = |layout| Some(Rivals::new(layout)).inspect(|it| sleep_a(it).unwrap()).unwrap();
    sweep(WHOLE, prepare, |it| {
        let waking = it.a.pool.begin_wake()?;
        it.read(&it.a).and(waking.finish())
    });
}

#[test]
fn each_call_of_a_first_switch_fails() {
    sweep(all_layouts(), Rivals::new, |it| it.switch(&it.a, &it.b));
}

#[test]
fn each_call_of_a_switch_from_unchanged_contents_fails() {
    sweep(all_layouts(), Rivals::seasoned, |it| it.switch(&it.a, &it.b));
}

#[test]
fn each_call_of_a_switch_from_changed_contents_fails() {
    sweep(all_layouts(), |layout| Rivals::seasoned(layout).changed(), |it| it.switch(&it.a, &it.b));
}

#[test]
fn each_call_of_a_shortage_that_takes_lingering_pages_fails() {
    let prepare = |layout| {
        let rivals = Rivals::seasoned(layout).changed();
        rivals.switch(&rivals.a, &rivals.b).unwrap();
        assert_eq!(rivals.a.pool.stats().reserved_bytes, 2 * PAGE as u64, "no pages linger");
        rivals
    };
    sweep(PARTIAL, prepare, |it| {
        let third = it.parent.as_ref().unwrap().lane(&it.stream)?.alloc_zeros::<u8>(2 * PAGE)?;
        assert_eq!((third.bytes(), it.a.pool.stats().reserved_bytes), (2 * PAGE as u64, 0));
        Ok(())
    });
}

#[test]
fn each_call_of_a_familys_sleep_and_wake_fails() {
    sweep(
        PARTIAL,
        |layout| Rivals::seasoned(layout).changed(),
        |it| {
            let parent = it.parent.as_ref().unwrap();
            parent.sleep_family(Some(&it.pinned))?;
            assert_eq!(it.sim.used_bytes(), 0, "a page has stayed");
            parent.wake_family()?;
            assert!(it.b.pool.is_asleep());
            it.read(&it.a)
        },
    );
}

/// A sleep that can neither copy nor wait for its copies leaves the pool asleep with all its pages.
#[test]
fn a_familys_second_sleep_takes_the_pages_that_a_failed_one_could_not_save() {
    let rivals = Rivals::new(WHOLE[0]);
    let sleep = || rivals.parent.as_ref().unwrap().sleep_family(Some(&rivals.pinned));
    for call in 0.. {
        rivals.sim.inject(Fault::nth(call).for_good());
        assert!(sleep().is_err());
        if rivals.a.pool.is_asleep() {
            break;
        }
    }
    rivals.sim.heal();
    assert_eq!((sleep(), rivals.sim.used_bytes()), (Ok((PAGES * PAGE) as u64), 0));
    rivals.assert_nothing_is_lost();
}

#[test]
fn a_panic_in_a_handler_during_a_wake_leaves_the_lingering_pages_to_the_family() {
    let (rivals, (trap, body)) = (Rivals::seasoned(PARTIAL[0]), trap());
    let (parent, bytes) = (rivals.parent.as_ref().unwrap(), PAGES * PAGE);
    rivals.switch(&rivals.a, &rivals.b).and_then(|()| rivals.b.pool.sleep(None)).unwrap();
    let handler = move |_: &Recall| {
        body();
        false
    };
    let third = parent.child("third", bytes as u64).floor(0).on_recall(handler).build().unwrap();
    let _held = third.lane(&rivals.stream).unwrap().alloc::<u8>(bytes).unwrap();
    spring(&trap, || rivals.a.pool.wake());
    parent.audit();
    parent.lane(&rivals.stream).unwrap().alloc::<u8>(2 * PAGE).unwrap();
}

#[test]
fn a_failed_checksum_leads_to_a_full_copy_and_spoils_no_later_sleep() {
    let mut rivals = Rivals::seasoned(ROOTS);
    let copies_of_a_sleep = |it: &Rivals| {
        let before = it.sim.calls("copy");
        it.a.pool.sleep(Some(&it.pinned)).unwrap();
        let copies = it.sim.calls("copy") - before;
        it.a.pool.wake().and_then(|()| it.read(&it.a)).unwrap();
        copies
    };
    assert_eq!(copies_of_a_sleep(&rivals), 0);
    rivals = rivals.changed();
    rivals.sim.inject(Fault::nth(0).of("checksum"));
    assert!(copies_of_a_sleep(&rivals) >= PAGES as u64);
    assert_eq!(rivals.sim.faults_injected(), 1);
    // The contents go back to those of the last good checksums, which the backup no longer has.
    for (_, address, value) in rivals.a.layers.iter().step_by(2) {
        value.set(value.get() - 100);
        rivals.stream.write(*address, PAGE as u64, value.get());
    }
    assert!(copies_of_a_sleep(&rivals) >= PAGES as u64);
    assert_eq!(copies_of_a_sleep(&rivals), 0);
    rivals.abandon();
}
