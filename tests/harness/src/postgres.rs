//! A real PostgreSQL, private to one test.

use std::fs::{self, Permissions};
use std::net::SocketAddr;
use std::os::unix::fs::PermissionsExt;
use std::process::Command;

use crate::command::{Run, command};
use crate::folder::Folder;
use crate::output::Output;
use crate::port::Port;
use crate::process::Process;

/// It has no TLS, and lets the user `app` in without a password.
pub struct Postgres {
    pub process: Process,
    folder: Folder,
    port: Port,
}

impl Postgres {
    #[track_caller]
    pub fn start() -> Self {
        let (port, folder) = (Port::reserve(), Folder::new());
        fs::set_permissions(folder.root(), Permissions::from_mode(0o777)).unwrap();
        let (root, number) = (folder.root().display(), port.number());
        let initdb = format!("initdb --no-sync --auth trust --username app {root}/data");
        server_command(&initdb, &folder).run().success();
        let postgres = format!(
            "postgres -D {root}/data -h 127.0.0.1 -p {number} -k {root} -F -c lc_messages=C \
             -c shared_memory_type=mmap -c dynamic_shared_memory_type=mmap"
        );
        let process = server_command(&postgres, &folder).start();
        process.wait_for_line("ready to accept connections");
        Self {
            process,
            folder,
            port,
        }
    }

    pub fn addr(&self) -> SocketAddr {
        self.port.addr()
    }

    /// The path of its Unix socket.
    pub fn socket(&self) -> String {
        (self.folder).path(&format!(".s.PGSQL.{}", self.port.number()))
    }
}

/// Runs one statement. `server` is libpq's `host=… port=…`.
pub fn psql(server: &str, statement: &str) -> Output {
    let mut psql = command(&format!("psql -XAt '{server} user=app dbname=postgres'"));
    psql.args(["-c", statement]).run()
}

/// Debian keeps these programs off the path, and they refuse to run as root.
fn server_command(line: &str, folder: &Folder) -> Command {
    let versions = fs::read_dir("/usr/lib/postgresql").expect("tests/run installs PostgreSQL");
    let folders = versions.map(|version| version.unwrap().path().join("bin"));
    let bin = folders
        .filter(|it| it.join("initdb").exists())
        .max()
        .unwrap();
    let user = match rustix::process::geteuid().is_root() {
        true => "setpriv --reuid nobody --regid nogroup --clear-groups",
        false => "",
    };
    let mut command = command(&format!("{user} {}/{line}", bin.display()));
    command.current_dir(folder.root());
    command
}
