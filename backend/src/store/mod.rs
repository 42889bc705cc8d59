//! Where records come from, and how they become the chunks of a JSON array.
//!
//! Both stores give records *comma-prefixed*, as in `,{…},{…}`, so that any two runs can be joined.

mod answer;
mod batch;
mod embedded;
mod error;
pub mod redis;

pub use answer::{Answer, Chunk, Store};
pub use batch::counted_bytes;
pub use error::StoreError;
