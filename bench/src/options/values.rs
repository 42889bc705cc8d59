//! Parsers for the values that the flags take.

use std::str::FromStr;
use std::time::Duration;

use clap::builder::RangedU64ValueParser;
use service::units;

use crate::delay::RoundTrips;

pub const MAX_CONCURRENCY: usize = 100_000;
const MAX_DURATION: Duration = Duration::from_secs(24 * 3600);
const MAX_ROUND_TRIP: Duration = Duration::from_millis(500);
const MAX_SWEEP_POINTS: usize = 20;
const HOPS: [&str; 3] = ["hop1", "hop2", "hop3"];

#[derive(Clone, Debug)]
pub struct Labelled {
    /// Free of control characters.
    pub label: String,
    pub value: String,
}

pub fn count(max: usize) -> RangedU64ValueParser<usize> {
    (1..=max as u64).into()
}

pub fn rate(text: &str) -> Result<f64, String> {
    let rate = text
        .trim()
        .parse()
        .ok()
        .filter(|rate| (0.1..=1e7).contains(rate));
    rate.ok_or_else(|| "write a plain number of requests a second, from 0.1 to 10000000".into())
}

/// `5%` is 0.05. The sign is required, since 0.5 could mean either.
pub fn percentage(text: &str) -> Result<f64, String> {
    let text = text.trim();
    let digits = text.strip_suffix('%').or((text == "0").then_some(text));
    let percent = digits.and_then(|digits| digits.trim().parse::<f64>().ok());
    let percent = percent.filter(|percent| (0.0..=1e6).contains(percent));
    Ok(percent.ok_or("write a percentage with its sign, such as 5%")? / 100.0)
}

pub fn share(text: &str) -> Result<f64, String> {
    Some(percentage(text)?)
        .filter(|share| *share <= 1.0)
        .ok_or("it must be from 0% to 100%".into())
}

pub fn price(text: &str) -> Result<f64, String> {
    let price = text
        .trim()
        .parse()
        .ok()
        .filter(|price| (1e-6..=1e6).contains(price));
    price.ok_or_else(|| {
        "write the price of one core for an hour as a plain number, such as 0.04".into()
    })
}

pub fn duration(text: &str) -> Result<Duration, String> {
    let duration = units::duration(text)?;
    let allowed = (Duration::from_millis(1)..=MAX_DURATION).contains(&duration);
    allowed
        .then_some(duration)
        .ok_or_else(|| "it must be from 1ms to 24h".into())
}

pub fn size(text: &str) -> Result<String, String> {
    units::size(text).map(|_| text.into())
}

pub fn method(text: &str) -> Result<http::Method, String> {
    match text.trim().to_uppercase().parse() {
        Ok(http::Method::CONNECT) => {
            Err("CONNECT opens a tunnel, and has no answer to time".into())
        }
        Ok(method) => Ok(method),
        Err(_) => Err("write a method such as GET or POST".into()),
    }
}

pub fn labelled(text: &str) -> Result<Labelled, String> {
    let parts = text
        .split_once('=')
        .map(|(label, value)| (label.trim(), value.trim()));
    match parts {
        Some((label, value)) if !label.is_empty() && !value.is_empty() => Ok(Labelled {
            label: certs::printable(label),
            value: value.into(),
        }),
        _ => Err("write a label of your choice, then = and the value".into()),
    }
}

/// A bare URL is labelled with its host. This never fails, because clap would print the URL with
/// any credentials in it.
pub fn labelled_url(text: &str) -> Result<Labelled, String> {
    let text = text.trim();
    let before_equals = text.split('=').next().unwrap_or_default();
    match labelled(text) {
        Ok(named) if !before_equals.contains("://") && !before_equals.contains('?') => Ok(named),
        _ => {
            let url = url::Url::parse(text).ok().filter(url::Url::has_host);
            let host =
                url.map(|url| url[url::Position::BeforeHost..url::Position::AfterPort].to_owned());
            Ok(Labelled {
                label: host.unwrap_or("URL".into()),
                value: text.into(),
            })
        }
    }
}

pub fn labelled_pid(text: &str) -> Result<(String, u32), String> {
    let Labelled { label, value } = labelled(text)?;
    let pid = value
        .parse()
        .ok()
        .filter(|pid| (1..=i32::MAX as u32).contains(pid));
    Ok((
        label,
        pid.ok_or("write one process id after the =; its descendants are metered with it")?,
    ))
}

/// The round trips of `--rtt`.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Delays {
    /// For each hop that is not named.
    pub others: Option<Duration>,
    pub named: [Option<Duration>; 3],
}

impl Delays {
    /// For a path that has only the first `hops`.
    pub fn round_trips(&self, hops: usize) -> RoundTrips {
        let mut round_trips = self
            .named
            .map(|named| named.or(self.others).unwrap_or_default());
        round_trips[hops..].fill(Duration::ZERO);
        round_trips
    }

    fn slot(&mut self, hop: &str) -> Result<&mut Option<Duration>, String> {
        match HOPS.iter().position(|name| name.eq_ignore_ascii_case(hop)) {
            Some(index) => Ok(&mut self.named[index]),
            None if hop.is_empty() => Ok(&mut self.others),
            None => Err(format!(
                "{hop:?} is not a hop; write hop1, hop2 or hop3, as in hop2=10ms"
            )),
        }
    }
}

impl FromStr for Delays {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let mut delays = Self::default();
        for part in text.split(',') {
            let (hop, time) = part.split_once('=').unwrap_or(("", part));
            if delays
                .slot(hop.trim())?
                .replace(round_trip(time)?)
                .is_some()
            {
                return Err("that is two round trips for one hop. To run each, write --sweep rtt=1ms,10ms; to give hops their own, --rtt hop1=1ms,hop2=10ms".into());
            }
        }
        Ok(delays)
    }
}

fn round_trip(text: &str) -> Result<Duration, String> {
    let time = Some(units::duration(text.trim())?).filter(|time| *time <= MAX_ROUND_TRIP);
    time.ok_or_else(|| format!("the longest round trip is {MAX_ROUND_TRIP:?}"))
}

/// The setting that `--sweep` varies, and its values in rising order.
#[derive(Clone, Debug, PartialEq)]
pub enum Sweep {
    Rate(Vec<f64>),
    Connections(Vec<usize>),
    /// Of the hop with this index, or of every hop.
    RoundTrip(Option<usize>, Vec<Duration>),
}

impl FromStr for Sweep {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let (setting, list) = text.split_once('=').unwrap_or_default();
        let setting = setting.trim().to_lowercase();
        let connections = |text: &str| {
            let count = text
                .trim()
                .parse()
                .ok()
                .filter(|count| (1..=MAX_CONCURRENCY).contains(count));
            count.ok_or_else(|| format!("write numbers of connections from 1 to {MAX_CONCURRENCY}"))
        };
        match (setting.as_str(), HOPS.iter().position(|hop| *hop == setting)) {
            ("rate", _) => points(list, rate).map(Self::Rate),
            ("connections", _) => points(list, connections).map(Self::Connections),
            ("rtt", hop) | (_, hop @ Some(_)) => Ok(Self::RoundTrip(hop, points(list, round_trip)?)),
            _ => Err("write rate, connections, rtt, hop1, hop2 or hop3, then = and its values, as in rate=500,2000".into()),
        }
    }
}

fn points<T: PartialOrd>(
    list: &str,
    parse: impl Fn(&str) -> Result<T, String>,
) -> Result<Vec<T>, String> {
    let mut values = list.split(',').map(parse).collect::<Result<Vec<T>, _>>()?;
    values.sort_by(|a, b| a.partial_cmp(b).unwrap_or(std::cmp::Ordering::Equal));
    if values.windows(2).any(|pair| pair[0] == pair[1]) {
        return Err("a value is there twice".into());
    }
    if !(2..=MAX_SWEEP_POINTS).contains(&values.len()) {
        return Err(format!("a sweep has from 2 to {MAX_SWEEP_POINTS} values"));
    }
    Ok(values)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn milliseconds(text: &str) -> Result<[u128; 3], String> {
        Ok(text
            .parse::<Delays>()?
            .round_trips(3)
            .map(|hop| hop.as_millis()))
    }

    #[test]
    fn a_round_trip_is_for_every_hop_or_for_the_named_ones() {
        assert_eq!(milliseconds("10ms"), Ok([10, 10, 10]));
        assert_eq!(milliseconds("hop2=10ms"), Ok([0, 10, 0]));
        assert_eq!(milliseconds("1ms, hop1=30ms"), Ok([30, 1, 1]));
        assert_eq!(milliseconds("hop1=30ms,1ms"), Ok([30, 1, 1]));
        for (text, cause) in [
            ("hop4=1ms", "hop4"),
            ("10s", "longest"),
            ("1ms,10ms", "--sweep"),
            ("hop1=1ms,hop1=2ms", "--sweep"),
        ] {
            assert!(milliseconds(text).unwrap_err().contains(cause), "{text}");
        }
    }

    #[test]
    fn a_share_needs_its_sign() {
        assert_eq!(
            ["5%", " 0.5 % ", "0", "100%"].map(share),
            [0.05, 0.005, 0.0, 1.0].map(Ok)
        );
        assert!(
            ["5", "0.05", "101%", "-1%", "NaN%"]
                .iter()
                .all(|text| share(text).is_err())
        );
    }

    #[test]
    fn a_sweep_is_sorted_and_has_no_value_twice() {
        assert_eq!(
            "rate=2000, 500".parse(),
            Ok(Sweep::Rate(vec![500.0, 2000.0]))
        );
        let times = vec![Duration::ZERO, Duration::from_millis(5)];
        assert_eq!("hop2=0,5ms".parse(), Ok(Sweep::RoundTrip(Some(1), times)));
        for text in [
            "rate=5",
            "rate=1,000,2,000",
            "rate=5,5",
            "threads=1,2",
            "500,2000",
            "rtt=1,2",
        ] {
            assert!(text.parse::<Sweep>().is_err(), "{text}");
        }
    }

    #[test]
    fn no_credential_becomes_a_label() {
        for text in [
            "https://me:secret@a.test/?k=secret",
            "a.test/?secret&k=v",
            "https://secret:a/b@c",
            "me:secret@a.test",
        ] {
            assert!(
                !labelled_url(text).unwrap().label.contains("secret"),
                "{text}"
            );
        }
    }
}
