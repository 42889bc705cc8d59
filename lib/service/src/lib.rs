//! A server's life, for the proxy and the backend: settings, listeners, admission, reload, drain,
//! the admin endpoint, the control socket and telemetry.
//!
//! A server implements [`Server`] and hands itself to [`run`].

mod acceptor;
pub mod access;
mod admin;
mod admission;
pub mod change;
mod client;
pub mod control;
pub mod drained;
mod fairness;
pub mod fallback;
pub mod fetch;
pub mod html;
pub mod live;
pub mod memory;
mod phase;
mod process;
mod process_args;
mod reporter;
mod server;
mod session;
mod settings;
pub mod status;
mod telemetry;
pub mod units;
mod usage;

pub use acceptor::{Acceptor, ListenArgs};
pub use admission::{Admission, Refusal};
pub use client::{Client, ListenerSpec};
pub use phase::{Phase, phase};
pub use process::{job, local_runtime, run};
pub use process_args::ProcessArgs;
pub use server::Server;
pub use session::{Reset, Session, SessionState};
pub use settings::{Flags, Loader, Table, may_suggest};
pub use telemetry::{hops, log, metrics};
pub use usage::{exit_code, usage};
