//! Says what a PEM file holds, and what is wrong with it.

use std::fmt;
use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::{Result, anyhow, bail};
use rustls::pki_types::{CertificateDer, CertificateRevocationListDer, ServerName};
use serde::Serialize;
use x509_parser::prelude::{CertificateRevocationList, FromDer};

use crate::{Files, Identity, Summary, Trust, date, explain, now, pem, printable};

/// What to check a file against, beside its own dates.
#[derive(Clone, Debug, Default)]
pub struct Checks {
    pub key: Option<PathBuf>,
    pub cas: Vec<PathBuf>,
    pub crls: Vec<PathBuf>,
    pub host: Option<ServerName<'static>>,
    /// Expiry sooner than this is a fault.
    pub within: Duration,
}

#[derive(Debug, Default, Serialize)]
pub struct Inspection {
    pub file: String,
    pub certificates: Vec<Summary>,
    pub revocation_lists: Vec<RevocationList>,
    pub notes: Vec<String>,
    pub faults: Vec<String>,
}

#[derive(Debug, Serialize)]
pub struct RevocationList {
    pub issuer: String,
    pub next_update: Option<i64>,
    pub revoked_serials: Vec<String>,
}

impl Inspection {
    /// Inspects a file of certificates or CRLs. One that holds neither is an error.
    pub fn of_file(path: &Path, checks: &Checks) -> Result<Self> {
        let files = &mut Files::default();
        let mut found = Self::named(path);
        match pem::read::<CertificateDer>(files, path, "certificate") {
            Ok(chain) => found.add_chain(path, &chain, checks)?,
            Err(error) => {
                let lists = pem::read::<CertificateRevocationListDer>(files, path, "CRL");
                for der in lists.map_err(|_| error)? {
                    found.add_list(&der, checks)?;
                }
            }
        }
        Ok(found)
    }

    pub(crate) fn named(path: &Path) -> Self {
        Self {
            file: path.display().to_string(),
            ..Self::default()
        }
    }

    fn add_chain(&mut self, path: &Path, chain: &[CertificateDer], checks: &Checks) -> Result<()> {
        for der in chain {
            let summary = Summary::of(der).map_err(|error| error.context(self.file.clone()))?;
            self.check_expiry(summary.label(), summary.not_after, checks.within);
            if summary.not_before > now() {
                let (label, start) = (summary.label(), date(summary.not_before));
                self.faults
                    .push(format!("{label} is not valid until {start}"));
            }
            self.certificates.push(summary);
        }
        if let Some(key) = &checks.key {
            match Identity::read(&mut Files::default(), path, key) {
                Ok(_) => self.notes.push(format!("matches {}", key.display())),
                Err(error) => self.faults.push(format!("{error:#}")),
            }
        }
        let is_expired = self.certificates[0].not_after < now();
        if !is_expired && (!checks.cas.is_empty() || checks.host.is_some()) {
            self.verify(chain, checks)?;
        }
        Ok(())
    }

    fn verify(&mut self, chain: &[CertificateDer], checks: &Checks) -> Result<()> {
        let trust = Trust::load(&mut Files::default(), &checks.cas, &checks.crls)?;
        let leaf = &self.certificates[0];
        let own_name = leaf.names.iter().find_map(|name| {
            ServerName::try_from(name.replace('*', "any"))
                .ok()
                .filter(|_| leaf.for_servers)
        });
        let verified = match checks.host.clone().or(own_name) {
            Some(name) => trust.verify_server(chain, &name, now()),
            None if leaf.for_clients => trust.verify_client(chain, now()),
            None => bail!(
                "{} is for servers, but holds no name that a client could dial",
                self.file
            ),
        };
        match verified {
            Ok(()) if trust.checks_revocation() => self.notes.push("verified, not revoked".into()),
            Ok(()) => self.notes.push("verified, revocation not checked".into()),
            Err(error) => {
                let why = explain(&error, "--ca", None);
                self.faults.push(format!("a peer would say that it {why}"));
            }
        }
        Ok(())
    }

    fn add_list(&mut self, der: &[u8], checks: &Checks) -> Result<()> {
        let (_, list) = CertificateRevocationList::from_der(der)
            .map_err(|error| anyhow!("the CRL in {} is damaged: {error}", self.file))?;
        let revoked = list.iter_revoked_certificates();
        let list = RevocationList {
            issuer: list.issuer().to_string(),
            next_update: list.next_update().map(|time| time.timestamp()),
            revoked_serials: revoked
                .map(|entry| hex::encode(entry.serial().to_bytes_be()))
                .collect(),
        };
        if let Some(at) = list.next_update {
            self.check_expiry(&format!("the CRL from {}", list.issuer), at, checks.within);
        }
        self.revocation_lists.push(list);
        Ok(())
    }

    pub(crate) fn check_expiry(&mut self, what: &str, at: i64, within: Duration) {
        match u64::try_from(at - now()) {
            Err(_) => self.faults.push(format!("{what} expired at {}", date(at))),
            Ok(left) if left < within.as_secs() => {
                self.faults.push(format!("{what} expires at {}", date(at)));
            }
            Ok(_) => {}
        }
    }
}

impl fmt::Display for Inspection {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        writeln!(f, "{}", printable(&self.file))?;
        let mut row = |name: &str, value: &str| writeln!(f, "  {name:<9}{}", printable(value));
        for summary in &self.certificates {
            let role = match (summary.is_ca, summary.for_servers, summary.for_clients) {
                (true, ..) => "CA",
                (_, true, true) => "server and client",
                (_, true, false) => "server",
                (_, false, true) => "client",
                (_, false, false) => "not for TLS",
            };
            row(
                "subject",
                &format!("{}  ({role}, {})", summary.subject, summary.key),
            )?;
            if summary.issuer != summary.subject {
                row("issuer", &summary.issuer)?;
            }
            if !summary.names.is_empty() {
                row("names", &summary.names.join(", "))?;
            }
            let (from, to) = (date(summary.not_before), date(summary.not_after));
            let days = (summary.not_after - now()).max(0) / (24 * 60 * 60);
            row("valid", &format!("{from} to {to}  ({days} days left)"))?;
            row("serial", &summary.serial)?;
            row("sha256", &summary.sha256)?;
        }
        for list in &self.revocation_lists {
            row("CRL from", &list.issuer)?;
            row("lapses", &list.next_update.map_or("never".into(), date))?;
            if list.revoked_serials.is_empty() {
                row("revoked", "nothing")?;
            }
            list.revoked_serials
                .iter()
                .try_for_each(|serial| row("revoked", serial))?;
        }
        self.notes.iter().try_for_each(|note| row("note", note))?;
        self.faults.iter().try_for_each(|fault| row("FAULT", fault))
    }
}
