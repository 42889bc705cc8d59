//! Keeps a lookout for `SWAPDB`, so that an old entry can be renewed instead of refilled.
//!
//! Redis announces no swap, but a swap flags every connection that `WATCH`es a key that exists, and
//! `CLIENT INFO` shows that flag without clearing it. A write to the key raises the same flag. That
//! ends the watch too, and costs its entries one refill each.

use std::num::NonZeroU32;
use std::time::{Duration, Instant};

/// Every entry is refilled at least this often, whatever else a server may leave unannounced.
pub const WATCH_LIFE: Duration = Duration::from_secs(60);
/// The renewals of this long share one look at the flag.
const LOOK_LIFE: Duration = Duration::from_millis(100);

pub struct Lookout {
    state: State,
    watches: u32,
    /// True until the server turns out not to know `HPTTL`.
    pub has_field_expiry: bool,
}

enum State {
    /// No watch begins before this.
    Resting(Instant),
    Watching {
        watch: Watch,
        began: Instant,
        looked_at: Instant,
    },
    Refused,
}

/// One unbroken `WATCH`. It vouches only for entries that were filled after it began.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Watch(NonZeroU32);

/// What to send ahead of a refill.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Duty {
    /// Watch the key. It has just gone a second without a write, so it is likely to stay quiet.
    Begin(Watch),
    /// Look at the flag. The refill that follows shows that the ACL still allows fills.
    Look(Watch),
}

impl Lookout {
    pub fn new(now: Instant) -> Self {
        Self {
            state: State::Resting(now),
            watches: 0,
            has_field_expiry: true,
        }
    }

    /// The watch that no reply so far has ended.
    pub fn watch(&self) -> Option<Watch> {
        match self.state {
            State::Watching { watch, .. } => Some(watch),
            _ => None,
        }
    }

    /// If an entry of `filled_under` may be renewed now, the time that its renewal counts from.
    pub fn vouch(&self, filled_under: Option<Watch>, now: Instant) -> Option<Instant> {
        match self.state {
            State::Watching {
                watch, looked_at, ..
            } if filled_under == Some(watch) && now < looked_at + LOOK_LIFE => Some(looked_at),
            _ => None,
        }
    }

    /// Call it for each refill of an old entry, and send what it returns.
    pub fn duty(&mut self, now: Instant) -> Option<Duty> {
        match &mut self.state {
            State::Refused => None,
            State::Resting(until) if now < *until => None,
            State::Watching { looked_at, .. } if now < *looked_at + LOOK_LIFE => None,
            State::Watching {
                watch,
                began,
                looked_at,
            } if now < *began + WATCH_LIFE => {
                *looked_at = now;
                Some(Duty::Look(*watch))
            }
            _ => {
                self.watches = self.watches.wrapping_add(1);
                let watch = Watch(NonZeroU32::new(self.watches)?);
                self.state = State::Watching {
                    watch,
                    began: now,
                    looked_at: now,
                };
                Some(Duty::Begin(watch))
            }
        }
    }

    /// Ends `watch`, unless another has followed it. The next may begin at `until`.
    pub fn end(&mut self, watch: Watch, until: Instant) {
        if self.watch() == Some(watch) {
            self.state = State::Resting(until);
        }
    }

    pub fn give_up(&mut self) {
        self.state = State::Refused;
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_watch_vouches_only_for_its_own_entries_and_only_just_after_a_look() {
        let start = Instant::now();
        let (mut lookout, later) = (Lookout::new(start), start + Duration::from_secs(1));
        lookout.duty(start);
        let watch = lookout.watch();
        assert_eq!(lookout.vouch(watch, later), None);
        assert_eq!(lookout.duty(later), watch.map(Duty::Look));
        assert_eq!(lookout.duty(later), None);
        assert_eq!(lookout.vouch(watch, later + LOOK_LIFE / 2), Some(later));
        assert_eq!(lookout.vouch(None, later), None);

        let duty = lookout.duty(start + WATCH_LIFE);
        assert_eq!(duty, lookout.watch().map(Duty::Begin));
        assert_eq!(lookout.vouch(watch, start + WATCH_LIFE), None);
    }

    #[test]
    fn late_news_of_an_old_watch_leaves_the_new_one_alone() {
        let start = Instant::now();
        let mut lookout = Lookout::new(start);
        lookout.duty(start);
        let old = lookout.watch().unwrap();
        lookout.end(old, start + WATCH_LIFE);
        assert_eq!(lookout.duty(start + WATCH_LIFE / 2), None);
        lookout.duty(start + WATCH_LIFE);
        lookout.end(old, start);
        assert!(lookout.watch().is_some_and(|new| new != old));
    }
}
