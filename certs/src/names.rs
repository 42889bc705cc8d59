//! The names by which rules know a verified peer.

use x509_parser::prelude::{FromDer, GeneralName, X509Certificate};

/// The text is the peer's own: escape it wherever it is shown.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum PeerName {
    /// In lower case.
    Dns(String),
    Uri(String),
    Common(String),
}

impl PeerName {
    /// Each DNS and URI name of a certificate, or its common name if it has none.
    pub fn all_of(der: &[u8]) -> Vec<Self> {
        let Ok((_, certificate)) = X509Certificate::from_der(der) else {
            return Vec::new();
        };
        // A damaged extension must not pass for an absent one.
        let Ok(extension) = certificate.subject_alternative_name() else {
            return Vec::new();
        };
        let alternatives = extension.iter().flat_map(|it| &it.value.general_names);
        let mut names: Vec<Self> = alternatives
            .filter_map(|name| match *name {
                GeneralName::DNSName(text) => Some(Self::Dns(text.to_ascii_lowercase())),
                GeneralName::URI(text) => Some(Self::Uri(text.to_owned())),
                _ => None,
            })
            .collect();
        if names.is_empty() {
            let common_name = certificate.subject().iter_common_name().next();
            let text = common_name.and_then(|name| name.as_str().ok());
            names.extend(text.map(|text| Self::Common(text.to_owned())));
        }
        names
    }

    pub fn as_str(&self) -> &str {
        let (Self::Dns(text) | Self::Uri(text) | Self::Common(text)) = self;
        text
    }
}
