//! How a store fails.

/// Why there is no answer. The text goes to clients, so it names no node; the log does.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum StoreError {
    #[error("the store is unavailable")]
    Unavailable,
    #[error("the store did not answer in time")]
    Timeout,
    #[error("the server has more work than it can finish in time")]
    Overloaded,
    #[error("the server's buffers are full")]
    BuffersFull,
    #[error("the store holds something other than a hash of JSON objects for SKU {0:?}")]
    BadData(String),
    #[error("the store refused to read SKU {0:?}")]
    Refused(String),
}
