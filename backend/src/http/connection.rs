//! A connection's life after its handshake: hyper serves it, until a timeout or a drain ends it.

use std::cell::{OnceCell, RefCell};
use std::convert::Infallible;
use std::future::{pending, poll_fn};
use std::net::SocketAddr;
use std::pin::{Pin, pin};
use std::rc::Rc;
use std::task::Poll;
use std::time::Duration;

use futures_util::FutureExt;
use futures_util::future::join;
use hyper::server::conn::{http1, http2};
use hyper::service::service_fn;
use hyper_util::rt::TokioIo;
use service::{Client, SessionState, memory};
use tokio::io::AsyncWriteExt;
use tokio::sync::SetOnce;
use tokio::time::{sleep, timeout};
use transport::Stream;

use super::api::{Api, Limits};
use super::exchange::Exchange;
use super::input::{Input, MAX_HEADER_BYTES, Protocol, UPLOAD_WINDOW};
use super::io::ClientIo;
use super::refusals::PAUSE;
use super::respond::respond;
use super::state::{Action, Connection};
use crate::metrics::METRICS;
use crate::requester::Requester;

const MAX_STREAMS: u32 = 128;
/// In a drain, an idle HTTP/1 connection gets this long to send a request that may already be on its way.
const HTTP1_DRAIN_GRACE: Duration = Duration::from_secs(1);
/// After an eviction, unfinished uploads get this long to send their 503.
const EVICTION_GRACE: Duration = Duration::from_millis(10);
const LINGER: Duration = Duration::from_secs(1);

/// The connection must be reset, so that no client takes a partial response for a whole one.
struct Aborted;

/// The session's drain ends the connection gracefully, after the requests that it has begun.
pub async fn serve(api: &Rc<Api>, client: &mut Client, session: &SessionState) {
    let drain = &session.drain;
    let stream = &mut client.stream;
    let limits = api.limits.get();
    let protocol = tokio::select! {
        biased;
        protocol = detect_protocol(stream) => protocol,
        () = drain_is_due(&limits, drain).then(|()| sleep(HTTP1_DRAIN_GRACE)) => return,
        () = sleep(limits.idle_timeout) => return record_timeout(client.address, "idle"),
    };
    let requester = Requester::new();
    let connection = Rc::new(Connection {
        client: client.address,
        identity: OnceCell::new(),
        proxy_header: client.proxy_header.take(),
        input: RefCell::new(Input::new(protocol, &requester.account)),
        requester,
        state: Default::default(),
    });
    let draining = async |grace| {
        drain_is_due(&limits, drain).await;
        connection.state.borrow_mut().begin_drain();
        sleep(grace).await;
    };
    let io = ClientIo::new(stream, &connection, session, protocol);
    let service = service_fn(|request| {
        let limits = api.limits.get();
        if limits.access_log {
            connection.identity.get_or_init(|| io.client_identity());
        }
        // It begins here, so that the request's memory is counted before its task first runs.
        let exchange = Exchange::begin(&request, &connection, &limits);
        respond(api.clone(), exchange, request).map(Ok::<_, Infallible>)
    });
    let outcome = if protocol == Protocol::Http2 {
        let mut builder = http2::Builder::new(SpawnLocal);
        builder
            .max_concurrent_streams(MAX_STREAMS)
            .max_pending_accept_reset_streams(MAX_STREAMS as usize)
            .max_header_list_size(MAX_HEADER_BYTES as u32)
            .initial_connection_window_size(UPLOAD_WINDOW as u32)
            .max_send_buf_size(16 << 10);
        let http = Box::pin(builder.serve_connection(TokioIo::new(&io), service));
        let close = |http: Pin<&mut _>| http2::Connection::graceful_shutdown(http);
        drive(
            http,
            close,
            draining(Duration::ZERO),
            &io,
            &connection,
            &limits,
        )
        .await
    } else {
        let mut builder = http1::Builder::new();
        builder
            .half_close(true)
            .header_read_timeout(None)
            .max_buf_size(MAX_HEADER_BYTES);
        let http = Box::pin(builder.serve_connection(TokioIo::new(&io), service));
        let close = |http: Pin<&mut _>| http1::Connection::graceful_shutdown(http);
        drive(
            http,
            close,
            draining(HTTP1_DRAIN_GRACE),
            &io,
            &connection,
            &limits,
        )
        .await
    };
    // hyper has gone, and its buffers with it.
    (connection.input).replace(Input::new(protocol, &connection.requester.account));
    let outcome = match outcome {
        Ok(()) => Box::pin(linger(&io, &connection, limits.write_timeout)).await,
        aborted => aborted,
    };
    drop(io);
    if outcome.is_err() {
        stream.reset_on_close();
    }
    if connection.requester.account.is_evicted() {
        tracing::debug!(client = %client.address, "the connection was evicted");
        METRICS.evictions.inc();
    }
}

/// Discards input for a while. Data that arrives on a closed socket causes a reset, and the client
/// would lose the end of its response. A long queue is not left to the kernel, where it would be
/// outside the budget.
async fn linger(
    io: &ClientIo<'_>,
    connection: &Connection,
    limit: Duration,
) -> Result<(), Aborted> {
    let has_drained = || poll_fn(|context| io.poll_socket_queues(context));
    let discarding =
        async { while timeout(LINGER, io.discard_input()).await.is_err() && io.unacked() > 0 {} };
    let evicted = async {
        connection.requester.account.evicted().await;
        if has_drained().now_or_never().is_some() {
            pending().await
        }
    };
    tokio::select! {
        biased;
        () = evicted => Err(Aborted),
        _ = join(discarding, has_drained()) => Ok(()),
        () = sleep(limit) => Err(Aborted),
    }
}

/// ALPN decides. Without it, a client that knows we speak HTTP/2 opens with its preface.
async fn detect_protocol(stream: &mut Stream) -> Protocol {
    const PREFACE: &[u8] = b"PRI * ";
    if let Some(protocol) = stream.alpn() {
        return match protocol {
            b"h2" => Protocol::Http2,
            _ => Protocol::Http1,
        };
    }
    while stream.peeked().len() < PREFACE.len()
        && poll_fn(|context| stream.poll_peek(context)).await.is_ok()
    {}
    match stream.peeked().get(..PREFACE.len()) {
        Some(PREFACE) => Protocol::Http2,
        _ => Protocol::Http1,
    }
}

/// Polls hyper until the connection ends, and enforces the timeouts. `close` starts its graceful
/// shutdown.
async fn drive<C: Future<Output = hyper::Result<()>>>(
    mut http: Pin<Box<C>>,
    close: impl Fn(Pin<&mut C>),
    draining: impl Future<Output = ()>,
    mut io: &ClientIo<'_>,
    connection: &Connection,
    limits: &Limits,
) -> Result<(), Aborted> {
    let period = limits
        .request_timeout
        .min(limits.write_timeout)
        .min(limits.idle_timeout)
        / 4;
    let mut tick = pin!(sleep(period));
    let mut drain = pin!(draining);
    let account = &connection.requester.account;
    let mut evicted = pin!(account.evicted().then(|()| sleep(EVICTION_GRACE)));
    let mut is_shut_down = false;
    loop {
        // `None` asks for a pause.
        let serving = poll_fn(|context| {
            let served = http.as_mut().poll(context);
            io.after_poll(context);
            match served {
                Poll::Pending if connection.state.borrow_mut().take_pause() => Poll::Ready(None),
                served => served.map(Some),
            }
        });
        tokio::select! {
            biased;
            served = serving => match served {
                None => sleep(PAUSE).await,
                Some(Err(error)) if error.is_user() => return Err(Aborted),
                Some(_) => return Ok(()),
            },
            () = &mut evicted => return Err(Aborted),
            () = &mut drain, if !is_shut_down => {
                is_shut_down = true;
                close(http.as_mut());
            }
            () = &mut tick => {
                tick.set(sleep(period));
                let action = connection.state.borrow_mut().tick(period, limits, || io.unacked());
                match action {
                    Action::Continue if should_close_for_memory(connection) => {
                        tracing::debug!(client = %connection.client, "closing to free memory");
                        connection.state.borrow_mut().begin_drain();
                        close(http.as_mut());
                    }
                    Action::Continue => {}
                    Action::Drain(kind) => {
                        record_timeout(connection.client, kind);
                        connection.state.borrow_mut().begin_drain();
                        close(http.as_mut());
                    }
                    Action::Close => {
                        io.shutdown().now_or_never();
                        return Ok(());
                    }
                    Action::Reset(kind) => {
                        record_timeout(connection.client, kind);
                        return Err(Aborted);
                    }
                }
            }
        }
    }
}

/// An idle connection that has grown is closed cleanly before memory is so short that batches shrink.
fn should_close_for_memory(connection: &Connection) -> bool {
    let state = connection.state.borrow();
    state.responses.is_empty()
        && !state.is_draining
        && connection.input.borrow().has_grown()
        && memory::spare() < memory::limit() / 8
}

fn record_timeout(client: SocketAddr, kind: &str) {
    tracing::debug!(%client, deadline = kind, "the connection timed out");
    METRICS.deadline_closes.with_label_values(&[kind]).inc();
}

/// Waits until a drain begins or the connection reaches its maximum age.
async fn drain_is_due(limits: &Limits, drain: &SetOnce<()>) {
    let max_age = async {
        match limits.max_connection_age {
            // Connections that opened together should not all reconnect together.
            Some(age) => sleep(age.mul_f64(1.0 - fastrand::f64() / 5.0)).await,
            None => pending().await,
        }
    };
    tokio::select! {
        biased;
        _ = drain.wait() => {}
        () = max_age => {}
    }
}

#[derive(Clone)]
struct SpawnLocal;

impl<F: Future<Output = ()> + 'static> hyper::rt::Executor<F> for SpawnLocal {
    fn execute(&self, future: F) {
        tokio::task::spawn_local(future);
    }
}
