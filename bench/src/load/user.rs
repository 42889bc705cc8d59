//! A request's life: wait until it is due, connect if need be, ask, check, count.

use std::sync::{Arc, Mutex, PoisonError};
use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use certs::Negotiated;

use super::client::{Connection, Dialer, Endpoint};
use super::failure::Failure;
use super::request::{Body, Reply, Request, Script};
use super::{config::Shape, http2, schedule::Schedule, totals::Tally};
use crate::timer::Timer;
use crate::workload::Handshake;

/// A server may close a connection that has been quiet this long without it being a fault.
const IDLE: Duration = Duration::from_secs(1);

/// What the lanes of one connection share.
pub struct Line {
    dialer: Dialer,
    script: Script,
    shape: Shape,
    /// The HTTP/2 connection in use, and how many there have been.
    multiplexed: tokio::sync::Mutex<(Option<http2::Connection>, u64)>,
}

impl Line {
    pub fn new(endpoint: &Endpoint, script: &Script, shape: Shape) -> Arc<Self> {
        Arc::new(Self {
            dialer: endpoint.dialer(shape.http, shape.handshake),
            script: script.clone(),
            shape,
            multiplexed: Default::default(),
        })
    }
}

pub struct Lane {
    line: Arc<Line>,
    connection: Option<Connection>,
    /// Which of the line's HTTP/2 connections this lane used last.
    generation: u64,
    /// Handshakes that are not yet in a tally.
    sessions: Vec<Negotiated>,
    position: usize,
    timer: Timer,
    pub idle_since: Instant,
}

impl Lane {
    pub fn new(line: &Arc<Line>, position: usize) -> Self {
        Self {
            line: line.clone(),
            connection: None,
            generation: 0,
            sessions: Vec::new(),
            position,
            timer: Timer::default(),
            idle_since: Instant::now(),
        }
    }

    pub async fn run(mut self, schedule: Arc<Schedule>, tally: Arc<Mutex<Tally>>) -> Result<Self> {
        let line = self.line.clone();
        let (mut now, mut has_sent) = (Instant::now(), false);
        while let Some(due) = schedule.next(now, has_sent) {
            if due > now {
                self.timer
                    .until(due)
                    .await
                    .context("the load generator cannot set a timer")?;
            }
            self.position += 1;
            let request = &line.script[self.position % line.script.len()];
            let mut body = Body::new(request.needs_bytes());
            let deadline = due + line.shape.timeout;
            let reply = if now < deadline {
                tokio::time::timeout_at(deadline.into(), self.ask(request, &mut body, due))
                    .await
                    .ok()
            } else {
                None
            };
            (now, has_sent) = (Instant::now(), true);
            self.idle_since = now;

            let first_byte =
                reply
                    .unwrap_or(Err(Failure::Timeout))
                    .and_then(|reply| match reply.status {
                        200..300 => request.check(&body).map(|()| reply.first_byte),
                        status => Err(Failure::Status(status)),
                    });
            {
                let mut tally = tally.lock().unwrap_or_else(PoisonError::into_inner);
                tally.count_sessions(self.sessions.drain(..));
                match first_byte {
                    Ok(first_byte) => {
                        tally.succeed(first_byte - due, now - due, body.fingerprint.length)
                    }
                    Err(failure) => tally.fail(failure.to_string(), 1),
                }
            }
            if line.shape.handshake != Handshake::Kept {
                self.hang_up().await;
                now = Instant::now();
            }
        }
        Ok(self)
    }

    pub async fn close(mut self) {
        self.hang_up().await;
    }

    /// Asks again only where the server was entitled to end the connection without answering.
    async fn ask(
        &mut self,
        request: &Request,
        body: &mut Body,
        due: Instant,
    ) -> Result<Reply, Failure> {
        let mut was_idle = self.connection.is_some() && due > self.idle_since + IDLE;
        loop {
            let mut connection = match self.connection.take() {
                Some(connection) => connection,
                None => Box::pin(self.connect()).await?,
            };
            match connection.get(request, body).await {
                Ok(reply) => {
                    self.connection = reply.reusable.then_some(connection);
                    return Ok(reply);
                }
                Err(Failure::Retired) if body.fingerprint.length == 0 => {}
                Err(Failure::Closed) if was_idle && body.fingerprint.length == 0 => {
                    was_idle = false
                }
                Err(failure) => return Err(failure),
            }
        }
    }

    /// Joins the line's HTTP/2 connection, unless that is the one which just failed this lane.
    async fn connect(&mut self) -> Result<Connection, Failure> {
        let mut multiplexed = self.line.multiplexed.lock().await;
        if let (Some(shared), generation) = &*multiplexed
            && *generation != self.generation
        {
            self.generation = *generation;
            return Ok(Connection::Two(shared.clone()));
        }
        let (connection, session) = self.line.dialer.dial().await?;
        self.sessions
            .extend(session.map(|session| session.negotiated));
        if let Connection::Two(shared) = &connection
            && self.line.shape.lanes_per_line() > 1
        {
            self.generation = multiplexed.1 + 1;
            *multiplexed = (Some(shared.clone()), self.generation);
        }
        Ok(connection)
    }

    async fn hang_up(&mut self) {
        if let Some(connection) = self.connection.take() {
            let _ = tokio::time::timeout(self.line.shape.timeout, connection.close()).await;
        }
    }
}
