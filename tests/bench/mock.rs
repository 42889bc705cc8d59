//! An HTTPS server whose every answer a test decides.

use std::io::{BufRead, BufReader, Write};
use std::sync::atomic::{AtomicUsize, Ordering};

use harness::{Pki, Target};

pub struct MockServer(Target);

impl MockServer {
    /// `answer` is given how many requests came before. An answer that says so closes its connection.
    pub fn new(pki: &Pki, answer: impl Fn(usize) -> String + Send + Sync + 'static) -> Self {
        let requests = AtomicUsize::new(0);
        Self(Target::tls(&pki.issue("site")).serve(move |stream| {
            let mut stream = BufReader::new(stream);
            loop {
                let mut line = String::new();
                while line != "\r\n" {
                    line.clear();
                    if stream.read_line(&mut line)? == 0 {
                        return Ok(());
                    }
                }
                let answer = answer(requests.fetch_add(1, Ordering::SeqCst));
                stream.get_mut().write_all(answer.as_bytes())?;
                stream.get_mut().flush()?;
                if answer.contains("connection: close") {
                    return Ok(());
                }
            }
        }))
    }

    pub fn url(&self) -> String {
        format!("https://{}/", self.0.addr())
    }
}

pub fn reply(status: u16, body: &str) -> String {
    format!(
        "HTTP/1.1 {status} X\r\ncontent-length: {}\r\n\r\n{body}",
        body.len()
    )
}
