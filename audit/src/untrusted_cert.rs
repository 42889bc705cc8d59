//! A self-signed certificate, to test whether a peer verifies chains.

use std::sync::Arc;
use std::time::{Duration, SystemTime};

use anyhow::Result;
use rcgen::{CertificateParams, DnType, KeyPair, PKCS_ECDSA_P256_SHA256};
use rustls::sign::CertifiedKey;

/// Valid in every way but its issuer, so that only a check of the chain can reject it.
pub fn self_signed(names: Vec<String>) -> Result<Arc<CertifiedKey>> {
    const DAY: Duration = Duration::from_secs(24 * 60 * 60);
    let key = KeyPair::generate_for(&PKCS_ECDSA_P256_SHA256)?;
    let mut params = CertificateParams::new(names)?;
    params
        .distinguished_name
        .push(DnType::CommonName, "everyhop audit, untrusted");
    params.not_before = (SystemTime::now() - DAY).into();
    params.not_after = (SystemTime::now() + DAY).into();
    let chain = vec![params.self_signed(&key)?.into()];
    let provider = certs::Policy::default().provider();
    Ok(Arc::new(CertifiedKey::from_der(
        chain,
        key.into(),
        &provider,
    )?))
}
