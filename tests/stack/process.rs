//! A server's process, while its files are slow to read or its output cannot be written.

use std::fs::{File, OpenOptions};
use std::io::Write;

use harness::{Folder, Process, Run, Server, Signal, binary, command, everyhop, http_get};

const INVENTORY: &str = "sku,location,quantity\nA,L,1\n";

/// Makes `name` a pipe. A load that reads it waits until the test has written and closed it.
fn pipe(folder: &Folder, name: &str) -> String {
    let [draft, path] = ["draft", name].map(|name| folder.path(name));
    command(&format!("mkfifo {draft}")).run().success();
    std::fs::rename(draft, &path).unwrap();
    path
}

/// Returns when a load has opened the pipe.
fn wait_for_reader(pipe: &str) -> File {
    OpenOptions::new().write(true).open(pipe).unwrap()
}

fn backend_line(folder: &Folder) -> String {
    let [inventory, config] = ["inventory.csv", "backend.toml"].map(|name| folder.path(name));
    format!(
        "backend --listen 127.0.0.1:0 --allow-plaintext --inventory {inventory} --config {config}"
    )
}

#[test]
fn sighup_during_the_first_load_does_not_kill_the_server() {
    let folder = Folder::new();
    folder.write("inventory.csv", INVENTORY);
    let config = pipe(&folder, "backend.toml");
    let backend: Process = everyhop(&backend_line(&folder)).start();
    let writer = wait_for_reader(&config);
    backend.signal(Signal::HUP);
    folder.write("backend.toml", "");
    drop(writer);
    backend.wait_for_line("reloaded");
}

#[test]
fn the_admin_endpoint_answers_during_a_load_and_an_unchanged_inventory_is_not_read_again() {
    let folder = Folder::new();
    folder.write("inventory.csv", INVENTORY);
    folder.write("backend.toml", "");
    let backend = Server::start(&backend_line(&folder));
    let mut writer = wait_for_reader(&pipe(&folder, "backend.toml"));
    assert_eq!(http_get(backend.admin(), "/healthz").0, 200);
    folder.write("backend.toml", "");
    writer.write_all(b"# slow").unwrap();
    drop(writer);
    backend.wait_for_log("reloaded");
    assert_eq!(backend.logs_with("embedded store").len(), 1);
}

#[test]
fn a_full_disk_under_the_output_is_no_panic() {
    let folder = Folder::new();
    let inventory = folder.write("inventory.csv", INVENTORY);
    folder.write("backend.toml", "");
    for (line, status) in [
        (format!("ingest {inventory} --dry-run"), 1),
        (backend_line(&folder) + " --check", 1),
        ("backend".to_owned(), 2),
    ] {
        let script = format!("'{}' {line} >/dev/full 2>/dev/full", binary().display());
        command("sh -c").arg(script).run().exits_with(status);
    }
}
