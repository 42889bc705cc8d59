//! A relay that records what an eavesdropper on one hop would see.

use std::io::{self, Read, Write};
use std::net::{Shutdown, SocketAddr, TcpStream};
use std::sync::{Arc, Mutex};
use std::thread;

use crate::stream::connect;
use crate::target::Target;

type Recording = Arc<Mutex<Vec<u8>>>;

pub struct Tap {
    relay: Target,
    /// One for each direction of each connection.
    recordings: Arc<Mutex<Vec<Recording>>>,
}

impl Tap {
    pub fn before(server: SocketAddr) -> Self {
        let recordings = Arc::<Mutex<Vec<Recording>>>::default();
        let all = Arc::clone(&recordings);
        let relay = Target::tcp(move |near| {
            let far = connect(server)?;
            let [up, down] = [(); 2].map(|()| Recording::default());
            all.lock().unwrap().extend([up.clone(), down.clone()]);
            thread::scope(|scope| {
                scope.spawn(|| pump(&near, &far, &up));
                pump(&far, &near, &down)
            })
        });
        Self { relay, recordings }
    }

    pub fn addr(&self) -> SocketAddr {
        self.relay.addr()
    }

    pub fn connections(&self) -> usize {
        self.relay.accepted()
    }

    /// The bytes so far of each connection: what its client sent, then what its server sent.
    pub fn streams(&self) -> Vec<Vec<u8>> {
        let all = self.recordings.lock().unwrap();
        all.iter().map(|one| one.lock().unwrap().clone()).collect()
    }

    pub fn bytes(&self) -> usize {
        self.streams().iter().map(Vec::len).sum()
    }

    /// Whether `text` crossed in the clear, in either direction.
    pub fn saw(&self, text: &str) -> bool {
        let holds = |stream: &Vec<u8>| String::from_utf8_lossy(stream).contains(text);
        self.streams().iter().any(holds)
    }
}

fn pump(mut from: &TcpStream, mut to: &TcpStream, recording: &Recording) -> io::Result<()> {
    let mut buffer = vec![0; 64 << 10];
    while let Ok(length @ 1..) = from.read(&mut buffer) {
        let bytes = &buffer[..length];
        recording.lock().unwrap().extend_from_slice(bytes);
        to.write_all(bytes)?;
    }
    to.shutdown(Shutdown::Write)
}
