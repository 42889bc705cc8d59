//! Finds which clients a server admits.

use std::sync::Arc;

use certs::Identity;
use futures_util::future::{OptionFuture, join_all};
use rustls::sign::CertifiedKey;
use tokio::io::AsyncWriteExt;
use tokio::time::timeout;
use tokio_rustls::TlsConnector;

use super::handshake::{Handshake, Recorder, alert};
use super::request::{Answer, Speaker};
use super::server::Server;
use crate::starttls::mysql::Security;
use crate::untrusted_cert;

/// How the server answered each kind of client, inside TLS.
#[derive(Debug)]
pub struct Clients {
    pub anonymous: Answer,
    /// One with a self-signed certificate. Absent if the server asks for no certificate.
    pub untrusted: Option<Answer>,
    /// One for each identity that was given, if the server asks.
    pub given: Vec<Answer>,
}

impl Server {
    pub(super) async fn clients(&self, handshake: &Handshake, identities: &[Identity]) -> Clients {
        let untrusted = async {
            match untrusted_cert::self_signed(Vec::new()) {
                Ok(identity) => self.admission(Some(identity)).await,
                Err(_) => Answer::Silent,
            }
        };
        let is_asked = handshake.asked_for_certificate;
        let given = identities.iter().filter(|_| is_asked);
        let given = join_all(given.map(|identity| self.admission(Some(identity.certified()))));
        let untrusted = OptionFuture::from(is_asked.then_some(untrusted));
        let (anonymous, untrusted, given) = tokio::join!(self.admission(None), untrusted, given);
        Clients {
            anonymous,
            untrusted,
            given,
        }
    }

    /// A TLS 1.3 handshake ends for the client before the server has verified it, and some servers
    /// decide later still. So only the answer to a request shows that a client was admitted.
    async fn admission(&self, identity: Option<Arc<CertifiedKey>>) -> Answer {
        let recorder = Recorder::new(identity);
        let exchange = timeout(self.timeout, async {
            let config = recorder.config(self.alpn_for_requests())?;
            let mut tls = TlsConnector::from(config)
                .connect(self.name.clone(), self.dial().await?)
                .await?;
            let answer = self.request(&mut tls, Security::Tls).await?;
            let _ = tls.shutdown().await;
            Ok(answer)
        });
        match exchange.await {
            Ok(Ok(answer)) => answer,
            Ok(Err(error)) if recorder.has_verified_signature() && alert(&error).is_some() => {
                Answer::Alert
            }
            Ok(Err(error))
                if recorder.has_verified_signature()
                    && error.kind() != std::io::ErrorKind::InvalidData =>
            {
                Answer::Closed
            }
            _ => Answer::Silent,
        }
    }
}

impl Clients {
    pub fn all(&self) -> impl Iterator<Item = &Answer> {
        [&self.anonymous]
            .into_iter()
            .chain(&self.untrusted)
            .chain(&self.given)
    }

    /// What the server turned out to be, if it served any client.
    pub fn speaker(&self) -> Option<Speaker> {
        self.all().find_map(|answer| match answer {
            Answer::Served(speaker) => Some(*speaker),
            Answer::Redirected(_) | Answer::RedirectedElsewhere(_) => Some(Speaker::Http),
            _ => None,
        })
    }
}

impl Answer {
    /// Inside TLS: whether the client was let in.
    pub fn is_admitted(&self) -> bool {
        matches!(
            self,
            Self::Served(_) | Self::Redirected(_) | Self::RedirectedElsewhere(_)
        )
    }

    /// Whether the server read the request, and said something of its own.
    pub fn is_reply(&self) -> bool {
        !matches!(self, Self::Alert | Self::Closed | Self::Silent)
    }
}
