//! Listening sockets: binding them, accepting from them, and closing them without losing a client.

use std::fs::{self, Permissions};
use std::io::{self, ErrorKind};
use std::net::{Ipv4Addr, SocketAddr};
use std::os::fd::OwnedFd;
use std::os::unix::fs::PermissionsExt;
use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::{Result, anyhow};
use socket2::{SockRef, Socket};
use tokio::io::Interest;
use tokio::net::TcpStream;
use tokio::runtime::Handle;
use tokio::sync::oneshot;
use tokio::task::JoinHandle;
use tracing::{error, info};
use transport::Stream;
use transport::net::{self, Address, Ipv6Mode};

use crate::client::{CONTROL_LISTENER, Client, ListenerSpec};
use crate::fairness::AddressPermit;
use crate::telemetry::metrics::ACCEPT_ERRORS;

/// The task yields to open connections after this many accepts.
const BATCH: usize = 8;
/// The pause after a failed accept, as when descriptors run out.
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
    pub(super) spec: Arc<ListenerSpec>,
    pub(super) local: Address,
    pub(super) socket: Arc<Socket>,
}

/// A connection that belongs to no worker yet.
pub(super) struct Accepted {
    pub(super) socket: Socket,
    address: SocketAddr,
    listener: Arc<ListenerSpec>,
    permit: Option<AddressPermit>,
}

impl Listeners {
    /// Finds a socket for each spec: one that is open, one that was inherited, or a new one.
    /// Nothing changes until they are [opened](Self::open).
    pub(super) fn bind(
        &self,
        specs: &[ListenerSpec],
        mut inherited: Vec<Socket>,
    ) -> Result<Vec<Bound>> {
        let mut bind = |spec: &ListenerSpec| {
            let fits = |socket: &Socket| {
                Address::of_listener(socket).is_ok_and(|it| fits(&it, spec, specs))
            };
            let socket = if let Some(open) = self.all().find(|open| open.spec.is_same_socket(spec))
            {
                if let Address::Unix(path) = &spec.address
                    && open.spec.socket_mode != spec.socket_mode
                {
                    fs::set_permissions(path, Permissions::from_mode(spec.socket_mode))?;
                }
                open.socket.clone()
            } else if let Some(at) = inherited.iter().position(fits) {
                if spec.address.tcp().is_some() {
                    net::set_options(SockRef::from(&inherited[at]))?;
                }
                inherited.remove(at).into()
            } else {
                bind_new(spec, specs)?.into()
            };
            socket.set_nonblocking(true)?;
            net::set_receive_buffer(SockRef::from(&*socket), spec.receive_buffer)?;
            io::Result::Ok(Bound {
                spec: spec.clone().into(),
                local: Address::of_listener(&socket)?,
                socket,
            })
        };
        specs
            .iter()
            .map(|spec| bind(spec).map_err(|error| explain(spec, &error)))
            .collect()
    }

    /// Accepts on `runtime`, unless the listener is open already.
    pub(super) fn open(
        &mut self,
        bound: Bound,
        runtime: &Handle,
        serve: impl Fn(Accepted) + Send + Sync + 'static,
    ) {
        if self.all().any(|open| open.spec == bound.spec) {
            return;
        }
        match bound.spec.name == CONTROL_LISTENER {
            true => info!(address = %bound.local, "opened the control socket"),
            false => info!(listener = bound.spec.name, address = %bound.local, "listening"),
        }
        let (stop, stopped) = oneshot::channel();
        let listener = bound.clone();
        let task = runtime.spawn(async move {
            tokio::select! {
                () = listener.accept_forever(&serve) => {}
                _ = stopped => {}
            }
            // The kernel has accepted these already, and would reset them with the socket.
            std::iter::from_fn(|| listener.accept().ok())
                .take(u16::MAX.into())
                .for_each(&serve);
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
        let position = |open: &Open| wanted.iter().position(|b| b.spec == open.bound.spec);
        self.0.sort_by_key(position);
    }

    pub(super) fn all(&self) -> impl Iterator<Item = &Bound> {
        self.0.iter().map(|open| &open.bound)
    }
}

impl Bound {
    /// No error ends it, since a listener that is bound must accept.
    async fn accept_forever(&self, serve: &impl Fn(Accepted)) {
        let mut registered = None;
        let mut is_failing = false;
        loop {
            match self.accept_waiting(&mut registered, serve).await {
                Ok(()) => is_failing = false,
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

    /// Waits for a client, and accepts until `accept4` returns EAGAIN.
    ///
    /// `registered` is this socket as tokio knows it, and serves only to wait for readiness.
    /// tokio's own listener would tie each client to this thread's runtime.
    async fn accept_waiting(
        &self,
        registered: &mut Option<TcpStream>,
        serve: &impl Fn(Accepted),
    ) -> io::Result<()> {
        let socket = match registered {
            Some(socket) => socket,
            None => registered.insert(TcpStream::from_std(
                OwnedFd::from(self.socket.try_clone()?).into(),
            )?),
        };
        socket.readable().await?;
        loop {
            for _ in 0..BATCH {
                match socket.try_io(Interest::READABLE, || self.accept()) {
                    Ok(accepted) => serve(accepted),
                    Err(fault) if fault.kind() == ErrorKind::WouldBlock => return Ok(()),
                    Err(fault) if fault.kind() == ErrorKind::ConnectionAborted => {}
                    Err(fault) => return Err(fault),
                }
            }
            tokio::task::yield_now().await;
        }
    }

    fn accept(&self) -> io::Result<Accepted> {
        let listener = &self.socket;
        #[cfg(target_os = "linux")]
        let (socket, peer) = listener.accept4(libc::SOCK_NONBLOCK | libc::SOCK_CLOEXEC)?;
        #[cfg(not(target_os = "linux"))]
        let (socket, peer) = listener
            .accept()
            .and_then(|new| new.0.set_nonblocking(true).map(|()| new))?;
        let peer = peer.as_socket().unwrap_or((Ipv4Addr::LOCALHOST, 0).into());
        let address = SocketAddr::new(peer.ip().to_canonical(), peer.port());
        Ok(Accepted {
            socket,
            address,
            listener: self.spec.clone(),
            permit: None,
        })
    }
}

impl Accepted {
    /// Counts it against `--max-connections`. False if there is no room.
    pub(super) fn acquire_permit(&mut self) -> bool {
        self.permit = match self.listener.trusts(self.address.ip()) {
            true => AddressPermit::awaiting_header(),
            false => AddressPermit::acquire(self.address.ip()),
        };
        self.permit.is_some()
    }

    /// Joins the runtime of the calling thread.
    pub(super) fn into_client(self) -> io::Result<Client> {
        let stream = Stream::new(TcpStream::from_std(self.socket.into())?);
        Ok(Client {
            stream,
            listener: self.listener,
            address: self.address,
            proxy_header: None,
            accepted: Instant::now(),
            permit: self.permit,
        })
    }

    pub(super) fn reset(self) {
        let _ = self.socket.set_linger(Some(Duration::ZERO));
    }
}

/// Whether a socket that was inherited, and is bound to `local`, is the one for `spec`.
fn fits(local: &Address, spec: &ListenerSpec, all: &[ListenerSpec]) -> bool {
    match spec.address.tcp().zip(local.tcp()) {
        Some((wanted, bound)) if wanted.port() == 0 => {
            wanted.ip() == bound.ip() && all.iter().all(|other| other.address != *local)
        }
        _ => spec.address == *local,
    }
}

fn bind_new(spec: &ListenerSpec, all: &[ListenerSpec]) -> io::Result<Socket> {
    let wanted = match &spec.address {
        Address::Tcp(address) => *address,
        Address::Unix(path) => return net::bind_unix(path, spec.socket_mode),
    };
    let mut others = all.iter().filter_map(|other| other.address.tcp());
    match wanted.port() != 0 && others.any(|it| it.is_ipv4() && it.port() == wanted.port()) {
        true => net::bind(wanted, Ipv6Mode::V6Only),
        false => net::bind(wanted, Ipv6Mode::DualStack),
    }
}

fn explain(spec: &ListenerSpec, error: &io::Error) -> anyhow::Error {
    let is_unix = spec.address.tcp().is_none();
    let fix = match error.kind() {
        ErrorKind::AddrInUse if is_unix => {
            "; a running program or another file has that path, so choose another"
        }
        _ if is_unix => "; its folder must exist, and this user must be able to write there",
        ErrorKind::AddrInUse => "; stop the program that has it, or choose another port",
        ErrorKind::PermissionDenied => "; a port below 1024 needs CAP_NET_BIND_SERVICE",
        ErrorKind::AddrNotAvailable => "; use an address of this host, or 0.0.0.0",
        _ => "",
    };
    anyhow!("cannot listen on {}: {error}{fix}", spec.address)
}
