//! Views of a report.

mod bars;
mod csv;
mod curves;
mod document;
mod html;
mod markdown;
mod sections;
mod svg;
mod table;
mod tables;
mod terminal;

pub use csv::{regressions as regressions_csv, report as csv};
pub use document::Document;
pub use sections::{Layout, headline_chart as svg, regressions, report as document};
