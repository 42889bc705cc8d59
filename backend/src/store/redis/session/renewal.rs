//! Renews old entries: the commands that go out for that, and what their replies mean.
//!
//! Three changes go unannounced. The lookout notices a swapped database, reading one record notices
//! a changed ACL, and an entry is renewed only if none of its fields can expire.

use std::rc::Rc;
use std::sync::Once;
use std::time::Instant;

use super::{Expected, Read, Session, refuses_command};
use crate::metrics::METRICS;
use crate::store::redis::cache::{Duty, Entry, WATCH_LIFE, Watch};
use crate::store::redis::commands;
use crate::store::redis::scanner::Reply;

/// A command that was sent for the sake of renewals.
pub(super) enum Check {
    /// The watch holds only if this is the reply.
    Watching(Watch, &'static [u8]),
    Flag(Watch),
    /// Only to learn whether the server knows `HPTTL`.
    FieldExpiry,
    FirstRecord(Rc<Entry>),
    FieldTtls(Rc<Entry>),
}

impl Session {
    pub(super) fn send_duty(&mut self, duty: Duty, Read { lookup, sku }: &Read) {
        let watch = match duty {
            Duty::Look(watch) => {
                return self.send(commands::CLIENT_INFO, Expected::Check(Check::Flag(watch)));
            }
            Duty::Begin(watch) => watch,
        };
        commands::watch(&mut self.output, &lookup.query, *sku);
        let replies: [&[u8]; 3] = [b"+OK\r\n", b"+OK\r\n", b":-1\r\n"];
        let checks = replies.map(|reply| Expected::Check(Check::Watching(watch, reply)));
        self.expected.extend(checks);
        if self.has_field_expiry() {
            let any = [&b""[..]].into_iter();
            commands::field_ttls(&mut self.output, &lookup.query, *sku, any);
            self.expected.push_back(Expected::Check(Check::FieldExpiry));
        }
    }

    /// A field's new TTL is announced, so only the first renewal asks for those.
    pub(super) fn send_renewal(&mut self, entry: &Rc<Entry>, is_first: bool, read: &Read) {
        let (query, Some(records)) = (&read.lookup.query, entry.records()) else {
            return;
        };
        let location = records.first().map(|(location, _)| location);
        commands::read_at(&mut self.output, query, read.sku, location.into_iter());
        self.expected
            .push_back(Expected::Check(Check::FirstRecord(entry.clone())));
        if is_first && self.has_field_expiry() {
            commands::field_ttls(&mut self.output, query, read.sku, records.locations());
            self.expected
                .push_back(Expected::Check(Check::FieldTtls(entry.clone())));
        }
        METRICS.cache_renewals.inc();
    }

    pub(super) fn on_check(&mut self, check: Check, reply: Reply, now: Instant) {
        let Some(cache) = &mut self.cache else {
            return;
        };
        let (lookout, error) = (&mut cache.lookout, reply.error().unwrap_or_default());
        // A newer server that does not know `HPTTL` has only had it renamed.
        if matches!(check, Check::FieldExpiry)
            && self.node.predates_field_expiry
            && reply.raw.starts_with(b"-ERR unknown command")
        {
            lookout.has_field_expiry = false;
        } else if refuses_command(error) {
            lookout.give_up();
            static ONCE: Once = Once::new();
            ONCE.call_once(|| {
                tracing::info!(
                    node = %self.node.address,
                    error,
                    "Redis refuses what renewals need, so hot SKUs are read whole each second; \
                     allow HMGET, WATCH, UNWATCH, CLIENT INFO and HPTTL, and reload"
                );
            });
        }
        match check {
            Check::Watching(watch, wanted) if reply.raw != wanted => lookout.end(watch, now),
            Check::Flag(watch) if !is_untouched(reply) => lookout.end(watch, now),
            Check::FirstRecord(entry)
                if lookout.watch() != entry.filled_under || !is_first_record(reply, &entry) =>
            {
                cache.discard(&entry);
            }
            Check::FieldTtls(entry) if !has_no_ttls(reply, &entry) => {
                // Where fields expire, most renewals would fail, and cost more than they save.
                if let Some(watch) = entry.filled_under.filter(|_| entry.kept()) {
                    lookout.end(watch, now + WATCH_LIFE);
                }
                cache.discard(&entry);
            }
            _ => {}
        }
    }

    fn has_field_expiry(&self) -> bool {
        let cache = self.cache.as_ref();
        cache.is_some_and(|cache| cache.lookout.has_field_expiry)
    }
}

/// Whether `HELLO` names a version whose fields cannot expire. Valkey can pass itself off as an
/// old Redis, so this is not proof by itself.
pub fn predates_field_expiry(hello: Reply) -> bool {
    let version = str::from_utf8(hello.after("version").unwrap_or_default()).unwrap_or_default();
    let numbers: Vec<u32> = version
        .split('.')
        .map_while(|part| part.parse().ok())
        .collect();
    match (hello.after("server"), &numbers[..]) {
        (Some(b"redis"), &[major, minor, ..]) => (major, minor) < (7, 4),
        (Some(b"valkey"), &[major, ..]) => major < 9,
        _ => false,
    }
}

/// The flag `d` in `CLIENT INFO` means that a watched key was touched.
fn is_untouched(info: Reply) -> bool {
    let words = info.strings().flat_map(|text| text.split(|&c| c == b' '));
    let mut flags = words.filter_map(|word| word.strip_prefix(b"flags="));
    info.error().is_none() && flags.next().is_some_and(|flags| !flags.contains(&b'd'))
}

fn is_first_record(reply: Reply, entry: &Entry) -> bool {
    let kept = entry.records().and_then(|records| records.first());
    reply.is_flat() && kept.is_some_and(|(_, record)| reply.strings().eq([record]))
}

fn has_no_ttls(reply: Reply, entry: &Entry) -> bool {
    let count = entry.records().map_or(0, |records| records.count());
    let ttls = reply.raw.strip_prefix(format!("*{count}\r\n").as_bytes());
    ttls.is_some_and(|ttls| ttls.chunks(5).all(|ttl| ttl == b":-1\r\n"))
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::store::redis::scanner::Scanner;

    #[test]
    fn only_a_known_old_version_predates_field_expiry() {
        for (server, version, is_old) in [
            ("redis", "7.2.11", true),
            ("redis", "7.4.0", false),
            ("redis", "7.10.0", false),
            ("valkey", "8.1.0", true),
            ("valkey", "9.0.0", false),
            ("other", "1.0.0", false),
            ("redis", "unstable", false),
        ] {
            let strings = ["server", server, "version", version]
                .map(|text| format!("${}\r\n{text}\r\n", text.len()));
            let (wire, mut scanner) = (format!("%2\r\n{}", strings.concat()), Scanner::default());
            let hello = scanner.scan(wire.as_bytes()).unwrap().unwrap();
            assert_eq!(predates_field_expiry(hello), is_old, "{server} {version}");
        }
    }
}
