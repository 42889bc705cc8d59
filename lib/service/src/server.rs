//! What the proxy and the backend each add to the shared life cycle.

use std::sync::Arc;

use anyhow::Result;

use crate::client::{Client, ListenerSpec};
use crate::settings::Loader;
use crate::telemetry::hops::Hop;

/// A reload's `load` runs on a thread of its own, and `worker` and `serve` on the workers. The
/// rest runs on the main thread, where `spawn_local` works too.
#[expect(async_fn_in_trait, reason = "these futures stay on their thread")]
pub trait Server: Sized + Send + Sync + 'static {
    /// `proxy` or `backend`.
    const ROLE: &'static str;
    /// The keys of the file that hold tables rather than flags.
    const TABLES: &'static [&'static str] = &[];
    /// Sets the default for `--max-connections`.
    const DESCRIPTORS_PER_CLIENT: u64 = 1;

    /// Every flag, with [`ProcessArgs`](crate::ProcessArgs) flattened in.
    type Args: clap::Args + 'static;
    /// A validated configuration, with its files loaded.
    type Config: Send;
    /// The state that each worker thread keeps to itself.
    type Worker: 'static;

    /// Validates everything and changes nothing. `running` is the server, if this is a reload.
    fn load(args: Self::Args, loader: &mut Loader, running: Option<&Self>) -> Result<Self::Config>;
    fn listeners(config: &Self::Config) -> Vec<ListenerSpec>;
    async fn start(config: Self::Config) -> Self;
    async fn reload(&self, config: Self::Config);
    /// Completes when a change that the last load had to leave out can be loaded.
    async fn reload_due(&self) {
        std::future::pending().await
    }
    /// Called once on each worker thread, inside its runtime.
    fn worker(self: Arc<Self>) -> Self::Worker;
    /// A connection's whole life. It should wind down at [`Phase::Draining`](crate::Phase), and
    /// must end at once at [`Phase::Stopping`](crate::Phase).
    async fn serve(worker: &Self::Worker, client: &mut Client);
    /// Whether it can serve, a drain aside.
    fn is_ready(&self) -> bool;
    /// Called after each change to the list of [drained](crate::drained) targets.
    fn apply_drained(&self) {}
    fn hops(&self) -> Vec<Hop>;
}
