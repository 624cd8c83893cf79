//! The pool's protocols, each on two threads, and nearly all with two or three preemptions.

mod clones;
mod ends;
mod families;
mod fences;
mod jobs;
mod lanes;
mod lifetimes;
mod resizing;
mod slabs;
mod sleep;
mod switches;
mod views;
