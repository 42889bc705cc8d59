//! A connection's life: open both hops, relay, close, and log how it went.

use std::pin::pin;
use std::sync::Arc;

use service::{Client, change};

use crate::access_log::AccessLog;
use crate::group::WarmPools;
use crate::opening;
use crate::routing::Routing;

/// The state of one worker thread.
pub struct Worker {
    pub(crate) routing: Arc<Routing>,
    pub(crate) warm_pools: WarmPools,
}

/// The steps that are brief are boxed, so that an idle connection does not keep their memory.
pub(crate) async fn serve(worker: &Worker, client: &mut Client) {
    let Some(listener) = worker.routing.listener(&client.listener) else {
        return tracing::info!(client = %client.address, "closed a client of a removed listener");
    };
    let mut log = AccessLog::new(listener);
    let opening = opening::open(&worker.routing, &worker.warm_pools, client, &mut log);
    let mut connection = match Box::pin(opening).await {
        Ok(connection) => connection,
        Err(outcome) => return log.finish(client, None, &outcome),
    };

    // Each reload or drain interrupts the relay for a check. `changed` is made before the check,
    // so that a change during the check is not missed.
    let outcome = loop {
        let changed = pin!(change::next());
        let check = connection.check_still_allowed(&worker.routing, client, log.server_name());
        if let Err(outcome) = Box::pin(check).await {
            break outcome;
        }
        tokio::select! {
            biased;
            () = changed => {}
            outcome = connection.relay(client) => break outcome,
        }
    };
    Box::pin(connection.close(client, &outcome)).await;
    log.finish(client, Some(&connection), &outcome);
}
