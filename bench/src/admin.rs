//! What the backend says about itself on its admin endpoint.

use std::net::SocketAddr;
use std::time::Duration;

use anyhow::{Result, ensure};
use service::hops::{self, Count, Direction};

use crate::load::Sessions;

const TIMEOUT: Duration = Duration::from_secs(30);

/// The backend's two clocks: until an answer was computed, and until it was delivered.
#[derive(Clone, Copy, Default)]
pub struct Clocks {
    pub computed: Clock,
    pub delivered: Clock,
}

#[derive(Clone, Copy, Default)]
pub struct Clock {
    seconds: f64,
    requests: f64,
}

impl Clocks {
    pub fn add(&mut self, other: Self) {
        self.combine(other, 1.0);
    }

    pub fn since(mut self, earlier: Self) -> Self {
        self.combine(earlier, -1.0);
        self
    }

    fn combine(&mut self, other: Self, sign: f64) {
        for (clock, other) in [
            (&mut self.computed, other.computed),
            (&mut self.delivered, other.delivered),
        ] {
            clock.seconds += sign * other.seconds;
            clock.requests += sign * other.requests;
        }
    }
}

impl Clock {
    pub fn mean_ms(self) -> Option<f64> {
        (self.requests > 0.0).then(|| self.seconds / self.requests * 1e3)
    }
}

pub async fn is_ready(admin: SocketAddr) -> bool {
    get(admin, "/readyz").await.is_ok()
}

pub async fn clocks(admin: SocketAddr) -> Result<Clocks> {
    let metrics = get(admin, "/metrics").await?;
    let total = |name: String| -> f64 {
        let series = metrics.lines().filter_map(|line| line.strip_prefix(&name));
        series
            .filter_map(|rest| rest.rsplit(' ').next()?.parse::<f64>().ok())
            .sum()
    };
    let clock = |name| Clock {
        seconds: total(format!("everyhop_backend_{name}_seconds_sum")),
        requests: total(format!("everyhop_backend_{name}_seconds_count")),
    };
    Ok(Clocks {
        computed: clock("computed"),
        delivered: clock("delivered"),
    })
}

/// The sessions that it has accepted, and those that it has opened.
pub async fn sessions(admin: SocketAddr) -> Result<(Sessions, Sessions)> {
    let report: hops::Report = serde_json::from_str(&get(admin, "/hops").await?)?;
    let (mut inbound, mut outbound) = (Sessions::new(), Sessions::new());
    for hop in report.hops {
        let sessions = if hop.direction == Direction::Inbound {
            &mut inbound
        } else {
            &mut outbound
        };
        for Count { negotiated, count } in hop.negotiated {
            *sessions.entry(negotiated).or_default() += count;
        }
    }
    Ok((inbound, outbound))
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
