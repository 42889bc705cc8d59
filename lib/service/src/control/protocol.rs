//! What crosses the control socket: one line of JSON each way.

use std::net::SocketAddr;
use std::path::{Path, PathBuf};

use serde::{Deserialize, Serialize};

use crate::status::Status;

#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub(super) enum Request {
    Status,
    Connections(Selector),
    Kill(Selector),
    Drain(String),
    Resume(String),
    /// Changes nothing.
    Target(String),
}

#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Selector {
    All,
    Id(String),
    /// An address, with or without its port, a network, or a name of the client's certificate.
    Client(String),
}

#[derive(Serialize, Deserialize)]
pub(super) struct Reply {
    pub(super) pid: u32,
    /// The process that this one has replaced, while that one still runs.
    pub(super) predecessor: Option<u32>,
    pub(super) answer: Answer,
}

#[derive(Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub(super) enum Answer {
    /// A successor is starting, and will answer on this socket. Ask again.
    Replacing,
    Error(String),
    Status(Box<Status>),
    Connections(Vec<Connection>),
    Target(TargetState),
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Connection {
    pub id: String,
    pub listener: String,
    pub client: SocketAddr,
    pub identity: Option<String>,
    pub server_name: Option<String>,
    pub target: Option<String>,
    pub age_seconds: f64,
    pub bytes_from_client: u64,
    pub bytes_to_client: u64,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct TargetState {
    pub target: String,
    /// The targets that it stands for now.
    pub addresses: Vec<String>,
    pub drained: bool,
    pub open_connections: u64,
}

/// Where a process answers once it has handed `control` to its successor.
pub(crate) fn handover_path(control: &Path, pid: u32) -> PathBuf {
    control.with_added_extension(pid.to_string())
}
