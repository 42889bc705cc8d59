//! The steps from accepting a client to the end of its handshake, for every listener.

use std::future::{pending, poll_fn};
use std::io;
use std::task::Poll;
use std::time::Duration;

use tokio::sync::{Semaphore, SemaphorePermit};
use tokio::time::{Instant, timeout_at};
use tracing::debug;
use transport::hello::{self, ClientHello};
use transport::{ServerTls, TrustWatch, limiter, proxy_protocol};

use crate::access::Denial;
use crate::client::Client;
use crate::fairness::{AddressPermit, Evictable};
use crate::telemetry::hops::HandshakeCounter;
use crate::telemetry::metrics::{
    CONNECTIONS_REFUSED, GaugeGuard, HANDSHAKES_SHED, HANDSHAKES_WAITING,
};

/// A usual hello fits in this, so clients with large ones cannot get others refused.
const UNBUDGETED_BYTES: usize = 4 << 10;
/// What all clients together may have buffered beyond that, until their handshakes end.
static BUFFER_BUDGET: Semaphore = Semaphore::const_new(32 << 20);

/// One client's `--handshake-timeout`, and its share of the buffer budget.
pub struct Admission {
    deadline: Instant,
    buffered: BufferShare,
    /// Absent for the admin endpoint, whose clients are outside `--max-connections`.
    evictable: Option<Evictable>,
}

#[derive(Default)]
struct BufferShare(Vec<SemaphorePermit<'static>>);

/// Why a client never got as far as its first application byte.
#[derive(Debug, thiserror::Error)]
pub enum Refusal {
    /// What a balancer's TCP check does. Count it, and do not log it.
    #[error("the client closed without sending anything")]
    Probe,
    #[error("the client is in a network of --accept-proxy-protocol, but sent {0}")]
    BadProxyHeader(#[from] proxy_protocol::Error),
    #[error("the client sent a PROXY header, but is in no network of --accept-proxy-protocol")]
    UntrustedProxyHeader,
    #[error("the client did not open with TLS; it needs https://, or TLS of its own")]
    NotTls,
    #[error("the ClientHello is larger than 32 KiB")]
    HelloTooLarge,
    #[error("the handshake did not end within --handshake-timeout")]
    Timeout,
    #[error(
        "more than {} handshakes are waiting on this worker",
        limiter::MAX_QUEUED
    )]
    QueueFull,
    #[error("large handshake messages and PROXY headers already take all of their 32 MiB")]
    BufferBudget,
    #[error("at --max-connections, an address with fewer connections took this handshake's place")]
    Evicted,
    #[error("the server is at --max-connections")]
    ConnectionLimit,
    #[error(transparent)]
    Denied(#[from] Denial),
    #[error("the client left while it waited for its handshake")]
    Left,
    #[error("the client {}", certs::explain_io(.0, "--client-ca", None))]
    Handshake(#[from] io::Error),
}

impl Refusal {
    /// The word for logs and metrics.
    pub fn outcome(&self) -> &'static str {
        match self {
            Self::Probe => "probe",
            Self::BadProxyHeader(_) | Self::UntrustedProxyHeader => "bad_proxy_header",
            Self::NotTls => "not_tls",
            Self::HelloTooLarge => "hello_too_large",
            Self::Timeout => "handshake_timeout",
            Self::QueueFull | Self::BufferBudget | Self::Evicted | Self::ConnectionLimit => "shed",
            Self::Denied(denial) => denial.outcome(),
            Self::Left => "client_left",
            Self::Handshake(_) => "client_tls_error",
        }
    }
}

impl Admission {
    pub fn new(client: &Client, handshake_timeout: Duration) -> Self {
        debug!(client = %client.address, listener = client.listener.name, "accepted");
        Self {
            deadline: (client.accepted + handshake_timeout).into(),
            buffered: BufferShare::default(),
            evictable: client.permit.as_ref().map(Evictable::new),
        }
    }

    /// For time that was not the client's doing.
    pub fn extend_deadline(&mut self, time: Duration) {
        self.deadline += time;
    }

    /// A trusted proxy must open with a PROXY header. No other peer's is read.
    pub async fn read_proxy_header(&mut self, client: &mut Client) -> Result<(), Refusal> {
        let peer = client.address;
        if !client.listener.trusts(peer.ip()) {
            return Ok(());
        }
        let header = loop {
            match proxy_protocol::parse(client.stream.peeked())? {
                Some(header) => break header,
                None => self.read_more(client).await?,
            }
        };
        client.stream.consume(header.length);
        client.address = header.source.unwrap_or(peer);
        debug!(client = %client.address, %peer, "read a PROXY header");
        client.proxy_header = Some(header.into());

        // Only now can the connection be counted against the client's own address.
        self.finish()?;
        client.permit = AddressPermit::acquire(client.address.ip());
        let Some(permit) = &client.permit else {
            CONNECTIONS_REFUSED.inc();
            return Err(Refusal::ConnectionLimit);
        };
        self.evictable = Some(Evictable::new(permit));
        Ok(())
    }

    /// The hello's bytes stay in the stream, for the handshake or the target.
    pub async fn read_hello(&mut self, client: &mut Client) -> Result<ClientHello, Refusal> {
        loop {
            let bytes = client.stream.peeked();
            match hello::parse(bytes) {
                Ok(Some(hello)) => {
                    debug!(
                        client = %client.address,
                        server_name = hello.server_name,
                        alpn = %hello.alpn.join(&b',').escape_ascii(),
                        "read the ClientHello"
                    );
                    return Ok(hello);
                }
                Ok(None) => self.read_more(client).await?,
                Err(_) if proxy_protocol::is_header(bytes) => {
                    return Err(Refusal::UntrustedProxyHeader);
                }
                Err(hello::Error::NotTls) => return Err(Refusal::NotTls),
                Err(hello::Error::TooLarge) => return Err(Refusal::HelloTooLarge),
            }
        }
    }

    /// Waits until the handshake limiter lets this client begin.
    pub async fn wait_for_limiter(&mut self, client: &mut Client) -> Result<(), Refusal> {
        let _waiting = GaugeGuard::new(&HANDSHAKES_WAITING);
        let queued = timeout_at(self.deadline, limiter::wait_in_queue());
        let queued = self.before_handshake(client, queued).await?;
        (queued.map_err(|_| Refusal::Timeout)?)
            .map_err(|limiter::QueueFull| shed(Refusal::QueueFull))
    }

    /// Does work for a client that waits for its ServerHello, unless it leaves or is evicted.
    /// Whatever else it sends is read, since the kernel would queue that outside any budget.
    pub async fn before_handshake<T>(
        &mut self,
        client: &mut Client,
        work: impl Future<Output = T>,
    ) -> Result<T, Refusal> {
        let mut buffered = std::mem::take(&mut self.buffered);
        let refused = poll_fn(|cx| {
            let stream = &mut client.stream;
            let peeked = stream.poll_peek_until_end(cx, 2 * hello::MAX_SIZE);
            match (peeked, buffered.grow_to(stream.peeked().len())) {
                (Poll::Ready(Err(_)), _) => Poll::Ready(Refusal::Left),
                (Poll::Ready(Ok(())), _) => Poll::Ready(Refusal::HelloTooLarge),
                (Poll::Pending, Err(refusal)) => Poll::Ready(refusal),
                (Poll::Pending, Ok(())) => Poll::Pending,
            }
        });
        let result = tokio::select! {
            biased;
            refusal = refused => Err(refusal),
            done = self.unless_evicted(work) => done,
        };
        self.buffered = buffered;
        result
    }

    /// From here on, the connection counts as established and is never evicted.
    pub fn finish(&mut self) -> Result<(), Refusal> {
        match self.evictable.take().is_none_or(Evictable::finish) {
            true => Ok(()),
            false => Err(shed(Refusal::Evicted)),
        }
    }

    /// Agrees on the first of `alpn` that the client offers.
    pub async fn handshake(
        &mut self,
        client: &mut Client,
        tls: &ServerTls,
        hello: &ClientHello,
        alpn: Vec<Vec<u8>>,
        counter: &HandshakeCounter,
    ) -> Result<TrustWatch, Refusal> {
        let mut buffered = std::mem::take(&mut self.buffered);
        let reserve = |size| buffered.grow_to(size).map_err(io::Error::other);
        let handshake = tls.accept(&mut client.stream, hello, alpn, reserve);
        let result = self.in_time(handshake).await?;
        let trust = result.map_err(|error| error.downcast().unwrap_or_else(Refusal::Handshake))?;
        self.finish()?;
        counter.record(&client.stream);
        debug!(
            client = %client.address,
            negotiated = client.stream.negotiated().map(display),
            "finished the client's handshake"
        );
        Ok(trust)
    }

    async fn read_more(&mut self, client: &mut Client) -> Result<(), Refusal> {
        let stream = &mut client.stream;
        match self.in_time(poll_fn(|cx| stream.poll_peek(cx))).await? {
            Err(_) if stream.peeked().is_empty() => return Err(Refusal::Probe),
            result => result?,
        }
        self.buffered.grow_to(stream.peeked().len())
    }

    async fn in_time<T>(&mut self, step: impl Future<Output = T>) -> Result<T, Refusal> {
        let step = self.unless_evicted(timeout_at(self.deadline, step)).await?;
        step.map_err(|_| Refusal::Timeout)
    }

    async fn unless_evicted<T>(&mut self, step: impl Future<Output = T>) -> Result<T, Refusal> {
        let evicted = async {
            match &mut self.evictable {
                Some(evictable) => evictable.evicted().await,
                None => pending().await,
            }
        };
        tokio::select! {
            biased;
            () = evicted => Err(shed(Refusal::Evicted)),
            done = step => Ok(done),
        }
    }
}

impl BufferShare {
    fn grow_to(&mut self, size: usize) -> Result<(), Refusal> {
        while (self.0.len() + 1) * UNBUDGETED_BYTES < size {
            let permit = BUFFER_BUDGET.try_acquire_many(UNBUDGETED_BYTES as u32);
            (self.0).push(permit.map_err(|_| shed(Refusal::BufferBudget))?);
        }
        Ok(())
    }
}

fn shed(refusal: Refusal) -> Refusal {
    HANDSHAKES_SHED.inc();
    refusal
}
