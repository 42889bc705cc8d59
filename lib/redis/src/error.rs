//! What Redis's error replies mean. The backend and ingest each decide what to do about them.

use crate::address::Address;

/// Passing faults that have no code of their own: Redis's, then Envoy's, then twemproxy's.
const OUTAGES: [&str; 7] = [
    "max number of clients",
    "upstream ",
    "no upstream host",
    "Connection refused",
    "Connection reset",
    "Connection timed out",
    "Broken pipe",
];

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum ErrorKind {
    /// The key's slot belongs to this other node.
    Moved(Address),
    /// The slot is migrating, and the key is on this other node. Send `ASKING` there first.
    Ask(Address),
    /// The slot is migrating, and the command's keys are not all on one node.
    TryAgain,
    WrongType,
    /// The connection has not logged in, or the password is wrong.
    Unauthenticated,
    /// The ACL does not allow the command.
    CommandDenied,
    /// The ACL does not allow the key.
    KeyDenied,
    /// Redis refuses writes until it has more memory or disk.
    OutOfSpace,
    /// The node cannot serve the command now, but it or its successor soon may.
    Unavailable,
    /// A plain `ERR`, such as an unknown command.
    Generic,
    Unknown,
}

impl ErrorKind {
    /// Classifies an error that `node` sent, such as `MOVED 3999 10.0.0.7:6381`.
    pub fn of(error: &str, node: &Address) -> Self {
        let (code, detail) = error.split_once(' ').unwrap_or((error, ""));
        match code {
            "MOVED" => redirect_target(detail, node).map_or(Self::Unknown, Self::Moved),
            "ASK" => redirect_target(detail, node).map_or(Self::Unknown, Self::Ask),
            "TRYAGAIN" => Self::TryAgain,
            "WRONGTYPE" => Self::WrongType,
            "NOAUTH" | "WRONGPASS" => Self::Unauthenticated,
            "OOM" | "MISCONF" => Self::OutOfSpace,
            // EXECABORT quotes the NOPERM that caused it.
            _ if error.contains("NOPERM") && detail.contains("to run") => Self::CommandDenied,
            _ if error.contains("NOPERM") => Self::KeyDenied,
            "LOADING" | "BUSY" | "READONLY" | "MASTERDOWN" | "NOREPLICAS" | "CLUSTERDOWN"
            | "EXECABORT" => Self::Unavailable,
            _ if OUTAGES
                .iter()
                .any(|words| error.trim_start_matches("ERR ").starts_with(words)) =>
            {
                Self::Unavailable
            }
            "ERR" => Self::Generic,
            _ => Self::Unknown,
        }
    }

    /// Whether the same command would fail again, with any key and at any time.
    pub fn rejects_command(&self) -> bool {
        matches!(self, Self::CommandDenied | Self::Generic)
    }
}

fn redirect_target(detail: &str, node: &Address) -> Option<Address> {
    let (host, port) = detail.rsplit(' ').next()?.rsplit_once(':')?;
    Some(node.announced(host, port.parse().ok()?))
}

#[cfg(test)]
mod tests {
    use super::ErrorKind::*;
    use super::*;

    fn tcp(host: &str, port: u16) -> Address {
        let host = host.to_owned();
        Address::Tcp { host, port }
    }

    #[test]
    fn a_redirect_without_a_host_means_the_same_host() {
        let kind = |error| ErrorKind::of(error, &tcp("cache", 1));
        assert_eq!(kind("MOVED 12 :7001"), Moved(tcp("cache", 7001)));
        assert_eq!(kind("ASK 12 ::1:7001"), Ask(tcp("::1", 7001)));
        assert_eq!(kind("MOVED 12"), Unknown);
    }

    #[test]
    fn errors_that_share_a_code_are_told_apart() {
        for (error, kind) in [
            (
                "NOPERM no permissions to run the 'ping' command",
                CommandDenied,
            ),
            ("NOPERM No permissions to access a key", KeyDenied),
            (
                "EXECABORT Discarded because of: NOPERM not to run 'exec'",
                CommandDenied,
            ),
            (
                "EXECABORT Discarded because of previous errors.",
                Unavailable,
            ),
            ("ERR max number of clients reached", Unavailable),
            ("upstream failure", Unavailable),
            ("ERR Connection timed out", Unavailable),
            ("ERR unknown command 'HELLO'", Generic),
        ] {
            assert_eq!(ErrorKind::of(error, &tcp("cache", 1)), kind, "{error}");
        }
    }
}
