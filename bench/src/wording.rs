//! The numbers and sentences that all views share.

use std::collections::BTreeSet;

use crate::redact;
use crate::report::{
    Affinity, BACKEND, Difference, Hop, Measure, Measurement, PROXY, REDIS, Report, StackSettings,
    Verdict, WorkloadSettings,
};

pub const TOO_NOISY: &str = "too noisy to tell";
/// With fewer connections than this, a closed loop leaves the servers idle between requests.
const SATURATING_CONNECTIONS: usize = 8;

/// Three significant digits, or a whole number with thousands separators.
pub fn number(value: f64) -> String {
    let size = value.abs();
    if size < 99.95 && value.fract() != 0.0 {
        let decimals =
            (2.0 - size.log10().floor()).clamp(1.0, if size < 0.01 { 4.0 } else { 3.0 }) as usize;
        return format!("{value:.decimals$}");
    }
    let sign = if value < 0.0 { "-" } else { "" };
    format!("{sign}{}", indicatif::HumanCount(size.round() as u64))
}

/// Such as "1 round" and "2 rounds".
pub fn count(count: usize, noun: &str) -> String {
    format!("{count} {noun}{}", if count == 1 { "" } else { "s" })
}

pub fn signed(value: f64) -> String {
    format!("{}{}", if value > 0.0 { "+" } else { "" }, number(value))
}

pub fn bounds(difference: &Difference) -> String {
    match difference.interval {
        Some([low, high]) => format!("({} to {})", number(low), number(high)),
        None => "(no interval)".into(),
    }
}

/// The estimate and its bounds.
pub fn change(difference: &Difference) -> String {
    format!("{} {}", signed(difference.change), bounds(difference))
}

/// The estimate, its bounds, and what they mean.
pub fn difference(difference: &Difference) -> String {
    let change = change(difference);
    match difference.verdict {
        Verdict::TooNoisy => format!("{change}, {TOO_NOISY}"),
        Verdict::Same => format!("{change}, the same"),
        _ if difference.base <= 0.0 => change,
        _ => format!(
            "{change}, {:+.0}%",
            difference.change / difference.base * 100.0
        ),
    }
}

pub fn measure(measure: Measure) -> &'static str {
    match measure {
        Measure::RequestsPerSecond => "requests a second",
        Measure::CoreUs => "core µs",
        Measure::FirstByteP50Ms => "first byte p50 ms",
        Measure::P50Ms => "p50 ms",
        Measure::MeanMs => "mean ms",
        Measure::P99Ms => "p99 ms",
        Measure::ProxyCpuUs => "proxy CPU µs",
        Measure::TotalCpuUs => "total CPU µs",
        Measure::ErrorPercent => "errors %",
    }
}

pub fn percentile(percentile: f64) -> String {
    match percentile {
        ..=0.0 => "min".into(),
        100.0.. => "max".into(),
        _ => format!("p{percentile}"),
    }
}

/// The names of the metered processes: bench's own in the order of the hops, then the user's.
pub fn components<'a>(results: &[&'a Measurement]) -> Vec<&'a str> {
    let names = results.iter().flat_map(|result| result.stats.cpu_us.keys());
    let mut names = Vec::from_iter(BTreeSet::from_iter(names.map(String::as_str)));
    names.sort_by_key(|name| {
        [PROXY, BACKEND, REDIS]
            .iter()
            .position(|own| own == name)
            .unwrap_or(3)
    });
    names
}

pub fn component(name: &str) -> &str {
    if name == REDIS { "Redis" } else { name }
}

/// Every figure is shown under these words.
pub fn load(workload: &WorkloadSettings) -> String {
    let connections = workload.connections;
    let delayed = (1..).zip(workload.rtt_ms).filter(|(_, rtt)| *rtt > 0.0);
    let delays: Vec<_> = delayed
        .map(|(hop, rtt)| format!("{rtt} ms on hop {hop}"))
        .collect();
    let mut text = match workload.rate {
        Some(1.0) => "at 1 request a second".into(),
        Some(rate) => format!("at {} requests a second", number(rate)),
        None if connections >= SATURATING_CONNECTIONS && delays.is_empty() => {
            format!("at saturation, on {connections} connections")
        }
        None => format!("in a closed loop on {}", count(connections, "connection")),
    };
    if workload.rate.is_some() && workload.name.ends_with(" connections") {
        text += &format!(" on {}", count(connections, "connection"));
    }
    if !delays.is_empty() {
        text += &format!(", with round trips of {}", delays.join(" and "));
    }
    text
}

pub fn workload(workload: &WorkloadSettings) -> String {
    format!("{}, {}", workload.traffic, load(workload))
}

/// The distinct versions, ciphers and key exchanges of a hop's sessions.
pub fn parameters(hop: &Hop) -> BTreeSet<String> {
    let all = || hop.sessions.iter().map(|session| &session.negotiated);
    // A resumed TLS 1.2 session has no key exchange of its own.
    let any_exchange = all().any(|tls| tls.key_exchange != "none");
    let shown = all().filter(|tls| tls.key_exchange != "none" || !any_exchange);
    shown
        .map(|tls| format!("TLS {} {} {}", tls.version, tls.cipher, tls.key_exchange))
        .collect()
}

pub fn stack(stack: &StackSettings) -> String {
    let mut parts = vec![
        stack.store.clone(),
        format!("{} keys", stack.key_type),
        format!("threads per server: {}", stack.threads),
    ];
    parts.extend(stack.client_certs.then(|| "client certificates".into()));
    if let Some(size) = &stack.cache_size {
        parts.push(format!("cache size: {size}"));
    }
    if let Some(count) = stack.warm_connections {
        parts.push(format!("warm connections: {count}"));
    }
    if let Some(copies) = stack.chain {
        parts.push(format!("copies of each proxy in a row: {copies}"));
    }
    parts.join(", ")
}

/// The machine, the stack and the rounds, a line each.
pub fn conditions(report: &Report) -> Vec<String> {
    let Report {
        hardware, settings, ..
    } = report;
    let mut lines = vec![format!(
        "everyhop {} on {} CPUs of {}, {}",
        report.everyhop, hardware.cpus, hardware.cpu, hardware.system
    )];
    if let Some(stack) = &settings.stack {
        lines.push(format!("Stack: {}", self::stack(stack)));
        let Affinity {
            load_generator,
            proxy,
            backend,
            redis,
        } = &stack.cpus;
        let servers = match settings.requests {
            Some(_) => "; your service is not pinned by bench".into(),
            None if redis.is_empty() => format!(", backend {backend:?}"),
            None => format!(", backend {backend:?}, Redis {redis:?}"),
        };
        lines.extend(
            (!proxy.is_empty()).then(|| {
                format!("CPUs: load generator {load_generator:?}, proxy {proxy:?}{servers}")
            }),
        );
    }
    let mut load = vec![match report
        .workloads
        .iter()
        .map(|workload| workload.trial_ms)
        .sum::<f64>()
    {
        _ if report.results.is_empty() => {
            format!(
                "steps of {} ms on {}",
                number(settings.trial_ms),
                count(settings.connections, "connection")
            )
        }
        total => format!(
            "{}, with {} ms a round for each candidate",
            count(settings.rounds, "round"),
            number(total)
        ),
    }];
    load.extend(
        (settings.streams > 1)
            .then(|| format!("HTTP/2 streams on each connection: {}", settings.streams)),
    );
    if report.results.is_empty() {
        let delayed = (1..).zip(settings.rtt_ms).filter(|(_, rtt)| *rtt > 0.0);
        load.extend(delayed.map(|(hop, rtt)| format!("{rtt} ms round trip on hop {hop}")));
    }
    lines.push(format!("Load: {}", load.join(", ")));
    lines.extend(
        settings
            .hop1_offer
            .iter()
            .map(|offer| format!("Hop 1: {offer} in every mode, as the service negotiated")),
    );
    lines.extend(
        settings
            .requests
            .iter()
            .map(|requests| format!("Requests: {requests}")),
    );
    for (label, source) in &settings.sources {
        // Format 1 saved each URL as it was typed.
        lines.push(format!("{label}: {}", redact::urls(source)));
    }
    lines
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn numbers_are_short_and_easy_to_compare() {
        let shown = [
            0.0, 0.0412, 0.5, 1.234, -12.34, 99.99, 123.4, 16.0, -1234567.8,
        ]
        .map(number);
        assert_eq!(
            shown,
            [
                "0",
                "0.041",
                "0.500",
                "1.23",
                "-12.3",
                "100",
                "123",
                "16",
                "-1,234,568"
            ]
        );
    }
}
