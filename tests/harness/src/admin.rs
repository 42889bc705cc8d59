//! Reading an admin endpoint.

use std::io::{Read, Write};
use std::net::SocketAddr;

use crate::stream::connect;

/// The status and body of a plain HTTP GET. It is cheap enough to poll, which curl is not.
#[track_caller]
pub fn http_get(addr: SocketAddr, path: &str) -> (u16, String) {
    let mut stream = connect(addr).unwrap();
    let request = format!("GET {path} HTTP/1.0\r\nHost: {addr}\r\n\r\n");
    stream.write_all(request.as_bytes()).unwrap();
    let mut response = String::new();
    stream.read_to_string(&mut response).unwrap();
    let (head, body) = response.split_once("\r\n\r\n").expect("an HTTP response");
    let status = head.split(' ').nth(1).unwrap().parse().unwrap();
    (status, body.to_owned())
}

/// One scrape, in Prometheus's text format.
pub struct Metrics(pub String);

impl Metrics {
    /// The sum of the series that match `name` or `name{label="value",…}`; 0 if there are none.
    pub fn sum(&self, selector: &str) -> f64 {
        self.values(selector).iter().sum()
    }

    /// The value of each series that matches.
    pub fn values(&self, selector: &str) -> Vec<f64> {
        let (name, wanted) = name_and_labels(selector);
        self.0
            .lines()
            .filter_map(|line| line.rsplit_once(' '))
            .filter(|(series, _)| {
                let (other, labels) = name_and_labels(series);
                other == name && wanted.iter().all(|label| labels.contains(label))
            })
            .map(|(_, value)| value.parse().unwrap())
            .collect()
    }

    /// The name of every metric family.
    pub fn names(&self) -> impl Iterator<Item = &str> {
        let types = self.0.lines().filter_map(|l| l.strip_prefix("# TYPE "));
        types.filter_map(|line| line.split(' ').next())
    }
}

fn name_and_labels(series: &str) -> (&str, Vec<&str>) {
    match series.split_once('{') {
        Some((name, labels)) => (name, labels.trim_end_matches('}').split(',').collect()),
        None => (series, Vec::new()),
    }
}
