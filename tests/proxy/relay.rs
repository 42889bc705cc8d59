//! Bytes cross unchanged, and each kind of end crosses as what it is.

use std::io::Read;
use std::sync::mpsc;
use std::time::Duration;
use std::{iter, thread};

use harness::{DEADLINE, End, Peer, Target, connect, echo, noise, wait_until};

use crate::rig::{Mode, Rig, access_log};

const MIB: usize = 1 << 20;

#[test]
fn thirty_two_mebibytes_cross_each_way_unchanged() {
    let (up, down) = (noise(1, 32 * MIB), noise(2, 32 * MIB));
    for rig in Rig::each_mode() {
        let (expected, reply) = (up.clone(), down.clone());
        let target = rig.target(move |mut stream| {
            let is_unchanged = stream.receive(expected.len())? == expected;
            stream.send(if is_unchanged { &reply } else { b"changed" })?;
            stream.half_close()
        });
        for threads in [1, 3] {
            let proxy = rig.proxy(target.addr(), &format!("--threads {threads}"));
            let mut client = rig.connect(&proxy);
            client.send(&up).unwrap();
            let (received, end) = client.receive_all();
            assert_eq!((received.len(), end), (down.len(), End::Clean));
            assert!(received == down);
        }
    }
}

/// Connections of one worker borrow the same buffers, so a mix-up would show here.
#[test]
fn concurrent_streams_of_odd_sizes_never_mix() {
    for rig in Rig::each_mode() {
        let target = rig.target(echo);
        let proxy = rig.proxy(target.addr(), "--threads 1");
        thread::scope(|scope| {
            for stream in 0..16 {
                let mut client = rig.connect(&proxy);
                scope.spawn(move || {
                    let mut random = fastrand::Rng::with_seed(seed::get() ^ stream);
                    for _ in 0..30 {
                        let longest = 1 << random.u32(1..=16);
                        let message = noise(random.u64(..), random.usize(1..longest));
                        client.send(&message).unwrap();
                        assert!(client.receive(message.len()).unwrap() == message);
                    }
                });
            }
        });
    }
}

#[test]
fn either_peer_may_update_its_keys_in_mid_stream() {
    let rig = Rig::reencrypt();
    let target = Target::tls(&rig.target_identity).serve(|mut stream| {
        loop {
            let message = stream.receive(4)?;
            stream.conn.refresh_traffic_keys().unwrap();
            stream.send(&message)?;
        }
    });
    let proxy = rig.proxy(target.addr(), "");
    let mut client = rig.connect(&proxy);
    for _ in 0..50 {
        client.conn.refresh_traffic_keys().unwrap();
        assert!(client.echoes());
    }
}

#[test]
fn a_small_last_write_is_flushed_at_once() {
    for rig in Rig::each_mode() {
        // Neither side closes or sends more, so only a flush can deliver the last byte.
        let target = rig.target(|mut stream| {
            let request = stream.receive(MIB + 1)?;
            stream.send(&request[..MIB])?;
            stream.send(&request[MIB..])?;
            echo(stream)
        });
        let proxy = rig.proxy(target.addr(), "");
        let mut client = rig.connect(&proxy);
        client.send(&noise(3, MIB)).unwrap();
        client.send(b"!").unwrap();
        assert_eq!(client.receive(MIB + 1).unwrap().last(), Some(&b'!'));
    }
}

#[test]
fn half_close_still_delivers_the_reply() {
    for rig in Rig::each_mode() {
        let target = rig.target(|mut stream| {
            let mut request = Vec::new();
            stream.read_to_end(&mut request)?;
            stream.send(&request.repeat(100_000))?;
            stream.half_close()
        });
        let proxy = rig.proxy(target.addr(), "");
        for client in [rig.client(), rig.client().tls12()] {
            let mut client = client.connect(proxy.addr()).unwrap();
            client.send(b"request").unwrap();
            client.half_close().unwrap();
            let (reply, end) = client.receive_all();
            assert_eq!((reply.len(), end), (700_000, End::Clean));
        }
    }
}

#[test]
fn a_target_that_has_half_closed_still_gets_the_rest() {
    for rig in Rig::each_mode() {
        let (report, reports) = mpsc::channel();
        let target = rig.target(move |mut stream| {
            stream.receive(1)?;
            stream.half_close()?;
            _ = report.send(stream.receive_all());
            Ok(())
        });
        let proxy = rig.proxy(target.addr(), "");
        let mut client = rig.connect(&proxy);
        client.send(b"?").unwrap();
        assert_eq!(client.receive_all(), (vec![], End::Clean));
        client.send(b"the rest").unwrap();
        client.half_close().unwrap();
        let seen = reports.recv_timeout(DEADLINE).unwrap();
        assert_eq!(seen, (b"the rest".to_vec(), End::Clean));
    }
}

#[test]
fn a_close_that_is_never_answered_frees_both_sockets_at_the_idle_timeout() {
    for rig in Rig::each_mode() {
        let (keep, kept) = mpsc::channel();
        let target = rig.target(move |mut stream| {
            stream.receive(1)?;
            _ = keep.send(stream.tcp().try_clone()?);
            Ok(())
        });
        let proxy = rig.proxy(target.addr(), "--idle-timeout 2s");
        proxy.wait_until_ready();
        let at_rest = proxy.descriptors();
        let mut client = rig.connect(&proxy);
        client.send(b"?").unwrap();
        client.half_close().unwrap();
        let _never_closed = kept.recv_timeout(DEADLINE).unwrap();

        assert_ne!(client.receive_all().1, End::Clean);
        wait_until("both sockets to be freed", || {
            proxy.descriptors() <= at_rest
        });
    }
}

#[test]
fn a_client_that_is_gone_after_its_half_close_does_not_wait_for_the_idle_timeout() {
    let rig = Rig::reencrypt();
    let (keep, kept) = mpsc::channel();
    let target = rig.target(move |mut stream| {
        stream.receive(1)?;
        stream.receive_all();
        _ = keep.send(stream.tcp().try_clone()?);
        Ok(())
    });
    let proxy = rig.proxy(target.addr(), "--idle-timeout 8s");
    let mut client = rig.connect(&proxy);
    client.send(b"?").unwrap();
    client.half_close().unwrap();
    let _silent = kept.recv_timeout(DEADLINE).unwrap();

    client.reset();
    assert_eq!(access_log(&proxy, 1)[0]["outcome"], "closed");
}

#[test]
fn a_connection_that_talks_only_one_way_is_not_idle() {
    let rig = Rig::reencrypt();
    let target = rig.target(|mut stream| {
        stream.receive(1)?;
        for _ in 0..100 {
            stream.send(b".")?;
            thread::sleep(Duration::from_millis(50));
        }
        stream.half_close()
    });
    let proxy = rig.proxy(target.addr(), "--idle-timeout 3s");
    let mut client = rig.connect(&proxy);
    client.send(b"?").unwrap();
    assert_eq!(client.receive_all(), (vec![b'.'; 100], End::Clean));
}

#[test]
fn a_client_that_is_still_reading_from_the_kernels_queue_is_not_idle() {
    let rig = Rig::passthrough();
    let target = rig.target(|mut stream| {
        stream.receive(1)?;
        thread::sleep(Duration::from_millis(20));
        stream.send(&vec![0; MIB / 2])?;
        echo(stream)
    });
    let proxy = rig.proxy(target.addr(), "--idle-timeout 3s");
    let mut client = rig.connect(&proxy);
    client.send(b"?").unwrap();
    for _ in 0..32 {
        thread::sleep(Duration::from_millis(160));
        client.receive(MIB / 64).unwrap();
    }
    assert!(client.echoes());
}

#[test]
fn a_slow_reader_gets_every_byte_and_then_a_clean_close() {
    let reply = noise(4, 12 * MIB);
    for rig in Rig::each_mode() {
        let sent = reply.clone();
        let target = rig.target(move |mut stream| {
            stream.receive(1)?;
            stream.send(&sent)?;
            stream.half_close()
        });
        let proxy = rig.proxy(target.addr(), "");
        let mut client = rig.connect(&proxy);
        client.send(b"?").unwrap();
        for piece in reply.chunks(64 << 10) {
            thread::sleep(Duration::from_millis(3));
            assert!(client.receive(piece.len()).unwrap() == piece);
        }
        assert_eq!(client.receive_all(), (vec![], End::Clean));
    }
}

#[test]
fn a_reader_that_stops_slows_the_sender_instead_of_filling_the_proxy() {
    for rig in Rig::each_mode() {
        let (report, sent) = mpsc::channel();
        let target = rig.target(move |mut stream| {
            stream.receive(1)?;
            for _ in 0..256 {
                stream.send(&vec![0; MIB])?;
                _ = report.send(());
            }
            Ok(())
        });
        let proxy = rig.proxy(target.addr(), "");
        let mut client = rig.connect(&proxy);
        client.send(b"?").unwrap();
        sent.recv_timeout(DEADLINE).unwrap();
        let until_stalled = iter::from_fn(|| sent.recv_timeout(Duration::from_millis(500)).ok());
        // The kernel's four socket buffers hold some tens of mebibytes at most.
        assert!(until_stalled.count() < 128);
    }
}

#[test]
fn a_target_that_dies_in_mid_stream_never_looks_like_a_clean_end() {
    // On a plain hop, a FIN is the clean end.
    for rig in [Rig::passthrough(), Rig::reencrypt()] {
        let target = rig.target(|mut stream| {
            stream.receive(1)?;
            stream.send(b"half an ans")
        });
        let proxy = rig.proxy(target.addr(), "");
        let mut client = rig.connect(&proxy);
        client.send(b"?").unwrap();
        let expected = (b"half an ans".to_vec(), End::Truncated);
        assert_eq!(client.receive_all(), expected);
    }
}

#[test]
fn data_that_comes_just_before_a_reset_is_delivered_and_then_the_reset() {
    for rig in Rig::each_mode() {
        let target = rig.target(|mut stream| {
            stream.receive(1)?;
            stream.send(b"last words")?;
            stream.reset();
            Ok(())
        });
        let proxy = rig.proxy(target.addr(), "");
        // The data and the reset race, so try often.
        for _ in 0..25 {
            let mut client = rig.connect(&proxy);
            client.send(b"?").unwrap();
            assert_eq!(client.receive_all(), (b"last words".to_vec(), End::Reset));
        }
    }
}

#[test]
fn a_clients_unclean_end_reaches_the_target_as_unclean() {
    for rig in Rig::each_mode() {
        let (report, reports) = mpsc::channel();
        let target = rig.target(move |mut stream| {
            let first = stream.receive(4)?;
            stream.send(&first)?;
            _ = report.send(stream.receive_all());
            Ok(())
        });
        let proxy = rig.proxy(target.addr(), "");
        let upload = || {
            let mut client = rig.connect(&proxy);
            assert!(client.echoes());
            client.send(b"half an upl").unwrap();
            client
        };
        let seen = || reports.recv_timeout(DEADLINE).unwrap();

        upload().reset();
        assert_eq!(seen(), (b"half an upl".to_vec(), End::Reset));

        // A plain hop has no way to say "truncated" but a reset.
        let truncated = match rig.mode {
            Mode::Offload => End::Reset,
            _ => End::Truncated,
        };
        let mut client = upload();
        client.sock.half_close().unwrap();
        assert_eq!(seen(), (b"half an upl".to_vec(), truncated));
    }
}

#[test]
fn passthrough_relays_nothing_that_does_not_open_as_tls() {
    let (report, reports) = mpsc::channel();
    let target = Target::tcp(move |mut stream| {
        _ = report.send(stream.receive(1)?);
        Ok(())
    });
    let rig = Rig::passthrough();
    let proxy = rig.proxy(target.addr(), "");
    let mut plain = connect(proxy.addr()).unwrap();
    plain.send(b"GET /secret HTTP/1.1\r\n\r\n").unwrap();
    plain.receive_all();

    _ = rig.client().connect(proxy.addr());
    const HANDSHAKE_RECORD: u8 = 22;
    assert_eq!(reports.recv_timeout(DEADLINE).unwrap(), [HANDSHAKE_RECORD]);
}

#[test]
fn with_plaintext_allowed_passthrough_relays_a_server_that_speaks_first() {
    let target = Target::tcp(|mut stream| {
        stream.send(b"220 ready\r\n")?;
        echo(stream)
    });
    let proxy = Rig::passthrough().proxy(target.addr(), "--allow-plaintext");
    let mut client = connect(proxy.addr()).unwrap();
    assert_eq!(client.receive(11).unwrap(), b"220 ready\r\n");
    assert!(client.echoes());
}
