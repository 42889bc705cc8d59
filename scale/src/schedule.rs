//! Times at which the minimum is raised, such as a sale.

use std::str::FromStr;

use time::format_description::well_known::Iso8601;
use time::{OffsetDateTime, PrimitiveDateTime};

/// `START/END=COPIES`, where END is a time or a duration.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Window {
    pub start: OffsetDateTime,
    pub end: OffsetDateTime,
    pub copies: u32,
}

/// The highest minimum among the windows that are open at `now`.
pub fn minimum(windows: &[Window], now: OffsetDateTime) -> Option<u32> {
    windows
        .iter()
        .filter(|window| (window.start..window.end).contains(&now))
        .map(|window| window.copies)
        .max()
}

impl FromStr for Window {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        const SYNTAX: &str = "write START/END=COPIES, as in 2027-11-26T08:45-05:00/4h=12";
        let (times, copies) = text.rsplit_once('=').ok_or(SYNTAX)?;
        let (start, end) = times.split_once('/').ok_or(SYNTAX)?;
        let copies = copies
            .trim()
            .parse()
            .map_err(|_| format!("{copies:?} is not a number of copies; {SYNTAX}"))?;
        let start = parse_time(start)?;
        let end = match humantime::parse_duration(end.trim()) {
            Ok(length) => time::Duration::try_from(length)
                .ok()
                .and_then(|length| start.checked_add(length))
                .ok_or_else(|| format!("{end:?} is too long"))?,
            Err(_) => parse_time(end)?,
        };
        if end <= start {
            return Err("the window must end after it starts".into());
        }
        Ok(Self { start, end, copies })
    }
}

fn parse_time(text: &str) -> Result<OffsetDateTime, String> {
    let iso = text.trim().replacen(' ', "T", 1);
    OffsetDateTime::parse(&iso, &Iso8601::PARSING).map_err(|_| {
        if PrimitiveDateTime::parse(&iso, &Iso8601::PARSING).is_ok() {
            format!("{text:?} names no time zone; add Z for UTC, or an offset such as -05:00")
        } else {
            format!("{text:?} is not a time such as 2027-11-26T08:45-05:00")
        }
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_window_can_be_written_in_several_ways() {
        let window: Window = "2027-11-26T13:45:00Z/2027-11-26T17:45:00Z=12"
            .parse()
            .unwrap();
        for text in [
            "2027-11-26T08:45-05:00/4h=12",
            "2027-11-26 13:45Z / 240m = 12",
        ] {
            assert_eq!(text.parse(), Ok(window.clone()), "{text}");
        }
    }

    #[test]
    fn the_highest_open_window_wins() {
        let windows =
            ["2027-11-26T08:00Z/4h=5", "2027-11-26T09:00Z/1h=9"].map(|text| text.parse().unwrap());
        let at = |time| {
            minimum(
                &windows,
                parse_time(&format!("2027-11-26T{time}Z")).unwrap(),
            )
        };
        assert_eq!(
            ["07:59", "08:00", "09:30", "10:00", "12:00"].map(at),
            [None, Some(5), Some(9), Some(5), None]
        );
    }

    #[test]
    fn a_bad_window_names_its_fault() {
        for (text, fault) in [
            ("tomorrow", "START/END=COPIES"),
            ("2027-11-26T08:45/4h=12", "no time zone"),
            ("2027-11-31T08:45Z/4h=12", "not a time"),
            ("2027-11-26T08:45Z/4h=many", "not a number"),
            ("2027-11-26T08:45Z/2027-11-25T08:45Z=3", "end after"),
            ("2027-11-26T08:45Z/99999years=3", "too long"),
        ] {
            let error = text.parse::<Window>().unwrap_err();
            assert!(error.contains(fault), "{text}: {error}");
        }
    }
}
