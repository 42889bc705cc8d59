//! The targets that an operator has drained. The list outlives reloads, and a successor inherits it.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::{Mutex, MutexGuard, PoisonError};

static NAMES: Mutex<BTreeSet<String>> = Mutex::new(BTreeSet::new());
/// The last known addresses of each `HOST:PORT` that has been drained.
static ADDRESSES: Mutex<BTreeMap<String, Vec<String>>> = Mutex::new(BTreeMap::new());

/// `name` is a target's address, or its `HOST:PORT` as written.
pub fn contains(name: &str) -> bool {
    names().contains(name)
}

pub fn is_empty() -> bool {
    names().is_empty()
}

/// A drained name covers these addresses wherever they are listed, under any spelling.
pub fn set_addresses(name: String, of_name: Vec<String>) {
    addresses().insert(name, of_name);
}

/// The drained names that have this address.
pub fn names_of(address: &str) -> Vec<String> {
    let names = names();
    let addresses = addresses();
    let has_address = |name: &&String| {
        addresses
            .get(*name)
            .is_some_and(|all| all.iter().any(|it| it == address))
    };
    names.iter().filter(has_address).cloned().collect()
}

fn addresses() -> MutexGuard<'static, BTreeMap<String, Vec<String>>> {
    ADDRESSES.lock().unwrap_or_else(PoisonError::into_inner)
}

pub(crate) fn names() -> MutexGuard<'static, BTreeSet<String>> {
    NAMES.lock().unwrap_or_else(PoisonError::into_inner)
}
