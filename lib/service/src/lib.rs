//! What the proxy and the backend share: settings, listeners, TLS streams, drain, logs and metrics.
//!
//! A server implements [`Server`] and hands itself to [`run`].

pub mod change;
mod client;
pub mod fetch;
pub mod gate;
pub mod html;
pub mod net;
mod process;
mod settings;
mod stream;
mod telemetry;
mod tls;
mod usage;

pub use client::{Client, Hello, Refusal};
pub use process::{Endpoint, Phase, ProcessArgs, Server, phase, run};
pub use settings::{Flags, Loader, Table, units};
pub use stream::{End, Received, Stream};
pub use telemetry::{hops, log, metrics};
pub use tls::{
    ClientTls, ClientTlsSettings, Door, KeyPairFiles, ListenArgs, ServerTls, ServerTlsSettings,
    TrustWatch, Verdict,
};
pub use usage::{exit_code, usage};
