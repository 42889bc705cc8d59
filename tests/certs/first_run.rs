//! The commands that `certs init` prints, run as a newcomer would paste them.

use std::os::unix::fs::symlink;
use std::{env, fs};

use harness::{Port, Run, Server, binary, command, wait_until};

use crate::folder::{Certs, assert_says};

#[test]
fn the_printed_commands_pass_the_audit_and_obey_each_revocation() {
    let certs = Certs::empty();
    let mut printed = certs.run("init 'my pki'").success().replace("\\\n", "");
    let ports = ["6380", "9443", "8443", "9901", "9902"].map(|port| (port, Port::reserve()));
    for (port, free) in &ports {
        for before in ["127.0.0.1:", "--tls-port "] {
            for after in [" ", "/"] {
                let own = format!("{before}{}{after}", free.number());
                printed = printed.replace(&format!("{before}{port}{after}"), &own);
            }
        }
    }
    fs::create_dir(certs.0.path("bin")).unwrap();
    symlink(binary(), certs.0.path("bin/everyhop")).unwrap();
    let path = format!("{}:{}", certs.0.path("bin"), env::var("PATH").unwrap());
    let line = |start: &str| {
        let mut lines = printed.lines().map(str::trim);
        lines.find(|line| line.starts_with(start)).expect(start)
    };
    let paste = |start: &str| {
        let mut shell = command("sh -ec");
        shell.arg(format!("{}\nexec {}", line("cd "), line(start)));
        shell.current_dir(certs.0.root());
        shell.env("PATH", &path).env("no_proxy", "*");
        shell
    };

    let redis = paste("redis-server").start();
    redis.wait_for_line("Ready to accept connections");
    let backend = Server::from_command(&mut paste("everyhop backend"));
    backend.wait_until_ready();
    let proxy = Server::from_command(&mut paste("everyhop proxy"));
    proxy.wait_until_ready();
    let is_served = || paste("curl").run().stdout.trim() == "[]";
    wait_until("an answer", is_served);
    let audit = paste("everyhop audit").run().success();
    assert_says(&audit, "hop 3");
    assert!(!audit.contains("no CRL"), "{audit}");

    for name in ["client", "proxy", "proxy-client", "backend", "redis"] {
        certs.run(&format!("revoke 'my pki' {name}")).success();
        wait_until(&format!("the refusal of {name}"), || !is_served());
        if name != "redis" {
            certs.run(&format!("renew 'my pki' {name}")).success();
            wait_until(&format!("a new {name}"), is_served);
        }
    }
}
