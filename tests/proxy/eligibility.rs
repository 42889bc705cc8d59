//! Which targets get connections: weight 0, backups, failing closed, caps, and weights of groups.

use std::time::Duration;

use harness::{End, Nginx, Peer, Server, Target, wait_until};

use crate::rig::{
    Mode, Rig, answer_with, ask, assert_mentions, is_served, logged, wait_for_targets,
};

const QUICK_CHECKS: &str = "--health-interval 50ms --slow-start 0s";

/// A tagged target whose check fails while a file exists, though it still serves.
struct Checked {
    target: Target,
    checks: Nginx,
}

impl Checked {
    fn new(rig: &Rig, tag: char) -> Self {
        Self {
            target: rig.tagged_target(tag),
            checks: Nginx::plain("if (-f $document_root/down) { return 503; } return 200;"),
        }
    }

    fn settings(&self) -> String {
        format!(
            "target = '{}'\nhealth-path = '/'\nhealth-port = {}\n",
            self.target.addr(),
            self.checks.addr().port()
        )
    }

    fn fail(&self) {
        self.checks.folder.write("down", "");
    }
}

fn proxy_with(rig: &Rig, toml: &str) -> Server {
    let (file, flags) = (rig.write_file(toml), rig.flags());
    Server::start(&format!("proxy --config {file} {flags} {QUICK_CHECKS}"))
}

#[test]
fn a_backup_serves_only_while_no_target_is_healthy_and_weight_0_never_does() {
    let rig = Rig::new(Mode::Offload);
    let [main, backup, idle] = ['m', 'b', 'z'].map(|tag| rig.tagged_target(tag));
    let address = main.addr();
    let others = format!(
        "--backup-target {} --target {}=0",
        backup.addr(),
        idle.addr()
    );
    let proxy = rig.proxy(address, &format!("{others} {QUICK_CHECKS}"));
    wait_for_targets(&proxy, "healthy", 3);
    assert_eq!(rig.tags(&proxy, 3), "mmm");
    drop(main);
    assert_eq!(rig.tags(&proxy, 3), "bbb");
    let main = Target::tcp_at(address, |stream| answer_with('m', stream));
    wait_for_targets(&proxy, "healthy", 3);
    assert_eq!(rig.tags(&proxy, 3), "mmm");

    let series = |name| format!("everyhop_proxy_target_{name}{{target=\"{address}\"}}");
    assert_eq!(proxy.metric(&series("connections_total")), 6.0);
    assert_eq!(proxy.metric(&series("healthy")), 1.0);
    proxy.wait_for_metric(&series("bytes_total"), 12);
    drop((main, backup));
    assert!(!is_served(&rig.client(), proxy.addr()));
    logged(&proxy, "no_target");
}

#[test]
fn failing_closed_refuses_and_close_unhealthy_resets() {
    let rig = Rig::new(Mode::Offload);
    let checked = Checked::new(&rig, 'a');
    let settings = format!(
        "listen = '127.0.0.1:0'\nclose-unhealthy = true\n{}",
        checked.settings()
    );
    let proxy = proxy_with(&rig, &settings);
    let mut before = rig.connect(&proxy);
    assert_eq!(ask(&mut before), 'a');
    checked.fail();
    assert_eq!(before.receive_all().1, End::Reset);
    logged(&proxy, "target_unhealthy");

    // A connection that failing open lets through is not closed for the same failure.
    let mut after = rig.connect(&proxy);
    assert_eq!(ask(&mut after), 'a');
    rig.write_file(&format!("{settings}fail-open = false"));
    proxy.reload();
    assert!(after.echoes());
    assert!(!is_served(&rig.client(), proxy.addr()));
    assert_mentions(
        &logged(&proxy, "no_target")["error"],
        &["--fail-open=false"],
    );
}

#[test]
fn a_full_target_gets_no_more_and_its_backup_stays_unused() {
    let rig = Rig::reencrypt();
    let [a, b, backup] = ['a', 'b', 'x'].map(|tag| rig.tagged_target(tag));
    let flags = format!(
        "--target {}=100 --backup-target {} --target-max-connections 2",
        b.addr(),
        backup.addr()
    );
    let proxy = rig.proxy(a.addr(), &flags);
    let mut open = Vec::from([(); 4].map(|()| rig.connect(&proxy)));
    assert_eq!(String::from_iter(open.iter_mut().map(ask)), "bbaa");
    assert!(rig.client().connect(proxy.addr()).is_err());
    logged(&proxy, "targets_full");
    assert_eq!(proxy.metric("everyhop_proxy_target_connections_open"), 4.0);
    open.pop();
    wait_until("a free place", || {
        rig.client().connect(proxy.addr()).is_ok()
    });
}

#[test]
fn groups_share_a_route_by_weight_while_they_are_healthy() {
    let rig = Rig::new(Mode::Offload);
    let [stable, canary] = ['s', 'c'].map(|tag| Checked::new(&rig, tag));
    let settings = |weights: &str| {
        format!(
            "[group.stable]\n{}[group.canary]\n{}\
             [[listener]]\nlisten = '127.0.0.1:0'\ngroup = {{ {weights} }}",
            stable.settings(),
            canary.settings()
        )
    };
    let proxy = proxy_with(&rig, &settings("stable = 90, canary = 10"));
    assert_eq!(rig.tags(&proxy, 20).matches('c').count(), 2);
    let mut open = rig.connect(&proxy);
    assert_eq!(ask(&mut open), 's');

    rig.write_file(&settings("stable = 0, canary = 1"));
    proxy.reload();
    assert_eq!(rig.tags(&proxy, 3), "ccc");
    assert!(open.echoes());

    rig.write_file(&settings("stable = 1, canary = 99"));
    proxy.reload();
    canary.fail();
    wait_for_targets(&proxy, "unhealthy", 1);
    assert_eq!(rig.tags(&proxy, 3), "sss");
}

#[test]
fn an_https_check_works_on_a_target_that_speaks_only_http2() {
    let rig = Rig::reencrypt();
    let nginx = Nginx::start(
        "http2",
        "location = /ok { return 200; } location / { return 503; }",
    );
    let only_h2 = Server::start(&format!(
        "proxy --listen 127.0.0.1:0 --mode offload --allow-plaintext --alpn h2 {} --target {}",
        rig.target_identity.flags(),
        nginx.addr()
    ));
    let passing = rig.proxy(only_h2.addr(), "--health-path /ok");
    passing.wait_for_log("target healthy");
    let failing = rig.proxy(only_h2.addr(), "--health-path /down");
    assert_mentions(&failing.wait_for_log("target unhealthy")["error"], &["503"]);
}

#[test]
fn failing_closed_holds_the_first_clients_until_a_check_has_passed() {
    let rig = Rig::new(Mode::Offload);
    let target = rig.tagged_target('a');
    for (status, is_healthy) in [(503, false), (200, true)] {
        let slow_checks = Target::tcp(move |mut stream| {
            stream.receive(1)?;
            std::thread::sleep(Duration::from_millis(700));
            stream.send(format!("HTTP/1.1 {status} X\r\ncontent-length: 0\r\n\r\n").as_bytes())?;
            stream.receive_all();
            Ok(())
        });
        let flags = format!(
            "--fail-open=false --health-path /primary --health-port {}",
            slow_checks.addr().port()
        );
        let proxy = rig.proxy(target.addr(), &flags);
        if is_healthy {
            assert_eq!(rig.tags(&proxy, 1), "a");
        } else {
            assert!(!is_served(&rig.client(), proxy.addr()));
            assert_eq!(target.accepted(), 0);
        }
    }
}
