//! The pool's protocols, each on two threads, and all but one with two preemptions.

mod clones;
mod ends;
mod fences;
mod jobs;
mod lanes;
mod lifetimes;
mod slabs;
mod sleep;
mod views;
