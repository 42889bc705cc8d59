//! Inventory records: their format in Redis, and the readers that render them from files.

mod catalogue;
pub mod format;
pub mod read;

pub use catalogue::{Catalogue, Record, Sku};
pub use read::{FileArgs, Inventory, Skipped, read};
