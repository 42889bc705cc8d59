//! The ClientHello parser decides once however its input is split, and agrees with rustls.

use transport::hello::{self, ClientHello};

pub fn check(input: &[u8]) {
    let whole = hello::parse(input);
    let mut prefixes = (0..input.len()).map(|end| hello::parse(&input[..end]));
    if let Some(early) = prefixes.find(|parsed| *parsed != Ok(None)) {
        assert_eq!(early, whole);
    }

    // Whatever follows, it asks for no more than its limit.
    let mut padded = input.to_vec();
    padded.resize(hello::MAX_SIZE, 0);
    assert_ne!(hello::parse(&padded), Ok(None));

    if let Ok(Some(ours)) = whole {
        compare_with_rustls(&ours, input);
    }
}

/// A connection is routed by our reading, and then served by rustls's.
fn compare_with_rustls(ours: &ClientHello, mut input: &[u8]) {
    let mut acceptor = rustls::server::Acceptor::default();
    while acceptor.read_tls(&mut input).is_ok_and(|count| count > 0) {}
    let Ok(Some(accepted)) = acceptor.accept() else {
        return;
    };
    let theirs = accepted.client_hello();
    assert_eq!(ours.server_name.as_deref(), theirs.server_name());
    assert_eq!(
        ours.alpn,
        Vec::from_iter(theirs.alpn().into_iter().flatten())
    );
}
