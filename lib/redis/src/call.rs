//! Sends one command at a time on a new connection, before anything is pipelined on it.

use anyhow::{Result, bail, ensure};
use redis::Cmd;
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt};

use crate::resp::{Reply, Scanner};

pub trait Socket: AsyncRead + AsyncWrite + Send + Unpin {}
impl<T: AsyncRead + AsyncWrite + Send + Unpin> Socket for T {}

/// Sends an encoded command, waits for the reply, and returns what `parse` makes of it.
pub async fn call<T>(
    socket: &mut dyn Socket,
    command: &[u8],
    parse: impl FnOnce(Reply) -> T,
) -> Result<T> {
    socket.write_all(command).await?;
    socket.flush().await?;
    let mut scanner = Scanner::default();
    let mut read_buf = Vec::with_capacity(1024);
    loop {
        let read = socket.read_buf(&mut read_buf).await?;
        ensure!(read > 0, "it closed the connection");
        if let Some(reply) = scanner.scan(&read_buf)? {
            return Ok(parse(reply));
        }
    }
}

/// Returns the text of an error reply.
pub async fn try_call(socket: &mut dyn Socket, command: &Cmd) -> Result<Option<String>> {
    let command = command.get_packed_command();
    call(socket, &command, |reply| reply.error().map(str::to_owned)).await
}

/// Fails on an error reply.
pub async fn require(socket: &mut dyn Socket, command: &Cmd) -> Result<()> {
    match try_call(socket, command).await? {
        // Redis quotes the arguments of an unknown command, and those may be the password.
        Some(error) => bail!("{}", error.split(", with args").next().unwrap_or_default()),
        None => Ok(()),
    }
}
