//! The TLS sessions with one server.
//!
//! rustls's own store keeps eight tickets for each name. Servers that share a name would take each
//! other's, and a burst of more than eight connections would fall back to full handshakes.

use std::collections::VecDeque;
use std::sync::{Mutex, MutexGuard, PoisonError};

use rustls::NamedGroup;
use rustls::client::{ClientSessionStore, Tls12ClientSessionValue, Tls13ClientSessionValue};
use rustls::pki_types::ServerName;

const MAX_TICKETS: usize = 128;

#[derive(Default)]
pub(super) struct SessionCache(Mutex<Stored>);

#[derive(Default)]
struct Stored {
    key_exchange: Option<NamedGroup>,
    tls12: Option<Tls12ClientSessionValue>,
    tls13: VecDeque<Tls13ClientSessionValue>,
}

impl SessionCache {
    pub(super) fn clear(&self) {
        *self.stored() = Stored::default();
    }

    pub(super) fn set_key_exchange(&self, key_exchange: NamedGroup) {
        self.stored().key_exchange = Some(key_exchange);
    }

    fn stored(&self) -> MutexGuard<'_, Stored> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

impl ClientSessionStore for SessionCache {
    fn set_kx_hint(&self, _: ServerName<'static>, group: NamedGroup) {
        self.stored().key_exchange.get_or_insert(group);
    }

    fn kx_hint(&self, _: &ServerName) -> Option<NamedGroup> {
        self.stored().key_exchange
    }

    fn set_tls12_session(&self, _: ServerName<'static>, session: Tls12ClientSessionValue) {
        self.stored().tls12 = Some(session);
    }

    fn tls12_session(&self, _: &ServerName) -> Option<Tls12ClientSessionValue> {
        self.stored().tls12.clone()
    }

    fn remove_tls12_session(&self, _: &ServerName<'static>) {
        self.stored().tls12 = None;
    }

    fn insert_tls13_ticket(&self, _: ServerName<'static>, ticket: Tls13ClientSessionValue) {
        let tickets = &mut self.stored().tls13;
        if tickets.len() == MAX_TICKETS {
            tickets.pop_front();
        }
        tickets.push_back(ticket);
    }

    fn take_tls13_ticket(&self, _: &ServerName<'static>) -> Option<Tls13ClientSessionValue> {
        self.stored().tls13.pop_back()
    }
}

impl std::fmt::Debug for SessionCache {
    fn fmt(&self, f: &mut std::fmt::Formatter) -> std::fmt::Result {
        f.write_str("SessionCache")
    }
}
