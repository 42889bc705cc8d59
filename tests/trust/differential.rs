//! On random PKIs we agree with `openssl verify -partial_chain`, except where docs/certificates.md
//! says that we are stricter. `HARNESS_PKIS=2000` runs more than the quick sample.

use std::sync::{Arc, LazyLock};

use fastrand::Rng;
use harness::{Folder, openssl};
use rcgen::ExtendedKeyUsagePurpose::{Any, ClientAuth, CodeSigning, ServerAuth};
use rcgen::KeyUsagePurpose::{
    CrlSign, DigitalSignature, KeyAgreement, KeyCertSign, KeyEncipherment,
};
use rcgen::{BasicConstraints, GeneralSubtree, IsCa, KeyPair, NameConstraints};

use crate::case::Case;
use crate::hierarchy::{Cert, Draft, bundle, ca, in_days, leaf};

/// RSA keys are slow to make, so each level reuses one.
static RSA_KEYS: LazyLock<[Arc<KeyPair>; 5]> = LazyLock::new(|| {
    [(); 5].map(|()| {
        KeyPair::generate_for(&rcgen::PKCS_RSA_SHA256)
            .unwrap()
            .into()
    })
});

struct Scenario {
    /// From the root down to the leaf.
    line: Vec<Cert>,
    sent: Vec<Cert>,
    /// Each with its level in `line`, if it has that level's name and key.
    ca_file: Vec<(Cert, Option<usize>)>,
    crls: Vec<String>,
    /// The levels whose certificate the issuer's newest CRL lists.
    revoked: Vec<usize>,
    newest_crl_has_lapsed: bool,
}

#[test]
fn we_admit_whom_openssl_would() {
    let count = std::env::var("HARNESS_PKIS").map_or(80, |count| count.parse().unwrap());
    let first = seed::get();
    let [mut admitted, mut refused, mut stricter] = [0; 3];
    for number in first..first + count {
        let scenario = Scenario::new(&mut Rng::with_seed(number));
        let case = scenario.case();
        for (purpose, ours) in [
            ("sslclient", case.as_proxy_client()),
            ("sslserver", case.as_target()),
        ] {
            let in_file = scenario.ca_file.iter().map(|(ca, _)| ca).collect();
            let theirs = scenario.openssl(&case, purpose, in_file, scenario.sent.iter().collect());
            let whole_file = scenario.openssl_to_the_top_of_the_file(&case, purpose);
            let context =
                format!("PKI {number}, {purpose}: {ours:?}, but {theirs:?}, {whole_file:?}");
            match (&ours, &theirs) {
                (Ok(()), _) => {
                    assert!(theirs.is_ok() && whole_file.is_ok(), "{context}");
                    admitted += 1;
                }
                (Err(_), Err(_)) => refused += 1,
                (Err(why), Ok(())) => {
                    assert!(
                        whole_file.is_err() || scenario.is_documented(why),
                        "{context}"
                    );
                    stricter += 1;
                }
            }
            let flags = if purpose == "sslserver" {
                "--host localhost"
            } else {
                "--purpose client"
            };
            assert_eq!(
                case.inspected(flags).is_ok(),
                ours.is_ok(),
                "inspect, {context}"
            );
        }
    }
    println!("both admit {admitted}, both refuse {refused}, only OpenSSL admits {stricter}");
    assert!(admitted > count / 3 && refused > count / 3);
}

impl Scenario {
    fn new(rng: &mut Rng) -> Self {
        let depth = pick(rng, &[0, 1, 1, 2, 2, 2, 3, 3, 3, 4]);
        let mut line: Vec<Cert> = Vec::new();
        for level in 0..=depth {
            let draft = if level < depth {
                random_ca(rng, level)
            } else {
                random_leaf(rng)
            };
            let certificate = vary(rng, draft, level).sign(line.last());
            line.push(certificate);
        }

        let mut ca_file = Vec::new();
        let chosen = if rng.bool() {
            0
        } else {
            rng.usize(..depth.max(1))
        };
        for (level, certificate) in line.iter().enumerate() {
            let issuer = level.checked_sub(1).map(|above| &line[above]);
            if level == chosen || one_in(rng, if level < depth { 3 } else { 15 }) {
                ca_file.push((certificate.clone(), Some(level)));
            }
            if level < depth && one_in(rng, 12) {
                ca_file.push((certificate.renewal().expired().sign(issuer), Some(level)));
            }
        }
        let mut crls = Vec::new();
        let has_crls = depth > 0 && rng.bool();
        // One is unrelated, and one is a CA of the line that was renewed with a new key.
        for name in ["other".to_owned(), format!("ca {}", rng.usize(..=depth))] {
            if one_in(rng, 3) {
                let other = ca(&name).self_signed();
                crls.extend(has_crls.then(|| other.crl(50, &[&line[depth]])));
                ca_file.push((other, None));
            }
        }

        let mut revoked = Vec::new();
        let mut newest_crl_has_lapsed = false;
        for level in (0..depth).filter(|_| has_crls) {
            let count = pick(rng, &[0, 1, 1, 1, 1, 1, 1, 1, 1, 2, 2, 2, 2, 3, 3, 3]);
            for number in 1..=count {
                let is_listed = one_in(rng, 7);
                let has_lapsed = one_in(rng, 14);
                let listed = Vec::from_iter(is_listed.then_some(&line[level + 1]));
                crls.push(line[level].crl_with(number, &listed, |crl| {
                    crl.next_update = in_days(if has_lapsed { -1 } else { 30 });
                }));
                if number == count {
                    revoked.extend(is_listed.then_some(level + 1));
                    newest_crl_has_lapsed |= has_lapsed;
                }
            }
        }

        let is_sent = |level: &usize| one_in(rng, 12) == (*level == 0);
        let mut sent: Vec<_> = (0..depth)
            .rev()
            .filter(is_sent)
            .map(|at| line[at].clone())
            .collect();
        if one_in(rng, 5) {
            rng.shuffle(&mut sent);
        }
        rng.shuffle(&mut ca_file);
        rng.shuffle(&mut crls);
        Self {
            line,
            sent,
            ca_file,
            crls,
            revoked,
            newest_crl_has_lapsed,
        }
    }

    fn leaf(&self) -> &Cert {
        self.line.last().unwrap()
    }

    fn case(&self) -> Case {
        let chain: Vec<_> = [self.leaf()].into_iter().chain(&self.sent).collect();
        let case = Case::new(
            &chain,
            &Vec::from_iter(self.ca_file.iter().map(|(ca, _)| ca)),
        );
        match self.crls.is_empty() {
            true => case,
            false => case.with_crls(self.crls.concat()),
        }
    }

    fn is_in_file(&self, level: usize) -> bool {
        self.ca_file.iter().any(|(_, own)| *own == Some(level))
    }

    fn openssl(
        &self,
        case: &Case,
        purpose: &str,
        trusted: Vec<&Cert>,
        sent: Vec<&Cert>,
    ) -> Result<(), String> {
        let folder = Folder::new();
        let mut line = format!(
            "verify -partial_chain -show_chain -no-CApath -no-CAstore -purpose {purpose} -CAfile {}",
            folder.write("trusted.pem", bundle(&trusted))
        );
        if !sent.is_empty() {
            line += &format!(" -untrusted {}", folder.write("sent.pem", bundle(&sent)));
        }
        if purpose == "sslserver" {
            line += " -verify_hostname localhost";
        }
        let leaf = folder.write("leaf.pem", &self.leaf().pem);
        let chain = openssl(&format!("{line} {leaf}"));
        let (true, Some(crl)) = (chain.status.success(), &case.crl) else {
            return chain.status.success().then_some(()).ok_or(chain.stderr);
        };
        // It wants a CRL for the anchor too, and cannot verify one unless the anchor is a root.
        let top = chain.stdout.matches("depth=").count() - 1;
        let checked = openssl(&format!("{line} -crl_check_all -CRLfile {crl} {leaf}"));
        let lacks_only_the_anchors =
            top + 1 < self.line.len() && checked.stderr.contains(&format!(" at {top} depth"));
        (checked.status.success() || lacks_only_the_anchors)
            .then_some(())
            .ok_or(checked.stderr)
    }

    /// OpenSSL stops at the first CA of the file. To make it check the CAs above that one as we
    /// do, those whose issuer is in the file are given to it as if the peer had sent them.
    fn openssl_to_the_top_of_the_file(&self, case: &Case, purpose: &str) -> Result<(), String> {
        let has_issuer =
            |level: &Option<usize>| level.is_some_and(|at| at > 0 && self.is_in_file(at - 1));
        let (lower, top): (Vec<_>, Vec<_>) = self
            .ca_file
            .iter()
            .partition(|(_, level)| has_issuer(level));
        let is_replaced =
            |sent: &&Cert| lower.iter().any(|(ca, _)| Arc::ptr_eq(&ca.key, &sent.key));
        let sent = self.sent.iter().filter(|sent| !is_replaced(sent));
        let sent = sent.chain(lower.iter().map(|(ca, _)| ca)).collect();
        self.openssl(case, purpose, top.iter().map(|(ca, _)| ca).collect(), sent)
    }

    /// The rest of the list in docs/certificates.md. Each needs both the cause and our words for it.
    fn is_documented(&self, why: &str) -> bool {
        let leaf = &self.leaf().params;
        let depth = self.line.len() - 1;
        let is_revoked_in_file = self.revoked.iter().any(|level| self.is_in_file(*level));
        depth > 0 && self.is_in_file(depth)
            || is_revoked_in_file && why.contains("is revoked")
            || self.newest_crl_has_lapsed && (why.contains("lapsed") || why.contains("is revoked"))
            || leaf.key_usages == [KeyAgreement] && why.contains("digitalSignature")
            || matches!(leaf.is_ca, IsCa::Ca(_)) && why.contains("CA:TRUE")
    }
}

fn random_ca(rng: &mut Rng, level: usize) -> Draft {
    ca(&format!("ca {level}")).with(|params| {
        if one_in(rng, 5) {
            params.is_ca = IsCa::Ca(BasicConstraints::Constrained(rng.u8(..4)));
        } else if one_in(rng, 40) {
            params.is_ca = IsCa::ExplicitNoCa;
        }
        if one_in(rng, 8) {
            let usages = [
                &[][..],
                &[CrlSign],
                &[KeyCertSign],
                &[KeyCertSign, CrlSign, DigitalSignature],
            ];
            params.key_usages = pick(rng, &usages).to_vec();
        }
        if one_in(rng, 8) {
            let subtrees = |domains: &[&str]| {
                domains
                    .iter()
                    .map(|it| GeneralSubtree::DnsName(it.to_string()))
                    .collect()
            };
            let permitted = [
                &[][..],
                &["localhost"],
                &["localhost", "shop.example"],
                &["shop.example"],
            ];
            params.name_constraints = Some(NameConstraints {
                permitted_subtrees: subtrees(pick(rng, &permitted)),
                excluded_subtrees: subtrees(&[pick(
                    rng,
                    &["a.example", "b.example", "till.shop.example", "localhost"],
                )]),
            });
        }
    })
}

fn random_leaf(rng: &mut Rng) -> Draft {
    leaf(pick(
        rng,
        &["peer", "till.shop.example", "admin.bank.example"],
    ))
    .with(|params| {
        if one_in(rng, 8) {
            params.subject_alt_names.clear();
        }
        if one_in(rng, 20) {
            params.is_ca = IsCa::Ca(BasicConstraints::Unconstrained);
        }
        if one_in(rng, 3) {
            let usages = [
                DigitalSignature,
                DigitalSignature,
                DigitalSignature,
                KeyEncipherment,
                KeyAgreement,
                CrlSign,
            ];
            params.key_usages = vec![pick(rng, &usages)];
        }
    })
}

/// Varies what CAs and leaves have in common.
fn vary(rng: &mut Rng, mut draft: Draft, level: usize) -> Draft {
    match rng.u8(..6) {
        0 => draft.key = RSA_KEYS[level].clone(),
        1 => {
            draft.key = KeyPair::generate_for(&rcgen::PKCS_ECDSA_P384_SHA384)
                .unwrap()
                .into()
        }
        2 => draft.key = KeyPair::generate_for(&rcgen::PKCS_ED25519).unwrap().into(),
        3 if rng.bool() => {
            draft.key = KeyPair::generate_for(&rcgen::PKCS_ECDSA_P521_SHA512)
                .unwrap()
                .into()
        }
        _ => {}
    }
    match rng.u8(..40) {
        0 => draft.params.not_after = in_days(-1),
        1 => draft.params.not_before = in_days(1),
        _ => {}
    }
    if one_in(rng, 8) {
        let both = &[ServerAuth, ClientAuth][..];
        let usages = [
            both,
            both,
            both,
            &[ServerAuth],
            &[ClientAuth],
            &[CodeSigning],
            &[Any],
        ];
        draft.params.extended_key_usages = pick(rng, &usages).to_vec();
    }
    draft
}

fn one_in(rng: &mut Rng, count: u32) -> bool {
    rng.u32(..count) == 0
}

fn pick<T: Clone>(rng: &mut Rng, choices: &[T]) -> T {
    choices[rng.usize(..choices.len())].clone()
}
