//! An HTTP/1.1 client on one connection, quick enough for a hundred thousand requests.

use std::io::{self, BufRead, BufReader, Read};

use harness::{ClientStream, Peer};
use serde_json::Value;

pub struct Http1Client(pub BufReader<ClientStream>);

#[derive(Debug)]
pub struct Response {
    pub status: u16,
    head: String,
    pub body: String,
}

impl Http1Client {
    #[track_caller]
    pub fn get(&mut self, url: &str) -> Response {
        self.request("GET", url, "", "")
    }

    #[track_caller]
    pub fn post(&mut self, form: &str) -> Response {
        self.send_form(form);
        self.response().unwrap()
    }

    #[track_caller]
    pub fn request(&mut self, method: &str, url: &str, headers: &str, body: &str) -> Response {
        self.send(method, url, headers, body);
        self.response().unwrap()
    }

    pub fn send_form(&mut self, form: &str) {
        self.send(
            "POST",
            "/v1/inventory",
            "content-type: application/x-www-form-urlencoded\r\n",
            form,
        );
    }

    pub fn send(&mut self, method: &str, url: &str, headers: &str, body: &str) {
        let length = body.len();
        self.send_raw(&format!("{method} {url} HTTP/1.1\r\nhost: localhost\r\ncontent-length: {length}\r\n{headers}\r\n{body}"));
    }

    pub fn send_raw(&mut self, text: &str) {
        self.0.get_mut().send(text.as_bytes()).unwrap();
    }

    pub fn response(&mut self) -> io::Result<Response> {
        let mut response = self.head()?;
        match response.header("content-length") {
            Some(length) => response.body = self.text(length.parse().unwrap())?,
            None if response.status == 204 => {}
            None => response.body = self.chunks()?,
        }
        Ok(response)
    }

    pub fn head(&mut self) -> io::Result<Response> {
        let mut head = String::new();
        while !head.ends_with("\r\n\r\n") {
            head += &self.line()?;
        }
        Ok(Response {
            status: head[9..12].parse().unwrap(),
            head,
            body: String::new(),
        })
    }

    /// The next chunk of a chunked body. The last is empty.
    pub fn chunk(&mut self) -> io::Result<String> {
        let length = usize::from_str_radix(self.line()?.trim(), 16).unwrap();
        let chunk = self.text(length)?;
        self.line()?;
        Ok(chunk)
    }

    pub fn chunks(&mut self) -> io::Result<String> {
        let mut body = String::new();
        loop {
            match self.chunk()? {
                chunk if chunk.is_empty() => return Ok(body),
                chunk => body += &chunk,
            }
        }
    }

    /// Waits for the server to close the connection, however it does.
    pub fn wait_for_close(&mut self) {
        self.0.get_mut().receive_all();
    }

    fn line(&mut self) -> io::Result<String> {
        let mut line = String::new();
        match self.0.read_line(&mut line)? {
            0 => Err(io::ErrorKind::UnexpectedEof.into()),
            _ => Ok(line),
        }
    }

    fn text(&mut self, length: usize) -> io::Result<String> {
        let mut bytes = vec![0; length];
        self.0.read_exact(&mut bytes)?;
        Ok(String::from_utf8(bytes).unwrap())
    }
}

impl Response {
    pub fn header(&self, name: &str) -> Option<&str> {
        self.head
            .lines()
            .find_map(|line| line.strip_prefix(name)?.strip_prefix(": "))
    }

    /// The body of a 200.
    #[track_caller]
    pub fn ok(self) -> String {
        assert_eq!(self.status, 200, "{}", self.body);
        self.body
    }

    #[track_caller]
    pub fn records(self) -> Vec<Value> {
        serde_json::from_str(&self.ok()).unwrap()
    }

    /// The detail of a problem with this status.
    #[track_caller]
    pub fn problem(self, status: u16) -> String {
        assert_eq!(
            (self.status, self.header("content-type")),
            (status, Some("application/problem+json")),
            "{}",
            self.body
        );
        let problem: Value = serde_json::from_str(&self.body).unwrap();
        assert_eq!(problem["status"], status);
        problem["detail"].as_str().unwrap().to_owned()
    }
}
