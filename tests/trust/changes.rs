//! When trust changes, by a reload or with time, sessions and open connections follow.

use harness::{Client, End, Peer, Server, Target, echo, everyhop, wait_until};
use rustls::HandshakeKind;

use crate::case::{Case, is_answered, is_echoed};
use crate::hierarchy::{bundle, ca, leaf};

/// Long enough for a loaded machine to connect twice.
const SECONDS: i64 = 10;

#[test]
fn removing_a_ca_drains_its_clients_and_a_later_crl_still_reaches_them() {
    let [old, new] = ["old", "new"].map(|name| ca(name).self_signed());
    let peer = leaf("peer").signed_by(&old);
    for drain_timeout in ["1s", "1h"] {
        let case = Case::new(&[&peer], &[&old, &new]).with_crls(old.crl(1, &[]) + &new.crl(1, &[]));
        let target = Target::tcp(echo);
        let proxy = Server::start(&format!(
            "{} --drain-timeout {drain_timeout}",
            case.proxy_line(&target)
        ));
        let kept = leaf("kept")
            .signed_by(&new)
            .write(&case.pki.folder, "kept", &[]);
        let mut kept = Client::new(&case.pki)
            .identity(&kept)
            .connect(proxy.addr())
            .unwrap();
        let mut removed = case.client().connect(proxy.addr()).unwrap();
        assert!(kept.echoes() && removed.echoes());

        case.pki.folder.write("cas.pem", &new.pem);
        proxy.wait_for_log("draining a client");
        let mut outcome = "drained";
        if drain_timeout == "1h" {
            assert!(removed.echoes());
            case.pki
                .folder
                .write("crls.pem", old.crl(2, &[&peer]) + &new.crl(1, &[]));
            outcome = "client_revoked";
        }
        assert_eq!(removed.receive_all().1, End::Reset);
        proxy.wait_for_log_where(outcome, |line| line["outcome"] == outcome);
        assert!(kept.echoes());
    }
}

#[test]
fn adding_client_ca_drains_the_clients_that_have_no_certificate() {
    let root = ca("root").self_signed();
    let case = Case::new(&[&leaf("peer").signed_by(&root)], &[&root]);
    let target = Target::tcp(echo);
    let config = case.pki.folder.write("both.toml", "");
    let start = |line: String| {
        let line = line.replace(&case.flags("client-"), "");
        let server = Server::start(&format!("{line} --config {config} --drain-timeout 2s"));
        (
            Client::new(&case.pki).connect(server.addr()).unwrap(),
            server,
        )
    };
    let (mut to_proxy, _proxy) = start(case.proxy_line(&target));
    let (mut to_backend, _backend) = start(case.backend_line());
    assert!(to_proxy.echoes() && is_answered(&mut to_backend));

    case.pki.folder.write("both.toml", "client-ca = 'cas.pem'");
    assert_eq!(to_proxy.receive_all().1, End::Reset);
    to_backend.receive_all();
    assert!(!is_answered(&mut to_backend));
}

#[test]
fn the_backend_and_its_admin_endpoint_close_the_clients_of_a_removed_ca() {
    let [old, new] = ["old", "new"].map(|name| ca(name).self_signed());
    let case = Case::new(&[&leaf("peer").signed_by(&old)], &[&old, &new]);
    let backend = Server::start(&format!(
        "{} --idle-timeout 1h --admin 127.0.0.1:0 {} {}",
        case.backend_line(),
        case.own.flags_for("admin"),
        case.flags("admin-client-")
    ));
    let mut open =
        [backend.addr(), backend.admin()].map(|addr| case.client().connect(addr).unwrap());
    assert!(open.iter_mut().all(is_answered));
    case.pki.folder.write("cas.pem", &new.pem);
    assert_eq!(open[0].receive_all().1, End::Clean);
    wait_until("the admin endpoint to close", || !is_answered(&mut open[1]));
}

#[test]
fn removing_a_targets_ca_drains_its_connections() {
    let [old, new] = ["old", "new"].map(|name| ca(name).self_signed());
    let case = Case::new(&[&leaf("peer").signed_by(&old)], &[&old, &new]);
    let target = Target::tls(&case.peer).serve(echo);
    let proxy = Server::start(&(case.reencrypt_line(&target) + " --drain-timeout 1s"));
    let mut open = Client::new(&case.pki).connect(proxy.addr()).unwrap();
    assert!(open.echoes());
    case.pki.folder.write("cas.pem", &new.pem);
    assert_eq!(open.receive_all().1, End::Reset);
    proxy.wait_for_log("draining a target");
}

#[test]
fn a_ca_that_expires_while_the_server_runs_admits_nobody_more() {
    let root = ca("root").lasting_seconds(SECONDS).self_signed();
    let case = Case::new(&[&leaf("peer").signed_by(&root)], &[&root]);
    let target = Target::tcp(echo);
    let proxy = Server::start(&(case.proxy_line(&target) + " --drain-timeout 1s"));
    let client = case.client();
    let mut open = client.connect(proxy.addr()).unwrap();
    assert!(open.echoes());
    assert_eq!(open.receive_all().1, End::Reset);
    assert!(!is_echoed(&client, &proxy) && !is_echoed(&case.client(), &proxy));
}

#[test]
fn a_client_resumes_only_until_its_intermediate_expires() {
    let root = ca("root").self_signed();
    let issuing = ca("issuing").lasting_seconds(SECONDS).signed_by(&root);
    let case = Case::new(&[&leaf("peer").signed_by(&issuing), &issuing], &[&root]);
    let target = Target::tcp(echo);
    let proxy = Server::start(&case.proxy_line(&target));
    let clients = [case.client(), case.client().tls12()];
    for client in &clients {
        assert!(is_echoed(client, &proxy));
        let mut again = client.connect(proxy.addr()).unwrap();
        assert!(again.echoes());
        assert_eq!(again.conn.handshake_kind(), Some(HandshakeKind::Resumed));
    }
    wait_until("the expiry", || {
        clients.iter().all(|client| !is_echoed(client, &proxy))
    });
    // Only a full handshake finds this cause.
    proxy.wait_for_line(r#"the CA \"CN=issuing\" expired"#);
}

#[test]
fn the_proxy_resumes_with_a_target_only_until_its_intermediate_expires() {
    let root = ca("root").self_signed();
    let issuing = ca("issuing").lasting_seconds(SECONDS).signed_by(&root);
    let case = Case::new(&[&leaf("peer").signed_by(&issuing), &issuing], &[&root]);
    let target = Target::tls(&case.peer).serve(echo);
    let proxy = Server::start(&case.reencrypt_line(&target));
    let client = Client::new(&case.pki);
    wait_until("the expiry", || !is_echoed(&client, &proxy));
    assert!(
        proxy
            .logs()
            .iter()
            .any(|line| line["target_resumed"] == true)
    );
    proxy.wait_for_line(r#"the CA \"CN=issuing\" expired"#);
}

#[test]
fn the_systems_roots_are_read_on_each_load() {
    let [old, new] = ["old", "new"].map(|name| ca(name).self_signed());
    let case = Case::new(&[&leaf("peer").signed_by(&new)], &[&old]);
    let target = Target::tls(&case.peer).serve(echo);
    let line = case
        .reencrypt_line(&target)
        .replace(&case.flags("target-"), "");
    let proxy = Server::from_command(everyhop(&line).env("SSL_CERT_FILE", &case.ca));
    for (roots, is_trusted) in [
        (&[&old][..], false),
        (&[&old, &new], true),
        (&[&old], false),
    ] {
        case.pki.folder.write("cas.pem", bundle(roots));
        proxy.reload();
        assert_eq!(is_echoed(&Client::new(&case.pki), &proxy), is_trusted);
    }
}
