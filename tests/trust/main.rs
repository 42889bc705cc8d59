//! Whom the servers admit, on the CA files and CRLs that other PKIs produce.

#![allow(clippy::unwrap_used, reason = "a panic is how a test fails")]

mod anchors;
mod case;
mod changes;
mod crls;
mod differential;
mod hierarchy;
mod messages;
mod routes;
