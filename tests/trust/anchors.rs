//! What is in a CA file is checked like the rest of a chain.

use rcgen::ExtendedKeyUsagePurpose::CodeSigning;
use rcgen::KeyUsagePurpose::{CrlSign, KeyAgreement, KeyEncipherment};
use rcgen::{BasicConstraints, GeneralSubtree, IsCa, NameConstraints};

use crate::case::{Case, assert_says};
use crate::hierarchy::{Draft, ca, in_days, leaf};

type Flaw = fn(Draft) -> Draft;

const FLAWS: [(Flaw, &str); 6] = [
    (Draft::expired, "expired at"),
    (
        |ca| ca.with(|p| p.not_before = in_days(1)),
        "not valid until",
    ),
    (
        |ca| ca.with(|p| p.is_ca = IsCa::ExplicitNoCa),
        "is not a CA",
    ),
    (
        |ca| ca.with(|p| p.key_usages = vec![CrlSign]),
        "keyCertSign",
    ),
    (
        |ca| ca.with(|p| p.extended_key_usages = vec![CodeSigning]),
        "was not issued for",
    ),
    (
        |ca| ca.with(|p| p.name_constraints = only("other.example")),
        "name constraints",
    ),
];

fn only(domain: &str) -> Option<NameConstraints> {
    Some(NameConstraints {
        permitted_subtrees: vec![GeneralSubtree::DnsName(domain.into())],
        excluded_subtrees: Vec::new(),
    })
}

#[test]
fn a_flawed_root_admits_nobody_even_through_an_intermediate_in_the_file() {
    let other = ca("other").self_signed();
    for (flaw, cause) in FLAWS {
        let root = flaw(ca("root")).self_signed();
        let issuing = ca("issuing").signed_by(&root);
        let peer = leaf("peer").signed_by(&issuing);
        Case::new(&[&peer, &issuing], &[&other, &root]).assert_refused(cause);
        Case::new(&[&peer], &[&issuing, &other, &root]).assert_refused(cause);
    }
}

#[test]
fn a_flawed_intermediate_admits_nobody_whether_it_is_sent_or_in_the_file() {
    let root = ca("root").self_signed();
    for (flaw, cause) in FLAWS {
        let issuing = flaw(ca("issuing")).signed_by(&root);
        let peer = leaf("peer").signed_by(&issuing);
        Case::new(&[&peer, &issuing], &[&root]).assert_refused(cause);
        Case::new(&[&peer], &[&root, &issuing]).assert_refused(cause);
    }
}

#[test]
fn an_intermediate_alone_admits_its_own_peers_and_no_others() {
    let root = ca("root").self_signed();
    let [ours, theirs] = ["ours", "theirs"].map(|name| ca(name).signed_by(&root));
    let case = Case::new(&[&leaf("peer").signed_by(&ours)], &[&ours]);
    case.assert_admitted();
    case.with_crls(ours.crl(1, &[])).assert_admitted();
    let outsider = leaf("peer").signed_by(&theirs);
    Case::new(&[&outsider, &theirs, &root], &[&ours]).assert_refused("untrusted CA");
}

#[test]
fn a_leaf_in_the_ca_file_signs_no_identity() {
    let root = ca("root").self_signed();
    for signer in [leaf("shop").signed_by(&root), leaf("shop").self_signed()] {
        let admin = leaf("admin").signed_by(&signer);
        Case::new(&[&admin], &[&signer, &root]).assert_refused("is not a CA");
    }
}

#[test]
fn a_path_length_in_the_ca_file_holds() {
    let last = |draft: Draft| draft.with(|p| p.is_ca = IsCa::Ca(BasicConstraints::Constrained(0)));
    let root = ca("root").self_signed();
    let middle = last(ca("middle")).signed_by(&root);
    let issuing = ca("issuing").signed_by(&middle);
    let peer = leaf("peer").signed_by(&issuing);
    Case::new(&[&peer, &issuing], &[&middle]).assert_refused("path length");
    Case::new(&[&peer], &[&issuing, &middle, &root]).assert_refused("path length");
    Case::new(&[&leaf("peer").signed_by(&middle)], &[&middle, &root]).assert_admitted();
}

#[test]
fn a_ca_that_was_renewed_admits_beside_its_expired_copy() {
    let old = ca("root").expired().self_signed();
    let new = old
        .renewal()
        .with(|p| p.not_after = in_days(90))
        .self_signed();
    let peer = leaf("peer").signed_by(&old);
    Case::new(&[&peer], &[&old, &new]).assert_admitted();
    Case::new(&[&peer], &[&new, &old]).assert_admitted();
}

#[test]
fn a_client_needs_digital_signature() {
    let root = ca("root").self_signed();
    for usage in [KeyEncipherment, KeyAgreement] {
        let peer = leaf("peer").with(|p| p.key_usages = vec![usage]);
        let case = Case::new(&[&peer.signed_by(&root)], &[&root]);
        assert_says(&case.as_proxy_client().unwrap_err(), "digitalSignature");
        assert_says(&case.as_backend_client().unwrap_err(), "digitalSignature");
    }
}

#[test]
fn name_constraints_cover_a_common_name_that_is_a_host_name() {
    let root = ca("root").with(|p| p.name_constraints = only("shop.example"));
    let root = root.self_signed();
    let verdict = |name| {
        let peer = leaf(name).with(|p| p.subject_alt_names.clear());
        Case::new(&[&peer.signed_by(&root)], &[&root]).as_proxy_client()
    };
    assert_eq!(verdict("till.shop.example"), Ok(()));
    assert_says(
        &verdict("admin.bank.example").unwrap_err(),
        "name constraints",
    );
}

fn self_signed(flags: &str) -> Case {
    Case::from_openssl(&[
        &format!(
            "openssl req -x509 -newkey rsa:2048 -nodes -keyout peer.key -out peer.pem -subj /CN=localhost {flags}"
        ),
        "cp peer.pem cas.pem",
    ])
}

#[test]
fn a_self_signed_certificate_is_trusted_as_itself_with_its_name_and_dates() {
    let case = self_signed("-addext subjectAltName=DNS:localhost");
    case.assert_admitted();

    let other = self_signed("-addext subjectAltName=DNS:localhost");
    case.pki.folder.copy("cas.pem", &other.ca);
    case.assert_refused("untrusted CA");

    let misnamed = self_signed("-addext subjectAltName=DNS:other.example");
    assert_says(
        &misnamed.as_target().unwrap_err(),
        "set --target-name other.example",
    );
    assert_says(&self_signed("").as_target().unwrap_err(), "subjectAltName");

    let expired = leaf("peer").expired().self_signed();
    Case::new(&[&expired], &[&expired, &ca("other").self_signed()]).assert_refused("expired at");
}
