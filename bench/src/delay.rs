//! Network delay without root: a TCP relay that delays each byte by half a round trip.

use std::io;
use std::net::{Ipv4Addr, SocketAddr};
use std::time::{Duration, Instant};

use tokio::io::AsyncWriteExt;
use tokio::net::tcp::{ReadHalf, WriteHalf};
use tokio::net::{TcpListener, TcpStream};
use tokio::sync::mpsc;

use crate::timer::Timer;
use crate::worker::Worker;

const READ_SIZE: usize = 64 << 10;
/// With `READ_SIZE`, a window of 16 MiB in each direction.
const READS_IN_FLIGHT: usize = 256;
const BACKLOG: i32 = 4096;

/// The round trip to add to hops 1, 2 and 3.
pub type RoundTrips = [Duration; 3];

/// Runs the delaying relays of one trial on a thread of their own, until it is dropped.
#[derive(Default)]
pub struct DelayRelay {
    /// None when no hop is delayed.
    worker: Option<Worker>,
    round_trips: RoundTrips,
}

impl DelayRelay {
    pub fn start(round_trips: RoundTrips) -> io::Result<Self> {
        let is_needed = round_trips != RoundTrips::default();
        Ok(Self {
            worker: is_needed.then(|| Worker::start("delay")).transpose()?,
            round_trips,
        })
    }

    /// Starts a relay to `server` that adds the round trip of hop 1, 2 or 3, and returns its address.
    pub fn link(&self, hop: usize, server: SocketAddr) -> io::Result<SocketAddr> {
        let round_trip = self.round_trips[hop - 1];
        let Some(worker) = self.worker.as_ref().filter(|_| !round_trip.is_zero()) else {
            return Ok(server);
        };
        let listener = std::net::TcpListener::bind((Ipv4Addr::LOCALHOST, 0))?;
        // The standard library's backlog of 128 would drop part of a burst of connections.
        rustix::net::listen(&listener, BACKLOG)?;
        listener.set_nonblocking(true)?;
        let address = listener.local_addr()?;
        worker.spawn(accept(listener, server, round_trip));
        Ok(address)
    }
}

async fn accept(
    listener: std::net::TcpListener,
    server: SocketAddr,
    round_trip: Duration,
) -> io::Result<()> {
    let listener = TcpListener::from_std(listener)?;
    loop {
        match listener.accept().await {
            Ok((client, _)) => drop(tokio::spawn(relay(client, server, round_trip))),
            Err(_) => tokio::time::sleep(Duration::from_millis(10)).await,
        }
    }
}

/// The client's `connect` has already returned, so the TCP handshake's delay is added here: on a
/// real link the client can send after one round trip, and the server accepts half of one later.
async fn relay(mut client: TcpStream, server: SocketAddr, round_trip: Duration) -> io::Result<()> {
    let one_way = round_trip / 2;
    let established = Instant::now() + round_trip;
    client.set_nodelay(true)?;
    let (from_client, to_client) = client.split();
    let (client_tx, client_rx) = mpsc::channel(READS_IN_FLIGHT);

    let server_side = async {
        Timer::default().until(established + one_way).await?;
        let mut server = TcpStream::connect(server).await?;
        server.set_nodelay(true)?;
        let (from_server, to_server) = server.split();
        let (server_tx, server_rx) = mpsc::channel(READS_IN_FLIGHT);
        tokio::try_join!(
            write_delayed(client_rx, to_server, one_way),
            read_chunks(from_server, server_tx, established),
            write_delayed(server_rx, to_client, one_way),
        )
    };
    tokio::try_join!(
        read_chunks(from_client, client_tx, established),
        server_side
    )
    .map(drop)
}

/// When the bytes were sent. An empty chunk is the end of the stream.
type Chunk = (Instant, Vec<u8>);

async fn read_chunks(
    from: ReadHalf<'_>,
    chunks: mpsc::Sender<Chunk>,
    earliest: Instant,
) -> io::Result<()> {
    loop {
        from.readable().await?;
        let mut bytes = Vec::with_capacity(READ_SIZE);
        // A reset counts as EOF, which is delivered after the chunks already queued.
        if from
            .try_read_buf(&mut bytes)
            .is_err_and(|error| error.kind() == io::ErrorKind::WouldBlock)
        {
            continue;
        }
        let is_eof = bytes.is_empty();
        let sent = Instant::now().max(earliest);
        if chunks.send((sent, bytes)).await.is_err() || is_eof {
            return Ok(());
        }
    }
}

async fn write_delayed(
    mut chunks: mpsc::Receiver<Chunk>,
    mut to: WriteHalf<'_>,
    one_way: Duration,
) -> io::Result<()> {
    let mut timer = Timer::default();
    while let Some((sent, bytes)) = chunks.recv().await {
        timer.until(sent + one_way).await?;
        // A failed write ends only this direction: the bytes that the peer sent must still arrive.
        if to.write_all(&bytes).await.is_err() {
            return Ok(());
        }
    }
    let _ = to.shutdown().await;
    Ok(())
}
