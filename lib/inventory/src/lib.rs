//! Inventory records: their format in Redis, and the readers that render them from files.

mod catalogue;
pub mod format;
mod read;

pub use catalogue::{Catalogue, Record, Sku};
pub use read::{
    Feed, FeedBatch, FileArgs, Inventory, Skipped, open, parse, read, read_with_progress,
};
