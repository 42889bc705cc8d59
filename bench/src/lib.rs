//! Measures what a second layer of TLS costs. docs/bench.md gives the method.
//!
//! [`Bench`] gets its candidates from a [`stack`] that it starts, or from URLs. In each round, each
//! has one trial under `load`. The outcome is a [`report::Report`], and [`export`] has its views.

mod admin;
mod affinity;
mod candidate;
mod capacity;
mod compare;
mod conclusion;
mod delay;
mod estimate;
pub mod export;
mod load;
pub mod options;
mod procfs;
pub mod report;
mod run;
mod signals;
pub mod stack;
mod timer;
mod trial;
mod urls;
mod warnings;
mod worker;
pub mod workload;

pub use run::Bench;
pub use signals::ShutdownSignals;
pub use stack::reaper::run as reaper;
