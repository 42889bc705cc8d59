//! The choice of a content coding from `Accept-Encoding` (RFC 9110, section 12.5.3).

use hyper::HeaderMap;
use hyper::header::ACCEPT_ENCODING;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Coding {
    Zstd,
    Gzip,
}

/// The q-value that a client gives each coding, or `None` where it gives none.
#[derive(Clone, Copy, Default)]
pub struct AcceptEncoding {
    zstd: Option<f32>,
    gzip: Option<f32>,
    identity: Option<f32>,
}

impl Coding {
    pub fn name(self) -> &'static str {
        match self {
            Self::Zstd => "zstd",
            Self::Gzip => "gzip",
        }
    }
}

impl AcceptEncoding {
    pub fn parse(headers: &HeaderMap) -> Self {
        let mut accepted = Self::default();
        let mut any = None;
        let lines = headers.get_all(ACCEPT_ENCODING).into_iter();
        let lines = lines.filter_map(|line| line.to_str().ok());
        for item in lines.flat_map(|line| line.split(',')) {
            let (name, weight) = item.split_once(';').unwrap_or((item, "q=1"));
            let is = |coding: &str| name.trim().eq_ignore_ascii_case(coding);
            let slot = match () {
                () if is("zstd") => &mut accepted.zstd,
                () if is("gzip") || is("x-gzip") => &mut accepted.gzip,
                () if is("identity") => &mut accepted.identity,
                () if is("*") => &mut any,
                () => continue,
            };
            *slot = Some(q_value(weight).unwrap_or(0.0));
        }
        Self {
            // Clients that send `*` predate zstd.
            zstd: accepted.zstd,
            gzip: accepted.gzip.or(any),
            identity: accepted.identity.or(any),
        }
    }

    /// The codings that the client likes no less than none, best first. zstd wins a tie.
    pub fn codings(self) -> impl Iterator<Item = Coding> {
        let mut codings = [(Coding::Zstd, self.zstd), (Coding::Gzip, self.gzip)];
        if self.gzip > self.zstd {
            codings.reverse();
        }
        let is_wanted = move |q: Option<f32>| q > Some(0.0) && q >= self.identity;
        (codings.into_iter()).filter_map(move |(coding, q)| is_wanted(q).then_some(coding))
    }

    pub fn refuses_identity(self) -> bool {
        self.identity == Some(0.0)
    }
}

fn q_value(weight: &str) -> Option<f32> {
    let (name, value) = weight.split_once('=')?;
    let value = value.trim().parse().ok()?;
    (name.trim().eq_ignore_ascii_case("q") && (0.0..=1.0).contains(&value)).then_some(value)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn codings(lines: &[&str]) -> String {
        let lines = lines
            .iter()
            .map(|line| (ACCEPT_ENCODING, line.parse().unwrap()));
        let codings = AcceptEncoding::parse(&lines.collect()).codings();
        codings.map(Coding::name).collect::<Vec<_>>().join(" ")
    }

    #[test]
    fn q_values_order_and_exclude_the_codings() {
        for (lines, expected) in [
            (&[][..], ""),
            (&[""], ""),
            (&["br, deflate"], ""),
            (&["gzip, deflate, br, zstd"], "zstd gzip"),
            (&["GZip", "zstd ; Q=0.5"], "gzip zstd"),
            (&["x-gzip"], "gzip"),
            (&["zstd;q=0, gzip;q=0.001"], "gzip"),
            (&["*"], "gzip"),
            (&["*, gzip;q=0"], ""),
            (&["identity, gzip;q=0.9"], ""),
            (&["identity;q=0.5, gzip;q=0.5"], "gzip"),
            (&["gzip;q=2, zstd;q=NaN"], ""),
        ] {
            assert_eq!(codings(lines), expected, "{lines:?}");
        }
    }
}
