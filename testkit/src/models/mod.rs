//! The models of the library. Each has a function `run`, which takes the bytes of one program.

pub mod arena;
pub mod family;
pub mod graphs;
pub mod heap;
pub mod list;
pub mod pool;

/// Prints a step of a program that runs aloud.
macro_rules! note {
    ($world:expr, $($text:tt)*) => {
        if $world.is_verbose {
            eprintln!($($text)*);
        }
    };
}
use note;
