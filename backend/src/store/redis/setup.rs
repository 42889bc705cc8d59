//! The first commands on a connection: log in, learn what the node is, and turn tracking on.

use std::time::Instant;

use anyhow::{Result, bail, ensure};
use everyhop_redis::{Address, Socket};
use redis::{Cmd, cmd};
use tokio::io::{AsyncReadExt, AsyncWriteExt};

use super::cache::Cache;
use super::scanner::{Reply, Scanner};
use super::session::{
    Node, Session, is_in_sync, predates_field_expiry, says_replica, warn_uncached,
};
use super::{Deployment, ReadFrom};

/// Succeeds only for a node that may be read now.
pub async fn greet(
    socket: &mut dyn Socket,
    address: &Address,
    deployment: &Deployment,
) -> Result<Session> {
    let mut peer = Peer {
        socket,
        scanner: Scanner::default(),
        input: Vec::new(),
    };
    let login = deployment.dialer.login();
    if let Some(password) = login.password() {
        peer.require(cmd("AUTH").arg(login.username()).arg(password))
            .await?;
    }
    let node = peer
        .ask(cmd("HELLO").arg(3), |hello| Node {
            address: address.clone(),
            is_cluster: hello.after("mode") == Some(b"cluster"),
            is_replica: says_replica(hello),
            speaks_resp3: hello.raw[0] == b'%',
            predates_field_expiry: predates_field_expiry(hello),
            reads_per_fence: reads_per_fence(hello),
        })
        .await?;
    if login.db() != 0 {
        peer.require(cmd("SELECT").arg(login.db())).await?;
    }
    if node.is_replica {
        ensure!(
            deployment.read_from == ReadFrom::Nearest,
            "it is a replica; name the primary, or set --read-from nearest"
        );
        peer.require(&cmd("ROLE")).await?;
        ensure!(
            peer.ask(&cmd("ROLE"), is_in_sync).await?,
            "it is a replica that is not in sync with its primary"
        );
        if node.is_cluster {
            peer.require(&cmd("READONLY")).await?;
        }
    }
    // This is where a node that is loading, or wants a password, says so.
    let mut refusal = peer.refusal(&cmd("PING")).await?;
    if let Some(error) = refusal
        .as_ref()
        .filter(|error| !error.starts_with("NOPERM") && !error.starts_with("ERR"))
    {
        bail!("{error}");
    }
    let Some(room) = &deployment.cache else {
        return Ok(Session::new(node, None));
    };
    if !node.speaks_resp3 {
        refusal = Some("it does not speak RESP3".to_owned());
    } else if refusal.is_none() {
        refusal = peer
            .refusal(cmd("CLIENT").arg(&["TRACKING", "ON", "OPTIN"]))
            .await?;
    }
    if let Some(error) = &refusal {
        warn_uncached(address, error);
    }
    Ok(Session::new(
        node,
        refusal
            .is_none()
            .then(|| Cache::new(room.clone(), Instant::now())),
    ))
}

/// Redis walks all 16,384 slots for each `CLUSTER SLOTS`. Valkey keeps the reply.
fn reads_per_fence(hello: Reply) -> usize {
    match (hello.after("mode"), hello.after("server")) {
        (Some(b"cluster"), Some(b"redis")) => 8,
        _ => 0,
    }
}

struct Peer<'a> {
    socket: &'a mut dyn Socket,
    scanner: Scanner,
    input: Vec<u8>,
}

impl Peer<'_> {
    async fn ask<T>(&mut self, command: &Cmd, read: impl FnOnce(Reply) -> T) -> Result<T> {
        self.socket.write_all(&command.get_packed_command()).await?;
        self.socket.flush().await?;
        loop {
            if let Some(reply) = self.scanner.scan(&self.input)? {
                let (length, outcome) = (reply.raw.len(), read(reply));
                self.input.drain(..length);
                return Ok(outcome);
            }
            self.input.reserve(1024);
            ensure!(
                self.socket.read_buf(&mut self.input).await? > 0,
                "it closed the connection"
            );
        }
    }

    async fn refusal(&mut self, command: &Cmd) -> Result<Option<String>> {
        self.ask(command, |reply| reply.error().map(str::to_owned))
            .await
    }

    async fn require(&mut self, command: &Cmd) -> Result<()> {
        match self.refusal(command).await? {
            // Redis quotes the arguments of a command that it does not know, and those may be secret.
            Some(error) => bail!("{}", error.split(", with args").next().unwrap_or_default()),
            None => Ok(()),
        }
    }
}
