//! Which target a new connection reaches.

use std::net::{Ipv4Addr, SocketAddr};

use harness::{End, Peer, Pki, Port, Server, Target, connect, everyhop, wait_until};

use crate::rig::{Rig, access_log, answer_with, ask, logged, wait_for_targets};

fn share(tags: &str, tag: char) -> usize {
    tags.matches(tag).count()
}

#[test]
fn round_robin_follows_the_weights_across_workers() {
    for rig in Rig::each_mode() {
        let (light, heavy) = (rig.tagged_target('l'), rig.tagged_target('h'));
        let more = format!("--target {}=3 --threads 3", heavy.addr());
        let tags = rig.tags(&rig.proxy(light.addr(), &more), 24);
        assert_eq!((share(&tags, 'l'), share(&tags, 'h')), (6, 18));
    }
}

#[test]
fn least_connections_avoids_the_busy_target() {
    let rig = Rig::passthrough();
    let (a, b) = (rig.tagged_target('a'), rig.tagged_target('b'));
    let proxy = rig.balancer(&[&a, &b], "--balance least-connections");
    let open = || {
        let mut stream = rig.connect(&proxy);
        (ask(&mut stream), stream)
    };
    let mut streams: Vec<_> = (0..8).map(|_| open()).collect();
    streams.retain(|(tag, _)| *tag == 'a');
    assert_eq!(streams.len(), 4);
    proxy.wait_for_metric("everyhop_connections_open", 4);
    assert_eq!([(); 4].map(|()| open()).map(|(tag, _)| tag), ['b'; 4]);
}

#[test]
fn a_source_address_keeps_its_target_on_every_instance_and_when_another_leaves() {
    let rig = Rig::passthrough();
    let [a, b, c] = ['a', 'b', 'c'].map(|tag| rig.tagged_target(tag));
    let flags = "--balance source-address --accept-proxy-protocol 127.0.0.1";
    let tags = |proxy: &Server| -> String {
        let tag = |host: u8| {
            let mut socket = connect(proxy.addr()).unwrap();
            let header = format!(
                "PROXY TCP4 192.0.2.{host} 192.0.2.200 {} 443\r\n",
                fastrand::u16(1..)
            );
            socket.send(header.as_bytes()).unwrap();
            ask(&mut rig.client().handshake(socket).unwrap())
        };
        (0..60).map(tag).collect()
    };
    let proxy = rig.balancer(&[&a, &b, &c], flags);
    let before = tags(&proxy);
    assert!("abc".chars().all(|tag| before.contains(tag)), "{before}");
    assert_eq!(tags(&rig.balancer(&[&c, &b, &a], flags)), before);

    rig.retarget(&proxy, &[&a, &b]);
    for (was, is) in before.chars().zip(tags(&proxy).chars()) {
        assert!(is != 'c' && (is == was || was == 'c'));
    }
}

#[test]
fn a_client_never_notices_targets_that_fail_before_its_first_byte() {
    let (rig, other) = (Rig::reencrypt(), Pki::new());
    let refusing = Port::reserve();
    let closing = Target::tcp(|_| Ok(()));
    let silent =
        Target::tcp(|mut stream| std::io::copy(&mut stream, &mut std::io::sink()).map(drop));
    let impostor = Target::tls(&other.issue("impostor")).serve(|stream| answer_with('i', stream));
    let sound = rig.tagged_target('s');
    let failing = [closing.addr(), silent.addr(), impostor.addr(), sound.addr()];
    let targets = failing.map(|addr| format!("--target {addr}")).join(" ");
    let flags = format!("{targets} --health-check none --connect-timeout 2s");
    let proxy = rig.proxy(refusing.addr(), &flags);

    assert_eq!(rig.tags(&proxy, 4), "ssss");
    let attempts = |line: &serde_json::Value| line["attempts"].as_u64().unwrap();
    assert!(access_log(&proxy, 4).iter().any(|line| attempts(line) > 1));
}

#[test]
fn a_removed_target_gets_no_new_connection_and_keeps_its_open_ones() {
    for rig in Rig::each_mode() {
        let (removed, kept) = (rig.tagged_target('r'), rig.tagged_target('k'));
        let proxy = rig.balancer(&[&removed], "--threads 2 --warm-connections 8");
        // Enough to leave warm connections waiting, in `reencrypt`.
        assert_eq!(rig.tags(&proxy, 10), "r".repeat(10));
        let mut open = rig.connect(&proxy);
        assert_eq!(ask(&mut open), 'r');
        // This one is accepted before the removal, and says hello after it.
        let early = connect(proxy.addr()).unwrap();

        rig.retarget(&proxy, &[&kept]);
        assert_eq!(ask(&mut rig.client().handshake(early).unwrap()), 'k');
        assert_eq!(rig.tags(&proxy, 10), "k".repeat(10));
        assert!(open.echoes());
        wait_for_targets(&proxy, "draining", 1);

        // Not even as a last resort.
        drop(kept);
        wait_until("the warm connections to go", || {
            rig.client()
                .connect(proxy.addr())
                .map_or(true, |mut stream| {
                    let answer = stream.send(b"?").and_then(|()| stream.receive(1));
                    answer.inspect(|tag| assert_eq!(tag, b"k")).is_err()
                })
        });
        drop(open);
        wait_for_targets(&proxy, "draining", 0);
    }
}

#[test]
fn a_removed_targets_connections_end_at_the_drain_timeout() {
    let rig = Rig::passthrough();
    let (removed, kept) = (rig.tagged_target('r'), rig.tagged_target('k'));
    let proxy = rig.balancer(&[&removed], "--drain-timeout 300ms");
    let mut open = rig.connect(&proxy);
    assert_eq!(ask(&mut open), 'r');
    rig.retarget(&proxy, &[&kept]);
    assert_eq!(open.receive_all().1, End::Reset);
    logged(&proxy, "drained");
}

#[test]
fn a_new_target_ramps_up() {
    let rig = Rig::passthrough();
    let (old, new) = (rig.tagged_target('o'), rig.tagged_target('n'));
    for (slow_start, expected) in [("1h", 1..=3), ("0s", 20..=20)] {
        let proxy = rig.balancer(&[&old], &format!("--slow-start {slow_start}"));
        rig.retarget(&proxy, &[&old, &new]);
        let tags = rig.tags(&proxy, 40);
        assert!(expected.contains(&share(&tags, 'n')), "{tags}");
    }
}

#[test]
fn every_address_of_a_name_is_a_target_and_changes_are_followed() {
    let rig = Rig::reencrypt();
    let identity = rig.pki.leaf("api").hosts(&["api.test"]).issue();
    let port = Port::reserve();
    let _targets = [(1, 'a'), (2, 'b'), (3, 'c')].map(|(host, tag)| {
        let addr = SocketAddr::from((Ipv4Addr::new(127, 0, 0, host), port.number()));
        Target::tls(&identity)
            .at(addr)
            .serve(move |stream| answer_with(tag, stream))
    });
    let publish = |hosts: [u8; 2]| {
        let lines = hosts.map(|host| format!("127.0.0.{host} api.test\n"));
        rig.pki.folder.write("hosts", lines.concat())
    };
    let mut command = everyhop(&format!(
        "proxy --listen 127.0.0.1:0 --target api.test:{} {} --resolve-interval 100ms --slow-start 0s",
        port.number(),
        rig.flags()
    ));
    command
        .env("LD_PRELOAD", "libnss_wrapper.so")
        .env("NSS_WRAPPER_HOSTS", publish([1, 2]));
    let proxy = Server::from_command(&mut command);
    assert_eq!(rig.tags(&proxy, 4), "abab");

    publish([2, 3]);
    wait_until("the new address", || rig.tags(&proxy, 1) == "c");
    let tags = rig.tags(&proxy, 8);
    assert_eq!((share(&tags, 'b'), share(&tags, 'c')), (4, 4));
}

#[test]
fn a_name_that_is_added_again_gets_its_current_address() {
    let rig = Rig::passthrough();
    let port = Port::reserve();
    let _targets = [(1, 'a'), (2, 'b')].map(|(host, tag)| {
        let addr = SocketAddr::from((Ipv4Addr::new(127, 0, 0, host), port.number()));
        let target = Target::tls(&rig.target_identity).at(addr);
        target.serve(move |stream| answer_with(tag, stream))
    });
    let configure = |host: &str| rig.write_file(&format!("target = '{host}:{}'", port.number()));
    let mut command = everyhop(&format!(
        "proxy --listen 127.0.0.1:0 --config {} --resolve-interval 1h",
        configure("api.test")
    ));
    let hosts = rig.pki.folder.write("hosts", "127.0.0.1 api.test\n");
    let proxy = Server::from_command(
        command
            .env("LD_PRELOAD", "libnss_wrapper.so")
            .env("NSS_WRAPPER_HOSTS", hosts),
    );
    configure("127.0.0.1");
    proxy.reload();

    rig.pki.folder.write("hosts", "127.0.0.2 api.test\n");
    configure("api.test");
    proxy.reload();
    assert_eq!(rig.tags(&proxy, 2), "bb");
}
