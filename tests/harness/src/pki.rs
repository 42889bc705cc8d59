//! A throwaway certificate authority, and sound or faulty certificates from it.
//!
//! It shares no code with `everyhop certs`, so a mistake there cannot hide itself.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use rcgen::{
    BasicConstraints, CertificateParams, CertificateRevocationListParams, CertifiedIssuer, DnType,
    ExtendedKeyUsagePurpose, IsCa, KeyIdMethod, KeyPair, KeyUsagePurpose, RevokedCertParams,
    SanType,
};
use rustls::RootCertStore;
use rustls::crypto::aws_lc_rs::sign::any_supported_type;
use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, PrivateKeyDer};
use rustls::sign::{CertifiedKey, SingleCertAndKey};
use time::{Duration, OffsetDateTime};

use crate::folder::Folder;

/// One CA. For a certificate from the wrong CA, make a second `Pki`.
pub struct Pki {
    /// The path of the CA's certificate.
    pub ca: String,
    /// Where its files are. Tests may keep their own files there too.
    pub folder: Folder,
    issuer: CertifiedIssuer<'static, KeyPair>,
}

impl Pki {
    pub fn new() -> Self {
        let serial = next_serial();
        let mut params = params(&format!("test CA {serial}"), &[], serial);
        params.is_ca = IsCa::Ca(BasicConstraints::Unconstrained);
        params.key_usages = vec![KeyUsagePurpose::KeyCertSign, KeyUsagePurpose::CrlSign];
        let issuer = CertifiedIssuer::self_signed(params, p256()).unwrap();
        let folder = Folder::new();
        let ca = folder.write("ca.pem", issuer.pem());
        Self { ca, folder, issuer }
    }

    /// A sound P-256 identity for `localhost`, `127.0.0.1` and `::1`, good for a server or a
    /// client, in `NAME.pem` and `NAME.key`. Issuing a name again replaces its files.
    pub fn issue(&self, name: &str) -> Identity {
        self.leaf(name).issue()
    }

    /// Like `issue`, with changes: `pki.leaf("old").expired().issue()`.
    pub fn leaf(&self, name: &str) -> Leaf<'_> {
        Leaf {
            pki: self,
            name: name.to_owned(),
            hosts: ["localhost", "127.0.0.1", "::1"].map(String::from).into(),
            days_left: 90,
            key: p256,
        }
    }

    /// Writes or replaces `crl.pem`, and returns its path.
    pub fn crl(&self, revoked: &[&Identity]) -> String {
        self.write_crl("crl.pem", revoked, Duration::days(60))
    }

    /// A CRL whose next update was due yesterday.
    pub fn lapsed_crl(&self) -> String {
        self.write_crl("lapsed-crl.pem", &[], Duration::days(-1))
    }

    pub fn write_crl(&self, file: &str, revoked: &[&Identity], time_left: Duration) -> String {
        self.write_serials(
            file,
            revoked.iter().map(|identity| identity.serial),
            time_left,
        )
    }

    /// A CRL of this many certificates that nobody has.
    pub fn long_crl(&self, entries: u64) -> String {
        let serials = (0..entries).map(|number| (1 << 60) + number * 7919);
        self.write_serials(&format!("{entries}.crl"), serials, Duration::days(60))
    }

    fn write_serials(
        &self,
        file: &str,
        serials: impl Iterator<Item = u64>,
        time_left: Duration,
    ) -> String {
        let now = OffsetDateTime::now_utc();
        let revoked_certs = serials.map(|serial| RevokedCertParams {
            serial_number: serial.into(),
            revocation_time: now - Duration::hours(1),
            reason_code: None,
            invalidity_date: None,
        });
        let params = CertificateRevocationListParams {
            this_update: now - Duration::days(7),
            next_update: now + time_left,
            crl_number: next_serial().into(),
            issuing_distribution_point: None,
            revoked_certs: revoked_certs.collect(),
            key_identifier_method: KeyIdMethod::Sha256,
        };
        let crl = params.signed_by(&self.issuer).unwrap();
        self.folder.write(file, crl.pem().unwrap())
    }

    /// Writes the CA's private key, and returns its path.
    pub fn ca_key(&self) -> String {
        self.folder
            .write("ca.key", self.issuer.key().serialize_pem())
    }

    pub fn roots(&self) -> RootCertStore {
        let mut roots = RootCertStore::empty();
        roots.add(self.issuer.der().clone()).unwrap();
        roots
    }
}

impl Default for Pki {
    fn default() -> Self {
        Self::new()
    }
}

/// A certificate that is about to be issued.
#[must_use]
pub struct Leaf<'a> {
    pki: &'a Pki,
    name: String,
    hosts: Vec<String>,
    days_left: i64,
    key: fn() -> KeyPair,
}

impl Leaf<'_> {
    /// The DNS names, IP addresses and URIs that it is valid for.
    pub fn hosts(mut self, hosts: &[&str]) -> Self {
        self.hosts = hosts.iter().map(|&host| host.to_owned()).collect();
        self
    }

    pub fn days_left(mut self, days: i64) -> Self {
        self.days_left = days;
        self
    }

    pub fn expired(self) -> Self {
        self.days_left(-1)
    }

    /// A 2048-bit RSA key.
    pub fn rsa(mut self) -> Self {
        self.key = || KeyPair::generate_for(&rcgen::PKCS_RSA_SHA256).unwrap();
        self
    }

    pub fn issue(self) -> Identity {
        let serial = next_serial();
        let mut params = params(&self.name, &self.hosts, serial);
        params.not_after = OffsetDateTime::now_utc() + Duration::days(self.days_left);
        params.use_authority_key_identifier_extension = true;
        params.key_usages = vec![KeyUsagePurpose::DigitalSignature];
        params.extended_key_usages = vec![
            ExtendedKeyUsagePurpose::ServerAuth,
            ExtendedKeyUsagePurpose::ClientAuth,
        ];
        let key = (self.key)();
        let certificate = params.signed_by(&key, &self.pki.issuer).unwrap();
        let (folder, name) = (&self.pki.folder, &self.name);
        Identity {
            key: folder.write(&format!("{name}.key"), key.serialize_pem()),
            cert: folder.write(&format!("{name}.pem"), certificate.pem()),
            der: certificate.der().clone(),
            issuers: Vec::new(),
            serial,
        }
    }
}

/// A certificate and its key. `cert` and `key` are paths.
#[derive(Clone, Debug)]
pub struct Identity {
    pub cert: String,
    pub key: String,
    pub der: CertificateDer<'static>,
    pub serial: u64,
    issuers: Vec<CertificateDer<'static>>,
}

impl Identity {
    /// A pair that no [`Pki`] made, and so none can revoke.
    pub fn read(cert: &str, key: &str) -> Self {
        let mut chain = CertificateDer::pem_file_iter(cert)
            .unwrap()
            .map(Result::unwrap);
        Self {
            cert: cert.to_owned(),
            key: key.to_owned(),
            der: chain.next().unwrap(),
            serial: 0,
            issuers: chain.collect(),
        }
    }

    /// `--cert F --key F`, which curl and redis-cli take too.
    pub fn flags(&self) -> String {
        format!("--cert {} --key {}", self.cert, self.key)
    }

    /// `--PREFIX-cert F --PREFIX-key F`.
    pub fn flags_for(&self, prefix: &str) -> String {
        format!("--{prefix}-cert {} --{prefix}-key {}", self.cert, self.key)
    }

    pub fn chain(&self) -> Vec<CertificateDer<'static>> {
        [std::slice::from_ref(&self.der), &self.issuers].concat()
    }

    /// Presents the chain, whatever is wrong with it.
    pub(crate) fn resolver(&self) -> Arc<SingleCertAndKey> {
        let key = any_supported_type(&self.private_key()).unwrap();
        Arc::new(CertifiedKey::new(self.chain(), key).into())
    }

    pub fn private_key(&self) -> PrivateKeyDer<'static> {
        PrivateKeyDer::from_pem_file(&self.key).unwrap()
    }
}

fn params(common_name: &str, hosts: &[String], serial: u64) -> CertificateParams {
    let now = OffsetDateTime::now_utc();
    let (uris, hosts): (Vec<_>, Vec<_>) = hosts.iter().cloned().partition(|it| it.contains("://"));
    let mut params = CertificateParams::new(hosts).unwrap();
    let uris = uris.into_iter().map(|uri| uri.try_into().unwrap());
    params.subject_alt_names.extend(uris.map(SanType::URI));
    params
        .distinguished_name
        .push(DnType::CommonName, common_name);
    params.serial_number = Some(serial.into());
    params.not_before = now - Duration::days(30);
    params.not_after = now + Duration::days(365);
    params
}

fn p256() -> KeyPair {
    KeyPair::generate_for(&rcgen::PKCS_ECDSA_P256_SHA256).unwrap()
}

fn next_serial() -> u64 {
    static NEXT: AtomicU64 = AtomicU64::new(0x1000);
    NEXT.fetch_add(1, Ordering::Relaxed)
}
