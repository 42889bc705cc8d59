//! A connection's life after its handshake: hyper serves it, under deadlines and the drain.

use std::future::{pending, poll_fn};
use std::pin::{Pin, pin};
use std::rc::Rc;
use std::time::Duration;

use futures_util::FutureExt;
use hyper::server::conn::{http1, http2};
use hyper::service::service_fn;
use hyper_util::rt::TokioIo;
use service::{Client, Phase, Stream};
use tokio::io::{AsyncWriteExt, copy, sink};
use tokio::time::{sleep, timeout};

use super::io::Wire;
use super::respond::respond;
use super::state::{Activity, Verdict};
use super::{Api, Limits};
use crate::metrics::METRICS;

/// The longest URL that hyper can represent, so both protocols stop at the same size.
const MAX_HEADER_BYTES: usize = 65_535;
const MAX_STREAMS: u32 = 128;
/// An idle HTTP/1 connection gets this long to send a request that may already be on its way.
const LAST_CALL: Duration = Duration::from_secs(1);
const LINGER: Duration = Duration::from_secs(1);

/// The connection must not end in a way that could pass for the end of a response.
struct Aborted;

pub async fn serve(api: &Rc<Api>, client: &mut Client) {
    let (stream, activity) = (&mut client.stream, Activity::new(client.address));
    let limits = api.limits.get();
    let is_http2 = tokio::select! {
        biased;
        is_http2 = speaks_http2(stream) => is_http2,
        () = retire(&activity, &limits, LAST_CALL) => return,
        () = sleep(limits.idle_timeout) => return METRICS.deadline_closes.with_label_values(&["idle"]).inc(),
    };
    let wire = Wire::new(stream, &activity, is_http2);
    let service = service_fn(|request| respond(api.clone(), activity.clone(), request));
    let io = TokioIo::new(&wire);
    let outcome = if is_http2 {
        let mut builder = http2::Builder::new(SpawnLocal);
        builder
            .max_concurrent_streams(MAX_STREAMS)
            .max_header_list_size(MAX_HEADER_BYTES as u32)
            .max_send_buf_size(16 << 10);
        let connection = Box::pin(builder.serve_connection(io, service));
        let close = |connection: Pin<&mut _>| http2::Connection::graceful_shutdown(connection);
        supervise(connection, close, Duration::ZERO, &wire, &activity, &limits).await
    } else {
        let mut builder = http1::Builder::new();
        builder
            .half_close(true)
            .header_read_timeout(None)
            .max_buf_size(MAX_HEADER_BYTES);
        let connection = Box::pin(builder.serve_connection(io, service));
        let close = |connection: Pin<&mut _>| http1::Connection::graceful_shutdown(connection);
        supervise(connection, close, LAST_CALL, &wire, &activity, &limits).await
    };
    drop(wire);
    match outcome {
        Ok(()) => _ = timeout(limits.write_timeout, Box::pin(linger(stream))).await,
        Err(Aborted) => stream.reset_on_close(),
    }
}

/// Input that meets a closed socket resets it, and the client would lose the end of its response.
async fn linger(stream: &mut Stream) {
    while timeout(LINGER, copy(stream, &mut sink())).await.is_err() && stream.undelivered() > 0 {}
}

/// ALPN decides. Without it, a client that knows we speak HTTP/2 opens with its preface.
async fn speaks_http2(stream: &mut Stream) -> bool {
    const PREFACE: &[u8] = b"PRI * ";
    if let Some(protocol) = stream.tls().and_then(|tls| tls.alpn_protocol()) {
        return protocol == b"h2";
    }
    while stream.held().len() < PREFACE.len()
        && poll_fn(|context| stream.poll_hold(context)).await.is_ok()
    {}
    stream.held().starts_with(PREFACE)
}

async fn supervise<C: Future<Output = hyper::Result<()>>>(
    mut connection: Pin<Box<C>>,
    close: impl Fn(Pin<&mut C>),
    last_call: Duration,
    mut wire: &Wire<'_>,
    activity: &Activity,
    limits: &Limits,
) -> Result<(), Aborted> {
    let period = limits
        .request_timeout
        .min(limits.write_timeout)
        .min(limits.idle_timeout)
        / 4;
    let mut tick = pin!(sleep(period));
    let mut retirement = pin!(retire(activity, limits, last_call));
    let mut is_retired = false;
    loop {
        let serving = poll_fn(|context| {
            let served = connection.as_mut().poll(context);
            // A failed write also shows in hyper's next read or write.
            _ = wire.poll_send(context);
            served
        });
        tokio::select! {
            biased;
            served = serving => return match served {
                Err(error) if error.is_user() => Err(Aborted),
                _ => Ok(()),
            },
            () = &mut retirement, if !is_retired => {
                is_retired = true;
                close(connection.as_mut());
            }
            () = &mut tick => {
                tick.set(sleep(period));
                match activity.judge(period, limits, || wire.undelivered()) {
                    Verdict::CarryOn => {}
                    Verdict::Close(deadline) => {
                        METRICS.deadline_closes.with_label_values(&[deadline]).inc();
                        activity.retire();
                        close(connection.as_mut());
                    }
                    Verdict::Leave => {
                        wire.shutdown().now_or_never();
                        return Ok(());
                    }
                    Verdict::Cut(deadline) => {
                        METRICS.deadline_closes.with_label_values(&[deadline]).inc();
                        return Err(Aborted);
                    }
                }
            }
        }
    }
}

/// Waits for a drain or old age, and then for the last call.
async fn retire(activity: &Activity, limits: &Limits, last_call: Duration) {
    let old_age = async {
        match limits.max_connection_age {
            // Connections that opened together should not all return together.
            Some(age) => sleep(age.mul_f64(1.0 - fastrand::f64() / 5.0)).await,
            None => pending().await,
        }
    };
    tokio::select! {
        biased;
        () = Phase::Closing.reached() => {}
        () = old_age => {}
    }
    activity.retire();
    sleep(last_call).await;
}

#[derive(Clone)]
struct SpawnLocal;

impl<F: Future<Output = ()> + 'static> hyper::rt::Executor<F> for SpawnLocal {
    fn execute(&self, future: F) {
        tokio::task::spawn_local(future);
    }
}
