//! Draining on SIGTERM, and replacing the binary on SIGUSR2.

use std::fs;
use std::os::unix::fs::symlink;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::thread;

use harness::{
    End, Peer, Port, Server, Signal, binary, command, connect, echo, http_get, wait_until,
};

use crate::rig::{Rig, ask, is_served, logged};

#[test]
fn sigterm_closes_the_listener_and_waits_for_open_connections() {
    for rig in Rig::each_mode() {
        let (target, port) = (rig.target(echo), Port::reserve());
        let (listen, flags) = (port.addr(), rig.flags());
        let mut proxy = Server::start(&format!(
            "proxy --listen {listen} --target {} {flags}",
            target.addr()
        ));
        let mut open = rig.connect(&proxy);

        proxy.signal(Signal::TERM);
        wait_until("the listener to close", || connect(listen).is_err());
        assert_eq!(http_get(proxy.admin(), "/readyz").0, 503);
        assert_eq!(http_get(proxy.admin(), "/healthz").0, 200);
        assert!(open.echoes());

        open.half_close().unwrap();
        assert_eq!(open.receive_all().1, End::Clean);
        proxy.finish().success();
        logged(&proxy, "closed");
    }
}

#[test]
fn the_drain_timeout_ends_connections_uncleanly() {
    let rig = Rig::reencrypt();
    let target = rig.target(echo);
    let mut proxy = rig.proxy(target.addr(), "--drain-timeout 200ms");
    let mut open = rig.connect(&proxy);
    assert!(open.echoes());
    proxy.terminate().success();
    assert_eq!(open.receive_all().1, End::Reset);
    logged(&proxy, "drained");
}

#[test]
fn a_connection_that_is_still_opening_at_the_stop_is_logged() {
    let rig = Rig::reencrypt();
    let target = rig.target(echo);
    let mut proxy = rig.proxy(target.addr(), "--drain-timeout 100ms");
    let _silent = connect(proxy.addr()).unwrap();
    proxy.wait_for_metric("everyhop_connections_open", 1);
    proxy.terminate().success();
    logged(&proxy, "drained");
}

#[test]
fn during_the_drain_delay_clients_are_served_and_a_second_signal_ends_it() {
    let rig = Rig::passthrough();
    let target = rig.target(echo);
    let mut proxy = rig.proxy(target.addr(), "--drain-delay 1h");
    let admin = proxy.admin();
    proxy.signal(Signal::TERM);
    wait_until("/readyz to fail", || http_get(admin, "/readyz").0 == 503);
    assert!(is_served(&rig.client(), proxy.addr()));
    proxy.terminate().success();
}

#[test]
fn replacing_the_binary_refuses_no_connection_and_drops_none() {
    let rig = Rig::reencrypt();
    let target = rig.target(echo);
    let mut proxy = rig.proxy(target.addr(), "");
    let (addr, admin) = (proxy.addr(), proxy.admin());
    let mut open = rig.connect(&proxy);

    let is_over = AtomicBool::new(false);
    thread::scope(|scope| {
        let visits = scope.spawn(|| {
            while !is_over.load(SeqCst) {
                assert!(is_served(&rig.client(), addr));
            }
        });
        proxy.signal(Signal::USR2);
        harness::poll(harness::DEADLINE, || proxy.logs_with("draining").pop());
        is_over.store(true, SeqCst);
        visits.join().unwrap();
    });
    let successor = proxy.wait_for_log("replaced")["pid"].as_u64().unwrap();
    assert_ne!(successor, u64::from(proxy.pid()));

    assert!(open.echoes() && proxy.is_running());
    drop(open);
    assert!(proxy.wait().success());
    assert!(is_served(&rig.client(), addr));
    assert_eq!(http_get(admin, "/readyz").0, 200);
}

#[test]
fn a_replacement_runs_the_file_that_is_installed_now_and_one_that_fails_changes_nothing() {
    let rig = Rig::passthrough();
    let target = rig.target(echo);
    let installed = rig.pki.folder.path("everyhop");
    let install = |program: &std::path::Path| {
        _ = fs::remove_file(&installed);
        symlink(program, &installed).unwrap();
    };
    install(&binary());
    let line = format!(
        "{installed} proxy --listen 127.0.0.1:0 --target {}",
        target.addr()
    );
    let mut proxy = Server::from_command(&mut command(&line));

    for (count, broken) in (1..).zip(["/bin/false", "/no/such/program"]) {
        install(broken.as_ref());
        proxy.signal(Signal::USR2);
        proxy.wait_for_logs("was not replaced", count);
        assert!(is_served(&rig.client(), proxy.addr()));
    }

    install(&binary());
    proxy.signal(Signal::USR2);
    assert!(proxy.wait().success());
    assert!(is_served(&rig.client(), proxy.addr()));
}

#[test]
fn each_listener_keeps_its_own_port_through_a_replacement() {
    let rig = Rig::passthrough();
    let (a, b) = (rig.tagged_target('a'), rig.tagged_target('b'));
    let [first, second] = [('a', &a), ('b', &b)].map(|(name, target)| {
        let target = target.addr();
        format!("[[listener]]\nname = '{name}'\nlisten = '127.0.0.1:0'\ntarget = '{target}'\n")
    });
    let mut proxy = rig.proxy_from(&first);
    rig.write_file(&format!("{second}{first}"));
    proxy.reload();

    proxy.signal(Signal::USR2);
    assert!(proxy.wait().success());
    for name in ['a', 'b'] {
        let addr = proxy.listener(&name.to_string());
        assert_eq!(ask(&mut rig.client().connect(addr).unwrap()), name);
    }
    proxy.wait_until_ready();
}
