//! What each mode needs, and what it cannot enforce.

use anyhow::{Context, Result, bail, ensure};
use certs::Version;
use service::ListenerSpec;
use transport::ServerTlsSettings;

use super::args::{ListenerArgs, Mode};
use super::route::ModeConfig;

/// `owner` names the route.
pub(super) fn mode_config(
    args: &ListenerArgs,
    listener: &ListenerSpec,
    owner: &str,
) -> Result<ModeConfig<ServerTlsSettings>> {
    let listen = &args.listen;
    let mode = args.mode.name();
    ensure!(
        args.alpn.is_empty() || args.mode != Mode::Passthrough,
        "--alpn is for offload, originate and reencrypt; in {mode} the target chooses the protocol, so remove it"
    );
    let alpn = args.alpn.iter().map(|name| name.clone().into()).collect();
    let tls = || {
        listen.tls(owner)?.with_context(|| {
            format!("{mode} needs --cert and --key; `everyhop certs init DIR` makes a pair")
        })
    };
    Ok(match args.mode {
        Mode::Passthrough => {
            if let Some(flag) = tls_rule(args) {
                bail!(
                    "passthrough does not end TLS, so it cannot enforce {flag}; \
                     set that on the target, or use --mode reencrypt"
                );
            }
            ModeConfig::Passthrough {
                allows_plaintext: listen.allow_plaintext,
            }
        }
        Mode::Reencrypt => ModeConfig::Reencrypt { tls: tls()?, alpn },
        Mode::Offload => {
            ensure!(
                listen.allow_plaintext || !listen.client_ca.is_empty(),
                "offload sends plaintext to the targets, which would see any client as \
                 local; add --client-ca, use --mode reencrypt, or add --allow-plaintext"
            );
            ModeConfig::Offload { tls: tls()?, alpn }
        }
        Mode::Originate => {
            if let Some(flag) = tls_rule(args) {
                bail!(
                    "the clients of originate speak no TLS, so it cannot enforce {flag}; \
                     remove that, and use the --target-… settings for the TLS that it opens"
                );
            }
            ensure!(
                listen.allow_plaintext || listener.address.is_local(),
                "originate on {} would take plaintext from the network; \
                 listen on 127.0.0.1 or unix:PATH, or add --allow-plaintext",
                listener.address
            );
            ModeConfig::Originate { alpn }
        }
    })
}

/// A setting for the client's TLS. A rule that is silently not enforced is worse than an error.
fn tls_rule(args: &ListenerArgs) -> Option<&'static str> {
    let listen = &args.listen;
    let access = args.access.effective();
    let rules = [
        ("--allow-identity", !access.allow_identity.is_empty()),
        ("--client-ca", !listen.client_ca.is_empty()),
        ("--client-crl", !listen.client_crl.is_empty()),
        ("--min-tls", listen.min_tls != Version::default()),
        ("--key-exchange", !listen.key_exchange.is_empty()),
    ];
    (rules.into_iter()).find_map(|(flag, is_set)| is_set.then_some(flag))
}
