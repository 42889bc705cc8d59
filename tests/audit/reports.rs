//! The page, JUnit, the CBOM and the changes since a baseline.

use std::fs;
use std::path::Path;

use harness::{Folder, Nginx, PcapWriter, Pki, Run, command, everyhop};
use serde_json::Value;

use crate::findings::{Findings, items, text};
use crate::traffic::{CLIENT, SERVER, TLS12, TLS13, connection, redis};

const HOSTILE: &str = "<script>]]>&\"\\u001b[2J";

/// CycloneDX's own schema, from its Python library.
fn cyclonedx_schema() -> String {
    let tools = format!("{}/cyclonedx", env!("CARGO_TARGET_TMPDIR"));
    let schema = format!("{tools}/library/cyclonedx/schema/_res/bom-1.6.SNAPSHOT.schema.json");
    if !Path::new(&schema).exists() {
        command(&format!("virtualenv --quiet {tools}"))
            .run()
            .success();
        let install = format!("{tools}/bin/pip install --quiet --no-deps --target {tools}/library");
        command(&format!("{install} cyclonedx-python-lib==11.14.0"))
            .run()
            .success();
    }
    schema
}

#[test]
fn every_output_is_valid_and_tells_the_same_findings() {
    let pki = Pki::new();
    let folder = &pki.folder;
    let nginx = Nginx::tls(&pki.issue("nginx"), "");
    let policy = format!(
        "name = \"Shop {0}\"\n[[hop]]\nname = \"web {0}\"\nto = 'https://{1}'\nseen-as = '{SERVER}'\nca = 'ca.pem'\nmax-lifetime = '1d'\n\
         [[hop]]\nname = 'idle'\nseen-as = '192.0.2.4:1'\n\
         [[waive]]\nhop = \"web {0}\"\nrule = 'max-lifetime'\nreason = \"{0}\"\nuntil = 2999-01-01",
        HOSTILE.replace('"', "\\\""),
        nginx.addr()
    );
    let packets = [
        connection(CLIENT, SERVER, &TLS12),
        connection(CLIENT, "192.0.2.3:6379", &redis()),
    ];
    let [page, junit, cbom] = ["a.html", "a.xml", "a.json"].map(|name| folder.path(name));
    let line = format!(
        "audit --timeout 20s --policy {} --capture {} --html {page} --junit {junit} --cbom {cbom}",
        folder.write("policy.toml", policy),
        folder.write("a.pcap", PcapWriter::of(&packets.concat()))
    );
    let terminal = everyhop(&line).run().exits_with(1).stdout;
    assert!(
        terminal.ends_with("FAIL   1 of 3 passed, 1 failed, 1 unknown; 1 finding waived\n"),
        "{terminal}"
    );

    let page = fs::read_to_string(page).unwrap();
    let order = [
        "Shop &lt;script&gt;",
        "everyhop audit --timeout",
        "policy.toml, sha256",
        "Findings",
        "Fix:",
        "Hops and rules",
        "FAIL clear extra",
        "Not checked",
    ];
    let positions = order.map(|part| {
        page.find(part)
            .unwrap_or_else(|| panic!("no {part:?} in {page}"))
    });
    assert!(positions.is_sorted(), "{positions:?}");
    assert!(!page.contains("<script") && !(page + &terminal).contains('\x1b'));

    let count = |path: &str| {
        command(&format!("xmllint --xpath count({path}) {junit}"))
            .run()
            .success()
    };
    let counts = ["//failure", "//error", "//skipped"].map(|path| count(path).trim().to_owned());
    assert_eq!(counts, ["2", "1", "1"]);

    command(&format!(
        "/usr/bin/python3 -m jsonschema --instance {cbom} {}",
        cyclonedx_schema()
    ))
    .run()
    .success();
    let cbom: Value = serde_json::from_slice(&fs::read(cbom).unwrap()).unwrap();
    let named = |name: &str| {
        items(&cbom["components"])
            .find(|it| it["name"] == name)
            .expect(name)
    };
    let used = Vec::from_iter(items(&cbom["dependencies"][0]["dependsOn"]));
    assert!(
        ["CN=nginx", "X25519", "TLS 1.3"]
            .iter()
            .all(|name| used.contains(&&named(name)["bom-ref"]))
    );
    assert!(
        used.iter()
            .all(|reference| items(&cbom["components"]).any(|it| it["bom-ref"] == **reference))
    );
}

#[test]
fn the_last_line_never_says_that_nothing_is_unknown_when_something_is() {
    let folder = Folder::new();
    let policy = folder.write(
        "policy.toml",
        "[require]\nmin-tls = '1.3'\nmutual-tls = true",
    );
    let capture = PcapWriter::of(&connection(CLIENT, SERVER, &TLS12));
    let terminal = everyhop(&format!("audit --capture - --policy {policy}"))
        .run_with(capture)
        .stdout;
    assert!(
        terminal.ends_with("FAIL   0 of 1 passed, 1 failed, 1 check unknown\n"),
        "{terminal}"
    );
}

fn changes(findings: &Findings) -> String {
    items(&findings.0["changes"]["items"])
        .map(|it| format!("{} {}\n", text(&it["kind"]), text(&it["text"])))
        .collect()
}

#[test]
fn a_baseline_shows_what_is_new_and_what_was_resolved() {
    let folder = Folder::new();
    let capture =
        |name, packets: &[_]| folder.write(name, PcapWriter::of(&<[Vec<_>]>::concat(packets)));
    let before = capture(
        "1",
        &[
            connection(CLIENT, SERVER, &redis()),
            connection(CLIENT, "192.0.2.4:443", &TLS13),
        ],
    );
    let saved = folder.write(
        "saved.json",
        Findings::of(&format!("--capture {before}")).0.to_string(),
    );
    assert_eq!(
        changes(&Findings::of(&format!(
            "--capture {before} --baseline {saved}"
        ))),
        ""
    );

    let after = capture(
        "2",
        &[
            connection("192.0.2.7:40000", SERVER, &TLS13),
            connection(CLIENT, "192.0.2.3:6379", &redis()),
        ],
    );
    let found = changes(&Findings::of(&format!(
        "--capture {after} --baseline {saved}"
    )));
    for change in [
        "new 192.0.2.3:6379: FAIL plaintext",
        "new 192.0.2.2:8443 has new clients: 192.0.2.7",
        "gone 192.0.2.4:443",
        "resolved 192.0.2.2:8443: plaintext",
    ] {
        assert!(found.contains(change), "no {change:?} in {found}");
    }
}

#[test]
fn reports_of_the_first_release_open_as_baselines() {
    let pki = Pki::new();
    let nginx = Nginx::tls(&pki.leaf("nginx").hosts(&["localhost"]).issue(), "");
    let audit = |saved: &str| {
        let saved = pki.folder.write(
            "saved.json",
            saved.replace(
                "localhost:18443",
                &format!("localhost:{}", nginx.addr().port()),
            ),
        );
        changes(&Findings::of(&format!(
            "https://localhost:{} --ca {} --baseline {saved}",
            nginx.addr().port(),
            pki.ca
        )))
    };
    let found = audit(include_str!("format-1.json"));
    for change in [
        "was FAIL, and is PASS",
        "has another certificate",
        ": chain: ",
    ] {
        assert!(found.contains(change), "no {change:?} in {found}");
    }
    let impostor =
        r#"{ "format": 1, "verdict": "UNKNOWN", "peer": null, "reason": "no peer connected" }"#;
    assert!(audit(impostor).contains("is a new hop"));
}
