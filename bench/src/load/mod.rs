//! The load generator: lanes that each keep one request in flight, on a schedule.

mod client;
mod config;
mod failure;
mod http1;
mod http2;
mod request;
mod schedule;
mod totals;
mod user;

use std::sync::{Arc, Mutex, PoisonError};
use std::time::{Duration, Instant};

use anyhow::Result;
use futures_util::future::try_join_all;

pub use client::{Endpoint, Fetched};
pub use config::Shape;
pub use failure::Failure;
pub use request::{Body, Request, Script};
pub use schedule::Pace;
pub use totals::{Sessions, Tally, add_sessions};

use crate::worker::Worker;
use crate::workload::Handshake;
use schedule::Schedule;
use user::{Lane, Line};

/// Connections opened at once before a turn, to stay within listen queues and handshake limits.
const OPENING_BATCH: usize = 64;

/// Lanes that are ready to send, each crew on its own worker.
pub struct Load<'a> {
    workers: &'a [Worker],
    crews: Vec<Vec<Lane>>,
}

impl<'a> Load<'a> {
    /// Opens the connections that are to be kept, or fetches the tickets that are to be resumed.
    /// Also returns what those handshakes negotiated.
    pub async fn open(
        workers: &'a [Worker],
        endpoint: &Endpoint,
        script: &Script,
        shape: Shape,
    ) -> Result<(Self, Sessions)> {
        let nobody = || workers.iter().map(|_| Vec::new()).collect();
        let mut load = Self {
            workers,
            crews: nobody(),
        };
        let mut opening = Tally::default();
        for first in (0..shape.connections).step_by(OPENING_BATCH) {
            let mut batch = Self {
                workers,
                crews: nobody(),
            };
            for number in first..shape.connections.min(first + OPENING_BATCH) {
                let line = Line::new(endpoint, script, shape);
                let lanes =
                    (0..shape.lanes_per_line()).map(|stream| Lane::new(&line, number * 7 + stream));
                batch.crews[number % workers.len()].extend(lanes);
            }
            if shape.handshake != Handshake::Full {
                opening.add(&batch.run(Pace::Closed(Duration::ZERO)).await?);
            }
            for (crew, lanes) in load.crews.iter_mut().zip(batch.crews) {
                crew.extend(lanes);
            }
        }
        Ok((load, opening.sessions))
    }

    /// Returns when every request that fell due has been answered or has failed.
    pub async fn run(&mut self, pace: Pace) -> Result<Tally> {
        let schedule = Arc::new(Schedule::new(Instant::now(), pace));
        let crews = self.workers.iter().zip(self.crews.drain(..));
        let running = crews.map(|(worker, crew)| worker.spawn(drive(crew, schedule.clone())));
        let (mut total, mut worked) = (Tally::default(), Vec::new());
        for finished in try_join_all(running).await? {
            let (crew, tally) = finished?;
            worked.extend(
                crew.iter()
                    .map(|lane| lane.idle_since.saturating_duration_since(schedule.start)),
            );
            total.add(&tally);
            self.crews.push(crew);
        }
        total.span = schedule.span(&worked, total.last_byte.least());
        Ok(total)
    }

    pub async fn close(self) -> Result<()> {
        let crews = self.workers.iter().zip(self.crews);
        let closing = crews
            .flat_map(|(worker, crew)| crew.into_iter().map(|lane| worker.spawn(lane.close())));
        try_join_all(closing).await?;
        Ok(())
    }
}

async fn drive(crew: Vec<Lane>, schedule: Arc<Schedule>) -> Result<(Vec<Lane>, Tally)> {
    let tally = Arc::new(Mutex::new(Tally::default()));
    let lanes = crew
        .into_iter()
        .map(|lane| tokio::spawn(lane.run(schedule.clone(), tally.clone())));
    let crew = try_join_all(lanes)
        .await?
        .into_iter()
        .collect::<Result<_>>()?;
    let tally = std::mem::take(&mut *tally.lock().unwrap_or_else(PoisonError::into_inner));
    Ok((crew, tally))
}
