//! A target group's configuration.

use std::sync::Arc;
use std::time::Duration;

use anyhow::{Result, bail, ensure};
use certs::{Policy, TrustFiles, Version};
use service::Loader;
use transport::{ClientTls, ClientTlsSettings, KeyPairFiles};

use super::args::{CheckKind, GroupArgs, Mode};

/// A target group as written.
pub(crate) struct GroupSettings {
    pub(crate) name: String,
    pub(super) args: GroupArgs,
}

/// What the routes that lead to a group ask of it.
pub(super) struct GroupUse {
    pub(super) modes: Vec<Mode>,
    pub(super) allows_plaintext: bool,
}

pub(crate) struct GroupConfig {
    pub(crate) name: String,
    pub(crate) args: GroupArgs,
    /// The modes of the routes that lead here.
    pub(crate) modes: Vec<Mode>,
    pub(crate) allows_plaintext: bool,
    /// Present if a route re-encrypts, or the check uses TLS.
    pub(crate) tls: Option<Arc<ClientTls>>,
    pub(crate) check: Check,
    pub(crate) drain_timeout: Duration,
}

pub(crate) enum Check {
    /// Passes without connecting, so that an ejected target comes back in time.
    None,
    Connect {
        uses_tls: bool,
        path: Option<String>,
    },
}

impl GroupSettings {
    pub(super) fn validate(&self, usage: &GroupUse) -> Result<()> {
        let args = &self.args;
        ensure!(
            !args.target.is_empty(),
            "--target is missing; give the HOST:PORT to send connections to"
        );
        for (at, spec) in args.target.iter().enumerate() {
            let is_repeat = args.target[..at]
                .iter()
                .any(|other| (&other.host, other.port) == (&spec.host, spec.port));
            ensure!(
                !is_repeat,
                "the target {spec} is listed twice; for a larger share, write HOST:PORT=2"
            );
        }
        let rules = [
            ("--target-ca", !args.target_ca.is_empty()),
            ("--target-crl", !args.target_crl.is_empty()),
            ("--target-cert", args.target_cert.is_some()),
            (
                "--target-min-tls",
                args.target_min_tls != Version::default(),
            ),
        ];
        // Without this, a forgotten `--mode reencrypt` would look like targets that are verified.
        if self.tls(usage)?.is_none()
            && let Some((flag, _)) = rules.iter().find(|(_, is_set)| *is_set)
        {
            tracing::warn!(
                "{flag} does nothing for the group {:?}, since the proxy opens no TLS to it; \
                 use --mode reencrypt, or --health-check tls",
                self.name
            );
        }
        Ok(())
    }

    pub(super) fn load(
        &self,
        usage: &GroupUse,
        drain_timeout: Duration,
        loader: &mut Loader,
    ) -> Result<GroupConfig> {
        Ok(GroupConfig {
            name: self.name.clone(),
            args: self.args.clone(),
            modes: usage.modes.clone(),
            allows_plaintext: usage.allows_plaintext,
            tls: self.load_tls(usage, loader)?,
            check: self.check(usage)?,
            drain_timeout,
        })
    }

    pub(super) fn load_tls(
        &self,
        usage: &GroupUse,
        loader: &mut Loader,
    ) -> Result<Option<Arc<ClientTls>>> {
        self.tls(usage)?
            .map(|tls| tls.load(loader.certs))
            .transpose()
    }

    /// Present if a route re-encrypts, or the check uses TLS.
    fn tls(&self, usage: &GroupUse) -> Result<Option<ClientTlsSettings>> {
        let args = &self.args;
        let checks_with_tls = matches!(self.check(usage)?, Check::Connect { uses_tls: true, .. });
        if !checks_with_tls && !usage.modes.contains(&Mode::Reencrypt) {
            return Ok(None);
        }
        Ok(Some(ClientTlsSettings {
            policy: Policy {
                min_version: args.target_min_tls,
                key_exchange: args.target_key_exchange.clone(),
            },
            servers: TrustFiles {
                cas: args.target_ca.clone(),
                crls: args.target_crl.clone(),
                ca_flag: "--target-ca",
            },
            key_pair: KeyPairFiles::new(
                &args.target_cert,
                &args.target_key,
                "--target-",
                &self.name,
            )?,
        }))
    }

    fn check(&self, usage: &GroupUse) -> Result<Check> {
        let args = &self.args;
        let reencrypts = usage.modes.contains(&Mode::Reencrypt);
        let offloads = usage.modes.contains(&Mode::Offload);
        ensure!(
            !offloads || usage.modes == [Mode::Offload],
            "offload would send plaintext to targets that another route sends TLS to; use two groups"
        );
        let path = args.health.health_path.clone();
        let kind = args.health.health_check.unwrap_or(match path {
            Some(_) if offloads => CheckKind::Http,
            Some(_) => CheckKind::Https,
            None if reencrypts => CheckKind::Tls,
            None => CheckKind::Tcp,
        });
        let uses_tls = matches!(kind, CheckKind::Tls | CheckKind::Https);
        Ok(match kind {
            CheckKind::Http if !usage.allows_plaintext => {
                bail!("--health-check http is plaintext; use https, or add --allow-plaintext")
            }
            CheckKind::Http | CheckKind::Https => Check::Connect {
                uses_tls,
                path: path.or(Some("/".into())),
            },
            _ if path.is_some() => bail!("--health-path needs --health-check https or http"),
            CheckKind::None => Check::None,
            CheckKind::Tcp | CheckKind::Tls => Check::Connect { uses_tls, path },
        })
    }
}
