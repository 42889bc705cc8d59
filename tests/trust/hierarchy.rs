//! Certificates and CRLs of any shape, sound or not.

use std::sync::Arc;

use harness::{Folder, Identity};
use rcgen::{
    BasicConstraints, CertificateParams, CertificateRevocationListParams, DnType, IsCa, Issuer,
    KeyIdMethod, KeyPair, KeyUsagePurpose, RevokedCertParams,
};
use time::{Duration, OffsetDateTime};

#[derive(Clone)]
pub struct Cert {
    pub pem: String,
    pub params: CertificateParams,
    pub key: Arc<KeyPair>,
}

/// A certificate that is about to be signed.
pub struct Draft {
    pub params: CertificateParams,
    pub key: Arc<KeyPair>,
}

pub fn in_days(days: i64) -> OffsetDateTime {
    OffsetDateTime::now_utc() + Duration::days(days)
}

pub fn ca(name: &str) -> Draft {
    let mut draft = draft(name, &[]);
    draft.params.is_ca = IsCa::Ca(BasicConstraints::Unconstrained);
    draft.params.key_usages = vec![KeyUsagePurpose::KeyCertSign, KeyUsagePurpose::CrlSign];
    draft
}

/// For a client, or for the server `localhost`.
pub fn leaf(name: &str) -> Draft {
    let mut draft = draft(name, &["localhost"]);
    draft.params.is_ca = IsCa::ExplicitNoCa;
    draft
}

fn draft(name: &str, hosts: &[&str]) -> Draft {
    let mut params =
        CertificateParams::new(Vec::from_iter(hosts.iter().map(|h| h.to_string()))).unwrap();
    params.distinguished_name.push(DnType::CommonName, name);
    params.not_before = in_days(-30);
    params.not_after = in_days(90);
    params.use_authority_key_identifier_extension = true;
    Draft {
        params,
        key: KeyPair::generate_for(&rcgen::PKCS_ECDSA_P256_SHA256)
            .unwrap()
            .into(),
    }
}

impl Draft {
    pub fn with(mut self, change: impl FnOnce(&mut CertificateParams)) -> Self {
        change(&mut self.params);
        self
    }

    pub fn expired(self) -> Self {
        self.with(|params| params.not_after = in_days(-1))
    }

    pub fn lasting_seconds(self, seconds: i64) -> Self {
        self.with(|params| {
            params.not_after = OffsetDateTime::now_utc() + Duration::seconds(seconds)
        })
    }

    pub fn self_signed(self) -> Cert {
        self.sign(None)
    }

    pub fn signed_by(self, issuer: &Cert) -> Cert {
        self.sign(Some(issuer))
    }

    pub fn sign(self, issuer: Option<&Cert>) -> Cert {
        let Self { mut params, key } = self;
        params.serial_number = Some(fastrand::u64(1 << 60..1 << 62).into());
        let certificate = match issuer {
            Some(issuer) => params.signed_by(&*key, &issuer.as_issuer()),
            None => params.self_signed(&*key),
        };
        Cert {
            pem: certificate.unwrap().pem(),
            params,
            key,
        }
    }
}

impl Cert {
    /// The same name and key, to be signed again.
    pub fn renewal(&self) -> Draft {
        Draft {
            params: self.params.clone(),
            key: self.key.clone(),
        }
    }

    /// A current CRL, as PEM. A higher number is a later one.
    pub fn crl(&self, number: u64, revoked: &[&Cert]) -> String {
        self.crl_with(number, revoked, |_| {})
    }

    pub fn crl_with(
        &self,
        number: u64,
        revoked: &[&Cert],
        change: impl FnOnce(&mut CertificateRevocationListParams),
    ) -> String {
        let entries = revoked.iter().map(|certificate| RevokedCertParams {
            serial_number: certificate.params.serial_number.clone().unwrap(),
            revocation_time: in_days(-21),
            reason_code: None,
            invalidity_date: None,
        });
        let mut params = CertificateRevocationListParams {
            this_update: in_days(-20) + Duration::minutes(number as i64),
            next_update: in_days(30),
            crl_number: number.into(),
            issuing_distribution_point: None,
            revoked_certs: entries.collect(),
            key_identifier_method: KeyIdMethod::Sha256,
        };
        change(&mut params);
        params.signed_by(&self.as_issuer()).unwrap().pem().unwrap()
    }

    /// Writes `NAME.pem`, with `issuers` after this certificate, and `NAME.key`.
    pub fn write(&self, folder: &Folder, name: &str, issuers: &[&Cert]) -> Identity {
        let key = folder.write(&format!("{name}.key"), self.key.serialize_pem());
        let cert = folder.write(&format!("{name}.pem"), self.pem.clone() + &bundle(issuers));
        Identity::read(&cert, &key)
    }

    /// It signs whatever its own usages say.
    fn as_issuer(&self) -> Issuer<'static, &KeyPair> {
        let mut params = self.params.clone();
        params.key_usages.clear();
        Issuer::new(params, &*self.key)
    }
}

pub fn bundle(certificates: &[&Cert]) -> String {
    certificates.iter().map(|it| it.pem.as_str()).collect()
}
