//! Sends the Prometheus metrics to StatsD as well, with labels as DogStatsD tags.

use std::collections::HashMap;
use std::net::{Ipv4Addr, Ipv6Addr, SocketAddr, UdpSocket};
use std::time::Duration;

use prometheus::proto::{Metric, MetricFamily, MetricType};

const INTERVAL: Duration = Duration::from_secs(1);
/// Fits one Ethernet frame.
const MAX_DATAGRAM: usize = 1432;

pub(crate) async fn run(server: SocketAddr) {
    let local: SocketAddr = if server.is_ipv4() {
        (Ipv4Addr::UNSPECIFIED, 0).into()
    } else {
        (Ipv6Addr::UNSPECIFIED, 0).into()
    };
    let socket = match UdpSocket::bind(local).and_then(|s| s.set_nonblocking(true).map(|()| s)) {
        Ok(socket) => socket,
        Err(error) => return tracing::error!("cannot open a socket for StatsD: {error}"),
    };
    let mut totals = HashMap::new();
    loop {
        for datagram in pack(lines(&super::metrics::gather(), &mut totals)) {
            let _ = socket.send_to(datagram.as_bytes(), server);
        }
        tokio::time::sleep(INTERVAL).await;
    }
}

/// Counters are sent as their increase over `totals`, and a histogram as its count and sum.
fn lines(families: &[MetricFamily], totals: &mut HashMap<String, f64>) -> Vec<String> {
    let previous = std::mem::take(totals);
    let mut lines = Vec::new();
    for family in families {
        for metric in family.get_metric() {
            let name = family.name();
            let tags = tags(metric);
            let histogram = metric.get_histogram();
            let counts = match family.get_field_type() {
                MetricType::COUNTER => vec![("", metric.get_counter().get_value())],
                MetricType::HISTOGRAM => {
                    vec![
                        ("_count", histogram.get_sample_count() as f64),
                        ("_sum", histogram.get_sample_sum()),
                    ]
                }
                _ => {
                    lines.push(format!("{name}:{}|g{tags}", metric.get_gauge().get_value()));
                    continue;
                }
            };
            for (suffix, total) in counts {
                let series = format!("{name}{suffix}{tags}");
                let increase = total - previous.get(&series).unwrap_or(&0.0);
                if increase > 0.0 {
                    lines.push(format!("{name}{suffix}:{increase}|c{tags}"));
                }
                totals.insert(series, total);
            }
        }
    }
    lines
}

fn tags(metric: &Metric) -> String {
    let is_syntax = |c: char| c.is_control() || c.is_whitespace() || "|,#@".contains(c);
    let tags = metric
        .get_label()
        .iter()
        .map(|l| format!("{}:{}", l.name(), l.value().replace(is_syntax, "_")));
    let tags = tags.collect::<Vec<_>>().join(",");
    if tags.is_empty() {
        tags
    } else {
        format!("|#{tags}")
    }
}

fn pack(lines: Vec<String>) -> Vec<String> {
    let mut datagrams: Vec<String> = Vec::new();
    for line in lines {
        match datagrams.last_mut() {
            Some(last) if last.len() + line.len() < MAX_DATAGRAM => last.extend(["\n", &line]),
            _ => datagrams.push(line),
        }
    }
    datagrams
}

#[cfg(test)]
mod tests {
    use prometheus::core::Collector;

    use super::*;

    #[test]
    fn a_counter_is_sent_as_its_increase_and_its_labels_stay_text() {
        let family =
            prometheus::IntCounterVec::new(prometheus::Opts::new("hits", "h"), &["who"]).unwrap();
        let hits = family.with_label_values(&["a|c\nx:1"]);
        let mut totals = HashMap::new();
        hits.inc_by(5);
        assert_eq!(
            lines(&family.collect(), &mut totals),
            ["hits:5|c|#who:a_c_x:1"]
        );
        assert!(lines(&family.collect(), &mut totals).is_empty());
        hits.inc();
        assert_eq!(
            lines(&family.collect(), &mut totals),
            ["hits:1|c|#who:a_c_x:1"]
        );
    }
}
