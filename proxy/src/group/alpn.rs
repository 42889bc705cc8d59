//! Remembers which protocol the targets chose from each ALPN offer.

use std::time::{Duration, Instant};

const MAX_OFFERS: usize = 64;
const TTL: Duration = Duration::from_secs(10);

#[derive(Default)]
pub(super) struct AlpnCache(Vec<Entry>);

struct Entry {
    offer: Vec<Vec<u8>>,
    chosen: Option<Vec<u8>>,
    expires: Instant,
}

impl AlpnCache {
    pub(super) fn get(&self, offer: &[Vec<u8>], now: Instant) -> Option<Option<Vec<u8>>> {
        let entry = self
            .0
            .iter()
            .find(|it| it.offer == offer && now < it.expires)?;
        Some(entry.chosen.clone())
    }

    pub(super) fn insert(&mut self, offer: &[Vec<u8>], chosen: Option<Vec<u8>>, now: Instant) {
        self.0
            .retain(|entry| now < entry.expires && entry.offer != offer);
        if self.0.len() < MAX_OFFERS {
            self.0.push(Entry {
                offer: offer.to_vec(),
                chosen,
                expires: now + TTL,
            });
        }
    }

    pub(super) fn clear(&mut self) {
        self.0.clear();
    }
}
