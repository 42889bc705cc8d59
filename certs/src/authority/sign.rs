//! Makes keys, CA certificates, leaves and revocation lists. No I/O happens here.

use std::time::Duration;

use anyhow::{Context, Result, ensure};
use rcgen::{
    BasicConstraints, CertificateParams, CertificateRevocationListParams, DistinguishedName,
    DnType, IsCa, Issuer, KeyIdMethod, KeyPair, KeyUsagePurpose, PublicKeyData, RevokedCertParams,
    RsaKeySize, SubjectPublicKeyInfo,
};
use rustls::pki_types::CertificateDer;
use rustls::pki_types::pem::PemObject;
use time::OffsetDateTime;

use super::ledger::Leaf;
use super::request::{Host, KeySource, KeyType, Request};
use super::role::Ca;

const CA_LIFETIME: Duration = Duration::from_secs(3650 * 24 * 60 * 60);
/// Validity starts this much early, for peers whose clocks are behind.
const CLOCK_SKEW: Duration = Duration::from_secs(60 * 60);

/// One CA of one generation, with its key.
pub struct Signer {
    pub ca: Ca,
    pub generation: u32,
    pub pem: String,
    issuer: Issuer<'static, KeyPair>,
    not_after: OffsetDateTime,
}

pub struct Signed {
    pub leaf: Leaf,
    pub cert_pem: String,
    pub key_pem: Option<String>,
}

impl Signer {
    pub fn generate(ca: Ca, generation: u32, key: KeyType, now: OffsetDateTime) -> Result<Self> {
        // Verifiers match a CRL to its CA by name, so no two CAs may share one.
        let name = format!(
            "everyhop {} CA {}",
            ca.title(),
            hex::encode(&serial()?[12..])
        );
        let mut params = params(&name, &serial()?, now, now + CA_LIFETIME);
        params.is_ca = IsCa::Ca(BasicConstraints::Constrained(0));
        params.key_usages = vec![KeyUsagePurpose::KeyCertSign, KeyUsagePurpose::CrlSign];
        let key = generate_key(key)?;
        let pem = params.self_signed(&key)?.pem();
        Self::from_pem(ca, generation, pem, &key.serialize_pem())
    }

    pub fn from_pem(ca: Ca, generation: u32, pem: String, key_pem: &str) -> Result<Self> {
        let der = CertificateDer::from_pem_slice(pem.as_bytes())?;
        let (_, parsed) = x509_parser::parse_x509_certificate(&der)?;
        let key = KeyPair::from_pem(key_pem)?;
        ensure!(
            parsed.public_key().raw == key.subject_public_key_info(),
            "the key does not match the certificate"
        );
        Ok(Self {
            ca,
            generation,
            not_after: parsed.validity().not_after.to_datetime(),
            issuer: Issuer::from_ca_cert_der(&der, key)?,
            pem,
        })
    }

    pub fn key_pem(&self) -> String {
        self.issuer.key().serialize_pem()
    }

    pub fn sign(&self, request: &Request, now: OffsetDateTime) -> Result<Signed> {
        let not_after = (now + request.lifetime).replace_nanosecond(0)?;
        ensure!(
            not_after <= self.not_after,
            "the CA expires on {}, before this certificate would; start `everyhop certs rotate`, \
             or choose a shorter --lifetime",
            self.not_after.date()
        );
        let serial = serial()?;
        let mut params = params(&request.name, &serial, now, not_after);
        params.is_ca = IsCa::ExplicitNoCa;
        params.key_usages = vec![KeyUsagePurpose::DigitalSignature];
        params.extended_key_usages = request.role.usages();
        params.use_authority_key_identifier_extension = true;
        let hosts = Vec::from_iter(request.hosts.iter().map(Host::to_string));
        for name in CertificateParams::new(hosts)?.subject_alt_names {
            if !params.subject_alt_names.contains(&name) {
                params.subject_alt_names.push(name);
            }
        }
        let mut key_pem = None;
        let cert = match &request.key {
            KeySource::Generate(key_type) => {
                let key = generate_key(*key_type)?;
                key_pem = Some(key.serialize_pem());
                params.signed_by(&key, &self.issuer)?
            }
            KeySource::Public(info) => {
                let key = SubjectPublicKeyInfo::from_der(&hex::decode(info)?)
                    .context("the key is not P-256, P-384, Ed25519 or RSA")?;
                params.signed_by(&key, &self.issuer)?
            }
        };
        let leaf = Leaf {
            request: request.clone(),
            serial: hex::encode(serial),
            generation: self.generation,
            not_after: not_after.unix_timestamp(),
            revoked: None,
        };
        let cert_pem = cert.pem();
        Ok(Signed {
            leaf,
            cert_pem,
            key_pem,
        })
    }

    /// This CA's revocation list. It lasts as long as the CA: it is handed out as a file, so a
    /// lapse would stop traffic and could fetch nothing newer.
    pub fn crl(&self, leaves: &[Leaf], number: u64, now: OffsetDateTime) -> Result<String> {
        let mut revoked_certs = Vec::new();
        for leaf in leaves {
            let is_ours = (leaf.request.role.ca(), leaf.generation) == (self.ca, self.generation);
            if let Some(revoked) = leaf.revoked.filter(|_| is_ours) {
                revoked_certs.push(RevokedCertParams {
                    serial_number: hex::decode(&leaf.serial)?.into(),
                    revocation_time: OffsetDateTime::from_unix_timestamp(revoked)?,
                    reason_code: None,
                    invalidity_date: None,
                });
            }
        }
        let params = CertificateRevocationListParams {
            // An expired CA still needs a well-formed list while it is rotated out.
            this_update: now.min(self.not_after) - CLOCK_SKEW,
            next_update: self.not_after,
            crl_number: number.into(),
            issuing_distribution_point: None,
            revoked_certs,
            key_identifier_method: KeyIdMethod::Sha256,
        };
        Ok(params.signed_by(&self.issuer)?.pem()?)
    }
}

fn params(
    name: &str,
    serial: &[u8],
    now: OffsetDateTime,
    not_after: OffsetDateTime,
) -> CertificateParams {
    let mut params = CertificateParams::default();
    params.distinguished_name = DistinguishedName::new();
    params.distinguished_name.push(DnType::CommonName, name);
    params.serial_number = Some(serial.to_vec().into());
    params.not_before = now - CLOCK_SKEW;
    params.not_after = not_after;
    params
}

/// A random serial number that is positive and has no leading zero, so it has one spelling.
fn serial() -> Result<[u8; 16]> {
    let mut bytes = [0; 16];
    aws_lc_rs::rand::fill(&mut bytes).context("the system has no randomness")?;
    bytes[0] = bytes[0] & 0x3f | 0x40;
    Ok(bytes)
}

fn generate_key(key_type: KeyType) -> Result<KeyPair> {
    let rsa = |size| KeyPair::generate_rsa_for(&rcgen::PKCS_RSA_SHA256, size);
    Ok(match key_type {
        KeyType::P256 => KeyPair::generate_for(&rcgen::PKCS_ECDSA_P256_SHA256),
        KeyType::Rsa2048 => rsa(RsaKeySize::_2048),
        KeyType::Rsa3072 => rsa(RsaKeySize::_3072),
        KeyType::Rsa4096 => rsa(RsaKeySize::_4096),
    }?)
}
