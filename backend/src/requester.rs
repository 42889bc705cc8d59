//! What the store knows of the client connection that it works for.

use std::cell::Cell;
use std::rc::Rc;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;

use service::memory::Account;

/// The number that ties a request's debug log lines together.
pub type RequestId = u64;

/// A client's connection.
pub struct Requester {
    pub account: Rc<Account>,
    /// Whether an HTTP/1 client has stopped sending. It has probably left, but may await its answer.
    pub has_hung_up: Cell<bool>,
}

impl Requester {
    pub fn new() -> Rc<Self> {
        Rc::new(Self {
            account: Account::open(),
            has_hung_up: Cell::new(false),
        })
    }
}

/// Always 0 unless debug logging is on, so that workers share no counter without a need.
pub fn next_request_id() -> RequestId {
    static NEXT: AtomicU64 = AtomicU64::new(1);
    if tracing::enabled!(tracing::Level::DEBUG) {
        NEXT.fetch_add(1, Relaxed)
    } else {
        0
    }
}
