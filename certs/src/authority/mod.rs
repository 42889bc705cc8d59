//! A certificate folder and its life cycle: init, issue, renew, revoke and CA rotation.
//!
//! Servers share one CA, and each hop has a CA of its own for its clients, so a certificate that
//! opens one hop opens no other.

mod command;
mod execute;
mod folder;
mod inspect;
mod journal;
mod ledger;
mod leftovers;
mod report;
mod request;
mod role;
mod sign;
mod transaction;

pub use command::{Command, Init, Renewal, Revocation, Step};
pub use folder::Folder;
pub use report::Report;
pub use request::{Host, KeySource, KeyType, Request};
pub use role::{Ca, Role};
