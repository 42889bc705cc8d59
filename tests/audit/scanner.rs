//! sslscan and the audit, on the same listeners.

use std::collections::BTreeSet;
use std::net::SocketAddr;

use harness::{Nginx, Pki, Redis, Run, command, openssl};
use serde_json::Value;

use crate::endpoints::OLD_TLS;
use crate::findings::{Findings, items, text};
use crate::stack::StackBuilder;

/// Its scan of groups would wait out the timeout, since rustls sends a whole flight in one record.
fn sslscan(address: SocketAddr) -> String {
    command(&format!(
        "sslscan --xml=- --no-groups --timeout=20 {address}"
    ))
    .run()
    .success()
}

fn elements<'a>(xml: &'a str, name: &str) -> impl Iterator<Item = &'a str> {
    let start = format!("<{name} ");
    xml.lines()
        .filter(move |line| line.trim_start().starts_with(&start))
}

fn attribute<'a>(element: &'a str, name: &str) -> &'a str {
    let (_, rest) = element.split_once(&format!(" {name}=\"")).expect(name);
    rest.split('"').next().expect(name)
}

/// Both name the same versions, and the same suites in each.
#[track_caller]
fn assert_agree(xml: &str, hop: &Value) {
    // sslscan gives OpenSSL's names, and the audit IANA's.
    let table = openssl("ciphers -stdname ALL:COMPLEMENTOFALL:@SECLEVEL=0").success();
    let iana = |name: &str| {
        let mut rows = table
            .lines()
            .map(|row| row.split_whitespace().collect::<Vec<_>>());
        rows.find(|row| row[2] == name)
            .map_or(name, |row| row[0])
            .to_owned()
    };
    let theirs: BTreeSet<_> = elements(xml, "cipher")
        .map(|row| {
            (
                attribute(row, "sslversion").replace('v', " "),
                iana(attribute(row, "cipher")),
            )
        })
        .collect();
    let ours: BTreeSet<_> = items(&hop["accepted"])
        .flat_map(|row| {
            items(&row["suites"])
                .map(|suite| (text(&row["version"]).to_owned(), text(suite).to_owned()))
        })
        .collect();
    assert!(!ours.is_empty());
    assert_eq!(ours, theirs);
}

/// sslscan tries the groups of TLS 1.2 with RSA certificates only, and may find fewer there.
#[track_caller]
fn assert_groups_agree(xml: &str, hop: &Value) {
    for row in items(&hop["accepted"])
        .filter(|row| row["version"] == "TLS 1.3" || row["version"] == "TLS 1.2")
    {
        let is_of_version =
            |group: &&str| attribute(group, "sslversion").replace('v', " ") == row["version"];
        let names = elements(xml, "group")
            .filter(is_of_version)
            .map(|group| attribute(group, "name"));
        // It writes `secp256r1 (NIST P-256)`.
        let theirs = BTreeSet::from_iter(names.map(|name| {
            name.rsplit(' ')
                .next()
                .unwrap_or(name)
                .trim_end_matches(')')
                .to_lowercase()
        }));
        let ours = BTreeSet::from_iter(items(&row["groups"]).map(|name| text(name).to_lowercase()));
        assert!(
            ours == theirs || row["version"] == "TLS 1.2" && ours.is_superset(&theirs),
            "{ours:?} and {theirs:?}"
        );
    }
}

#[test]
fn they_agree_on_other_servers() {
    let pki = Pki::new();
    let nginx = Nginx::tls(&pki.leaf("nginx").rsa().issue(), OLD_TLS);
    let versions = "--tls-protocols 'TLSv1 TLSv1.1 TLSv1.2' --tls-ciphers DEFAULT:@SECLEVEL=0";
    let redis = Redis::builder().tls(&pki).args(versions).start();
    for address in [nginx.addr(), redis.addr()] {
        let findings = Findings::of(&format!("{address} --ca {}", pki.ca));
        let xml = command(&format!("sslscan --xml=- --timeout=20 {address}"))
            .run()
            .success();
        let hop = &findings.0["hops"][0];
        assert_agree(&xml, hop);
        assert_groups_agree(&xml, hop);
    }
}

#[test]
fn they_agree_on_ours_and_sslscan_finds_no_weakness() {
    let stack = StackBuilder::new().start();
    let findings = stack.audit("");
    for (index, address) in [stack.proxy.addr(), stack.backend.addr()]
        .into_iter()
        .enumerate()
    {
        let xml = sslscan(address);
        assert_agree(&xml, &findings.0["hops"][index]);
        for suite in elements(&xml, "cipher") {
            assert!(
                matches!(attribute(suite, "strength"), "strong" | "acceptable"),
                "{suite}"
            );
        }
        let enabled = elements(&xml, "protocol").filter(|row| attribute(row, "enabled") == "1");
        assert_eq!(
            enabled
                .map(|row| attribute(row, "version"))
                .collect::<Vec<_>>(),
            ["1.2", "1.3"]
        );
        for weakness in [
            r#"vulnerable="1""#,
            r#"<compression supported="1""#,
            r#"supported="1" secure="0""#,
        ] {
            assert!(!xml.contains(weakness), "{xml}");
        }
    }
}
