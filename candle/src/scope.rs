//! Sending a thread's tensors to another pool, or labelling them.

use std::sync::Arc;

use cupool::{Label, Pool};

use crate::registry::{self, Context, Source};
use crate::{Error, thread};

/// Says where the tensors that a thread makes in [`run`](Self::run) go, or what they are called.
///
/// Make a scope once, and run it as often as you like, on any thread. Scopes nest: on each device the
/// innermost pool counts, and so does the innermost label. A tensor may outlive its scope.
///
/// ```no_run
/// use cupool_candle::Scope;
/// use cupool_candle::cupool::{self, GIB, Pool};
///
/// let pool = cupool_candle::install(Pool::device(&cupool::context(0)?))?;
/// let weights = pool.child("weights", 16 * GIB).build()?;
/// let model = Scope::pool(&weights)?.run(|| { /* load it */ });
/// println!("{} bytes of weights", weights.stats().allocated_bytes);
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
#[derive(Clone)]
pub struct Scope {
    context: Context,
    effect: Effect,
}

#[derive(Clone)]
enum Effect {
    Pool(Arc<Source>),
    Label(Label),
}

impl Scope {
    /// Sends the tensors of a pool's device to that pool, which is usually a child of the installed one.
    ///
    /// A capture that begins in this scope takes its tensors from pools too, where the driver would
    /// otherwise give them graph memory. Its graph then shares its temporaries with no other.
    ///
    /// # Errors
    /// If no pool has been installed for the device.
    pub fn pool(pool: &Pool) -> Result<Self, Error> {
        let source = registry::lock().new_source(pool);
        Self::new(pool, Effect::Pool(source))
    }

    /// Labels the tensors of a pool's device, for the dumps and errors of that pool and its family.
    ///
    /// # Errors
    /// If no pool has been installed for the device.
    pub fn label(pool: &Pool, name: &str) -> Result<Self, Error> {
        Self::new(pool, Effect::Label(pool.label(name)?))
    }

    fn new(pool: &Pool, effect: Effect) -> Result<Self, Error> {
        let context = Context::of(pool);
        let is_installed = registry::lock().device(context).is_some();
        is_installed.then_some(Self { context, effect }).ok_or(Error::NotInstalled)
    }

    /// Runs `body` in the scope. Other threads are not affected, those that `body` starts included.
    pub fn run<T>(&self, body: impl FnOnce() -> T) -> T {
        /// Leaves the scope even if `body` panics.
        struct Entered;
        impl Drop for Entered {
            fn drop(&mut self) {
                thread::with(|thread| thread.scopes.borrow_mut().pop());
            }
        }
        let _entered =
            thread::with(|it| it.scopes.borrow_mut().push(self.clone())).map(|()| Entered);
        body()
    }
}

/// The innermost pool and label for a context.
#[inline]
pub(crate) fn innermost(scopes: &[Scope], context: Context) -> (Option<&Arc<Source>>, Label) {
    let (mut source, mut label) = (None, Label::default());
    for scope in scopes.iter().filter(|scope| scope.context == context) {
        match &scope.effect {
            Effect::Pool(inner) => source = Some(inner),
            Effect::Label(inner) => label = *inner,
        }
    }
    (source, label)
}

impl std::fmt::Debug for Scope {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        match &self.effect {
            Effect::Pool(source) => f.debug_tuple("Scope").field(&source.pool).finish(),
            Effect::Label(label) => f.debug_tuple("Scope").field(label).finish(),
        }
    }
}
