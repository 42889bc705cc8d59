//! The PROXY header parser decides once however its input is split, takes no byte past the header,
//! and gives text that is safe to log.

use transport::proxy_protocol;

const MAX_LOGGED_BYTES: usize = 4096;

pub fn check(input: &[u8]) {
    let whole = proxy_protocol::parse(input);
    let mut prefixes = (0..=input.len()).map(|end| (end, proxy_protocol::parse(&input[..end])));
    let Some((end, early)) = prefixes.find(|(_, parsed)| *parsed != Ok(None)) else {
        return;
    };
    assert_eq!(early, whole);

    let Ok(Some(header)) = whole else { return };
    assert_eq!(header.length, end);
    assert!(proxy_protocol::is_header(input));
    assert_eq!(header.source.is_some(), header.destination.is_some());
    for text in header.tlvs.iter().chain(&header.vpc_endpoint_id) {
        assert!(text.len() <= MAX_LOGGED_BYTES);
        assert!(text.bytes().all(|byte| matches!(byte, b' '..=b'~')));
    }
}
