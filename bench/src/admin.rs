//! Reads a backend's latency histograms and handshakes from its admin endpoint.

use std::net::SocketAddr;
use std::time::Duration;

use anyhow::{Result, ensure};
use service::hops::{self, Count, Direction};

use crate::load::HandshakeCounts;

const TIMEOUT: Duration = Duration::from_secs(30);

/// The time until an answer was computed, and until it was delivered.
#[derive(Clone, Copy, Default)]
pub struct Timings {
    pub computed: Timing,
    pub delivered: Timing,
}

#[derive(Clone, Copy, Default)]
pub struct Timing {
    seconds: f64,
    requests: f64,
}

#[derive(Default)]
pub struct Handshakes {
    pub inbound: HandshakeCounts,
    pub outbound: HandshakeCounts,
}

impl Timings {
    pub fn add(&mut self, other: Self) {
        self.combine(other, 1.0);
    }

    pub fn since(mut self, earlier: Self) -> Self {
        self.combine(earlier, -1.0);
        self
    }

    fn combine(&mut self, other: Self, sign: f64) {
        for (timing, other) in [
            (&mut self.computed, other.computed),
            (&mut self.delivered, other.delivered),
        ] {
            timing.seconds += sign * other.seconds;
            timing.requests += sign * other.requests;
        }
    }
}

impl Timing {
    pub fn mean_ms(self) -> Option<f64> {
        (self.requests > 0.0).then(|| self.seconds / self.requests * 1e3)
    }
}

pub async fn is_ready(admin: SocketAddr) -> bool {
    get(admin, "/readyz").await.is_ok()
}

/// All zero for a URL, which has no admin endpoint.
pub async fn timings(admin: Option<SocketAddr>) -> Result<Timings> {
    let Some(admin) = admin else {
        return Ok(Timings::default());
    };
    let metrics = get(admin, "/metrics").await?;
    let total = |name: String| -> f64 {
        let series = metrics.lines().filter_map(|line| line.strip_prefix(&name));
        series
            .filter_map(|rest| rest.rsplit(' ').next()?.parse::<f64>().ok())
            .sum()
    };
    let timing = |name| Timing {
        seconds: total(format!("everyhop_backend_{name}_seconds_sum")),
        requests: total(format!("everyhop_backend_{name}_seconds_count")),
    };
    Ok(Timings {
        computed: timing("computed"),
        delivered: timing("delivered"),
    })
}

/// Empty for a URL.
pub async fn handshakes(admin: Option<SocketAddr>) -> Result<Handshakes> {
    let mut all = Handshakes::default();
    let Some(admin) = admin else { return Ok(all) };
    let report: hops::Report = serde_json::from_str(&get(admin, "/hops").await?)?;
    for hop in report.hops {
        let counts = match hop.direction {
            Direction::Inbound => &mut all.inbound,
            Direction::Outbound => &mut all.outbound,
        };
        for Count { negotiated, count } in hop.negotiated {
            *counts.entry(negotiated).or_default() += count;
        }
    }
    Ok(all)
}

async fn get(admin: SocketAddr, path: &str) -> Result<String> {
    let response =
        service::fetch::get(&format!("http://{admin}{path}").parse()?, None, TIMEOUT).await?;
    ensure!(
        response.status().is_success(),
        "{path} on {admin} answered {}",
        response.status()
    );
    Ok(String::from_utf8_lossy(response.body()).into_owned())
}
