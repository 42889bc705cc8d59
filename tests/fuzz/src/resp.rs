//! The RESP scanner finds the same replies, or the same error, however its input is split.

use everyhop_redis::Scanner;

#[derive(Debug, Default, PartialEq)]
struct Outcome {
    /// Each reply's bytes and bulk strings, and whether it is flat.
    replies: Vec<(Vec<u8>, Vec<Vec<u8>>, bool)>,
    error: Option<String>,
}

pub fn check(input: &[u8]) {
    let whole = scan(input, [input.len()]);
    assert_eq!(whole, scan(input, 0..=input.len()));

    // Replies are contiguous, and none depends on what came before it.
    let mut rest = input;
    for reply in &whole.replies {
        let (raw, ..) = reply;
        rest = rest.strip_prefix(raw.as_slice()).unwrap();
        assert_eq!(scan(raw, [raw.len()]).replies, std::slice::from_ref(reply));
    }
}

/// Scans `input` as if it arrived up to each of `ends` in turn.
fn scan(input: &[u8], ends: impl IntoIterator<Item = usize>) -> Outcome {
    let mut scanner = Scanner::default();
    let mut outcome = Outcome::default();
    let mut start = 0;
    for end in ends {
        loop {
            let reply = match scanner.scan(&input[start..end]) {
                Ok(Some(reply)) => reply,
                Ok(None) => break,
                Err(error) => {
                    outcome.error = Some(error.to_string());
                    return outcome;
                }
            };
            assert_eq!(reply.error().is_some(), b"-!".contains(&reply.raw[0]));
            assert_eq!(reply.pairs().count(), reply.strings().len() / 2);
            start += reply.raw.len();
            let strings = reply.strings().map(<[u8]>::to_vec).collect();
            let found = (reply.raw.to_vec(), strings, reply.is_flat());
            outcome.replies.push(found);
        }
    }
    outcome
}
