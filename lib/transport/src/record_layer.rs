//! One TLS connection without its socket: wire bytes in and plaintext out, and the reverse.
//!
//! This is the only user of rustls's unbuffered API, with which an idle connection needs no buffer.

use std::sync::Arc;

use rustls::client::UnbufferedClientConnection;
use rustls::pki_types::ServerName;
use rustls::server::UnbufferedServerConnection;
use rustls::unbuffered::{ConnectionState, EncodeError, EncryptError, UnbufferedStatus};
use rustls::{ClientConfig, CommonState, Error, ServerConfig};

pub use crate::buffers::Output;
use crate::lazy_buf::LazyBuf;

pub(crate) const MAX_RECORD: usize = 16 << 10;
/// A header, an explicit nonce and a tag, and a key update before the record.
const RECORD_OVERHEAD: usize = 128;

pub struct RecordLayer {
    connection: Connection,
    /// Wire bytes that do not make a whole record or handshake message yet.
    partial: LazyBuf,
    /// rustls must not be driven again after an error, so each later call returns it.
    error: Option<Box<Error>>,
}

enum Connection {
    Server(UnbufferedServerConnection),
    Client(UnbufferedClientConnection),
}

/// What to send once the input has been processed.
#[derive(Clone, Copy)]
pub enum Outgoing<'a> {
    Nothing,
    Data(&'a [u8]),
    CloseNotify,
}

/// One call's progress through rustls's state machine.
struct Pass<'a, F> {
    consumed: usize,
    outgoing: Outgoing<'a>,
    output: &'a mut Output,
    deliver: F,
}

#[derive(PartialEq)]
enum Step {
    Continue,
    Done,
}

impl RecordLayer {
    pub fn server(config: Arc<ServerConfig>) -> Result<Self, Error> {
        UnbufferedServerConnection::new(config).map(|it| Self::new(Connection::Server(it)))
    }

    /// The first call of [`Self::receive`], with no input, writes the ClientHello.
    pub fn client(
        config: Arc<ClientConfig>,
        name: ServerName<'static>,
        alpn: Vec<Vec<u8>>,
    ) -> Result<Self, Error> {
        UnbufferedClientConnection::new_with_alpn(config, name, alpn)
            .map(|it| Self::new(Connection::Client(it)))
    }

    fn new(connection: Connection) -> Self {
        Self {
            connection,
            partial: LazyBuf::default(),
            error: None,
        }
    }

    pub fn is_handshaking(&self) -> bool {
        self.state().is_handshaking()
    }

    pub fn has_received_close_notify(&self) -> bool {
        // All plaintext has been delivered, so nothing else makes rustls stop reading.
        self.error.is_none() && !self.state().wants_read()
    }

    pub(crate) fn state(&self) -> &CommonState {
        self.connection.state()
    }

    /// The bytes that [`Self::receive`] needs before its input, to put an unfinished record there.
    pub fn headroom(&self) -> usize {
        self.partial.len()
    }

    /// Processes the wire bytes in `buffer[self.headroom()..]`. Plaintext goes to `deliver`.
    /// Handshake messages go to `output`, and so does the alert that explains an error.
    pub fn receive(
        &mut self,
        buffer: &mut [u8],
        output: &mut Output,
        deliver: impl FnMut(&[u8]),
    ) -> Result<(), Error> {
        self.check_usable()?;
        buffer[..self.partial.len()].copy_from_slice(&self.partial);
        self.partial.clear();
        let mut pass = Pass::new(Outgoing::Nothing, output, deliver);
        if let Err(error) = self.connection.run(buffer, &mut pass) {
            while self.state().wants_write() && self.connection.step(buffer, &mut pass).is_ok() {}
            return Err(self.fail(error));
        }
        if !self.has_received_close_notify() {
            self.partial.append(&buffer[pass.consumed..]);
        }
        Ok(())
    }

    /// Encrypts to `output`. At TLS 1.2's record limit, rustls queues a close_notify. It is never
    /// sent, because it would make a stream that was cut short look whole.
    pub fn send(&mut self, outgoing: Outgoing, output: &mut Output) -> Result<(), Error> {
        self.check_usable()?;
        let mut pass = Pass::new(outgoing, output, |_: &[u8]| {});
        let result = self.connection.run(&mut self.partial, &mut pass);
        result.map_err(|error| self.fail(error))
    }

    fn check_usable(&self) -> Result<(), Error> {
        self.error.as_deref().cloned().map_or(Ok(()), Err)
    }

    fn fail(&mut self, error: Error) -> Error {
        self.error = Some(error.clone().into());
        error
    }
}

impl Connection {
    fn state(&self) -> &CommonState {
        match self {
            Self::Server(connection) => connection,
            Self::Client(connection) => connection,
        }
    }

    fn run(&mut self, input: &mut [u8], pass: &mut Pass<impl FnMut(&[u8])>) -> Result<(), Error> {
        while self.step(input, pass)? == Step::Continue {}
        Ok(())
    }

    fn step(
        &mut self,
        input: &mut [u8],
        pass: &mut Pass<impl FnMut(&[u8])>,
    ) -> Result<Step, Error> {
        let input = &mut input[pass.consumed..];
        match self {
            Self::Server(connection) => pass.handle(connection.process_tls_records(input)),
            Self::Client(connection) => pass.handle(connection.process_tls_records(input)),
        }
    }
}

impl<'a, F: FnMut(&[u8])> Pass<'a, F> {
    fn new(outgoing: Outgoing<'a>, output: &'a mut Output, deliver: F) -> Self {
        Self {
            consumed: 0,
            outgoing,
            output,
            deliver,
        }
    }

    fn handle<Side>(&mut self, status: UnbufferedStatus<Side>) -> Result<Step, Error> {
        self.consumed += status.discard;
        match (status.state?, self.outgoing) {
            (ConnectionState::ReadTraffic(mut traffic), _) => {
                while let Some(record) = traffic.next_record().transpose()? {
                    self.consumed += record.discard;
                    (self.deliver)(record.payload);
                }
            }
            (ConnectionState::EncodeTlsData(mut message), _) => {
                if let Err(EncodeError::InsufficientSize(size)) = message.encode(&mut []) {
                    let encoded = self
                        .output
                        .fill(size.required_size, |to| message.encode(to));
                    encoded.map_err(|error| Error::General(error.to_string()))?;
                }
            }
            (ConnectionState::TransmitTlsData(messages), _) => messages.done(),
            (ConnectionState::PeerClosed, _) => {}
            (ConnectionState::WriteTraffic(mut traffic), Outgoing::Data(data)) => {
                let size = data.len() + (data.len() / MAX_RECORD + 1) * RECORD_OVERHEAD;
                return encrypted(self.output.fill(size, |to| traffic.encrypt(data, to)));
            }
            (ConnectionState::WriteTraffic(mut traffic), Outgoing::CloseNotify) => {
                return encrypted(
                    (self.output).fill(RECORD_OVERHEAD, |to| traffic.queue_close_notify(to)),
                );
            }
            (_, Outgoing::Data(_)) => return Err(Error::HandshakeNotComplete),
            _ => return Ok(Step::Done),
        }
        Ok(Step::Continue)
    }
}

fn encrypted(result: Result<(), EncryptError>) -> Result<Step, Error> {
    match result {
        Ok(()) => Ok(Step::Done),
        Err(EncryptError::EncryptExhausted) => Err(Error::EncryptError),
        Err(other) => Err(Error::General(other.to_string())),
    }
}
