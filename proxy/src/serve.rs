//! A connection's life: open both hops, relay, close, and log how it went.

use std::sync::Arc;

use service::Client;

use crate::access_log::AccessLog;
use crate::connection::RelayEvent;
use crate::group::WarmPools;
use crate::opening;
use crate::routing::{Routed, Routing};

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
    let mut routed = Routed::default();
    let opening = opening::open(
        &worker.routing,
        &worker.warm_pools,
        client,
        &mut routed,
        &mut log,
    );
    let mut connection = match Box::pin(opening).await {
        Ok(connection) => connection,
        Err(outcome) => return log.finish(client, &routed, None, &outcome),
    };

    let outcome = loop {
        match connection.relay(client, &routed).await {
            RelayEvent::Ended(outcome) => break outcome,
            RelayEvent::Changed => {}
        }
        let check = connection.check_still_allowed(&worker.routing, client, &routed);
        if let Err(outcome) = Box::pin(check).await {
            break outcome;
        }
    };
    let outcome = Box::pin(connection.close(&worker.routing, client, &routed, outcome)).await;
    log.finish(client, &routed, Some(&connection), &outcome);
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
