//! The user, password and database of a connection, and the commands that apply them.

use std::path::Path;

use anyhow::{Result, anyhow, bail, ensure};
use certs::Files;
use redis::{Cmd, cmd};
use tokio::io::{AsyncBufReadExt, AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt, BufReader};

const MAX_REPLY_BYTES: u64 = 16 << 10;

/// It has no `Debug`, so that the password cannot reach a log.
#[derive(Clone, PartialEq, Eq)]
pub struct Login {
    pub username: Option<String>,
    pub password: Option<String>,
    pub database: i64,
}

impl Login {
    /// Takes the password from `--redis-password-file`.
    pub fn read_password(&mut self, path: &Path, files: &mut Files) -> Result<()> {
        ensure!(
            self.password.is_none(),
            "both --redis and --redis-password-file give a password; keep one"
        );
        let text = String::from_utf8(files.read(path)?)
            .map_err(|_| anyhow!("{} is not UTF-8 text", path.display()))?;
        let password = text
            .trim_start_matches('\u{feff}')
            .trim_end_matches(['\r', '\n']);
        ensure!(!password.is_empty(), "{} holds no password", path.display());
        self.password = Some(password.to_owned());
        Ok(())
    }

    /// Sends `AUTH` and `SELECT` on a new connection, where they are needed.
    pub async fn send(&self, socket: &mut (impl AsyncRead + AsyncWrite + Unpin)) -> Result<()> {
        if self.username.is_some() || self.password.is_some() {
            // A `nopass` user still has to be named in an AUTH, with any password.
            let password = self.password.as_deref().unwrap_or_default();
            expect_ok(socket, cmd("AUTH").arg(&self.username).arg(password)).await?;
        }
        if self.database != 0 {
            expect_ok(socket, cmd("SELECT").arg(self.database)).await?;
        }
        Ok(())
    }
}

async fn expect_ok(
    socket: &mut (impl AsyncRead + AsyncWrite + Unpin),
    command: &Cmd,
) -> Result<()> {
    socket.write_all(&command.get_packed_command()).await?;
    socket.flush().await?;
    // The reply is one line and nothing follows it, so dropping the reader loses no bytes.
    let mut reader = BufReader::new(socket.take(MAX_REPLY_BYTES));
    let mut line = Vec::new();
    reader.read_until(b'\n', &mut line).await?;
    match line.trim_ascii_end() {
        [b'+', ..] => Ok(()),
        [b'-', error @ ..] => {
            // Redis quotes the arguments of an unknown command, and those may be the password.
            let error = String::from_utf8_lossy(error);
            bail!("{}", error.split(", with args").next().unwrap_or_default())
        }
        [] => bail!("it closed the connection"),
        _ => bail!("it sent bytes that are not a Redis reply"),
    }
}
