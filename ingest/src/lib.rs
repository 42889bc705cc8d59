//! `everyhop ingest` makes Redis match an inventory file or a feed, and `everyhop export` reads it back.

mod args;
mod command;
pub mod export;
mod follow;
mod guard;
mod lease;
mod load;
mod metrics;
mod state;
mod store;
mod summary;
mod write;

pub use args::Args;
pub use command::Ingest;
pub use summary::Summary;
