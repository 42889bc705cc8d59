//! Session tickets: the keys that seal them, and the scope that each ticket is bound to.

use std::fmt;
use std::path::Path;
use std::sync::{Arc, OnceLock};

use anyhow::{Result, anyhow, ensure};
use aws_lc_rs::aead::{AES_256_GCM, Aad, LessSafeKey, Nonce, UnboundKey};
use aws_lc_rs::{digest, hmac, rand};
use rustls::crypto::aws_lc_rs::Ticketer;
use rustls::server::ProducesTickets;

use crate::files::Files;
use crate::summary::now;
use crate::verifier::Verifier;

const MAX_KEYS: usize = 8;
/// Instances of different releases may share keys, and must not misread each other's tickets.
const LAYOUT: &[u8] = b"scope, expiry, session";
const SALT_BYTES: usize = 16;
const SHARED_LIFETIME_SECONDS: u32 = 6 * 60 * 60;

/// The source of ticket keys for a process.
#[derive(Clone, Debug)]
pub struct Tickets(Arc<dyn ProducesTickets>);

impl Tickets {
    /// Random keys that never leave this process, and are replaced every six hours.
    pub fn local() -> Result<Self> {
        static LOCAL: OnceLock<Result<Arc<dyn ProducesTickets>, rustls::Error>> = OnceLock::new();
        Ok(Self(LOCAL.get_or_init(Ticketer::new).clone()?))
    }

    /// Keys that several instances share: one to a line. The first seals and all of them open.
    pub fn shared(files: &mut Files, path: &Path) -> Result<Self> {
        let bytes = files.read(path)?;
        let file = path.display();
        let mut keys = Vec::new();
        let text = String::from_utf8_lossy(&bytes);
        for (number, line) in (1..).zip(text.trim_start_matches('\u{feff}').lines().map(str::trim))
        {
            if line.is_empty() || line.starts_with('#') {
                continue;
            }
            let mut key = [0; 32];
            hex::decode_to_slice(line, &mut key).map_err(|_| {
                anyhow!(
                    "line {number} of {file} is not a ticket key of 64 hexadecimal digits; \
                     make one with `openssl rand -hex 32`"
                )
            })?;
            keys.push(hmac::Key::new(hmac::HMAC_SHA256, &key));
        }
        ensure!(
            (1..=MAX_KEYS).contains(&keys.len()),
            "{file} holds {} ticket keys; it needs 1 to {MAX_KEYS}, each from `openssl rand -hex 32`",
            keys.len()
        );
        Ok(Self(Arc::new(Shared(keys))))
    }

    /// Tickets that resume only under the same `name` and the same rules for client certificates.
    /// Resumption skips chain and CRL checks, so a change of trust voids them, and so does the
    /// expiry of anything that the client was verified with. `client` is one handshake's verifier.
    pub fn scoped(&self, name: &str, client: Option<Arc<Verifier>>) -> Arc<dyn ProducesTickets> {
        let trust = client.as_ref().map_or(&[0; 32], |it| it.trust().digest());
        let scope = digest::digest(&digest::SHA256, &[LAYOUT, trust, name.as_bytes()].concat());
        Arc::new(Scoped {
            keys: self.0.clone(),
            scope,
            client,
        })
    }
}

#[derive(Debug)]
struct Scoped {
    keys: Arc<dyn ProducesTickets>,
    scope: digest::Digest,
    client: Option<Arc<Verifier>>,
}

impl ProducesTickets for Scoped {
    fn enabled(&self) -> bool {
        true
    }

    fn lifetime(&self) -> u32 {
        self.keys.lifetime()
    }

    fn encrypt(&self, session: &[u8]) -> Option<Vec<u8>> {
        let valid_until = self.client.as_ref().map_or(i64::MAX, |it| it.valid_until());
        let plaintext = [self.scope.as_ref(), &valid_until.to_be_bytes(), session].concat();
        self.keys.encrypt(&plaintext)
    }

    fn decrypt(&self, ticket: &[u8]) -> Option<Vec<u8>> {
        let plaintext = self.keys.decrypt(ticket)?;
        let in_scope = plaintext.strip_prefix(self.scope.as_ref())?;
        let (valid_until, session) = in_scope.split_first_chunk()?;
        let valid_until = Some(i64::from_be_bytes(*valid_until)).filter(|until| *until > now())?;
        // The ticket that replaces this one must expire with it.
        self.client.iter().for_each(|it| it.expire_by(valid_until));
        Some(session.to_vec())
    }
}

/// A ticket is a random salt, then the time of issue and the session under a key derived from that
/// salt. No key seals twice, so any number of instances can share the file without a nonce clash.
struct Shared(Vec<hmac::Key>);

impl Shared {
    fn cipher(key: &hmac::Key, salt: &[u8]) -> Option<(LessSafeKey, Nonce)> {
        let derived = UnboundKey::new(&AES_256_GCM, hmac::sign(key, salt).as_ref()).ok()?;
        Some((
            LessSafeKey::new(derived),
            Nonce::assume_unique_for_key([0; 12]),
        ))
    }
}

impl ProducesTickets for Shared {
    fn enabled(&self) -> bool {
        true
    }

    fn lifetime(&self) -> u32 {
        SHARED_LIFETIME_SECONDS
    }

    fn encrypt(&self, session: &[u8]) -> Option<Vec<u8>> {
        let mut salt = [0; SALT_BYTES];
        rand::fill(&mut salt).ok()?;
        let (key, nonce) = Self::cipher(self.0.first()?, &salt)?;
        let mut sealed = [&now().to_be_bytes(), session].concat();
        key.seal_in_place_append_tag(nonce, Aad::empty(), &mut sealed)
            .ok()?;
        Some([&salt, sealed.as_slice()].concat())
    }

    fn decrypt(&self, ticket: &[u8]) -> Option<Vec<u8>> {
        let (salt, sealed) = ticket.split_at_checked(SALT_BYTES)?;
        self.0.iter().find_map(|key| {
            let (key, nonce) = Self::cipher(key, salt)?;
            let mut sealed = sealed.to_vec();
            let opened = key.open_in_place(nonce, Aad::empty(), &mut sealed).ok()?;
            let (issued, session) = opened.split_first_chunk()?;
            let age = now() - i64::from_be_bytes(*issued);
            (age <= i64::from(SHARED_LIFETIME_SECONDS)).then(|| session.to_vec())
        })
    }
}

impl fmt::Debug for Shared {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        write!(f, "{} shared ticket keys", self.0.len())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn keys(bytes: &[u8]) -> Tickets {
        let key = |byte: &u8| hmac::Key::new(hmac::HMAC_SHA256, &[*byte; 32]);
        Tickets(Arc::new(Shared(bytes.iter().map(key).collect())))
    }

    #[test]
    fn a_ticket_opens_while_its_key_is_listed() {
        let ticket = keys(&[1]).scoped("api", None).encrypt(b"session").unwrap();
        assert_eq!(
            keys(&[2, 1]).scoped("api", None).decrypt(&ticket).unwrap(),
            b"session"
        );
        assert_eq!(keys(&[3, 2]).scoped("api", None).decrypt(&ticket), None);
    }

    #[test]
    fn a_ticket_stays_in_its_scope() {
        for tickets in [keys(&[1]), Tickets::local().unwrap()] {
            let ticket = tickets.scoped("public", None).encrypt(b"session").unwrap();
            assert_eq!(tickets.scoped("private", None).decrypt(&ticket), None);
        }
    }

    #[test]
    fn a_changed_or_shortened_ticket_is_refused() {
        let tickets = keys(&[1]).scoped("api", None);
        let ticket = tickets.encrypt(b"session").unwrap();
        for at in 0..ticket.len() {
            let mut changed = ticket.clone();
            changed[at] ^= 1;
            assert_eq!(tickets.decrypt(&changed), None);
            assert_eq!(tickets.decrypt(&ticket[..at]), None);
        }
    }
}
