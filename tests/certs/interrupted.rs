//! Commands that are killed or meet a full disk, and folders that version 0.1.0 left broken.

use std::fs;
use std::os::unix::fs::symlink;
use std::os::unix::process::ExitStatusExt;

use harness::{Output, Run, binary, command};

use crate::folder::{Certs, assert_says};

const RENAMES: &str = "rename,renameat,renameat2";

/// Runs `certs LINE` with a fault at the `nth` use of one of `calls`. None if there is no such use.
fn run_with_fault(certs: &Certs, line: &str, calls: &str, fault: &str, nth: u32) -> Option<Output> {
    let output = command(&format!(
        "strace -f -o /dev/null -e trace={calls} -e inject={calls}:{fault}:when={nth}"
    ))
    .arg(binary())
    .args(format!("certs {line}").split(' '))
    .current_dir(certs.0.root())
    .run();
    if output.status.success() {
        return None;
    }
    let is_injected = output.status.signal() == Some(9) || output.stderr.contains("No space left");
    assert!(is_injected, "{output:?}");
    Some(output)
}

/// The names of the certificates in a command's JSON.
fn reported(output: Output) -> Vec<String> {
    let json = output.json();
    let lists = ["issued", "renewed", "revoked", "reissued"].map(|verb| json[verb].as_array());
    let leaves = lists.into_iter().flatten().flatten();
    let names = leaves.filter_map(|leaf| leaf["name"].as_str());
    names.map(str::to_owned).collect()
}

/// Interrupts `line` at each point in turn. A rerun must end as an undisturbed run does.
fn assert_recovers(start: &Certs, line: &str) {
    let line = &format!("{line} --json");
    let undisturbed = start.copy();
    let expected = reported(undisturbed.run(line));
    let assert_rerun_completes = |certs: &Certs, point: &str| {
        assert_eq!(reported(certs.run(line)), expected, "{point}");
        assert_eq!(certs.file_names(), undisturbed.file_names(), "{point}");
        assert_eq!(certs.state(), undisturbed.state(), "{point}");
        certs.run("inspect .").success();
    };
    for (calls, fault) in [
        (RENAMES, "signal=KILL"),
        ("unlink,unlinkat", "signal=KILL"),
        ("write", "signal=KILL"),
        (RENAMES, "error=ENOSPC"),
        ("write", "error=ENOSPC"),
        ("fsync,fdatasync", "error=ENOSPC"),
    ] {
        for nth in 1.. {
            let certs = start.copy();
            if run_with_fault(&certs, line, calls, fault, nth).is_none() {
                assert!(nth > 1, "{calls} was never called");
                break;
            }
            let point = format!("{fault} at {calls} number {nth}");
            if (calls, fault) == (RENAMES, "signal=KILL") {
                let found = certs.run("inspect .").exits_with(1).stdout;
                assert_says(&found, "was interrupted");

                // Another command mends it too, unless that undoes the `init` that it needs.
                let other = certs.copy();
                let no_change = match line.starts_with("renew") {
                    true => other.run("revoke . client --superseded"),
                    false => other.run("renew . --within 1s"),
                };
                if other.0.root().join("authority/ledger.json").exists() {
                    no_change.success();
                    other.run("inspect .").success();
                    other.verify("redis", "ca", "").success();
                }
                let names = other.file_names();
                assert!(!names.iter().any(|name| name.ends_with(".staged")));
                assert_rerun_completes(&other, &point);
            }
            assert_rerun_completes(&certs, &point);
        }
    }
}

fn after(lines: &[&str]) -> Certs {
    let certs = Certs::init("");
    for line in lines {
        certs.run(line).success();
    }
    certs
}

#[test]
fn init_recovers() {
    assert_recovers(&Certs::empty(), "init . --proxy-host a.test");
}

#[test]
fn issue_recovers() {
    assert_recovers(&after(&[]), "issue . shop --role client");
}

#[test]
fn issue_from_a_csr_recovers() {
    let certs = after(&[]);
    let request = "req -new -nodes -newkey ed25519 -keyout mine -out csr -subj /CN=shop";
    certs.openssl(request).success();
    assert_recovers(&certs, "issue . shop --role client --csr csr");
}

#[test]
fn renew_recovers() {
    let certs = after(&["renew . proxy redis --lifetime 10d"]);
    assert_recovers(&certs, "renew . --within 30d --lifetime 365d");
}

#[test]
fn revoke_recovers() {
    assert_recovers(&after(&[]), "revoke . backend");
}

#[test]
fn rotate_begin_recovers() {
    assert_recovers(&after(&[]), "rotate . begin");
}

#[test]
fn rotate_switch_recovers() {
    assert_recovers(&after(&["rotate . begin"]), "rotate . switch");
}

#[test]
fn rotate_finish_recovers() {
    let certs = after(&["rotate . begin", "rotate . switch"]);
    assert_recovers(&certs, "rotate . finish");
}

#[test]
fn another_command_says_whether_it_finished_or_undid_the_change() {
    for (nth, said, is_revoked) in [(1, "Undid", false), (2, "Finished", true)] {
        let certs = after(&[]);
        run_with_fault(&certs, "revoke . client", RENAMES, "signal=KILL", nth).unwrap();
        let output = certs.run("issue . shop --role client").success();
        assert_says(&output, &format!("{said} an interrupted `certs revoke`"));
        let verdict = certs.verify("client", "client-ca", "");
        assert_eq!(verdict.stderr.contains("revoked"), is_revoked);
    }
}

#[test]
fn no_key_stays_staged_beside_the_target_of_a_link() {
    let certs = after(&[]);
    let elsewhere = Certs::empty();
    fs::rename(certs.0.path("proxy.key"), elsewhere.0.path("key")).unwrap();
    symlink(elsewhere.0.path("key"), certs.0.path("proxy.key")).unwrap();
    for nth in [1, 2] {
        run_with_fault(&certs, "renew . proxy", RENAMES, "signal=KILL", nth).unwrap();
        assert_eq!(elsewhere.file_names().len(), 2);
        certs.run("revoke . client").success();
        assert_eq!(elsewhere.file_names(), ["key"]);
        certs.run("inspect .").success();
    }
}

#[test]
fn a_rotation_does_not_pass_over_an_interrupted_step() {
    let certs = after(&[]);
    for (step, next) in [("begin", "switch"), ("switch", "finish")] {
        let line = format!("rotate . {step}");
        run_with_fault(&certs, &line, RENAMES, "signal=KILL", 3).unwrap();
        assert_says(&certs.run(&format!("rotate . {next}")).failure(1), &line);
        certs.verify_all();
        certs.run(&line).success();
    }
    certs.run("rotate . finish").success();
    certs.verify_all();
}

/// Runs `line`, and leaves `files` as version 0.1.0 did when it was killed before their renames.
fn run_without_renaming(certs: &Certs, line: &str, files: &[&str]) {
    let before = certs.copy();
    certs.run(line).success();
    for (n, file) in files.iter().enumerate() {
        fs::rename(certs.0.path(file), certs.0.path(&format!(".tmpAbCd0{n}"))).expect(file);
        if before.0.root().join(file).exists() {
            certs.0.write(file, before.read(file));
        }
    }
    certs.run("inspect .").exits_with(1);
}

#[test]
fn what_the_first_release_left_half_done_is_mended_by_a_rerun() {
    let certs = Certs::empty();
    for (line, files) in [
        ("init .", &["proxy-client.pem", "redis-client.pem"][..]),
        ("issue . shop --role client", &["shop.pem"]),
        ("rotate . begin", &["client-ca.pem", "client-ca.crl"]),
        ("rotate . switch", &["proxy.pem", "redis.key", "redis.pem"]),
        ("rotate . finish", &["ca.pem"]),
    ] {
        run_without_renaming(&certs, line, files);
        for (step, next) in [("begin", "switch"), ("switch", "finish")] {
            if line.ends_with(step) {
                assert_says(&certs.run(&format!("rotate . {next}")).failure(1), line);
            }
        }
        certs.run(line).success();
        certs.run("inspect .").success();
        certs.verify_all();
        assert!(!certs.file_names().iter().any(|name| name.contains(".tmp")));
    }
}

#[test]
fn a_mismatched_or_stale_pair_is_due_and_one_that_was_handed_out_is_not() {
    let certs = after(&[]);
    run_without_renaming(&certs, "renew .", &["proxy.pem", "redis.key", "redis.pem"]);
    certs.0.write("backend.key", certs.read("proxy.key"));
    for file in ["client.pem", "client.key", "proxy-client.key"] {
        fs::remove_file(certs.0.path(file)).unwrap();
    }
    let renewed = reported(certs.run("renew . --within 30d --json"));
    assert_eq!(renewed, ["backend", "proxy", "redis"]);
    certs.run("inspect .").success();
}
