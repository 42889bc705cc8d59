//! Views of a report.

mod chart;
mod html;
mod tables;
mod terminal;
mod text;

pub use chart::headline as svg;
pub use html::page as html;
pub use terminal::{brief, full};
pub(crate) use text::{number, parameters};
