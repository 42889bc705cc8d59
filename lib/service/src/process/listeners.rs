//! Listening sockets: binding them, accepting from them, and closing them without losing a client.

use std::io::{self, ErrorKind};
use std::net::{SocketAddr, TcpListener};
use std::os::fd::OwnedFd;
use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::{Result, anyhow};
use socket2::SockRef;
use tokio::io::Interest;
use tokio::runtime::Handle;
use tokio::sync::oneshot;
use tokio::task::JoinHandle;
use tracing::{error, info};

use super::Endpoint;
use crate::telemetry::metrics::ACCEPT_ERRORS;
use crate::{Client, Stream, net};

/// Open connections get their turn after this many accepts.
const BATCH: usize = 8;
/// The rest after an accept that failed, as it does while there are no descriptors.
const BACKOFF: Duration = Duration::from_millis(50);

#[derive(Default)]
pub(super) struct Listeners(Vec<Open>);

struct Open {
    bound: Bound,
    stop: oneshot::Sender<()>,
    task: JoinHandle<()>,
}

#[derive(Clone)]
pub(super) struct Bound {
    pub(super) endpoint: Arc<Endpoint>,
    pub(super) local: SocketAddr,
    pub(super) socket: Arc<TcpListener>,
}

/// A connection that belongs to no worker yet.
pub(super) struct Accepted {
    socket: socket2::Socket,
    address: SocketAddr,
    listener: Arc<Endpoint>,
}

impl Listeners {
    /// Finds a socket for each endpoint: one that is open, one that was inherited, or a new one.
    /// Nothing changes until they are [opened](Self::open).
    pub(super) fn bind(
        &self,
        endpoints: &[Endpoint],
        mut inherited: Vec<TcpListener>,
    ) -> Result<Vec<Bound>> {
        let mut bind = |endpoint: &Endpoint| {
            let wanted = endpoint.address;
            let fits = |socket: &TcpListener| {
                socket.local_addr().is_ok_and(|local| match wanted.port() {
                    0 => {
                        local.ip() == wanted.ip()
                            && endpoints.iter().all(|other| other.address != local)
                    }
                    _ => local == wanted,
                })
            };
            let socket = if let Some(open) = self
                .all()
                .find(|open| open.endpoint.is_same_socket(endpoint))
            {
                open.socket.clone()
            } else if let Some(at) = inherited.iter().position(fits) {
                net::tune(SockRef::from(&inherited[at]))?;
                inherited.remove(at).into()
            } else {
                let has_v4 = |other: &Endpoint| {
                    other.address.is_ipv4() && other.address.port() == wanted.port()
                };
                net::bind(wanted, wanted.port() != 0 && endpoints.iter().any(has_v4))?.into()
            };
            socket.set_nonblocking(true)?;
            io::Result::Ok(Bound {
                endpoint: endpoint.clone().into(),
                local: socket.local_addr()?,
                socket,
            })
        };
        endpoints
            .iter()
            .map(|endpoint| bind(endpoint).map_err(|error| explain(endpoint, &error)))
            .collect()
    }

    /// Accepts on `runtime`, unless the listener is open already.
    pub(super) fn open(
        &mut self,
        bound: Bound,
        runtime: &Handle,
        serve: impl Fn(Accepted) + Send + Sync + 'static,
    ) {
        if self.all().any(|open| open.endpoint == bound.endpoint) {
            return;
        }
        info!(listener = bound.endpoint.name, address = %bound.local, "listening");
        let (stop, stopped) = oneshot::channel();
        let listener = bound.clone();
        let task = runtime.spawn(async move {
            tokio::select! {
                Err(fault) = listener.accept_forever(&serve) => error!("cannot accept on {}: {fault}", listener.local),
                _ = stopped => {}
            }
            // The kernel has accepted these already, and would reset them with the socket.
            std::iter::from_fn(|| listener.accept().ok()).take(u16::MAX.into()).for_each(&serve);
        });
        self.0.push(Open { bound, stop, task });
    }

    pub(super) async fn close(&mut self, is_unwanted: impl Fn(&Bound) -> bool) {
        let unwanted: Vec<Open> = self
            .0
            .extract_if(.., |open| is_unwanted(&open.bound))
            .collect();
        for Open { stop, task, .. } in unwanted {
            drop(stop);
            let _ = task.await;
        }
    }

    /// A successor finds the sockets that were bound to port 0 by their order.
    pub(super) fn order_as(&mut self, wanted: &[Bound]) {
        let place = |open: &Open| {
            wanted
                .iter()
                .position(|b| b.endpoint == open.bound.endpoint)
        };
        self.0.sort_by_key(place);
    }

    pub(super) fn all(&self) -> impl Iterator<Item = &Bound> {
        self.0.iter().map(|open| &open.bound)
    }
}

impl Bound {
    async fn accept_forever(&self, serve: &impl Fn(Accepted)) -> io::Result<()> {
        // Only for its readiness: tokio's listener would tie each client to this thread's runtime.
        let socket =
            tokio::net::TcpStream::from_std(OwnedFd::from(self.socket.try_clone()?).into())?;
        let (mut in_batch, mut is_failing) = (0, false);
        loop {
            socket.readable().await?;
            match socket.try_io(Interest::READABLE, || self.accept()) {
                Ok(accepted) => {
                    serve(accepted);
                    in_batch += 1;
                    if in_batch % BATCH == 0 {
                        tokio::task::yield_now().await;
                    }
                }
                Err(fault) if fault.kind() == ErrorKind::WouldBlock => {
                    (in_batch, is_failing) = (0, false);
                }
                Err(fault) if fault.kind() == ErrorKind::ConnectionAborted => {}
                Err(fault) => {
                    ACCEPT_ERRORS.inc();
                    if !std::mem::replace(&mut is_failing, true) {
                        error!(
                            "cannot accept on {}, and will keep trying: {fault}",
                            self.local
                        );
                    }
                    tokio::time::sleep(BACKOFF).await;
                }
            }
        }
    }

    fn accept(&self) -> io::Result<Accepted> {
        let listener = SockRef::from(&self.socket);
        #[cfg(target_os = "linux")]
        let (socket, peer) = listener.accept4(libc::SOCK_NONBLOCK | libc::SOCK_CLOEXEC)?;
        #[cfg(not(target_os = "linux"))]
        let (socket, peer) = listener
            .accept()
            .and_then(|new| new.0.set_nonblocking(true).map(|()| new))?;
        let peer = peer.as_socket().ok_or(ErrorKind::ConnectionAborted)?;
        let address = SocketAddr::new(peer.ip().to_canonical(), peer.port());
        Ok(Accepted {
            socket,
            address,
            listener: self.endpoint.clone(),
        })
    }
}

impl Accepted {
    /// Joins the runtime of the calling thread.
    pub(super) fn register(self) -> io::Result<Client> {
        let stream = Stream::new(tokio::net::TcpStream::from_std(self.socket.into())?);
        Ok(Client {
            stream,
            listener: self.listener,
            address: self.address,
            accepted: Instant::now(),
        })
    }

    pub(super) fn reset(self) {
        let _ = self.socket.set_linger(Some(Duration::ZERO));
    }
}

fn explain(endpoint: &Endpoint, error: &io::Error) -> anyhow::Error {
    let fix = match error.kind() {
        ErrorKind::AddrInUse => "; stop the program that has it, or choose another port",
        ErrorKind::PermissionDenied => "; a port below 1024 needs CAP_NET_BIND_SERVICE",
        ErrorKind::AddrNotAvailable => "; use an address of this host, or 0.0.0.0",
        _ => "",
    };
    anyhow!("cannot listen on {}: {error}{fix}", endpoint.address)
}
