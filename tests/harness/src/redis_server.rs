//! A real Redis, private to one test.

use std::env;
use std::net::SocketAddr;
use std::process::Command;

use redis::{Connection, FromRedisValue, RedisResult};

use crate::command::Run;
use crate::folder::Folder;
use crate::pki::{Identity, Pki};
use crate::port::Port;
use crate::process::Process;
use crate::wait::{DEADLINE, wait_until};

pub struct Redis {
    /// For signals: SIGSTOP makes a server that is silent without closing.
    pub process: Process,
    settings: RedisBuilder,
    port: Port,
    folder: Folder,
}

#[derive(Default)]
#[must_use]
pub struct RedisBuilder {
    /// The server's identity, and the path of its CA.
    tls: Option<(Identity, String)>,
    password: Option<String>,
    args: Vec<String>,
}

impl RedisBuilder {
    /// TLS only, with a sound certificate from `pki`.
    pub fn tls(self, pki: &Pki) -> Self {
        let identity = pki.issue(&format!("redis-{}", fastrand::u32(..)));
        self.tls_as(&identity, pki)
    }

    /// TLS only, presenting `identity`. Add `--tls-auth-clients yes` to require a certificate
    /// from `pki`.
    pub fn tls_as(mut self, identity: &Identity, pki: &Pki) -> Self {
        self.tls = Some((identity.clone(), pki.ca.clone()));
        self
    }

    pub fn password(mut self, password: &str) -> Self {
        self.password = Some(password.to_owned());
        self
    }

    /// More of redis-server's own arguments, such as `--cluster-enabled yes`.
    pub fn args(mut self, line: &str) -> Self {
        self.args.extend(shlex::split(line).unwrap());
        self
    }

    #[track_caller]
    pub fn start(self) -> Redis {
        let (port, folder) = (Port::reserve(), Folder::new());
        let redis = Redis {
            process: self.spawn(&port, &folder),
            settings: self,
            port,
            folder,
        };
        redis.wait_until_up();
        redis
    }

    fn spawn(&self, port: &Port, folder: &Folder) -> Process {
        let program = env::var_os("HARNESS_REDIS_SERVER").unwrap_or("redis-server".into());
        let port = port.number().to_string();
        let mut command = Command::new(program);
        command
            .args(["--bind", "127.0.0.1", "--save", ""])
            .args(["--unixsocket", &folder.path(SOCKET)])
            .current_dir(folder.root());
        match &self.tls {
            Some((identity, ca)) => command
                .args(["--port", "0", "--tls-port", &port])
                .args(["--tls-cert-file", &identity.cert])
                .args(["--tls-key-file", &identity.key])
                .args(["--tls-ca-cert-file", ca, "--tls-auth-clients", "no"]),
            None => command.args(["--port", &port]),
        };
        if let Some(password) = &self.password {
            command.args(["--requirepass", password, "--masterauth", password]);
        }
        command.args(&self.args).start()
    }
}

/// Every server also listens here, so a test can look inside whatever its port demands.
const SOCKET: &str = "redis.sock";

impl Redis {
    pub fn builder() -> RedisBuilder {
        RedisBuilder::default()
    }

    #[track_caller]
    pub fn plain() -> Self {
        Self::builder().start()
    }

    #[track_caller]
    pub fn tls(pki: &Pki) -> Self {
        Self::builder().tls(pki).start()
    }

    pub fn addr(&self) -> SocketAddr {
        self.port.addr()
    }

    /// `redis://` or `rediss://`, without the password.
    pub fn url(&self) -> String {
        match self.settings.tls {
            Some(_) => format!("rediss://{}", self.addr()),
            None => format!("redis://{}", self.addr()),
        }
    }

    pub fn unix_url(&self) -> String {
        format!("unix://{}", self.folder.path(SOCKET))
    }

    /// The flags with which `backend` and `ingest` reach it.
    pub fn flags(&self) -> String {
        let mut flags = format!("--redis {}", self.url());
        if let Some((_, ca)) = &self.settings.tls {
            flags += &format!(" --redis-ca {ca}");
        }
        if let Some(password) = &self.settings.password {
            let file = self.folder.write("password", password);
            flags += &format!(" --redis-password-file {file}");
        }
        flags
    }

    /// Runs one command on a connection of its own.
    #[track_caller]
    pub fn query<T: FromRedisValue>(&self, words: &[&str]) -> T {
        redis::cmd(words[0])
            .arg(&words[1..])
            .query(&mut self.connection())
            .unwrap_or_else(|error| panic!("{words:?}: {error}"))
    }

    /// A signed-in connection of the `redis` crate.
    #[track_caller]
    pub fn connection(&self) -> Connection {
        self.try_connection().unwrap()
    }

    /// Runs `during` while a script makes it answer `BUSY`.
    pub fn while_busy(&self, during: impl FnOnce()) {
        self.query::<()>(&["CONFIG", "SET", "busy-reply-threshold", "10"]);
        let mut connection = self.connection();
        let mut blocked = self.connection();
        let mut script = redis::cmd("EVAL");
        script.arg("while true do end").arg(0);
        std::thread::spawn(move || script.exec(&mut blocked));
        wait_until("BUSY", || redis::cmd("PING").exec(&mut connection).is_err());
        during();
        let kill = redis::cmd("SCRIPT").arg("KILL").exec(&mut connection);
        kill.unwrap();
    }

    /// Kills it. Its address refuses connections until `restart`.
    pub fn stop(&mut self) {
        self.process.kill();
    }

    /// Starts it again at the same address, with only what it had saved.
    #[track_caller]
    pub fn restart(&mut self) {
        self.stop();
        self.process = self.settings.spawn(&self.port, &self.folder);
        self.wait_until_up();
    }

    #[track_caller]
    fn wait_until_up(&self) {
        self.process.wait_for_output("Redis to answer", || {
            // Even a refusal, such as LOADING, shows that it is up.
            let reply = redis::cmd("PING").exec(&mut self.try_connection().ok()?);
            (!reply.is_err_and(|error| error.is_io_error())).then_some(())
        });
    }

    fn try_connection(&self) -> RedisResult<Connection> {
        let mut connection = redis::Client::open(self.unix_url())?.get_connection()?;
        connection.set_read_timeout(Some(DEADLINE))?;
        if let Some(password) = &self.settings.password {
            redis::cmd("AUTH").arg(password).exec(&mut connection)?;
        }
        Ok(connection)
    }
}
