//! Views of a report.

mod cbom;
mod command;
mod diagram;
mod draft;
mod html;
mod junit;
mod terminal;
mod text;
