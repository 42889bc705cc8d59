//! A report's certificates and algorithms as a CycloneDX 1.6 cryptography bill of materials. Each
//! hop is a service that depends on what it uses.

use std::collections::{BTreeMap, BTreeSet};

use certs::Summary;
use serde_json::{Value, json};

use crate::report::{Hop, Report};

/// Components by their `bom-ref`.
#[derive(Default)]
struct Components(BTreeMap<String, Value>);

impl Report {
    pub fn cbom(&self) -> String {
        let mut components = Components::default();
        let inventory = &self.inventory;
        for certificate in inventory.certificates.iter().chain(&inventory.authorities) {
            components.certificate(&certificate.summary);
        }
        for group in &inventory.groups {
            components.group(&group.name);
        }
        let mut services = Vec::new();
        let mut dependencies = Vec::new();
        for (at, hop) in self.all_hops().enumerate() {
            let reference = format!("hop/{at}");
            dependencies
                .push(json!({ "ref": reference, "dependsOn": components.of_hop(&reference, hop) }));
            services.push(json!({
                "bom-ref": reference,
                "name": hop.id.to_string(),
                "properties": [{ "name": "everyhop:verdict", "value": hop.verdict }],
            }));
        }
        let bom = json!({
            "bomFormat": "CycloneDX",
            "specVersion": "1.6",
            "version": 1,
            "metadata": {
                "timestamp": self.time,
                "tools": { "components": [{ "type": "application", "name": "everyhop", "version": env!("CARGO_PKG_VERSION") }] },
                "component": { "type": "platform", "name": self.name.as_deref().unwrap_or("audited system") },
            },
            "components": Vec::from_iter(components.0.into_values()),
            "services": services,
            "dependencies": dependencies,
        });
        format!("{bom:#}\n")
    }
}

impl Components {
    /// Each of these returns the `bom-ref` of what it added.
    fn add(&mut self, reference: String, name: &str, kind: &str, properties: Value) -> String {
        let key = format!("{kind}Properties");
        let component = json!({
            "type": "cryptographic-asset",
            "bom-ref": reference,
            "name": name,
            "cryptoProperties": { "assetType": kind, key: properties },
        });
        self.0.insert(reference.clone(), component);
        reference
    }

    fn algorithm(&mut self, name: &str, primitive: &str) -> String {
        self.add(
            format!("algorithm/{primitive}/{name}"),
            name,
            "algorithm",
            json!({ "primitive": primitive }),
        )
    }

    fn group(&mut self, name: &str) -> String {
        let is_kem = name.contains("MLKEM") || name.contains("Kyber");
        self.algorithm(name, if is_kem { "kem" } else { "key-agree" })
    }

    fn certificate(&mut self, certificate: &Summary) -> String {
        let key = self.algorithm(&certificate.key, "signature");
        let public_key = format!("key/{}", certificate.sha256);
        self.0.insert(public_key.clone(), json!({
            "type": "cryptographic-asset",
            "bom-ref": public_key,
            "name": format!("{} key of {}", certificate.key, certificate.label()),
            "cryptoProperties": {
                "assetType": "related-crypto-material",
                "relatedCryptoMaterialProperties": { "type": "public-key", "algorithmRef": key },
            },
        }));
        let properties = json!({
            "subjectName": certificate.subject,
            "issuerName": certificate.issuer,
            "notValidBefore": certs::date(certificate.not_before),
            "notValidAfter": certs::date(certificate.not_after),
            "signatureAlgorithmRef": self.algorithm(&certificate.signature, "signature"),
            "subjectPublicKeyRef": public_key,
            "certificateFormat": "X.509",
        });
        self.add(
            format!("certificate/{}", certificate.sha256),
            certificate.label(),
            "certificate",
            properties,
        )
    }

    fn protocol(&mut self, reference: String, version: &str, suites: &[String]) -> String {
        let suites = Vec::from_iter(suites.iter().map(|name| json!({ "name": name })));
        let number = version.rsplit(' ').next();
        self.add(
            reference,
            version,
            "protocol",
            json!({ "type": "tls", "version": number, "cipherSuites": suites }),
        )
    }

    /// What the hop's server accepts, and what its clients use.
    fn of_hop(&mut self, reference: &str, hop: &Hop) -> BTreeSet<String> {
        let chains = hop.chain.iter().chain(hop.other_chains.iter().flatten());
        let mut used = BTreeSet::from_iter(chains.map(|certificate| self.certificate(certificate)));
        for accepted in &hop.accepted {
            let version = accepted.version.to_string();
            let suites = crate::prose::strings(&accepted.suites);
            used.insert(self.protocol(
                format!("{reference}/accepted/{version}"),
                &version,
                &suites,
            ));
            used.extend(
                accepted
                    .groups
                    .iter()
                    .map(|group| self.group(&group.to_string())),
            );
        }
        if let Some(in_use) = &hop.in_use {
            for version in &in_use.versions {
                let fits = |suite: &&String| suite.contains("_WITH_") != (version == "TLS 1.3");
                let suites = Vec::from_iter(in_use.ciphers.iter().filter(fits).cloned());
                used.insert(self.protocol(
                    format!("{reference}/in-use/{version}"),
                    version,
                    &suites,
                ));
            }
            used.extend(
                in_use
                    .groups
                    .iter()
                    .filter(|group| *group != "none")
                    .map(|group| self.group(group)),
            );
        }
        used
    }
}
