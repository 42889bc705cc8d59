//! `everyhop ingest`: makes Redis match an inventory file or a feed.

mod command;
mod follow;
mod summary;
mod write;

pub use command::{Args, Ingest};
pub use summary::Summary;
