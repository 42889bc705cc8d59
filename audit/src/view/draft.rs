//! A report as the draft of a policy, which declares the hops that were found.

use std::collections::{BTreeSet, HashSet};
use std::fmt::Write;
use std::net::IpAddr;
use std::path::PathBuf;

use certs::printable;
use ipnet::IpNet;
use toml::Value;

use crate::options::Audit;
use crate::prose::{joined, strings};
use crate::report::{Hop, Report};

/// More clients than this are given as the one network that holds them.
const MAX_CLIENTS_LISTED: usize = 8;

const HEAD: &str = r#"# A draft: it declares what one audit found, which may be more than should exist.
# Remove the hops that should not, give the others names, and set your rules.

name = "Name the system here"

[require]
min-tls = "1.2"
# max-lifetime = "200d"
# post-quantum = true
# mutual-tls = true
# allow-local-plaintext = true
"#;

impl Report {
    /// It waives nothing, so what failed in this audit fails under the draft too.
    pub fn draft_policy(&self, options: &Audit) -> String {
        let mut text = HEAD.to_owned();
        let mut names = HashSet::new();
        for hop in self.all_hops() {
            let Some(url) = &hop.edge.url else { continue };
            let name = hop
                .id
                .name
                .clone()
                .unwrap_or_else(|| format!("{} {}", hop.id.to, hop.id.address));
            let mut numbered = (1..).map(|number| {
                if number == 1 {
                    name.clone()
                } else {
                    format!("{name} ({number})")
                }
            });
            let name = numbered
                .find(|name| names.insert(name.clone()))
                .unwrap_or_default();
            // Writing to a string cannot fail.
            let _ = write_hop(
                &mut text,
                hop,
                &name,
                url,
                hop.edge.is_probed.then_some(options),
            );
        }
        text
    }
}

/// `options` are those that it was probed with, if it was.
fn write_hop(
    text: &mut String,
    hop: &Hop,
    name: &str,
    url: &str,
    options: Option<&Audit>,
) -> std::fmt::Result {
    writeln!(text)?;
    let findings = BTreeSet::from_iter(
        hop.facts
            .iter()
            .filter(|fact| fact.is_finding())
            .map(|fact| fact.rule),
    );
    if !findings.is_empty() {
        writeln!(text, "# {}: {}", hop.verdict, printable(&joined(findings)))?;
    }
    writeln!(text, "[[hop]]\nname = {}", Value::from(name))?;
    if !hop.edge.observed_clients.is_empty() {
        writeln!(
            text,
            "from = {}",
            Value::from(networks(&hop.edge.observed_clients))
        )?;
    }
    writeln!(text, "to = {}", Value::from(url))?;
    if let Some(name) = &hop.edge.server_name {
        writeln!(text, "server-name = {}", Value::from(name.as_str()))?;
    }
    let Some(options) = options else {
        let can_be_probed = !url.starts_with("udp:") && !url.starts_with("ssh:");
        return match can_be_probed {
            true => writeln!(
                text,
                "probe = false  # If the server is yours to probe, remove this line and give its `ca`."
            ),
            false => Ok(()),
        };
    };
    let absolute = |path: &PathBuf| {
        std::path::absolute(path)
            .unwrap_or(path.clone())
            .display()
            .to_string()
    };
    for (key, paths) in [
        ("ca", &options.cas),
        ("crl", &options.crls),
        ("cert", &options.certs),
        ("key", &options.keys),
    ] {
        if !paths.is_empty() {
            writeln!(
                text,
                "{key} = {}",
                Value::from(Vec::from_iter(paths.iter().map(absolute)))
            )?;
        }
    }
    Ok(())
}

/// `clients` are sorted.
fn networks(clients: &[IpAddr]) -> Vec<String> {
    if clients.len() <= MAX_CLIENTS_LISTED {
        return strings(clients);
    }
    let covering = |family: &[IpAddr]| {
        let mut wider = std::iter::successors(Some(IpNet::from(family[0])), IpNet::supernet);
        wider.find(|network| network.contains(&family[family.len() - 1]))
    };
    strings(
        clients
            .chunk_by(|a, b| a.is_ipv4() == b.is_ipv4())
            .filter_map(covering),
    )
}
