//! Parsers for the values that the flags take.

use std::time::Duration;

use clap::builder::RangedU64ValueParser;
use service::units;

const MAX_DURATION: Duration = Duration::from_secs(24 * 3600);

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
    let rate = text.parse().ok().filter(|rate| (0.1..=1e7).contains(rate));
    rate.ok_or_else(|| "write a plain number of requests a second, from 0.1 to 10000000".into())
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

/// A bare URL is labelled with its host.
pub fn labelled_url(text: &str) -> Result<Labelled, String> {
    match text.trim().split_once("://") {
        Some((scheme, rest)) if !scheme.contains('=') => {
            let host = rest.split(['/', '?']).next().unwrap_or(rest);
            Ok(Labelled {
                label: certs::printable(host.rsplit('@').next().unwrap_or(host)),
                value: text.trim().into(),
            })
        }
        _ => labelled(text),
    }
}
