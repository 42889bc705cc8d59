//! SMTP's lines and replies.

use std::io;

use tokio::io::{AsyncRead, AsyncReadExt};

pub const EHLO: &[u8] = b"EHLO everyhop-audit.invalid\r\n";

const MAX_LINE_BYTES: usize = 1024;
const MAX_REPLY_LINES: usize = 64;

pub struct Reply {
    pub code: u16,
    /// In upper case, without their codes.
    pub lines: Vec<String>,
}

impl Reply {
    pub async fn read(stream: &mut (impl AsyncRead + Unpin)) -> io::Result<Self> {
        let mut lines = Vec::new();
        while lines.len() < MAX_REPLY_LINES {
            let line = read_line(stream).await?;
            let Some(code) = line.get(..3).and_then(|code| code.parse().ok()) else {
                break;
            };
            lines.push(line.get(4..).unwrap_or_default().to_owned());
            if line.get(3..4) != Some("-") {
                return Ok(Self { code, lines });
            }
        }
        Err(io::ErrorKind::InvalidData.into())
    }

    /// Whether an answer to EHLO lists this extension.
    pub fn offers(&self, extension: &str) -> bool {
        let mut lines = self.lines.iter().skip(1);
        lines.any(|line| line.split([' ', '=']).next() == Some(extension))
    }

    pub fn mentions(&self, word: &str) -> bool {
        self.lines.iter().any(|line| line.contains(word))
    }
}

/// In upper case, without its ending. It reads a byte at a time, since TLS may come next.
pub async fn read_line(stream: &mut (impl AsyncRead + Unpin)) -> io::Result<String> {
    let mut line = Vec::new();
    while line.len() < MAX_LINE_BYTES {
        match stream.read_u8().await? {
            b'\n' => return Ok(String::from_utf8_lossy(line.trim_ascii_end()).into_owned()),
            byte => line.push(byte.to_ascii_uppercase()),
        }
    }
    Err(io::ErrorKind::InvalidData.into())
}
