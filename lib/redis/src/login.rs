//! The user, password and database of a connection, and the commands that apply them.

use std::path::Path;

use anyhow::{Result, anyhow, ensure};
use certs::Files;
use redis::cmd;

use crate::call::{Socket, require};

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
    pub async fn send(&self, socket: &mut dyn Socket) -> Result<()> {
        if self.username.is_some() || self.password.is_some() {
            // A `nopass` user still has to be named in an AUTH, with any password.
            let password = self.password.as_deref().unwrap_or_default();
            require(socket, cmd("AUTH").arg(&self.username).arg(password)).await?;
        }
        if self.database != 0 {
            require(socket, cmd("SELECT").arg(self.database)).await?;
        }
        Ok(())
    }
}
