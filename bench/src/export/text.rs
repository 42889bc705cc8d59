//! The numbers and sentences that all views share.

use std::collections::BTreeSet;

use crate::report::{Affinity, Hop, Report};

/// Three significant digits, or a whole number with thousands separators.
pub fn number(value: f64) -> String {
    let size = value.abs();
    if size < 99.95 && value.fract() != 0.0 {
        let decimals = (2.0 - size.log10().floor()).clamp(1.0, 3.0) as usize;
        return format!("{value:.decimals$}");
    }
    let sign = if value < 0.0 { "-" } else { "" };
    format!("{sign}{}", indicatif::HumanCount(size.round() as u64))
}

/// The distinct versions, ciphers and key exchanges of a hop's sessions.
pub fn parameters(hop: &Hop) -> BTreeSet<String> {
    let all = || hop.sessions.iter().map(|session| &session.negotiated);
    // A resumed TLS 1.2 session has no key exchange of its own.
    let any_exchange = all().any(|tls| tls.group != "none");
    let shown = all().filter(|tls| tls.group != "none" || !any_exchange);
    shown
        .map(|tls| format!("TLS {} {} {}", tls.version, tls.cipher, tls.group))
        .collect()
}

/// The machine, the stack and the load, a line each.
pub fn conditions(report: &Report) -> Vec<String> {
    let Report {
        hardware, settings, ..
    } = report;
    let mut lines = vec![format!(
        "everyhop {} on {} CPUs of {}, {}",
        report.everyhop, hardware.cpus, hardware.cpu, hardware.system
    )];
    if let Some(stack) = &settings.stack {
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
        lines.push(format!("Stack: {}", parts.join(", ")));
        let Affinity {
            load_generator,
            proxy,
            backend,
            redis,
        } = &stack.cpus;
        lines.extend((!proxy.is_empty()).then(|| format!("CPUs: load generator {load_generator:?}, proxy {proxy:?}, backend {backend:?}, Redis {redis:?}")));
    }
    let mut load = vec![format!("connections: {}", settings.connections)];
    load.extend(
        (settings.streams > 1).then(|| format!("HTTP/2 streams on each: {}", settings.streams)),
    );
    let length = number(settings.trial_ms);
    if report.capacities.is_empty() {
        load.push(settings.rate.map_or("closed loop".into(), |rate| {
            format!("open loop at {} requests a second", number(rate))
        }));
        load.push(format!("rounds: {} of {length} ms", settings.rounds));
    } else {
        load.push(format!("open loop in steps of {length} ms"));
    }
    let delayed = (1..).zip(settings.rtt_ms).filter(|(_, rtt)| *rtt > 0.0);
    load.extend(delayed.map(|(hop, rtt)| format!("{} ms round trip on hop {hop}", number(rtt))));
    lines.push(format!("Load: {}", load.join(", ")));
    for (label, source) in &settings.sources {
        lines.push(format!("{label}: {source}"));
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
