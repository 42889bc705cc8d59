//! Makes the impostor's certificates. Each has one fault, so that nothing else can get it refused.

use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::{Duration, SystemTime};

use anyhow::{Context, Result, ensure};
use certs::{Files, Identity};
use rcgen::{CertificateParams, DnType, ExtendedKeyUsagePurpose, KeyPair, KeyUsagePurpose};
use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, CertificateRevocationListDer, PrivateKeyDer};
use rustls::sign::CertifiedKey;
use x509_parser::prelude::{CertificateRevocationList, FromDer};

use super::series::Case;
use crate::untrusted_cert;

const HOUR: Duration = Duration::from_secs(60 * 60);
const WRONG_NAME: &str = "wrong-name.everyhop-audit.invalid";

pub struct Certificates {
    pub name: Option<String>,
    pub given: Option<Identity>,
    pub issuer: Option<Issuer>,
}

/// A CA that the peer trusts. The keys of what it issues never leave memory.
pub struct Issuer {
    signer: rcgen::Issuer<'static, KeyPair>,
    chain: Vec<CertificateDer<'static>>,
    /// One that its CRL already lists, so the peer needs no new CRL.
    revoked_serial: Option<Vec<u8>>,
}

impl Certificates {
    pub fn cases(&self) -> Vec<Case> {
        match (&self.given, &self.issuer) {
            (Some(_), _) => vec![Case::Given],
            (None, None) => vec![Case::Untrusted],
            (None, Some(issuer)) => {
                let mut cases = vec![Case::Untrusted, Case::WrongName, Case::Expired];
                cases.extend(issuer.revoked_serial.as_ref().map(|_| Case::Revoked));
                cases.push(Case::Valid);
                cases
            }
        }
    }

    /// `names` are those that the peer may have dialled.
    pub fn make(&self, case: Case, mut names: Vec<String>) -> Result<Arc<CertifiedKey>> {
        names.splice(..0, self.name.clone());
        match (&self.given, &self.issuer) {
            (Some(identity), _) => Ok(identity.certified()),
            (_, Some(issuer)) if case != Case::Untrusted => issuer.issue(case, names),
            _ => untrusted_cert::self_signed(names),
        }
    }
}

impl Issuer {
    pub fn load(cert: &Path, key: &Path, crls: &[PathBuf]) -> Result<Self> {
        let mut files = Files::default();
        let identity = Identity::read(&mut files, cert, key)?;
        let ca = identity.leaf();
        ensure!(
            ca.is_ca,
            "{} is not a CA's certificate, so it can issue none",
            cert.display()
        );
        let unusable = || format!("the key in {} cannot sign certificates", key.display());
        let key = PrivateKeyDer::from_pem_slice(&files.read(key)?).with_context(unusable)?;
        let key = KeyPair::try_from(&key).with_context(unusable)?;
        let mut revoked_serial = None;
        for crl in crls {
            revoked_serial = revoked_serial.or(first_revoked(&files.read(crl)?, &ca.subject));
        }
        ensure!(
            crls.is_empty() || revoked_serial.is_some(),
            "no CRL lists a certificate from {:?}, so the impostor has no revoked serial number to \
             use; revoke any certificate of that CA first, or give no CRL",
            ca.subject
        );
        let chain = identity.certified().cert.clone();
        Ok(Self {
            signer: rcgen::Issuer::from_ca_cert_der(&chain[0], key)?,
            chain,
            revoked_serial,
        })
    }

    fn issue(&self, case: Case, names: Vec<String>) -> Result<Arc<CertifiedKey>> {
        let names = if case == Case::WrongName {
            vec![WRONG_NAME.to_owned()]
        } else {
            names
        };
        let mut params = CertificateParams::new(names)?;
        params
            .distinguished_name
            .push(DnType::CommonName, "everyhop audit, impostor");
        let now = SystemTime::now();
        let start = if case == Case::Expired {
            now - 48 * HOUR
        } else {
            now - HOUR
        };
        params.not_before = start.into();
        params.not_after = (start + 2 * HOUR).into();
        params.key_usages = vec![KeyUsagePurpose::DigitalSignature];
        params.extended_key_usages = vec![ExtendedKeyUsagePurpose::ServerAuth];
        params.use_authority_key_identifier_extension = true;
        params.serial_number = self
            .revoked_serial
            .clone()
            .filter(|_| case == Case::Revoked)
            .map(Into::into);
        let key = KeyPair::generate_for(&rcgen::PKCS_ECDSA_P256_SHA256)?;
        let leaf = params.signed_by(&key, &self.signer)?.into();
        let chain = [vec![leaf], self.chain.clone()].concat();
        let provider = certs::Policy::default().provider();
        Ok(CertifiedKey::from_der(chain, key.into(), &provider)?.into())
    }
}

/// `file` holds CRLs in PEM, or one in DER.
fn first_revoked(file: &[u8], issuer: &str) -> Option<Vec<u8>> {
    let blocks = CertificateRevocationListDer::pem_slice_iter(file).flatten();
    blocks.chain([file.to_vec().into()]).find_map(|der| {
        let (_, crl) = CertificateRevocationList::from_der(&der).ok()?;
        let first = crl.iter_revoked_certificates().next();
        Some(
            first
                .filter(|_| crl.issuer().to_string() == issuer)?
                .raw_serial()
                .to_vec(),
        )
    })
}
