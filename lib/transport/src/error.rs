//! TLS errors and alerts, as far as the servers act on them. `certs::explain_io` words the errors.

use std::io;

use rustls::{AlertDescription, Error};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum TlsError {
    /// The peer's certificate did not verify.
    InvalidCertificate,
    /// The peer speaks none of the application protocols that it was offered.
    NoApplicationProtocol,
    /// A TLS 1.2 session, which cannot renew its keys, has sent all the records that it may.
    RecordLimit,
    Other,
}

/// The fatal alerts that answer a ClientHello when no handshake will follow.
#[derive(Clone, Copy, Debug)]
pub enum Alert {
    InternalError = 80,
    UnrecognizedName = 112,
    NoApplicationProtocol = 120,
}

impl TlsError {
    /// `None` if the error is the socket's.
    pub fn of(error: &io::Error) -> Option<Self> {
        Some(match error.get_ref()?.downcast_ref()? {
            Error::InvalidCertificate(_) => Self::InvalidCertificate,
            Error::AlertReceived(AlertDescription::NoApplicationProtocol) => {
                Self::NoApplicationProtocol
            }
            Error::EncryptError => Self::RecordLimit,
            _ => Self::Other,
        })
    }
}

impl Alert {
    /// An unencrypted TLS record.
    pub fn record(self) -> [u8; 7] {
        const ALERT: u8 = 21;
        const FATAL: u8 = 2;
        [ALERT, 3, 3, 0, 2, FATAL, self as u8]
    }
}
