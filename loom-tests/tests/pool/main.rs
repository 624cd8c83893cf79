//! The pool's protocols, each on two threads with two preemptions.

mod fences;
mod lanes;
mod lifetimes;
mod slabs;
mod views;
