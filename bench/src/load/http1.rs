//! One HTTP/1.1 exchange. The body is checked in place in the stream's buffer.

use std::time::Instant;

use tokio::io::{AsyncBufRead, AsyncBufReadExt, AsyncReadExt, AsyncWrite, AsyncWriteExt};

use super::failure::Failure;
use super::request::{Body, Request, ResponseInfo};

const MAX_HEAD_BYTES: usize = 64 << 10;
const MAX_HEADERS: usize = 128;

pub struct Connection<S> {
    stream: S,
    lines: Vec<u8>,
}

struct Head {
    status: u16,
    framing: Framing,
    keep_alive: bool,
}

enum Framing {
    Length(u64),
    Chunked,
    UntilClose,
}

impl<S: AsyncBufRead + AsyncWrite + Unpin> Connection<S> {
    pub fn new(stream: S) -> Self {
        Self {
            stream,
            lines: Vec::new(),
        }
    }

    pub async fn send(
        &mut self,
        request: &Request,
        body: &mut Body,
    ) -> Result<ResponseInfo, Failure> {
        for part in &request.http1 {
            self.stream.write_all(part).await?;
        }
        self.stream.flush().await?;
        self.stream.fill_buf().await?;
        let first_byte = Instant::now();

        let head = loop {
            let head = Head::parse(self.read_headers().await?, request.head.method())?;
            if head.status >= 200 {
                break head;
            }
        };
        match head.framing {
            Framing::Length(length) => self.read_exact(length, body).await?,
            Framing::Chunked => self.chunks(body).await?,
            Framing::UntilClose => while self.read_some(u64::MAX, body).await? > 0 {},
        }
        Ok(ResponseInfo {
            status: head.status,
            first_byte,
            reusable: head.keep_alive,
        })
    }

    pub async fn close(mut self) {
        let _ = self.stream.shutdown().await;
    }

    async fn chunks(&mut self, body: &mut Body) -> Result<(), Failure> {
        loop {
            self.lines.clear();
            let Ok(httparse::Status::Complete((_, length))) =
                httparse::parse_chunk_size(self.line().await?)
            else {
                return Err(Failure::Protocol("a chunk has no valid size".into()));
            };
            if length == 0 {
                return self.read_headers().await.map(drop);
            }
            self.read_exact(length, body).await?;
            if self.line().await? != b"\r\n" {
                return Err(Failure::Protocol("a chunk is longer than its size".into()));
            }
        }
    }

    async fn read_exact(&mut self, mut length: u64, body: &mut Body) -> Result<(), Failure> {
        while length > 0 {
            match self.read_some(length, body).await? {
                0 => return Err(Failure::Closed),
                taken => length -= taken,
            }
        }
        Ok(())
    }

    async fn read_some(&mut self, limit: u64, body: &mut Body) -> Result<u64, Failure> {
        let bytes = self.stream.fill_buf().await?;
        let taken = limit.min(bytes.len() as u64);
        body.add(&bytes[..taken as usize]);
        self.stream.consume(taken as usize);
        Ok(taken)
    }

    /// Lines up to an empty one: a head, or trailers.
    async fn read_headers(&mut self) -> Result<&[u8], Failure> {
        self.lines.clear();
        while !matches!(self.line().await?, b"\r\n" | b"\n") {}
        Ok(&self.lines)
    }

    async fn line(&mut self) -> Result<&[u8], Failure> {
        let start = self.lines.len();
        let mut stream = (&mut self.stream).take((MAX_HEAD_BYTES - start) as u64);
        stream.read_until(b'\n', &mut self.lines).await?;
        match &self.lines[start..] {
            line @ [.., b'\n'] => Ok(line),
            _ if self.lines.len() == MAX_HEAD_BYTES => {
                Err(Failure::Protocol("the head is over 64 KiB".into()))
            }
            _ => Err(Failure::Closed),
        }
    }
}

impl Head {
    fn parse(bytes: &[u8], method: &http::Method) -> Result<Self, Failure> {
        let mut headers = [const { std::mem::MaybeUninit::uninit() }; MAX_HEADERS];
        let mut response = httparse::Response::new(&mut []);
        httparse::ParserConfig::default()
            .parse_response_with_uninit_headers(&mut response, bytes, &mut headers)
            .map_err(|error| Failure::Protocol(error.to_string()))?;
        let status = response
            .code
            .ok_or_else(|| Failure::Protocol("no status line".into()))?;

        let header = |name: &str| {
            let found = response
                .headers
                .iter()
                .find(|header| header.name.eq_ignore_ascii_case(name));
            found.and_then(|header| str::from_utf8(header.value).ok())
        };
        let has_token = |name, token: &str| {
            header(name).is_some_and(|list| {
                list.split(',')
                    .any(|item| item.trim().eq_ignore_ascii_case(token))
            })
        };
        let framing = if matches!(status, 204 | 304) || method == http::Method::HEAD {
            Framing::Length(0)
        } else if has_token("transfer-encoding", "chunked") {
            Framing::Chunked
        } else if let Some(length) = header("content-length") {
            Framing::Length(
                length
                    .parse()
                    .map_err(|_| Failure::Protocol("invalid Content-Length".into()))?,
            )
        } else {
            Framing::UntilClose
        };
        let offered = match response.version {
            Some(0) => has_token("connection", "keep-alive"),
            _ => !has_token("connection", "close"),
        };
        Ok(Self {
            status,
            keep_alive: offered && !matches!(framing, Framing::UntilClose),
            framing,
        })
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use tokio::io::BufReader;

    use super::*;

    /// Reads `wire` as it would arrive in pieces of `piece` bytes.
    fn read(wire: &[u8], piece: usize) -> Result<(ResponseInfo, Vec<u8>), Failure> {
        let stream = tokio::io::join(BufReader::with_capacity(piece, wire), tokio::io::sink());
        let mut body = Body::buffered();
        let runtime = tokio::runtime::Builder::new_current_thread()
            .build()
            .unwrap();
        let url = http::Uri::from_static("https://localhost/");
        let request = Request::new(&url, &Default::default()).unwrap();
        let reply = runtime.block_on(Connection::new(stream).send(&request, &mut body))?;
        Ok((reply, body.bytes().to_vec()))
    }

    fn framed(chunks: &[Vec<u8>], chunked: bool) -> Vec<u8> {
        if !chunked {
            let head = format!(
                "HTTP/1.1 200 OK\r\nContent-Length: {}\r\n\r\n",
                chunks.concat().len()
            );
            return [head.into_bytes(), chunks.concat()].concat();
        }
        let mut wire = b"HTTP/1.1 103 Early Hints\r\n\r\nHTTP/1.1 200 OK\r\ntransfer-encoding: chunked\r\n\r\n".to_vec();
        for chunk in chunks {
            wire.extend([format!("{:x}\r\n", chunk.len()).as_bytes(), chunk, b"\r\n"].concat());
        }
        [&wire[..], b"0\r\nTrailer: yes\r\n\r\n"].concat()
    }

    fn chunks() -> impl Strategy<Value = Vec<Vec<u8>>> {
        prop::collection::vec(prop::collection::vec(any::<u8>(), 1..40), 0..5)
    }

    proptest! {
        #![proptest_config(seed::proptest(256))]

        #[test]
        fn a_body_is_the_same_however_it_arrives(chunks in chunks(), chunked: bool, piece in 1..100usize) {
            let (reply, body) = read(&framed(&chunks, chunked), piece).unwrap();
            prop_assert_eq!((reply.status, reply.reusable, body), (200, true, chunks.concat()));
        }

        #[test]
        fn an_answer_cut_anywhere_is_a_failure(chunks in chunks(), chunked: bool, cut: prop::sample::Index) {
            let wire = framed(&chunks, chunked);
            prop_assert!(read(&wire[..cut.index(wire.len())], 16).is_err());
        }
    }

    #[test]
    fn a_connection_that_the_server_ends_is_not_used_again() {
        for wire in [
            "HTTP/1.0 200 OK\r\n\r\nhi",
            "HTTP/1.1 200 OK\r\nConnection: Close\r\nContent-Length: 2\r\n\r\nhi",
        ] {
            let (reply, body) = read(wire.as_bytes(), 8).unwrap();
            assert_eq!((reply.reusable, &body[..]), (false, &b"hi"[..]));
        }
    }
}
