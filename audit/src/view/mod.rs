//! Views of a report.

mod diagram;
mod html;
mod terminal;
mod text;
