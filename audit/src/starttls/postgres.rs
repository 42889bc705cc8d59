//! PostgreSQL's start-up messages.

use std::io;

use tokio::io::{AsyncRead, AsyncReadExt};

pub const SSL_REQUEST: [u8; 8] = [0, 0, 0, 8, 0x04, 0xd2, 0x16, 0x2f];
pub const GSSENC_REQUEST: [u8; 8] = [0, 0, 0, 8, 0x04, 0xd2, 0x16, 0x30];
/// The answers to those requests.
pub const YES: u8 = b'S';
pub const NO: u8 = b'N';
pub const TERMINATE: [u8; 5] = [b'X', 0, 0, 0, 4];

const PROTOCOL_3_0: [u8; 4] = [0, 3, 0, 0];
const MAX_MESSAGE_BYTES: u32 = 16 << 10;

/// The server's first answer to a StartupMessage.
pub enum Answer {
    /// It asks for a password, or needs none.
    Authentication,
    Error {
        sqlstate: String,
        message: String,
    },
}

pub fn startup_message(parameters: &[(&str, &str)]) -> Vec<u8> {
    let mut body = PROTOCOL_3_0.to_vec();
    for text in parameters.iter().flat_map(|&(name, value)| [name, value]) {
        body.extend(text.bytes().chain([0]));
    }
    body.push(0);
    [&(body.len() as u32 + 4).to_be_bytes()[..], &body].concat()
}

pub async fn read_answer(stream: &mut (impl AsyncRead + Unpin)) -> io::Result<Answer> {
    let kind = stream.read_u8().await?;
    let length = stream.read_u32().await?;
    if !b"RE".contains(&kind) || !(4..=MAX_MESSAGE_BYTES).contains(&length) {
        return Err(io::ErrorKind::InvalidData.into());
    }
    let mut body = vec![0; length as usize - 4];
    stream.read_exact(&mut body).await?;
    let field = |code: u8| {
        let mut fields = body.split(|byte| *byte == 0);
        let value = fields.find_map(|field| field.strip_prefix(&[code]));
        String::from_utf8_lossy(value.unwrap_or_default()).into_owned()
    };
    Ok(match kind {
        b'R' => Answer::Authentication,
        _ => Answer::Error {
            sqlstate: field(b'C'),
            message: field(b'M'),
        },
    })
}
