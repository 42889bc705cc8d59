//! A connection's life: open both hops, relay, close, and log how it went.

use std::sync::Arc;

use service::Client;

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
    let Some(mut log) = worker
        .routing
        .listener(&client.listener)
        .map(AccessLog::new)
    else {
        return tracing::info!(client = %client.address, "closed a client of a removed listener");
    };
    let opening = opening::open(&worker.routing, &worker.warm_pools, client, &mut log);
    let mut connection = match Box::pin(opening).await {
        Ok(connection) => connection,
        Err(outcome) => return log.finish(client, None, &outcome),
    };

    // Each reload or drain interrupts the relay for a check.
    let outcome = loop {
        if let Some(outcome) = connection.relay(client, &log.routed).await {
            break outcome;
        }
        let check = connection.check_still_allowed(&worker.routing, client, &log.routed);
        if let Err(outcome) = Box::pin(check).await {
            break outcome;
        }
    };
    let outcome = Box::pin(connection.close(client, &log.routed, outcome)).await;
    log.finish(client, Some(&connection), &outcome);
}

#[test]
fn a_connections_task_fits_into_640_bytes() {
    // tokio adds 104 bytes and rounds up to 128, and the worker adds the client and three words.
    fn size_of_future<'a, F>(_: fn(&'a Worker, &'a mut Client) -> F) -> usize {
        size_of::<F>()
    }
    let size = 104 + size_of::<Client>() + 24 + size_of_future(serve);
    assert!(size <= 640, "{size}");
}
