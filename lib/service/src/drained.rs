//! The targets that an operator has drained. The list outlives reloads, and a successor inherits it.

use std::collections::BTreeSet;
use std::sync::{Mutex, MutexGuard, PoisonError};

static NAMES: Mutex<BTreeSet<String>> = Mutex::new(BTreeSet::new());

/// `name` is a target's address, or its `HOST:PORT` as written.
pub fn contains(name: &str) -> bool {
    names().contains(name)
}

pub(crate) fn names() -> MutexGuard<'static, BTreeSet<String>> {
    NAMES.lock().unwrap_or_else(PoisonError::into_inner)
}
