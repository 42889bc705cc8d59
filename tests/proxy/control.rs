//! `everyhop ctl`: seeing connections, killing them, and draining targets.

use std::fs;
use std::io::Write;
use std::os::unix::fs::PermissionsExt;
use std::os::unix::net::UnixStream;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::SeqCst;
use std::thread;

use harness::{Client, End, Peer, Process, Run, Server, Signal, echo, everyhop, wait_until};
use serde_json::{Value, json};

use crate::rig::{Mode, Rig, ask, assert_mentions, connect_from, is_served, logged};

fn listed(rig: &Rig, flags: &str) -> Vec<Value> {
    let list = rig.ctl(&format!("connections --json {flags}")).json();
    list.as_array().unwrap().clone()
}

/// Starts `drain --wait`, and returns once the target is drained.
fn start_draining(rig: &Rig, target: impl std::fmt::Display) -> Process {
    let waiting = everyhop(&format!("ctl {} drain {target} --wait", rig.control())).start();
    wait_until("the drain", || {
        rig.ctl("status --json").json()["drained"] != json!([])
    });
    waiting
}

/// Sets its flag when dropped, so that a failed assertion also stops the load.
struct StopOnDrop<'a>(&'a AtomicBool);

impl Drop for StopOnDrop<'_> {
    fn drop(&mut self) {
        self.0.store(true, SeqCst);
    }
}

#[test]
fn under_load_a_target_is_drained_and_a_noisy_client_is_stopped_with_no_other_failure() {
    let rig = Rig::reencrypt();
    let [a, b] = ['a', 'b'].map(|tag| rig.tagged_target(tag));
    let flags = format!(
        "--target {} --client-ca {} --config {} {} --threads 2",
        b.addr(),
        rig.pki.ca,
        rig.write_file(""),
        rig.control()
    );
    let proxy = rig.proxy(a.addr(), &flags);
    let address = proxy.addr();
    let client = |name| {
        rig.client()
            .identity(&rig.pki.leaf(name).hosts(&[]).issue())
    };
    let [shop, till, noisy] = ["shop", "till", "noisy"].map(client);
    let reaches = |client: &Client| ask(&mut client.connect(address).unwrap());
    let stop = AtomicBool::new(false);
    thread::scope(|scope| {
        let _stop = StopOnDrop(&stop);
        for client in [&shop, &shop, &till] {
            scope.spawn(|| {
                while !stop.load(SeqCst) {
                    let mut stream = client.connect(address).unwrap();
                    ask(&mut stream);
                    assert!((0..20).all(|_| stream.echoes()));
                    stream.half_close().unwrap();
                    assert_eq!(stream.receive_all().1, End::Clean);
                }
            });
        }
        let drained = rig.ctl(&format!("drain {} --wait --json", a.addr())).json();
        assert_eq!(drained["open_connections"], 0);
        assert!((0..10).all(|_| reaches(&till) == 'b'));
        rig.ctl(&format!("resume {}", a.addr())).success();
        wait_until("the resumed target to serve", || reaches(&till) == 'a');

        let mut hoard = Vec::from([(); 40].map(|()| noisy.connect(address).unwrap()));
        hoard.iter_mut().for_each(|stream| _ = ask(stream));
        let all = listed(&rig, "");
        assert_eq!(
            all.iter().filter(|it| it["identity"] == "CN=noisy").count(),
            40
        );

        rig.write_file("max-connections-per-client = 15");
        proxy.reload();
        wait_until("the limit to apply", || {
            listed(&rig, "--client CN=noisy").len() == 15
        });
        assert!(!is_served(&noisy, address));
        assert_eq!(
            rig.ctl("kill --client noisy").success(),
            "Killed 15 connections.\n"
        );
        assert!(hoard.iter_mut().all(|stream| !stream.echoes()));
    });
    for (action, subject) in [("drain", a.addr().to_string()), ("kill", "noisy".into())] {
        let line = proxy.wait_for_log_where(action, |line| line["action"] == action);
        assert_eq!(line["subject"], subject);
        assert_eq!(line["caller_uid"], rustix::process::geteuid().as_raw());
    }
}

#[test]
fn a_connection_is_listed_and_killed_by_its_id_or_its_address() {
    let rig = Rig::new(Mode::Offload);
    let target = rig.target(echo);
    let proxy = rig.proxy(target.addr(), &rig.control());
    let mut open = [1, 1, 2].map(|host| {
        let socket = connect_from([127, 0, 0, host], &proxy);
        let mut stream = rig.client().handshake(socket).unwrap();
        assert!(stream.echoes());
        stream
    });
    let first = &listed(&rig, "--client 127.0.0.1")[0];
    assert_eq!(
        first["client"],
        open[0].tcp().local_addr().unwrap().to_string()
    );
    assert_eq!(first["target"], target.addr().to_string());
    assert_eq!(
        [&first["bytes_from_client"], &first["bytes_to_client"]],
        [4, 4]
    );
    assert!(first["identity"].is_null() && first["age_seconds"].is_f64());
    assert_eq!(listed(&rig, "--client 127.0.0.0/24").len(), 3);
    let id = first["id"].as_str().unwrap();
    assert_mentions(rig.ctl("connections").success(), &[id, "localhost"]);

    rig.ctl(&format!("kill {id}")).success();
    assert_eq!(open[0].receive_all().1, End::Reset);
    assert_eq!(logged(&proxy, "killed")["id"], id);
    assert_mentions(
        rig.ctl(&format!("kill {id}")).failure(1),
        &["ctl connections"],
    );
    rig.ctl("kill --client 127.0.0.2").success();
    assert_eq!(open[2].receive_all().1, End::Reset);
    assert!(open[1].echoes());
}

#[test]
fn a_drain_lasts_through_a_reload_and_a_replacement_and_ctl_covers_both_processes() {
    let rig = Rig::passthrough();
    let [a, b] = ['a', 'b'].map(|tag| rig.tagged_target(tag));
    let proxy = rig.balancer(&[&a, &b], &rig.control());
    let mut old = [(); 2].map(|()| rig.connect(&proxy));
    assert_eq!(old.each_mut().map(ask), ['a', 'b']);
    let mut waiting = start_draining(&rig, a.addr());
    assert_eq!(proxy.metric("everyhop_proxy_target_drained"), 1.0);
    rig.retarget(&proxy, &[&b]);
    rig.retarget(&proxy, &[&a, &b]);
    assert_eq!(rig.tags(&proxy, 3), "bbb");

    proxy.signal(Signal::USR2);
    proxy.wait_for_log("replaced");
    assert_eq!(rig.tags(&proxy, 3), "bbb");
    assert_eq!(
        rig.ctl("status --json").json()["replaced_pids"],
        json!([proxy.pid()])
    );
    let mut new = rig.connect(&proxy);
    assert_eq!(ask(&mut new), 'b');
    wait_until("three connections", || listed(&rig, "").len() == 3);
    let hurried = rig.ctl(&format!("drain {} --wait --timeout 0s", a.addr()));
    assert_mentions(hurried.failure(1), &["1 of its connections"]);
    assert!(waiting.is_running() && old[0].echoes());

    let id = listed(
        &rig,
        &format!("--client {}", old[0].tcp().local_addr().unwrap()),
    )[0]["id"]
        .take();
    rig.ctl(&format!("kill {id}")).success();
    assert_mentions(waiting.finish().success(), &["0 connections"]);
    assert!(old[1].echoes() && new.echoes());
    rig.ctl(&format!("resume {}", a.addr())).success();
    assert!(rig.tags(&proxy, 2).contains('a'));

    drop(old);
    let handover = rig
        .pki
        .folder
        .path(&format!("control.sock.{}", proxy.pid()));
    wait_until("the old socket to go", || !fs::exists(&handover).unwrap());
}

#[test]
fn a_replaced_process_that_cannot_be_reached_is_named_and_waited_for() {
    let rig = Rig::passthrough();
    let target = rig.tagged_target('a');
    let proxy = rig.proxy(target.addr(), &rig.control());
    let mut open = rig.connect(&proxy);
    ask(&mut open);
    proxy.signal(Signal::USR2);
    proxy.wait_for_log("replaced");
    fs::remove_file(
        rig.pki
            .folder
            .path(&format!("control.sock.{}", proxy.pid())),
    )
    .unwrap();

    let mut waiting = start_draining(&rig, target.addr());
    assert_mentions(
        rig.ctl("connections").failure(1),
        &[&proxy.pid().to_string()],
    );
    assert!(waiting.is_running());
    drop(open);
    waiting.finish().success();
}

#[test]
fn a_name_drains_each_of_its_addresses_and_failing_open_does_not_use_them() {
    let rig = Rig::passthrough();
    let target = rig.target(echo);
    let name = format!("LocalHost:{}", target.addr().port());
    let proxy = Server::start(&format!(
        "proxy --listen 127.0.0.1:0 --target {name} {}",
        rig.control()
    ));
    rig.ctl(&format!("drain {name}")).success();
    assert!(!is_served(&rig.client(), proxy.addr()));
    assert_mentions(&logged(&proxy, "no_target")["error"], &["drained"]);
    let by_address = rig.ctl(&format!("resume {}", target.addr()));
    assert_mentions(by_address.failure(1), &["as part of localhost:"]);
    rig.ctl(&format!("resume {name}")).success();
    assert!(is_served(&rig.client(), proxy.addr()));
}

#[test]
fn a_wrong_command_names_the_fix() {
    let rig = Rig::passthrough();
    let target = rig.target(echo);
    assert_mentions(
        rig.ctl("status").failure(1),
        &["no such socket", "--control"],
    );
    let mut proxy = rig.proxy(target.addr(), &rig.control());
    proxy.wait_for_log("control socket");
    assert_mentions(
        rig.ctl("drain api:443").failure(1),
        &["api:443", &target.addr().to_string()],
    );
    assert_mentions(rig.ctl("kill 10.0.0.7").failure(2), &["--client"]);
    assert_mentions(rig.ctl("kill").failure(2), &["--client"]);
    assert_mentions(everyhop("ctl status").run().failure(2), &["--control"]);
    proxy.kill();
    assert_mentions(rig.ctl("status").failure(1), &["is it running"]);
}

#[test]
fn the_socket_is_its_owners_alone_and_bad_callers_hold_nothing_up() {
    let rig = Rig::passthrough();
    let target = rig.target(echo);
    let proxy = rig.proxy(target.addr(), &format!("{} --threads 1", rig.control()));
    let path = rig.pki.folder.path("control.sock");
    assert_eq!(
        fs::metadata(&path).unwrap().permissions().mode() & 0o777,
        0o600
    );
    let mut open = rig.connect(&proxy);
    let endless = vec![b'x'; 100_000];
    let requests: [&[u8]; 5] = [
        b"",
        b"{\"kill\":",
        b"\xff\n",
        b"{\"connections\":\"all\"}\n",
        &endless,
    ];
    let _callers = requests.repeat(10).into_iter().map(|request| {
        let mut caller = UnixStream::connect(&path).unwrap();
        _ = caller.write_all(request);
        caller
    });
    let _callers = Vec::from_iter(_callers);
    assert!(open.echoes());
    assert_eq!(listed(&rig, "").len(), 1);
}

#[test]
fn a_drained_name_covers_its_addresses_under_any_spelling() {
    let rig = Rig::passthrough();
    let [a, b] = ['a', 'b'].map(|tag| rig.tagged_target(tag));
    let name = format!("localhost:{}", a.addr().port());
    let by_address = format!(
        "[[listener]]\nname = 'a'\nlisten = '127.0.0.1:0'\ntarget = ['{}', '{}']\n",
        a.addr(),
        b.addr()
    );
    let file = rig.write_file(&format!(
        "{by_address}[[listener]]\nname = 'b'\nlisten = '127.0.0.1:0'\ntarget = '{name}'"
    ));
    let proxy = Server::start(&format!("proxy --config {file} {}", rig.control()));
    let mut open = [(); 2].map(|()| rig.connect(&proxy));
    assert_eq!(
        String::from_iter(open.iter_mut().map(ask))
            .matches('a')
            .count(),
        1
    );

    let drained = rig.ctl(&format!("drain {name} --json")).json();
    assert_eq!(drained["open_connections"], 1);
    assert_eq!(rig.tags(&proxy, 4), "bbbb");
    rig.write_file(&by_address);
    proxy.reload();
    assert_eq!(rig.tags(&proxy, 4), "bbbb");
    assert_mentions(
        rig.ctl(&format!("resume {}", a.addr())).failure(1),
        &[&name],
    );
    rig.ctl(&format!("resume {name}")).success();
    assert!(rig.tags(&proxy, 4).contains('a'));
}
