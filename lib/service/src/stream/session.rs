//! Drives rustls's unbuffered state machine over buffers that the caller lends it.

use rustls::client::UnbufferedClientConnection;
use rustls::server::UnbufferedServerConnection;
use rustls::unbuffered::{ConnectionState, EncodeError, UnbufferedStatus};
use rustls::{CommonState, Error};

use super::buffers::Output;

pub(super) const LARGEST_RECORD: usize = 16 << 10;
/// A header, an explicit nonce and a tag, with room for a key update before the record.
const RECORD_OVERHEAD: usize = 128;

pub(crate) enum Session {
    Server(Box<UnbufferedServerConnection>),
    Client(Box<UnbufferedClientConnection>),
}

/// What to send once the input is used up.
#[derive(Clone, Copy)]
pub(super) enum Send<'a> {
    Nothing,
    Data(&'a [u8]),
    CloseNotify,
}

#[derive(PartialEq)]
enum Step {
    Again,
    Done,
}

impl Session {
    pub(super) fn state(&self) -> &CommonState {
        match self {
            Self::Server(connection) => connection,
            Self::Client(connection) => connection,
        }
    }

    /// Processes every whole record in `input`, and returns how many bytes that used. The rest must
    /// start the next call's input, because rustls joins handshake fragments there.
    pub(super) fn advance(
        &mut self,
        input: &mut [u8],
        send: Send,
        output: &mut Output,
        deliver: &mut impl FnMut(&[u8]),
    ) -> Result<usize, Error> {
        let mut used = 0;
        loop {
            match self.step(input, &mut used, send, output, deliver) {
                Ok(Step::Again) => {}
                Ok(Step::Done) => return Ok(used),
                Err(error) => {
                    // Collect the alert that tells the peer why.
                    while self.state().wants_write() {
                        self.step(input, &mut used, Send::Nothing, output, &mut |_| {})?;
                    }
                    return Err(error);
                }
            }
        }
    }

    fn step(
        &mut self,
        input: &mut [u8],
        used: &mut usize,
        send: Send,
        output: &mut Output,
        deliver: &mut impl FnMut(&[u8]),
    ) -> Result<Step, Error> {
        let input = &mut input[*used..];
        match self {
            Self::Server(tls) => {
                handle(tls.process_tls_records(input), used, send, output, deliver)
            }
            Self::Client(tls) => {
                handle(tls.process_tls_records(input), used, send, output, deliver)
            }
        }
    }
}

fn handle<Side>(
    status: UnbufferedStatus<Side>,
    used: &mut usize,
    send: Send,
    output: &mut Output,
    deliver: &mut impl FnMut(&[u8]),
) -> Result<Step, Error> {
    *used += status.discard;
    match (status.state?, send) {
        (ConnectionState::ReadTraffic(mut traffic), _) => {
            while let Some(record) = traffic.next_record().transpose()? {
                *used += record.discard;
                deliver(record.payload);
            }
            return Ok(Step::Again);
        }
        (ConnectionState::EncodeTlsData(mut message), _) => {
            if let Err(EncodeError::InsufficientSize(size)) = message.encode(&mut []) {
                output
                    .fill(size.required_size, |room| message.encode(room))
                    .map_err(general)?;
            }
            return Ok(Step::Again);
        }
        (ConnectionState::TransmitTlsData(messages), _) => {
            messages.done();
            return Ok(Step::Again);
        }
        (ConnectionState::PeerClosed, _) => return Ok(Step::Again),
        (ConnectionState::WriteTraffic(mut traffic), Send::Data(data)) => {
            let size = data.len() + (data.len() / LARGEST_RECORD + 1) * RECORD_OVERHEAD;
            output
                .fill(size, |room| traffic.encrypt(data, room))
                .map_err(general)?;
        }
        (ConnectionState::WriteTraffic(mut traffic), Send::CloseNotify) => {
            output
                .fill(RECORD_OVERHEAD, |room| traffic.queue_close_notify(room))
                .map_err(general)?;
        }
        (_, Send::Data(_)) => return Err(general("the session is not open for writing")),
        _ => {}
    }
    Ok(Step::Done)
}

fn general(error: impl ToString) -> Error {
    Error::General(error.to_string())
}
