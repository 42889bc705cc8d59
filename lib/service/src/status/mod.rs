//! A server's state at one moment. The status page, `ctl status` and its JSON are views of it.

mod data;
mod page;
mod tables;
mod text;

pub use data::{Certificate, Listener, Route, Status, Target};
pub(crate) use page::page;
pub use text::{grid, text};
